"""A model of the general family is compared with its stock code before it trains, once for each layout."""

import dataclasses
import os
import signal

import pytest
from xbackend.models.causal import family, outer

from tests.harness import spawn, wrap
from tests.jobs import CONFIGS, write_job
from xbackend.launch import proof
from xbackend.spec.registry import load_object

GEMMA = CONFIGS["causal-gemma3"] | {"vocab_size": 259}


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def lose_the_soft_cap():
    def without_cap(measure, skeleton):
        return dataclasses.replace(measure(skeleton), logits=outer.LogitTransform())

    wrap(family, "measure_vocabulary_steps", without_cap)


def forget_to_sum_the_norms():
    wrap(family, "translate_plan", lambda translate, *arguments: dataclasses.replace(translate(*arguments), summed=()))


def _run_after_fault(rank_info, fault, worker, *arguments):
    fault()
    return load_object(worker)(rank_info, *arguments)


def inject(monkeypatch, fault):
    def run_faulty_workers(count, worker, *arguments, timeout):
        return spawn(count, _run_after_fault, fault, worker, *arguments)

    monkeypatch.setattr(proof, "run_workers", run_faulty_workers)


def test_a_pass_is_remembered_for_its_layout(xb):
    job = write_job(model={"config": GEMMA})

    first = xb("check", job)
    second = xb("check", job, "--set", "train.steps=5")
    other_layout = xb("check", job, "--set", "memory.recompute=full")

    assert (first.status, second.status) == (0, 0), first.out + first.err
    assert "comparing a toy-sized gemma3_text" in first.out + first.err
    assert "comparing" not in second.out + second.err
    assert "comparing" in other_layout.out + other_layout.err


def test_a_model_whose_loss_differs_does_not_start(xb, monkeypatch, tmp_path):
    inject(monkeypatch, lose_the_soft_cap)

    result = xb("train", write_job(model={"config": GEMMA}))

    assert result.status == 2
    assert "does not train as the stock model does" in result.err
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def get_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_worker_is_not_blamed_on_the_model(xb, monkeypatch):
    inject(monkeypatch, get_killed)

    result = xb("train", write_job(model={"config": GEMMA}))

    assert "did not finish: rank 0 was killed by SIGKILL" in result.err


@pytest.mark.exhaustive
def test_an_axis_with_a_wrong_gradient_is_refused_with_the_others(xb, monkeypatch):
    inject(monkeypatch, forget_to_sum_the_norms)

    result = xb("train", write_job(model={"config": GEMMA}, parallel={"tp": 2, "pp": 2}))

    assert result.status == 2
    assert "cannot take parallel.tp:" in result.err
    assert "_norm.weight is off by" in result.err
    assert "parallel.pp, parallel.cp, data parallelism" in result.err


def test_an_axis_that_the_code_rules_out_is_refused_with_the_others(xb):
    config = CONFIGS["causal-qwen3_5"] | {"vocab_size": 259}

    result = xb("train", write_job(model={"config": config}, parallel={"cp": 2}))

    assert result.status == 2
    assert "cannot take parallel.cp: more than attention mixes its tokens" in result.err
    assert "It can take parallel.tp, parallel.pp, data parallelism" in result.err

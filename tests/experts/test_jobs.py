"""Jobs with experts through the commands: what is refused, what is logged, resuming, exporting and verifying."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.checkpoint.runs import read_saved_tensors, train
from tests.experts.models import CHOSEN_WEIGHT, DEEPSEEK, QWEN
from tests.harness import wrap
from tests.jobs import column, exhaustive, read_metrics, write_job
from tests.verify.command import verify
from xbackend.engines.experts.balancing import Balancer
from xbackend.errors import InputError
from xbackend.job.checks import resolve_layout
from xbackend.job.file import JobFile
from xbackend.job.review import CheckReport, review_layout
from xbackend.job.schema import Job
from xbackend.job.warnings import job_warnings
from xbackend.messages import collected_notes
from xbackend.spec.family import ExpertSizes, ModelSizes

BYTES = {"vocab_size": 259}
#: DeepSeek's own config has no such key.
STOCK_DEEPSEEK = {key: value for key, value in DEEPSEEK.items() if key != "router_aux_loss_coef"} | BYTES
BALANCED = {"balance_weight": 0.5, "bias_update_rate": 0.01}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"

STANDARD = ExpertSizes(count=6, has_bias=True)
UNUSUAL = ExpertSizes(count=8, balance_weight=0.01, is_dispatched=False, has_routers=False)


def sizes_with(experts):
    return ModelSizes(layers=2, width=8, split_by_tp={"heads": 4}, vocabulary=259, positions=64, experts=experts)


def job_with(**tables):
    return Job.model_validate({"data": {"seq_len": 16}, "cluster": {"devices_per_node": 4}} | tables)


@pytest.mark.parametrize(
    ("experts", "tables", "message"),
    [
        (None, {"parallel": {"ep": 2}}, "the model has no routed experts"),
        (STANDARD, {"parallel": {"ep": 4}}, "does not divide the model's 6 experts. Use parallel.ep = 3 or 6"),
        (STANDARD, {"parallel": {"ep": 3}}, "degree, which is 4. Use parallel.ep = 2, or 3 or 6 devices"),
        (STANDARD, {"parallel": {"ep": 2, "tp": 4}}, "does not divide the data-parallel degree, which is 1"),
        (STANDARD, {"parallel": {"ep": 2, "engine": "deepspeed"}}, "the deepspeed engine cannot run parallel.ep = 2"),
        (STANDARD, {"parallel": {"ep": 2}, "optimizer": {"name": "muon"}}, "Use parallel.ep = 1, or adamw"),
        (STANDARD, {"moe": {"bias_update_rate": 0.001}, "lora": {}}, "which a LoRA adapter cannot hold"),
        (ExpertSizes(count=8), {"moe": {"bias_update_rate": 0.001}}, "routers have no bias"),
        (UNUSUAL, {"parallel": {"ep": 2}}, "not in transformers' standard form"),
        (UNUSUAL, {"moe": {"balance_weight": 0.01}}, "does not model this model's routers"),
        (ExpertSizes(count=8, balance_weight=0.9), {}, "coefficient, 0.9, is so large .* Set moe.balance_weight"),
    ],
)
def test_job_that_the_experts_cannot_take_is_refused(experts, tables, message):
    with pytest.raises(InputError, match=message):
        resolve_layout(job_with(**tables), sizes_with(experts))


def test_settings_that_do_not_apply_are_reported():
    def warnings(experts, **tables):
        return "\n".join(job_warnings(job_with(**tables), sizes_with(experts)))

    assert "coefficient, 0.01, is not applied" in warnings(UNUSUAL)
    assert "is not applied" not in warnings(UNUSUAL, moe={"balance_weight": 0.0})
    assert "moe.balance_weight has no effect" in warnings(None, moe={"balance_weight": 0.1})


@pytest.mark.parametrize(
    ("coefficient", "moe", "message"),
    [
        (0.9, {"balance_weight": 0.9}, "the weight 0.9, from moe.balance_weight"),
        (0.05, {}, "the weight 0.05, from the config's router_aux_loss_coef"),
        (0.0, {}, "the weight 0, since neither"),
    ],
)
def test_check_and_launch_say_the_balancing_weight(coefficient, moe, message):
    sizes = sizes_with(ExpertSizes(count=8, balance_weight=coefficient, balance_origin="router_aux_loss_coef"))
    job = job_with(moe=moe)
    with collected_notes() as notes:
        resolve_layout(job, sizes)
    report = CheckReport()
    review_layout(JobFile(job, "job.toml", Path()), sizes, report)

    assert "\n".join(notes).count(message) == 1
    assert "\n".join(report.lines()).count(message) == 1


def test_job_without_a_device_count_gets_enough_for_ep():
    job = job_with(parallel={"ep": 2, "tp": 2}, cluster={})
    assert resolve_layout(job, sizes_with(STANDARD)).world_size == 4


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["parallel.ep=2"], ["parallel.ep=1"]),
        exhaustive(["parallel.ep=2", "parallel.engine=mesh", "parallel.zero=3"], ["parallel.engine=deepspeed"]),
        exhaustive(["parallel.engine=mesh", "parallel.tp=2"], ["parallel.ep=2"]),
    ],
    ids=str,
)
def test_checkpoint_resumes_with_another_ep(xb, first, second):
    write_job(model={"config": STOCK_DEEPSEEK}, train={"steps": 4}, moe=BALANCED, ema={})
    train(xb, output="unbroken", devices=1)
    train(xb, *first, "train.steps=2", devices=2)
    train(xb, *second, devices=2)

    for metric in ("loss", "balance_loss", "grad_norm", "expert_load/0", "expert_load/1"):
        assert column(metric) == pytest.approx(column(metric, "unbroken"), rel=1e-4), metric
    saved = read_saved_tensors()
    expected = read_saved_tensors("unbroken")
    assert saved.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (saved[name] - tensor).norm() <= 1e-3 * tensor.norm(), name
    assert saved[BIAS].any()
    assert torch.equal(saved[BIAS], expected[BIAS])


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["megatron", "deepspeed", "mesh"])
def test_export_of_a_bf16_run_has_the_moved_biases(xb, engine):
    write_job(model={"config": STOCK_DEEPSEEK}, train={"precision": "bf16"}, moe=BALANCED, export={})
    train(xb, f"parallel.engine={engine}", devices=2)

    bias = read_saved_tensors()[BIAS]
    assert bias.dtype == torch.float32
    assert bias.any()
    exported = AutoModelForCausalLM.from_pretrained("run/exports/step-00000003")
    assert torch.equal(exported.get_buffer(BIAS), bias)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", ["muon", "adafactor", "prodigy"])
def test_other_optimizers_train_experts_without_ep(xb, optimizer):
    lr = 1.0 if optimizer == "prodigy" else 1e-2
    write_job(
        model={"config": QWEN | BYTES},
        moe=CHOSEN_WEIGHT,
        optimizer={"name": optimizer, "lr": lr, "betas": None, "eps": None},
    )
    train(xb, output="one", devices=1)
    train(xb, devices=2)
    assert column("loss") == pytest.approx(column("loss", "one"), rel=1e-3)


def drop_balancing_gradient():
    wrap(Balancer, "observe", lambda observe, self, layer, routing, running: routing)


@pytest.mark.exhaustive
def test_verify_holds_a_job_to_the_balancing_loss_and_the_biases(xb):
    write_job(model={"config": STOCK_DEEPSEEK}, parallel={"ep": 2}, moe=BALANCED)
    result = verify(xb, "--devices", 2)
    assert result.status == 0, result.out + result.err
    assert verify(xb, "--devices", 2, fault=drop_balancing_gradient).status == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(("objective", "precision"), [("chat", "fp32"), ("dpo", "fp32"), ("chat", "bf16")])
def test_verify_passes_on_documents(xb, objective, precision):
    write_job(
        model={"config": QWEN | BYTES},
        data={"seq_len": 192, "chat_template": "chatml", "packing": objective == "chat"},
        train={"objective": objective, "precision": precision, "micro_batch_size": 2},
        parallel={"ep": 2},
        moe=CHOSEN_WEIGHT,
    )
    result = verify(xb, "--devices", 2)
    assert result.status == 0, result.out + result.err


@pytest.mark.exhaustive
def test_rehearsal_lowers_ep_to_its_replicas(xb):
    write_job(model={"config": QWEN | BYTES}, parallel={"ep": 8}, moe=CHOSEN_WEIGHT)
    result = xb("train", "job.toml", "--platform", "cpu", "--rehearse", "--output", "rehearsal")
    assert result.status == 0, result.err
    assert "lowers parallel.ep to 2" in result.err
    assert read_metrics("rehearsal")[-1]["balance_loss"] > 0

"""The other libraries' optimizers and the weights' average, each against its own library."""

import re
import shutil
from pathlib import Path

import optimi
import pytest
import pytorch_optimizer
import torch
from bitsandbytes.optim import AdamW8bit
from diffusers.training_utils import EMAModel

from tests.checkpoint.runs import assert_identical, stored, train
from tests.harness import run_trace
from tests.jobs import GLOBAL_BATCH, LORA, OPTIMIZER, column, layout, write_job
from tests.reference import assert_gradients, samples_for
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, try_optimizer
from xbackend.errors import InputError

STOCK = {"adamw_optimi": optimi.AdamW, "adamw8bit": AdamW8bit, "prodigy": pytorch_optimizer.Prodigy}
SMALL_TOO = {"min_8bit_size": 256}


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        ({"name": "adamw_optimi"}, {"engine": "deepspeed", "dp": 2, "pp": 2}),
        ({"name": "adamw8bit", "options": SMALL_TOO}, {"engine": "mesh", "dp": 2}),
        ({"name": "adamw8bit", "options": SMALL_TOO}, {"engine": "deepspeed", "pp": 2, "precision": "bf16"}),
        ({"name": "prodigy", "lr": 1.0, "options": {"d0": 1e-3}}, {"engine": "deepspeed", "dp": 2, "lora": LORA}),
        ({"name": "prodigy", "lr": 1.0, "options": {"d0": 1e-3}}, {"engine": "mesh", "dp": 2, "precision": "fp16"}),
    ],
    ids=str,
)
def test_an_update_is_the_stock_optimizers(pretrained, optimizer, options):
    samples, settings = samples_for("gpt2"), OPTIMIZER | optimizer
    trace = run_trace(layout(micro=2, zero=0, optimizer=optimizer, **options), "gpt2", samples, pretrained("gpt2"))
    weights = {name: torch.tensor(trace.weights[0][name], requires_grad=True) for name in trace.grads[0]}
    groups = [{"params": [w for w in weights.values() if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (2, 1)]
    arguments = {"lr": settings["lr"], "betas": tuple(settings["betas"]), "eps": settings["eps"]}
    stock = STOCK[settings["name"]]([g for g in groups if g["params"]], **arguments, **settings.get("options", {}))
    epsilon = {"bf16": 2**-7, "fp16": 2**-10}.get(options.get("precision"))
    for step, grads in enumerate(trace.grads):
        batch = samples[step * GLOBAL_BATCH :][:GLOBAL_BATCH]
        assert_gradients("gpt2", trace.weights[step], batch, grads, *(8 * epsilon, epsilon / 8) if epsilon else ())
        for name, weight in weights.items():
            weight.grad = torch.tensor(grads[name])
        torch.nn.utils.clip_grads_with_norm_(weights.values(), 0.5, torch.tensor(trace.steps[step].grad_norm))
        stock.step()
    for name, weight in weights.items():
        first, last = (torch.tensor(trace.weights[at][name]) for at in (0, -1))
        assert (last - weight).norm() <= 1e-3 * (last - first).norm(), name


@pytest.mark.parametrize(("name", "keeps_up"), [("adamw_optimi", True), ("adamw8bit_kahan", True), ("adamw", False)])
def test_kahan_summation_keeps_updates_that_bf16_would_round_away(name, keeps_up):
    settings = {"name": name, "lr": 1e-3, "weight_decay": 0.0}
    job = layout(engine="mesh", zero=0, precision="bf16", optimizer=settings)
    weight, exact = torch.ones(64, 64, dtype=torch.bfloat16), torch.ones(64, 64)
    ours = UnshardedOptimizer({"weight": weight}, job.with_values(train={"master_weights": False}))
    stock = torch.optim.AdamW([exact], 1e-3, OPTIMIZER["betas"], OPTIMIZER["eps"], weight_decay=0.0)
    for _ in range(100):
        weight.grad, exact.grad = torch.ones_like(weight), torch.ones_like(exact)
        ours.step()
        stock.step()
    assert ours.master("weight").dtype == torch.bfloat16
    assert torch.allclose(weight.float(), exact, atol=2**-7) == keeps_up


@pytest.mark.parametrize(
    ("optimizer", "precision", "first", "second"),
    [
        ({"name": "Prodigy", "lr": 1.0}, "fp32", (2, "parallel.engine=deepspeed"), (2, "parallel.engine=mesh")),
        ({"name": "adamw8bit_kahan", "options": SMALL_TOO}, "bf16", (2, "parallel.pp=2"), None),
        ({"name": "adamw_optimi"}, "bf16", (2, "parallel.engine=mesh"), None),
        ({"name": "adamw_optimi"}, "fp32", (2, "parallel.pp=2"), (1, "parallel.engine=mesh")),
    ],
    ids=str,
)
def test_its_state_resumes(xb, optimizer, precision, first, second):
    """Bit for bit in the same layout."""
    write_job(optimizer=optimizer, train={"steps": 6, "precision": precision}, checkpoint={"every_steps": 3}, ema={})
    train(xb, first[1], devices=first[0], output="straight")
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000006"))
    assert "adamw" in train(xb, "optimizer.name=adamw", "optimizer.options={}", status=2).err
    train(xb, (second or first)[1], devices=(second or first)[0])
    assert column("loss") == pytest.approx(column("loss", "straight"), rel=1e-5)
    if second is None:
        assert_identical(stored(), stored("straight"))
    torch.testing.assert_close(stored(), stored("straight"), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["optimizer.name=prodigy", "parallel.zero=2"], "cannot be sharded. Use parallel.zero = 0"),
        (["optimizer.name=adamw8bit", "parallel.tp=2"], "cannot be sharded. Use parallel.tp = 1"),
        (["optimizer.name=prodigy", "parallel.engine=megatron"], "deepspeed"),
        (["optimizer.name=prodigy", "parallel.engine=mesh", "parallel.pp=2"], "deepspeed"),
        (["optimizer.name=prodgy"], "prodigy"),
        (["optimizer.name=prodigy", "optimizer.options.d_coeff=2"], "d_coef"),
        (["optimizer.name=adahessian"], "second derivatives"),
        (["train.master_weights=false", "train.precision=fp16"], "needs bf16"),
        (["memory.frozen_dtype=float8"], "lora"),
        (["lora.rank=2", "memory.frozen_dtype=float8", "parallel.zero=3", "parallel.engine=mesh"], "parallel.zero"),
        (["lora.rank=2", "memory.swap_blocks=1", "parallel.pp=2"], "parallel.pp"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_launch(xb, settings, cause):
    write_job()
    assert cause in train(xb, *settings, status=2).err


def test_statistics_that_depend_on_the_stages_are_noted(xb):
    write_job(optimizer={"name": "prodigy"}, parallel={"pp": 2})
    assert "stage" in xb("check", "job.toml").out


#: Kron balances its preconditioner at random, which by default is too seldom to show in a few updates.
KRON = {"name": "kron", "betas": None, "eps": None, "options": {"balance_prob": 0.5}}


@pytest.mark.exhaustive
def test_an_optimizer_that_draws_from_numpy_resumes_bit_for_bit(xb):
    write_job(optimizer=KRON, parallel={"engine": "mesh", "zero": 0}, train={"steps": 6})
    train(xb, output="straight")
    train(xb, "train.steps=2")
    train(xb)
    assert_identical(stored(), stored("straight"))


def test_nearly_every_name_in_pytorch_optimizer_updates_and_resumes():
    refused, needed = [], {"bsam": {"num_data": 100}, "ranger21": {"num_iterations": 100}}
    for name in pytorch_optimizer.get_supported_optimizers():
        settings = {"name": name, "betas": None, "eps": None, "options": needed.get(name, {})}
        try:
            try_optimizer(layout(engine="mesh", zero=0, optimizer=settings))
        except InputError:
            refused.append(name)
    manual = (Path(__file__).parents[2] / "docs/optimizers-and-memory.md").read_text()
    assert refused == re.findall(r"`(\w+)`", re.search(r"These are refused:(.*?)\.\s", manual, re.S)[1])


@pytest.mark.parametrize(
    ("ema", "options"),
    [
        ({"decay": 0.2}, {"dp": 2, "tp": 2}),
        ({"start_step": 1}, {"engine": "deepspeed", "dp": 2, "zero": 3, "precision": "bf16"}),
        ({}, {"engine": "mesh", "dp": 2, "pp": 2, "lora": LORA}),
    ],
    ids=str,
)
def test_the_average_is_diffusers_and_sharded_like_the_moments(pretrained, ema, options):
    job = layout(micro=2, ema=ema, **options).with_values(train={"steps": 4})
    trace = run_trace(job, "gpt2", samples_for("gpt2", 4), pretrained("gpt2"))
    assert trace.average.keys() == trace.grads[0].keys()
    history = [[torch.tensor(weights[name], requires_grad=True) for name in trace.average] for weights in trace.weights]
    stock = EMAModel(history[0], job.ema.decay, update_after_step=job.ema.start_step)
    for weights in history[1:]:
        stock.step(weights)
    torch.testing.assert_close(list(map(torch.tensor, trace.average.values())), stock.shadow_params)

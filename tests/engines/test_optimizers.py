"""Third-party optimizers and the moving average of the weights match their own libraries, and resume exactly."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import optimi
import pytest
import pytorch_optimizer
import torch
from bitsandbytes.optim import AdamW8bit
from diffusers.training_utils import EMAModel

from tests.checkpoint.runs import assert_identical, read_saved_tensors, train
from tests.engines.stock_optimizers import OWN_DEFAULTS, assert_same_updates, starting_weights
from tests.harness import run_trace
from tests.jobs import LORA, OPTIMIZER, column, layout, write_job
from tests.reference import assert_gradients, samples_for
from xbackend.engines.optimizers.trial import try_optimizer
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer
from xbackend.errors import InputError

STOCK_CLASSES = {"adamw_optimi": optimi.AdamW, "adamw8bit": AdamW8bit, "prodigy": pytorch_optimizer.Prodigy}
#: By default, bitsandbytes would keep the state of the tiny models' weights in 32 bits.
QUANTIZE_SMALL_WEIGHTS = {"min_8bit_size": 256}
ADAMW_8BIT = {"name": "adamw8bit", "options": QUANTIZE_SMALL_WEIGHTS}
PRODIGY = {"name": "prodigy", "lr": 1.0, "options": {"d0": 1e-3}}


def build_stock_optimizer(weights, settings):
    """Build the library's own optimizer from a job's `[optimizer]` table, with no decay for vectors."""
    matrices = [weight for weight in weights.values() if weight.ndim == 2]
    vectors = [weight for weight in weights.values() if weight.ndim == 1]
    groups = [{"params": matrices, "weight_decay": settings["weight_decay"]}]
    if vectors:
        groups.append({"params": vectors, "weight_decay": 0.0})

    stock_class = STOCK_CLASSES[settings["name"]]
    options = settings.get("options", {})
    return stock_class(groups, lr=settings["lr"], betas=tuple(settings["betas"]), eps=settings["eps"], **options)


@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ({"name": "adamw_optimi"}, {"engine": "deepspeed", "dp": 2, "pp": 2}),
        (ADAMW_8BIT, {"engine": "mesh", "dp": 2}),
        (ADAMW_8BIT, {"engine": "deepspeed", "pp": 2, "precision": "bf16"}),
        (PRODIGY, {"engine": "deepspeed", "dp": 2, "lora": LORA}),
        (PRODIGY, {"engine": "mesh", "dp": 2, "precision": "fp16"}),
    ],
    ids=str,
)
def test_updates_match_the_librarys_own_optimizer(pretrained, optimizer, settings):
    job = layout(micro=2, zero=0, optimizer=optimizer, **settings)
    samples = samples_for("gpt2")

    trace = run_trace(job, "gpt2", samples, pretrained("gpt2"))

    assert_gradients("gpt2", samples, trace, job.train.precision)
    weights = starting_weights(trace)
    stock_optimizer = build_stock_optimizer(weights, OPTIMIZER | optimizer)
    assert_same_updates(trace, stock_optimizer, weights, clip_grad_norm=OPTIMIZER["clip_grad_norm"])


@pytest.mark.parametrize(
    ("name", "matches_fp32"), [("adamw_optimi", True), ("adamw8bit_kahan", True), ("adamw", False)]
)
def test_kahan_summation_keeps_updates_that_bf16_would_round_away(name, matches_fp32):
    lr = 1e-3
    job = layout(engine="mesh", zero=0, precision="bf16", optimizer={"name": name, "lr": lr, "weight_decay": 0.0})
    bf16_weight = torch.ones(64, 64, dtype=torch.bfloat16)
    optimizer = UnshardedOptimizer({"weight": bf16_weight}, job.with_values(train={"master_weights": False}))
    fp32_weight = torch.ones(64, 64)
    stock_optimizer = torch.optim.AdamW([fp32_weight], lr, OPTIMIZER["betas"], OPTIMIZER["eps"], weight_decay=0.0)

    for _ in range(100):
        bf16_weight.grad = torch.ones_like(bf16_weight)
        fp32_weight.grad = torch.ones_like(fp32_weight)
        optimizer.step()
        stock_optimizer.step()

    assert optimizer.master("weight").dtype == torch.bfloat16
    assert torch.allclose(bf16_weight.float(), fp32_weight, atol=2**-7) == matches_fp32


class Launch(NamedTuple):
    """How a run is started: on how many devices, and with which `--set`."""

    devices: int
    setting: str


ON_DEEPSPEED = Launch(2, "parallel.engine=deepspeed")
ON_MESH = Launch(2, "parallel.engine=mesh")
ON_ONE_DEVICE = Launch(1, "parallel.engine=mesh")
IN_A_PIPELINE = Launch(2, "parallel.pp=2")


@pytest.mark.parametrize(
    ("optimizer", "precision", "first", "resumed"),
    [
        ({"name": "Prodigy", "lr": 1.0}, "fp32", ON_DEEPSPEED, ON_MESH),
        ({"name": "adamw8bit_kahan", "options": QUANTIZE_SMALL_WEIGHTS}, "bf16", IN_A_PIPELINE, IN_A_PIPELINE),
        ({"name": "adamw_optimi"}, "bf16", ON_MESH, ON_MESH),
        ({"name": "adamw_optimi"}, "fp32", IN_A_PIPELINE, ON_ONE_DEVICE),
    ],
    ids=str,
)
def test_state_resumes_in_any_layout_and_bit_for_bit_in_the_same(xb, optimizer, precision, first, resumed):
    write_job(optimizer=optimizer, train={"steps": 6, "precision": precision}, checkpoint={"every_steps": 3}, ema={})
    train(xb, first.setting, devices=first.devices, output="straight")
    shutil.copytree("straight", "run", ignore=shutil.ignore_patterns("step-00000006"))

    with_another_optimizer = train(xb, "optimizer.name=adamw", "optimizer.options={}", status=2)
    assert "adamw" in with_another_optimizer.err

    train(xb, resumed.setting, devices=resumed.devices)
    assert column("loss") == pytest.approx(column("loss", "straight"), rel=1e-5)
    torch.testing.assert_close(read_saved_tensors(), read_saved_tensors("straight"), rtol=1e-3, atol=1e-5)
    if resumed == first:
        assert_identical(read_saved_tensors(), read_saved_tensors("straight"))


@pytest.mark.parametrize(
    ("settings", "message"),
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
def test_unsupported_settings_are_refused_before_launch(xb, settings, message):
    write_job()
    assert message in train(xb, *settings, status=2).err


def test_check_notes_that_prodigy_keeps_statistics_per_pipeline_stage(xb):
    write_job(optimizer={"name": "prodigy"}, parallel={"pp": 2})
    assert "stage" in xb("check", "job.toml").out


@pytest.mark.exhaustive
def test_an_optimizer_that_draws_from_numpy_resumes_bit_for_bit(xb):
    # Kron balances its preconditioner at random, which by default happens too seldom to show in a few updates.
    kron = {"name": "kron", **OWN_DEFAULTS, "options": {"balance_prob": 0.5}}
    write_job(optimizer=kron, parallel={"engine": "mesh", "zero": 0}, train={"steps": 6})

    train(xb, output="straight")
    train(xb, "train.steps=2")
    train(xb)

    assert_identical(read_saved_tensors(), read_saved_tensors("straight"))


def test_every_name_in_pytorch_optimizer_updates_and_resumes_unless_the_manual_lists_it_as_refused():
    required_options = {"bsam": {"num_data": 100}, "ranger21": {"num_iterations": 100}}
    refused = []
    for name in pytorch_optimizer.get_supported_optimizers():
        optimizer = {"name": name, **OWN_DEFAULTS, "options": required_options.get(name, {})}
        try:
            try_optimizer(layout(engine="mesh", zero=0, optimizer=optimizer))
        except InputError:
            refused.append(name)

    manual = (Path(__file__).parents[2] / "docs/optimizers-and-memory.md").read_text()
    sentence = re.search(r"These are refused:(.*?)\.\s", manual, re.S)[1]
    assert refused == re.findall(r"`(\w+)`", sentence)


@pytest.mark.parametrize(
    ("ema", "settings"),
    [
        ({"decay": 0.2}, {"dp": 2, "tp": 2}),
        ({"start_step": 1}, {"engine": "deepspeed", "dp": 2, "zero": 3, "precision": "bf16"}),
        ({}, {"engine": "mesh", "dp": 2, "pp": 2, "lora": LORA}),
    ],
    ids=str,
)
def test_ema_matches_diffusers_and_is_sharded_like_the_moments(pretrained, ema, settings):
    job = layout(micro=2, ema=ema, **settings).with_values(train={"steps": 4})

    # run_trace asserts that the average's pieces lie where the moments' do.
    trace = run_trace(job, "gpt2", samples_for("gpt2", updates=4), pretrained("gpt2"))

    def as_parameters(weights):
        return [torch.tensor(weights[name], requires_grad=True) for name in trace.average]

    assert trace.average.keys() == trace.grads[0].keys()
    stock_average = EMAModel(as_parameters(trace.weights[0]), job.ema.decay, update_after_step=job.ema.start_step)
    for weights in trace.weights[1:]:
        stock_average.step(as_parameters(weights))
    average = [torch.tensor(values) for values in trace.average.values()]
    torch.testing.assert_close(average, stock_average.shadow_params)

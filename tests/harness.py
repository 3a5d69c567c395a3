"""Runs an engine for a few updates and brings back all that it held. The fork server imports this once."""

import contextlib
import gc
import importlib
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
import transformers

from tests.diffusion.stock import TRANSFORMERS, vae_scales
from tests.jobs import CONFIGS
from tests.toy_family import ToyFamily
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.launch.workers import run_workers
from xbackend.modeling.lora import LoraFamily, is_adapter
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.spec.registry import backend_spec, family_spec, load_object
from xbackend.training.batches import micro_batches

for _name in (
    *("backends.ascend.runtime", "backends.cuda.runtime", "models.gpt2.family", "models.llama.family"),
    *("engines.megatron.engine", "engines.deepspeed.engine", "engines.mesh.engine"),
    *(f"models.{name}.family" for name in ("cogvideox", "flux", "hidream", "pyramid_flow", "wan")),
    *("tasks.denoising.task", "tasks.pretraining.task", "training.run", "verify.engine_run"),
):
    importlib.import_module(f"xbackend.{_name}")
for _name in ("Llama", "Mistral", "Qwen2", "Qwen3"):
    getattr(transformers, f"{_name}ForCausalLM")
_ = transformers.GPT2LMHeadModel, transformers.T5EncoderModel, transformers.UMT5EncoderModel, transformers.CLIPTextModel
# Collecting would touch, and so copy, every page that the ranks share.
gc.freeze()

TIMEOUT = 120


def load_family(model, precision="fp32"):
    if model == "toy":
        return ToyFamily({}, precision)
    if isinstance(model, str) and model in TRANSFORMERS:
        spec = family_spec(model.partition("-")[0])
        vae = {"vae": vae_scales(model)} if model == "wan" else {}
        return spec.load(spec.merge({}, TRANSFORMERS[model] | vae), precision)
    config = CONFIGS[model] if isinstance(model, str) else model
    return family_spec("gpt2" if config["model_type"] == "gpt2" else "llama").load(config, precision)


def spawn(count, function, *arguments):
    """`function(placement, *arguments)` on `count` ranks."""
    return run_workers(count, f"{function.__module__}:{function.__name__}", *arguments, timeout=TIMEOUT)


def wrap(owner, name, wrapper):
    """Inside a rank, replace a function by `wrapper(function, *arguments)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@contextlib.contextmanager
def started(rank_info, job, model, weights=None, platform="cpu", emulate=False):
    family = load_family(model, job.train.precision)
    if job.lora:
        family = LoraFamily(family, resolve_lora(JobFile(job, "job", Path())))
    with backend_spec(platform).load(job.backend, emulate) as backend:
        backend.start(rank_info)
        engine = engine_spec(job.parallel.engine).load(job, family, backend)
        fill_random(engine.pieces("weight"), family, job.train.seed, no_zeros=True)
        if weights:
            fill_pretrained((p for p in engine.pieces("weight") if not is_adapter(p.name)), family, weights)
        engine.start_average()
        engine.weights_changed()
        yield family, backend, engine


def snapshot(engine, kind):
    scale = engine.gradient_scale if kind == "grad" else 1
    return [
        (p.name, p.full_shape, p.slices, p.is_replica, (p.view.float() / scale).cpu().numpy())
        for p in engine.pieces(kind)
    ]


def assemble(snapshots):
    """Whole tensors from every rank's pieces, which must leave no hole, and agree to the bit where they overlap."""
    tensors, covered, owners = {}, {}, {}
    for name, shape, slices, is_replica, values in (piece for pieces in snapshots for piece in pieces):
        tensor = tensors.setdefault(name, np.zeros(shape, np.float32))
        seen = covered.setdefault(name, np.zeros(shape, bool))[slices]
        assert np.array_equal(tensor[slices][seen], values[seen], equal_nan=True), f"replicas of {name} differ"
        tensor[slices], covered[name][slices] = values, True
        owners.setdefault(name, np.zeros(shape, int))[slices] += not is_replica
    assert all((count == 1).all() for count in owners.values()), "some elements have no owner, or several"
    return tensors


@dataclass
class Trace:
    """Per update. `weights` has those before each update, and those after the last."""

    losses: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    grads: list = field(default_factory=list)
    eval_loss: float = 0.0
    average: object = ()


def _trace_rank(rank_info, fault, job, model, samples, *options):
    if fault:
        fault()
    trace = Trace()
    with started(rank_info, job, model, *options) as (family, _, engine):
        trace.weights.append(snapshot(engine, "weight"))
        for step in range(1, job.train.steps + 1):
            trace.losses.append(float(engine.backward(micro_batches(job, family, samples, engine.dp_rank, step))))
            trace.grads.append(snapshot(engine, "grad"))
            trace.steps.append(engine.step(job.optimizer.lr))
            trace.weights.append(snapshot(engine, "weight"))
            if step == 2:
                # Between updates, since an evaluation must leave no trace in the next one.
                total, weight = engine.evaluate(micro_batches(job, family, samples, engine.dp_rank, 1))
                trace.eval_loss = float(total / weight)
        if job.ema:
            trace.average = snapshot(engine, "ema")
            assert [piece[:4] for piece in trace.average] == [piece[:4] for piece in snapshot(engine, "exp_avg")]
    return trace


def run_trace(job, model, samples, weights=None, platform="cpu", emulate=False, fault=None):
    """`fault` is called in each rank before anything is built."""
    ranks = spawn(job.world_size, _trace_rank, fault, job, model, samples, weights, platform, emulate)
    first = ranks[0]
    assert all(repr((rank.losses, rank.steps)) == repr((first.losses, first.steps)) for rank in ranks)
    weights, grads = (
        [assemble(at_step) for at_step in zip(*(getattr(rank, kind) for rank in ranks), strict=True)]
        for kind in ("weights", "grads")
    )
    return Trace(first.losses, first.steps, weights, grads, first.eval_loss, assemble(r.average for r in ranks))


def _faulty(rank_info, fault, worker, *arguments):
    fault()
    return load_object(worker)(rank_info, *arguments)


@contextlib.contextmanager
def run_with_fault(fault):
    """The workers of a command in this process call `fault` first."""

    def run(count, worker, *arguments):
        return spawn(count, _faulty, fault or tuple, worker, *arguments)

    with mock.patch("xbackend.launch.machine.run_workers", run):
        yield

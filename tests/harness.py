"""Runs an engine for a few updates and brings back all that it held. The fork server imports this once."""

import contextlib
from dataclasses import dataclass, field

import numpy as np
import transformers
import xbackend.backends.ascend.runtime
import xbackend.backends.cuda.runtime
import xbackend.models.gpt2.family
import xbackend.models.llama.family

import xbackend.engines.megatron.engine
import xbackend.training.run  # noqa: F401
from tests.jobs import CONFIGS
from tests.toy_family import ToyFamily
from xbackend.launch.workers import run_workers
from xbackend.spec.engine import engine_spec
from xbackend.spec.registry import backend_spec, family_spec
from xbackend.training.batches import micro_batches
from xbackend.training.weights import fill_pretrained, fill_random

for _name in ("Llama", "Mistral", "Qwen2", "Qwen3"):
    getattr(transformers, f"{_name}ForCausalLM")
_ = transformers.GPT2LMHeadModel

TIMEOUT = 120


def load_family(model, precision="fp32"):
    if model == "toy":
        return ToyFamily({}, precision)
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
def started(placement, job, model, weights=None, platform="cpu", emulate=False):
    family = load_family(model, job.train.precision)
    with backend_spec(platform).load(job.backend, emulate) as backend:
        backend.start(placement)
        engine = engine_spec(job.parallel.engine).load(job, family, backend)
        if weights:
            fill_pretrained(engine.pieces("weight"), family, weights)
        else:
            fill_random(engine.pieces("weight"), family, job.train.seed, no_zeros=True)
        engine.weights_changed()
        yield family, backend, engine


def snapshot(engine, kind):
    return [(p.name, p.full_shape, p.slices, p.view.float().cpu().numpy().copy()) for p in engine.pieces(kind)]


def assemble(snapshots):
    """Whole tensors from every rank's pieces, which must leave no hole, and agree to the bit where they overlap."""
    tensors, covered = {}, {}
    for name, shape, slices, values in (piece for pieces in snapshots for piece in pieces):
        tensor = tensors.setdefault(name, np.zeros(shape, np.float32))
        seen = covered.setdefault(name, np.zeros(shape, bool))[slices]
        assert np.array_equal(tensor[slices][seen], values[seen], equal_nan=True), f"replicas of {name} differ"
        tensor[slices], covered[name][slices] = values, True
    assert all(mask.all() for mask in covered.values()), "some elements belong to no rank"
    return tensors


@dataclass
class Trace:
    """Per update. `weights` has those before each update, and those after the last."""

    losses: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    grads: list = field(default_factory=list)
    eval_loss: float = 0.0


def _trace_rank(placement, fault, job, model, samples, *options):
    if fault:
        fault()
    trace = Trace()
    with started(placement, job, model, *options) as (family, _, engine):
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
    return Trace(first.losses, first.steps, weights, grads, first.eval_loss)

"""Running an engine on several ranks for a few updates, and bringing back all of its state.

The tests' fork server imports this module once, so what is imported here costs the ranks nothing.
"""

import contextlib
import gc
import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import transformers
from xbackend.tasks.dpo.objective import DpoFamily

from tests.diffusion.stock import TRANSFORMERS, vae_scales
from tests.jobs import CONFIGS
from tests.toy_family import ToyFamily
from xbackend.backend import Backend
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.job.engine_spec import engine_spec
from xbackend.job.file import JobFile
from xbackend.job.lora import resolve_lora
from xbackend.launch.workers import run_workers
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import MOMENTS
from xbackend.spec.registry import backend_spec, family_spec, find_family_by, load_object
from xbackend.training.batches import build_micro_batches
from xbackend.training.starting_scores import with_starting_scores

_TIMEOUT_SECONDS = 120

#: The modules under `xbackend` that a worker would import on demand.
_PRELOADED_MODULES = (
    "backends.ascend.runtime",
    "backends.cuda.runtime",
    "models.causal.probe",
    "models.gpt2.family",
    "models.llama.family",
    "engines.megatron.engine",
    "engines.deepspeed.engine",
    "engines.mesh.engine",
    "models.cogvideox.family",
    "models.flux.family",
    "models.hidream.family",
    "models.pyramid_flow.family",
    "models.wan.family",
    "tasks.denoising.task",
    "tasks.dpo.task",
    "tasks.pretraining.task",
    "training.run",
    "verify.engine_run",
)
#: transformers imports a model's module when its class is first looked up.
_PRELOADED_CLASSES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "DeepseekV3ForCausalLM",
    "GPT2LMHeadModel",
    "T5EncoderModel",
    "UMT5EncoderModel",
    "CLIPTextModel",
)


def _preload():
    for module_name in _PRELOADED_MODULES:
        importlib.import_module(f"xbackend.{module_name}")
    for class_name in _PRELOADED_CLASSES:
        getattr(transformers, class_name)
    # The garbage collector would touch, and so copy, every page that the forked ranks share.
    gc.freeze()


_preload()


def load_family(model, precision="fp32"):
    """Return the family of a tiny model. `model` is "toy", a name in CONFIGS or TRANSFORMERS, or a config."""
    if model == "toy":
        return ToyFamily({}, precision)

    if isinstance(model, str) and model in TRANSFORMERS:
        spec = family_spec(model.partition("-")[0])
        config = dict(TRANSFORMERS[model])
        if model == "wan":
            config["vae"] = vae_scales(model)
        return spec.load(spec.merge({}, config), precision)

    config = CONFIGS[model] if isinstance(model, str) else model
    spec = find_family_by("model_types", config["model_type"]) or family_spec("causal")
    return spec.load(config, precision)


def spawn(count, function, *arguments):
    """Call `function(rank_info, *arguments)` on `count` ranks, and return each rank's result."""
    worker = f"{function.__module__}:{function.__name__}"
    return run_workers(count, worker, *arguments, timeout=_TIMEOUT_SECONDS)


def wrap(owner, name, wrapper):
    """Replace `owner.name` so that it calls `wrapper(original, ...)`. Use this only inside a rank: it is not undone."""
    original = getattr(owner, name)

    def wrapped(*args, **kwargs):
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


class StartedRank(NamedTuple):
    family: Family
    backend: Backend
    engine: Engine


@contextlib.contextmanager
def started(rank_info, job, model, weights=None, platform="cpu", emulate=False):
    """Inside a rank, start the backend and the job's engine, and fill the weights.

    `weights` is a pretrained folder. Whatever it does not have is random, and no weight is left at zero.
    """
    family = load_family(model, job.train.precision)
    if job.train.objective == "dpo":
        family = DpoFamily(family, job.dpo)
    if job.lora:
        family = LoraFamily(family, resolve_lora(JobFile(job, "job", Path())))

    with backend_spec(platform).load(job.backend, emulate) as backend:
        backend.start(rank_info)
        engine = engine_spec(job.parallel.engine).load(job, family, backend)

        fill_random(engine.pieces("weight"), family, job.train.seed, no_zeros=True)
        if weights:
            base_pieces = (piece for piece in engine.pieces("weight") if not is_lora_matrix(piece.name))
            fill_pretrained(base_pieces, family, weights)
            engine.fill_nf4_weights(lambda pieces: fill_pretrained(pieces, family, weights), family.dtype)
        engine.start_average()
        engine.weights_changed()
        yield StartedRank(family, backend, engine)


class _PiecePosition(NamedTuple):
    """Where a piece lies in its unsharded tensor."""

    name: str
    full_shape: tuple[int, ...]
    slices: tuple[slice, ...]
    is_replica: bool


class _PieceCopy(NamedTuple):
    """A piece as plain data, which a rank can send back to the test."""

    position: _PiecePosition
    values: np.ndarray


def _copy_pieces(engine, kind):
    """Copy this rank's pieces of one kind of state, in fp32. Gradients are divided by their scale."""
    scale = engine.gradient_scale if kind == "grad" else 1
    copies = []
    for piece in engine.pieces(kind):
        position = _PiecePosition(piece.name, piece.full_shape, piece.slices, piece.is_replica)
        values = piece.view.float() / scale
        copies.append(_PieceCopy(position, values.cpu().numpy()))
    return copies


def _assemble(copies_by_rank):
    """Return the unsharded tensors by name. Every element must have one owner, and replicas must agree to the bit."""
    tensors = {}
    is_filled = {}
    owner_counts = {}
    for copies in copies_by_rank:
        for position, values in copies:
            name = position.name
            if name not in tensors:
                tensors[name] = np.zeros(position.full_shape, np.float32)
                is_filled[name] = np.zeros(position.full_shape, bool)
                owner_counts[name] = np.zeros(position.full_shape, int)

            overlap = is_filled[name][position.slices]
            earlier_values = tensors[name][position.slices][overlap]
            assert np.array_equal(earlier_values, values[overlap], equal_nan=True), f"replicas of {name} differ"

            tensors[name][position.slices] = values
            is_filled[name][position.slices] = True
            if not position.is_replica:
                owner_counts[name][position.slices] += 1

    for name, counts in owner_counts.items():
        assert (counts == 1).all(), f"some elements of {name} have no owner, or several"
    return tensors


@dataclass
class Trace:
    """All that happened in a few updates. In what `run_trace` returns, state is unsharded arrays by name."""

    #: The loss of each update.
    losses: list = field(default_factory=list)
    #: The StepResult of each update.
    steps: list = field(default_factory=list)
    #: The weights before each update, and those after the last.
    weights: list = field(default_factory=list)
    #: The gradients of each update, before clipping.
    grads: list = field(default_factory=list)
    #: The loss of the first batch, evaluated after the second update.
    eval_loss: float = 0.0
    #: The moving average of the weights after the last update, if the job keeps one.
    average: object = ()
    #: For a model with experts: the balancing metrics of each update, and Adam's moments after the last, by kind.
    balance: list = field(default_factory=list)
    moments: dict = field(default_factory=dict)


def _trace_rank(rank_info, fault, job, model, samples, *start_options):
    """Run the job's updates on one rank, and return a Trace of this rank's pieces."""
    if fault:
        fault()

    trace = Trace()
    with started(rank_info, job, model, *start_options) as (family, _, engine):
        samples = with_starting_scores(
            samples, job, family, score=engine.score, dp_rank=engine.dp_rank, steps=job.train.steps
        )
        trace.weights.append(_copy_pieces(engine, "weight"))
        for step in range(1, job.train.steps + 1):
            loss = engine.backward(build_micro_batches(job, family, samples, engine.dp_rank, step))
            trace.losses.append(float(loss))
            trace.balance.append(dict(zip(engine.balancer.metric_names, engine.balancer.metrics.tolist(), strict=True)))
            trace.grads.append(_copy_pieces(engine, "grad"))
            trace.steps.append(engine.step(job.optimizer.lr))
            trace.weights.append(_copy_pieces(engine, "weight"))

            # The evaluation is between updates, to show that it has no effect on the next one.
            if step == 2:
                evaluation = engine.evaluate(build_micro_batches(job, family, samples, engine.dp_rank, 1))
                trace.eval_loss = float(evaluation.summed_loss / evaluation.total_weight)

        if family.plan.experts and job.optimizer.name == "adamw":
            trace.moments = {kind: _copy_pieces(engine, kind) for kind in MOMENTS}
        if job.ema:
            trace.average = _copy_pieces(engine, "ema")
            moments = _copy_pieces(engine, "exp_avg")
            assert [copy.position for copy in trace.average] == [copy.position for copy in moments]
    return trace


def run_trace(job, model, samples, weights=None, platform="cpu", emulate=False, fault=None):
    """Run the job's updates on `samples`, and return their Trace.

    `weights` is a pretrained folder. `fault` is a function that each rank calls before anything is built.
    """
    ranks = spawn(job.world_size, _trace_rank, fault, job, model, samples, weights, platform, emulate)

    # The results are compared as text, because a NaN would not equal itself.
    first = ranks[0]
    for rank in ranks:
        assert repr(rank.losses) == repr(first.losses)
        assert repr(rank.steps) == repr(first.steps)
        assert repr(rank.balance) == repr(first.balance)

    weights_by_update = zip(*(rank.weights for rank in ranks), strict=True)
    grads_by_update = zip(*(rank.grads for rank in ranks), strict=True)
    return Trace(
        losses=first.losses,
        steps=first.steps,
        weights=[_assemble(copies) for copies in weights_by_update],
        grads=[_assemble(copies) for copies in grads_by_update],
        eval_loss=first.eval_loss,
        average=_assemble(rank.average for rank in ranks),
        balance=first.balance,
        moments={kind: _assemble(rank.moments[kind] for rank in ranks) for kind in first.moments},
    )


def _run_worker_after_fault(rank_info, fault, worker, *arguments):
    if fault:
        fault()
    return load_object(worker)(rank_info, *arguments)


@contextlib.contextmanager
def run_with_fault(fault):
    """Inside this context, the workers of an `xb` command call `fault` first, unless that is None."""

    def run_faulty_workers(count, worker, *arguments):
        return spawn(count, _run_worker_after_fault, fault, worker, *arguments)

    with mock.patch("xbackend.launch.machine.run_workers", run_faulty_workers):
        yield

"""Trying a job's optimizer on a tiny model before launch, to find out whether a run could train and resume with it.

The launcher and the planner call `try_optimizer`. Third-party optimizers vary too much to be judged by their names.
"""

import io
import pickle
import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from xbackend.engines.optimizers.groups import Role
from xbackend.engines.optimizers.seeding import seed_global_generators
from xbackend.engines.optimizers.unsharded import UnshardedOptimizer, load_exported_state
from xbackend.errors import InputError
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.messages import note

#: The trial model has a weight for each kind of parameter group.
_SHAPES = {"matrix": (8, 8), "other": (16, 8), "embedding": (16, 8), "vector": (8,)}
_ROLES: dict[str, Role] = {"embedding": "embedding"}
_UPDATES = 8
_UPDATES_BEFORE_SAVING = 3
#: The trial weights are about 1. A change up to this size is rounding, as from averaging a weight with itself.
_ROUNDING_ERROR = 1e-4


@dataclass(frozen=True, kw_only=True)
class _TrialResult:
    """How an optimizer behaved on the trial model."""

    resumes_exactly: bool
    #: Whether the weights move in the same way at the learning rates 0 and 1.
    ignores_lr: bool
    #: The largest change of a weight at the learning rate 0.
    max_movement_at_zero_lr: float


def try_optimizer(job: Job) -> None:
    """Raise InputError unless the job's optimizer updates a tiny model, and resumes exactly from its saved state.

    Also warn if the optimizer does not follow the learning rate.
    """
    name = job.optimizer.name
    cannot_resume = f"{name} keeps state that a checkpoint cannot hold, so runs cannot resume. Use another optimizer."
    try:
        result = _run_trial(job)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(cannot_resume) from None
    except Exception as error:  # The optimizers come from other libraries, and raise all kinds of errors.
        first_line = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} failed on a small trial model ({type(error).__name__}: {first_line}). Check optimizer.options. "
            "An optimizer that needs a closure, second derivatives or the model itself cannot be used."
        ) from None

    if not result.resumes_exactly:
        raise InputError(cannot_resume)
    if result.ignores_lr:
        note(f"warning: optimizer.lr and the schedule have no effect: {name} chooses its own step sizes")
    elif result.max_movement_at_zero_lr > _ROUNDING_ERROR:
        note(f"warning: {name} moves the weights even at a rate of 0, so warm-up and decay have only a partial effect")


def _run_trial(job: Job) -> _TrialResult:
    """Train the trial model on the CPU. torch's random state is restored afterwards, and warnings are suppressed."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        resumes_exactly = _resumes_exactly(job)
        movement_at_zero = _measure_movement(job, lr=0.0)
        moves_at_zero = bool(movement_at_zero.any())
        return _TrialResult(
            resumes_exactly=resumes_exactly,
            ignores_lr=moves_at_zero and torch.equal(movement_at_zero, _measure_movement(job, lr=1.0)),
            max_movement_at_zero_lr=float(movement_at_zero.abs().max()),
        )


def _resumes_exactly(job: Job) -> bool:
    """Return whether an optimizer that is restored from saved state continues exactly as the original does."""
    weights = _make_initial_weights(job)
    original = UnshardedOptimizer(weights, job, _ROLES)
    _run_updates(original, weights, range(_UPDATES_BEFORE_SAVING))

    saved = io.BytesIO()
    torch.save(original.export_state(), saved)
    saved.seek(0)

    resumed_weights = {name: weight.clone() for name, weight in weights.items()}
    resumed = UnshardedOptimizer(resumed_weights, job, _ROLES)
    resumed.import_state([load_exported_state(saved)])

    remaining_updates = range(_UPDATES_BEFORE_SAVING, _UPDATES)
    _run_updates(original, weights, remaining_updates)
    _run_updates(resumed, resumed_weights, remaining_updates)
    return torch.equal(_concatenate(weights).nan_to_num(), _concatenate(resumed_weights).nan_to_num())


def _measure_movement(job: Job, *, lr: float) -> Tensor:
    """Return how far each element of the weights moves in a few updates at the given learning rate."""
    weights = _make_initial_weights(job)
    before = _concatenate(weights)

    optimizer = UnshardedOptimizer(weights, job, _ROLES)
    optimizer.param_groups[0]["lr"] = lr
    _run_updates(optimizer, weights, range(_UPDATES))
    return _concatenate(weights) - before


def _make_initial_weights(job: Job) -> dict[str, Tensor]:
    """Return the trial model's weights, which are the same in every call."""
    dtype = torch.float32 if has_master_weights(job) else torch.bfloat16
    torch.manual_seed(0)
    return {name: torch.randn(shape, dtype=dtype) for name, shape in _SHAPES.items()}


def _run_updates(optimizer: UnshardedOptimizer, weights: dict[str, Tensor], updates: range) -> None:
    """Step the optimizer with random gradients that depend only on the number of the update."""
    for update in updates:
        torch.manual_seed(update)
        seed_global_generators(update)
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        optimizer.step()


def _concatenate(weights: dict[str, Tensor]) -> Tensor:
    """Return a flat copy of all the weights."""
    return torch.cat([weight.flatten() for weight in weights.values()])

"""Any library's optimizer over whole tensors, with or without fp32 masters, and its state as plain data."""

import collections
import contextlib
import copy
import functools
import io
import pickle
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import MappingKey, tree_map_with_path

from xbackend.engines.optimizers.adamw import AdamW, scale_gradients
from xbackend.engines.optimizers.draws import seed_global_generators
from xbackend.engines.optimizers.groups import EMBEDDINGS, Role, learning_rate_factor, parameter_groups
from xbackend.engines.optimizers.library import arguments, optimizer_class
from xbackend.errors import InputError
from xbackend.job.optimizer import has_masters, reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.messages import note

_PLAIN = (bool, int, float, Tensor, type(None))
#: An update at the rate 0, as a warm-up begins with, would divide by it, so it is left out.
_DIVIDING_BY_THE_RATE = ("asgd", "ftrl", "gravity")
#: Weights of about 1 that have moved by no more than this were only averaged with themselves.
_ROUNDING = 1e-4


class UnshardedOptimizer(torch.optim.Optimizer):
    """To an engine's library it is an optimizer of the working weights. The real one, inside, has the masters."""

    #: What the next step multiplies the gradients by. None skips it.
    gradient_factor: float | None = 1.0

    def __init__(self, weights: Mapping[str, Tensor], job: Job, roles: Mapping[str, Role] | None = None) -> None:
        super().__init__(list(weights.values()), {"lr": job.optimizer.lr})
        self._roles = roles or {}
        self._weights, self._settings = weights, job.optimizer
        self._copied = {name for name, w in weights.items() if has_masters(job) and w.dtype != torch.float32}
        self._masters = {
            n: nn.Parameter(w.detach().float() if n in self._copied else w.detach()) for n, w in weights.items()
        }

    def master(self, name: str) -> Tensor:
        if name not in self._copied:
            self._masters[name].data = self._weights[name].data  # A library may have moved it.
        return self._masters[name]

    @torch.no_grad()
    def publish_masters(self) -> None:
        for name in self._copied:
            self._weights[name].copy_(self._masters[name])

    @functools.cached_property
    def _inner(self) -> Any:
        """Made late, since some optimizers copy the weights as they are built."""
        settings, kind = self._settings, optimizer_class(self._settings.name)
        groups = parameter_groups({name: self.master(name) for name in self._masters}, self._roles, settings)
        self._group_names = {master: name for name, group in groups.items() for master in group["params"]}
        inner = kind(list(groups.values()), **arguments(settings, kind))
        if hasattr(inner, "train"):
            inner.train()
        self._as_built = copy.deepcopy(self._outside_state(inner))
        return inner

    def _groups(self, inner: Any) -> dict[str, dict[str, Any]]:
        return {self._group_names[group["params"][0]]: group for group in inner.param_groups}

    def _outside_state(self, inner: Any) -> dict[str, dict[str, Any]]:
        """Optimizers keep what is not per weight in any of three places."""
        parts = {
            "state": {key: value for key, value in inner.state.items() if isinstance(key, str)},
            "attributes": {key: value for key, value in vars(inner).items() if isinstance(value, _PLAIN)},
        }
        for name, group in self._groups(inner).items():
            parts[name] = {key: value for key, value in group.items() if key != "params"}
        return parts

    def step(self, closure: Any = None) -> Any:
        if self.gradient_factor is None:
            return
        if self._settings.name in _DIVIDING_BY_THE_RATE and self.param_groups[0]["lr"] == 0:
            return
        for name, weight in self._weights.items():
            master = self.master(name)
            master.grad = torch.zeros_like(master) if weight.grad is None else weight.grad.to(master.dtype)
        scale_gradients(self._masters.values(), self.gradient_factor)
        for name, group in self._groups(self._inner).items():
            group["lr"] = self.param_groups[0]["lr"] * learning_rate_factor(name, self._settings)
        self._inner.step()
        for master in self._masters.values():
            master.grad = None
        self.publish_masters()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """For a schedule-free optimizer: inside, the weights are its average."""
        # Its `train` would undo its `eval` only up to rounding, and an evaluation would then change the run.
        training = {name: self.master(name).detach().to("cpu", copy=True) for name in self._masters}
        self._inner.eval()
        self.publish_masters()
        try:
            yield
        finally:
            self._inner.train()
            for name, values in training.items():
                self.master(name).detach().copy_(values)
            self.publish_masters()

    def export_state(self) -> dict[str, Any]:
        """Per weight by upstream name; and of the rest, what the updates have changed, which no job's key sets."""
        inner, names = self._inner, {master: name for name, master in self._masters.items()}
        changed = {
            part: {
                k: v for k, v in values.items() if k != "lr" and _differs(v, self._as_built.get(part, {}).get(k, ()))
            }
            for part, values in self._outside_state(inner).items()
        }
        return {"weights": {names[key]: own for key, own in inner.state.items() if key in names}, "shared": changed}

    def import_state(self, stages: Iterable[Mapping[str, Any]]) -> None:
        """What each pipeline stage exported. Of what is not per weight, an earlier stage's prevails."""
        inner, device = self._inner, next(iter(self._masters.values())).device

        def place(path: Any, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            # Counts of steps stay on the host, where optimizers keep them.
            return value.to("cpu" if path[-1] == MappingKey("step") else device, copy=True)

        moved = functools.partial(tree_map_with_path, place)

        stages = list(stages)
        groups = self._groups(inner)
        if (EMBEDDINGS in groups) != (EMBEDDINGS in stages[0]["shared"]):
            began_with = "false" if EMBEDDINGS in groups else "true"
            raise InputError(
                f"the checkpoint's state of {self._settings.name} was made with optimizer.separate_embeddings = "
                f"{began_with}, and fits no other. Set that, or `xb export` the weights and name them in a new run."
            )
        for stage in reversed(stages):
            for name in stage["weights"].keys() & self._masters.keys():
                inner.state[self._masters[name]] = moved(stage["weights"][name])
            shared = moved(stage["shared"])
            inner.state.update(shared["state"])
            vars(inner).update(shared["attributes"])
            for name, group in groups.items():
                group.update(shared.get(name, {}))


def _differs(value: object, built: object) -> bool:
    return (
        not isinstance(value, bool | int | float | str | tuple | None)
        or type(value) is not type(built)
        or value != built
    )


def load_state(source: Any, **options: Any) -> dict[str, Any]:
    """What `torch.save` made of `export_state`, on the host, without running any code."""
    with torch.serialization.safe_globals([collections.deque, collections.defaultdict, dict]):
        state: dict[str, Any] = torch.load(source, map_location="cpu", weights_only=True, **options)
    return state


def make_optimizer(
    weights: Mapping[str, Tensor], job: Job, dimensions: Iterable[int], roles: Mapping[str, Role]
) -> AdamW | UnshardedOptimizer:
    """`dimensions` are those that each weight has upstream."""
    if reason_for_unsharded_state(job):
        return UnshardedOptimizer(weights, job, roles)
    return AdamW(zip(weights.values(), dimensions, strict=True), job.optimizer)


def try_optimizer(job: Job) -> None:
    """Raise InputError unless the job's optimizer updates a small model, and goes on the same from its saved state."""
    dtype = torch.float32 if has_masters(job) else torch.bfloat16
    shapes = {"matrix": (8, 8), "other": (16, 8), "embedding": (16, 8), "vector": (8,)}
    roles: dict[str, Role] = {"embedding": "embedding"}

    def update(optimizer: UnshardedOptimizer, weights: Mapping[str, Tensor], steps: range) -> None:
        for step in steps:
            torch.manual_seed(step)
            seed_global_generators(step)
            for weight in weights.values():
                weight.grad = torch.randn_like(weight)
            optimizer.step()

    def movement(rate: float) -> Tensor:
        torch.manual_seed(0)
        weights = {key: torch.randn(shape, dtype=dtype) for key, shape in shapes.items()}
        start = {key: weight.clone() for key, weight in weights.items()}
        optimizer = UnshardedOptimizer(weights, job, roles)
        optimizer.param_groups[0]["lr"] = rate
        update(optimizer, weights, range(8))
        return torch.cat([(weights[key] - start[key]).flatten() for key in shapes])

    name = job.optimizer.name
    unstorable = InputError(f"{name} keeps state that a checkpoint cannot hold, so no run would resume. Use another.")
    try:
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            weights = {key: torch.randn(shape, dtype=dtype) for key, shape in shapes.items()}
            update(first := UnshardedOptimizer(weights, job, roles), weights, range(3))
            torch.save(first.export_state(), saved := io.BytesIO())
            copies = {key: weight.clone() for key, weight in weights.items()}
            (second := UnshardedOptimizer(copies, job, roles)).import_state([load_state(io.BytesIO(saved.getvalue()))])
            update(first, weights, range(3, 8))
            update(second, copies, range(3, 8))
            at_rest = movement(0.0)
            ignores_the_rate = bool(at_rest.any()) and torch.equal(at_rest, movement(1.0))
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise unstorable from None
    except Exception as error:  # Each of the hundred optimizers has errors of its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} failed on a small trial model ({type(error).__name__}: {cause}). Check optimizer.options. "
            "An optimizer that needs a closure, second derivatives or the model itself cannot be used."
        ) from None
    if not all(torch.equal(weights[key].nan_to_num(), copies[key].nan_to_num()) for key in shapes):
        raise unstorable
    if ignores_the_rate:
        note(f"warning: optimizer.lr and the schedule have no effect: {name} chooses its own steps")
    elif at_rest.abs().max() > _ROUNDING:
        note(f"warning: {name} moves the weights even at a rate of 0, so a warm-up or decay only partly holds it back")

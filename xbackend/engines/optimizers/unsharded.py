"""Runs a third-party optimizer on unsharded weights, and exports its state for checkpoints.

The engines use this for every optimizer except AdamW with fp32 master weights. Weights are keyed by upstream name,
which is their name in the unmodified transformers or diffusers model.
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from xbackend.engines.optimizers.adamw import scale_gradients
from xbackend.engines.optimizers.groups import (
    EMBEDDINGS,
    ParameterGroup,
    Role,
    build_parameter_groups,
    learning_rate_factor,
)
from xbackend.engines.optimizers.library import LibraryOptimizer, build_optimizer_arguments, find_optimizer_class
from xbackend.errors import InputError
from xbackend.job.optimizer import has_master_weights
from xbackend.job.schema import Job
from xbackend.libraries.torch_compat import move_optimizer_state

#: An optimizer's state as nested plain data. Under `weights` is the state of each weight, by upstream name. Under
#: `shared` is the state that belongs to no single weight.
ExportedState = dict[str, Any]
#: The state that belongs to no single weight, by where the optimizer keeps it: in `state`, in its `attributes`, or
#: in the parameter group of that name.
_SharedState = dict[str, dict[str, Any]]

#: An attribute of an optimizer counts as state if it has one of these types.
_STATE_ATTRIBUTE_TYPES = (bool, int, float, Tensor, type(None))
#: These optimizers divide by the learning rate, so they skip an update at the rate 0, with which a warm-up begins.
_OPTIMIZERS_THAT_DIVIDE_BY_LR = ("asgd", "ftrl", "gravity")


class UnshardedOptimizer(torch.optim.Optimizer):
    """Adapts an optimizer whose state cannot be sharded, such as Prodigy or Muon, to an engine.

    The engine's library sees an optimizer of the working weights, which are those that the model computes with. The
    real optimizer is inside, and updates the master weights. A master is an fp32 copy of a half-precision weight if
    the job keeps such copies, and otherwise shares the working weight's memory.
    """

    #: The next step multiplies the gradients by this. None skips the step.
    gradient_factor: float | None = 1.0

    def __init__(self, weights: Mapping[str, Tensor], job: Job, roles: Mapping[str, Role] | None = None) -> None:
        super().__init__(list(weights.values()), {"lr": job.optimizer.lr})
        self._weights = weights
        self._settings = job.optimizer
        self._roles = roles or {}

        self._masters: dict[str, nn.Parameter] = {}
        self._names_with_fp32_copy: set[str] = set()
        for name, weight in weights.items():
            master = weight.detach()
            if has_master_weights(job) and weight.dtype != torch.float32:
                master = master.float()
                self._names_with_fp32_copy.add(name)
            self._masters[name] = nn.Parameter(master)

    def master(self, name: str) -> Tensor:
        """Return the master of the weight with this upstream name."""
        if name not in self._names_with_fp32_copy:
            # The engine's library may have moved the working weight to other memory.
            self._masters[name].data = self._weights[name].data
        return self._masters[name]

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        """Round the fp32 masters into the working weights."""
        for name in self._names_with_fp32_copy:
            self._weights[name].copy_(self._masters[name])

    def step(self, closure: Any = None) -> Any:
        """Hand the scaled gradients to the real optimizer, step it, and update the working weights."""
        lr = self.param_groups[0]["lr"]
        if self.gradient_factor is None:
            return
        if lr == 0 and self._settings.name in _OPTIMIZERS_THAT_DIVIDE_BY_LR:
            return

        for name, weight in self._weights.items():
            master = self.master(name)
            if weight.grad is None:
                master.grad = torch.zeros_like(master)
            else:
                master.grad = weight.grad.to(master.dtype)
        scale_gradients(self._masters.values(), self.gradient_factor)

        for group_name, group in self._get_named_groups(self._inner).items():
            group["lr"] = lr * learning_rate_factor(group_name, self._settings)
        self._inner.step()

        for master in self._masters.values():
            master.grad = None
        self.copy_masters_to_model()

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Inside this context, the weights are a schedule-free optimizer's average."""
        # The optimizer's `train` undoes its `eval` only up to rounding, so an evaluation would change the run.
        training_weights = {name: self.master(name).detach().to("cpu", copy=True) for name in self._masters}
        self._inner.eval()
        self.copy_masters_to_model()
        try:
            yield
        finally:
            self._inner.train()
            for name, values in training_weights.items():
                self.master(name).detach().copy_(values)
            self.copy_masters_to_model()

    def export_state(self) -> ExportedState:
        """Return the optimizer's state as plain data.

        The result is `{"weights": {name: state}, "shared": {location: {key: value}}}`. Its tensors are not copies.

        Shared state belongs to no single weight, as Prodigy's step size estimate does. A shared value is exported only
        if it may have changed since the optimizer was built, and `lr` never is. The rest comes from the job's
        settings, which a resumed run may change.
        """
        inner = self._inner
        names = {master: name for name, master in self._masters.items()}
        weight_states = {names[key]: state for key, state in inner.state.items() if key in names}

        changed: _SharedState = {}
        for location, values in self._collect_shared_state(inner).items():
            initial_values = self._initial_shared_state.get(location, {})
            changed[location] = {}
            for key, value in values.items():
                if key == "lr":
                    continue
                if key not in initial_values or _may_have_changed(value, initial_values[key]):
                    changed[location][key] = value
        return {"weights": weight_states, "shared": changed}

    def import_state(self, stages: Iterable[Mapping[str, Any]]) -> None:
        """Restore the state from the `export_state` results of all pipeline stages.

        Each weight's state is found by name in any stage, so the partition may have changed. If the stages disagree on
        a shared value, the first in `stages` wins.
        """
        inner = self._inner
        stage_states = list(stages)
        groups = self._get_named_groups(inner)
        self._check_same_groups(groups, stage_states[0]["shared"])

        device = next(iter(self._masters.values())).device
        for stage_state in reversed(stage_states):
            weight_states = stage_state["weights"]
            for name in weight_states.keys() & self._masters.keys():
                inner.state[self._masters[name]] = move_optimizer_state(weight_states[name], device)

            shared = move_optimizer_state(stage_state["shared"], device)
            inner.state.update(shared["state"])
            inner.__dict__.update(shared["attributes"])
            for group_name, group in groups.items():
                group.update(shared.get(group_name, {}))

    def _check_same_groups(self, groups: Mapping[str, ParameterGroup], saved: _SharedState) -> None:
        """Raise InputError unless the job and the checkpoint agree on whether the embeddings have their own group."""
        has_embedding_group = EMBEDDINGS in groups
        had_embedding_group = EMBEDDINGS in saved
        if has_embedding_group == had_embedding_group:
            return

        saved_setting = "true" if had_embedding_group else "false"
        raise InputError(
            f"the checkpoint's {self._settings.name} state was saved with optimizer.separate_embeddings = "
            f"{saved_setting}. Resume with that value, or start a new run from the weights that `xb export` writes."
        )

    @functools.cached_property
    def _inner(self) -> LibraryOptimizer:
        """The real optimizer. It is built on first use, because some optimizers copy the weights as they are built."""
        masters = {name: self.master(name) for name in self._masters}
        groups = build_parameter_groups(masters, self._roles, self._settings)
        self._group_names: dict[Tensor, str] = {}
        for group_name, group in groups.items():
            self._group_names.update(dict.fromkeys(group["params"], group_name))

        constructor = find_optimizer_class(self._settings.name)
        inner = constructor(list(groups.values()), **build_optimizer_arguments(self._settings, constructor))
        if hasattr(inner, "train"):
            inner.train()
        self._initial_shared_state = copy.deepcopy(self._collect_shared_state(inner))
        return inner

    def _get_named_groups(self, inner: LibraryOptimizer) -> dict[str, ParameterGroup]:
        """Return the real optimizer's parameter groups, by name.

        The optimizer may have rebuilt the groups that it was given, so each is identified by its first weight.
        """
        groups = {}
        for group in inner.param_groups:
            first_master = group["params"][0]
            groups[self._group_names[first_master]] = group
        return groups

    def _collect_shared_state(self, inner: LibraryOptimizer) -> _SharedState:
        """Collect the state that belongs to no single weight, from the three places where optimizers keep it."""
        state = {key: value for key, value in inner.state.items() if isinstance(key, str)}
        attributes = {key: value for key, value in vars(inner).items() if isinstance(value, _STATE_ATTRIBUTE_TYPES)}

        shared = {"state": state, "attributes": attributes}
        for group_name, group in self._get_named_groups(inner).items():
            shared[group_name] = {key: value for key, value in group.items() if key != "params"}
        return shared


def _may_have_changed(value: object, initial: object) -> bool:
    """Return whether `value` differs from `initial`. Tensors and mutable containers are taken to differ."""
    if not isinstance(value, bool | int | float | str | tuple | None):
        return True
    return type(value) is not type(initial) or value != initial


def load_exported_state(source: Path | IO[bytes], *, mmap: bool | None = None) -> ExportedState:
    """Load onto the host what `torch.save` wrote of `export_state`, without running any code from the file."""
    with torch.serialization.safe_globals([collections.deque, collections.defaultdict, dict]):
        state: ExportedState = torch.load(source, map_location="cpu", weights_only=True, mmap=mmap)
    return state

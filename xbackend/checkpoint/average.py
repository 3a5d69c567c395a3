"""Deriving a schedule-free optimizer's model from a checkpoint.

Such an optimizer trains at one point and evaluates at another, which is an average over its iterates. A checkpoint
holds the training weights, and the average follows from them and the optimizer's state.

Exports and `xb sample` need that average. It is unrelated to the `[ema]` moving average, which is stored directly.
"""

from typing import Protocol, cast

from torch import Tensor

from xbackend.checkpoint.state import StageState, load_optimizer_states, optimizer_file
from xbackend.engines.optimizers.groups import build_parameter_groups
from xbackend.engines.optimizers.library import build_optimizer_arguments, find_optimizer_class
from xbackend.job.optimizer import AVERAGING_OPTIMIZERS
from xbackend.job.schema import Optimizer
from xbackend.libraries.torch_compat import tree_map_only
from xbackend.rundir.manifest import Checkpoint


class _ScheduleFree(Protocol):
    def eval(self) -> None:
        """Replace the training weights by their average, in place."""


def needs_averaging(checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint holds the training weights of a schedule-free optimizer.

    A checkpoint that is made only to be exported has no optimizer state, and holds the average itself.
    """
    manifest = checkpoint.manifest
    is_schedule_free = manifest.job["optimizer"]["name"] in AVERAGING_OPTIMIZERS
    return is_schedule_free and optimizer_file(0) in manifest.files


class ScheduleFreeAverager:
    """Turns a checkpoint's training weights into their averages, one tensor at a time."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings = Optimizer.model_validate(checkpoint.manifest.job["optimizer"])
        self._stages = load_optimizer_states(checkpoint)

    def apply(self, name: str, weight: Tensor) -> None:
        """Replace the fp32 training weight `name` by its average in place, through the optimizer's own `eval`."""
        stage = self._find_stage_state(name)
        if stage is None:
            return  # The tensor is a buffer, or every update so far was skipped.

        groups = build_parameter_groups({name: weight}, {}, self._settings)
        (group_name,) = groups
        library_class = find_optimizer_class(self._settings.name)
        optimizer = library_class([groups[group_name]], **build_optimizer_arguments(self._settings, library_class))

        def without_padding(state: Tensor) -> Tensor:
            # The state has the rows with which an engine pads a vocabulary, and the stored weight does not.
            return state[: len(weight)].float()

        optimizer.state[weight] = tree_map_only(Tensor, without_padding, stage["weights"][name])
        optimizer.param_groups[0].update(stage["shared"][group_name])
        cast(_ScheduleFree, optimizer).eval()

    def _find_stage_state(self, name: str) -> StageState | None:
        """Return the state of the first pipeline stage that has any for the parameter `name`."""
        for stage in self._stages:
            if stage["weights"].get(name):
                return stage
        return None

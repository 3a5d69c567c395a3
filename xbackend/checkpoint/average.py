"""The model of a schedule-free optimizer: the average that follows from a checkpoint's weights and optimizer state."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from xbackend.checkpoint.state import optimizer_files, optimizer_states
from xbackend.engines.optimizers.groups import parameter_groups
from xbackend.engines.optimizers.library import arguments, optimizer_class
from xbackend.job.optimizer import AVERAGING
from xbackend.job.schema import Optimizer
from xbackend.rundir.manifest import Checkpoint


def needs_averaging(checkpoint: Checkpoint) -> bool:
    """A save that is made only to be exported has no optimizer state, and holds the average itself."""
    manifest = checkpoint.manifest
    return manifest.job["optimizer"]["name"] in AVERAGING and optimizer_files(1)[0] in manifest.files


class StoredAverage:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._settings = Optimizer.model_validate(checkpoint.manifest.job["optimizer"])
        self._stages = optimizer_states(checkpoint)

    def apply(self, name: str, weight: Tensor) -> None:
        """Turn a training weight, in fp32, into its average. The optimizer's own `eval` does that."""
        stage = next((stage for stage in self._stages if stage["weights"].get(name)), None)
        if stage is None:
            return  # It is a buffer, or every update so far was skipped.
        ((group_name, group),) = parameter_groups({name: weight}, {}, self._settings).items()
        kind = optimizer_class(self._settings.name)
        optimizer: Any = kind([group], **arguments(self._settings, kind))
        # The state has the rows with which an engine pads a vocabulary, and the stored weight does not.
        state = stage["weights"][name]
        optimizer.state[weight] = tree_map_only(Tensor, lambda tensor: tensor[: len(weight)].float(), state)
        optimizer.param_groups[0].update(stage["shared"][group_name])
        optimizer.eval()

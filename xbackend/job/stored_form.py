"""How a model's tensors in memory correspond to those in its files. A family's `stored_form` says so.

transformers renames, stacks and concatenates some models' tensors as it loads them, and undoes that as it saves them.
Checkpoints always have the names in memory. Files may also hold a part that is never trained, such as the vision tower
beside a language model. Such tensors are carried over from the source into exports.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xbackend.job.stored import StoredTensor

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class SavedGroup:
    """Some of a model's tensors that are converted together for saving, as a stack of experts is cut into many."""

    names: tuple[str, ...]
    #: Takes the tensors by `names`, and returns what a file holds for them. It also works on the meta device.
    convert: Callable[[dict[str, "Tensor"]], dict[str, "Tensor"]]


class StoredForm:
    """The form of a model whose files hold exactly its tensors, under the same names."""

    @property
    def idle_names(self) -> frozenset[str]:
        """The tensors of the built model that no unit uses. They are in no checkpoint."""
        return frozenset()

    @property
    def carried_parts(self) -> Sequence[str]:
        """The names of the untrained modules that an export takes from the source."""
        return ()

    def read(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """Return a source's tensors with the names and shapes that they have in memory."""
        return stored

    def find_carried(self, stored: Mapping[str, StoredTensor]) -> list[str]:
        """Return the names of those of a source's tensors that an export copies. Raises InputError if any is absent."""
        return []

    def find_ignored(self, stored: Mapping[str, StoredTensor]) -> list[str]:
        """Return the names of a source's weights that the stock library skips on purpose, as of a draft model."""
        return []

    def draw_carried(self, seed: int) -> dict[str, "Tensor"]:
        """Return random values for the carried parts of a model that has no source, by their names in a file."""
        return {}

    def group_for_saving(self, names: Sequence[str]) -> list[SavedGroup]:
        """Return the conversions that turn the model's tensors `names` into those of its files."""
        return [SavedGroup((name,), convert=dict) for name in names]

    def is_kept_in_fp32(self, name: str, dtype: "torch.dtype") -> bool:
        """Return whether the stock library makes an exception of the tensor when it loads the model in `dtype`."""
        return False

    def list_narrowed_parameters(self) -> list[str]:
        """Return the parameters that the stock library keeps in fp32, and that a run holds in its half precision."""
        return []

    def name_in_wrapper(self, name: str) -> str:
        """Return a module's or tensor's name in the model that the files describe, which may wrap the trained one."""
        return name

    def name_in_model(self, name: str) -> str:
        """Undo `name_in_wrapper`. Any other name is returned as it is."""
        return name

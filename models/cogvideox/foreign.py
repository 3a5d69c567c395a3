"""Recognises CogVideoX checkpoints in the formats of other trainers.

MindSpeed and SAT name their layers differently from diffusers, so their weights cannot be loaded. The CogVideoX spec
uses this module to say so, and to point the user to the equivalent diffusers model.
"""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

#: Patterns for a folder itself, and for the folders one and two levels below it.
_SEARCHED_FOLDERS = ("", "*/", "*/*/")


class _ForeignFormat(NamedTuple):
    """The signs by which one trainer's checkpoints are recognised."""

    trainer: str
    #: The names of files that only this trainer writes.
    file_names: tuple[str, ...]
    #: A piece of text that only this trainer has in the names of its tensors.
    tensor_name_part: str


_FORMATS = (
    _ForeignFormat("MindSpeed", ("latest_checkpointed_iteration.txt", "model_optim_rng.pt"), "videodit_blocks."),
    _ForeignFormat("SAT", ("mp_rank_00_model_states.pt", "3d-vae.pt"), "mixins."),
)


def find_foreign_trainer(path: Path, tensor_names: Collection[str]) -> str | None:
    """Return the name of the other trainer that wrote `path`, a folder or a file, or None if none did."""
    is_diffusers = (path / "config.json").exists() or (path / "model_index.json").exists()
    if is_diffusers:
        return None

    for foreign in _FORMATS:
        if any(_is_or_contains_file(path, file_name) for file_name in foreign.file_names):
            return foreign.trainer
        if any(foreign.tensor_name_part in name for name in tensor_names):
            return foreign.trainer
    return None


def _is_or_contains_file(path: Path, file_name: str) -> bool:
    """Return whether `path` is named `file_name`, or has such a file in it or up to two folders below it."""
    if path.name == file_name:
        return True
    return any(any(path.glob(folder + file_name)) for folder in _SEARCHED_FOLDERS)

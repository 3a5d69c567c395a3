"""Recognising CogVideoX as other trainers store it."""

from collections.abc import Collection
from pathlib import Path

#: Per trainer: the files that it writes, and a part of its tensors' names.
_SIGNS = {
    "MindSpeed": (("latest_checkpointed_iteration.txt", "model_optim_rng.pt"), "videodit_blocks."),
    "SAT": (("mp_rank_00_model_states.pt", "3d-vae.pt"), "mixins."),
}


def foreign_format(path: Path, names: Collection[str]) -> str | None:
    """The trainer that wrote `path`, a folder or a file whose tensors have `names`."""
    if (path / "config.json").exists() or (path / "model_index.json").exists():
        return None
    for trainer, (files, part) in _SIGNS.items():
        inside = (found for name in files for depth in range(3) for found in path.glob("*/" * depth + name))
        if path.name in files or any(inside) or any(part in name for name in names):
            return trainer
    return None

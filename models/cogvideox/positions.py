"""Computes the position embeddings of CogVideoX on the host, as entries of a batch.

The model's variants encode positions differently:

- The 2B model adds a fixed sinusoidal table to the video tokens. Its batches have `position_table`.
- The 5B models use rotary embeddings. Their batches have `cos` and `sin`.
- The 5B image-to-video model of version 1.0 also adds a learned table. Its batches have `text_positions` and
  `video_positions`, which index that table.
"""

from collections.abc import Callable

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid
from torch import Tensor

from xbackend.family import Batch, StockModel
from xbackend.spec.family import Config

from ..diffusers_compat import cogvideox_fixed_positions

#: Every batch entry that this module can make.
POSITION_ENTRIES = ("cos", "sin", "position_table", "video_positions", "text_positions")


def make_position_entries(
    config: Config, get_model: Callable[[], StockModel], *, frames: int, height: int, width: int, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Return the batch entries for latents of the given size. Each has the shape (1, tokens, ...).

    `get_model` and `dtype` are used only for the sinusoidal table. `get_model` returns diffusers' transformer for
    `config`, which may be on the meta device because its weights are not used.
    """
    is_rotary = config["use_rotary_positional_embeddings"]
    is_learned = config["use_learned_positional_embeddings"]
    rows = height // config["patch_size"]
    columns = width // config["patch_size"]
    entries: dict[str, Tensor] = {}
    if is_rotary:
        entries |= _make_rotary_entries(config, frames=frames, rows=rows, columns=columns)

    text_tokens = config["max_text_seq_length"]
    video_frames = (frames - 1) * config["temporal_compression_ratio"] + 1
    # diffusers uses the learned table only at the length that it was trained at, and the sinusoidal one otherwise.
    if is_learned and video_frames == config["sample_frames"]:
        positions = torch.arange(text_tokens + frames * rows * columns)[None]
        entries["text_positions"] = positions[:, :text_tokens]
        entries["video_positions"] = positions[:, text_tokens:]
    elif is_learned or not is_rotary:
        table = cogvideox_fixed_positions(get_model(), frames=video_frames, height=height, width=width)
        entries["position_table"] = table[:, text_tokens:].to(dtype)
    return entries


def _make_rotary_entries(config: Config, *, frames: int, rows: int, columns: int) -> dict[str, Tensor]:
    """Return `cos` and `sin` for a grid of patches, each (1, video tokens, head size), as diffusers' pipeline does."""
    grid = (rows, columns)
    native_columns = config["sample_width"] // config["patch_size"]
    native_rows = config["sample_height"] // config["patch_size"]
    # `patch_size_t` is None in version 1.0, whose patches are one frame deep.
    frames_per_patch = config["patch_size_t"] or 1
    cos, sin = get_3d_rotary_pos_embed(
        embed_dim=config["attention_head_dim"],
        crops_coords=get_resize_crop_region_for_grid(grid, native_columns, native_rows),
        grid_size=grid,
        temporal_size=frames // frames_per_patch,
        grid_type="slice" if config["patch_size_t"] else "linspace",
        max_size=grid,
    )
    return {"cos": cos[None], "sin": sin[None]}


def get_rotary_tables(batch: Batch) -> tuple[Tensor, Tensor] | None:
    """Return the cosines and sines as diffusers' blocks take them, or None for a model without rotary embeddings."""
    if "cos" not in batch:
        return None
    return batch["cos"][0], batch["sin"][0]

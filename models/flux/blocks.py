"""Cuts diffusers' Flux transformer into units, and declares its sharding plan. FLUX.1 and pyramid flow both use it.

The units are the input layers, each block, and the output layers. They pass on `hidden` (batch, image tokens, width),
`text` (batch, caption tokens, width), and the embedded timestep `time` (batch, width).
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from xbackend.family import Batch, Linear, Region, ShardingPlan, StockModel, Streams, Unit

from ..attention_mode import AttentionThrough

# A double block has separate weights for the image and the caption. A single block has one set for both.
_DOUBLE = "transformer_blocks.*"
_SINGLE = "single_transformer_blocks.*"
_ANY_ATTENTION = "*transformer_blocks.*.attn"
_DOUBLE_MLPS = f"{_DOUBLE}.ff*"
#: The stock `forward` multiplies the timestep and the guidance scale by this before it embeds them.
_EMBEDDING_SCALE = 1000

PLAN = ShardingPlan(
    regions=(
        Region(f"{_DOUBLE}.attn", sequence=("hidden_states", "encoder_hidden_states")),
        Region(_DOUBLE_MLPS),
        # A single block joins the two sequences itself, so its tensor-parallel region starts at the output of `norm`.
        Region(_SINGLE, sequence=(), source="norm"),
    ),
    columns=(
        Linear(f"{_ANY_ATTENTION}.to_q"),
        Linear(f"{_ANY_ATTENTION}.to_k"),
        Linear(f"{_ANY_ATTENTION}.to_v"),
        Linear(f"{_DOUBLE}.attn.add_*_proj"),
        Linear(f"{_DOUBLE_MLPS}.net.0.proj"),
        # A single block's `proj_out` takes one width of features from attention and then four from `proj_mlp`.
        # Splitting both layers width by width keeps each rank's features together.
        Linear(f"{_SINGLE}.proj_mlp", parts=4),
    ),
    rows=(
        Linear(f"{_DOUBLE}.attn.to_out.0"),
        Linear(f"{_DOUBLE}.attn.to_add_out"),
        Linear(f"{_DOUBLE_MLPS}.net.2"),
        Linear(f"{_SINGLE}.proj_out", parts=5),
    ),
    # Each rank applies the query and key norms to its own heads only, so their gradients are summed over the ranks.
    summed=(f"{_ANY_ATTENTION}.norm_*.*",),
    # Weights with this word in their name are never stored in float8.
    precise=("norm",),
    # Context parallelism splits these tensors along the sequence.
    sequence=frozenset({"hidden", "text", "noisy", "target", "caption", "cos", "sin", "text_cos", "text_sin"}),
)


class BlockAttention(NamedTuple):
    """How the blocks attend for one batch."""

    #: The function that takes the place of torch's attention.
    function: Callable[..., Tensor]
    #: The cosines and sines for the block to apply, each (tokens, head size). None leaves the rotation to `function`.
    rotary: tuple[Tensor, Tensor] | None


def make_flux_units(
    model: StockModel,
    make_attention: Callable[[Batch], BlockAttention],
    output_streams: Callable[[Tensor, Batch], Streams],
) -> list[Unit]:
    """Cut the model into units. `output_streams` turns the predicted tokens into the last unit's result."""

    def run_input(streams: Streams, batch: Batch) -> Streams:
        # The timesteps go from 0 to 1. They are scaled in fp32, whereas diffusers first rounds them to the model dtype.
        scalars = [_EMBEDDING_SCALE * batch["timesteps"]]
        if "guidance" in batch:
            scalars.append(_EMBEDDING_SCALE * batch["guidance"])
        return {
            "hidden": model.x_embedder(batch["noisy"]),
            "text": model.context_embedder(batch["caption"]),
            "time": model.time_text_embed(*scalars, batch["pooled"]),
        }

    def run_block(name: str, streams: Streams, batch: Batch) -> Streams:
        block = model.get_submodule(name)
        attention = make_attention(batch)
        with AttentionThrough(attention.function):
            text, hidden = block(streams["hidden"], streams["text"], streams["time"], attention.rotary)
        return streams | {"hidden": hidden, "text": text}

    def run_output(streams: Streams, batch: Batch) -> Streams:
        hidden = model.norm_out(streams["hidden"], streams["time"])
        return output_streams(model.proj_out(hidden), batch)

    block_names = [f"transformer_blocks.{index}" for index in range(model.config.num_layers)]
    block_names += [f"single_transformer_blocks.{index}" for index in range(model.config.num_single_layers)]

    units = [Unit(("x_embedder", "context_embedder", "time_text_embed"), run_input)]
    for name in block_names:
        units.append(Unit((name,), functools.partial(run_block, name)))
    units.append(Unit(("norm_out", "proj_out"), run_output))
    return units


def flux_stream_shapes(batch: Batch, width: int) -> dict[str, tuple[int, ...]]:
    """Return the shapes of the streams that pass between the units of `make_flux_units`."""
    batch_size, image_tokens = batch["noisy"].shape[:2]
    caption_tokens = batch["caption"].shape[1]
    return {
        "hidden": (batch_size, image_tokens, width),
        "text": (batch_size, caption_tokens, width),
        "time": (batch_size, width),
    }

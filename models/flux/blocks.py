"""The stock Flux transformer as units, and how it splits."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from xbackend.family import Batch, Linear, Region, ShardingPlan, Streams, Unit

from ..diffusers_family import AttentionThrough

_DOUBLE, _SINGLE = "transformer_blocks.*", "single_transformer_blocks.*"
_MLPS = f"{_DOUBLE}.ff*"

PLAN = ShardingPlan(
    regions=(
        Region(f"{_DOUBLE}.attn", sequence=("hidden_states", "encoder_hidden_states")),
        Region(_MLPS),
        Region(_SINGLE, sequence=(), source="norm"),
    ),
    columns=(
        *(Linear(f"*transformer_blocks.*.attn.to_{name}") for name in "qkv"),
        Linear(f"{_DOUBLE}.attn.add_*_proj"),
        Linear(f"{_MLPS}.net.0.proj"),
        # `proj_out` takes the attention's features and then four times as many of these, so both are cut in widths.
        Linear(f"{_SINGLE}.proj_mlp", parts=4),
    ),
    rows=(
        *map(Linear, (f"{_DOUBLE}.attn.to_out.0", f"{_DOUBLE}.attn.to_add_out", f"{_MLPS}.net.2")),
        Linear(f"{_SINGLE}.proj_out", parts=5),
    ),
    summed=("*transformer_blocks.*.attn.norm_*.*",),
    precise=("norm",),
    sequence=frozenset({"hidden", "text", "noisy", "target", "caption", "cos", "sin", "text_cos", "text_sin"}),
)

#: For a batch: what a block's attention is sent to, and the rotary tables that the block itself applies.
Attending = Callable[[Batch], tuple[AttentionThrough, tuple[Tensor, Tensor] | None]]


def flux_units(model: Any, attending: Attending, finish: Callable[[Tensor, Batch], Streams]) -> list[Unit]:
    """The streams are `hidden`, `text` and the embedded `time`. The batch's `timesteps` go from 0 to 1."""
    names = [f"transformer_blocks.{index}" for index in range(model.config.num_layers)]
    names += [f"single_transformer_blocks.{index}" for index in range(model.config.num_single_layers)]

    def embed(streams: Streams, batch: Batch) -> Streams:
        # In fp32, where the stock forward would round them to the model's type first.
        scalars = [1000 * batch[name] for name in ("timesteps", "guidance") if name in batch]
        return {
            "hidden": model.x_embedder(batch["noisy"]),
            "text": model.context_embedder(batch["caption"]),
            "time": model.time_text_embed(*scalars, batch["pooled"]),
        }

    def block(name: str, streams: Streams, batch: Batch) -> Streams:
        attention, rotary = attending(batch)
        with attention:
            text, hidden = model.get_submodule(name)(streams["hidden"], streams["text"], streams["time"], rotary)
        return streams | {"hidden": hidden, "text": text}

    def output(streams: Streams, batch: Batch) -> Streams:
        return finish(model.proj_out(model.norm_out(streams["hidden"], streams["time"])), batch)

    return [
        Unit(("x_embedder", "context_embedder", "time_text_embed"), embed),
        *(Unit((name,), functools.partial(block, name)) for name in names),
        Unit(("norm_out", "proj_out"), output),
    ]


def flux_stream_shapes(batch: Batch, width: int) -> dict[str, tuple[int, ...]]:
    (count, image), text = batch["noisy"].shape[:2], batch["caption"].shape[1]
    return {"hidden": (count, image, width), "text": (count, text, width), "time": (count, width)}

"""Adapts diffusers' HiDream-I1 transformer to the training engines, with its flow-matching objective.

The model is cut into units (the input layers, each block, and the output layers), which the engines shard and assign to
pipeline stages. The base class noises the samples and runs the denoising loop.
"""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from diffusers import HiDreamImageTransformer2DModel
from diffusers.models.transformers.transformer_hidream_image import HiDreamImageFeedForwardSwiGLU, MOEFeedForwardSwiGLU
from diffusers.pipelines.hidream_image.pipeline_hidream_image import calculate_shift
from torch import Tensor

from xbackend.diffusion.family import Generation
from xbackend.errors import InputError
from xbackend.family import Batch, Kernels, Linear, Region, ShardingPlan, StockModel, Streams, Unit
from xbackend.fused import FusedKernels, fuse_swiglu
from xbackend.spec.family import Config

from ..attention_mode import AttentionThrough
from ..captions import Encoder, TokenizedCaptions, Tokenizer, tokenize
from ..denoising import FLOW_TIMESTEPS, ImageFamily, NoisedSample, Scheduler
from ..diffusers_compat import run_every_hidream_expert
from ..patches import image_position_ids
from .experts import route_through_sorted_rows
from .spec import FIRST_CLIP, LLAMA, SECOND_CLIP, SPEC, T5

_BLOCK = "*_stream_blocks.*.block"
_ATTENTION = f"{_BLOCK}.attn1"
#: The SwiGLU layers: the image's shared expert and routed experts, and the caption's own.
_MLPS = (f"{_BLOCK}.ff_i.shared_experts", f"{_BLOCK}.ff_i.experts.*", f"{_BLOCK}.ff_t")
#: The stock pipeline gives CLIP at most this many tokens.
_MAX_CLIP_TOKENS = 218


def _make_sharding_plan() -> ShardingPlan:
    """Return the plan for tensor and context parallelism, as patterns over module names."""
    regions = [Region(_ATTENTION, sequence=("norm_hidden_states", "norm_encoder_hidden_states"))]
    # The `*` also takes the caption's projections, whose names end in `_t`.
    columns = [Linear(f"{_ATTENTION}.to_q*"), Linear(f"{_ATTENTION}.to_k*"), Linear(f"{_ATTENTION}.to_v*")]
    rows = [Linear(f"{_ATTENTION}.to_out*")]
    for mlp in _MLPS:
        regions.append(Region(mlp, sequence=("x",)))
        columns += [Linear(f"{mlp}.w1"), Linear(f"{mlp}.w3")]
        rows.append(Linear(f"{mlp}.w2"))
    return ShardingPlan(
        regions=tuple(regions),
        columns=tuple(columns),
        rows=tuple(rows),
        # The attention modules reshape by `heads`, so it is divided by the tensor-parallel degree.
        divided={_ATTENTION: ("heads",)},
        # The query and key norms span all heads, so their statistics are summed over the tensor-parallel ranks.
        norms=(f"{_ATTENTION}.*_rms_norm*",),
        # The experts' router is never stored in float8.
        precise=("gate",),
        # Context parallelism splits these tensors along the sequence.
        sequence=frozenset({"hidden", "text", "last_llama", "noisy", "target", "t5", "llama", "rotary"}),
    )


class HiDreamFamily(ImageFamily):
    """HiDream-I1. Each block attends over the image, a running text, and its own projection of one layer of Llama.

    The units pass on these tensors:

    - `hidden`: (batch, image tokens, width).
    - `text`: (batch, T5 tokens + Llama tokens, width). It starts as T5's states and the last block's Llama projection.
    - `last_llama`: (batch, Llama tokens, width). This carries that projection to the last block, which needs it again.
    - `time`: (batch, width), the embedded timestep plus CLIP's pooled embeddings.
    """

    spec = SPEC
    stock_class = HiDreamImageTransformer2DModel
    pipeline = "HiDreamImagePipeline"
    plan = _make_sharding_plan()
    lora_targets = ("block.*",)

    def __init__(self, config: Config, precision: str) -> None:
        super().__init__(config, precision)
        self._block_names = [f"double_stream_blocks.{index}" for index in range(config["num_layers"])]
        self._block_names += [f"single_stream_blocks.{index}" for index in range(config["num_single_layers"])]
        self._last_block = len(self._block_names) - 1
        self._rotary_table = functools.lru_cache(maxsize=16)(self._make_rotary_table)

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Return the input unit, a unit for each block with its own Llama projection, and the output unit."""

        def run_output(streams: Streams, batch: Batch) -> Streams:
            return self.output_streams(model.final_layer(streams["hidden"], streams["time"]), batch)

        # `caption_projection` has a layer for each block's Llama states, and then one for T5's.
        last_llama_projection = f"caption_projection.{self._last_block}"
        t5_projection = f"caption_projection.{self._last_block + 1}"
        input_modules = ("x_embedder", "t_embedder", "p_embedder", last_llama_projection, t5_projection)

        units = [Unit(input_modules, functools.partial(self._run_input, model))]
        for index, name in enumerate(self._block_names):
            modules = [name]
            if index != self._last_block:
                modules.append(f"caption_projection.{index}")
            units.append(Unit(tuple(modules), functools.partial(self._run_block, model, kernels, index)))
        units.append(Unit(("final_layer",), run_output))
        return units

    def _project_llama(self, model: StockModel, block_index: int, batch: Batch) -> Tensor:
        """Project the layer of Llama that a block reads, to (batch, Llama tokens, width)."""
        llama_layer = self.config["llama_layers"][block_index]
        projected: Tensor = model.caption_projection[block_index](batch["llama"][:, :, llama_layer])
        return projected

    def _run_input(self, model: StockModel, streams: Streams, batch: Batch) -> Streams:
        """Embed the image's patches, the captions and the timestep into the four tensors that the units pass on."""
        last_llama = self._project_llama(model, self._last_block, batch)
        hidden = model.x_embedder(batch["noisy"])
        t5 = model.caption_projection[-1](batch["t5"])
        text = torch.cat([t5, last_llama], dim=1)
        time = model.t_embedder(batch["timesteps"], self.dtype) + model.p_embedder(batch["pooled"])
        return {"hidden": hidden, "text": text, "last_llama": last_llama, "time": time}

    def _run_block(self, model: StockModel, kernels: Kernels, index: int, streams: Streams, batch: Batch) -> Streams:
        """Run one block. Its own Llama states are appended to the text stream, and removed again afterwards."""
        block = model.get_submodule(self._block_names[index])
        run_every_hidream_expert(block)
        image_tokens = streams["hidden"].shape[1]
        text_tokens = streams["text"].shape[1]

        is_last = index == self._last_block
        llama = streams["last_llama"] if is_last else self._project_llama(model, index, batch)
        text = torch.cat([streams["text"], llama], dim=1)
        text_rotary = batch["identity_rotation"].expand(-1, text.shape[1], -1, -1, -1, -1)
        rotary = torch.cat([batch["rotary"], text_rotary], dim=1)
        mask = None  # No token is padding.

        with AttentionThrough(functools.partial(kernels.attention, parts=batch["parts"])):
            if index < self.config["num_layers"]:
                hidden, text = block(streams["hidden"], mask, text, streams["time"], rotary)
            else:
                # A single-stream block takes the image and the text as one tensor.
                joined = torch.cat([streams["hidden"], text], dim=1)
                joined = block(joined, mask, None, streams["time"], rotary)
                hidden = joined[:, :image_tokens]
                text = joined[:, image_tokens:]
        return streams | {"hidden": hidden, "text": text[:, :text_tokens]}

    def fuse(self, model: StockModel, kernels: FusedKernels) -> None:
        """Install the platform's fused kernels in the RMS norms, the SwiGLU layers and the mixtures of experts."""
        super().fuse(model, kernels)
        for module in model.modules():
            if isinstance(module, HiDreamImageFeedForwardSwiGLU):
                fuse_swiglu(module, kernels, gate="w1", up="w3", down="w2")
            if isinstance(module, MOEFeedForwardSwiGLU):
                route_through_sorted_rows(module, kernels.grouped)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        batch_size, image_tokens = batch["noisy"].shape[:2]
        t5_tokens = batch["t5"].shape[1]
        llama_tokens = batch["llama"].shape[1]
        return {
            "hidden": (batch_size, image_tokens, self.width),
            "text": (batch_size, t5_tokens + llama_tokens, self.width),
            "last_llama": (batch_size, llama_tokens, self.width),
            "time": (batch_size, self.width),
        }

    def stock_tokens(self, model: StockModel, batch: Batch) -> Tensor:
        """Run the stock model's own `forward` as a reference, and return (batch, tokens, values per patch)."""
        noisy = batch["noisy"]
        batch_size, image_tokens = noisy.shape[:2]
        _frames, _channels, height, width = batch["shape"]
        grid = [height // self.rules.patch, width // self.rules.patch]

        # Given tokens with their sizes and a mask, the stock model does not pad the image to a square.
        output: Tensor = model(
            hidden_states=noisy,
            timesteps=batch["timesteps"],
            encoder_hidden_states_t5=batch["t5"],
            encoder_hidden_states_llama3=batch["llama"].permute(2, 0, 1, 3),
            pooled_embeds=batch["pooled"],
            img_ids=image_position_ids(*grid).expand(batch_size, -1, -1),
            img_sizes=[grid] * batch_size,
            hidden_states_masks=noisy.new_ones(batch_size, image_tokens),
        ).sample
        # The output is (batch, channels, tokens, latents per patch).
        return output.permute(0, 2, 3, 1).flatten(2)

    def add_noise(self, clean_latents: Tensor, noise: Tensor, level: float) -> NoisedSample:
        """Mix one sample with noise, at a `level` from 0 for none to 1 for pure noise."""
        noisy = torch.lerp(clean_latents, noise, level)
        # The target points to the data, where that of other flow models points to the noise.
        return NoisedSample(latents=noisy, target=clean_latents - noise, timestep=FLOW_TIMESTEPS * level)

    def output_to_velocity(self, output: Tensor) -> Tensor:
        """Negate the output: the model predicts the latents minus the noise, and the scheduler takes the opposite."""
        return -output

    def inputs(
        self, noisy: Tensor, timesteps: Tensor, text: Mapping[str, Tensor], image: Tensor | None
    ) -> dict[str, Any]:
        """Return the model's inputs: patch tokens, the four encoders' embeddings, timesteps and rotary tables.

        `noisy` is (batch, 1, channels, height, width), and `text` has each encoder's embeddings. `image` is not used.
        """
        height, width = noisy.shape[3:]
        tokens = self.to_tokens(noisy).to(self.dtype)
        t5 = text[T5].to(self.dtype)
        llama = text[LLAMA].to(self.dtype)
        pooled = torch.cat([text[FIRST_CLIP].to(self.dtype), text[SECOND_CLIP].to(self.dtype)], dim=1)
        rotary = self._rotary_table(height, width)
        return {
            "noisy": tokens,
            "timesteps": timesteps.float(),
            "t5": t5,
            "llama": llama,
            "pooled": pooled,
            "rotary": rotary,
            # The first patch is at position 0, so its entry rotates nothing. The text's tokens all use it.
            "identity_rotation": rotary[:, :1],
            "shape": tuple(noisy.shape[1:]),
            # Context-parallel attention needs the unsplit length of each part of a block's sequence: the image, the two
            # parts of `text`, and the block's own Llama states.
            "parts": (tokens.shape[1], t5.shape[1], llama.shape[1], llama.shape[1]),
        }

    def _make_rotary_table(self, height: int, width: int) -> Tensor:
        """Return a 2x2 rotation for each patch and pair of features: (1, tokens, 1, head size / 2, 2, 2)."""
        # The table is made on the host, because diffusers computes it in float64.
        position_ids = image_position_ids(height // self.rules.patch, width // self.rules.patch)
        table: Tensor = self.meta_model.pe_embedder(position_ids[None])
        return table

    def scheduler_for(self, request: Generation) -> Scheduler:
        """Return a scheduler whose timesteps are set for the request, as the stock pipeline sets them."""
        scheduler = self.build_scheduler()
        takes_shift = "mu" in inspect.signature(scheduler.set_timesteps).parameters
        # The stock pipeline gives no shift to UniPC, though that scheduler would take one.
        if takes_shift and "UniPC" not in type(scheduler).__name__:
            scheduler.set_timesteps(request.steps, mu=calculate_shift(self.meta_model.max_seq))
        else:
            scheduler.set_timesteps(request.steps)
        return scheduler

    def embedding_shapes(self, tokens: int) -> dict[str, tuple[int, ...]]:
        t5_width, llama_width = self.config["caption_channels"]
        return {
            # The config knows only the joined width of the two pooled embeddings, so the first one gets all of it.
            FIRST_CLIP: (self.config["text_emb_dim"],),
            SECOND_CLIP: (0,),
            T5: (tokens, t5_width),
            LLAMA: (tokens, self._llama_depth, llama_width),
        }

    @property
    def _llama_depth(self) -> int:
        """The number of layers that the Llama encoder needs: one more than the highest index that a block reads."""
        return int(max(self.config["llama_layers"])) + 1

    def embed(self, name: str, encoder: Encoder, tokenizer: Tokenizer, captions: list[str], tokens: int) -> Tensor:
        """Embed each caption: (width,) by CLIP, (tokens, width) by T5, and (tokens, layers, width) by Llama."""
        if name in (FIRST_CLIP, SECOND_CLIP):
            length = min(tokens, _MAX_CLIP_TOKENS, encoder.config.max_position_embeddings)
            tokenized = tokenize(tokenizer, captions, length, encoder.device)
            pooled: Tensor = encoder(tokenized.ids)[0]
            return pooled

        if name == LLAMA:
            # The stock pipeline pads with this token whatever the tokenizer says, and the transformer attends to it.
            tokenizer.pad_token = tokenizer.eos_token
        length = min(tokens, tokenizer.model_max_length)
        tokenized = tokenize(tokenizer, captions, length, encoder.device)
        if name == LLAMA:
            return self._encode_llama_layers(encoder, tokenized)
        states: Tensor = encoder(tokenized.ids, attention_mask=tokenized.mask)[0]
        return states

    def _encode_llama_layers(self, encoder: Encoder, captions: TokenizedCaptions) -> Tensor:
        """Return the output of each of Llama's layers, as (captions, tokens, layers, width)."""
        output = encoder.model(captions.ids, attention_mask=captions.mask, output_hidden_states=True, use_cache=False)
        _embeddings, *layers = output.hidden_states
        if len(layers) < self._llama_depth:
            raise InputError(f"the model reads {self._llama_depth} layers of Llama, but {LLAMA} has {len(layers)}.")
        return torch.stack(layers, dim=2)

"""Autoregressive pyramid flow: its objective and its sampling, on diffusers' Flux transformer.

miniFLUX has Flux's weights and blocks. What differs is the sequence that they are given, and who sees whom in it.
"""

import functools
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from xbackend.data.samples import Sample
from xbackend.diffusion.family import Generation, Predict
from xbackend.diffusion.noise import Draws
from xbackend.family import Batch, Initial, Kernels, Unit
from xbackend.kernels.attention import attend_in_time

from ..captions import clip_pooled, states_without_padding
from ..diffusers_family import AttentionThrough, DiffusersFamily
from ..flux.blocks import PLAN, flux_stream_shapes, flux_units
from ..patches import latents_of, patches_of
from .sequence import lay_out, rotated
from .spec import SPEC, STAGES, history_levels, level_sizes
from .stages import SCHEDULE, TIMESTEPS, ends, enter, noise_at, pyramid, sampling_places
from .vae import CausalVideoVAE

#: The stages of a run's samples, in turn.
_TURNS = (0, 1, 1, 2)
#: The mean and deviation of the published VAE's first latent frame, and of its later ones.
_MOMENTS = torch.tensor([[-0.04, 1.8726], [-0.2343, 3.0986]])
_MOST_HISTORY_NOISE = 1 / 3


class PyramidFlowFamily(DiffusersFamily):
    """A sample trains one stage of one latent frame, given the frames before it."""

    spec = SPEC
    stock_class = FluxTransformer2DModel
    pipeline = None
    plan = PLAN

    @property
    def vae_class(self) -> Any:
        return CausalVideoVAE

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        config = {"_class_name": SPEC.model_types[0]} | {key: self.config[key] for key in SPEC.defaults}
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")

    def stored_names(self, name: str) -> Sequence[str]:
        return [name, f"dit.{name}"]  # As upstream's trainer saves them.

    def initial(self, name: str) -> Initial:
        """Modulations and the output start at zero."""
        if "attn.norm_" in name:
            return Initial(mean=1.0)
        if name.endswith(".bias") or "norm" in name or name.startswith("proj_out"):
            return Initial()
        if name.startswith(("time_text_embed", "context_embedder")):
            return Initial(std=0.02)
        return Initial(std=math.sqrt(2 / sum(self._empty.get_parameter(name).shape)), uniform=True)

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        def attend(batch: Batch, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            turned = rotated(query, batch), rotated(key, batch)
            return kernels.attention(*turned, value, parts=batch["parts"], times=batch["times"], **options)

        return flux_units(model, lambda batch: (AttentionThrough(functools.partial(attend, batch)), None), self.finish)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return flux_stream_shapes(batch, self.width)

    def stock_tokens(self, model: Any, batch: Batch) -> Tensor:
        def attend(index: int, *tensors: Tensor, scale: None) -> Tensor:
            query, key, value = tensors
            return attend_in_time(scaled_dot_product_attention, query, key, value, [batch["times"][index]])

        outputs = []
        for index, places in enumerate(batch["places"]):
            given = [batch[name][index : index + 1] for name in ("noisy", "caption", "pooled", "timesteps")]
            with AttentionThrough(functools.partial(attend, index)):
                outputs.append(model(*given, places, torch.zeros(batch["parts"][0], 3)).sample)
        return torch.cat(outputs)

    def inputs(
        self, clips: Sequence[Sequence[Tensor]], timesteps: Tensor, text: Mapping[str, Tensor]
    ) -> dict[str, Any]:
        """The batch, but for its targets. A clip is its frames, (channels, height, width), the noisy one last."""
        caption = text["text_encoder_2"]
        batch = lay_out(clips, caption.any(2), self._empty.pos_embed, self.config["use_temporal_causal"])
        given = {"noisy": batch["noisy"], "caption": caption, "pooled": text["text_encoder"]}
        return batch | {name: x.to(self.dtype) for name, x in given.items()} | {"timesteps": timesteps / TIMESTEPS}

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        clips, targets, timesteps = zip(*map(self._noised, samples), strict=True)
        batch = self.inputs(clips, torch.tensor(timesteps), self.captions(samples))
        # A target's last value is its token's weight, so that the two split alike over context-parallel ranks.
        target = torch.zeros(*batch["noisy"].shape[:2], batch["noisy"].shape[2] + 1)
        for row, last, own, sample in zip(target, batch["last"], targets, samples, strict=True):
            row[last, :-1], row[last, -1] = patches_of(own[None])[0], (not sample.is_padding) / own.numel()
        return batch | {"target": target, "samples": sum(not sample.is_padding for sample in samples)}

    def _noised(self, sample: Sample) -> tuple[list[Tensor], Tensor, float]:
        """Its frames, its target and its timestep."""
        draws, is_training = Draws(sample.seed), sample.level is None
        latents = draws.from_posterior("latents", sample.values["latents"])
        stage = _TURNS[sample.position % len(_TURNS)] if is_training else sample.part
        frame = int(draws.uniform("frame") * len(latents))
        place = sample.level or 1 - int(draws.uniform("level") * TIMESTEPS) / TIMESTEPS
        mean, deviation = _moments(frame + 1)
        clean = pyramid((latents[: frame + 1] - mean) / deviation)
        start, end = ends(stage, [level[frame:] for level in clean], draws.normal("noise", latents[:1].shape))
        history = [clean[level][time] for time, level in enumerate(history_levels(stage, frame))]
        if is_training:
            # So that it learns to go on from frames that it has made itself.
            share = draws.uniform("history") * _MOST_HISTORY_NOISE
            history = [x.lerp(draws.normal(f"history {time}", x.shape), share) for time, x in enumerate(history)]
        return [*history, torch.lerp(end, start, place)[0]], start - end, SCHEDULE[stage].timestep(place)

    def summed_loss(self, output: Tensor, batch: Batch) -> Tensor:
        target: Tensor = batch["target"]
        return ((output.float() - target[..., :-1]).square().sum(2) * target[..., -1]).sum()

    def predictions(self, request: Generation) -> int:
        return STAGES * sum(_steps(request, frame) for frame in range(self.rules.latent_frames(request.shape.frames)))

    def generate(self, predict: Predict, request: Generation) -> Tensor:
        rules, generator = self.rules, torch.Generator().manual_seed(request.seed)
        sizes = level_sizes(*(side // rules.compression for side in request.shape[1:]))
        text, made = self.prompts(request, request.guidance_scale), list[list[Tensor]]()
        count = len(text["text_encoder"])
        for frame in range(rules.latent_frames(request.shape.frames)):
            places = sampling_places(_steps(request, frame))
            latents = noise_at(0, torch.randn(1, rules.channels, *sizes[-1], generator=generator))
            for stage, span in enumerate(SCHEDULE):
                if stage:
                    latents = enter(stage, latents, torch.randn(1, rules.channels, *sizes[stage], generator=generator))
                history = [made[time][level][0] for time, level in enumerate(history_levels(stage, frame))]
                for place, following in itertools.pairwise(places):
                    batch = self.inputs(
                        [[*history, latents[0]]] * count, torch.full((count,), span.timestep(place)), text
                    )
                    output = latents_of(predict(batch, batch["noisy"].shape)[:, batch["last"][0]], latents.shape)
                    latents = latents + (following - place) * output[0].lerp(output[-1], request.guidance_scale)
            made.append(pyramid(latents))
        mean, deviation = _moments(len(made))
        return torch.addcmul(mean, torch.cat([levels[-1] for levels in made]), deviation)

    def embed(self, name: str, encoder: Any, tokenizer: Any, captions: list[str], tokens: int) -> Tensor:
        """T5's padding is zeros, by which a batch knows it."""
        if name == "text_encoder":
            return clip_pooled(encoder, tokenizer, captions)
        return states_without_padding(encoder, tokenizer, captions, tokens)


def _moments(frames: int) -> Tensor:
    """(2, frames, 1, 1, 1)"""
    return _MOMENTS[torch.arange(frames).clamp(max=1)].T[..., None, None, None]


def _steps(request: Generation, frame: int) -> int:
    """Per stage. A frame that has a history takes half as many."""
    return -(-request.steps // 2) if frame else request.steps

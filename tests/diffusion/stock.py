"""Tiny diffusion transformers, and their losses as stock diffusers and the published trainers compute them."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import diffusers
import diffusers.training_utils
import torch

from tests.diffusion.pyramid import pyramid_loss
from xbackend.data.samples import Sample
from xbackend.diffusion.noise import Draws
from xbackend.family import Kernels
from xbackend.kernels.attention import attend_in_time

#: The latent channels of every tiny model, and the tokens of its captions.
CHANNELS = 4
WORDS = 5

_COGVIDEOX = {
    "num_layers": 4,
    "num_attention_heads": 4,
    "attention_head_dim": 16,
    "in_channels": CHANNELS,
    "out_channels": CHANNELS,
    "time_embed_dim": 8,
    "text_embed_dim": 16,
    "max_text_seq_length": WORDS,
    "sample_height": 6,
    "sample_width": 6,
    "sample_frames": 9,
}
_COGVIDEOX_ROTARY = _COGVIDEOX | {"use_rotary_positional_embeddings": True}
_COGVIDEOX_1_5 = _COGVIDEOX_ROTARY | {"patch_size_t": 2, "patch_bias": False}
_FLUX = {
    "num_layers": 2,
    "num_single_layers": 2,
    "num_attention_heads": 4,
    "attention_head_dim": 8,
    "axes_dims_rope": [4, 2, 2],
    "in_channels": 4 * CHANNELS,
    "joint_attention_dim": 16,
    "pooled_projection_dim": 32,
}
#: The config of each tiny transformer. A name begins with that of its family.
TRANSFORMERS = {
    "flux": _FLUX | {"guidance_embeds": True},
    "flux-schnell": _FLUX,
    "pyramid_flow": _FLUX,
    "wan": {
        "num_layers": 4,
        "num_attention_heads": 4,
        "attention_head_dim": 8,
        "ffn_dim": 48,
        "in_channels": CHANNELS,
        "out_channels": CHANNELS,
        "text_dim": 16,
        "freq_dim": 8,
    },
    "cogvideox": _COGVIDEOX_1_5,
    "cogvideox-i2v": _COGVIDEOX_1_5 | {"in_channels": 2 * CHANNELS, "ofs_embed_dim": 8},
    "cogvideox-2b": _COGVIDEOX,
    "cogvideox-5b": _COGVIDEOX_ROTARY,
    "cogvideox-5b-i2v": _COGVIDEOX_ROTARY | {"in_channels": 2 * CHANNELS, "use_learned_positional_embeddings": True},
    "hidream": {
        "num_layers": 2,
        "num_single_layers": 2,
        "num_attention_heads": 4,
        "attention_head_dim": 6,
        "axes_dims_rope": [2, 2, 2],
        "patch_size": 2,
        "in_channels": CHANNELS,
        "out_channels": CHANNELS,
        "max_resolution": [6, 6],
        "caption_channels": [16, 32],
        "text_emb_dim": 12,
        "llama_layers": [0, 1, 2, 2],
    },
}


_CLASSES = {
    "cogvideox": diffusers.CogVideoXTransformer3DModel,
    "flux": diffusers.FluxTransformer2DModel,
    "hidream": diffusers.HiDreamImageTransformer2DModel,
    "pyramid_flow": diffusers.FluxTransformer2DModel,
    "wan": diffusers.WanTransformer3DModel,
}
#: The frames, height and width of the latents, update after update. No number of ranks divides all their lengths.
_LATENT_SHAPES = [(1, 6, 6), (3, 4, 6), (2, 6, 4)]
IMAGE_MODELS = ("hidream", "flux", "flux-schnell")


def _attention(query, key, value, scale, parts=(), times=None, whole_keys=False):
    assert whole_keys or sum(parts) == query.shape[2]
    attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=scale)
    if times:
        return attend_in_time(attend, query, key, value, times)
    return attend(query, key, value)


#: These run a family's units in one process, on torch's own attention.
KERNELS = Kernels(_attention, None)


def stock_transformer(name, **changes):
    """Return diffusers' own model for a name in TRANSFORMERS, with `changes` to its config."""
    family_name = name.partition("-")[0]
    model = _CLASSES[family_name](**TRANSFORMERS[name] | changes)
    # Flux and pyramid flow share a class, so the model remembers which objective is its own.
    model.trained_as = name
    return model


def run_units(family, model, batch):
    """Run the family's units on `batch` in this process, and return the last one's streams."""
    streams = {}
    for unit in family.units(model, KERNELS):
        streams = unit.forward(streams, batch)
    return streams


def stock_scheduler(name):
    """Return the scheduler of the model `name`, with the published model's settings."""
    if name in IMAGE_MODELS:
        return diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=name == "flux")
    if name == "wan":
        return diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    return diffusers.CogVideoXDDIMScheduler(
        prediction_type="v_prediction",
        rescale_betas_zero_snr=True,
        timestep_spacing="trailing",
        clip_sample=False,
        snr_shift_scale=3.0 if name == "cogvideox-2b" else 1.0,
    )


def vae_scales(name):
    """Return the keys of the VAE's config that scale its latents for the model `name`."""
    if name == "wan":
        return {"z_dim": CHANNELS, "latents_mean": [-0.8, 0.1, 1.0, 0.4], "latents_std": [2.8, 1.5, 2.3, 1.2]}
    if name in IMAGE_MODELS:
        return {"scaling_factor": 0.3611, "shift_factor": 0.1159}

    scaling_factor = 1.15258426 if name == "cogvideox-2b" else 0.7
    is_version_1_5 = "patch_size_t" in TRANSFORMERS[name]
    return {"scaling_factor": scaling_factor, "invert_scale_latents": is_version_1_5}


@dataclass(frozen=True)
class Latents:
    """`count` random samples for the model `name`, as the cache would give them. Each `batch` has another shape."""

    name: str
    count: int
    batch: int

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if isinstance(index, slice):
            return [self[position] for position in range(self.count)[index]]
        if index >= self.count:
            raise IndexError

        generator = torch.Generator().manual_seed(index)
        shapes = self._value_shapes(update=index // self.batch)
        values = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
        if self.name == "pyramid_flow":
            # This family detects padding by its zeros. Each sample gets a different amount of padding.
            values["text_encoder_2"][index % (WORDS + 1) :] = 0
        return Sample(values, seed=index, position=index)

    def _value_shapes(self, update):
        frames, height, width = _LATENT_SHAPES[update % len(_LATENT_SHAPES)]
        if self.name in IMAGE_MODELS:
            frames = 1
        elif self.name == "cogvideox-5b-i2v":
            # Its learned positions fit one size.
            height = 6
            width = 6
        elif self.name == "pyramid_flow":
            frames += 2
            height = 2 * height
            width = 2 * width + 2

        if self.name == "hidream":
            shapes = {
                "text_encoder": (4,),
                "text_encoder_2": (8,),
                "text_encoder_3": (WORDS, 16),
                "text_encoder_4": (WORDS, 3, 32),
            }
        elif "joint_attention_dim" in TRANSFORMERS[self.name]:
            shapes = {"text_encoder": (32,), "text_encoder_2": (WORDS, 16)}
        else:
            shapes = {"text_encoder": (WORDS, 16), "image": (1, 2, 1, CHANNELS, height, width)}
        return shapes | {"latents": (2, frames, CHANNELS, height, width)}


def diffusion_loss(model, samples, shift=1.0, snr_gamma=None, noise_offset=0.0):
    """Return the mean loss of a model from `stock_transformer`. Only the random numbers come from xbackend."""
    if model.trained_as == "pyramid_flow":
        return sum(pyramid_loss(model, sample) for sample in samples) / len(samples)

    batch = _Batch(samples)
    if model.trained_as == "wan":
        return _wan_loss(model, batch, shift)
    if model.trained_as == "hidream":
        return _hidream_loss(model, batch, shift)
    if model.trained_as in IMAGE_MODELS:
        return _flux_loss(model, batch, shift)
    return _cogvideox_loss(model, batch, snr_gamma=snr_gamma, noise_offset=noise_offset)


class _Batch:
    """Stacks the values of some samples, and draws each sample's random numbers."""

    def __init__(self, samples):
        self._samples = samples
        self.values = {}
        for key in samples[0].values:
            self.values[key] = torch.stack([sample.values[key] for sample in samples])

        #: (batch, frames, channels, height, width)
        self.latents = self.draw_from_posteriors("latents", self.values["latents"])
        quantiles = [Draws(sample.seed).uniform("level") for sample in samples]
        self.quantiles = torch.tensor(quantiles, dtype=torch.float64)

    def draw_normal(self, purpose, like):
        return torch.stack([Draws(sample.seed).normal(purpose, like.shape[1:]) for sample in self._samples])

    def draw_from_posteriors(self, purpose, posteriors):
        mean, deviation = posteriors.unbind(1)
        return mean + deviation * self.draw_normal(purpose, like=mean)

    def noise_levels(self, drawn):
        """Return the `drawn` levels, but the fixed one for each sample of an evaluation."""
        levels = [sample.level or level for sample, level in zip(self._samples, drawn.tolist(), strict=True)]
        return drawn.new_tensor(levels)


def _cogvideox_loss(model, batch, *, snr_gamma, noise_offset):
    config = model.config
    scheduler = stock_scheduler(model.trained_as)
    scales = vae_scales(model.trained_as)

    clean = batch.latents * scales["scaling_factor"]
    if config.patch_size_t and clean.shape[1] % 2:
        clean = torch.cat([clean[:, :1], clean], dim=1)
    _, frames, _, height, width = clean.shape

    offset_per_channel = batch.draw_normal("offset", like=clean[:, :1, :, :1, :1])
    noise = batch.draw_normal("noise", like=clean) + noise_offset * offset_per_channel
    timesteps = (1000 * batch.noise_levels(batch.quantiles)).long()
    noisy = scheduler.add_noise(clean.double(), noise.double(), timesteps).float()
    target = scheduler.get_velocity(clean.double(), noise.double(), timesteps).float()

    is_image_to_video = config.in_channels > CHANNELS
    if is_image_to_video:
        image_scale = 1 / scales["scaling_factor"] if scales["invert_scale_latents"] else scales["scaling_factor"]
        image = batch.draw_from_posteriors("image", batch.values["image"][:, 0]) * image_scale
        padded_image = torch.cat([image, torch.zeros_like(noisy[:, 1:])], dim=1)
        noisy = torch.cat([noisy, padded_image], dim=2)

    rotary = None
    if config.use_rotary_positional_embeddings:
        pipeline = SimpleNamespace(transformer=model, vae_scale_factor_spatial=1)
        rotary = diffusers.CogVideoXPipeline._prepare_rotary_positional_embeddings(
            pipeline, height=height, width=width, num_frames=frames, device="cpu"
        )

    output = model(noisy, batch.values["text_encoder"], timesteps, ofs=torch.tensor([2.0]), image_rotary_emb=rotary)
    errors = (output.sample - target).square().flatten(1).mean(1)
    if snr_gamma:
        snr = diffusers.training_utils.compute_snr(scheduler, timesteps)
        errors = errors * snr.clamp(max=snr_gamma) / (snr + 1)
    return errors.mean()


class _Noised(NamedTuple):
    latents: torch.Tensor
    timesteps: torch.Tensor


def _add_flow_noise(batch, clean, noise, shift):
    """Noise `clean` through the stock flow-matching scheduler, at logit-normal levels."""
    levels = batch.noise_levels(torch.special.ndtri(batch.quantiles).sigmoid())
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    scheduler.set_timesteps(sigmas=levels.tolist())

    # These timesteps are rounded only once, since the embedding's fastest sine shows their last bit.
    shifted_levels = (levels.logit() + math.log(shift)).sigmoid()
    timesteps = (1000 * shifted_levels).float()
    torch.testing.assert_close(timesteps, scheduler.timesteps)
    return _Noised(scheduler.scale_noise(clean, scheduler.timesteps, noise), timesteps)


def _wan_loss(model, batch, shift):
    scales = vae_scales("wan")
    mean = torch.tensor(scales["latents_mean"]).view(-1, 1, 1)
    deviation = torch.tensor(scales["latents_std"]).view(-1, 1, 1)

    # The model takes the channels before the frames.
    clean = ((batch.latents - mean) / deviation).transpose(1, 2)
    noise = batch.draw_normal("noise", like=batch.latents).transpose(1, 2)
    noised = _add_flow_noise(batch, clean, noise, shift)

    output = model(noised.latents, noised.timesteps, batch.values["text_encoder"]).sample
    return (output - (noise - clean)).square().mean()


def _clean_image_and_noise(model, batch):
    """Return the scaled latents of an image model and their noise, each (batch, channels, height, width)."""
    scales = vae_scales(model.trained_as)
    clean = (batch.latents[:, 0] - scales["shift_factor"]) * scales["scaling_factor"]
    return clean, batch.draw_normal("noise", like=batch.latents)[:, 0]


def _flux_loss(model, batch, shift):
    def pack(latents):
        return diffusers.FluxPipeline._pack_latents(latents.contiguous(), *latents.shape)

    clean, noise = _clean_image_and_noise(model, batch)
    noised = _add_flow_noise(batch, clean, noise, shift)
    batch_size, _, height, width = clean.shape

    output = model(
        hidden_states=pack(noised.latents),
        encoder_hidden_states=batch.values["text_encoder_2"],
        pooled_projections=batch.values["text_encoder"],
        timestep=noised.timesteps / 1000,
        img_ids=diffusers.FluxPipeline._prepare_latent_image_ids(1, height // 2, width // 2, "cpu", torch.float32),
        txt_ids=torch.zeros(WORDS, 3),
        guidance=torch.ones(batch_size) if model.config.guidance_embeds else None,
    )
    return (output.sample - pack(noise - clean)).square().mean()


def _hidream_loss(model, batch, shift):
    clean, noise = _clean_image_and_noise(model, batch)
    noised = _add_flow_noise(batch, clean, noise, shift)
    batch_size, _, height, width = clean.shape

    # With room for just these tokens, the model pads no image to a square.
    model.max_seq = height * width // 4
    tokens = model.train()(
        hidden_states=noised.latents,
        timesteps=noised.timesteps,
        encoder_hidden_states_t5=batch.values["text_encoder_3"],
        encoder_hidden_states_llama3=batch.values["text_encoder_4"].permute(2, 0, 1, 3),
        pooled_embeds=torch.cat([batch.values["text_encoder"], batch.values["text_encoder_2"]], dim=1),
    ).sample

    grid_sizes = [[height // 2, width // 2]] * batch_size
    output = model.unpatchify(tokens.permute(0, 2, 3, 1).flatten(2), grid_sizes, is_training=False)
    return (output - (clean - noise)).square().mean()

"""Tiny diffusion transformers, and their losses as stock diffusers and the published trainers compute them."""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import diffusers
import diffusers.training_utils
import torch

from tests.diffusion.pyramid import pyramid_loss
from xbackend.data.samples import Sample
from xbackend.diffusion.noise import Draws
from xbackend.family import Kernels
from xbackend.kernels.attention import attend_in_time

CHANNELS, WORDS = 4, 5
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
_ROTARY = _COGVIDEOX | {"use_rotary_positional_embeddings": True}
_V15 = _ROTARY | {"patch_size_t": 2, "patch_bias": False}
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
    "cogvideox": _V15,
    "cogvideox-i2v": _V15 | {"in_channels": 2 * CHANNELS, "ofs_embed_dim": 8},
    "cogvideox-2b": _COGVIDEOX,
    "cogvideox-5b": _ROTARY,
    "cogvideox-5b-i2v": _ROTARY | {"in_channels": 2 * CHANNELS, "use_learned_positional_embeddings": True},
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


_CLASSES = {"cogvideox": "CogVideoXTransformer3DModel", "hidream": "HiDreamImageTransformer2DModel"}
_CLASSES |= {"flux": "FluxTransformer2DModel", "pyramid_flow": "FluxTransformer2DModel", "wan": "WanTransformer3DModel"}
IMAGE_MODELS = ("hidream", "flux", "flux-schnell")


def _attention(query, key, value, scale, parts=(), times=None, whole_keys=False):
    assert whole_keys or sum(parts) == query.shape[2]
    plain = functools.partial(torch.nn.functional.scaled_dot_product_attention, scale=scale)
    return attend_in_time(plain, query, key, value, times) if times else plain(query, key, value)


#: For running a family's units in one process.
KERNELS = Kernels(_attention, None)


def stock_transformer(name, **changes):
    model = getattr(diffusers, _CLASSES[name.partition("-")[0]])(**TRANSFORMERS[name] | changes)
    model.trained_as = name
    return model


def stock_scheduler(name):
    """With the published models' settings."""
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
    if name == "wan":
        return {"z_dim": CHANNELS, "latents_mean": [-0.8, 0.1, 1.0, 0.4], "latents_std": [2.8, 1.5, 2.3, 1.2]}
    if name in IMAGE_MODELS:
        return {"scaling_factor": 0.3611, "shift_factor": 0.1159}
    inverted = "patch_size_t" in TRANSFORMERS[name]
    return {"scaling_factor": 1.15258426 if name == "cogvideox-2b" else 0.7, "invert_scale_latents": inverted}


@dataclass(frozen=True)
class Latents:
    """Samples as the cache would give them. Each update has another shape, and no two ranks divide every sequence."""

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
        frames, height, width = [(1, 6, 6), (3, 4, 6), (2, 6, 4)][index // self.batch % 3]
        if self.name == "cogvideox-5b-i2v":
            height = width = 6
        if self.name == "pyramid_flow":
            frames, height, width = frames + 2, 2 * height, 2 * width + 2
        shapes = {"text_encoder": (WORDS, 16), "image": (1, 2, 1, CHANNELS, height, width)}
        if self.name == "hidream":
            shapes = {"text_encoder": (4,), "text_encoder_2": (8,), "text_encoder_3": (WORDS, 16)}
            shapes["text_encoder_4"] = (WORDS, 3, 32)
        elif "joint_attention_dim" in TRANSFORMERS[self.name]:
            shapes = {"text_encoder": (32,), "text_encoder_2": (WORDS, 16)}
        shapes["latents"] = (2, 1 if self.name in IMAGE_MODELS else frames, CHANNELS, height, width)
        values = {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}
        if self.name == "pyramid_flow":
            values["text_encoder_2"][index % (WORDS + 1) :] = 0  # Padding.
        return Sample(values, seed=index, position=index)


def _drawn(samples, purpose, posteriors):
    mean, deviation = posteriors.unbind(1)
    return mean + deviation * _normal(samples, purpose, mean)


def _normal(samples, purpose, like):
    return torch.stack([Draws(sample.seed).normal(purpose, like.shape[1:]) for sample in samples])


def _unless_fixed(samples, drawn):
    return drawn.new_tensor([sample.level or level for sample, level in zip(samples, drawn.tolist(), strict=True)])


def diffusion_loss(model, samples, shift=1.0, snr_gamma=None, noise_offset=0.0):
    """Of ours it takes only the random numbers."""
    if model.trained_as == "pyramid_flow":
        return sum(pyramid_loss(model, sample) for sample in samples) / len(samples)
    values = {key: torch.stack([sample.values[key] for sample in samples]) for key in samples[0].values}
    quantiles = torch.tensor([Draws(sample.seed).uniform("level") for sample in samples], dtype=torch.float64)
    latents = _drawn(samples, "latents", values["latents"])
    if not isinstance(model, diffusers.CogVideoXTransformer3DModel):
        return _flow_loss(model, samples, values, latents, quantiles, shift)
    return _velocity_loss(model, samples, values, latents, quantiles, snr_gamma, noise_offset)


def _velocity_loss(model, samples, values, latents, quantiles, snr_gamma, noise_offset):
    config = model.config
    name = "cogvideox" if config.patch_size_t else f"cogvideox-{5 if config.use_rotary_positional_embeddings else 2}b"
    scheduler, scales = stock_scheduler(name), vae_scales(name)
    clean = latents * scales["scaling_factor"]
    if config.patch_size_t and clean.shape[1] % 2:
        clean = torch.cat([clean[:, :1], clean], 1)
    noise = _normal(samples, "noise", clean) + noise_offset * _normal(samples, "offset", clean[:, :1, :, :1, :1])
    timesteps = (1000 * _unless_fixed(samples, quantiles)).long()
    noisy = scheduler.add_noise(clean.double(), noise.double(), timesteps).float()
    target = scheduler.get_velocity(clean.double(), noise.double(), timesteps).float()
    if config.in_channels > CHANNELS:
        image = _drawn(samples, "image", values["image"][:, 0])
        image = image * scales["scaling_factor"] ** (-1 if scales["invert_scale_latents"] else 1)
        noisy = torch.cat([noisy, torch.cat([image, torch.zeros_like(noisy[:, 1:])], 1)], 2)
    rotary = None
    if config.use_rotary_positional_embeddings:
        pipeline = SimpleNamespace(transformer=model, vae_scale_factor_spatial=1)
        rotary = diffusers.CogVideoXPipeline._prepare_rotary_positional_embeddings(
            pipeline, *clean.shape[3:], clean.shape[1], "cpu"
        )
    output = model(noisy, values["text_encoder"], timesteps, ofs=torch.tensor([2.0]), image_rotary_emb=rotary).sample
    errors = (output - target).square().flatten(1).mean(1)
    if snr_gamma:
        snr = diffusers.training_utils.compute_snr(scheduler, timesteps)
        errors = errors * snr.clamp(max=snr_gamma) / (snr + 1)
    return errors.mean()


def _flow_loss(model, samples, values, latents, quantiles, shift):
    scales, scheduler = vae_scales(model.trained_as), diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    noise = _normal(samples, "noise", latents)
    if model.trained_as == "wan":
        mean, deviation = (torch.tensor(scales[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
        clean, noise = ((latents - mean) / deviation).transpose(1, 2), noise.transpose(1, 2)
    else:
        clean, noise = (latents[:, 0] - scales["shift_factor"]) * scales["scaling_factor"], noise[:, 0]
    levels = _unless_fixed(samples, torch.special.ndtri(quantiles).sigmoid())
    scheduler.set_timesteps(sigmas=levels.tolist())
    # Rounded once, since the embedding's fastest sine shows the last bit of a timestep.
    timesteps = (1000 * (levels.logit() + math.log(shift)).sigmoid()).float()
    torch.testing.assert_close(timesteps, scheduler.timesteps)
    noisy = scheduler.scale_noise(clean, scheduler.timesteps, noise)
    if model.trained_as == "wan":
        return (model(noisy, timesteps, values["text_encoder"]).sample - (noise - clean)).square().mean()
    if model.trained_as != "hidream":
        flux, guidance = diffusers.FluxPipeline, torch.ones(len(samples)) if model.config.guidance_embeds else None
        tokens, target = (flux._pack_latents(x.contiguous(), *x.shape) for x in (noisy, noise - clean))
        places = flux._prepare_latent_image_ids(1, *(side // 2 for side in clean.shape[2:]), "cpu", torch.float32)
        texts, words = (values["text_encoder_2"], values["text_encoder"]), torch.zeros(WORDS, 3)
        return (model(tokens, *texts, timesteps / 1000, places, words, guidance).sample - target).square().mean()
    # With room for just these tokens, it pads no image to a square.
    model.max_seq = clean[0, 0].numel() // 4
    pooled = torch.cat([values["text_encoder"], values["text_encoder_2"]], 1)
    llama = values["text_encoder_4"].permute(2, 0, 1, 3)
    tokens = model.train()(noisy, timesteps, values["text_encoder_3"], llama, pooled).sample
    sizes = [[side // 2 for side in clean.shape[2:]]] * len(samples)
    output = model.unpatchify(tokens.permute(0, 2, 3, 1).flatten(2), sizes, is_training=False)
    return (output - (clean - noise)).square().mean()

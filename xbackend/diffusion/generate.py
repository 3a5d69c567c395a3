"""Builds the request for generating a sample, and decodes the resulting latents into an image or a video file.

Sampling during a run and `xb sample` both use these functions, and run the denoising loop (`family.generate`) between
them. `GenerationSettings` are the user's options, in which None means the model's default from `family.rules`.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from xbackend.data.media.write import write_media
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily, Generation
from xbackend.diffusion.host_fit import run_within_host_memory
from xbackend.diffusion.tiling import run_untiled_if_it_fits
from xbackend.job.diffusion_shapes import sample_rate, sample_shape
from xbackend.job.diffusion_tables import GenerationSettings
from xbackend.job.schema import Job
from xbackend.messages import note


def build_generation_request(
    settings: GenerationSettings,
    *,
    job: Job,
    family: DiffusionFamily,
    prompt: Mapping[str, Tensor],
    negative: Mapping[str, Tensor],
    image: Tensor | None,
) -> Generation:
    """Return a request with `settings`, and the model's own values for those that are not set.

    `prompt` and `negative` have each text encoder's embedding of the prompt and of the negative prompt. `image` is the
    VAE posterior of the conditioning image, or None if the model takes none.
    """
    return Generation(
        shape=sample_shape(settings, job.data, family.rules),
        steps=settings.steps or family.rules.steps,
        guidance_scale=settings.guidance_scale or family.rules.guidance_scale,
        seed=settings.seed,
        prompt=prompt,
        negative=negative,
        image=image,
    )


@torch.no_grad()
def write_sample(
    path: Path,
    latents: Tensor,
    *,
    settings: GenerationSettings,
    job: Job,
    family: DiffusionFamily,
    components: Components,
    device: torch.device,
) -> None:
    """Load the VAE onto `device`, decode `latents`, and write the frames to `path`.

    Unless the job sets `prepare.vae_tiling`, whole frames are tried first, and tiles are used only if memory runs out.
    """
    vae = components.load_vae(device, job.prepare)
    latents = latents.to(device, vae.dtype)
    shape = sample_shape(settings, job.data, family.rules)

    def decode() -> Tensor:
        return run_within_host_memory(
            vae,
            functools.partial(family.decode, vae),
            latents,
            pixel_count=math.prod(shape),
            processes=job.cluster.devices_per_node or 1,
        )

    def report_tiling() -> None:
        note(f"decoding {path} in tiles, since whole frames do not fit the device")

    if job.prepare.vae_tiling is None:
        pixels = run_untiled_if_it_fits(vae, decode, before_tiling=report_tiling)
    else:
        pixels = family.decode(vae, latents)

    # A VAE that pads its latent frames decodes the padding as more copies of the first frame.
    frames = _to_8_bit_frames(pixels)[-shape.frames :]
    fps = sample_rate(settings, job.data, family.rules)
    write_media(path, frames.contiguous().cpu().numpy(), fps)


def _to_8_bit_frames(pixels: Tensor) -> Tensor:
    """Convert (frames, 3, height, width) from -1 to 1 into (frames, height, width, 3) from 0 to 255."""
    in_range = pixels.float().nan_to_num().clamp(-1, 1)
    levels = in_range.add_(1).mul_(127.5).round_()
    return levels.to(torch.uint8).permute(0, 2, 3, 1)

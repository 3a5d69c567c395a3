"""From a prompt's embeddings to a file, through whatever runs the transformer."""

import functools
import math
from collections.abc import Mapping, Sequence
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


def request_for(
    look: GenerationSettings,
    job: Job,
    family: DiffusionFamily,
    texts: Sequence[Mapping[str, Tensor]],
    image: Tensor | None,
) -> Generation:
    """`texts` are the embeddings of the prompt and of the negative prompt."""
    shape, guidance = sample_shape(look, job.data, family.rules), look.guidance_scale or family.rules.guidance_scale
    return Generation(shape, look.steps or family.rules.steps, guidance, look.seed, texts[0], texts[1], image)


@torch.no_grad()
def write_sample(
    path: Path,
    latents: Tensor,
    look: GenerationSettings,
    job: Job,
    family: DiffusionFamily,
    components: Components,
    device: torch.device,
) -> None:
    vae = components.vae(device, job.prepare)
    latents = latents.to(device, vae.dtype)
    shape = sample_shape(look, job.data, family.rules)
    if job.prepare.vae_tiling is None:
        decode = functools.partial(
            run_within_host_memory,
            vae,
            functools.partial(family.decode, vae),
            latents,
            pixels=math.prod(shape),
            processes=job.cluster.devices_per_node or 1,
        )
        message = f"decoding {path} in tiles, since whole frames do not fit the device"
        pixels = run_untiled_if_it_fits(vae, decode, before_tiling=lambda: note(message))
    else:
        pixels = family.decode(vae, latents)
    frames = pixels.float().nan_to_num().clamp(-1, 1).add(1).mul(127.5).round().to(torch.uint8).permute(0, 2, 3, 1)
    # CogVideoX's VAE decodes an even count of latent frames with more copies of the first.
    frames = frames[-shape.frames :]
    write_media(path, frames.contiguous().cpu().numpy(), sample_rate(look, job.data, family.rules))

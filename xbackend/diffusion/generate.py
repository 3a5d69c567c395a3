"""From a prompt's embeddings to a file, through whatever runs the transformer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from xbackend.data.media.write import write_media
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import Generation, MediaFamily
from xbackend.job.media_checks import sample_shape
from xbackend.job.media_tables import Look
from xbackend.job.schema import Job


def request_for(
    look: Look, job: Job, family: MediaFamily, texts: Sequence[Mapping[str, Tensor]], image: Tensor | None
) -> Generation:
    """`texts` are the embeddings of the prompt and of the negative prompt."""
    shape, guidance = sample_shape(look, job.data, family.rules), look.guidance_scale or family.rules.guidance_scale
    return Generation(shape, look.steps or family.rules.steps, guidance, look.seed, texts[0], texts[1], image)


@torch.no_grad()
def write_sample(
    path: Path, latents: Tensor, look: Look, job: Job, family: MediaFamily, components: Components, device: torch.device
) -> None:
    vae = components.vae(device, job.prepare)
    pixels = family.decode(vae, latents.to(device, vae.dtype)).float()
    frames = pixels.nan_to_num().clamp(-1, 1).add(1).mul(127.5).round().to(torch.uint8).permute(0, 2, 3, 1)
    # CogVideoX's VAE decodes an even count of latent frames with more copies of the first.
    frames = frames[-sample_shape(look, job.data, family.rules).frames :]
    write_media(path, frames.contiguous().cpu().numpy(), look.fps or job.data.fps or family.rules.fps)

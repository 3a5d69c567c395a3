"""Rendering `sample.prompts` during a run, through the engine, so that no rank needs the whole model for it."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from xbackend.data.media.cache import read_entry
from xbackend.data.media.plan import EncodedMedia
from xbackend.data.media.write import ending_for
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily
from xbackend.diffusion.generate import request_for, write_sample
from xbackend.engines.base import Engine
from xbackend.engines.layout import MeshCoordinates
from xbackend.family import Batch, Family
from xbackend.faults.long_work import LongWork
from xbackend.files.atomic import atomic_write
from xbackend.messages import note
from xbackend.rundir.folder import PROMPTS
from xbackend.runplan import Setup


def render_samples(setup: Setup, family: Family, engine: Engine, long_work: LongWork, folder: Path) -> None:
    """Every rank calls it. Each data-parallel replica takes a prompt of its own, and its first rank decodes."""
    job, data, media, prompts = setup.job, setup.data, family.base, setup.job.sample.prompts
    if not (prompts and isinstance(data, EncodedMedia) and isinstance(media, DiffusionFamily)):
        return
    backend = long_work.backend
    if backend.rank == 0:
        # A later start of the run may have other prompts.
        with atomic_write(folder / PROMPTS) as own:
            own.write_text(json.dumps(prompts, ensure_ascii=False, indent=1), encoding="utf-8")

    def predict(replicas: int, batch: Batch, shape: Sequence[int]) -> Tensor:
        prediction = engine.predict(batch, shape, replicas).cpu()
        long_work.alive()
        return prediction

    def decode(latents: Tensor, path: Path, *, is_own: bool) -> None:
        if is_own:
            backend.release_memory()
            write_sample(path, latents, job.sample, job, media, Components(setup.model, media), backend.device)
            backend.release_memory()

    for first in range(0, len(prompts), job.dp):
        replicas = min(job.dp, len(prompts) - first)
        number = first + engine.dp_rank % replicas
        texts = [data.embeddings(text) for text in (prompts[number], job.sample.negative_prompt)]
        image = read_entry(data.cache.latents(data.sample_images[number])) if data.sample_images else None
        request = request_for(job.sample, job, media, texts, image)
        latents = media.generate(functools.partial(predict, replicas), request)
        path = folder / f"{number + 1}{ending_for(request.shape.frames)}"
        is_own = engine.layout.place == MeshCoordinates(dp=number - first)
        long_work.run(functools.partial(decode, latents, path, is_own=is_own))
    note(f"rendered {len(prompts)} sample{'s' * (len(prompts) > 1)} to {folder}")

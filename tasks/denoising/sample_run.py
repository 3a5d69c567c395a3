"""Renders `sample.prompts` during a training run, using the sharded model that is being trained.

`Engine.predict` runs the transformer across the ranks, so no rank needs the whole model. `Setup` has the job and its
prepared data. `LongWork` keeps the hang watchdog from firing: `report_progress` resets its timer, and `run` performs a
slow task that all ranks enter together.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from xbackend.data.media.cache import read_entry
from xbackend.data.media.plan import EncodedMedia
from xbackend.data.media.write import sample_file_extension
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily, Generation
from xbackend.diffusion.generate import build_generation_request, write_sample
from xbackend.engines.base import Engine
from xbackend.engines.layout import MeshCoordinates
from xbackend.family import Batch
from xbackend.faults.long_work import LongWork
from xbackend.files.atomic import atomic_write
from xbackend.messages import note
from xbackend.rundir.folder import PROMPTS
from xbackend.runplan import Setup


@dataclass(frozen=True)
class PromptRenderer:
    """Each data-parallel replica denoises a prompt of its own, and the replica's first rank decodes and writes it."""

    setup: Setup
    family: DiffusionFamily
    engine: Engine
    long_work: LongWork

    def render_all(self, folder: Path) -> None:
        """Write a file for each prompt into `folder`, named by its number. Every rank calls this."""
        job = self.setup.job
        prompts = job.sample.prompts
        if self.long_work.backend.rank == 0:
            # Save the prompts with their samples, since they may be changed when the run is resumed.
            with atomic_write(folder / PROMPTS) as temporary:
                temporary.write_text(json.dumps(prompts, ensure_ascii=False, indent=1), encoding="utf-8")

        for first_prompt in range(0, len(prompts), job.dp):
            self._render_group(folder, first_prompt, replicas=min(job.dp, len(prompts) - first_prompt))

        noun = "sample" if len(prompts) == 1 else "samples"
        note(f"rendered {len(prompts)} {noun} to {folder}")

    def _render_group(self, folder: Path, first_prompt: int, *, replicas: int) -> None:
        """Render the `replicas` prompts from index `first_prompt` on, one per data-parallel replica.

        Any further replica repeats one of these prompts and writes nothing, since all ranks must join the collectives.
        """
        replica = self.engine.dp_rank % replicas
        prompt_index = first_prompt + replica
        request = self._build_request(prompt_index)
        latents = self.family.generate(functools.partial(self._predict, replicas), request)

        path = folder / f"{prompt_index + 1}{sample_file_extension(request.shape.frames)}"
        if self.engine.layout.coordinates == MeshCoordinates(dp=replica):
            self.long_work.run(functools.partial(self._decode_to_file, latents, path))
        else:
            # Every rank must call `run`, so those with nothing to decode pass an empty task.
            self.long_work.run(lambda: None)

    def _build_request(self, prompt_index: int) -> Generation:
        """Gather a prompt's embeddings, and its first frame if it has one, from the cache."""
        job = self.setup.job
        data = self.setup.data
        assert isinstance(data, EncodedMedia)

        image = None
        if data.sample_images:
            image = read_entry(data.cache.get_latents_path(data.sample_images[prompt_index]))
        return build_generation_request(
            job.sample,
            job=job,
            family=self.family,
            prompt=data.read_embeddings(job.sample.prompts[prompt_index]),
            negative=data.read_embeddings(job.sample.negative_prompt),
            image=image,
        )

    def _predict(self, replicas: int, batch: Batch, shape: Sequence[int]) -> Tensor:
        """Run the transformer for one denoising step, and report progress to the watchdog."""
        prediction = self.engine.predict(batch, shape, replicas).cpu()
        self.long_work.report_progress()
        return prediction

    def _decode_to_file(self, latents: Tensor, path: Path) -> None:
        """Load the VAE beside the model that is being trained, write the file, and give the memory back."""
        job = self.setup.job
        backend = self.long_work.backend
        backend.release_memory()
        components = Components(self.setup.model, self.family)
        write_sample(
            path,
            latents,
            settings=job.sample,
            job=job,
            family=self.family,
            components=components,
            device=backend.device,
        )
        del components
        backend.release_memory()

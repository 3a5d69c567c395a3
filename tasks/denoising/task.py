"""Implements the `Task` interface for diffusion models: loading data, sampling and exporting.

The noise and the loss are not here, but in each model's `DiffusionFamily`, the implementation of its architecture.
"""

from collections.abc import Callable
from pathlib import Path

import torch

from xbackend.backend import Backend
from xbackend.checkpoint.model_export import ModelExport
from xbackend.checkpoint.weights import TrainedModel
from xbackend.data.media.plan import EncodedMedia
from xbackend.data.samples import Splits, Values
from xbackend.diffusion.encode import encode_missing
from xbackend.diffusion.family import DiffusionFamily
from xbackend.diffusion.overrides import require_known_overrides
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.faults.long_work import LongWork
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.schema import Job
from xbackend.runplan import Setup
from xbackend.spec.diffusion import DiffusionSpec
from xbackend.task import SampleRequest, Task

from . import export as exporting
from .sample_checkpoint import sample_checkpoint
from .sample_run import PromptRenderer
from .spec import find_largest_bucket


class DenoisingTask(Task):
    """Trains a diffusion transformer on cached VAE latents and caption embeddings."""

    def load_family(self, precision: str) -> DiffusionFamily:
        """Load the model's implementation with the job's `[diffusion]` settings, and validate its config overrides."""
        family = _unwrap_family(super().load_family(precision))
        family.objective = self.model.objective
        if not self.model.format_1:
            require_known_overrides(self.model)
        return family

    def open_data(self, setup: Setup, family: Family, backend: Backend) -> Splits:
        """Return the data sets, after the ranks have together encoded whatever is missing from the cache."""
        assert isinstance(setup.data, EncodedMedia)
        encode_missing(setup.job, self.model, _unwrap_family(family), setup.data, backend)
        return setup.data.splits(setup.job)

    def largest_values(self, job: Job, family: Family) -> Values:
        """Return placeholder tensors with the shapes of the job's largest sample, without reading any data."""
        diffusion = _unwrap_family(family)
        rules = diffusion.rules
        bucket = find_largest_bucket(job, rules)
        latent_frame = (rules.channels, bucket.height // rules.compression, bucket.width // rules.compression)

        # The dimension of size 2 stacks a posterior's mean and standard deviation.
        shapes: dict[str, tuple[int, ...]] = {
            "latents": (2, rules.encoded_frames(bucket.frames), *latent_frame),
            "image": (1, 2, 1, *latent_frame),
        }
        for name, encoder in diffusion.spec.text_encoders.items():
            tokens = encoder_tokens(job.data, encoder, job.data.caption_tokens or rules.caption_tokens)
            shapes[name] = diffusion.embedding_shapes(tokens)[name]
            shapes[f"empty.{name}"] = shapes[name]

        # An expanded scalar has the shape, and takes no memory.
        one = torch.ones((), dtype=family.dtype)
        return {name: one.expand(shape) for name, shape in shapes.items()}

    def render_samples(
        self, setup: Setup, *, family: Family, engine: Engine, long_work: LongWork, folder: Path
    ) -> None:
        """Generate a file in `folder` for each of `sample.prompts`. Every rank must call this."""
        renderer = PromptRenderer(setup=setup, family=_unwrap_family(family), engine=engine, long_work=long_work)
        renderer.render_all(folder)

    def export_formats(self, *, as_adapter: bool) -> list[str]:
        if as_adapter:
            return ["diffusers", "comfyui"]
        return ["diffusers"]

    def adapter_layer_name(self, adapter_format: str, layer: str) -> str:
        """Return the name that `layer` has in an adapter file of `adapter_format`."""
        if adapter_format == "comfyui":
            assert isinstance(self.model.family, DiffusionSpec)
            return self.model.family.comfyui_name(layer)
        return super().adapter_layer_name(adapter_format, layer)

    def write_model(self, export: ModelExport, folder: Path) -> None:
        exporting.write_transformer(export, _unwrap_family(export.model.family), folder)

    def write_pipeline(self, export: ModelExport, folder: Path) -> None:
        exporting.write_pipeline(export, _unwrap_family(export.model.family), folder)

    def sample(self, request: SampleRequest, load_model: Callable[[], TrainedModel], backend: Backend) -> str:
        """Write an image or a video, and return a line that names its file."""
        path = sample_checkpoint(request, self.model.sizes, load_model, backend)
        return f"Wrote {path}"


def _unwrap_family(family: Family) -> DiffusionFamily:
    """Return the family inside a LoRA, or the family itself."""
    base = family.base
    assert isinstance(base, DiffusionFamily)
    return base

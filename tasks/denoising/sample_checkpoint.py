"""Implements `xb sample` for a diffusion model: generates an image or a video from a checkpoint, on one device.

A `SampleRequest` has the checkpoint, the prompt and the command-line options. `TrainedModel` reads the checkpoint's
weights, `Components` loads the frozen VAE and text encoders, and the `DiffusionFamily` implements the denoising loop.
"""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint.weights import TrainedModel
from xbackend.data.media.buckets import Clip
from xbackend.data.media.plan import load_conditioning_image
from xbackend.data.media.write import sample_file_extension
from xbackend.diffusion.captions import embed_captions
from xbackend.diffusion.components import Components
from xbackend.diffusion.encode import load_pixels
from xbackend.diffusion.family import DiffusionFamily, Predict
from xbackend.diffusion.generate import build_generation_request, write_sample
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import QueuedBatch
from xbackend.errors import InputError
from xbackend.family import Batch
from xbackend.job.diffusion_shapes import sample_shape
from xbackend.job.diffusion_tables import GenerationSettings
from xbackend.job.problems import validate
from xbackend.job.schema import Job, Parallel
from xbackend.messages import progress_bar
from xbackend.spec.diffusion import DiffusionRules
from xbackend.spec.family import ModelSizes
from xbackend.task import SampleRequest

from .checks import find_generation_problems
from .spec import get_diffusion_rules

#: A still picture can also be written in these forms, beside the default one.
_OTHER_IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".webp")


def sample_checkpoint(
    request: SampleRequest, sizes: ModelSizes, load_model: Callable[[], TrainedModel], backend: Backend
) -> Path:
    """Generate one sample and return its path. The request is validated before the slow `load_model` is called."""
    rules = get_diffusion_rules(sizes)
    job = validate(Job, request.checkpoint.manifest.job, lambda key: str(request.checkpoint.folder))
    settings = _resolve_generation_settings(request, job, rules)

    image = request.options.get("image")
    if rules.needs_image and image is None:
        raise InputError("this model starts from an image. Name one with --image.")
    if image is not None and not rules.needs_image:
        raise InputError("this model does not start from an image. Leave --image out.")

    shape = sample_shape(settings, job.data, rules)
    path = _choose_output_path(request.options.get("output"), frames=shape.frames)
    conditioning_image = None
    if image is not None:
        conditioning_image = load_conditioning_image("--image", image, shape, job.prepare.file_timeout_seconds)

    trained = load_model()
    family = trained.family.base
    assert isinstance(family, DiffusionFamily)
    generator = _Generator(
        job=job, trained=trained, family=family, components=Components(trained.resolved, family), backend=backend
    )
    generator.generate(request.prompt, settings, conditioning_image, path)
    return path


def _resolve_generation_settings(request: SampleRequest, job: Job, rules: DiffusionRules) -> GenerationSettings:
    """Return the run's own `[sample]` settings, overridden by the command-line options, or raise InputError."""
    values = job.sample.model_dump(include=set(GenerationSettings.model_fields))
    values |= {name: value for name, value in request.options.items() if name in GenerationSettings.model_fields}
    if request.seed is not None:
        values["seed"] = request.seed

    settings = validate(GenerationSettings, values, lambda key: f"--{key.replace('_', '-')}")
    problems = list(find_generation_problems(settings, rules, key_prefix="--"))
    if problems:
        raise InputError("\n".join(problems))
    return settings


def _choose_output_path(requested: Path | None, *, frames: int) -> Path:
    """Return `requested` if it is a new file of a suitable type. For None, return an unused name like sample-2.mp4."""
    default_extension = sample_file_extension(frames)
    if requested is None:
        path = Path(f"sample{default_extension}")
        number = 1
        while path.exists():
            number += 1
            path = Path(f"sample-{number}{default_extension}")
        return path

    if requested.exists():
        raise InputError(f"{requested} exists already. Name a new file.")
    extensions = [default_extension]
    if frames == 1:
        extensions += _OTHER_IMAGE_EXTENSIONS
    if requested.suffix.lower() not in extensions:
        raise InputError(f"--output is {requested}, but must end in {' or '.join(extensions)}.")
    return requested


@dataclass(frozen=True)
class _Generator:
    """Runs the text encoders, the transformer and the VAE in turn, so that the device holds one at a time."""

    job: Job
    trained: TrainedModel
    family: DiffusionFamily
    components: Components
    backend: Backend

    @torch.no_grad()
    def generate(self, prompt: str, settings: GenerationSettings, conditioning_image: Clip | None, path: Path) -> None:
        """Write one sample to `path`. `conditioning_image` is the first frame for an image-to-video model, or None."""
        positive = {}
        negative = {}
        for name in self.family.spec.text_encoders:
            positive[name], negative[name] = self._embed_texts(name, [prompt, settings.negative_prompt])
        posterior = self._encode_image(conditioning_image) if conditioning_image else None
        request = build_generation_request(
            settings, job=self.job, family=self.family, prompt=positive, negative=negative, image=posterior
        )
        gc.collect()

        with progress_bar("denoising", self.family.predictions(request)) as advance:
            latents = self.family.generate(self._load_transformer(advance), request)
        gc.collect()

        write_sample(
            path,
            latents,
            settings=settings,
            job=self.job,
            family=self.family,
            components=self.components,
            device=self.backend.device,
        )

    def _embed_texts(self, name: str, texts: list[str]) -> list[Tensor]:
        """Load the text encoder `name`, and return its embedding of each text, on the CPU."""
        encoder = self.components.load_text_encoder(
            name, self.backend.device, in_4bit=self.job.memory.text_encoder_4bit
        )
        tokenizer = self.components.load_tokenizer(self.family.spec.text_encoders[name].tokenizer)
        embeddings = []
        for text in texts:
            batch = embed_captions(
                [text], data=self.job.data, family=self.family, name=name, encoder=encoder, tokenizer=tokenizer
            )
            embeddings.append(batch[0].cpu())
        return embeddings

    def _encode_image(self, clip: Clip) -> Tensor:
        """Return the VAE's posterior of a first frame, on the host."""
        vae = self.components.load_vae(self.backend.device, self.job.prepare)
        pixels = load_pixels(clip).to(self.backend.device, vae.dtype)
        return self.family.encode(vae, pixels)[0].cpu()

    def _load_transformer(self, advance: Callable[[int], None]) -> Predict:
        """Load the trained transformer onto the device, and return a function that runs it on one batch.

        The model is built as in training, including any adapter and quantized weights, but as a single pipeline stage
        without sharding. The returned function calls `advance(1)` each time, for the progress bar.
        """
        unsharded_job = self.job.model_copy(update={"parallel": Parallel()})
        layout = RankLayout(unsharded_job, self.trained.family, self.backend, MeshCoordinates())
        for name, local in layout.tensors.items():
            local.write(self.trained.read(name, merged=False))
        stage = layout.stages[0].eval()

        def predict(batch: Batch, shape: Sequence[int]) -> Tensor:
            stage.queue([QueuedBatch(batch, 0, {})], 0, layout.loss_factor)
            stage()
            advance(1)
            assert stage.prediction is not None
            return stage.prediction.float().cpu()

        return predict

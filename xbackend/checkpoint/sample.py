"""`xb sample`: generating from a checkpoint, on one device."""

import gc
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint.assets import run_assets
from xbackend.checkpoint.weights import TrainedModel
from xbackend.data.media.buckets import Clip
from xbackend.diffusion.family import DiffusionFamily, Predict
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import QueuedBatch
from xbackend.errors import InputError
from xbackend.family import Batch, Sampling, TextFamily
from xbackend.job.diffusion_tables import GenerationSettings
from xbackend.job.schema import Job, Parallel
from xbackend.messages import progress_bar
from xbackend.rundir.manifest import Checkpoint


def sample_text(checkpoint: Checkpoint, model: TrainedModel, request: Sampling, seed: int, backend: Backend) -> str:
    family = model.family.base
    assert isinstance(family, TextFamily)
    with run_assets(checkpoint, model.resolved.location) as assets:
        if assets.tokenizer is None:
            raise InputError(
                f"{checkpoint.folder} has no tokenizer: the run read token files, and its job did not set "
                "data.tokenizer. Set it and train one more update, or use `xb export` and a tokenizer of your own."
            )
        weights = {name: model.read(name) for name in model.model_names}
        backend.seed(seed)
        return family.sample(weights, assets.folder, request, backend.device)


@torch.no_grad()
def sample_media(
    job: Job,
    model: TrainedModel,
    prompt: str,
    look: GenerationSettings,
    image: Clip | None,
    path: Path,
    backend: Backend,
) -> None:
    """The device holds one component at a time, and the transformer as the run stored it."""
    # These load diffusers, which sampling text does not need.
    from xbackend.diffusion.captions import embed_captions
    from xbackend.diffusion.components import Components
    from xbackend.diffusion.encode import pixels_of
    from xbackend.diffusion.generate import request_for, write_sample

    family, device = model.family.base, backend.device
    assert isinstance(family, DiffusionFamily)
    components = Components(model.resolved, family)

    def embed(name: str) -> list[Tensor]:
        encoder = components.text_encoder(name, device, job.memory.text_encoder_4bit)
        tokenizer = components.tokenizer(family.spec.text_encoders[name].tokenizer)
        return [
            embed_captions([text], data=job.data, family=family, name=name, encoder=encoder, tokenizer=tokenizer)[
                0
            ].cpu()
            for text in (prompt, look.negative_prompt)
        ]

    def encode(clip: Clip) -> Tensor:
        vae = components.vae(device, job.prepare)
        return family.encode(vae, pixels_of(clip).to(device, vae.dtype))[0].cpu()

    embedded = {name: embed(name) for name in family.spec.text_encoders}
    texts = [{name: both[index] for name, both in embedded.items()} for index in range(2)]
    request = request_for(look, job, family, texts, encode(image) if image else None)
    gc.collect()
    with progress_bar("denoising", family.predictions(request)) as advance:
        latents = family.generate(_predictor(job, model, backend, advance), request)
    gc.collect()
    write_sample(path, latents, look, job, family, components, device)


def _predictor(job: Job, model: TrainedModel, backend: Backend, advance: Callable[[int], None]) -> Predict:
    layout = RankLayout(job.model_copy(update={"parallel": Parallel()}), model.family, backend, MeshCoordinates())
    for name, held in layout.held.items():
        (held.tensor if held.stored is None else held.stored).copy_(model.read(name, merged=False))
    stage = layout.stages[0].eval()

    def predict(batch: Batch, shape: Sequence[int]) -> Tensor:
        stage.queue([QueuedBatch(batch, 0, {})], 0, layout.loss_factor)
        stage()
        advance(1)
        assert stage.prediction is not None
        return stage.prediction.float().cpu()

    return predict

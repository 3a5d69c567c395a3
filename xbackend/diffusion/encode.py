"""Encodes the clips and captions that are missing from the cache. Only one encoder is on the device at a time.

`xb prepare` runs this through `prepare_worker`, and a training run calls `encode_missing` before its first update. A
clip is stored as the VAE's posterior: the mean and the standard deviation of its latents, stacked.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.data.cache import cache_key
from xbackend.data.media.buckets import Clip
from xbackend.data.media.cache import write_cache_file
from xbackend.data.media.decode import read_clip
from xbackend.data.media.plan import EncodedMedia, LatentsRequest
from xbackend.diffusion.cache_filling import Encode, fill_cache, find_incomplete_batches
from xbackend.diffusion.captions import embed_captions
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily, StockVae
from xbackend.diffusion.host_fit import run_within_host_memory
from xbackend.diffusion.noise import Draws
from xbackend.diffusion.tiling import run_untiled_if_it_fits
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.ranks import RankInfo
from xbackend.seeds import derive_seed
from xbackend.spec.diffusion import VAE, LogNormal, Shape
from xbackend.spec.registry import backend_spec


class _VaeInput(NamedTuple):
    #: (copies, frames, 3, height, width)
    pixels: Tensor
    #: True for a conditioning image, whose entry stacks several noised copies. Otherwise the axis of size 1 is removed.
    keep_copies_axis: bool


def load_pixels(clip: Clip, noised_copies: int | None = None, strength: LogNormal | None = None) -> Tensor:
    """Decode `clip` to a float tensor of shape (copies, frames, 3, height, width), with clean pixels from -1 to 1.

    By default there is one clean copy. If both `noised_copies` and `strength` are given, there are that many copies
    with Gaussian noise added, as image-to-video models use for their conditioning image. Each copy's standard deviation
    is drawn from `strength`. The noise is seeded by the clip's content, so it is the same on every rank.
    """
    frames = torch.from_numpy(read_clip(clip)).permute(0, 3, 1, 2)
    pixels = frames[None].float().div_(127.5).sub_(1)
    if not noised_copies or strength is None:
        return pixels

    draws = Draws(derive_seed(repr(clip.content_key)))
    normal = draws.normal("strength", (noised_copies, 1, 1, 1, 1))
    strengths = (normal * strength.log_std + strength.log_mean).exp()
    noise = draws.normal("pixels", (noised_copies, *pixels.shape[1:]))
    return pixels + strengths * noise


def prepare_worker(
    rank_info: RankInfo, job: Job, model: ResolvedModel, data: EncodedMedia, platform: str, emulate: bool
) -> None:
    """Run one rank of `xb prepare`."""
    family = model.family.load(model.config, job.train.precision)
    assert isinstance(family, DiffusionFamily)

    with backend_spec(platform).load(job.backend, emulate) as backend:
        backend.start(rank_info)
        encode_missing(job, model, family, data, backend)


@torch.no_grad()
def encode_missing(
    job: Job, model: ResolvedModel, family: DiffusionFamily, data: EncodedMedia, backend: Backend
) -> None:
    """Return once the cache has every entry that the job reads. Ranks that call this together share the work."""
    encoders = _Encoders(job=job, family=family, components=Components(model, family), data=data, backend=backend)
    encoders.encode_clips()
    for name in data.text_encoders:
        encoders.encode_captions(name)
    backend.release_memory()


class _Encoders:
    """Runs the VAE and the text encoders of one job over the missing entries of its cache."""

    def __init__(
        self, *, job: Job, family: DiffusionFamily, components: Components, data: EncodedMedia, backend: Backend
    ) -> None:
        self._job = job
        self._family = family
        self._components = components
        self._data = data
        self._backend = backend

    def encode_clips(self) -> None:
        """Fill in the missing latents, and report the buckets that had to be encoded in tiles."""
        # The clips of a batch must have one shape.
        requests_by_shape: dict[Shape, dict[Path, LatentsRequest]] = defaultdict(dict)
        for path, request in self._data.list_latent_entries(self._job).items():
            requests_by_shape[request.clip.shape][path] = request

        batches = []
        for requests in requests_by_shape.values():
            batches += find_incomplete_batches(requests, self._job.prepare.batch_size)
        fill_cache("encoding latents", batches, read_input=self._read_vae_input, load_encoder=self._load_vae)

        if self._job.prepare.vae_tiling is None:
            self._report_tiled_buckets(list(requests_by_shape))

    def encode_captions(self, name: str) -> None:
        """Fill in the missing embeddings of the text encoder `name`."""
        batches = find_incomplete_batches(
            self._data.list_caption_entries(self._job, name), self._job.prepare.batch_size
        )
        load_encoder = functools.partial(self._load_text_encoder, name)
        fill_cache(f"encoding captions with {name}", batches, read_input=str, load_encoder=load_encoder)

    def _load_text_encoder(self, name: str) -> Encode[str]:
        """Load a text encoder, and return a function that embeds a batch of captions with it."""
        encoder = self._components.load_text_encoder(
            name, self._backend.device, in_4bit=self._job.memory.text_encoder_4bit
        )
        tokenizer = self._components.load_tokenizer(self._family.spec.text_encoders[name].tokenizer)

        def embed(texts: list[str]) -> Sequence[Tensor]:
            embeddings = embed_captions(
                texts, data=self._job.data, family=self._family, name=name, encoder=encoder, tokenizer=tokenizer
            )
            return embeddings.unbind()

        return embed

    def _read_vae_input(self, request: LatentsRequest) -> _VaeInput:
        pixels = load_pixels(request.clip, request.noised_copies, self._family.rules.image_noise)
        return _VaeInput(pixels, keep_copies_axis=request.noised_copies is not None)

    def _load_vae(self) -> Encode[_VaeInput]:
        """Load the VAE, and return a function that encodes a batch of clips with it."""
        vae = self._components.load_vae(self._backend.device, self._job.prepare)

        def encode(inputs: list[_VaeInput]) -> Sequence[Tensor]:
            batch = torch.cat([clip.pixels for clip in inputs]).to(self._backend.device, vae.dtype)
            posteriors = self._run_vae(vae, batch)

            stacks = posteriors.split([len(clip.pixels) for clip in inputs])
            entries = []
            for clip, stack in zip(inputs, stacks, strict=True):
                entries.append(stack if clip.keep_copies_axis else stack[0])
            return entries

        return encode

    def _run_vae(self, vae: StockVae, pixels: Tensor) -> Tensor:
        """Return the posteriors of `pixels`, which has the shape (clips, frames, 3, height, width).

        If the job sets `prepare.vae_tiling`, the VAE is used as configured. Otherwise whole frames are tried first. If
        they run out of memory, a marker file is written, so that every rank and every later run uses tiles for that
        shape.
        """
        if self._job.prepare.vae_tiling is not None:
            return self._family.encode(vae, pixels)

        clip_count, frames, _, height, width = pixels.shape
        marker = self._get_tiling_marker_path(Shape(frames, height, width))

        def encode() -> Tensor:
            return run_within_host_memory(
                vae,
                functools.partial(self._family.encode, vae),
                pixels,
                pixel_count=clip_count * frames * height * width,
                processes=self._job.cluster.devices_per_node or 1,
            )

        if marker.exists():
            vae.use_tiling = True
            return encode()
        return run_untiled_if_it_fits(vae, encode, before_tiling=lambda: write_cache_file(marker, b""))

    def _get_tiling_marker_path(self, shape: Shape) -> Path:
        """Return the file that exists once this VAE has run out of memory at `shape`."""
        cache = self._data.cache
        return cache.folder / "tiled" / cache_key(cache.encoders[VAE], *shape)

    def _report_tiled_buckets(self, shapes: Sequence[Shape]) -> None:
        for shape in shapes:
            if self._get_tiling_marker_path(shape).exists():
                note(
                    f"latents of {shape} are encoded in tiles, since whole frames did not fit the device. Tiles change "
                    "them a little: on a larger device, set prepare.vae_tiling = false"
                )

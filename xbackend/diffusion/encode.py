"""Filling the media cache, one encoder at a time.

Every rank goes down the same list and takes what no other has locked. That needs no collective, balances the work
by itself, and also serves nodes that do not share a cache.
"""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch
from filelock import BaseFileLock, FileLock, Timeout
from torch import Tensor

from xbackend.backend import Backend
from xbackend.data.cache import name_of
from xbackend.data.media.buckets import Clip
from xbackend.data.media.cache import MediaCache, write_entry, write_whole
from xbackend.data.media.decode import ERRORS, read_frames, reason
from xbackend.data.media.plan import EncodedMedia
from xbackend.diffusion.captions import embed_captions
from xbackend.diffusion.components import Components
from xbackend.diffusion.family import DiffusionFamily
from xbackend.diffusion.host_fit import run_within_host_memory
from xbackend.diffusion.noise import Draws
from xbackend.diffusion.tiling import run_untiled_if_it_fits
from xbackend.errors import InputError
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.messages import note, progress_bar
from xbackend.ranks import RankInfo
from xbackend.seeds import derive_seed
from xbackend.spec.diffusion import VAE, Shape
from xbackend.spec.registry import backend_spec

T = TypeVar("T")


def pixels_of(clip: Clip, noised_copies: int | None = None) -> Tensor:
    """(copies, frames, 3, height, width), from -1 to 1."""
    try:
        frames = read_frames(clip.file, clip.probe, clip.moments, clip.in_seconds, clip.shape[:0:-1], clip.stretch)
    except ERRORS as error:
        raise InputError(f"{clip.file} no longer decodes ({reason(error)}). Run the command again.") from None
    pixels = torch.from_numpy(frames).permute(0, 3, 1, 2)[None].float().div_(127.5).sub_(1)
    if not noised_copies:
        return pixels
    # CogVideoX's augmentation: the logarithm of the noise's strength is normal around -3, with a deviation of 0.5.
    draws = Draws(derive_seed(repr(clip.content)))
    strengths = (draws.normal("strength", (noised_copies, 1, 1, 1, 1)) * 0.5 - 3).exp()
    return pixels + strengths * draws.normal("pixels", (noised_copies, *pixels.shape[1:]))


def prepare_worker(
    rank_info: RankInfo, job: Job, model: ResolvedModel, data: EncodedMedia, platform: str, emulate: bool
) -> None:
    family = model.family.load(model.config, job.train.precision)
    assert isinstance(family, DiffusionFamily)
    with backend_spec(platform).load(job.backend, emulate) as backend:
        backend.start(rank_info)
        encode_missing(job, model, family, data, backend)


@torch.no_grad()
def encode_missing(
    job: Job, model: ResolvedModel, family: DiffusionFamily, data: EncodedMedia, backend: Backend
) -> None:
    """An encoder is loaded only by a rank that has work for it."""
    components, size = Components(model, family), job.prepare.batch_size

    def encode_latents(vae: Any, clips: Sequence[tuple[Tensor, bool]]) -> list[Tensor]:
        batch = torch.cat([pixels for pixels, _ in clips]).to(backend.device, vae.dtype)
        posteriors = _encode_batch(job, family, vae, batch, data.cache)
        parts = posteriors.split([len(pixels) for pixels, _ in clips])
        return [part if is_stack else part[0] for part, (_, is_stack) in zip(parts, clips, strict=True)]

    def embed(name: str, loaded: tuple[Any, Any], texts: list[str]) -> list[Tensor]:
        encoder, tokenizer = loaded
        return list(
            embed_captions(texts, data=job.data, family=family, name=name, encoder=encoder, tokenizer=tokenizer)
        )

    def load(name: str) -> tuple[Any, Any]:
        encoder = components.text_encoder(name, backend.device, job.memory.text_encoder_4bit)
        return encoder, components.tokenizer(family.spec.text_encoders[name].tokenizer)

    by_shape: dict[Shape, dict[Path, tuple[Clip, int | None]]] = {}
    for path, entry in data.clips(job).items():
        by_shape.setdefault(entry[0].shape, {})[path] = entry
    _fill(
        "encoding latents",
        [batch for entries in by_shape.values() for batch in _missing(entries, size)],
        lambda entry: (pixels_of(*entry), entry[1] is not None),
        lambda: components.vae(backend.device, job.prepare),
        encode_latents,
    )
    if job.prepare.vae_tiling is None:
        _report_tiling(list(by_shape), data.cache)
    for name in data.text_encoders:
        batches = _missing(data.captions(job, name), size)
        _fill(
            f"encoding captions with {name}",
            batches,
            str,
            functools.partial(load, name),
            functools.partial(embed, name),
        )
    backend.release_memory()


def _encode_batch(job: Job, family: DiffusionFamily, vae: Any, pixels: Tensor, cache: MediaCache) -> Tensor:
    """Once a bucket has not fitted on one rank, every rank and every later run encodes it in tiles."""
    if job.prepare.vae_tiling is not None:
        return family.encode(vae, pixels)
    clips, frames, _, height, width = pixels.shape

    def encode() -> Tensor:
        return run_within_host_memory(
            vae,
            functools.partial(family.encode, vae),
            pixels,
            pixels=clips * frames * height * width,
            processes=job.cluster.devices_per_node or 1,
        )

    marker = _tiling_marker(cache, Shape(frames, height, width))
    if marker.exists():
        vae.use_tiling = True
        return encode()
    return run_untiled_if_it_fits(vae, encode, before_tiling=lambda: write_whole(marker, b""))


def _tiling_marker(cache: MediaCache, shape: Shape) -> Path:
    """The file that exists once this VAE has run out of memory at this shape."""
    return cache.folder / "tiled" / name_of(cache.encoders[VAE], *shape)


def _report_tiling(shapes: Sequence[Shape], cache: MediaCache) -> None:
    for shape in shapes:
        if _tiling_marker(cache, shape).exists():
            note(
                f"latents of {shape} are encoded in tiles, since whole frames did not fit the device. Tiles change "
                "them a little: on a larger device, set prepare.vae_tiling = false"
            )


def _missing(entries: Mapping[Path, T], size: int) -> list[dict[Path, T]]:
    """Cut before they are sifted, so that ranks which look at different times agree on the batches."""
    items = list(entries.items())
    batches = (dict(items[start : start + size]) for start in range(0, len(items), size))
    return [batch for batch in batches if not all(path.exists() for path in batch)]


def _fill(
    label: str,
    batches: Sequence[Mapping[Path, T]],
    read: Callable[[T], Any],
    load: Callable[[], Any],
    encode: Callable[[Any, list[Any]], list[Tensor]],
) -> None:
    if not batches:
        return
    total, encoder = sum(map(len, batches)), functools.cache(load)
    note(f"{label}: {total:,} to do")
    with progress_bar(label, total) as advance, ThreadPoolExecutor(1) as reader:
        # The second round waits for what others had taken, and does it if they were stopped.
        for wait in (False, True):
            claims = (
                (lock, paths, [read(batch[path]) for path in paths])
                for lock, batch, paths in _claimed(batches, wait, advance if not wait else lambda _: None)
            )
            ahead = reader.submit(next, claims, None)
            while claim := ahead.result():
                lock, paths, inputs = claim
                # The next is decoded while this one is encoded, unless that could mean waiting with a lock in hand.
                if not wait:
                    ahead = reader.submit(next, claims, None)
                try:
                    for path, values in zip(paths, encode(encoder(), inputs), strict=True):
                        if not values.isfinite().all():
                            raise InputError(
                                f"{label} gave values that are not finite. Use bf16 or fp32, and check its weights."
                            )
                        write_entry(path, values)
                    Path(lock.lock_file).unlink(missing_ok=True)
                finally:
                    lock.release()
                if wait:
                    ahead = reader.submit(next, claims, None)
    encoder.cache_clear()
    gc.collect()


def _claimed(
    batches: Sequence[Mapping[Path, T]], wait: bool, advance: Callable[[int], None]
) -> Iterator[tuple[BaseFileLock, Mapping[Path, T], list[Path]]]:
    for batch in batches:
        if not all(path.exists() for path in batch):
            lock = FileLock(next(iter(batch)).with_suffix(".lock"), thread_local=False)
            with contextlib.suppress(Timeout):
                try:
                    lock.acquire(blocking=wait)
                except PermissionError as error:
                    raise InputError(
                        f"cannot write {lock.lock_file}: {error.strerror}. Set data.cache to another folder."
                    ) from None
                if paths := [path for path in batch if not path.exists()]:
                    yield lock, batch, paths
                else:
                    lock.release()
        advance(len(batch))

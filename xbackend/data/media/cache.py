"""The cache of encoded media. An entry is named by what was encoded, the encoder's weights, and the settings."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.data.cache import name_of
from xbackend.data.media.buckets import Clip
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.job.components import locate
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.fingerprint import fingerprint
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.job.stored import stored_weights
from xbackend.messages import note
from xbackend.spec.diffusion import RANDOM, VAE, DiffusionSpec

#: Part of the name of all latents. Raise it when the same input, encoder and settings would give other values.
_LATENTS_VERSION = 3
_KEY = "values"
#: Keys of a VAE's config that are applied after the cache.
_SCALES = ("scaling_factor", "shift_factor", "invert_scale_latents")


@dataclass(frozen=True)
class MediaCache:
    folder: Path
    #: Per encoder, a digest of all that decides its output.
    encoders: Mapping[str, str]
    caption_version: int = 1

    def latents(self, clip: Clip, noised_copies: int | None = None) -> Path:
        """A posterior, or for the frame that a clip starts from, a stack of them."""
        return self._path(VAE, clip.content, noised_copies)

    def caption(self, encoder: str, text: str) -> Path:
        return self._path(encoder, text)

    def _path(self, encoder: str, *content: object) -> Path:
        version = _LATENTS_VERSION if encoder == VAE else self.caption_version
        name = name_of(version, self.encoders[encoder], *content)
        return self.folder / ("latents" if encoder == VAE else "captions") / name[:2] / f"{name}.safetensors"


def open_cache(cache: Path, job: Job, model: ResolvedModel, caption_tokens: int) -> MediaCache:
    spec, folder = model.family, cache / "media"
    assert isinstance(spec, DiffusionSpec)
    vae = sorted((key, repr(value)) for key, value in model.config[VAE].items() if key[0] != "_" and key not in _SCALES)
    settings: dict[str, tuple[object, ...]] = {VAE: (vae, job.prepare.vae_tiling)}
    for name, encoder in spec.text_encoders.items():
        tokenizer = _identity(folder, encoder.tokenizer, model, has_weights=False)
        is_4bit = job.memory.text_encoder_4bit and encoder.is_large
        tokens = encoder_tokens(job.data, encoder, caption_tokens)
        settings[name] = (tokenizer, sorted(model.config.get(name, {}).items()), tokens, is_4bit)
        if job.data.clean_captions:
            settings[name] += ("cleaned",)
    shared = spec.name, job.train.precision
    encoders = {name: name_of(shared, name, _identity(folder, name, model), own) for name, own in settings.items()}
    return MediaCache(folder, encoders, spec.caption_version)


def _identity(folder: Path, name: str, model: ResolvedModel, has_weights: bool = True) -> str:
    """Remembered by place, so that a machine that has the cache can train without the encoders."""
    if model.components.get(name) == RANDOM:
        return RANDOM
    assert isinstance(model.family, DiffusionSpec)
    memory = folder / "encoders" / name_of(name, model.components.get(name))
    try:
        path = locate(model.family, name, model.components)
        found = name_of(
            has_weights and fingerprint(stored_weights(path, format_1=model.format_1 and name == VAE)),
            name != VAE and _small_files(path, has_weights),
        )
    except InputError as error:
        if not memory.is_file():
            raise
        note(f"going on with what the cache has from the {name}, which is not at hand: {error}")
        return memory.read_text()
    if not memory.is_file() or memory.read_text() != found:
        write_whole(memory, found.encode())
    return found


def _small_files(path: Path, has_weights: bool) -> list[str]:
    if has_weights:
        # transformers applies an adapter that lies in the encoder's folder.
        patterns = ["config.json", "adapter_config.json", "adapter_model.*"]
    else:
        patterns = ["token*.json", "*tokens*.json", "vocab.*", "merges.txt", "spiece.model", "tokenizer.model"]
    files = sorted({file for pattern in patterns for file in path.glob(pattern)})
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]


def write_whole(path: Path, content: bytes) -> None:
    try:
        with atomic_write(path) as own, own.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. What was encoded is kept: make room, or set data.cache to another "
            "folder."
        ) from None


def write_entry(path: Path, values: Any) -> None:
    from safetensors.torch import save

    write_whole(path, save({_KEY: values.contiguous().cpu()}))


def read_entry(path: Path) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(path.read_bytes())[_KEY]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(
            f"the cache's {path} cannot be read ({error}). Delete it, and it will be made again."
        ) from None

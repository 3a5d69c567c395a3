"""Names, writes and reads the on-disk cache of VAE latents and caption embeddings.

Each "entry" is one safetensors file. Its name is a hash of the input, the encoder's weights and the settings, so a
stale entry is never read. `cache_key` hashes the repr of its arguments: any change to what is hashed, or to its order,
makes users encode everything again.
"""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.data.cache import cache_key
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

if TYPE_CHECKING:
    from torch import Tensor

#: Part of the name of all latents. Raise it when the same input, encoder and settings would give other values.
_LATENTS_VERSION = 3
_TENSOR_NAME = "values"
#: These keys of a VAE's config are applied after the cache, so they are no part of an entry's name.
_SCALING_KEYS = ("scaling_factor", "shift_factor", "invert_scale_latents")

#: Beside its weights, these files decide a text encoder's output. transformers applies an adapter that lies there.
_ENCODER_FILES = ("config.json", "adapter_config.json", "adapter_model.*")
_TOKENIZER_FILES = ("token*.json", "*tokens*.json", "vocab.*", "merges.txt", "spiece.model", "tokenizer.model")


@dataclass(frozen=True)
class MediaCache:
    """Names the files of the cache for one job."""

    folder: Path
    #: For the VAE and each text encoder, a hash of all that decides its output.
    encoders: Mapping[str, str]
    caption_version: int = 1

    def get_latents_path(self, clip: Clip, noised_copies: int | None = None) -> Path:
        """Return the file of a clip's posterior, or of a stack of posteriors for `noised_copies` of a first frame."""
        name = cache_key(_LATENTS_VERSION, self.encoders[VAE], clip.content_key, noised_copies)
        return self._entry_path("latents", name)

    def get_embedding_path(self, encoder: str, text: str) -> Path:
        """Return the file of the embedding that the text encoder `encoder` makes of `text`."""
        name = cache_key(self.caption_version, self.encoders[encoder], text)
        return self._entry_path("captions", name)

    def _entry_path(self, kind: str, name: str) -> Path:
        # The subfolder keeps any one folder from holding millions of files.
        return self.folder / kind / name[:2] / f"{name}.safetensors"


def open_cache(cache_root: Path, job: Job, model: ResolvedModel, *, caption_tokens: int) -> MediaCache:
    """Return the cache below `cache_root` for `job`, by hashing each encoder's weights and settings.

    `caption_tokens` is the length at which captions are truncated. The weights' hashes are also written to the cache.
    """
    spec = model.family
    assert isinstance(spec, DiffusionSpec)
    folder = cache_root / "media"

    settings: dict[str, tuple[object, ...]] = {VAE: (_list_vae_settings(model), job.prepare.vae_tiling)}
    for name, encoder in spec.text_encoders.items():
        tokenizer = _identify_component(folder, encoder.tokenizer, model, is_tokenizer=True)
        config = sorted(model.config.get(name, {}).items())
        tokens = encoder_tokens(job.data, encoder, caption_tokens)
        is_4bit = job.memory.text_encoder_4bit and encoder.is_large

        settings[name] = (tokenizer, config, tokens, is_4bit)
        if job.data.clean_captions:
            settings[name] += ("cleaned",)

    encoders = {}
    for name, own_settings in settings.items():
        weights = _identify_component(folder, name, model, is_tokenizer=False)
        encoders[name] = cache_key((spec.name, job.train.precision), name, weights, own_settings)
    return MediaCache(folder, encoders, spec.caption_version)


def _list_vae_settings(model: ResolvedModel) -> list[tuple[str, str]]:
    """Return the entries of the VAE's config that decide its latents, in the order of their keys."""
    settings = []
    for key, value in model.config[VAE].items():
        if not key.startswith("_") and key not in _SCALING_KEYS:
            settings.append((key, repr(value)))
    return sorted(settings)


def _identify_component(folder: Path, name: str, model: ResolvedModel, *, is_tokenizer: bool) -> str:
    """Return a hash of a component's files.

    The hash is also kept in the cache under the component's path, so that a machine with a full cache can train
    without those files.
    """
    if model.components.get(name) == RANDOM:
        return RANDOM

    record = folder / "encoders" / cache_key(name, model.components.get(name))
    try:
        identity = _hash_component(name, model, is_tokenizer=is_tokenizer)
    except InputError as error:
        if not record.is_file():
            raise
        note(f"going on with what the cache has from the {name}, which is not at hand: {error}")
        return record.read_text()

    if not record.is_file() or record.read_text() != identity:
        write_cache_file(record, identity.encode())
    return identity


def _hash_component(name: str, model: ResolvedModel, *, is_tokenizer: bool) -> str:
    """Hash a component's weights and its small files. False stands for whichever of the two it lacks."""
    assert isinstance(model.family, DiffusionSpec)
    path = locate(model.family, name, model.components)

    if is_tokenizer:
        return cache_key(False, _hash_files(path, _TOKENIZER_FILES))
    if name == VAE:
        return cache_key(fingerprint(stored_weights(path, format_1=model.format_1)), False)
    return cache_key(fingerprint(stored_weights(path)), _hash_files(path, _ENCODER_FILES))


def _hash_files(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    files: set[Path] = set()
    for pattern in patterns:
        files.update(folder.glob(pattern))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a file of the cache so that it appears whole or not at all, even after a loss of power."""
    try:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. What was encoded is kept: make room, or set data.cache to another "
            "folder."
        ) from None


def write_entry(path: Path, values: "Tensor") -> None:
    """Store the tensor `values` as the cache entry at `path`, atomically."""
    from safetensors.torch import save

    write_cache_file(path, save({_TENSOR_NAME: values.contiguous().cpu()}))


def read_entry(path: Path) -> "Tensor":
    """Load the tensor of a cache entry on the CPU. A missing or damaged entry raises InputError."""
    from safetensors import SafetensorError
    from safetensors.torch import load

    try:
        return load(path.read_bytes())[_TENSOR_NAME]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(
            f"the cache's {path} cannot be read ({error}). Delete it, and it will be made again."
        ) from None

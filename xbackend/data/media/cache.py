"""Names, writes and reads the on-disk cache of VAE latents and caption embeddings.

Each entry is one safetensors file. Its name is a hash of the input, the encoder's weights and the settings, so a stale
entry is never read. `cache_key` hashes the repr of its arguments, so changing them or their order invalidates every
existing cache.
"""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.data.cache import cache_key
from xbackend.data.media.buckets import Clip
from xbackend.errors import InputError
from xbackend.files.atomic import atomic_write
from xbackend.job.components import fetch_component
from xbackend.job.diffusion_shapes import encoder_tokens
from xbackend.job.fingerprint import fingerprint
from xbackend.job.model import ResolvedModel
from xbackend.job.schema import Job
from xbackend.job.stored import component_weights
from xbackend.messages import note
from xbackend.spec.diffusion import RANDOM, VAE, DiffusionSpec

if TYPE_CHECKING:
    from torch import Tensor

#: Hashed into the name of all latents. Increment it when the same input, encoder and settings would give other values.
_LATENTS_VERSION = 3
_TENSOR_NAME = "values"
#: A component's hash covers (weights, other files). This fills the half that it lacks, and existing caches rely on it.
_NOT_APPLICABLE = False
#: These keys of a VAE's config are applied after the cache, so they do not affect an entry's name.
_SCALING_KEYS = ("scaling_factor", "shift_factor", "invert_scale_latents")

#: These files also affect a text encoder's output. transformers applies any adapter in the encoder's folder.
_ENCODER_FILES = ("config.json", "adapter_config.json", "adapter_model.*")
_TOKENIZER_FILES = ("token*.json", "*tokens*.json", "vocab.*", "merges.txt", "spiece.model", "tokenizer.model")


@dataclass(frozen=True)
class MediaCache:
    """Names the files of the cache for one job."""

    folder: Path
    #: For the VAE and each text encoder, a hash of its weights and settings.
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
        tokenizer = _hash_or_recall(folder, encoder.tokenizer, model, _hash_tokenizer)
        config = sorted(model.config.get(name, {}).items())
        tokens = encoder_tokens(job.data, encoder, caption_tokens)
        is_4bit = job.memory.text_encoder_4bit and encoder.is_large

        settings[name] = (tokenizer, config, tokens, is_4bit)
        if job.data.clean_captions:
            settings[name] += ("cleaned",)

    encoders = {}
    for name, own_settings in settings.items():
        weights = _hash_or_recall(folder, name, model, _hash_encoder)
        encoders[name] = cache_key((spec.name, job.train.precision), name, weights, own_settings)
    return MediaCache(folder, encoders, spec.caption_version)


def _list_vae_settings(model: ResolvedModel) -> list[tuple[str, str]]:
    """Return the entries of the VAE's config that decide its latents, in the order of their keys."""
    settings = []
    for key, value in model.config[VAE].items():
        if not key.startswith("_") and key not in _SCALING_KEYS:
            settings.append((key, repr(value)))
    return sorted(settings)


def _hash_or_recall(
    cache_folder: Path, name: str, model: ResolvedModel, compute_hash: Callable[[str, ResolvedModel], str]
) -> str:
    """Return `compute_hash(name, model)`, or the result of an earlier call if the component's files are unavailable.

    Each hash is saved in `cache_folder`, so that a machine with a full cache can train without the encoders' files.
    """
    if model.components.get(name) == RANDOM:
        return RANDOM

    hash_file = cache_folder / "encoders" / cache_key(name, model.components.get(name))
    try:
        digest = compute_hash(name, model)
    except InputError as error:
        if not hash_file.is_file():
            raise
        note(f"the {name} is not available, so only its cached results can be used: {error}")
        return hash_file.read_text()

    if not hash_file.is_file() or hash_file.read_text() != digest:
        write_cache_file(hash_file, digest.encode())
    return digest


def _hash_tokenizer(name: str, model: ResolvedModel) -> str:
    """Hash the vocabulary and the config of the tokenizer `name`."""
    assert isinstance(model.family, DiffusionSpec)
    path = fetch_component(model.family, name, model.components)
    return cache_key(_NOT_APPLICABLE, _hash_files(path, _TOKENIZER_FILES))


def _hash_encoder(name: str, model: ResolvedModel) -> str:
    """Hash the weights of the VAE, or the weights and the config files of a text encoder."""
    assert isinstance(model.family, DiffusionSpec)
    path = fetch_component(model.family, name, model.components)
    if name == VAE:
        return cache_key(fingerprint(component_weights(path, format_1=model.format_1)), _NOT_APPLICABLE)
    return cache_key(fingerprint(component_weights(path)), _hash_files(path, _ENCODER_FILES))


def _hash_files(folder: Path, patterns: tuple[str, ...]) -> list[str]:
    files: set[Path] = set()
    for pattern in patterns:
        files.update(folder.glob(pattern))
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]


def write_cache_file(path: Path, content: bytes) -> None:
    """Write a file of the cache atomically, and sync it so that a power failure cannot leave it truncated."""
    try:
        with atomic_write(path) as temporary, temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. The entries encoded so far are kept. Free some space, or set "
            "data.cache to another folder."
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

"""Locates the data cache and names its entries. The cache stores what is derived from data: tokens and latents."""

import hashlib
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.digests import user_cache
from xbackend.job.file import JobFile

_KEY_LENGTH = 32


def cache_folder(file: JobFile) -> Path:
    """Return the job's `data.cache`, or the user's cache folder if the job sets none."""
    if file.job.data.cache:
        return file.path(file.job.data.cache)
    return user_cache()


def list_generated_folders(file: JobFile) -> set[Path]:
    """Return the resolved folders of the job's own cache and output, which may lie inside its data."""
    cache = cache_folder(file)
    folders = (cache / "tokens", cache / "unpacked", file.path(file.output))
    return {folder.resolve() for folder in folders}


def cache_key(*inputs: object) -> str:
    """Return a short hash of the `repr` of the inputs.

    Fingerprints in checkpoints are made with this function, so the same inputs must always give the same hash.
    """
    digest = hashlib.sha256(repr(inputs).encode())
    return digest.hexdigest()[:_KEY_LENGTH]


def unwritable_cache_error(folder: Path, error: OSError) -> InputError:
    """Return the error for a cache folder that cannot be written to."""
    return InputError(f"cannot write to {folder}: {error.strerror}. Set data.cache to another folder.")

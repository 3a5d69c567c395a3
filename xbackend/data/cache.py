"""`data.cache`: where it is, how its entries are named, and what to say when it cannot be written."""

import hashlib
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.digests import user_cache
from xbackend.job.file import JobFile


def cache_folder(file: JobFile) -> Path:
    if file.job.data.cache:
        return file.path(file.job.data.cache)
    return user_cache()


def name_of(*key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:32]


def unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {folder}: {error.strerror}. Set data.cache to another folder.")

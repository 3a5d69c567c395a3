"""The versions of the libraries whose code decides how a model trains."""

import contextlib
import functools
from importlib import metadata

_PACKAGES = ("xbackend", "torch", "transformers", "peft", "megatron-core", "deepspeed")


@functools.cache
def list_library_versions() -> tuple[str, ...]:
    """Return texts such as "torch 2.13.0" for the installed ones. A remembered result holds only while they stay."""
    versions = []
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return tuple(versions)

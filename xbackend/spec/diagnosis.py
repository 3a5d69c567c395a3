"""The result of one of `xb doctor`'s checks, which backends give without loading torch."""

from dataclasses import dataclass
from importlib import metadata
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    """One line of `xb doctor`."""

    #: "unknown" means that no problem was found, but no table of compatible versions confirms the subject either.
    status: Literal["ok", "unknown", "warning", "error"]
    subject: str
    text: str


def installed_version(distribution: str) -> str | None:
    """Return a distribution's version without importing it, or None if it is not installed."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None

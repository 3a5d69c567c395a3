"""A line of `xb doctor`."""

from dataclasses import dataclass
from importlib import metadata
from typing import Literal


@dataclass(frozen=True)
class Diagnosis:
    #: `unknown` is what no table vouches for, and nothing speaks against.
    status: Literal["ok", "unknown", "warning", "error"]
    subject: str
    text: str


def installed_version(distribution: str) -> str | None:
    """Without importing it."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None

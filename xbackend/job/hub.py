"""The files of a model or an adapter, in a folder or on the hub. Nothing here loads torch."""

import re
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.files.documents import parse_json, read_document

#: Checkpoints' manifests and the indexes of large models are read here too.
_MAX_JSON_BYTES = 2**28


def is_hub_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?", text) is not None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = parse_json(read_document(path, max_bytes=_MAX_JSON_BYTES), path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object.")
    return content


def fetch(key: str, location: str, *patterns: str) -> Path:
    """The folder of `location`, an absolute path or a hub name, whose files that match `patterns` are downloaded."""
    if Path(location).is_absolute():
        return Path(location)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(location, allow_patterns=list(patterns)))
    except Exception as error:  # The client's errors have no common base.
        raise InputError(f"{key}: {location} is no folder, and could not be downloaded: {error}") from None


def cached_file(name: str, inside: str) -> Path | None:
    """A hub model's file, if it has been downloaded."""
    from huggingface_hub import constants

    # Read from the cache's layout: the hub's client alone takes longer to import than rendering may.
    cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    if not (cache / "refs/main").is_file():
        return None
    path = cache / "snapshots" / (cache / "refs/main").read_text().strip() / inside
    return path if path.is_file() else None

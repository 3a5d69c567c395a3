"""Access the files of a model or an adapter, in a local folder or on the Hugging Face Hub, without importing torch."""

import re
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable, parse_json, read_document

#: The largest JSON file that is read. It must allow for checkpoint manifests and the shard indexes of large models.
_MAX_JSON_BYTES = 2**28


def is_hub_name(text: str) -> bool:
    """Return whether the text has the form of a hub name, `owner/name` or `name`. It may be a path too."""
    return re.fullmatch(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?", text) is not None


def is_local(location: str) -> bool:
    """Return whether `location` is a local path instead of a hub name. Local locations are always absolute paths."""
    return Path(location).is_absolute()


def read_json(path: Path) -> DocumentTable:
    """Return the JSON object in a file. Raises InputError if the file cannot be read, or holds anything else."""
    try:
        text = read_document(path, max_bytes=_MAX_JSON_BYTES)
        content = parse_json(text, path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: must hold a JSON object.")
    return content


def fetch(job_key: str, location: str, *patterns: str) -> Path:
    """Return the local path of `location`, which is an absolute path or a hub name.

    For a hub model, the files that match `patterns` are downloaded first. If that fails, the InputError names
    `job_key`, which is the job key that `location` came from.
    """
    if is_local(location):
        return Path(location)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(location, allow_patterns=list(patterns)))
    except Exception as error:  # The client's errors have no common base.
        raise InputError(f"{job_key}: {location} is not a folder, and could not be downloaded: {error}") from None


def cached_file(hub_name: str, filename: str) -> Path | None:
    """Return the cached copy of a file of the hub model `hub_name`, or None. This never uses the network.

    `filename` is the file's path within the repository, such as "vae/config.json".
    """
    from huggingface_hub import constants

    # Importing `try_to_load_from_cache` takes about 0.2 s, so first check cheaply whether the model is cached at all.
    model_folder = "--".join(["models", *hub_name.split("/")])
    if not Path(constants.HF_HUB_CACHE, model_folder).is_dir():
        return None

    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(hub_name, filename)
    # Anything but a path means that the file is not cached, or is known not to exist.
    if isinstance(found, str):
        return Path(found)
    return None

"""The files of a model or an adapter, in a folder or on the hub. Nothing here loads torch."""

import hashlib
import json
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
#: What PEFT puts before a tensor's upstream name.
ADAPTER_PREFIX = "base_model.model."
_WINDOWS, _WINDOW_BYTES = 16, 256


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    shape: tuple[int, ...]
    #: Its bytes in the file.
    span: range


def is_hub_name(text: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?", text) is not None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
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


def fetch_weights(location: str) -> Path:
    return fetch("model.source", location, "model*.safetensors", "model*.index.json", "generation_config.json")


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    """What a safetensors file's header lists."""
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(min(length, 1 << 27)))
        header.pop("__metadata__", None)
        return {
            name: StoredTensor(file, tuple(entry["shape"]), range(*(8 + length + at for at in entry["data_offsets"])))
            for name, entry in header.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise InputError(f"{file} cannot be read ({error}). Download or copy it again.") from None


def stored_weights(folder: Path) -> dict[str, StoredTensor]:
    if (folder / WEIGHTS).exists():
        return tensors_in(folder / WEIGHTS)
    try:
        files = {folder / name for name in json.loads((folder / WEIGHTS_INDEX).read_bytes())["weight_map"].values()}
    except FileNotFoundError:
        raise InputError(
            f"{folder} has no {WEIGHTS} or {WEIGHTS_INDEX}. For weights in another format, load the model with "
            'transformers and call save_pretrained. To train from scratch, set model.init = "random".'
        ) from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder / WEIGHTS_INDEX} is damaged ({error!r}). Download or copy it again.") from None
    return {name: tensor for file in sorted(files) for name, tensor in tensors_in(file).items()}


def fingerprint(tensors: Mapping[str, StoredTensor]) -> str:
    """Tells one set of weights from another by samples from end to end of each tensor, however it is filed.

    Checkpoints store it, so the rule must not change.
    """
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        size = min(len(tensor.span), _WINDOW_BYTES)
        with tensor.file.open("rb", buffering=0) as stream:
            for window in range(_WINDOWS):
                stream.seek(tensor.span.start + (len(tensor.span) - size) * window // (_WINDOWS - 1))
                digest.update(stream.read(size))
    return digest.hexdigest()

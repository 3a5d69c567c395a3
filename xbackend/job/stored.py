"""Stored weights, by their safetensors headers alone. Nothing here loads torch."""

import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.hub import read_json

#: How transformers and diffusers begin the names of their weights' files.
TRANSFORMERS_STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
#: What stands beside weights that mean something else without it.
_SCALES = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale(_inv)?|comfy_quant|absmax)$")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str
    shape: tuple[int, ...]
    #: Its bytes in the file.
    span: range


def without_prefix(name: str) -> str:
    """The upstream name of a tensor in a single file, which ComfyUI nests in its own modules."""
    return name.removeprefix("model.diffusion_model.").removeprefix("diffusion_model.")


def _header(file: Path) -> tuple[dict[str, str], dict[str, StoredTensor]]:
    try:
        with file.open("rb") as stream:
            (length,) = struct.unpack("<Q", stream.read(8))
            header = json.loads(stream.read(min(length, 1 << 27)))
        metadata, start = dict(header.pop("__metadata__", None) or {}), 8 + length
        return metadata, {
            key: StoredTensor(
                file, key, e["dtype"], tuple(e["shape"]), range(*(start + at for at in e["data_offsets"]))
            )
            for key, e in header.items()
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError, struct.error) as error:
        raise InputError(f"{file} cannot be read ({error}). Download or copy it again.") from None


def metadata_of(file: Path) -> dict[str, str]:
    return _header(file)[0]


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    """What a safetensors file's header lists."""
    return _header(file)[1]


def stored_weights(path: Path) -> dict[str, StoredTensor]:
    """The tensors of a single file, or of a folder that `save_pretrained` wrote."""
    tensors = _listed_weights(path)
    if scale := next(filter(_SCALES.search, tensors), None):
        raise InputError(f"{path} is quantized with scales, such as {scale}. Name weights in bf16, fp16 or fp32.")
    return tensors


def _listed_weights(path: Path) -> dict[str, StoredTensor]:
    if path.is_file():
        return {without_prefix(name): tensor for name, tensor in tensors_in(path).items()}
    for stem in (TRANSFORMERS_STEM, DIFFUSERS_STEM):
        whole, index = path / f"{stem}.safetensors", path / f"{stem}.safetensors.index.json"
        if whole.exists():
            return tensors_in(whole)
        if index.exists():
            try:
                files = {path / name for name in read_json(index)["weight_map"].values()}
            except (KeyError, TypeError, AttributeError) as error:
                raise InputError(f"{index} is damaged ({error!r}). Download or copy it again.") from None
            return {name: tensor for file in sorted(files) for name, tensor in tensors_in(file).items()}
    raise InputError(
        f"{path} has no {TRANSFORMERS_STEM}.safetensors or {DIFFUSERS_STEM}.safetensors, nor an index of one. For "
        "weights in another format, load the model with its library and call save_pretrained. For the model that is "
        'trained, model.init = "random" starts from scratch.'
    )

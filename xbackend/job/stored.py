"""Stored weights, by their safetensors headers alone. Nothing here loads torch."""

import json
import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from xbackend.errors import InputError
from xbackend.files.digests import Span, span_digests
from xbackend.job.hub import read_json

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: How transformers and diffusers begin the names of their weights' files.
TRANSFORMERS_STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
#: A run that began in checkpoint format 1 read the first of these, whatever else the folder had or its config said.
_FILES_OF_FORMAT_1 = (
    f"{TRANSFORMERS_STEM}.safetensors",
    f"{TRANSFORMERS_STEM}.safetensors.index.json",
    f"{DIFFUSERS_STEM}.safetensors",
    f"{DIFFUSERS_STEM}.safetensors.index.json",
)
#: What stands beside weights that mean something else without it.
_SCALES = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale(_inv)?|comfy_quant|absmax|SCB|qweight)$")
#: Per floating-point type of safetensors: how NumPy reads its bytes. It has no bfloat16, so those are read as bits.
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_COMPARED_ELEMENTS = 1 << 22
_LISTED_TENSORS = 12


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
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error) as error:
        raise InputError(f"{file} cannot be read ({error}). Download or copy it again.") from None


def metadata_of(file: Path) -> dict[str, str]:
    return _header(file)[0]


def tensors_in(file: Path) -> dict[str, StoredTensor]:
    """What a safetensors file's header lists."""
    return _header(file)[1]


def stored_weights(path: Path, *, format_1: bool = False) -> dict[str, StoredTensor]:
    """The tensors of a single file, or of a folder that `save_pretrained` wrote.

    `format_1` is for a run that began in that checkpoint format, and goes on with the files that it began with.
    """
    tensors = _listed_weights(path, format_1)
    if scale := next(filter(_SCALES.search, tensors), None):
        raise InputError(f"{path} is quantized with scales, such as {scale}. Name weights in bf16, fp16 or fp32.")
    return tensors


def _listed_weights(path: Path, format_1: bool) -> dict[str, StoredTensor]:
    if path.is_file():
        return {without_prefix(name): tensor for name, tensor in tensors_in(path).items()}
    return {name: tensor for file in _weight_files(path, format_1) for name, tensor in tensors_in(file).items()}


def _weight_files(folder: Path, format_1: bool) -> list[Path]:
    """The files that the folder's own library reads. Saving twice into a folder can leave others behind."""
    if format_1:
        for name in _FILES_OF_FORMAT_1:
            if (folder / name).exists():
                return _files_of(folder / name)
    config = folder / "config.json"
    named = read_json(config).get("transformers_weights") if config.is_file() else None
    if named:
        return _files_of(folder / str(named))
    # transformers prefers the single file.
    for name in (f"{TRANSFORMERS_STEM}.safetensors", f"{TRANSFORMERS_STEM}.safetensors.index.json"):
        if (folder / name).exists():
            return _files_of(folder / name)
    # diffusers prefers the index. One whose shards are all gone is left over from an earlier save.
    whole = folder / f"{DIFFUSERS_STEM}.safetensors"
    index = folder / f"{DIFFUSERS_STEM}.safetensors.index.json"
    if index.exists():
        shards = _files_of(index)
        if not whole.exists() or any(shard.exists() for shard in shards):
            return shards
    if whole.exists():
        return [whole]
    raise InputError(
        f"{folder} has no {TRANSFORMERS_STEM}.safetensors or {DIFFUSERS_STEM}.safetensors, nor an index of one. For "
        "weights in another format, load the model with its library and call save_pretrained. For the model that is "
        'trained, model.init = "random" starts from scratch.'
    )


def _files_of(entry: Path) -> list[Path]:
    """The shards that an index lists, or else the file itself."""
    if entry.suffix != ".json":
        return [entry]
    try:
        return sorted({entry.parent / name for name in read_json(entry)["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{entry} is damaged ({error!r}). Download or copy it again.") from None


def unread_files(path: Path, *, format_1: bool = False) -> list[Path]:
    """The safetensors files of a folder that hold none of its `stored_weights`."""
    if path.is_file():
        return []
    return sorted(set(path.glob("[!.]*.safetensors")) - set(_weight_files(path, format_1)))


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Whether two tensors are equal, also where one is stored in a wider type."""
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype:
        digests = span_digests([Span(first.file, first.span), Span(second.file, second.span)])
        return digests[0] == digests[1]
    if first.dtype not in _NUMPY_TYPES or second.dtype not in _NUMPY_TYPES:
        return False
    pairs = zip(_values(first), _values(second), strict=False)
    return all(ours.shape == theirs.shape and (ours == theirs).all() for ours, theirs in pairs)


def _values(tensor: StoredTensor) -> Iterator["NDArray[np.floating]"]:
    """The tensor's numbers, a few million at a time."""
    import numpy as np

    dtype = np.dtype(_NUMPY_TYPES[tensor.dtype])
    count = len(tensor.span) // dtype.itemsize
    for start in range(0, count, _COMPARED_ELEMENTS):
        offset = tensor.span.start + start * dtype.itemsize
        values = np.fromfile(tensor.file, dtype, count=min(_COMPARED_ELEMENTS, count - start), offset=offset)
        if tensor.dtype == "BF16":
            values = (values.astype("<u4") << 16).view("<f4")
        yield values


def unread_files_warning(folder: Path, files: Collection[Path]) -> str:
    return f"{folder} also has weights that are not read: {', '.join(file.name for file in files)}"


def unused_tensors_warning(path: object, names: Collection[str], key: str) -> str:
    """Names each kind of tensor once, however many layers have it. `key` is the job's key that describes the model."""
    kinds: dict[str, list[str]] = {}
    for name in sorted(names):
        kinds.setdefault(re.sub(r"\d+", "", name), []).append(name)
    listed = [alike[0] for alike in kinds.values()][:_LISTED_TENSORS]
    rest = f", and {len(names) - len(listed)} more" if len(names) > len(listed) else ""
    return (
        f"{path} has {len(names)} tensor(s) that the model has no place for, and that are left unused: "
        f"{', '.join(listed)}{rest}. Check {key} if they belong to it"
    )

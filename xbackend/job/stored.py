"""Find and inspect the weights in safetensors files and `save_pretrained` folders, without importing torch."""

import json
import re
import struct
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from xbackend.errors import InputError
from xbackend.files.digests import Span, span_digests
from xbackend.job.hub import read_json

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: The stems of the weight file names that transformers and diffusers write.
TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
_TRANSFORMERS_FILE = f"{TRANSFORMERS_STEM}.safetensors"
_TRANSFORMERS_INDEX = f"{_TRANSFORMERS_FILE}.index.json"
_DIFFUSERS_FILE = f"{DIFFUSERS_STEM}.safetensors"
_DIFFUSERS_INDEX = f"{_DIFFUSERS_FILE}.index.json"
#: The release that wrote checkpoint format 1 read the first of these files that exists, regardless of the config.
_FORMAT_1_SEARCH_ORDER = (_TRANSFORMERS_FILE, _TRANSFORMERS_INDEX, _DIFFUSERS_FILE, _DIFFUSERS_INDEX)

#: A safetensors file begins with the length of its JSON header.
_HEADER_LENGTH = struct.Struct("<Q")
#: At most this much of a header is read, because a damaged file can claim any header length.
_MAX_HEADER_BYTES = 2**27
#: Matches the names of tensors that quantized checkpoints have, such as `weight_scale`. Their weights cannot be loaded
#: as plain floats.
_QUANTIZATION_SCALE = re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale(_inv)?|comfy_quant|absmax|SCB|qweight)$")
#: NumPy's type for the bytes of each safetensors type. NumPy has no bfloat16, so those are read as bits.
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_NUMBER_TYPES = _FLOAT_TYPES | {"I64": "<i8", "I32": "<i4"}
_ELEMENTS_PER_READ = 2**22
#: The number of tensor names that `unused_tensors_warning` lists at most.
_MAX_LISTED_TENSORS = 12


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's entry in the header of a safetensors file."""

    file: Path
    #: The tensor's name in the file.
    key: str
    #: safetensors' name of the type, such as "BF16".
    dtype: str
    shape: tuple[int, ...]
    #: The offsets of the tensor's bytes, from the start of the file.
    span: range


def strip_comfyui_prefix(name: str) -> str:
    """Strip the prefix that ComfyUI adds to tensor names. For example, `diffusion_model.x.weight` gives `x.weight`."""
    return name.removeprefix("model.diffusion_model.").removeprefix("diffusion_model.")


def read_metadata(file: Path) -> dict[str, str]:
    """Return the free-form entries of a safetensors file's header."""
    try:
        with safe_open(file, framework="numpy") as opened:
            return opened.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise _unreadable_file_error(file, error) from None


def read_tensor_headers(file: Path) -> dict[str, StoredTensor]:
    """Return the tensors that a safetensors file lists, by their names in it.

    The header is parsed here because `safe_open` does not tell where a tensor's bytes lie, which fingerprints need.
    """
    try:
        with file.open("rb") as stream:
            (header_bytes,) = _HEADER_LENGTH.unpack(stream.read(_HEADER_LENGTH.size))
            header = json.loads(stream.read(min(header_bytes, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)

        data_start = _HEADER_LENGTH.size + header_bytes
        tensors = {}
        for key, entry in header.items():
            start, stop = entry["data_offsets"]
            span = range(data_start + start, data_start + stop)
            tensors[key] = StoredTensor(file, key, dtype=entry["dtype"], shape=tuple(entry["shape"]), span=span)
        return tensors
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, struct.error) as error:
        raise _unreadable_file_error(file, error) from None


def _unreadable_file_error(file: Path, error: Exception) -> InputError:
    return InputError(f"{file} cannot be read ({error}). Download or copy it again.")


def stored_weights(path: Path, *, format_1: bool = False) -> dict[str, StoredTensor]:
    """Return the tensors of a single file, or of a folder that `save_pretrained` wrote, keyed by parameter name.

    Set `format_1` when resuming a run that was started in checkpoint format 1. That release chose among a folder's
    files in a different order, and the run must keep reading the same ones. Raises InputError for quantized weights.
    """
    tensors = {}
    if path.is_file():
        for name, tensor in read_tensor_headers(path).items():
            tensors[strip_comfyui_prefix(name)] = tensor
    else:
        for file in _find_weight_files(path, format_1=format_1):
            tensors.update(read_tensor_headers(file))

    for name in tensors:
        if _QUANTIZATION_SCALE.search(name):
            raise InputError(f"{path} is quantized with scales, such as {name}. Name weights in bf16, fp16 or fp32.")
    return tensors


def _find_weight_files(folder: Path, *, format_1: bool) -> list[Path]:
    """Return the weight files that transformers or diffusers would load from `folder`.

    A folder that was saved into twice can also contain stale files, which must not be read.
    """
    if format_1:
        for name in _FORMAT_1_SEARCH_ORDER:
            if (folder / name).exists():
                return _expand_shard_index(folder / name)

    files = _find_transformers_files(folder)
    if files is None:
        files = _find_diffusers_files(folder)
    if files is None:
        raise InputError(
            f"{folder} has no {_TRANSFORMERS_FILE} or {_DIFFUSERS_FILE}, nor an index of one. For weights in another "
            "format, load the model with its library and call save_pretrained. For the model that is trained, "
            'model.init = "random" starts from scratch.'
        )
    return files


def _find_transformers_files(folder: Path) -> list[Path] | None:
    """Return the files that transformers would load, or None if the folder has none.

    A file that the config names in `transformers_weights` comes first, then the single file, then the shard index.
    """
    config = folder / "config.json"
    if config.is_file():
        named_file = read_json(config).get("transformers_weights")
        if named_file:
            return _expand_shard_index(folder / str(named_file))

    for name in (_TRANSFORMERS_FILE, _TRANSFORMERS_INDEX):
        if (folder / name).exists():
            return _expand_shard_index(folder / name)
    return None


def _find_diffusers_files(folder: Path) -> list[Path] | None:
    """Return the files that diffusers would load, or None if the folder has none.

    The shard index comes before the single file, unless all its shards are gone, which means that it is stale.
    """
    single_file = folder / _DIFFUSERS_FILE
    index = folder / _DIFFUSERS_INDEX
    if index.exists():
        shards = _expand_shard_index(index)
        if not single_file.exists() or any(shard.exists() for shard in shards):
            return shards
    if single_file.exists():
        return [single_file]
    return None


def _expand_shard_index(path: Path) -> list[Path]:
    """Return the shards that `path` lists if it is an index, or else the file itself."""
    if path.suffix != ".json":
        return [path]
    index = read_json(path)
    try:
        return sorted({path.parent / name for name in index["weight_map"].values()})
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Download or copy it again.") from None


def unread_files(path: Path, *, format_1: bool = False) -> list[Path]:
    """Return the safetensors files in a model's folder that `stored_weights` ignores, such as stale shards."""
    if path.is_file():
        return []
    present = set(path.glob("[!.]*.safetensors"))
    return sorted(present.difference(_find_weight_files(path, format_1=format_1)))


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Return whether two tensors are equal, also where one is stored in a wider floating-point type."""
    if first.shape != second.shape:
        return False
    if first.dtype == second.dtype:
        digests = span_digests([Span(first.file, first.span), Span(second.file, second.span)])
        return digests[0] == digests[1]
    if first.dtype not in _FLOAT_TYPES or second.dtype not in _FLOAT_TYPES:
        return False

    for first_values, second_values in zip(_read_values(first), _read_values(second), strict=False):
        if first_values.shape != second_values.shape or (first_values != second_values).any():
            return False
    return True


def read_scalar(tensor: StoredTensor) -> float:
    """Return the tensor's one number. Raises InputError if it holds anything else."""
    if tensor.dtype in _NUMBER_TYPES:
        values = next(_read_values(tensor), None)
        if values is not None and values.size == 1:
            return float(values[0])
    raise InputError(f"{tensor.file}: {tensor.key} is not a single number.")


def _read_values(tensor: StoredTensor) -> Iterator["NDArray[np.number]"]:
    """Yield the tensor's numbers in flat arrays of a few million. safetensors reads bfloat16 only with torch."""
    import numpy as np

    dtype = np.dtype(_NUMBER_TYPES[tensor.dtype])
    elements = len(tensor.span) // dtype.itemsize
    for start in range(0, elements, _ELEMENTS_PER_READ):
        count = min(_ELEMENTS_PER_READ, elements - start)
        offset = tensor.span.start + start * dtype.itemsize
        values = np.fromfile(tensor.file, dtype, count=count, offset=offset)
        if tensor.dtype == "BF16":
            # A bfloat16 is the upper half of a float32.
            values = (values.astype("<u4") << 16).view("<f4")
        yield values


def unread_files_warning(folder: Path, files: Collection[Path]) -> str:
    """Return a warning that the safetensors `files` in `folder` are not loaded."""
    names = ", ".join(file.name for file in files)
    return f"{folder} also has weights that are not read: {names}"


def unused_tensors_warning(path: object, names: Collection[str], key: str) -> str:
    """Return a warning about the tensors `names`, which the file at `path` has but the model does not use.

    Names that differ only in their digits, such as layer numbers, are listed once. `key` is the job key that the user
    should check.
    """
    example_by_kind: dict[str, str] = {}
    for name in sorted(names):
        kind = re.sub(r"\d+", "", name)
        example_by_kind.setdefault(kind, name)

    examples = list(example_by_kind.values())[:_MAX_LISTED_TENSORS]
    listed = ", ".join(examples)
    if len(names) > len(examples):
        listed += f", and {len(names) - len(examples)} more"
    return (
        f"{path} has {len(names)} tensor(s) that the model has no place for, and that are left unused: "
        f"{listed}. Check {key} if they belong to it"
    )

"""Inspect the weights in safetensors files and `save_pretrained` folders.

torch is imported only for a folder whose weights are in `pytorch_model.bin`.
"""

import functools
import json
import re
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from xbackend.errors import InputError
from xbackend.files.digests import Span, named_digests, span_digests
from xbackend.job.derivations import Derivation
from xbackend.job.hub import read_json
from xbackend.job.nf4_source import is_nf4_config, join_nf4_tensors
from xbackend.job.scaled_source import is_scaled_config, join_scaled_tensors
from xbackend.job.weight_files import PICKLED_FILE, find_weight_files
from xbackend.spec.registry import load_object

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

#: The stems of the weight file names that transformers and diffusers write.
TRANSFORMERS_STEM = "model"
DIFFUSERS_STEM = "diffusion_pytorch_model"
#: The module that reads `pytorch_model.bin`. It imports torch, so it is loaded on demand.
_PICKLE_READER = "xbackend.files.torch_pickle"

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
    """A tensor's entry in the header of a safetensors file, or the same facts about one in a `pytorch_model.bin`."""

    file: Path
    #: The tensor's name in the file.
    key: str
    #: safetensors' name of the type, such as "BF16".
    dtype: str
    shape: tuple[int, ...]
    #: The offsets of the tensor's bytes, from the start of the file. They are empty for a pickled tensor.
    span: range
    #: Whether `torch.save` wrote the file, so that only torch can read the tensor.
    is_pickled: bool = False
    #: How to compute the tensor, if no file holds it as it is. `dtype` and `shape` then describe the result, and the
    #: other fields its first part.
    derivation: Derivation | None = None

    def list_file_tensors(self) -> list["StoredTensor"]:
        """Return the tensors in files from which this one is derived, or else itself."""
        if self.derivation is None:
            return [self]
        return [tensor for part in self.derivation.parts for tensor in part.list_file_tensors()]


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


def _read_pickled_headers(file: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for key, header in load_object(f"{_PICKLE_READER}:list_tensors")(file).items():
        tensors[key] = StoredTensor(file, key, dtype=header.dtype, shape=header.shape, span=range(0), is_pickled=True)
    return tensors


def stored_weights(path: Path, *, format_1: bool = False) -> dict[str, StoredTensor]:
    """Return the tensors of a single file, or of a folder that `save_pretrained` wrote, keyed by parameter name.

    Set `format_1` when resuming a run that was started in checkpoint format 1. That release chose among a folder's
    files in a different order, and the run must keep reading the same ones. Raises InputError for quantized weights,
    unless they are a transformers model in NF4, block-wise float8 or MXFP4.
    """
    tensors = {}
    if path.is_file():
        for name, tensor in read_tensor_headers(path).items():
            tensors[strip_comfyui_prefix(name)] = tensor
    else:
        for file in find_weight_files(path, format_1=format_1):
            read_headers = _read_pickled_headers if file.suffix == ".bin" else read_tensor_headers
            tensors.update(read_headers(file))

    config = path / "config.json"
    if any(name.endswith(".absmax") for name in tensors) and config.is_file() and is_nf4_config(read_json(config)):
        tensors = join_nf4_tensors(tensors, path, _read_small_tensor)
    elif config.is_file() and is_scaled_config(read_json(config)):
        tensors = join_scaled_tensors(tensors, path, read_json(config))

    for name in tensors:
        if _QUANTIZATION_SCALE.search(name):
            raise InputError(f"{path} is quantized with scales, such as {name}. Name weights in bf16, fp16 or fp32.")
    return tensors


def component_weights(path: Path, *, format_1: bool = False) -> dict[str, StoredTensor]:
    """Return `stored_weights` for a diffusion model's component, which must be unquantized safetensors."""
    tensors = stored_weights(path, format_1=format_1)
    for name, tensor in tensors.items():
        if tensor.derivation:
            raise InputError(f"{path} is quantized with scales, such as {name}'s. Name weights in bf16, fp16 or fp32.")
        if tensor.is_pickled:
            raise InputError(
                f"{path} has no safetensors, and only a language model is read from {PICKLED_FILE}. "
                "Load the model with its library, and call save_pretrained."
            )
    return tensors


def unread_files(path: Path, *, format_1: bool = False) -> list[Path]:
    """Return the safetensors files in a model's folder that `stored_weights` ignores, such as stale shards."""
    if path.is_file():
        return []
    present = set(path.glob("[!.]*.safetensors"))
    return sorted(present.difference(find_weight_files(path, format_1=format_1)))


def content_digests(tensors: Sequence[StoredTensor]) -> list[str]:
    """Return a digest of each tensor's elements, which is the same in a safetensors file and in a pickled one."""
    plain = [tensor for tensor in tensors if not tensor.is_pickled]
    digests = dict(zip(plain, span_digests([Span(tensor.file, tensor.span) for tensor in plain]), strict=True))

    for file, pickled in group_pickled_by_file(tensors).items():
        keys = [tensor.key for tensor in pickled]
        digests.update(zip(pickled, named_digests(file, keys, functools.partial(read_pickled, file)), strict=True))
    return [digests[tensor] for tensor in tensors]


def group_pickled_by_file(tensors: Iterable[StoredTensor]) -> dict[Path, list[StoredTensor]]:
    """Return the pickled ones among `tensors` by their files, each of which should be loaded only once."""
    by_file: dict[Path, list[StoredTensor]] = {}
    for tensor in tensors:
        if tensor.is_pickled:
            by_file.setdefault(tensor.file, []).append(tensor)
    return by_file


def read_pickled(file: Path, keys: Sequence[str]) -> Iterator[memoryview]:
    """Yield the bytes of the tensors `keys` of a pickled file."""
    yield from load_object(f"{_PICKLE_READER}:read_bytes")(file, keys)


def _read_small_tensor(tensor: StoredTensor) -> bytes:
    if tensor.is_pickled:
        return bytes(next(read_pickled(tensor.file, [tensor.key])))
    with tensor.file.open("rb") as stream:
        stream.seek(tensor.span.start)
        return stream.read(min(len(tensor.span), _MAX_HEADER_BYTES))


def have_same_values(first: StoredTensor, second: StoredTensor) -> bool:
    """Return whether two tensors are equal, also where one is stored in a wider floating-point type."""
    if first.shape != second.shape or first.derivation or second.derivation:
        return False
    if first.dtype == second.dtype:
        digests = content_digests([first, second])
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
    pickled = next(read_pickled(tensor.file, [tensor.key])) if tensor.is_pickled else None
    elements = len(tensor.span if pickled is None else pickled) // dtype.itemsize
    for start in range(0, elements, _ELEMENTS_PER_READ):
        count = min(_ELEMENTS_PER_READ, elements - start)
        offset = tensor.span.start + start * dtype.itemsize
        if pickled is None:
            values = np.fromfile(tensor.file, dtype, count=count, offset=offset)
        else:
            values = np.frombuffer(pickled, dtype, count=count, offset=offset)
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

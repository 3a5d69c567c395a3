"""Reads the tensors of a file that `torch.save` wrote, such as `pytorch_model.bin`.

Such a file is a pickle, which can name any code to run. It is opened only with `torch.load(weights_only=True)`, which
builds tensors and plain containers and nothing else. Unlike the rest of its package, this module imports torch.
"""

import functools
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from xbackend.errors import InputError

#: safetensors' name for each type, so that a tensor is described alike in both formats.
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
#: Finds, in an error of the weights-only loader, the class or function that the file asked for.
_REFUSED_GLOBAL = re.compile(r"GLOBAL ([\w.]{1,200})", re.ASCII)
_MAX_LISTED_KEYS = 5
_MAX_ERROR_CHARACTERS = 200


class TensorHeader(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


class _FileVersion(NamedTuple):
    """A file with its size and timestamps, so that what is cached about it lasts only until it changes."""

    file: Path
    stamp: tuple[int, ...]


def list_tensors(file: Path) -> dict[str, TensorHeader]:
    """Return the type and shape of each tensor in the file, by name."""
    return _list_tensors(_find_version(file))


def read_bytes(file: Path, names: Iterable[str]) -> Iterator[memoryview]:
    """Yield each named tensor's elements in row-major order, as a safetensors file would hold them."""
    tensors = _load(file)
    for name in names:
        elements = tensors[name].reshape(-1)
        if elements.stride(0) != 1:
            elements = elements.clone(memory_format=torch.contiguous_format)
        yield elements.view(torch.uint8).numpy().data


def open_tensor(file: Path, name: str) -> Tensor:
    """Return one tensor, which must not be written to. If the file can be mapped, only what is used of it is read."""
    if _can_be_mapped(file):
        # The file is mapped for each tensor, since its pages count as this process's memory until it is unmapped.
        return _load(file)[name]
    return _load_and_keep(_find_version(file))[name]


def release_memory() -> None:
    """Free the file that `open_tensor` keeps in memory because it cannot be mapped."""
    _load_and_keep.cache_clear()


@functools.lru_cache(maxsize=1024)
def _list_tensors(version: _FileVersion) -> dict[str, TensorHeader]:
    tensors = _load(version.file)
    return {name: TensorHeader(_DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)) for name, tensor in tensors.items()}


@functools.lru_cache(maxsize=1)
def _load_and_keep(version: _FileVersion) -> dict[str, Tensor]:
    return _load(version.file)


def _find_version(file: Path) -> _FileVersion:
    try:
        status = file.stat()
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Download or copy it again.") from None
    return _FileVersion(file.absolute(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _can_be_mapped(file: Path) -> bool:
    """Return whether the file is an uncompressed zip archive, which is what torch has written since version 1.6.

    torch would also map an archive that was compressed afterwards, and would take the compressed bytes for values.
    """
    try:
        with zipfile.ZipFile(file) as archive:
            return all(member.compress_type == zipfile.ZIP_STORED for member in archive.infolist())
    except (OSError, zipfile.BadZipFile):
        return False


def _load(file: Path) -> dict[str, Tensor]:
    """Return the file's tensors by name. Raises InputError if the weights-only loader cannot read it."""
    try:
        with warnings.catch_warnings():
            # torch warns of any pickle protocol but its default, also where it then reads the file.
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=_can_be_mapped(file))
    except pickle.UnpicklingError as error:
        raise _explain_refusal(file, error) from None
    except Exception as error:  # A damaged pickle raises errors that have no common base.
        cause = ascii(str(error)[:_MAX_ERROR_CHARACTERS] or type(error).__name__)
        raise InputError(f"{file} cannot be read ({cause}). Download or copy it again.") from None
    return _select_tensors(file, content)


def _explain_refusal(file: Path, error: pickle.UnpicklingError) -> InputError:
    """Return the error for a file that the weights-only loader refuses. torch's own advises turning that loader off."""
    refused = _REFUSED_GLOBAL.search(str(error))
    if refused:
        return InputError(
            f"{file} holds more than weights: it needs {refused[1]}, which torch's weights-only loader refuses because "
            "loading it could run code. If you trust the file, load it yourself and save the model as safetensors."
        )
    return InputError(
        f"{file} cannot be read by torch's weights-only loader: it is damaged, is a Git LFS pointer, or was saved with "
        "a pickle protocol that the loader lacks. Download or copy it again, or save the model as safetensors."
    )


def _select_tensors(file: Path, content: object) -> dict[str, Tensor]:
    """Return the tensors of a state dict. Raises InputError for other content, and for unusable tensors."""
    advice = "Load the model with its library, and call save_pretrained."
    if not isinstance(content, dict):
        raise InputError(f"{file} holds a {type(content).__name__}, and not a state dict. {advice}")

    tensors = {}
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            continue
        if value.layout != torch.strided or value.is_meta or value.dtype not in _DTYPE_NAMES:
            raise InputError(f"{file}: {name!a} is sparse, quantized, complex or without values. {advice}")
        tensors[name] = value.detach()

    if not tensors:
        keys = ascii(list(content)[:_MAX_LISTED_KEYS])[:_MAX_ERROR_CHARACTERS]
        raise InputError(f"{file} is not a state dict: none of its entries, such as {keys}, is a tensor. {advice}")
    return tensors

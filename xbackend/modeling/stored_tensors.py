"""Finds a model's tensors in its weight files, checks their shapes, and reads slices of them.

A `StoredTensor` describes one tensor of such a file: its key, its type and its shape.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from safetensors import SafetensorError, safe_open
from torch import Tensor

from xbackend.errors import InputError
from xbackend.family import Family
from xbackend.files import torch_pickle
from xbackend.job.adapters import base_model_name
from xbackend.job.stored import StoredTensor
from xbackend.modeling.derived_tensors import DerivedTensor, Region


class LazyTensor(Protocol):
    """A tensor in a file, of which indexing reads only the selected part."""

    def __getitem__(self, index: slice | tuple[slice, ...]) -> Tensor: ...


def find_pretrained(
    name: str, shape: tuple[int, ...], *, family: Family, path: Path, stored: Mapping[str, StoredTensor]
) -> StoredTensor:
    """Return where the source at `path` keeps the model's tensor `name`. Raises InputError if it has none that fits."""
    advice = 'Make model.config match the files, or set model.init = "random".'
    stored = family.base.stored_form.read(stored)
    return _find_tensor(name, shape, stored_names=family.stored_names(name), stored=stored, path=path, advice=advice)


def find_in_adapter(
    name: str, shape: tuple[int, ...], *, weights: Path, stored: Mapping[str, StoredTensor], source: str | None
) -> StoredTensor:
    """Return where the adapter file `weights` keeps the LoRA matrix `name`. Raises InputError if none fits."""
    advice = (
        f"The adapter was made for {base_model_name(weights)}, and the job's model is {source or 'its model.config'}."
    )
    return _find_tensor(name, shape, stored_names=[name], stored=stored, path=weights, advice=advice)


def _find_tensor(
    name: str,
    shape: tuple[int, ...],
    *,
    stored_names: Sequence[str],
    stored: Mapping[str, StoredTensor],
    path: Path,
    advice: str,
) -> StoredTensor:
    """Return the tensor under the first of `stored_names` that exists, and check its shape. `advice` ends an error."""
    present_names = [stored_name for stored_name in stored_names if stored_name in stored]
    if not present_names:
        raise InputError(f"{path} has no weights for {name}. {advice}")

    key = present_names[0]
    tensor = stored[key]
    if tensor.shape != shape:
        raise InputError(f"{tensor.file}: {key} has the shape {tensor.shape}, but the model needs {shape}. {advice}")
    return tensor


@contextlib.contextmanager
def open_tensor(tensor: StoredTensor) -> Iterator[LazyTensor]:
    """Open a stored tensor for reading parts of it. A failure to read it raises InputError."""
    if tensor.derivation:
        yield DerivedTensor(tensor, read_region)
        return
    if tensor.is_pickled:
        yield torch_pickle.open_tensor(tensor.file, tensor.key)
        return

    try:
        # The file is opened for each tensor, since its mapped pages count as this process's memory until it closes.
        with safe_open(tensor.file, framework="pt") as file:
            yield file.get_slice(tensor.key)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{tensor.file} cannot be read ({error}). Download or copy it again.") from None


def read_region(tensor: StoredTensor, region: Region = ()) -> Tensor:
    """Return a region of a stored tensor, which by default is all of it."""
    with open_tensor(tensor) as values:
        return values[region]

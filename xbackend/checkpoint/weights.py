"""A checkpoint's model as whole tensors, one at a time, in one process and without any engine."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.checkpoint.average import StoredAverage, needs_averaging
from xbackend.checkpoint.tensors import StoredTensors
from xbackend.errors import InputError
from xbackend.family import named_tensors
from xbackend.job.fingerprint import has_fingerprint
from xbackend.job.model import fetch_weights
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.modeling.loading import load_family
from xbackend.modeling.lora import is_adapter
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import Piece
from xbackend.rundir.manifest import Checkpoint


def _without_overflow(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float16 and tensor.isinf().any():
        raise InputError(f"{name} has values beyond fp16's largest, 65504. Export it in bf16 or fp32.")
    return tensor


class TrainedModel:
    def __init__(self, checkpoint: Checkpoint, precision: str, base: str | None = None, ema: bool = False) -> None:
        """`base` is where the run's source is, if it is no longer where it was."""
        if ema and not checkpoint.has_average:
            raise InputError(f"{checkpoint.folder} has no average: its job had no [ema] table. Leave --ema out.")
        self.record, self._ema = checkpoint.manifest.model, ema
        self.resolved = checkpoint.manifest.resolved_model(base)
        self._stored = StoredTensors(checkpoint.folder)
        self._average = StoredAverage(checkpoint) if needs_averaging(checkpoint) and not ema else None
        self.family = load_family(self.resolved, precision)
        with torch.device("meta"):
            self._model = self.family.build()
        self._empty = named_tensors(self._model, self.family)
        self.adapter_names = [name for name in self._empty if is_adapter(name)]
        self.model_names = [name for name in self._empty if not is_adapter(name)]

    def _dtype(self, name: str) -> torch.dtype:
        return self.family.dtype if isinstance(self._empty[name], nn.Parameter) else self._empty[name].dtype

    def size_in_bytes(self, name: str) -> int:
        return self._empty[name].numel() * self._dtype(name).itemsize

    def read(self, name: str, merged: bool = True) -> Tensor:
        """In the chosen precision. `merged` adds its adapter to a weight that has one."""
        return _without_overflow(name, self._read(name, merged))

    def _read(self, name: str, merged: bool) -> Tensor:
        if self.record.lora is None or is_adapter(name):
            return self._trained(name, self._dtype(name))
        layer = name.removesuffix(".weight")
        if not merged or f"{layer}.lora_A.weight" not in self._empty:
            return self._frozen(name, self._dtype(name))
        adapted: Any = self._model.get_submodule(layer)
        for half in ("lora_A", "lora_B"):
            values = self._trained(f"{layer}.{half}.weight", torch.float32)
            getattr(adapted, half)["default"].weight = nn.Parameter(values, requires_grad=False)
        return self._frozen(name, torch.float32).add_(adapted.get_delta_weight("default")).to(self._dtype(name))

    def read_scaled(self, name: str, factor: float) -> Tensor:
        """A trained weight times `factor`, rounded to the chosen precision only once."""
        return _without_overflow(name, self._trained(name, torch.float32).mul_(factor).to(self._dtype(name)))

    def _trained(self, name: str, dtype: torch.dtype) -> Tensor:
        if self._average is None or not self._empty[name].requires_grad:
            return self._read_stored(name, dtype)
        weight = self._read_stored(name, torch.float32)
        self._average.apply(name, weight)
        return weight.to(dtype)

    def _read_stored(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(self._empty[name].shape, dtype=dtype)
        self._stored.fill(
            [Piece.unsharded(name, tensor, "ema" if self._ema and self._empty[name].requires_grad else "weight")]
        )
        return tensor

    def _frozen(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor, record = torch.empty(self._empty[name].shape, dtype=dtype), self.record
        if record.fingerprint is None:
            fill_random([Piece.unsharded(name, tensor)], self.family, record.seed, record.no_zeros)
        else:
            fill_pretrained([Piece.unsharded(name, tensor)], self.family, *self._base)
        return tensor

    @functools.cached_property
    def _base(self) -> tuple[Path, dict[str, StoredTensor]]:
        location = str(self.resolved.location)
        if not Path(location).is_absolute() or Path(location).exists():
            path = fetch_weights(self.resolved.family, location)
            stored = stored_weights(path, format_1=self.resolved.format_1)
            if has_fingerprint(stored, str(self.record.fingerprint)):
                return path, stored
        raise InputError(
            f"{location} does not hold the weights that this adapter was trained on, which were at "
            f"{self.record.location}. Name their folder with --base."
        )

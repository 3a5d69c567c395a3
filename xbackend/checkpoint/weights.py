"""Reading a checkpoint's model as unsharded tensors, one at a time, in one process and without any engine.

Exports and `xb sample` read their weights through `TrainedModel`. The run's source is the pretrained model that
`model.source` names. The checkpoint records a fingerprint (a digest) of its weights, or None if they were random.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xbackend.checkpoint.average import ScheduleFreeAverager, needs_averaging
from xbackend.checkpoint.tensors import StoredTensors
from xbackend.errors import InputError
from xbackend.family import DTYPES, named_tensors
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES
from xbackend.job.fingerprint import has_fingerprint
from xbackend.job.model import fetch_weights
from xbackend.job.stored import StoredTensor, stored_weights
from xbackend.modeling.added_tokens import find_vocabulary_weights
from xbackend.modeling.loading import load_family
from xbackend.modeling.lora import LoraFamily, is_lora_matrix
from xbackend.modeling.weights import fill_pretrained, fill_random
from xbackend.pieces import Piece, StateKind
from xbackend.rundir.manifest import Checkpoint


class SourceWeights(NamedTuple):
    """The files of the pretrained weights that a run began with."""

    path: Path
    tensors: dict[str, StoredTensor]


class TrainedModel:
    """The model of a checkpoint, whose tensors are read from disk only when they are asked for.

    A LoRA run's checkpoint holds only what it trained. Its frozen weights are read from the run's source, or drawn
    again if they were random.
    """

    def __init__(self, checkpoint: Checkpoint, precision: str, base: str | None = None, ema: bool = False) -> None:
        """`base` is where the run's source is, if it has moved. `ema` chooses the moving average of the weights."""
        if ema and not checkpoint.has_average:
            raise InputError(f"{checkpoint.folder} has no average: its job had no [ema] table. Leave --ema out.")
        self._reads_ema = ema
        self._run_dtype = DTYPES[checkpoint.precision]

        #: What the checkpoint says about its model.
        self.record = checkpoint.manifest.model
        self.resolved = checkpoint.manifest.resolved_model(base)
        self._stored = StoredTensors(checkpoint.folder)
        self._schedule_free_average: ScheduleFreeAverager | None = None
        if needs_averaging(checkpoint) and not ema:
            self._schedule_free_average = ScheduleFreeAverager(checkpoint)

        # A model on the meta device provides each tensor's name, shape and dtype, and takes no memory.
        self.family = load_family(self.resolved, precision)
        with torch.device("meta"):
            self._meta_model = self.family.build()
        self._meta_tensors = named_tensors(self._meta_model, self.family)
        self.adapter_names = [name for name in self._meta_tensors if is_lora_matrix(name)]
        self._form = self.family.base.stored_form
        #: The model's tensors, without the adapter's and without those that no unit uses.
        self.model_names = [
            name for name in self._meta_tensors if not is_lora_matrix(name) and name not in self._form.idle_names
        ]

    def describe(self, name: str) -> Tensor:
        """Return a tensor on the meta device with the shape and dtype of the one that `read` would return."""
        return torch.empty(self._meta_tensors[name].shape, dtype=self._dtype(name), device="meta")

    def read(self, name: str, *, merged: bool = True) -> Tensor:
        """Return a tensor in the chosen precision. With `merged`, a weight that has an adapter gets it added."""
        dtype = self._dtype(name)
        if self._was_narrowed_while_frozen(name):
            tensor = self._read_unrounded(name).to(dtype)
        elif self.record.lora is None or self._meta_tensors[name].requires_grad:
            tensor = self._read_trained(name, dtype)
        elif merged:
            tensor = self._read_merged(name).to(dtype)
        else:
            tensor = self._read_frozen(name, dtype)
        _require_no_fp16_overflow(name, tensor)
        return tensor

    def read_scaled(self, name: str, factor: float) -> Tensor:
        """Return a trained weight times `factor`, rounded to the chosen precision only once."""
        scaled = self._read_trained(name, torch.float32).mul_(factor)
        tensor = scaled.to(self._dtype(name))
        _require_no_fp16_overflow(name, tensor)
        return tensor

    def _dtype(self, name: str) -> torch.dtype:
        """Return the chosen precision for a parameter. A buffer keeps the dtype that the model gives it."""
        tensor = self._meta_tensors[name]
        if (
            tensor.is_floating_point()
            and not is_lora_matrix(name)
            and self._form.is_kept_in_fp32(name, self.family.dtype)
        ):
            return torch.float32
        if isinstance(tensor, nn.Parameter):
            return self.family.dtype
        return tensor.dtype

    def _was_narrowed_while_frozen(self, name: str) -> bool:
        """Return whether the checkpoint may hold a frozen parameter rounded that the stock library keeps in fp32."""
        tensor = self._meta_tensors[name]
        is_frozen_parameter = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        is_source_in_checkpoint = self.record.lora is None and self.record.fingerprint is not None
        return is_frozen_parameter and is_source_in_checkpoint and self._form.is_kept_in_fp32(name, self._run_dtype)

    def _read_unrounded(self, name: str) -> Tensor:
        """Return the source's values of a frozen parameter in fp32, if the checkpoint holds just those, rounded.

        It holds others if an adapter was merged into the parameter, or if added tokens gave it more rows.
        """
        stored = self._read_stored(name, torch.float32)
        if self.record.added_tokens and name in find_vocabulary_weights(self.family):
            return stored
        original = self._read_frozen(name, torch.float32)
        is_unchanged = torch.equal(original.to(self._run_dtype), stored.to(self._run_dtype))
        return original if is_unchanged else stored

    def _read_merged(self, name: str) -> Tensor:
        """Return a frozen weight plus the update of its adapter, if it has one, in fp32."""
        family = self.family
        assert isinstance(family, LoraFamily)
        layer = family.find_adapted(name)
        if layer is None:
            return self._read_frozen(name, self._dtype(name))

        down, up = (self._read_trained(layer + suffix, torch.float32) for suffix in LORA_MATRIX_SUFFIXES)
        update = (up @ down).mul_(family.settings.scale)
        return self._read_frozen(name, torch.float32).add_(update.mT if family.is_transposed(layer) else update)

    def _read_trained(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor of the checkpoint as it is evaluated, which for a schedule-free optimizer is its average."""
        if self._schedule_free_average is None or not self._meta_tensors[name].requires_grad:
            return self._read_stored(name, dtype)
        weight = self._read_stored(name, torch.float32)
        self._schedule_free_average.apply(name, weight)
        return weight.to(dtype)

    def _read_stored(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a tensor as the checkpoint stores it. Only trained parameters have a moving average."""
        meta_tensor = self._meta_tensors[name]
        kind: StateKind = "weight"
        if self._reads_ema and meta_tensor.requires_grad:
            kind = "ema"

        tensor = torch.empty(meta_tensor.shape, dtype=dtype)
        self._stored.fill([Piece.unsharded(name, tensor, kind)])
        return tensor

    def _read_frozen(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a frozen tensor, filled in the same way as when the run began."""
        tensor = torch.empty(self._meta_tensors[name].shape, dtype=dtype)
        pieces = [Piece.unsharded(name, tensor)]
        if self.record.fingerprint is None:
            fill_random(pieces, self.family, seed=self.record.seed, no_zeros=self.record.no_zeros)
        else:
            base = self.source_weights
            fill_pretrained(pieces, self.family, path=base.path, stored=base.tensors)
        return tensor

    @functools.cached_property
    def source_weights(self) -> SourceWeights:
        """The source's weights. Raises InputError if they are gone, or are not those that the run began with."""
        location = str(self.resolved.location)
        is_hub_name = not Path(location).is_absolute()
        if is_hub_name or Path(location).exists():
            path = fetch_weights(self.resolved.family, location)
            tensors = stored_weights(path, format_1=self.resolved.format_1)
            if has_fingerprint(tensors, str(self.record.fingerprint)):
                return SourceWeights(path=path, tensors=tensors)

        if self.record.lora is None:
            parts = ", ".join(self._form.carried_parts) or "frozen tensors in fp32"
            raise InputError(
                f"the export copies {parts} from the weights that the run began with, which were at "
                f"{self.record.location}, but {location} does not hold them now. Name their folder with --base."
            )
        raise InputError(
            f"{location} does not hold the weights that this adapter was trained on, which were at "
            f"{self.record.location}. Name their folder with --base."
        )


def _require_no_fp16_overflow(name: str, tensor: Tensor) -> None:
    """Raise InputError if `tensor` is fp16 and has infinite values."""
    if tensor.dtype == torch.float16 and tensor.isinf().any():
        raise InputError(f"{name} has values beyond fp16's largest, 65504. Export it in bf16 or fp32.")

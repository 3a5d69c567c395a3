"""Writing a checkpoint's model as a config and safetensors files, in the layout of `save_pretrained`."""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor

from xbackend.checkpoint.weights import TrainedModel
from xbackend.job.stored import StoredTensor
from xbackend.job.stored_form import SavedGroup
from xbackend.messages import note
from xbackend.modeling.stored_tensors import read_region
from xbackend.rundir.manifest import Checkpoint


@dataclass(frozen=True)
class _Batch:
    """Tensors of an export that are made together."""

    #: The bytes of each tensor, by its name in the files.
    sizes: dict[str, int]
    read: Callable[[], dict[str, Tensor]]


@dataclass(frozen=True)
class ModelExport:
    """A checkpoint's model with its export settings. The run's task calls these methods, and adds any other files."""

    checkpoint: Checkpoint
    model: TrainedModel
    #: The most bytes in one file of weights. A larger tensor gets a file to itself.
    shard_bytes: int
    #: Whether a LoRA run's adapter is added to the frozen weights.
    merged: bool = True

    def write_config(self, folder: Path) -> None:
        """Make `folder`, and write the model's config.json into it."""
        folder.mkdir(exist_ok=True)
        self.model.family.write_config(folder, self.model.family.dtype)

    def write_weights(self, folder: Path, *, stem: str) -> None:
        """Write `stem`.safetensors, or numbered shards and their index.

        Only one shard is in memory at a time, beside the tensor that is being converted for it.
        """
        groups = self.model.family.base.stored_form.group_for_saving(self.model.model_names)
        batches = [*map(self._plan_group, groups), *self._plan_carried()]
        batch_by_name = {name: batch for batch in batches for name in batch.sizes}

        # The splitter is given sizes in place of tensors, so that no weight is read before its shard is written.
        split = split_state_dict_into_shards_factory(
            {name: batch.sizes[name] for name, batch in batch_by_name.items()},
            get_storage_size=int,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=self.shard_bytes,
        )
        unwritten: dict[str, Tensor] = {}
        for file_name, names in split.filename_to_tensors.items():
            tensors = {}
            for name in names:
                if name not in unwritten:
                    unwritten = batch_by_name[name].read()
                tensors[name] = _with_own_memory(unwritten.pop(name))
            save_file(tensors, folder / file_name, metadata={"format": "pt"})
            del tensors

        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    def _plan_group(self, group: SavedGroup) -> _Batch:
        def read() -> dict[str, Tensor]:
            return group.convert({name: self.model.read(name, merged=self.merged) for name in group.names})

        on_meta = group.convert({name: self.model.describe(name) for name in group.names})
        return _Batch(sizes={name: tensor.nbytes for name, tensor in on_meta.items()}, read=read)

    def _plan_carried(self) -> Iterator[_Batch]:
        """Yield the tensors that the run did not load, such as a vision tower's: the source's own, or random ones."""
        form = self.model.family.base.stored_form
        if not form.carried_parts:
            return

        parts = ", ".join(form.carried_parts)
        if self.model.record.fingerprint is None:
            note(f"the run began with random weights, so the untrained parts are random too: {parts}")
            drawn = form.draw_carried(self.model.record.seed)
            yield _Batch(sizes={name: tensor.nbytes for name, tensor in drawn.items()}, read=drawn.copy)
            return

        stored = self.model.source_weights.tensors
        note(f"copying the untrained parts from {self.model.resolved.location}: {parts}")
        for name in form.find_carried(stored):
            tensor = stored[name]
            dtype = self.model.family.dtype
            size = len(tensor.span)
            if tensor.derivation or tensor.is_pickled:
                size = torch.Size(tensor.shape).numel() * dtype.itemsize
            yield _Batch(sizes={name: size}, read=functools.partial(_read_carried, name, tensor, dtype))


def _read_carried(name: str, tensor: StoredTensor, dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a source's tensor as it is stored. One that is quantized gets `dtype`, since the export is not."""
    values = read_region(tensor)
    return {name: values.to(dtype) if tensor.derivation else values}


def _with_own_memory(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if it is a view, which safetensors may refuse and which keeps its base in memory."""
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)

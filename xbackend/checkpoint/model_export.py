"""Writing a checkpoint's model as a config and safetensors files, in the layout of `save_pretrained`."""

import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file

from xbackend.checkpoint.weights import TrainedModel
from xbackend.rundir.manifest import Checkpoint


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
        """Write `stem`.safetensors, or numbered shards and their index. Only one shard is in memory at a time."""
        # The splitter is given sizes in place of tensors, so that no weight is read before its shard is written.
        split = split_state_dict_into_shards_factory(
            {name: self.model.size_in_bytes(name) for name in self.model.model_names},
            get_storage_size=int,
            filename_pattern=stem + "{suffix}.safetensors",
            max_shard_size=self.shard_bytes,
        )
        for file_name, names in split.filename_to_tensors.items():
            tensors = {name: self.model.read(name, merged=self.merged) for name in names}
            save_file(tensors, folder / file_name, metadata={"format": "pt"})
            del tensors

        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

"""`xb export`: a folder that the stock libraries load."""

import json
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from xbackend.checkpoint.manifest import ASSETS, Checkpoint
from xbackend.checkpoint.weights import TrainedModel
from xbackend.errors import InputError, RunError
from xbackend.job.hub import ADAPTER_PREFIX, ADAPTER_WEIGHTS, WEIGHTS, WEIGHTS_INDEX
from xbackend.messages import note
from xbackend.training.lora import LoraFamily

_FORMAT = {"format": "pt"}


def export(
    checkpoint: Checkpoint, target: Path, precision: str | None, merge: bool, shard_bytes: int, base: str | None
) -> str:
    """Returns what was written, in words. `target` appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already, and is not an empty folder. Name a new one.")
    model = TrainedModel(checkpoint, precision or checkpoint.precision, base)
    if merge and not model.adapter_names:
        note("--merge has no effect: the run trained the whole model")
    as_adapter = bool(model.adapter_names) and not merge
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists, since that may be a mount or the working folder, which cannot be replaced.
        with tempfile.TemporaryDirectory(prefix=".xb-export-", dir=target if target.exists() else target.parent) as at:
            folder = Path(at) / "model"
            folder.mkdir()
            if as_adapter:
                _write_adapter(model, checkpoint, folder)
            else:
                _write_model(model, folder, shard_bytes)
            if (checkpoint.folder / ASSETS).is_dir():
                shutil.copytree(checkpoint.folder / ASSETS, folder, dirs_exist_ok=True)
            for file in folder.glob("*.safetensors"):
                # safetensors makes its files private, whatever the umask.
                file.chmod(folder.stat().st_mode & 0o666)
            _move(folder, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}.") from None
    return "the adapter" if as_adapter else "the merged model" if model.adapter_names else "the model"


def _move(folder: Path, target: Path) -> None:
    if not target.exists():
        folder.rename(target)
        return
    for path in folder.iterdir():
        path.rename(target / path.name)


def _write_adapter(model: TrainedModel, checkpoint: Checkpoint, folder: Path) -> None:
    assert isinstance(model.family, LoraFamily)
    record, config = checkpoint.manifest.model, model.family.peft_config()
    if record.fingerprint is None:
        note("the adapter's frozen weights are random, so no file has them: --merge writes a model that stands alone")
    else:
        config.base_model_name_or_path = record.location
    config.task_type, config.inference_mode = model.family.base.peft_task, True
    config.save_pretrained(str(folder))
    save_file(
        {ADAPTER_PREFIX + name: model.read(name) for name in model.adapter_names}, folder / ADAPTER_WEIGHTS, _FORMAT
    )


def _write_model(model: TrainedModel, folder: Path, shard_bytes: int) -> None:
    model.family.write_config(folder, model.family.dtype)
    sizes = {name: model.size_in_bytes(name) for name in model.model_names}
    shards = _deal(sizes.items(), shard_bytes)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = WEIGHTS if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: model.read(name) for name in names}, folder / file, _FORMAT)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")


def _deal(sizes: Iterable[tuple[str, int]], most: int) -> list[list[str]]:
    """Names in order, in runs of `most` bytes at most. A larger tensor stands alone."""
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes:
        if not shards or size > room:
            shards.append([])
            room = most
        shards[-1].append(name)
        room -= size
    return shards

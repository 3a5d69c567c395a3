"""`xb export`: a folder that the stock libraries load."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from xbackend.checkpoint.adapter import warn_of_overrides, write_adapter
from xbackend.checkpoint.assets import export_assets
from xbackend.checkpoint.manifest import Checkpoint
from xbackend.checkpoint.weights import TrainedModel
from xbackend.diffusion.family import MediaFamily
from xbackend.errors import InputError, RunError
from xbackend.job.stored import DIFFUSERS_STEM, TRANSFORMERS_STEM
from xbackend.messages import note
from xbackend.spec.media import TRANSFORMER

_FORMAT = {"format": "pt"}


@dataclass(frozen=True)
class ExportOptions:
    """None is the run's precision, and the family's usual form of adapter."""

    precision: str | None = None
    form: str | None = None
    ema: bool = False
    merge: bool = False
    #: Leave out the pipeline around a diffusion transformer.
    bare: bool = False
    shard_bytes: int = 2 * 10**9
    base: str | None = None


def export(checkpoint: Checkpoint, target: Path, options: ExportOptions) -> str:
    """Returns what was written, in words. `target` appears whole or not at all."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already, and is not an empty folder. Name a new one.")
    model = TrainedModel(checkpoint, options.precision or checkpoint.precision, options.base, options.ema)
    if options.merge and not model.adapter_names:
        note("--merge has no effect: the run trained the whole model")
    as_adapter, is_media = bool(model.adapter_names) and not options.merge, isinstance(model.family.base, MediaFamily)
    forms = ["diffusers", *["comfyui"] * as_adapter] if is_media else ["peft"] * as_adapter
    if options.form and options.form not in forms:
        fix = f"Use {' or '.join(forms)}" if forms else "Leave it out"
        raise InputError(f"--format {options.form} is no form of this {'adapter' if as_adapter else 'model'}. {fix}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # Inside a folder that exists, since that may be a mount or the working folder, which cannot be replaced.
        with tempfile.TemporaryDirectory(prefix=".xb-export-", dir=target if target.exists() else target.parent) as at:
            folder = Path(at) / "model"
            folder.mkdir()
            if as_adapter:
                write_adapter(model, options.form or forms[0], folder)
            elif is_media and not options.bare:
                _write_pipeline(model, folder, options.shard_bytes)
            else:
                _write_model(model, folder, DIFFUSERS_STEM if is_media else TRANSFORMERS_STEM, options.shard_bytes)
            if not is_media:
                export_assets(checkpoint, model.resolved.location, folder)
            for file in (file for file in folder.rglob("*.safetensors") if file.stat().st_nlink == 1):
                # safetensors makes its files private, whatever the umask.
                file.chmod(folder.stat().st_mode & 0o666)
            _move(folder, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}.") from None
    if as_adapter and not is_media:
        warn_of_overrides(model, checkpoint.manifest.job["model"]["config"])
    what = "adapter" if as_adapter else "merged model" if model.adapter_names else "model"
    return f"the {'averaged ' * options.ema}{what}"


def _move(folder: Path, target: Path) -> None:
    if not target.exists():
        folder.rename(target)
        return
    for path in folder.iterdir():
        path.rename(target / path.name)


def _write_pipeline(model: TrainedModel, folder: Path, shard_bytes: int) -> None:
    from xbackend.checkpoint.pipeline import write_frozen_components  # It loads diffusers.

    assert isinstance(model.family.base, MediaFamily)
    try:
        write_frozen_components(model.resolved, model.family.base, folder)
    except InputError as error:
        raise InputError(
            f"{error} Name the source's new place with --base, or export the transformer alone with --bare."
        ) from None
    # Where there are several, the folder's name says which variant the model is.
    names, source = model.family.base.spec.folders_of(TRANSFORMER), Path(model.resolved.location or "")
    name = next((name for name in names if source.name == name or (source / name).is_dir()), names[0])
    _write_model(model, folder / name, DIFFUSERS_STEM, shard_bytes)


def _write_model(model: TrainedModel, folder: Path, stem: str, shard_bytes: int) -> None:
    model.family.write_config(folder, model.family.dtype)
    sizes = {name: model.size_in_bytes(name) for name in model.model_names}
    shards = _deal(sizes.items(), shard_bytes)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: model.read(name) for name in names}, folder / file, _FORMAT)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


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

"""`xb export`: a folder that the stock libraries load."""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from xbackend.checkpoint.adapter import OwnBase, write_adapter
from xbackend.checkpoint.assets import export_assets
from xbackend.checkpoint.changed_base import changes_the_base
from xbackend.checkpoint.side_files import CONFIG
from xbackend.checkpoint.tokenizer_files import write_json
from xbackend.checkpoint.weights import TrainedModel
from xbackend.diffusion.family import DiffusionFamily
from xbackend.errors import InputError, RunError
from xbackend.job.diffusion_shapes import sample_shape, shape_choices
from xbackend.job.diffusion_tables import DiffusionData, GenerationSettings
from xbackend.job.hub import read_json
from xbackend.job.stored import DIFFUSERS_STEM, TRANSFORMERS_STEM
from xbackend.messages import note
from xbackend.rundir.manifest import Checkpoint
from xbackend.spec.diffusion import TRANSFORMER

_FORMAT = {"format": "pt"}
#: The folder inside an adapter's for a base that differs from the run's source.
_OWN_BASE = "base"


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
    is_media = isinstance(model.family.base, DiffusionFamily)
    as_adapter = bool(model.adapter_names) and not options.merge
    overrides = checkpoint.manifest.job["model"]["config"] or {}
    has_own_base = as_adapter and changes_the_base(model.resolved, overrides)
    if has_own_base:
        as_adapter = options.form is not None
        _say_why_the_base_is_exported(target, as_adapter=as_adapter, usual_form="diffusers" if is_media else "peft")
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
            if as_adapter and has_own_base:
                write_adapter(model, options.form or forms[0], folder, OwnBase(target.resolve() / _OWN_BASE, overrides))
                _write_model(checkpoint, model, folder / _OWN_BASE, options.shard_bytes, merged=False)
            elif as_adapter:
                write_adapter(model, options.form or forms[0], folder)
            elif is_media and not options.bare and not has_own_base:
                _write_pipeline(checkpoint, model, folder, options.shard_bytes)
            else:
                _write_model(checkpoint, model, folder, options.shard_bytes)
            if not is_media:
                export_assets(checkpoint, model.resolved.location, folder)
            for file in (file for file in folder.rglob("*.safetensors") if file.stat().st_nlink == 1):
                # safetensors makes its files private, whatever the umask.
                file.chmod(folder.stat().st_mode & 0o666)
            _move(folder, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}.") from None
    what = "adapter" if as_adapter else "merged model" if model.adapter_names else "model"
    return f"the {'averaged ' * options.ema}{what}"


def _say_why_the_base_is_exported(target: Path, *, as_adapter: bool, usual_form: str) -> None:
    cause = "the run's model.config makes its base another model than its source, and an adapter holds no config"
    if as_adapter:
        note(f"{cause}: writing that base to {target / _OWN_BASE}. Load the adapter on no other")
    else:
        note(f"{cause}: writing the merged weights. --format {usual_form} writes the adapter and that base apart")


def _move(folder: Path, target: Path) -> None:
    if not target.exists():
        folder.rename(target)
        return
    for path in folder.iterdir():
        path.rename(target / path.name)


def _write_pipeline(checkpoint: Checkpoint, model: TrainedModel, folder: Path, shard_bytes: int) -> None:
    from xbackend.checkpoint.pipeline import write_frozen_components  # It loads diffusers.

    assert isinstance(model.family.base, DiffusionFamily)
    try:
        write_frozen_components(model.resolved, model.family.base, folder)
    except InputError as error:
        raise InputError(
            f"{error} Name the source's new place with --base, or export the transformer alone with --bare."
        ) from None
    # Where there are several, the folder's name says which variant the model is.
    names, source = model.family.base.spec.folders_of(TRANSFORMER), Path(model.resolved.location or "")
    name = next((name for name in names if source.name == name or (source / name).is_dir()), names[0])
    _write_model(checkpoint, model, folder / name, shard_bytes)


def _write_model(
    checkpoint: Checkpoint, model: TrainedModel, folder: Path, shard_bytes: int, *, merged: bool = True
) -> None:
    folder.mkdir(exist_ok=True)
    model.family.write_config(folder, model.family.dtype)
    stem = TRANSFORMERS_STEM
    if isinstance(model.family.base, DiffusionFamily):
        stem = DIFFUSERS_STEM
        _allow_trained_sizes(checkpoint, model.family.base, folder)
    sizes = {name: model.size_in_bytes(name) for name in model.model_names}
    shards = _deal(sizes.items(), shard_bytes)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"{stem}.safetensors" if len(shards) == 1 else f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: model.read(name, merged) for name in names}, folder / file, _FORMAT)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _allow_trained_sizes(checkpoint: Checkpoint, family: DiffusionFamily, folder: Path) -> None:
    """Where the config in `folder` bounds what the stock pipeline renders, raise it to the run's largest sides."""
    if family.rules.stock_bounds is None:
        return
    job = checkpoint.manifest.job
    data = DiffusionData.model_validate({key: job["data"][key] for key in ("sizes", "resolutions", "aspect_ratios")})
    look = GenerationSettings(size=job["sample"]["size"])
    shapes = [*shape_choices(data, family.rules), sample_shape(look, data, family.rules)]
    width = max(shape.width for shape in shapes)
    height = max(shape.height for shape in shapes)
    changes = family.spec.config_for_size(family.config, width, height)
    if changes:
        write_json(folder / CONFIG, {**read_json(folder / CONFIG), **changes})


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

"""Exports a checkpoint as a folder that transformers, diffusers or PEFT can load, for `xb export` and `[export]`.

The run's task, such as language modelling or diffusion, writes the files. A LoRA run's base is its frozen model, and
its source is the pretrained model that `model.source` names.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from safetensors import SafetensorError

from xbackend.checkpoint.adapter import ModifiedBase, write_adapter
from xbackend.checkpoint.changed_base import overrides_change_base
from xbackend.checkpoint.model_export import ModelExport
from xbackend.checkpoint.weights import TrainedModel
from xbackend.errors import InputError, RunError
from xbackend.messages import note
from xbackend.rundir.manifest import Checkpoint
from xbackend.task import Task, load_task

#: The folder inside an adapter's for a base that differs from the run's source.
_BASE_FOLDER = "base"


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The flags of `xb export`, or the job's `[export]` table."""

    #: None is the run's own precision.
    precision: str | None = None
    #: The value of `--format`. None is the task's default.
    form: str | None = None
    #: Export the moving average of the weights, in place of the live ones.
    ema: bool = False
    #: For a LoRA run, export the whole model and not the adapter.
    merge: bool = False
    #: Leave out the frozen models around the trained one.
    bare: bool = False
    shard_bytes: int = 2 * 10**9
    #: Where the run's source is, if it has moved.
    base: str | None = None


def export(checkpoint: Checkpoint, target: Path, options: ExportOptions) -> str:
    """Write a checkpoint's model or adapter to `target`, which must be a new or empty folder.

    What is written depends on the run:

    - A full training, or a LoRA run with `merge`: the model with the rest of its pipeline, or alone with `bare`.
    - Any other LoRA run: the adapter.
    - A LoRA run whose `model.config` makes the base differ from the source: the merged model alone.
      With an explicit `form`, the adapter is written instead, with the changed base in `base/`.

    The files are written to a temporary folder, and are moved into `target` only if all of them succeed.

    Returns:
        A phrase for the user that says what was written, such as "the merged model".
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} exists already, and is not an empty folder. Name a new one.")

    model = TrainedModel(checkpoint, options.precision or checkpoint.precision, options.base, options.ema)
    task = load_task(model.resolved)
    is_lora = bool(model.adapter_names)
    if options.merge and not is_lora:
        note("--merge has no effect: the run trained the whole model")

    # An adapter holds no config. So if the job's `model.config` changed the base, the adapter alone would be wrong.
    as_adapter = is_lora and not options.merge
    overrides = checkpoint.manifest.job["model"]["config"] or {}
    is_base_modified = as_adapter and overrides_change_base(model.resolved, overrides)
    if is_base_modified:
        as_adapter = options.form is not None
        _explain_modified_base(target, task, as_adapter=as_adapter)

    frozen_dtype = checkpoint.manifest.job.get("memory", {}).get("frozen_dtype")
    if frozen_dtype and not as_adapter:
        note(f"the adapter is added to the weights as model.source holds them. They are not rounded to {frozen_dtype}")

    formats = task.export_formats(as_adapter=as_adapter)
    _require_known_format(options.form, formats, subject="adapter" if as_adapter else "model")

    model_export = ModelExport(checkpoint=checkpoint, model=model, shard_bytes=options.shard_bytes)
    with _staging_folder(target) as folder:
        if as_adapter and is_base_modified:
            modified_base = ModifiedBase(folder=target.resolve() / _BASE_FOLDER, overrides=overrides)
            write_adapter(model, options.form or formats[0], folder, modified_base)
            task.write_model(replace(model_export, merged=False), folder / _BASE_FOLDER)
        elif as_adapter:
            write_adapter(model, options.form or formats[0], folder)
        elif options.bare or is_base_modified:
            task.write_model(model_export, folder)
        else:
            task.write_pipeline(model_export, folder)
        task.write_assets(checkpoint, folder)

    return _describe_export(as_adapter=as_adapter, is_lora=is_lora, is_averaged=options.ema)


def _require_known_format(requested: str | None, formats: list[str], *, subject: str) -> None:
    """Raise InputError if `--format` was given and is not one of `formats`."""
    if requested and requested not in formats:
        fix = f"Use {' or '.join(formats)}" if formats else "Leave it out"
        raise InputError(f"--format {requested} is not available for this {subject}. {fix}.")


def _explain_modified_base(target: Path, task: Task, *, as_adapter: bool) -> None:
    cause = "the run's model.config makes its base differ from its source, and an adapter holds no config"
    if as_adapter:
        note(f"{cause}: writing that base to {target / _BASE_FOLDER}. Load the adapter only onto that base")
    else:
        usual_format = task.export_formats(as_adapter=True)[0]
        note(f"{cause}: writing the merged weights. --format {usual_format} writes the adapter and its base separately")


@contextlib.contextmanager
def _staging_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder to write into. If nothing fails, its files then become those of `target`."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        # A target that exists can be a mount point or the working folder, which cannot be replaced, only filled.
        parent = target if target.exists() else target.parent
        with tempfile.TemporaryDirectory(prefix=".xb-export-", dir=parent) as temporary:
            folder = Path(temporary) / "model"
            folder.mkdir()
            yield folder
            _apply_umask(folder)
            _move_into_place(folder, target)
    except (OSError, SafetensorError) as error:
        raise RunError(f"cannot write {target}: {error}.") from None


def _apply_umask(folder: Path) -> None:
    """Give the safetensors files the permissions that the umask allows, since safetensors makes them private.

    A hard link to the source's weights is left unchanged.
    """
    usual_mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*.safetensors"):
        if file.stat().st_nlink == 1:
            file.chmod(usual_mode)


def _move_into_place(folder: Path, target: Path) -> None:
    if not target.exists():
        folder.rename(target)
        return
    for path in folder.iterdir():
        path.rename(target / path.name)


def _describe_export(*, as_adapter: bool, is_lora: bool, is_averaged: bool) -> str:
    if as_adapter:
        subject = "adapter"
    elif is_lora:
        subject = "merged model"
    else:
        subject = "model"

    if is_averaged:
        return f"the averaged {subject}"
    return f"the {subject}"

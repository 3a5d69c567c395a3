"""Finding the checkpoint that a run goes on from, and showing or refusing what has changed since."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.optimizer import ADAMWS, state_kind
from xbackend.job.overrides import dotted
from xbackend.job.schema import Job
from xbackend.job.variables import platform_variables
from xbackend.messages import note
from xbackend.rundir.checkpoints import checkpoint_folders, find_checkpoint, saved_folders
from xbackend.rundir.manifest import Carried, Checkpoint, Damaged, ModelRecord, Position, read_checkpoint
from xbackend.spec.registry import family_spec

_OPEN_TABLES = ("env.", "model.config.", "model.components.", "optimizer.options.", "backend.allocator.")
_SAMPLE_KEYS = ("data.", "train.seed", "train.global_batch_size")
_DATA_LOCATIONS = ("data.tokenizer", "data.captions", "data.images", "data.folder")
_UNREMARKABLE = ("output.dir", "checkpoint.resume", "checkpoint.start_from")


def find_resume(
    job: Job, root: Path | None, known: tuple[Damaged, ...] = ()
) -> tuple[Checkpoint | None, tuple[Damaged, ...]]:
    """The newest sound checkpoint under `root`, or else the job's start, and the damaged ones, `known` among them."""
    if root and job.checkpoint.resume:
        for folder in () if known else checkpoint_folders(root, complete=False):
            note(f"skipping {folder}, which was never completed")
        if found := saved_folders(root):
            if job.checkpoint.start_from:
                note("checkpoint.start_from is passed over: the run has a checkpoint of its own")
            return _newest_sound(found, {damage.folder: damage for damage in known})
    if job.checkpoint.start_from is None:
        return None, ()
    start = find_checkpoint(Path(job.checkpoint.start_from), verify=False)  # The workers share that out.
    if root and start.folder.parent.resolve() == root.resolve():
        raise InputError(f"checkpoint.start_from is in this run's own folder, {root.parent}. Use another --output.")
    return start, ()


def _newest_sound(folders: list[Path], damaged: dict[Path, Damaged]) -> tuple[Checkpoint, tuple[Damaged, ...]]:
    for folder in (folder for folder in reversed(folders) if folder not in damaged):
        try:
            checkpoint = read_checkpoint(folder)
        except Damaged as damage:
            damaged[folder] = damage
            continue
        for passed in damaged.values():
            note(f"warning: {passed.finding}. Using the one before it")
        return checkpoint, tuple(damaged.values())
    raise InputError(
        f"{'; '.join(damage.finding for damage in damaged.values())}. There is no older one. Copy it again, or use "
        "--set checkpoint.resume=false to set it aside and start again."
    )


def check_resume(checkpoint: Checkpoint, job: Job, model: ModelRecord, carried: Carried) -> None:
    """Say where the run goes on and what has changed. Raises InputError if the checkpoint is another model's."""
    manifest = checkpoint.manifest
    if differences := list(_model_differences(manifest.model, model)):
        raise InputError(
            f"{checkpoint.folder} holds another model: {'; '.join(differences)}. Use another --output, or "
            "--set checkpoint.resume=false to set it aside and start again."
        )
    _require_fitting_optimizer(checkpoint, job)
    note(f"resuming from {checkpoint.folder}, after update {manifest.step}")
    # Format 1 recorded all of [env], which is not for a log.
    before = dotted(manifest.job | {"env": platform_variables(manifest.job["env"])})
    now = dotted(job.model_dump(mode="json"))
    for paths in (before, now):
        paths["data.path"] = [{k: v for k, v in entry.items() if v is not None} for entry in paths["data.path"]]
    # A key that the checkpoint's release did not know is no change. The open tables gain and lose keys freely.
    keys = [key for key in before | now if key in before or key.startswith(_OPEN_TABLES)]
    if job.ema and not checkpoint.has_average:
        note("the checkpoint has no average: it starts from the present weights")
    unremarkable = {*_UNREMARKABLE, *carried.defaults}
    for key in keys:
        if before.get(key) != now.get(key) and key not in unremarkable:
            note(f"changed on resume: {_change(key, before.get(key), now.get(key))}")


def _require_fitting_optimizer(checkpoint: Checkpoint, job: Job) -> None:
    kind, stages = checkpoint.manifest.optimizer, [checkpoint.stages, checkpoint.manifest.job["parallel"]["partition"]]
    fresh = "To start another optimizer from its weights, `xb export` them, and name the export in a new run."
    if kind != state_kind(job):
        raise InputError(f"{checkpoint.folder} holds the state of {kind}, but the job's is {state_kind(job)}. {fresh}")
    is_piped = max(checkpoint.stages, job.parallel.pp) > 1
    if job.optimizer.name not in ADAMWS and is_piped and stages != [job.parallel.pp, job.parallel.partition]:
        raise InputError(
            f"the state of {kind} cannot be resharded over other pipeline stages. Use parallel.pp = {stages[0]} and "
            f'parallel.partition = "{stages[1]}", as {checkpoint.folder} did. {fresh}'
        )


def require_same_samples(checkpoint: Checkpoint, job: Job, carried: Carried) -> None:
    """For a run whose samples are not its checkpoint's.

    Format 1 does not record which files were read, so a change that the job does not explain may be ours.
    """
    manifest = checkpoint.manifest
    if manifest.format_version > 1 or "data.file_rules" not in carried.defaults:
        return
    before = _sample_settings(manifest.job)
    now = _sample_settings(job.model_dump(mode="json"))
    if any(before[key] != now.get(key) for key in before.keys() - carried.defaults.keys()):
        return
    raise InputError(
        f"the samples are not those that {checkpoint.folder} was trained on: a file has changed, or this release "
        "reads one in another way. `xb check` lists what is read. To go on with that, use --set data.file_rules=1, "
        "or --set data.file_rules=2 to choose the files as a new run does."
    )


def _sample_settings(job: dict[str, Any]) -> dict[str, object]:
    """The keys that decide the samples and their order. A path counts by its last name, so that a move is no change."""
    settings = {key: value for key, value in dotted(job).items() if key.startswith(_SAMPLE_KEYS)}
    for key in _DATA_LOCATIONS:
        if settings.get(key):
            settings[key] = Path(settings[key]).name
    entries = settings["data.path"]
    settings["data.path"] = [(Path(one["path"]).name, one.get("weight"), one.get("repeats")) for one in entries]
    settings["data.cache"] = None
    return settings


def start_position(checkpoint: Checkpoint, *, is_same_data: bool, is_own: bool) -> Position:
    """A run's count of samples goes on whatever becomes of its data. A branch onto other data counts anew."""
    position = checkpoint.position
    if is_same_data:
        return position
    if is_own:
        note(f"the samples or their order have changed: going on from sample {position.samples:,} of the new order")
        return position
    note("the data is not the checkpoint's: reading it from its start, and counting epochs from here")
    return Position(position.step, 0)


def _model_differences(old: ModelRecord, new: ModelRecord) -> Iterator[str]:
    if old.family != new.family:
        yield _change("model.family", old.family, new.family)
        return
    before, now = (family_spec(record.family).identity(record.config) for record in (old, new))
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            yield _change(f"model.config.{key}", before.get(key), now.get(key))
    if old.fingerprint != new.fingerprint:
        began, begins = (f"the weights of {r.location}" if r.fingerprint else "random weights" for r in (old, new))
        yield f"it began with {began}, " + ("which have changed" if began == begins else f"not {begins}")
    if old.lora is None or new.lora is None:
        if old.lora != new.lora:
            yield "it trains a LoRA, and the job does not" if old.lora else "it trains in full, and the job a LoRA"
        return
    if old.lora.rank != new.lora.rank:
        yield _change("lora.rank", old.lora.rank, new.lora.rank)
    if sorted(old.lora.targets or ()) != sorted(new.lora.targets or ()):
        yield _change("lora.targets", old.lora.targets, new.lora.targets)
    if old.lora.adapter != new.lora.adapter:
        yield "it did not begin with the job's lora.adapter"
    if old.fingerprint is None and (old.seed, old.no_zeros) != (new.seed, new.no_zeros):
        yield f"its frozen weights were drawn {'for a rehearsal' if old.no_zeros else f'from train.seed = {old.seed}'}"


def _change(key: str, old: object, new: object) -> str:
    was, now = ("unset" if value is None else json.dumps(value) for value in (old, new))
    return f"{key} was {was}, and is now {now}"

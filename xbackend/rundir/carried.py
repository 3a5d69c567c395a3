"""What a run keeps on a resume where its job is silent: its global batch, and the defaults that it began with."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.overrides import dotted
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import CHECKPOINTS, find_checkpoint, saved_folders
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.manifest import Carried, Checkpoint, read_checkpoint
from xbackend.rundir.migration import carried_by

#: The keys that, once stated, leave no use for a carried default.
_REPLACED_BY = {"data.sizes": ("data.resolutions", "data.aspect_ratios"), "data.aspect_ratios": ("data.sizes",)}


def with_carried_settings(file: JobFile, *, with_batch: bool = True) -> tuple[JobFile, Carried]:
    """The job as its run goes on with it, and what the run's checkpoints must hand on to the next resume."""
    carried = Carried(accumulation_steps=file.job.train.accumulation_steps)
    checkpoint = _checkpoint_to_go_on_from(file)
    if checkpoint is None:
        return file, carried
    earlier = carried_by(checkpoint.manifest, file)
    carried.began_in_format_1 = earlier.began_in_format_1
    carried.defaults = {key: value for key, value in earlier.defaults.items() if not _is_users_choice(file, key)}
    if _is_branch_onto_other_data(file, checkpoint):
        carried.defaults = {key: value for key, value in carried.defaults.items() if not _is_about_data(key)}
    job = _with_defaults(file.job, carried)
    stated = dotted(job.model_dump(mode="json", exclude_unset=True))
    carried.defaults |= {key: stated.get(key) for key in sorted(file.kept) if not _is_replaced(stated, key)}
    if with_batch:
        job = _with_global_batch(job, checkpoint, earlier)
    return replace(file, job=job, began_in_format_1=carried.began_in_format_1), carried


def _checkpoint_to_go_on_from(file: JobFile) -> Checkpoint | None:
    """This says nothing of a checkpoint that is missing or damaged: `find_resume` does, once the folder is claimed."""
    folder = RunFolder(file.path(file.output))
    settings = file.job.checkpoint
    if settings.resume and not folder.holds_a_rehearsal:
        for path in reversed(saved_folders(folder.checkpoints)):
            try:
                return read_checkpoint(path)
            except InputError:
                continue
    if settings.start_from is None:
        return None
    try:
        return find_checkpoint(file.path(settings.start_from), verify=False)
    except InputError:
        return None


def _is_users_choice(file: JobFile, key: str) -> bool:
    """Whether the user states `key`, or another key that takes its place."""
    stated = dotted(file.job.model_dump(exclude_unset=True)).keys() - file.implied
    return any(name in stated for name in (key, *_REPLACED_BY.get(key, ())))


def _is_replaced(stated: Mapping[str, object], key: str) -> bool:
    return key not in stated and any(name in stated for name in _REPLACED_BY.get(key, ()))


def _is_branch_onto_other_data(file: JobFile, checkpoint: Checkpoint) -> bool:
    if checkpoint.folder.parent == file.path(file.output) / CHECKPOINTS:
        return False
    before = [Path(entry["path"]) for entry in checkpoint.manifest.job["data"]["path"]]
    now = [file.path(entry.path) for entry in file.job.data.path or ()]
    return before != now


def _is_about_data(key: str) -> bool:
    return key.startswith(("data.", "prepare."))


def _with_defaults(job: Job, carried: Carried) -> Job:
    if not carried.defaults:
        return job
    tables = job.model_dump(exclude_unset=True, exclude_none=True)
    listed = []
    for key, value in carried.defaults.items():
        *parents, name = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        if value is None:
            table.pop(name, None)
            listed.append(f"no {key}")
        else:
            table[name] = value
            listed.append(f"{key} = {json.dumps(value)}")
    note(f"keeping the defaults that the run began with: {', '.join(listed)}")
    # Only the changed tables are taken, so that the keys that are "auto" stay so.
    changed = Job.model_validate(tables)
    names = {key.partition(".")[0] for key in carried.defaults}
    return job.model_copy(update={name: getattr(changed, name) for name in names})


def _with_global_batch(job: Job, checkpoint: Checkpoint, earlier: Carried) -> Job:
    """Only the job changes a run's batch, by stating it or another accumulation. The devices never do."""
    stored = checkpoint.manifest.job["train"]
    if job.train.global_batch_size:
        return job
    if _changes_accumulation(job, stored["micro_batch_size"], earlier.accumulation_steps):
        return job
    batch = stored["global_batch_size"]
    note(f"keeping the run's train.global_batch_size = {batch}. To change the batch, state that key")
    return job.with_values(train={"global_batch_size": batch, "accumulation_steps": None})


def _changes_accumulation(job: Job, earlier_micro_batch: int, earlier_steps: int | None) -> bool:
    """Halving the micro-batch and doubling the steps, as after running out of memory, is no change."""
    steps = job.train.accumulation_steps
    if steps is None or steps == earlier_steps:
        return False
    return earlier_steps is None or steps * job.train.micro_batch_size != earlier_steps * earlier_micro_batch

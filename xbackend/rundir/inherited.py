"""Apply to a job the settings that it inherits from the checkpoint that it resumes.

Three kinds of setting are inherited, unless the user states another value:

- The global batch size. A run that resumes on half the devices keeps its batch, by accumulating twice as long.
- The defaults that the run began with, if a later release has changed them, such as `data.last_batch = "fill"`.
- The task. A run keeps it, even if its files have gained a column that would make a new run choose another.

The checkpoint is the run's own newest, or else the one that `checkpoint.start_from` names.
"""

import contextlib
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from pydantic import JsonValue

from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.overrides import flatten_to_dotted_keys
from xbackend.job.schema import InferredTask, Job
from xbackend.messages import note
from xbackend.rundir.checkpoints import CHECKPOINTS, find_checkpoint, list_saved_checkpoints
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.manifest import Checkpoint, InheritedSettings, read_checkpoint
from xbackend.rundir.migration import read_inherited_settings

#: Maps a key to its alternatives. If the user states an alternative, the key's inherited default is dropped.
_REPLACED_BY = {"data.sizes": ("data.resolutions", "data.aspect_ratios"), "data.aspect_ratios": ("data.sizes",)}
_DATA_KEY_PREFIXES = ("data.", "prepare.")


def with_inherited_settings(file: JobFile, *, with_batch: bool = True) -> tuple[JobFile, InheritedSettings]:
    """Apply the inherited settings of the checkpoint that the job will resume, and print a note about them.

    Args:
        file: The job. A key that the user states in it always takes precedence over an inherited value.
        with_batch: Whether to restore the checkpoint's global batch size too.

    Returns:
        The updated job, which is unchanged if there is no checkpoint, and the record to store in the run's new
        checkpoints.
    """
    accumulation_steps = file.job.train.accumulation_steps
    checkpoint = _find_checkpoint_to_resume(file)
    if checkpoint is None:
        return file, InheritedSettings(accumulation_steps=accumulation_steps)

    earlier = read_inherited_settings(checkpoint.manifest, file)
    defaults = _select_defaults(file, checkpoint, earlier.defaults)
    job = _with_defaults(file.job, defaults)
    defaults |= _read_defaults_stated_by_script(job, file.inherited_default_keys)

    if not job.train.objective and not _starts_from_other_run_with_new_data(file, checkpoint):
        job = _with_earlier_task(job, checkpoint)
    if with_batch:
        job = _with_global_batch(job, checkpoint, earlier)
    inherited = InheritedSettings(
        accumulation_steps=accumulation_steps, defaults=defaults, began_in_format_1=earlier.began_in_format_1
    )
    return replace(file, job=job, began_in_format_1=earlier.began_in_format_1), inherited


def _with_earlier_task(job: Job, checkpoint: Checkpoint) -> Job:
    """Return the job with the checkpoint's task. A checkpoint that names none has its model's default task."""
    name = checkpoint.manifest.job["train"].get("objective")
    if job.inferred_task.name not in (None, name):
        note(
            f'keeping the task that the run began with. To change it, set train.objective = "{job.inferred_task.name}"'
        )
    return job.with_inferred_task(InferredTask(name))


def _select_defaults(file: JobFile, checkpoint: Checkpoint, stored: Mapping[str, JsonValue]) -> dict[str, JsonValue]:
    """Return those of the checkpoint's `stored` defaults that still apply to the job."""
    defaults = {key: value for key, value in stored.items() if not _is_users_choice(file, key)}
    if _starts_from_other_run_with_new_data(file, checkpoint):
        # New data is read with the current defaults, as in any new run.
        return {key: value for key, value in defaults.items() if not key.startswith(_DATA_KEY_PREFIXES)}
    return defaults


def _read_defaults_stated_by_script(job: Job, keys: Collection[str]) -> dict[str, JsonValue]:
    """Return the job's values of `keys`, which `xb render` wrote into a launch script only because they are inherited.

    They must remain inherited defaults in the next checkpoint, and not become the user's choices. A key that the job
    does not state gets None, unless the job states an alternative to it.
    """
    stated = flatten_to_dotted_keys(job.model_dump(mode="json", exclude_unset=True))
    defaults: dict[str, JsonValue] = {}
    for key in sorted(keys):
        if key in stated or not _has_replacement(stated, key):
            defaults[key] = stated.get(key)
    return defaults


def _find_checkpoint_to_resume(file: JobFile) -> Checkpoint | None:
    """Return the run's newest readable checkpoint, or else that of `checkpoint.start_from`, or else None.

    A missing or damaged checkpoint is skipped silently, because the run reports it later, once it has locked its
    folder. The checkpoints of a rehearsal, which is a trial of the job at toy size, are never resumed.
    """
    folder = RunFolder(file.path(file.output))
    settings = file.job.checkpoint
    if settings.resume and not folder.is_rehearsal:
        for path in reversed(list_saved_checkpoints(folder.checkpoints)):
            with contextlib.suppress(InputError):
                return read_checkpoint(path)

    if settings.start_from is not None:
        with contextlib.suppress(InputError):
            return find_checkpoint(file.path(settings.start_from), verify=False)
    return None


def _is_users_choice(file: JobFile, key: str) -> bool:
    """Return whether the user states `key`, or an alternative to it.

    The keys that the importer added to imitate another trainer (`file.importer_default_keys`) do not count.
    """
    stated = flatten_to_dotted_keys(file.job.model_dump(exclude_unset=True)).keys() - file.importer_default_keys
    return key in stated or _has_replacement(stated, key)


def _has_replacement(stated_keys: Collection[str], key: str) -> bool:
    """Return whether `stated_keys` include an alternative to `key`, as `data.resolutions` is to `data.sizes`."""
    return any(other in stated_keys for other in _REPLACED_BY.get(key, ()))


def _starts_from_other_run_with_new_data(file: JobFile, checkpoint: Checkpoint) -> bool:
    """Return whether the job starts from another run's checkpoint, with other paths in `data.path`."""
    if checkpoint.folder.parent == file.path(file.output) / CHECKPOINTS:
        return False
    before = [Path(entry["path"]) for entry in checkpoint.manifest.job["data"]["path"]]
    now = [file.path(entry.path) for entry in file.job.data.path or ()]
    return before != now


def _with_defaults(job: Job, defaults: Mapping[str, JsonValue]) -> Job:
    """Return the job with each dotted key of `defaults` set, or removed if its value is None. Prints a note."""
    if not defaults:
        return job

    tables = job.model_dump(exclude_unset=True, exclude_none=True)
    descriptions = []
    for key, value in defaults.items():
        *parents, name = key.split(".")
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        if value is None:
            table.pop(name, None)
            descriptions.append(f"no {key}")
        else:
            table[name] = value
            descriptions.append(f"{key} = {json.dumps(value)}")
    note(f"keeping the defaults that the run began with: {', '.join(descriptions)}")

    # Only the changed tables are taken from the new job, so that the keys that are "auto" stay so.
    validated = Job.model_validate(tables)
    changed_tables = {key.partition(".")[0] for key in defaults}
    return job.model_copy(update={name: getattr(validated, name) for name in changed_tables})


def _with_global_batch(job: Job, checkpoint: Checkpoint, earlier: InheritedSettings) -> Job:
    """Return the job with the checkpoint's global batch size, unless the user has asked for another batch.

    The user does so by stating `train.global_batch_size` or by changing the accumulation. A different number of devices
    never changes the batch.
    """
    stored = checkpoint.manifest.job["train"]
    if job.train.global_batch_size:
        return job
    if _changes_accumulation(job, stored["micro_batch_size"], earlier.accumulation_steps):
        return job

    batch = stored["global_batch_size"]
    note(f"keeping the run's train.global_batch_size = {batch}. To change the batch, state that key")
    return job.with_values(train={"global_batch_size": batch, "accumulation_steps": None})


def _changes_accumulation(job: Job, earlier_micro_batch: int, earlier_steps: int | None) -> bool:
    """Return whether the job states a new `train.accumulation_steps` that changes the samples per replica.

    Halving the micro-batch and doubling the steps, as after running out of memory, is not a change. `earlier_steps` is
    None if the checkpoint's job did not state the key.
    """
    steps = job.train.accumulation_steps
    if steps is None or steps == earlier_steps:
        return False
    if earlier_steps is None:
        return True
    return steps * job.train.micro_batch_size != earlier_steps * earlier_micro_batch

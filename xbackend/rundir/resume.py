"""Find the checkpoint that a run resumes from, and check the resuming job against it.

A change that makes the checkpoint unusable, such as another model or optimizer, raises InputError. Other changes are
printed as notes. The checkpoint's own job is `manifest.job`, as nested dicts with every default filled in.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.optimizer import ADAMW_OPTIMIZERS, state_kind
from xbackend.job.overrides import flatten_to_dotted_keys
from xbackend.job.schema import Job
from xbackend.job.variables import platform_variables
from xbackend.messages import note
from xbackend.rundir.checkpoints import find_checkpoint, list_saved_checkpoints, list_unfinished_checkpoints
from xbackend.rundir.manifest import (
    Checkpoint,
    DamagedCheckpointError,
    InheritedSettings,
    ModelRecord,
    Position,
    StoredJob,
    read_checkpoint,
)
from xbackend.rundir.model_changes import describe_change, describe_model_changes

#: The tables in which the user chooses the key names. A new key there is the user's change, and not a new release's.
_OPEN_TABLES = ("env.", "model.config.", "model.components.", "optimizer.options.", "backend.allocator.")
#: Prefixes of the keys that determine the samples and their order.
_SAMPLE_KEYS = ("data.", "train.seed", "train.global_batch_size")
#: The keys beside `data.path` that name a file or folder of the data.
_DATA_LOCATIONS = ("data.tokenizer", "data.chat_template", "data.captions", "data.images", "data.folder")
#: A change in these keys is expected on a resume, and is not reported.
_UNREPORTED_KEYS = ("output.dir", "checkpoint.resume", "checkpoint.start_from")

_OTHER_OPTIMIZER_ADVICE = (
    "To start another optimizer from its weights, `xb export` them, and name the export in a new run."
)


@dataclass(frozen=True)
class ResumePoint:
    """The checkpoint that a run resumes from."""

    #: None for a run that starts from its model's own weights.
    checkpoint: Checkpoint | None = None
    #: The errors for the run's newer checkpoints, which are damaged and so are skipped.
    damaged: tuple[DamagedCheckpointError, ...] = ()


def find_resume(job: Job, own_root: Path | None, known_damaged: tuple[DamagedCheckpointError, ...] = ()) -> ResumePoint:
    """Return the run's newest intact checkpoint, or else that of `checkpoint.start_from`, or else none.

    Args:
        job: The job. With `checkpoint.resume = false`, the run's own checkpoints are ignored.
        own_root: The run's own folder of checkpoints, or None to ignore those.
        known_damaged: Checkpoints to skip, whose manifests are valid but which an earlier attempt could not load.
    """
    if own_root and job.checkpoint.resume:
        if not known_damaged:
            for folder in list_unfinished_checkpoints(own_root):
                note(f"skipping {folder}, which was never completed")

        folders = list_saved_checkpoints(own_root)
        if folders:
            if job.checkpoint.start_from:
                note("checkpoint.start_from is passed over: the run has a checkpoint of its own")
            return _find_newest_intact(folders, known_damaged)

    if job.checkpoint.start_from is None:
        return ResumePoint()

    # The workers verify the checksums later, in parallel.
    start = find_checkpoint(Path(job.checkpoint.start_from), verify=False)
    if own_root and start.folder.parent.resolve() == own_root.resolve():
        raise InputError(f"checkpoint.start_from is in this run's own folder, {own_root.parent}. Use another --output.")
    return ResumePoint(checkpoint=start)


def _find_newest_intact(folders: list[Path], known_damaged: tuple[DamagedCheckpointError, ...]) -> ResumePoint:
    """Return the newest usable checkpoint of `folders`, which are oldest first. Raises InputError if there is none."""
    damaged = list(known_damaged)
    known_folders = {damage.folder for damage in known_damaged}
    for folder in reversed(folders):
        if folder in known_folders:
            continue
        try:
            checkpoint = read_checkpoint(folder)
        except DamagedCheckpointError as damage:
            damaged.append(damage)
            continue

        for skipped in damaged:
            note(f"warning: {skipped.description}. Using the one before it")
        return ResumePoint(checkpoint=checkpoint, damaged=tuple(damaged))

    findings = "; ".join(damage.description for damage in damaged)
    raise InputError(
        f"{findings}. There is no older one. Copy it again, or use "
        "--set checkpoint.resume=false to set it aside and start again."
    )


def check_resume(checkpoint: Checkpoint, job: Job, model: ModelRecord, inherited: InheritedSettings) -> None:
    """Print where the run resumes, and each job key that differs from the checkpoint's.

    Raises InputError if the checkpoint is of another model than `model`, or if its optimizer state does not fit the
    job.
    """
    manifest = checkpoint.manifest
    differences = list(describe_model_changes(manifest.model, model))
    if differences:
        raise InputError(
            f"{checkpoint.folder} holds another model: {'; '.join(differences)}. Use another --output, or "
            "--set checkpoint.resume=false to set it aside and start again."
        )
    require_compatible_optimizer(checkpoint, job)

    note(f"resuming from {checkpoint.folder}, after update {manifest.step}")
    if job.ema and not checkpoint.has_average:
        note("the checkpoint has no average: it starts from the present weights")

    for change in _describe_job_changes(manifest.job, job, inherited):
        note(f"changed on resume: {change}")


def _describe_job_changes(stored_job: StoredJob, job: Job, inherited: InheritedSettings) -> Iterator[str]:
    """Yield a clause for each job key that the user has changed since `stored_job` was checkpointed."""
    before = _flatten_for_comparison(stored_job)
    now = _flatten_for_comparison(job.model_dump(mode="json"))
    for key in before | now:
        is_new_in_this_release = key not in before and not key.startswith(_OPEN_TABLES)
        if is_new_in_this_release or key in _UNREPORTED_KEYS or key in inherited.defaults:
            continue
        if before.get(key) != now.get(key):
            yield describe_change(key, before.get(key), now.get(key))


def _flatten_for_comparison(job: StoredJob) -> dict[str, object]:
    """Return a job's values by dotted key, in the form in which a change of them is shown."""
    # Checkpoint format 1 recorded all of [env], which may contain secrets that must not be printed.
    settings: dict[str, object] = dict(flatten_to_dotted_keys(job | {"env": platform_variables(job["env"])}))

    paths = []
    for entry in job["data"]["path"]:
        paths.append({key: value for key, value in entry.items() if value is not None})
    settings["data.path"] = paths
    return settings


def require_compatible_optimizer(checkpoint: Checkpoint, job: Job) -> None:
    """Raise InputError unless the job's optimizer can load the checkpoint's optimizer state.

    The kind of optimizer must match. AdamW's state is stored by parameter, and can be resharded. Any other state is
    stored by pipeline stage, so the job must also have the same stages.
    """
    stored_kind = checkpoint.manifest.optimizer
    if stored_kind != state_kind(job):
        raise InputError(
            f"{checkpoint.folder} holds the state of {stored_kind}, but the job's is {state_kind(job)}. "
            f"{_OTHER_OPTIMIZER_ADVICE}"
        )

    if job.optimizer.name in ADAMW_OPTIMIZERS or checkpoint.stages == job.parallel.pp == 1:
        return
    stored_partition = checkpoint.manifest.job["parallel"]["partition"]
    if checkpoint.stages != job.parallel.pp or stored_partition != job.parallel.partition:
        raise InputError(
            f"the state of {stored_kind} cannot be resharded over other pipeline stages. Use parallel.pp = "
            f'{checkpoint.stages} and parallel.partition = "{stored_partition}", as {checkpoint.folder} did. '
            f"{_OTHER_OPTIMIZER_ADVICE}"
        )


def require_same_samples(checkpoint: Checkpoint, job: Job, inherited: InheritedSettings) -> None:
    """Raise InputError if the samples differ from a format 1 checkpoint's, although the data settings are the same.

    Call this only once the samples are known to differ. The change is accepted if the user has changed a data key, the
    seed or the batch, or has stated `data.file_rules`. Otherwise this release may be reading the files differently,
    which cannot be checked, because format 1 does not record which files were read.
    """
    manifest = checkpoint.manifest
    if manifest.format_version > 1 or "data.file_rules" not in inherited.defaults:
        return

    before = _select_sample_settings(manifest.job)
    now = _select_sample_settings(job.model_dump(mode="json"))
    if any(before[key] != now.get(key) for key in before if key not in inherited.defaults):
        return
    raise InputError(
        f"the samples are not those that {checkpoint.folder} was trained on: a file has changed, or this release "
        "reads one in another way. `xb check` lists what is read. To go on with that, use --set data.file_rules=1, "
        "or --set data.file_rules=2 to choose the files as a new run does."
    )


def _select_sample_settings(job: StoredJob) -> dict[str, object]:
    """Return the settings that determine the samples and their order. Paths are reduced to their file names."""
    settings: dict[str, object] = {
        key: value for key, value in flatten_to_dotted_keys(job).items() if key.startswith(_SAMPLE_KEYS)
    }
    for key in _DATA_LOCATIONS:
        if settings.get(key):
            settings[key] = Path(str(settings[key])).name

    settings["data.path"] = [
        (Path(entry["path"]).name, entry.get("weight"), entry.get("repeats")) for entry in job["data"]["path"]
    ]
    settings["data.cache"] = None
    return settings


def choose_start_position(checkpoint: Checkpoint, *, is_same_data: bool, is_own: bool) -> Position:
    """Return the update and the sample count at which training continues.

    Both are the checkpoint's, except that the sample count is 0 for another run's checkpoint with other data.

    Args:
        checkpoint: The checkpoint to resume.
        is_same_data: Whether the job has the same samples as the checkpoint, in the same order.
        is_own: Whether the checkpoint is the run's own, and not another run's.
    """
    position = checkpoint.position
    if is_same_data:
        return position
    if is_own:
        note(f"the samples or their order have changed: going on from sample {position.samples:,} of the new order")
        return position
    note("the data is not the checkpoint's: reading it from its start, and counting epochs from here")
    return Position(step=position.step, samples=0)

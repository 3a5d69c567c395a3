"""Build the immutable plan of a run. All downloads and input checks happen here, before a worker takes a device.

`plan_setup` prepares the data and fetches the weights, and returns a `Setup`. `plan_run` then inspects the run's folder
and returns a `RunPlan`, which adds the checkpoint to resume and the last update. Every worker gets that plan.
"""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.data import builtin
from xbackend.data.reader import load_reader, prepare_data
from xbackend.data.samples import PreparedData
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, fetch_and_inspect_weights, fetch_weights
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.folder_checks import require_usable_folder
from xbackend.rundir.manifest import (
    FORMAT_VERSION,
    Checkpoint,
    DamagedCheckpointError,
    InheritedSettings,
    ModelRecord,
    Position,
    record_model,
)
from xbackend.rundir.model_changes import describe_reference_changes
from xbackend.rundir.resume import check_resume, choose_start_position, find_resume, require_same_samples

#: How many of the first training samples go into the digest of the data's order.
_DIGESTED_SAMPLES = 16


@dataclass(frozen=True)
class Setup:
    """What a worker needs to make the job's first update. `xb train` and `xb verify` both start from one."""

    #: The job, with its engine, devices and batch size filled in, every path absolute, and secrets removed.
    job: Job
    platform: str
    emulate: bool
    model: ResolvedModel
    #: The folder or file of the pretrained weights, or None for random ones.
    weights: Path | None
    #: Whether to randomize weights that normally start at a constant, such as biases. Constants could hide a sharding
    #: bug from a test run.
    no_zeros: bool
    data: PreparedData
    samples_per_epoch: int
    #: A digest of the number of training samples and of the first few, which shows a change in their order.
    data_digest: str
    #: A digest of every byte of the training data.
    data_fingerprint: str
    #: The settings that the run's checkpoints store, so that a resumed run keeps them.
    inherited_settings: InheritedSettings = field(default_factory=InheritedSettings)


@dataclass(frozen=True)
class RunPlan:
    """Everything that a worker needs for a run: the setup, the folder, and the updates at which it starts and ends."""

    setup: Setup
    #: Whether this is a toy run (`--rehearse`).
    rehearsal: bool
    #: How the run's checkpoints describe its model.
    record: ModelRecord
    folder: RunFolder
    #: The checkpoint to resume, or None to start from the beginning.
    resume: Checkpoint | None
    #: Whether `resume` is this folder's own checkpoint, and not another run's.
    resumes_in_place: bool
    #: The updates and samples that are already done when the run starts.
    start: Position
    #: The number of the run's last update.
    steps: int
    #: The checkpoints that are newer than `resume`, and are skipped because they are damaged.
    damaged: tuple[DamagedCheckpointError, ...] = ()
    profile: bool = False
    #: When to stop and save, as `time.time()` counts.
    deadline: float | None = None

    @property
    def final_sample_count(self) -> int:
        """The number of samples that the run will have drawn after its last update."""
        remaining_steps = max(self.steps - self.start.step, 0)
        return self.start.samples + remaining_steps * self.setup.job.global_batch_size


@dataclass(frozen=True, kw_only=True)
class EvaluationPlan:
    """Everything that a worker of `xb eval` needs."""

    setup: Setup
    #: How the run's checkpoints describe its model.
    record: ModelRecord
    #: The checkpoint to evaluate, or None for the job's starting weights.
    checkpoint: Checkpoint | None
    #: Whether a newer checkpoint may take the place of `checkpoint`, if the run deletes that before it has been read.
    wants_newest: bool


def plan_setup(
    file: JobFile,
    model: ResolvedModel,
    platform: str,
    emulate: bool,
    *,
    no_zeros: bool,
    inherited_settings: InheritedSettings | None = None,
) -> Setup:
    """Prepare the data and fetch the weights. The job's engine, devices and batch size must be filled in."""
    job = file.job
    reader = load_reader(model)
    data = prepare_data(reader, file, model)
    reader.require_models(job, model)
    # This reads the first samples, so data that another tokenizer made fails here, before weights are downloaded.
    data_digest = data.digest(job, _DIGESTED_SAMPLES)

    model = fetch_and_inspect_weights(file, model)
    weights = None
    if model.pretrained and model.location:
        weights = fetch_weights(model.family, model.location)
        for text in reader.find_weight_warnings(file, model, weights):
            note(f"warning: {text}")

    return Setup(
        job=_make_self_contained(file, model),
        platform=platform,
        emulate=emulate,
        model=model,
        weights=weights,
        no_zeros=no_zeros,
        data=data,
        samples_per_epoch=len(data.splits(job).train),
        data_digest=data_digest,
        data_fingerprint=data.fingerprint(job),
        inherited_settings=inherited_settings or InheritedSettings(),
    )


def plan_run(
    setup: Setup,
    *,
    rehearsal: bool,
    damaged: tuple[DamagedCheckpointError, ...] = (),
    profile: bool = False,
    deadline: float | None = None,
) -> RunPlan:
    """Inspect the run's folder, and decide which checkpoint to resume and at which update to end.

    Args:
        setup: The result of `plan_setup`.
        rehearsal: Whether this is a toy run (`--rehearse`).
        damaged: Checkpoints that are already known to be unusable, and are skipped.
        profile: Whether the workers trace some updates.
        deadline: The `time.time()` at which to save and stop, or None for no time limit.

    Raises:
        InputError: If the folder cannot be used, or its checkpoint does not match the job.
    """
    job = setup.job
    folder = RunFolder(Path(str(job.output.dir)))
    require_usable_folder(folder, rehearsal=rehearsal)
    record = record_setup_model(setup, FORMAT_VERSION)

    own_checkpoints = None if folder.is_rehearsal else folder.checkpoints
    resume_point = find_resume(job, own_checkpoints, damaged)
    resume = resume_point.checkpoint
    in_place = resume is not None and resume.folder.parent == folder.checkpoints
    start = Position()
    if resume:
        start = _find_resume_position(setup, resume, record, in_place=in_place)

    steps = _find_last_step(setup, start)
    epochs = (start.samples + (steps - start.step) * job.global_batch_size) / setup.samples_per_epoch
    note(f"{setup.samples_per_epoch:,} training samples: the run is {epochs:.3g} epochs")

    return RunPlan(
        setup=setup,
        rehearsal=rehearsal,
        record=record,
        folder=folder,
        resume=resume,
        resumes_in_place=in_place,
        start=start,
        steps=steps,
        damaged=resume_point.damaged,
        profile=profile,
        deadline=deadline,
    )


def plan_without_checkpoint(plan: RunPlan, damage: DamagedCheckpointError) -> RunPlan:
    """Plan the run again from an older checkpoint, because loading `plan.resume` has failed with `damage`.

    If that checkpoint belongs to another run, the user chose it explicitly, so `damage` is raised instead.
    """
    if not plan.resumes_in_place:
        raise damage
    return plan_run(
        plan.setup,
        rehearsal=plan.rehearsal,
        damaged=(*plan.damaged, damage),
        profile=plan.profile,
        deadline=plan.deadline,
    )


def record_setup_model(setup: Setup, format_version: int) -> ModelRecord:
    """Describe the model as a checkpoint of `format_version` does. The formats fingerprint weights differently."""
    return record_model(
        setup.model, setup.weights, seed=setup.job.train.seed, no_zeros=setup.no_zeros, format_version=format_version
    )


def _find_resume_position(setup: Setup, resume: Checkpoint, record: ModelRecord, *, in_place: bool) -> Position:
    """Return the position from which the run resumes. Raises InputError if the checkpoint does not match the job.

    `in_place` is true if the checkpoint is in the run's own folder.
    """
    manifest = resume.manifest
    if manifest.format_version != FORMAT_VERSION:
        record = record_setup_model(setup, manifest.format_version)
    require_same_reference(setup, resume, record)
    check_resume(resume, setup.job, record, setup.inherited_settings)

    is_same_data = manifest.has_data(digest=setup.data_digest, fingerprint=setup.data_fingerprint)
    if in_place and not is_same_data:
        require_same_samples(resume, setup.job, setup.inherited_settings)

    start = choose_start_position(resume, is_same_data=is_same_data, is_own=in_place)
    return replace(start, samples=setup.data.aligned(setup.job, start.samples))


def _find_last_step(setup: Setup, start: Position) -> int:
    """Return the update at which the first of the job's limits, in steps or in epochs, is reached."""
    train = setup.job.train
    last_steps = []
    if train.steps:
        last_steps.append(train.steps)
    for epochs in (train.epochs, train.max_epochs):
        if epochs:
            remaining_samples = epochs * setup.samples_per_epoch - start.samples
            # Without the rounding, 0.1 epochs of 30 samples would be slightly more than 3, and cost one more update.
            remaining_updates = round(remaining_samples / setup.job.global_batch_size, 9)
            last_steps.append(start.step + math.ceil(remaining_updates))
    return min(last_steps)


def _make_self_contained(file: JobFile, model: ResolvedModel) -> Job:
    """Return the job in the form that workers get and checkpoints store.

    Its paths are absolute, the resolved model and LoRA settings are written out, and secrets are removed from `[env]`.
    """
    job = file.job.without_secrets()

    def absolute(path: str | None) -> str | None:
        if path is None or path.startswith(builtin.PREFIX):
            return path
        return str(file.path(path))

    def absolute_if_local(name: str | None) -> str | None:
        """Make `name` absolute if that path exists. Otherwise it is a hub name or a built-in name, and is kept."""
        if name and file.path(name).exists():
            return absolute(name)
        return name

    if job.lora and model.lora:
        job = job.with_values(
            lora={
                "rank": model.lora.rank,
                "alpha": model.lora.alpha,
                "rslora": model.lora.rslora,
                "adapter": absolute_if_local(job.lora.adapter),
            }
        )

    return job.with_values(
        model={
            "family": model.family.name,
            "source": model.source or job.model.source,
            "components": {name: model.components[name] for name in job.model.components},
            "init": "pretrained" if model.pretrained else "random",
        },
        data={
            "path": [entry.model_copy(update={"path": absolute(entry.path)}) for entry in job.data.path or ()],
            "tokenizer": absolute_if_local(job.data.tokenizer),
            "chat_template": absolute_if_local(job.data.chat_template),
            "cache": absolute(job.data.cache),
            "captions": absolute(job.data.captions),
            "images": absolute(job.data.images),
            "folder": absolute(job.data.folder),
        },
        train={"objective": model.task.name},
        cluster={"hardware": absolute_if_local(job.cluster.hardware)},
        eval={"path": absolute(job.eval.path), "captions": absolute(job.eval.captions)},
        sample={"images": [absolute(image) for image in job.sample.images]},
        checkpoint={"start_from": absolute(job.checkpoint.start_from)},
        output={"dir": str(file.path(file.output))},
    )


def require_same_reference(setup: Setup, checkpoint: Checkpoint, record: ModelRecord) -> None:
    """Raise InputError if a task such as DPO would compare the checkpoint with another model than its run began with.

    `record` describes the job's model. After another task's run, the reference would lack all that it taught.
    """
    task = setup.model.task
    if not task.compares_with_starting_model:
        return

    earlier_task = checkpoint.manifest.resolved_model().task
    if earlier_task.name != task.name:
        raise InputError(
            f"{checkpoint.folder} was trained with {earlier_task.name}, and a {task.name} run must begin at its own "
            "reference model. Run `xb export` on it, name the export as lora.adapter or model.source, and train into "
            "another --output without checkpoint.start_from."
        )

    differences = list(describe_reference_changes(checkpoint.manifest.model, record))
    if differences:
        raise InputError(
            f"{checkpoint.folder} was trained against another reference model: {'; '.join(differences)}. "
            "Undo that change, or use another --output."
        )

"""`xb eval`: resolve the job as `xb train` does, choose a checkpoint, and have the workers evaluate it.

Nothing here writes to the run's folder or takes its lock, so the run may be training meanwhile.
"""

from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.diffusion_tables import SampleSettings
from xbackend.job.file import JobFile
from xbackend.job.optimizer import AVERAGING_OPTIMIZERS
from xbackend.job.schema import Job
from xbackend.launch.options import LaunchOptions
from xbackend.launch.resolve import resolve_job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.rundir.checkpoints import find_checkpoint, list_saved_checkpoints
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.inherited import with_inherited_settings
from xbackend.rundir.manifest import FORMAT_VERSION, Checkpoint
from xbackend.rundir.metrics import Metrics
from xbackend.rundir.model_changes import describe_model_changes, describe_scale_changes
from xbackend.rundir.resume import require_compatible_optimizer
from xbackend.runplan import EvaluationPlan, Setup, plan_setup, record_setup_model, require_same_reference

_WORKER = "xbackend.training.evaluation_worker:run_evaluation"


def evaluate(file: JobFile, options: LaunchOptions, *, step: int | None) -> Metrics | None:
    """Return the validation metrics of the checkpoint of update `step`, or with None of the run's newest.

    Under a launcher, the first rank returns the metrics and the others return None.
    """
    # `checkpoint.resume = false` says how training starts, and must not hide the checkpoints that it has since saved.
    file = replace(file, job=file.job.with_values(checkpoint={"resume": True}))
    file, inherited_settings = with_inherited_settings(file)

    nodes = file.job.cluster.nodes
    if nodes > 1 and launcher_rank_info() is None:
        note(f"evaluating on this machine alone, not on {nodes} nodes")
        file = replace(file, job=file.job.with_values(cluster={"nodes": 1}))

    resolved = resolve_job(file, options, worker=_WORKER, simplify=_without_results)
    setup = plan_setup(
        resolved.file,
        resolved.model,
        options.platform.name,
        options.emulate,
        no_zeros=False,
        inherited_settings=inherited_settings,
    )
    _require_validation_data(setup)

    checkpoint = _choose_checkpoint(resolved.file, step)
    if checkpoint:
        _require_usable_checkpoint(checkpoint, setup)

    is_own = checkpoint is not None and checkpoint.folder.parent == _run_folder(resolved.file).checkpoints
    plan = EvaluationPlan(
        setup=setup,
        record=record_setup_model(setup, FORMAT_VERSION),
        checkpoint=checkpoint,
        wants_newest=is_own and step is None,
    )
    metrics: Metrics = resolved.machine.run(setup.job.world_size, plan)
    return metrics if resolved.machine.is_first_rank else None


def _without_results(job: Job) -> Job:
    """Turn off the moving average, exports and samples, which would cost memory or need more models."""
    return job.model_copy(update={"ema": None, "export": None, "sample": SampleSettings()})


def _require_validation_data(setup: Setup) -> None:
    if not setup.data.splits(setup.job).validation:
        raise InputError(
            "the job has no validation data. Name files that the run has not trained on, with --set eval.path=PATH, "
            "or hold out a share of the data before training, with data.split = [98, 2]."
        )


def _run_folder(file: JobFile) -> RunFolder:
    return RunFolder(file.path(file.output))


def _choose_checkpoint(file: JobFile, step: int | None) -> Checkpoint | None:
    """Return the run's own checkpoint, or else that of `checkpoint.start_from`, or None for the job's initial weights.

    The workers verify the checksums later, in parallel.
    """
    folder = _run_folder(file)
    if folder.is_rehearsal:
        raise InputError(f"{folder.path} holds a rehearsal, whose toy model is not the job's. Use another --output.")
    if step is not None or list_saved_checkpoints(folder.checkpoints):
        return find_checkpoint(folder.path, step, verify=False)

    note(f"{folder.path} has no checkpoint: evaluating the model that the job starts from")
    start_from = file.job.checkpoint.start_from
    if start_from is None:
        return None
    return find_checkpoint(file.path(start_from), verify=False)


def _require_usable_checkpoint(checkpoint: Checkpoint, setup: Setup) -> None:
    """Raise InputError if the checkpoint is not of the job's model, or if its model cannot be loaded in this layout."""
    manifest = checkpoint.manifest
    record = record_setup_model(setup, manifest.format_version)
    differences = [*describe_model_changes(manifest.model, record), *describe_scale_changes(manifest.model, record)]
    if differences:
        raise InputError(
            f"{checkpoint.folder} holds another model: {'; '.join(differences)}. "
            "Name the job that trained it, or use another --output."
        )
    require_same_reference(setup, checkpoint, record)

    # Only a schedule-free optimizer's state is loaded, since the model to evaluate follows from that state.
    if manifest.job["optimizer"]["name"] in AVERAGING_OPTIMIZERS:
        require_compatible_optimizer(checkpoint, setup.job)

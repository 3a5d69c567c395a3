"""The entry point of a training worker: `run_worker` sets up one rank, trains, and returns the run's outcome.

The `RunPlan` is made before the workers start. `plan.resume` is the checkpoint to load, or None for a new run. The
`Watchdog` ends a worker that makes no progress. `LongWork` runs slow steps, such as loading data, without tripping the
watchdog or the collective timeout.
"""

import functools

from xbackend.backend import Backend
from xbackend.checkpoint.state import restore
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.faults.long_work import LongWork
from xbackend.faults.outcome import Outcome, abort_worker
from xbackend.faults.stopping import StopRequest
from xbackend.faults.watchdog import Watchdog
from xbackend.messages import note
from xbackend.modeling.loading import load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.events import record_event
from xbackend.rundir.folder_checks import require_movable_checkpoints
from xbackend.rundir.metrics import Metrics
from xbackend.rundir.start import begin_run
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.agreement import agree_on_start, require_shared_folder
from xbackend.training.finite import NonFiniteGuard
from xbackend.training.loop import Trainer
from xbackend.training.peak import find_peak_flops
from xbackend.training.post_step import PostStepActions, find_missing_results
from xbackend.training.profile import Profiler
from xbackend.training.reporting import open_reporting
from xbackend.training.score_cache import StartingScores
from xbackend.training.setup import load_data, load_engine
from xbackend.training.starting_model import load_starting_model


def run_worker(rank_info: RankInfo, plan: RunPlan) -> Outcome:
    """Take a device, agree with the other ranks on where the run starts, and train from there."""
    job = plan.setup.job
    folder = plan.folder
    with backend_spec(plan.setup.platform).load(job.backend, plan.setup.emulate) as backend:
        backend.start(rank_info)
        # From here on the folder is known to be this run's, since rank 0 has claimed it.
        require_shared_folder(folder.path, backend)

        end_stalled_worker = functools.partial(abort_worker, folder)
        with Watchdog(folder.ranks, rank_info, job.backend.timeout_seconds, end_stalled_worker) as watchdog:
            plan = agree_on_start(plan, backend, LongWork(backend, watchdog))
            if _is_finished(plan, backend):
                message = _explain_nothing_to_train(plan)
                if _have_export_settings_changed(plan):
                    message += " Its export stays as it was written: `xb export` writes one with other settings."
                return Outcome(plan.start.step, message, should_record_event=False)
            return _train(plan, backend, watchdog)


def _is_finished(plan: RunPlan, backend: Backend) -> bool:
    """Return whether the run has all its updates, and every rank sees its last export and samples."""
    if plan.start.step < plan.steps:
        return False
    missing = find_missing_results(plan)
    (is_missing_anywhere,) = backend.max_over_ranks(missing.export or missing.samples)
    return not is_missing_anywhere


def _train(plan: RunPlan, backend: Backend, watchdog: Watchdog) -> Outcome:
    """Load the data and the model, prepare the run folder, and run the training loop.

    `begin_run` changes the folder only after everything has loaded, so a failure to load leaves the folder intact.
    """
    setup = plan.setup
    job = setup.job
    folder = plan.folder
    # A run that starts from another run's checkpoint treats its own folder as a new run does.
    resumed_step = plan.start.step if plan.resumes_in_place else None
    damaged_folders = [damage.folder for damage in plan.damaged]

    long_work = LongWork(backend, watchdog)
    long_work.on_first_rank(
        lambda: require_movable_checkpoints(folder, job, resumed_step=resumed_step, damaged=damaged_folders)
    )

    family = load_family(setup.model, job.train.precision)
    splits = long_work.run(lambda: load_data(setup, family, backend))
    scores = StartingScores(
        setup, plan.record, family=family, backend=backend, splits=splits, training_samples=plan.final_sample_count
    )
    engine = load_engine(setup, family, backend)
    _fill_engine(engine, plan, family=family, scores=scores, long_work=long_work)
    actions = PostStepActions(plan, family=family, engine=engine, backend=backend, watchdog=watchdog)
    trainer = _build_trainer(plan, family=family, backend=backend, engine=engine, scores=scores, watchdog=watchdog)
    backend.release_memory()

    stop = StopRequest(
        plan.deadline, timeout_seconds=job.backend.timeout_seconds, listens_to_script=backend.local_rank == 0
    )
    long_work.on_first_rank(
        lambda: begin_run(
            folder,
            job,
            rehearsal=plan.rehearsal,
            resumed_step=resumed_step,
            damaged=damaged_folders,
            has_updates=plan.start.step < plan.steps,
        )
    )
    with open_reporting(plan, backend) as report, actions:
        watchdog.report_step(plan.start.step)
        actions.before_training()
        after_update = functools.partial(actions.after_update, stop=stop)
        last_metrics = trainer.train(plan.start, plan.steps, report, after_update)
    return _build_outcome(plan, last_metrics, actions.stopped_by)


def _build_trainer(
    plan: RunPlan, *, family: Family, backend: Backend, engine: Engine, scores: StartingScores, watchdog: Watchdog
) -> Trainer:
    """Return this rank's training loop, with its profiler and its check for non-finite updates."""
    job = plan.setup.job
    splits = scores.splits
    remaining_steps = range(plan.start.step + 1, plan.steps + 1)
    profile_folder = plan.folder.profiles if plan.profile else None
    on_skip = functools.partial(_record_skip, plan, backend)
    return Trainer(
        job=job,
        family=family,
        backend=backend,
        engine=engine,
        splits=splits,
        # Only the first rank reports MFU, and finding the peak can take a measurement.
        peak_flops=find_peak_flops(plan.setup, backend) if backend.rank == 0 else 1,
        profiler=Profiler(backend, profile_folder, remaining_steps),
        guard=NonFiniteGuard(job, engine=engine, backend=backend, dataset=splits.train, on_skip=on_skip),
        report_progress=watchdog.report_step,
        startup_metrics=scores.metrics,
    )


def _fill_engine(engine: Engine, plan: RunPlan, *, family: Family, scores: StartingScores, long_work: LongWork) -> None:
    """Fill the engine with the job's starting weights or with the checkpoint's state."""
    load_starting_model(
        engine,
        plan.setup,
        family=family,
        scores=scores,
        has_checkpoint=plan.resume is not None,
        report_progress=long_work.report_progress,
    )
    if plan.resume is None:
        engine.start_average()
        return
    restore(plan.resume, engine, plan.setup.job)
    engine.weights_changed()


def _record_skip(plan: RunPlan, backend: Backend, step: int, text: str) -> None:
    """On rank 0, print and log that an update was skipped because it was not finite."""
    if backend.rank == 0:
        note(text)
        record_event(plan.folder.events, "skip", step, text)


def _build_outcome(plan: RunPlan, last_metrics: Metrics, stopped_by: str | None) -> Outcome:
    """Return the final message of a run that finished or was stopped. `last_metrics` is empty if it made no update."""
    if not last_metrics:
        return Outcome(plan.start.step, _explain_nothing_to_train(plan))

    step = int(last_metrics["step"] or 0)
    if stopped_by:
        return Outcome(step, f"Saved update {step} of {plan.steps} in {plan.folder.path}.", stopped_by)

    losses = f"loss {last_metrics['loss']:.4f}"
    if "eval_loss" in last_metrics:
        losses += f", validation loss {last_metrics['eval_loss']:.4f}"
    verb = "Rehearsed" if plan.rehearsal else "Trained"
    return Outcome(step, f"{verb} {plan.steps} updates: {losses}. Output in {plan.folder.path}")


def _explain_nothing_to_train(plan: RunPlan) -> str:
    subject = plan.resume.folder if plan.resume else "the run"
    advice = "Raise train.steps or train.epochs to go on"
    if plan.resumes_in_place:
        advice += ", or use --set checkpoint.resume=false to start again"
    return f"Nothing to train: {subject} has {plan.start.step} updates already. {advice}."


def _have_export_settings_changed(plan: RunPlan) -> bool:
    """Return whether the job's `[export]` table differs from the one in the run's own last checkpoint."""
    settings = plan.setup.job.export
    if not (settings and plan.resumes_in_place and plan.resume):
        return False
    return bool(settings.model_dump(mode="json") != plan.resume.manifest.job.get("export"))

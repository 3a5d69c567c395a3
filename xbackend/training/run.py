"""What one worker does, from a planned run to its last update."""

import functools

from xbackend.backend import Backend
from xbackend.checkpoint.state import restore
from xbackend.engines.base import Engine
from xbackend.family import Family
from xbackend.faults.long_work import LongWork
from xbackend.faults.outcome import Outcome, abandon
from xbackend.faults.stopping import StopRequest
from xbackend.faults.watchdog import Watchdog
from xbackend.messages import note
from xbackend.modeling.loading import fill_start, load_family
from xbackend.ranks import RankInfo
from xbackend.rundir.events import record_event
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.agreement import agreed_start, require_one_folder
from xbackend.training.finite import FiniteGuard
from xbackend.training.loop import Trainer
from xbackend.training.peak import peak_flops
from xbackend.training.post_step import PostStepActions, is_owed
from xbackend.training.profile import Profiler
from xbackend.training.reporting import reporting
from xbackend.training.setup import load_data, load_engine


def run_worker(rank_info: RankInfo, plan: RunPlan) -> Outcome:
    setup, job, folder = plan.setup, plan.setup.job, plan.folder
    with backend_spec(setup.platform).load(job.backend, setup.emulate) as backend:
        backend.start(rank_info)
        # From here on the folder is known to be this run's, since rank 0 has claimed it.
        require_one_folder(folder.path, backend)
        with Watchdog(
            folder.ranks, rank_info, job.backend.timeout_seconds, functools.partial(abandon, folder)
        ) as watchdog:
            plan = agreed_start(plan, backend, LongWork(backend, watchdog))
            if plan.start.step >= plan.steps and not any(backend.max_over_ranks(is_owed(plan))):
                return Outcome(plan.start.step, _nothing_to_train(plan) + _kept_export(plan), is_event=False)
            return _train(plan, backend, watchdog)


def _train(plan: RunPlan, backend: Backend, watchdog: Watchdog) -> Outcome:
    setup, job, folder = plan.setup, plan.setup.job, plan.folder
    resumed_step = plan.start.step if plan.in_place else None
    damaged = [damage.folder for damage in plan.damaged]
    long_work = LongWork(backend, watchdog)
    long_work.on_first_rank(functools.partial(folder.require_movable_checkpoints, job, resumed_step, damaged))
    family = load_family(setup.model, job.train.precision)
    splits = long_work.run(functools.partial(load_data, setup, family, backend))
    engine = _filled_engine(plan, family, backend)
    aftermath = PostStepActions(plan, family, engine, backend, watchdog)
    peak = peak_flops(setup, backend) if backend.rank == 0 else 1
    steps = range(plan.start.step + 1, plan.steps + 1)
    profiler = Profiler(backend, folder.profiles if plan.profile else None, steps)

    def skipped(step: int, text: str) -> None:
        if backend.rank == 0:
            note(text)
            record_event(folder.events, "skip", step, text)

    guard = FiniteGuard(job, engine, backend, splits.train, skipped)
    trainer = Trainer(job, family, backend, engine, splits, peak, profiler, guard, watchdog.at)
    backend.release_memory()
    stop = StopRequest(
        plan.deadline, timeout_seconds=job.backend.timeout_seconds, listens_to_script=backend.local_rank == 0
    )
    begin = functools.partial(folder.begin, job, plan.rehearsal, resumed_step, damaged, has_updates=bool(steps))
    long_work.on_first_rank(begin)
    with reporting(plan, backend) as report, aftermath:
        watchdog.at(plan.start.step)
        aftermath.before_training(stop)
        last = trainer.train(plan.start, plan.steps, report, aftermath.after_update)
    if not last:
        return Outcome(plan.start.step, _nothing_to_train(plan))
    step = int(last["step"] or 0)
    if aftermath.stopped_by:
        return Outcome(step, f"Saved update {step} of {plan.steps} in {folder.path}.", aftermath.stopped_by)
    validation = f", validation loss {last['eval_loss']:.4f}" if "eval_loss" in last else ""
    verb = "Rehearsed" if plan.rehearsal else "Trained"
    return Outcome(step, f"{verb} {plan.steps} updates: loss {last['loss']:.4f}{validation}. Output in {folder.path}")


def _filled_engine(plan: RunPlan, family: Family, backend: Backend) -> Engine:
    setup = plan.setup
    engine = load_engine(setup, family, backend)
    if plan.resume is None:
        fill_start(engine.pieces("weight"), setup, family)
        engine.start_average()
    else:
        restore(plan.resume, engine, setup.job)
        if setup.model.lora:
            fill_start((piece for piece in engine.pieces("weight") if piece.is_frozen), setup, family)
    engine.weights_changed()
    return engine


def _nothing_to_train(plan: RunPlan) -> str:
    return (
        f"Nothing to train: {plan.resume.folder if plan.resume else 'the run'} has {plan.start.step} updates already. "
        "Raise train.steps or train.epochs to go on"
        f"{', or use --set checkpoint.resume=false to start again' * plan.in_place}."
    )


def _kept_export(plan: RunPlan) -> str:
    """A sentence for a finished run whose job now asks for another export than the one that it has."""
    settings = plan.setup.job.export
    if not (settings and plan.in_place and plan.resume):
        return ""
    if settings.model_dump(mode="json") == plan.resume.manifest.job.get("export"):
        return ""
    return " Its export stays as it was written: `xb export` writes one with other settings."

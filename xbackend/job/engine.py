"""Choosing a job's engine, refusing what that cannot run, and naming the layout that it runs."""

from xbackend.errors import InputError
from xbackend.job.engine_spec import EngineSpec, engine_names, engine_spec
from xbackend.job.optimizer import settle_optimizer
from xbackend.job.schema import Job, Parallel
from xbackend.messages import note


def choose_engine(job: Job) -> Job:
    """Return the job with an engine that can run it, and without the speed options that this engine does not have.

    Raises InputError if the job's own engine cannot run it, or if none can.
    """
    job = settle_optimizer(job)
    # By engine, in order of preference: the job's settings that it cannot run, or "" if it can run them all.
    lacking = {name: " or ".join(engine_spec(name).lacks(job)) for name in engine_names()}
    able = [name for name, settings in lacking.items() if not settings]
    if not able:
        reasons = "; ".join(f"{name} cannot run {settings}" for name, settings in lacking.items())
        raise InputError(f"no engine can run this job: {reasons}. Give up one of these.")

    engine = job.parallel.engine
    if engine is None:
        engine = able[0]
        _note_choice(engine, lacking)
        job = job.with_values(parallel={"engine": engine})
    elif engine not in able:
        others = " or ".join(f'"{other}"' for other in able)
        raise InputError(f"the {engine} engine cannot run {lacking[engine]}. Use parallel.engine = {others}.")

    spec = engine_spec(engine)
    job = _drop_ignored_settings(job, spec)
    return spec.adjust(job)


def _note_choice(chosen: str, lacking: dict[str, str]) -> None:
    """Say which engine the job gets, and why each more preferred one was passed over."""
    message = f"parallel.engine is not set: using {chosen}"
    for name, settings in lacking.items():
        if name == chosen:
            break
        message += f"; {name} cannot run {settings}"
    note(message)


def _drop_ignored_settings(job: Job, spec: EngineSpec) -> Job:
    """Reset, with a note, the keys of `[parallel]` that mean nothing to the engine."""
    defaults = Parallel()
    for key in spec.ignores:
        default = getattr(defaults, key)
        if getattr(job.parallel, key) != default:
            note(f"dropped parallel.{key}: the {spec.name} engine has no such setting")
            job = job.with_values(parallel={key: default})
    return job


def degrees(job: Job) -> dict[str, int]:
    """Return the degree of each parallel axis, and the ZeRO stage, of a job whose devices are settled."""
    parallel = job.parallel
    return {"dp": job.dp, "tp": parallel.tp, "pp": parallel.pp, "cp": parallel.cp, "zero": parallel.zero}


def degrees_in_words(job: Job) -> str:
    """Return the layout as a user reads it, such as "dp 2, tp 4, pp 1, cp 1, zero 1"."""
    return ", ".join(f"{name} {degree}" for name, degree in degrees(job).items())

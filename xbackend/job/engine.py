"""Choosing a job's engine, refusing what that cannot run, and naming the layout that it runs."""

from xbackend.errors import InputError
from xbackend.job.engine_spec import engine_names, engine_spec
from xbackend.job.optimizer import settle_optimizer
from xbackend.job.schema import Job, Parallel
from xbackend.messages import note


def choose_engine(job: Job) -> Job:
    """The job with an engine that can run it, and without the speed options which that engine does not have."""
    job = settle_optimizer(job)
    lacking = {name: " or ".join(engine_spec(name).lacks(job)) for name in engine_names()}
    able, name = [name for name in engine_names() if not lacking[name]], job.parallel.engine
    if not able:
        reasons = "; ".join(f"{name} cannot run {lacking[name]}" for name in engine_names())
        raise InputError(f"no engine can run this job: {reasons}. Give up one of these.")
    if name is not None and name not in able:
        others = " or ".join(f'"{other}"' for other in able)
        raise InputError(f"the {name} engine cannot run {lacking[name]}. Use parallel.engine = {others}.")
    if name is None:
        passed_over = "".join(
            f"; {other} cannot run {lacking[other]}" for other in engine_names()[: engine_names().index(able[0])]
        )
        note(f"parallel.engine is not set: using {able[0]}{passed_over}")
        job = job.with_values(parallel={"engine": able[0]})
    spec = engine_spec(job.parallel.engine)
    for key in spec.ignores:
        if getattr(job.parallel, key) != (default := getattr(Parallel(), key)):
            note(f"dropped parallel.{key}: the {job.parallel.engine} engine has no such setting")
            job = job.with_values(parallel={key: default})
    return spec.adjust(job)


def degrees(job: Job) -> dict[str, int]:
    """Of a settled job's layout."""
    parallel = job.parallel
    return {"dp": job.dp, "tp": parallel.tp, "pp": parallel.pp, "cp": parallel.cp, "zero": parallel.zero}


def degrees_in_words(job: Job) -> str:
    return ", ".join(f"{name} {degree}" for name, degree in degrees(job).items())

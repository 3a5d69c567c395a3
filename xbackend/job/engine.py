"""Choose the engine (megatron, deepspeed, mesh or a plug-in) that runs a job's parallel training step."""

from xbackend.errors import InputError
from xbackend.job.engine_spec import EngineSpec, engine_names, engine_spec
from xbackend.job.optimizer import resolve_optimizer
from xbackend.job.schema import Job, Parallel
from xbackend.messages import note


def choose_engine(job: Job) -> Job:
    """Return the job with `parallel.engine` set, and adapted to that engine.

    A job that names no engine gets the most preferred one that supports all its settings. The optimizer's defaults are
    filled in, and speed options that the engine does not have are reset, with a note.

    Raises InputError if the named engine cannot run the job, or if no engine can.
    """
    job = resolve_optimizer(job)
    # The engines are in order of preference.
    unsupported_by_engine = {name: list(engine_spec(name).find_unsupported_settings(job)) for name in engine_names()}
    capable = [name for name, settings in unsupported_by_engine.items() if not settings]
    if not capable:
        reasons = "; ".join(_explain_rejection(name, settings) for name, settings in unsupported_by_engine.items())
        raise InputError(f"no engine can run this job: {reasons}. Remove one of these settings.")

    engine = job.parallel.engine
    if engine is None:
        engine = capable[0]
        _note_choice(engine, unsupported_by_engine)
        job = job.with_values(parallel={"engine": engine})
    elif engine not in capable:
        others = " or ".join(f'"{other}"' for other in capable)
        unsupported = " or ".join(unsupported_by_engine[engine])
        raise InputError(f"the {engine} engine cannot run {unsupported}. Use parallel.engine = {others}.")

    spec = engine_spec(engine)
    job = _drop_ignored_settings(job, spec)
    return spec.adjust(job)


def _explain_rejection(engine: str, unsupported_settings: list[str]) -> str:
    """Return text such as "mesh cannot run parallel.cp = 2 or memory.offload_optimizer"."""
    return f"{engine} cannot run {' or '.join(unsupported_settings)}"


def _note_choice(chosen: str, unsupported_by_engine: dict[str, list[str]]) -> None:
    """Print which engine the job gets, and why each more preferred one was rejected."""
    message = f"parallel.engine is not set: using {chosen}"
    for name, settings in unsupported_by_engine.items():
        if name == chosen:
            break
        message += f"; {_explain_rejection(name, settings)}"
    note(message)


def _drop_ignored_settings(job: Job, spec: EngineSpec) -> Job:
    """Reset the keys of `[parallel]` that the engine ignores to their defaults, and print a note for each."""
    defaults = Parallel()
    for key in spec.ignored_parallel_keys:
        default = getattr(defaults, key)
        if getattr(job.parallel, key) != default:
            note(f"dropped parallel.{key}: the {spec.name} engine has no such setting")
            job = job.with_values(parallel={key: default})
    return job


def parallel_degrees(job: Job) -> dict[str, int]:
    """Return the degree of each parallel axis, and the ZeRO stage. `cluster.devices_per_node` must be set.

    Expert parallelism is listed only where it is used, since most models have no experts.
    """
    parallel = job.parallel
    degrees = {"dp": job.dp, "tp": parallel.tp, "pp": parallel.pp, "cp": parallel.cp}
    if parallel.ep > 1:
        degrees["ep"] = parallel.ep
    return degrees | {"zero": parallel.zero}


def format_parallel_degrees(job: Job) -> str:
    """Return the layout as a user reads it, such as "dp 2, tp 4, pp 1, cp 1, zero 1"."""
    return ", ".join(f"{name} {degree}" for name, degree in parallel_degrees(job).items())

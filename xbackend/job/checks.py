"""Prepare a job for launch: fill in the values that it leaves open, and reject it if it cannot run."""

from xbackend.errors import InputError
from xbackend.job.engine import choose_engine
from xbackend.job.engine_spec import engine_spec
from xbackend.job.expert_problems import describe_balancing
from xbackend.job.layout_problems import (
    find_batch_problem,
    find_device_problems,
    find_model_problems,
    min_devices_per_node,
)
from xbackend.job.limits import MAX_BATCH, MAX_RANKS, LimitViolation
from xbackend.job.schema import Job
from xbackend.job.task_spec import find_task_spec
from xbackend.job.warnings import job_warnings
from xbackend.messages import note
from xbackend.spec.family import ModelSizes

#: The number of updates of a job that sets neither `train.steps` nor `train.epochs`.
DEFAULT_STEPS = 100


def resolve_layout(job: Job, sizes: ModelSizes | None, available: int | None = None, *, warn: bool = True) -> Job:
    """Return the job with its engine, devices per node, global batch size and length filled in.

    Speed options that do not apply to the layout are turned off. Each such change prints a note.

    Args:
        job: The job as it was loaded.
        sizes: The model's dimensions. With None, the checks that need them are skipped.
        available: The number of devices on this machine, or None if unknown. A job that does not set
            `cluster.devices_per_node` uses all of them, or with None the fewest that its layout needs.
        warn: Whether to print warnings about settings that are probably unintended, and the balancing loss's weight.

    Raises:
        InputError: If the job cannot run. The message has one line per problem.
    """
    job = choose_engine(job)
    job = _disable_inapplicable_options(job, sizes)
    devices = job.cluster.devices_per_node or available or min_devices_per_node(job)
    job = job.with_values(cluster={"devices_per_node": devices})
    _require_limits(job)

    problems = [*find_device_problems(job, available, sizes), *find_model_problems(job, sizes)]
    # The batch checks need the data-parallel degree, which exists only if the ranks divide into replicas.
    if job.world_size % job.parallel.ranks_per_replica == 0:
        batch_problem = find_batch_problem(job)
        if batch_problem:
            problems.append(batch_problem)
        else:
            job = with_global_batch(job)
            problems += engine_spec(job.parallel.engine).batch_problems(job)
    if problems:
        raise InputError("\n".join(problems))

    if not job.train.steps and not job.train.epochs:
        note(f"neither train.steps nor train.epochs is set: training for {DEFAULT_STEPS} updates")
        job = job.with_values(train={"steps": DEFAULT_STEPS})
    if warn:
        for text in (*job_warnings(job, sizes), *describe_balancing(job, sizes)):
            note(text)
    return job


def _require_limits(job: Job) -> None:
    """Refuse too many ranks or too large a batch. Each key is within its own limit, but their products may not be."""
    if job.world_size > MAX_RANKS:
        raise InputError(str(LimitViolation("cluster.nodes x devices_per_node", job.world_size, MAX_RANKS)))
    batch = with_global_batch(job).global_batch_size
    if batch > MAX_BATCH:
        factors = "train.micro_batch_size x accumulation_steps x data-parallel ranks"
        raise InputError(str(LimitViolation(factors, batch, MAX_BATCH)))


def with_global_batch(job: Job) -> Job:
    """Return the job with `train.global_batch_size` set and `train.accumulation_steps` cleared.

    If the job sets no global batch size, it is `micro_batch_size * accumulation_steps * dp`.
    """
    train = job.train
    batch = train.global_batch_size
    if not batch:
        micro_batches = train.accumulation_steps or 1
        batch = train.micro_batch_size * micro_batches * max(job.dp, 1)
    return job.with_values(train={"global_batch_size": batch, "accumulation_steps": None})


def require_no_unsettled_keys(job: Job, *, only: str | None = None) -> None:
    """Raise InputError if the job's `[unsettled]` table still has an open entry.

    `xb import` lists in that table each setting of another trainer's script that it could not translate, and the user
    must resolve them before training. If `only` is given, entries with any other key are ignored.
    """
    keys = job.unsettled_keys
    if only is not None:
        keys = [key for key in keys if key == only]
    if keys:
        reasons = "\n".join(f"unsettled.{key}: {job.unsettled[key]}" for key in keys)
        raise InputError(f"the job has settings that are unknown, or that would change its training:\n{reasons}")


def warn_if_real_layout_is_invalid(job: Job) -> None:
    """Print a note if the job's own device count or batch size is invalid.

    A rehearsal (`--rehearse`, the job at toy size) replaces both, so it could pass although the real job would fail.
    """
    if not job.cluster.devices_per_node:
        return
    problem = next(find_device_problems(job), None) or find_batch_problem(job)
    if problem:
        note(f"outside a rehearsal this job is refused: {problem}")


def _disable_inapplicable_options(job: Job, sizes: ModelSizes | None) -> Job:
    """Turn off, with a note, the options that change only speed and that the layout has no use for."""
    parallel = job.parallel
    task = find_task_spec(job, sizes)

    if parallel.sequence_parallel and parallel.tp == 1:
        note("dropped parallel.sequence_parallel: parallel.tp is 1")
        job = job.with_values(parallel={"sequence_parallel": False})
    elif parallel.sequence_parallel and not task.allows_sequence_parallel:
        note(f"dropped parallel.sequence_parallel: a {task.model_kind} model's sequence is split by parallel.cp alone")
        job = job.with_values(parallel={"sequence_parallel": False})

    if parallel.virtual_stages > 1 and parallel.pp == 1:
        note("dropped parallel.virtual_stages: parallel.pp is 1")
        job = job.with_values(parallel={"virtual_stages": 1})

    if parallel.overlap_param_gather and parallel.zero == 0:
        note("dropped parallel.overlap_param_gather: parallel.zero is 0")
        job = job.with_values(parallel={"overlap_param_gather": False})

    if job.memory.recompute_layers and job.memory.recompute == "none":
        note('dropped memory.recompute_layers: memory.recompute is "none"')
        job = job.with_values(memory={"recompute_layers": None})
    return job

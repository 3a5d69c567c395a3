"""Validate a job's parallel layout and batch size, and fill in the values that it leaves open, before any launch.

`settle_layout` is the entry point. A job is "settled" once its engine, device count, global batch size and length are
all filled in. A "replica" is one copy of the model, spread over `tp * pp * cp` ranks. `ModelSizes` holds the model's
dimensions, and is None where the model's config is not available.

The `[unsettled]` table is a separate matter. `xb import` lists there, with a reason, each setting of another trainer's
script that it could not translate. The user must resolve those entries before the job can train.
"""

import math
from collections.abc import Iterator

from xbackend.errors import InputError
from xbackend.job.divisors import divisors, nearest, nearest_multiples
from xbackend.job.engine import choose_engine
from xbackend.job.engine_spec import engine_spec
from xbackend.job.limits import MAX_BATCH, MAX_RANKS, Excess
from xbackend.job.schema import Job, Parallel
from xbackend.job.task_spec import task_of
from xbackend.job.warnings import job_warnings
from xbackend.messages import note
from xbackend.spec.family import ModelSizes

#: The number of updates of a job that sets neither `train.steps` nor `train.epochs`.
DEFAULT_STEPS = 100


def settle_layout(job: Job, sizes: ModelSizes | None, available: int | None = None, warn: bool = True) -> Job:
    """Return the job with its engine, devices per node, global batch size and length filled in.

    Speed options that do not apply to the layout are turned off. Each such change prints a note.

    Args:
        job: The job as it was loaded.
        sizes: The model's dimensions. With None, the checks that need them are skipped.
        available: The number of devices on this machine, or None if unknown. A job that does not set
            `cluster.devices_per_node` uses all of them, or with None the fewest that its layout needs.
        warn: Whether to print warnings about settings that are legal but probably unintended.

    Raises:
        InputError: If the job cannot run. The message has one line per problem.
    """
    job = choose_engine(job)
    job = _drop_what_does_not_apply(job, sizes)
    devices = job.cluster.devices_per_node or available or _fewest_devices_per_node(job)
    job = job.with_values(cluster={"devices_per_node": devices})
    _require_limits(job)

    problems = [*_device_problems(job, available, sizes), *model_problems(job, sizes)]
    # The batch checks need the data-parallel degree, which exists only if the ranks divide into replicas.
    if job.world_size % job.parallel.ranks_per_replica == 0:
        batch_problem = _batch_problem(job)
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
        for warning in job_warnings(job, sizes):
            note(warning)
    return job


def _fewest_devices_per_node(job: Job) -> int:
    """Return the smallest device count per node that makes the world size a multiple of `tp * pp * cp`."""
    ranks_per_replica = job.parallel.ranks_per_replica
    return ranks_per_replica // math.gcd(ranks_per_replica, job.cluster.nodes)


def _require_limits(job: Job) -> None:
    """Refuse too many ranks or too large a batch. Each key is within its own limit, but their products may not be."""
    if job.world_size > MAX_RANKS:
        raise InputError(str(Excess("cluster.nodes x devices_per_node", job.world_size, MAX_RANKS)))
    batch = with_global_batch(job).global_batch_size
    if batch > MAX_BATCH:
        factors = "train.micro_batch_size x accumulation_steps x data-parallel ranks"
        raise InputError(str(Excess(factors, batch, MAX_BATCH)))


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


def unsettled_keys(job: Job) -> list[str]:
    """Return the keys of `[unsettled]` that are still open. The user closes one by deleting it or setting it false."""
    return [key for key, reason in job.unsettled.items() if reason]


def require_settled(job: Job, only: str | None = None) -> None:
    """Raise InputError if `[unsettled]` has an open entry. With `only`, just the entry of that name is checked."""
    keys = [key for key in unsettled_keys(job) if only in (None, key)]
    if keys:
        reasons = "\n".join(f"unsettled.{key}: {job.unsettled[key]}" for key in keys)
        raise InputError(f"the job has what would change its training, or is unknown:\n{reasons}")


def note_layout_problems(job: Job) -> None:
    """Print a note if the job's own device count or batch size is invalid.

    A rehearsal (`--rehearse`, the job at toy size) replaces both, so it could pass although the real job would fail.
    """
    if not job.cluster.devices_per_node:
        return
    problem = next(_device_problems(job), None) or _batch_problem(job)
    if problem:
        note(f"outside a rehearsal this job is refused: {problem}")


def _drop_what_does_not_apply(job: Job, sizes: ModelSizes | None) -> Job:
    """Turn off, with a note, the options that change only speed and that the layout has no use for."""
    parallel = job.parallel
    task = task_of(job, sizes)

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


def _device_problems(job: Job, available: int | None = None, sizes: ModelSizes | None = None) -> Iterator[str]:
    """Yield an error message if the job needs more than `available` devices, or `tp * pp * cp` does not divide them.

    The second message suggests the nearest device counts and parallel degrees that would work.
    """
    devices = job.world_size // job.cluster.nodes
    if available is not None and devices > available:
        offered = f"this machine has {available} visible"
        if len(job.backend.visible_devices or ()) == available:
            offered = f"backend.visible_devices lists {available}"
        yield f"the job asks for {devices} devices, but {offered}. Use --devices {available}."

    parallel = job.parallel
    if job.world_size % parallel.ranks_per_replica == 0:
        return
    fixes = [f"--devices {nearest_multiples(devices, _fewest_devices_per_node(job))}"]
    for axis in ("tp", "pp", "cp"):
        degrees = _degrees_that_would_fit(job, axis, sizes)
        if degrees:
            fixes.append(f"parallel.{axis} = {nearest(getattr(parallel, axis), degrees)}")

    noun = "devices" if job.world_size > 1 else "device"
    yield (
        f"parallel.tp x pp x cp is {parallel.tp} x {parallel.pp} x {parallel.cp} = {parallel.ranks_per_replica}, "
        f"which does not divide the {job.world_size} {noun}. Use {', or '.join(fixes)}."
    )


def _degrees_that_would_fit(job: Job, axis: str, sizes: ModelSizes | None) -> list[int]:
    """Return the degrees of `axis` ("tp", "pp" or "cp") that fit both the devices and the model.

    The other two axes keep their degrees. The result is empty for an axis that the job does not use.
    """
    degree = getattr(job.parallel, axis)
    ranks_of_other_axes = job.parallel.ranks_per_replica // degree
    if degree == 1 or job.world_size % ranks_of_other_axes:
        return []

    fitting = []
    for candidate in divisors(job.world_size // ranks_of_other_axes):
        changed_job = job.with_values(parallel={axis: candidate})
        if candidate == 1 or not any(model_problems(changed_job, sizes)):
            fitting.append(candidate)
    return fitting


def model_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield an error message for each conflict among the job's settings, or between them and the model.

    These checks do not depend on the device count. If `sizes` is None, those that need the model are skipped.
    """
    task = task_of(job, sizes)
    yield from _memory_problems(job, sizes)
    if job.export and job.export.ema and job.ema is None:
        yield "export.ema is set, but the job keeps no average. Add an [ema] table, or leave it out."
    if sizes:
        yield from task.problems(job, sizes)

    has_validation_share = any(job.data.split[1:2])
    if job.eval.path and has_validation_share:
        yield "eval.path and data.split both give validation data. Keep one."

    yield from task.layout_problems(job)
    if sizes:
        yield from _tensor_parallel_problems(job.parallel, sizes)
        yield from _pipeline_problems(job.parallel, sizes)


def _tensor_parallel_problems(parallel: Parallel, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message if `parallel.tp` does not divide a dimension that it splits, such as the head count."""
    undivided = [f"{count} {what}" for what, count in sizes.split_by_tp.items() if count % parallel.tp]
    if undivided:
        valid_degrees = divisors(math.gcd(*sizes.split_by_tp.values()))
        yield (
            f"parallel.tp = {parallel.tp} does not divide the model's {' or its '.join(undivided)}. "
            f"Use parallel.tp = {nearest(parallel.tp, valid_degrees)}."
        )


def _pipeline_problems(parallel: Parallel, sizes: ModelSizes) -> Iterator[str]:
    """Yield an error message if the pipeline has more stages than the model has layers."""
    stages = parallel.pp * parallel.virtual_stages
    if stages <= sizes.layers:
        return
    if parallel.pp > sizes.layers:
        fix = f"parallel.pp = {sizes.layers}"
    else:
        fix = f"parallel.virtual_stages = {sizes.layers // parallel.pp}"
    yield (
        f"parallel.pp x virtual_stages makes {stages} stages, but the model has only {sizes.layers} layers. "
        f"Use {fix} or less."
    )


def _memory_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """Yield an error message for each invalid use of `memory.frozen_dtype` or `memory.swap_blocks`."""
    memory = job.memory
    for key in ("frozen_dtype", "swap_blocks"):
        if getattr(memory, key) and job.lora is None:
            yield f"memory.{key} is for frozen weights, but the job trains them all. Add [lora], or leave it out."
    if memory.swap_blocks and job.parallel.pp > 1:
        yield f"memory.swap_blocks needs parallel.pp = 1, not {job.parallel.pp}. Give up one of the two."
    if sizes and memory.swap_blocks > sizes.layers:
        yield f"memory.swap_blocks is {memory.swap_blocks}, but the model has {sizes.layers} blocks. Use that or less."


def _batch_problem(job: Job) -> str | None:
    """Return an error message if `train.global_batch_size` is invalid, or None if it is valid or not set.

    It must be a multiple of `micro_batch_size * dp`, and agree with `train.accumulation_steps` if that is set too.
    """
    batch = job.train.global_batch_size
    if not batch:
        return None
    micro_batch = job.train.micro_batch_size
    accumulation = job.train.accumulation_steps
    samples_per_pass = micro_batch * job.dp

    if accumulation and batch != samples_per_pass * accumulation:
        return (
            f"train.global_batch_size is {batch}, but micro_batch_size x accumulation_steps x data-parallel ranks is "
            f"{micro_batch} x {accumulation} x {job.dp} = {samples_per_pass * accumulation}. "
            "Remove one of the two keys."
        )
    if batch % samples_per_pass == 0:
        return None

    fix = f"train.global_batch_size = {nearest_multiples(batch, samples_per_pass)}"
    if batch % job.dp == 0:
        fix += f", or train.micro_batch_size = {nearest(micro_batch, divisors(batch // job.dp))}"
    return (
        f"train.micro_batch_size x data-parallel ranks is {micro_batch} x {job.dp} = {samples_per_pass}, which does "
        f"not divide train.global_batch_size = {batch}. Use {fix}."
    )

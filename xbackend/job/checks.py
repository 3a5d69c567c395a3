"""Settling a job's devices and batch, and refusing a layout that cannot run, before anything is launched."""

import math
from collections.abc import Iterator

from xbackend.errors import InputError
from xbackend.job.divisors import divisors, nearest, nearest_multiples
from xbackend.job.engine import choose_engine
from xbackend.job.engine_spec import engine_spec
from xbackend.job.limits import MAX_BATCH, MAX_RANKS, Excess
from xbackend.job.schema import Job
from xbackend.job.task_spec import task_of
from xbackend.job.warnings import job_warnings
from xbackend.messages import note
from xbackend.spec.family import ModelSizes

DEFAULT_STEPS = 100


def settle_layout(job: Job, sizes: ModelSizes | None, available: int | None = None, warn: bool = True) -> Job:
    """The job with its devices, global batch and length filled in. Raises InputError with all that is wrong.

    `available` is the machine's device count, which a job that states none takes whole.
    """
    job = _drop_what_does_not_apply(choose_engine(job), sizes)
    cluster, replica = job.cluster, job.parallel.ranks_per_replica
    devices = cluster.devices_per_node or available or replica // math.gcd(replica, cluster.nodes)
    job = job.with_values(cluster={"devices_per_node": devices})
    _require_limits(job)
    problems = [*_device_problems(job, available, sizes), *model_problems(job, sizes)]
    if job.world_size % replica == 0:
        batch_problems = list(_batch_problems(job))
        problems += batch_problems
        if not batch_problems:
            job = with_global_batch(job)
            problems += engine_spec(job.parallel.engine).batch_problems(job)
    if problems:
        raise InputError("\n".join(problems))
    if not job.train.steps and not job.train.epochs:
        note(f"neither train.steps nor train.epochs is set: training for {DEFAULT_STEPS} updates")
        job = job.with_values(train={"steps": DEFAULT_STEPS})
    for text in job_warnings(job, sizes) if warn else ():
        note(text)
    return job


def _require_limits(job: Job) -> None:
    """Each key is within its own limit, but their products may not be."""
    if job.world_size > MAX_RANKS:
        raise InputError(str(Excess("cluster.nodes x devices_per_node", job.world_size, MAX_RANKS)))
    batch = with_global_batch(job).global_batch_size
    if batch > MAX_BATCH:
        factors = "train.micro_batch_size x accumulation_steps x data-parallel ranks"
        raise InputError(str(Excess(factors, batch, MAX_BATCH)))


def with_global_batch(job: Job) -> Job:
    """A job that states none has the one that its own layout gives."""
    train = job.train
    batch = train.global_batch_size or train.micro_batch_size * (train.accumulation_steps or 1) * max(job.dp, 1)
    return job.with_values(train={"global_batch_size": batch, "accumulation_steps": None})


def unsettled_keys(job: Job) -> list[str]:
    """Return the keys and flags that an import could not settle, and that the user has not settled since."""
    return [key for key, reason in job.unsettled.items() if reason]


def require_settled(job: Job, only: str | None = None) -> None:
    if reasons := [f"unsettled.{key}: {why}" for key, why in job.unsettled.items() if why and only in (None, key)]:
        raise InputError("\n".join(["the job has what would change its training, or is unknown:", *reasons]))


def note_layout_problems(job: Job) -> None:
    """For a rehearsal, which has devices and a batch of its own, and must not seem to vouch for the job's."""
    if job.cluster.devices_per_node:
        for problem in list(_device_problems(job)) or _batch_problems(job):
            note(f"outside a rehearsal this job is refused: {problem}")


def _drop_what_does_not_apply(job: Job, sizes: ModelSizes | None) -> Job:
    """Options that change only speed are no reason to refuse a layout."""
    parallel = job.parallel
    task = task_of(job, sizes)
    unsplit = (
        "parallel.tp is 1"
        if parallel.tp == 1
        else f"a {task.model_kind} model's sequence is split by parallel.cp alone"
    )
    rules = (
        (
            "sequence_parallel",
            False,
            parallel.sequence_parallel and (parallel.tp == 1 or not task.allows_sequence_parallel),
            unsplit,
        ),
        ("virtual_stages", 1, parallel.virtual_stages > 1 and parallel.pp == 1, "parallel.pp is 1"),
        ("overlap_param_gather", False, parallel.overlap_param_gather and parallel.zero == 0, "parallel.zero is 0"),
    )
    for key, off, applies, reason in rules:
        if applies:
            note(f"dropped parallel.{key}: {reason}")
            job = job.with_values(parallel={key: off})
    if job.memory.recompute_layers and job.memory.recompute == "none":
        note('dropped memory.recompute_layers: memory.recompute is "none"')
        job = job.with_values(memory={"recompute_layers": None})
    return job


def _device_problems(job: Job, available: int | None = None, sizes: ModelSizes | None = None) -> Iterator[str]:
    parallel, world, nodes = job.parallel, job.world_size, job.cluster.nodes
    replica, devices = parallel.ranks_per_replica, world // nodes
    if available is not None and devices > available:
        yield f"the job asks for {devices} devices, but {_offered(job, available)}. Use --devices {available}."
    if world % replica:
        fixes = [f"--devices {nearest_multiples(devices, replica // math.gcd(replica, nodes))}"]
        for key in ("tp", "pp", "cp"):
            degree = getattr(parallel, key)
            if degree > 1 and world % (replica // degree) == 0:
                valid = [
                    other
                    for other in divisors(world // (replica // degree))
                    if other == 1 or not any(model_problems(job.with_values(parallel={key: other}), sizes))
                ]
                fixes.append(f"parallel.{key} = {nearest(degree, valid)}")
        yield (
            f"parallel.tp x pp x cp is {parallel.tp} x {parallel.pp} x {parallel.cp} = {replica}, which does not "
            f"divide the {world} device{'s' * (world > 1)}. Use {', or '.join(fixes)}."
        )


def _offered(job: Job, available: int) -> str:
    listed = len(job.backend.visible_devices or ()) == available
    return f"backend.visible_devices lists {available}" if listed else f"this machine has {available} visible"


def model_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    """What is wrong between the layout and the model, whatever the devices. `sizes` is None for an unknown model."""
    parallel = job.parallel
    task = task_of(job, sizes)
    yield from _memory_problems(job, sizes)
    if sizes:
        yield from task.problems(job, sizes)
    if job.eval.path and any(job.data.split[1:2]):
        yield "eval.path and data.split both give validation data. Keep one."
    yield from task.layout_problems(job)
    if sizes is None:
        return
    if undivided := [f"{count} {what}" for what, count in sizes.split_by_tp.items() if count % parallel.tp]:
        valid = divisors(math.gcd(*sizes.split_by_tp.values()))
        yield (
            f"parallel.tp = {parallel.tp} does not divide the model's {' or its '.join(undivided)}. "
            f"Use parallel.tp = {nearest(parallel.tp, valid)}."
        )
    if parallel.pp * parallel.virtual_stages > sizes.layers:
        key, most = (
            ("pp", sizes.layers) if parallel.pp > sizes.layers else ("virtual_stages", sizes.layers // parallel.pp)
        )
        yield (
            f"parallel.pp x virtual_stages makes {parallel.pp * parallel.virtual_stages} stages, but the model has "
            f"only {sizes.layers} layers. Use parallel.{key} = {most} or less."
        )


def _memory_problems(job: Job, sizes: ModelSizes | None) -> Iterator[str]:
    memory = job.memory
    for key in ("frozen_dtype", "swap_blocks"):
        if getattr(memory, key) and job.lora is None:
            yield f"memory.{key} is for frozen weights, but the job trains them all. Add [lora], or leave it out."
    if memory.swap_blocks and job.parallel.pp > 1:
        yield f"memory.swap_blocks needs parallel.pp = 1, not {job.parallel.pp}. Give up one of the two."
    if sizes and memory.swap_blocks > sizes.layers:
        yield f"memory.swap_blocks is {memory.swap_blocks}, but the model has {sizes.layers} blocks. Use that or less."
    if job.export and job.export.ema and job.ema is None:
        yield "export.ema is set, but the job keeps no average. Add an [ema] table, or leave it out."


def _batch_problems(job: Job) -> Iterator[str]:
    train, dp = job.train, job.dp
    batch, micro, accumulation = train.global_batch_size, train.micro_batch_size, train.accumulation_steps
    if batch and accumulation and batch != micro * accumulation * dp:
        yield (
            f"train.global_batch_size is {batch}, but micro_batch_size x accumulation_steps x data-parallel ranks is "
            f"{micro} x {accumulation} x {dp} = {micro * accumulation * dp}. Remove one of the two keys."
        )
    elif batch and batch % (micro * dp):
        also = f", or train.micro_batch_size = {nearest(micro, divisors(batch // dp))}" if batch % dp == 0 else ""
        yield (
            f"train.micro_batch_size x data-parallel ranks is {micro} x {dp} = {micro * dp}, which does not divide "
            f"train.global_batch_size = {batch}. Use train.global_batch_size = "
            f"{nearest_multiples(batch, micro * dp)}{also}."
        )

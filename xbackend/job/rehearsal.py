"""Build the toy version of a job that `--rehearse` trains, to test its settings quickly and without downloads.

The toy job keeps the architecture, parallel layout, precision and optimizer of the real one. It has a tiny model with
random weights, generated data and three updates, and runs on one node.
"""

import math
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.checks import require_no_unsettled_keys
from xbackend.job.divisors import divisors
from xbackend.job.file import JobFile
from xbackend.job.layout_problems import find_model_problems
from xbackend.job.model import ResolvedModel, resolve_model_offline
from xbackend.job.rehearsal_model import MIN_TOY_LAYERS, build_toy_lora, build_toy_model, compute_toy_sizes
from xbackend.job.schema import Job, WeightedPath
from xbackend.job.task_spec import find_task_spec
from xbackend.messages import note
from xbackend.spec.family import ModelSizes
from xbackend.spec.intents import Intents

#: The number of updates in a rehearsal.
STEPS = 3
#: The `data.path` for which a task's reader generates its samples.
GENERATED_DATA = "builtin:rehearsal"
#: The training and validation shares of the toy data, if the real job has held-out data.
TOY_SPLIT = (3, 1)

#: The smallest toy batch size. Common layouts divide it, and so train on the same batches.
_GLOBAL_BATCH = 24

#: The highest initial fp16 loss scale. From the usual 65536, all three updates could be skipped for overflow.
_MAX_LOSS_SCALE = 256.0

#: The keys of `[backend]` that a rehearsal keeps. The others tie a job to one site's network.
_KEPT_BACKEND_KEYS = {
    "allocator",
    "blocking_launch",
    "blocking_wait",
    "deterministic",
    "expandable_segments",
    "fused_kernels",
    "log_level",
    "tf32",
    "threads",
    "timeout_seconds",
    "visible_devices",
}
#: Substrings that mark a variable as a network setting. See `is_network_variable`.
_NETWORK_WORDS = ("SOCKET_", "_IB_", "_RDMA_", "_IF_", "_NET", "_COMM_ID")


def build_rehearsal_job(file: JobFile, devices: int | None) -> JobFile:
    """Return the complete toy job, without looking at how many devices this machine has."""
    toy = toy_job(file)
    return replace(toy, job=with_toy_devices(toy.job, devices, available=None))


def toy_job(file: JobFile) -> JobFile:
    """Return the job with a toy model, generated data and three updates. Call `with_toy_devices` on it next.

    Entries of `[unsettled]`, which are settings that `xb import` could not translate, do not block a rehearsal, unless
    the model's family is one of them.
    """
    job = file.job
    require_no_unsettled_keys(job, only="model.family")
    unsettled = job.unsettled_keys
    if unsettled:
        note(f"the rehearsal ignores these unsettled keys: {', '.join(unsettled)}")

    real_model = resolve_model_offline(file)
    _require_valid_real_job(job, real_model)
    toy_model = build_toy_model(job, real_model)

    toy_sizes = compute_toy_sizes(toy_model)
    if toy_sizes.experts:
        job = _with_ep_that_divides(job, toy_sizes.experts.count, "experts")
    job = _with_generated_data(job, toy_sizes)
    job = _with_short_fresh_run(job)
    job = _without_network_settings(job)
    job = _with_settings_for_toy_size(job)
    job = job.model_copy(update={"model": toy_model, "lora": build_toy_lora(job.lora), "unsettled": {}})
    return replace(file, job=job)


def _require_valid_real_job(job: Job, real_model: ResolvedModel | None) -> None:
    """Raise InputError if the job's settings do not fit its real model, so that its rehearsal cannot pass either."""
    problems = list(find_model_problems(job, real_model.sizes if real_model else None))
    if problems:
        raise InputError("\n".join(problems))


def _with_ep_that_divides(job: Job, count: int, noun: str) -> Job:
    """Return the job with `parallel.ep` lowered, with a note, if it does not divide the toy job's `count` of things."""
    ep = math.gcd(job.parallel.ep, count)
    if ep == job.parallel.ep:
        return job
    note(f"the rehearsal lowers parallel.ep to {ep}, which divides its number of {noun}, {count}")
    return job.with_values(parallel={"ep": ep})


def _with_generated_data(job: Job, toy_sizes: ModelSizes) -> Job:
    """Return the job with generated samples in place of its files. Some are held out if the job has `eval.path`."""
    # The task shrinks the keys that only it knows, such as the sequence length or the image sizes.
    job = find_task_spec(job, toy_sizes).with_toy_data(job, toy_sizes)
    if job.eval.path:
        job = job.with_values(data={"split": list(TOY_SPLIT)})
    return job.with_values(
        data={"path": [WeightedPath(path=GENERATED_DATA)], "text_key": "text", "cache": None},
        eval={"max_samples": _GLOBAL_BATCH, "path": None, "captions": None},
    )


def _with_short_fresh_run(job: Job) -> Job:
    """Return the job as a run of `STEPS` logged updates, which resumes nothing and has no output folder yet."""
    if job.schedule.warmup_steps or job.schedule.warmup_ratio:
        job = job.with_values(schedule={"warmup_steps": 1, "warmup_ratio": None})
    return job.with_values(
        train={"steps": STEPS, "epochs": None, "max_epochs": None},
        checkpoint={"resume": False, "start_from": None},
        output={"dir": None, "log_every_steps": 1},
    )


def _without_network_settings(job: Job) -> Job:
    """Return the job without the `[backend]` keys and variables that fit only one site's network."""
    intents = job.backend.model_dump(include=_KEPT_BACKEND_KEYS, exclude_unset=True)
    env = {name: value for name, value in job.env.items() if not is_network_variable(name)}
    return job.model_copy(update={"backend": Intents.model_validate(intents), "env": env})


def _with_settings_for_toy_size(job: Job) -> Job:
    """Return the job with a loss scale, a number of swapped blocks and a number of threads that suit a toy model."""
    if not job.is_set("backend.threads"):
        # At toy size, more threads only add waiting, above all on a busy machine.
        job = job.with_values(backend={"threads": 1})
    return job.with_values(
        train={"loss_scale": min(job.train.loss_scale, _MAX_LOSS_SCALE)},
        memory={"swap_blocks": min(job.memory.swap_blocks, MIN_TOY_LAYERS // 2)},
    )


def with_toy_devices(job: Job, devices: int | None, available: int | None) -> Job:
    """Put a toy job on one node, and choose global and micro-batch sizes that fit its parallel layout.

    `devices` is the number of devices to use. If it is None, the job gets two data-parallel replicas if both the real
    job and this machine have enough devices, and otherwise one. `available` is this machine's device count, or None if
    that is unknown.
    """
    parallel = job.parallel
    ranks_per_replica = parallel.ranks_per_replica
    if devices is None:
        devices = _default_toy_devices(job, available)
    replicas = max(devices // ranks_per_replica, 1)
    job = _with_ep_that_divides(job, replicas, "replicas")

    # An interleaved pipeline needs a number of micro-batches that is a multiple of `pp`.
    micro_batch_multiple = parallel.pp if parallel.virtual_stages > 1 else 1
    global_batch = math.lcm(_GLOBAL_BATCH, replicas * micro_batch_multiple)

    # Each replica needs enough passes to exercise gradient accumulation and to fill the pipeline.
    min_micro_batches = max(2, parallel.pp)
    global_batch *= math.ceil(replicas * min_micro_batches / global_batch)

    # At toy size, the time of a pass hardly depends on its batch size, so the micro-batch is as large as that allows.
    micro_batch = 1
    for size in divisors(global_batch // (replicas * micro_batch_multiple)):
        if size * replicas * min_micro_batches <= global_batch:
            micro_batch = size

    return job.with_values(
        train={"micro_batch_size": micro_batch, "global_batch_size": global_batch, "accumulation_steps": None},
        cluster={"nodes": 1, "devices_per_node": devices, "master_addr": None},
    )


def _default_toy_devices(job: Job, available: int | None) -> int:
    """Return the device count for two replicas if both the real job and this machine have that many, else for one."""
    ranks_per_replica = job.parallel.ranks_per_replica
    devices_per_node = job.cluster.devices_per_node or available or ranks_per_replica * job.parallel.ep
    max_devices = job.cluster.nodes * devices_per_node
    if available:
        max_devices = min(max_devices, available)

    if max_devices >= 2 * ranks_per_replica:
        return 2 * ranks_per_replica
    return ranks_per_replica


def is_network_variable(name: str) -> bool:
    """Return whether `name` is a site-specific network variable of a collective library, such as `NCCL_IB_HCA`."""
    library = name.partition("_")[0]
    return library.endswith(("CCL", "GLOO")) and any(word in name for word in _NETWORK_WORDS)

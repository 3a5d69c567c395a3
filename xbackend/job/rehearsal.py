"""Build the toy version of a job that `--rehearse` trains, to test its settings quickly and without downloads.

The toy job keeps the architecture, parallel layout, precision and optimizer of the real one. It has a tiny model with
random weights, generated data and three updates, and runs on one node.
"""

import math
import re
from dataclasses import replace

from xbackend.errors import InputError
from xbackend.job.checks import require_no_unsettled_keys
from xbackend.job.divisors import divisors
from xbackend.job.file import JobFile
from xbackend.job.layout_problems import NF4_BLOCK_ELEMENTS, find_model_problems, find_nf4_problems
from xbackend.job.model import resolve_model_offline
from xbackend.job.schema import Job, Lora, Model, WeightedPath
from xbackend.job.task_spec import find_task_spec
from xbackend.messages import note
from xbackend.spec.family import Config, FamilySpec
from xbackend.spec.intents import Intents
from xbackend.spec.registry import family_spec

#: The number of updates in a rehearsal.
STEPS = 3
#: The `data.path` for which a task's reader generates its samples.
GENERATED_DATA = "builtin:rehearsal"
#: The training and validation shares of the toy data, if the real job has held-out data.
TOY_SPLIT = (3, 1)

# The toy model's smallest depth and head count, and the smallest toy batch size. Common layouts divide them (TP of 1 to
# 4, PP of 2, 4 or 8), and so train the same model on the same batches. The heads grow to a multiple of TP, the layers
# to one for each pipeline stage, and the batch to a multiple of the replicas. Neither CP nor PP has to divide them:
# context parallelism pads the heads, and pipeline stages may differ in depth.
_LAYERS = 8
_HEADS = 12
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
#: A part of a dotted name that is only a number, such as the 7 of `layers.7.mlp`.
_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
#: A part of a pattern that chooses layers by number, as in `layers.7`, `layers.1*` or `layers.[0-7]`.
_LAYER_CHOICE = re.compile(r"(?<![^.])[\d\[]")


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

    toy_model = _toy_model(file)
    family = family_spec(str(toy_model.family))
    toy_sizes = family.sizes(family.merge({}, toy_model.config))
    job = find_task_spec(job, toy_sizes).with_toy_data(job, toy_sizes)
    job = _with_toy_run(job)
    job = _without_network_settings(job)
    job = job.model_copy(update={"model": toy_model, "lora": _toy_lora(job.lora), "unsettled": {}})
    return replace(file, job=job)


def _with_toy_run(job: Job) -> Job:
    """Return the job shortened to `STEPS` updates on generated data, without resuming from any checkpoint."""
    if job.eval.path:
        job = job.with_values(data={"split": list(TOY_SPLIT)})
    if job.schedule.warmup_steps or job.schedule.warmup_ratio:
        job = job.with_values(schedule={"warmup_steps": 1, "warmup_ratio": None})
    return job.with_values(
        data={"path": [WeightedPath(path=GENERATED_DATA)], "text_key": "text", "cache": None},
        train={
            "steps": STEPS,
            "epochs": None,
            "max_epochs": None,
            "loss_scale": min(job.train.loss_scale, _MAX_LOSS_SCALE),
        },
        eval={"max_samples": _GLOBAL_BATCH, "path": None, "captions": None},
        memory={"swap_blocks": min(job.memory.swap_blocks, _LAYERS // 2)},
        checkpoint={"resume": False, "start_from": None},
        output={"dir": None, "log_every_steps": 1},
    )


def _without_network_settings(job: Job) -> Job:
    """Return the job without the `[backend]` keys and variables that fit only one site's network."""
    # Default to one thread: at toy size, more threads only add waiting, above all on a busy machine.
    intents = {"threads": 1} | job.backend.model_dump(include=_KEPT_BACKEND_KEYS, exclude_unset=True)
    env = {name: value for name, value in job.env.items() if not is_network_variable(name)}
    return job.model_copy(update={"backend": Intents.model_validate(intents), "env": env})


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

    # An interleaved pipeline needs a number of micro-batches that is a multiple of `pp`.
    micro_batch_multiple = parallel.pp if parallel.virtual_stages > 1 else 1
    global_batch = math.lcm(_GLOBAL_BATCH, replicas * micro_batch_multiple)

    # At toy size, the time of a pass hardly depends on its batch size. So choose the largest micro-batch that still
    # leaves enough passes to exercise gradient accumulation and to fill the pipeline.
    min_micro_batches = max(2, parallel.pp)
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
    devices_per_node = job.cluster.devices_per_node or available or ranks_per_replica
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


def _toy_lora(lora: Lora | None) -> Lora | None:
    """Return the `[lora]` table for the toy model: no adapter to continue, and `*` for layer numbers in targets."""
    if lora is None:
        return None
    targets = None
    if lora.targets:
        targets = sorted({_LAYER_NUMBER.sub("*", target) for target in lora.targets})
    train_modules = _without_layer_choices(lora.train_modules)
    return lora.model_copy(update={"adapter": None, "targets": targets, "train_modules": train_modules})


def _without_layer_choices(patterns: list[str]) -> list[str]:
    """Drop the patterns that choose layers by number, since the toy model has other layers than the real one."""
    return [pattern for pattern in patterns if not _LAYER_CHOICE.search(pattern)]


def _toy_model(file: JobFile) -> Model:
    """Return the `[model]` table of the job's architecture at toy size, with random weights throughout."""
    job = file.job
    real_model = resolve_model_offline(file)

    # Check the layout against the real model too. Otherwise the rehearsal could pass although the real job cannot run.
    problems = list(find_model_problems(job, real_model.sizes if real_model else None))
    if problems:
        raise InputError("\n".join(problems))

    if real_model:
        family = real_model.family
        config = real_model.config
    elif job.model.family:
        family = family_spec(job.model.family)
        config = job.model.config
    else:
        raise InputError(
            f"a rehearsal downloads nothing, and the config of {job.model.source} is not on this machine. "
            "Name its family with --set model.family=NAME."
        )

    layers = max(_LAYERS, job.parallel.pp * job.parallel.virtual_stages)
    heads = math.lcm(_HEADS, job.parallel.tp)
    toy_config = family.toy(config, layers, heads)

    # Under NF4, the toy must be wide enough to give each tensor-parallel rank whole blocks.
    while heads < NF4_BLOCK_ELEMENTS * job.parallel.tp and _splits_nf4_blocks(job, family, toy_config):
        heads *= 2
        toy_config = family.toy(config, layers, heads)
    return Model(
        family=family.name,
        init="random",
        config=dict(toy_config),
        components=family.toy_components(),
        added_tokens=job.model.added_tokens,
        freeze=_without_layer_choices(job.model.freeze),
    )


def _splits_nf4_blocks(job: Job, family: FamilySpec, toy_config: Config) -> bool:
    sizes = family.sizes(family.merge({}, toy_config))
    return any(find_nf4_problems(job, sizes))

"""The planner's part in a launch: choosing what is "auto", and advice on a job that will not fit, or did not.

The planner loads torch, so it is loaded only where it has something to say.
"""

import re
from collections.abc import Callable
from dataclasses import replace

from xbackend.errors import InputError, RunError
from xbackend.hardware.table import GIB, Hardware, hardware_on, hardware_table, named_hardware
from xbackend.job.checks import require_settled
from xbackend.job.diffusion_shapes import frame_choices, size_choices
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, resolve_model, resolve_model_offline, usual_model
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.spec.backend import BackendSpec
from xbackend.spec.diffusion import Shape
from xbackend.spec.family import ModelSizes
from xbackend.spec.registry import load_object

MISGIVINGS = "xbackend.planner.planning:misgivings"
ADVICE = "xbackend.planner.recovery:after_running_out"
_DEPTH_OR_WIDTH = re.compile("num_hidden_layers|n_layer|hidden_size|n_embd")
#: The unsettled keys and flags that leave a model's size unknown.
_SIZE_KEY = re.compile(rf"model\.config\.({_DEPTH_OR_WIDTH.pattern}|intermediate_size|n_inner)|num_experts")


def hardware_for(file: JobFile, spec: BackendSpec | None) -> Hardware | None:
    """The job's, if that is of this platform, or else this machine's."""
    named = named_hardware(file.job.cluster.hardware, file.root) if file.job.cluster.hardware else None
    if spec is None:
        return named
    if named and named.platform != spec.name and spec.is_accelerator:
        note(f"cluster.hardware is left out of account: {named.name} is no device of {spec.name}")
    return hardware_on(spec, named, file.job)


def model_to_plan(file: JobFile) -> ResolvedModel:
    _require_known_size(file.job)
    try:
        return resolve_model_offline(file) or resolve_model(file)
    except InputError as error:
        if not str(error).startswith("model.source") or (usual := usual_model(file)) is None:
            raise
        note(f"planning for the preset {usual[0]}, in place of {error}")
        return usual[1]


def _require_known_size(job: Job) -> None:
    """What an import left unknown would take the config class's default, and so plan another model."""
    standing = [key for key, reason in job.unsettled.items() if reason]
    for key in standing:
        if _SIZE_KEY.fullmatch(key):
            require_settled(job, only=key)
    has_depth_and_width = sum(bool(_DEPTH_OR_WIDTH.fullmatch(key)) for key in job.model.config) >= 2
    if job.model.source is None and not has_depth_and_width:
        require_settled(job, only="model.source")
    if standing:
        note(f"the plan takes no account of what is unsettled: {', '.join(standing)}")


def with_chosen_layout(file: JobFile, spec: BackendSpec | None, is_toy: bool = False) -> JobFile:
    """`is_toy` says that it will run at toy size or emulated, so that any layout will do."""
    if not file.job.automatic:
        return file
    hardware = hardware_for(file, None if is_toy else spec)
    if hardware is None and is_toy:
        note('the job has no cluster.hardware, so the keys that are "auto" have their defaults')
        return file
    if hardware is None:
        rows = (name for name, row in hardware_table().items() if spec is None or row.platform == spec.name)
        raise InputError(
            f'{file.job.automatic[0]} is "auto", but the device to plan for is unknown. '
            f"Name it, as in --set cluster.hardware={next(rows, 'FILE')}, or measure it with `xb plan --calibrate`."
        )
    if hardware.is_memory_shared and (named := hardware_for(file, None)) and named.platform != hardware.platform:
        note(f'"auto" plans for {hardware.name}. To plan for {named.name}, give --platform {named.platform}')
    if rank_info := launcher_rank_info():
        cluster = {"nodes": rank_info.world_size // rank_info.local_size, "devices_per_node": rank_info.local_size}
        file = replace(file, job=file.job.with_values(cluster=cluster))
    return replace(
        file, job=load_object("xbackend.planner.planning:choose_layout")(file, model_to_plan(file), hardware)
    )


def fit_warnings(job: Job, model: ResolvedModel, hardware: Hardware | None, run: Callable[..., list[str]]) -> list[str]:
    """For a settled job. `run` calls MISGIVINGS. An estimate that fails is no reason to stop a run."""
    if hardware is None or (job.train.precision in hardware.tflops and _is_far_below(job, model.sizes, hardware)):
        return []
    try:
        return run(job, model, hardware)
    except (RunError, RuntimeError) as error:
        return [f"the job's memory could not be estimated: {str(error).strip().splitlines()[-1]}"]


def memory_advice(file: JobFile, model: ResolvedModel, spec: BackendSpec, run: Callable[..., list[str]]) -> list[str]:
    """For a settled job that has run out of memory. `run` calls ADVICE."""
    usual = 'Try a lower train.micro_batch_size, memory.recompute = "full", a higher parallel.zero or more devices'
    try:
        if hardware := hardware_for(file, spec):
            return run(file, model, hardware)
    except (InputError, RunError, RuntimeError, MemoryError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        return [f"{usual}. The planner could not rank them: {cause}"]
    return [f"{usual}. `xb plan --hardware NAME` ranks them, and `xb plan --calibrate` measures this device for it."]


def _is_far_below(job: Job, sizes: ModelSizes, hardware: Hardware) -> bool:
    """By a bound of several times what any family takes, with nothing sharded, fused or recomputed."""
    tokens = job.data.seq_len
    if rules := sizes.diffusion:
        frames, sides = (
            frame_choices(job.data, rules)[-1],
            (size for group in size_choices(job.data, rules) for size in group),
        )
        tokens = max(rules.tokens(Shape(frames, *size)) for size in sides) + 3 * rules.caption_tokens
    weights = 20 * sizes.width * (100 * sizes.width * sizes.layers + 2 * sizes.vocabulary)
    per_token = sizes.layers * (400 * sizes.width + tokens * sizes.width // 4) + 8 * sizes.vocabulary
    ranks = job.world_size if hardware.is_memory_shared else 1
    return ranks * (weights + per_token * tokens * job.train.micro_batch_size) < hardware.memory_gib * GIB / 2

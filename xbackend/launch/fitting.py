"""Call the planner during a launch: to choose the keys that are "auto", and to advise on running out of memory.

The planner estimates the memory and time of parallel layouts on a `Hardware`, which describes one type of device.
`Hardware.is_memory_shared` is true if all ranks use the same memory, as on a CPU. The planner imports torch, so it is
loaded only when it is needed.

A job is "settled" once its engine, devices and batch size are filled in. An "unsettled" key is something else: a
setting that `xb import` could not translate. A "preset" is a model config that is built in under a name.
"""

from collections.abc import Callable
from dataclasses import replace

from xbackend.errors import InputError, RunError
from xbackend.hardware.table import GIB, Hardware, hardware_on, hardware_table, named_hardware
from xbackend.job.checks import require_settled, unsettled_keys
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, guess_preset_model, resolve_model, resolve_model_offline
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import family_specs, load_object

#: The planner's workers, as `module:function`. Each takes its rank info first, and returns lines for the user.
ESTIMATE_WORKER = "xbackend.planner.planning:estimate_warnings"
REMEDIES_WORKER = "xbackend.planner.recovery:out_of_memory_advice"

_USUAL_ADVICE = 'Try a lower train.micro_batch_size, memory.recompute = "full", a higher parallel.zero or more devices'


def hardware_for(file: JobFile, platform: BackendSpec | None) -> Hardware | None:
    """Return the device to plan for, or None if it is unknown.

    This is the job's `cluster.hardware` if that belongs to `platform`, and otherwise this machine's device. If
    `platform` is None, only `cluster.hardware` is considered.
    """
    named = None
    if file.job.cluster.hardware:
        named = named_hardware(file.job.cluster.hardware, file.root)
    if platform is None:
        return named

    if named and named.platform != platform.name and platform.is_accelerator:
        note(f"cluster.hardware is left out of account: {named.name} is no device of {platform.name}")
    return hardware_on(platform, named, file.job)


def model_to_plan(file: JobFile) -> ResolvedModel:
    """Return the job's model. If `model.source` cannot be found, fall back to the preset that its name suggests."""
    _require_known_size(file.job)
    try:
        return resolve_model_offline(file) or resolve_model(file)
    except InputError as error:
        if not str(error).startswith("model.source"):
            raise
        guessed = guess_preset_model(file)
        if guessed is None:
            raise
        preset, model = guessed
        note(f"planning for the preset {preset}, in place of {error}")
        return model


def _require_known_size(job: Job) -> None:
    """Raise InputError if an import has left the model's depth, width or feed-forward size unsettled.

    The config class would fill in its default, and the planner would then plan for a different model. Other unsettled
    keys only get a note.
    """
    depth_and_width_keys: set[str] = set()
    # A flag that has no equivalent job key, such as `--num-experts`, is listed as unsettled under its own name.
    size_keys = {"num_experts"}
    for family in family_specs():
        depth_and_width_keys.update(family.depth_and_width_keys)
        size_keys.update(f"model.config.{key}" for key in (*family.depth_and_width_keys, *family.feed_forward_keys))

    unsettled = unsettled_keys(job)
    for key in unsettled:
        if key in size_keys:
            require_settled(job, only=key)

    stated_sizes = depth_and_width_keys.intersection(job.model.config)
    if job.model.source is None and len(stated_sizes) < 2:
        require_settled(job, only="model.source")

    if unsettled:
        note(f"the plan takes no account of what is unsettled: {', '.join(unsettled)}")


def with_chosen_layout(
    file: JobFile, platform: BackendSpec | None, *, is_toy: bool = False, model: ResolvedModel | None = None
) -> JobFile:
    """Return the job with the planner's choice for each key that is "auto".

    Args:
        file: The job. It is returned unchanged if no key is "auto".
        platform: The platform that the job will run on, or None if that is unknown.
        is_toy: Whether the job runs at toy size or emulated. It is then planned only for `cluster.hardware`, and
            without that key the "auto" keys keep their defaults.
        model: The job's model, if the caller has already resolved it.

    Raises:
        InputError: If the device to plan for is unknown, and `is_toy` is false.
    """
    if not file.job.automatic:
        return file

    hardware = hardware_for(file, None if is_toy else platform)
    if hardware is None and is_toy:
        note('the job has no cluster.hardware, so the keys that are "auto" have their defaults')
        return file
    if hardware is None:
        raise InputError(
            f'{file.job.automatic[0]} is "auto", but the device to plan for is unknown. Name it, as in '
            f"--set cluster.hardware={_example_hardware(platform)}, or measure it with `xb plan --calibrate`."
        )

    if hardware.is_memory_shared:
        named = hardware_for(file, None)
        if named and named.platform != hardware.platform:
            note(f'"auto" plans for {hardware.name}. To plan for {named.name}, give --platform {named.platform}')

    rank_info = launcher_rank_info()
    if rank_info:
        cluster = {"nodes": rank_info.world_size // rank_info.local_size, "devices_per_node": rank_info.local_size}
        file = replace(file, job=file.job.with_values(cluster=cluster))

    if model is None:
        model = model_to_plan(file)
    else:
        _require_known_size(file.job)
    choose_layout = load_object("xbackend.planner.planning:choose_layout")
    return replace(file, job=choose_layout(file, model, hardware))


def _example_hardware(platform: BackendSpec | None) -> str:
    """Return the name of some device of `platform`, for a message."""
    for name, hardware in hardware_table().items():
        if platform is None or hardware.platform == platform.name:
            return name
    return "FILE"


def fit_warnings(
    job: Job,
    model: ResolvedModel,
    hardware: Hardware | None,
    estimate: Callable[[Job, ResolvedModel, Hardware], list[str]],
) -> list[str]:
    """Return warnings if a settled job may not fit in device memory, or uses a precision that the device lacks.

    `estimate` is a callback that runs `ESTIMATE_WORKER`. If it fails, the failure is returned as a warning, because it
    is no reason to stop a run. With unknown `hardware` there are no warnings.
    """
    if hardware is None:
        return []
    if job.train.precision in hardware.tflops and _fits_with_ease(job, model, hardware):
        return []
    try:
        return estimate(job, model, hardware)
    except (RunError, RuntimeError) as error:
        return [f"the job's memory could not be estimated: {_last_line(error)}"]


def memory_advice(
    file: JobFile,
    model: ResolvedModel,
    platform: BackendSpec,
    find_remedies: Callable[[JobFile, ResolvedModel, Hardware], list[str]],
) -> list[str]:
    """Return advice for a settled job that has run out of memory. `find_remedies` runs the `REMEDIES_WORKER` worker."""
    try:
        hardware = hardware_for(file, platform)
        if hardware:
            return find_remedies(file, model, hardware)
    except (InputError, RunError, RuntimeError, MemoryError) as error:
        return [f"{_USUAL_ADVICE}. The planner could not rank them: {_last_line(error)}"]
    return [
        f"{_USUAL_ADVICE}. `xb plan --hardware NAME` ranks them, and `xb plan --calibrate` measures this device for it."
    ]


def _last_line(error: BaseException) -> str:
    """Return the last line of an error's message. For a worker's traceback, that line has the cause."""
    return str(error).strip().rpartition("\n")[2]


def _fits_with_ease(job: Job, model: ResolvedModel, hardware: Hardware) -> bool:
    """Return whether a crude upper bound on the job's memory is under half of the device's.

    The bound is several times what any family takes, with nothing sharded, fused or recomputed. It spares a small job
    the seconds that the planner needs.
    """
    sizes = model.sizes
    tokens = model.task.most_tokens(job, sizes)

    parameters = 100 * sizes.width**2 * sizes.layers + 2 * sizes.vocabulary * sizes.width
    # A parameter has a weight, a master weight, a gradient and two moments.
    state_bytes = 20 * parameters

    attention_bytes_per_token = tokens * sizes.width // 4
    bytes_per_token = sizes.layers * (400 * sizes.width + attention_bytes_per_token) + 8 * sizes.vocabulary
    activation_bytes = bytes_per_token * tokens * job.train.micro_batch_size

    ranks_sharing_memory = job.world_size if hardware.is_memory_shared else 1
    return ranks_sharing_memory * (state_bytes + activation_bytes) < hardware.memory_gib * GIB / 2

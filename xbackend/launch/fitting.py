"""Use the planner during a launch to choose the values of the job keys that are set to "auto".

The planner estimates the memory and time of each parallel layout for one model on one type of device (`Hardware`). It
imports torch, so it is loaded only when a key is "auto".
"""

from dataclasses import replace

from xbackend.errors import InputError
from xbackend.hardware.table import Hardware, choose_platform_hardware, find_hardware_by_name, load_hardware_table
from xbackend.job.checks import require_no_unsettled_keys
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel, guess_preset_model, resolve_model, resolve_model_offline
from xbackend.job.model_source import ModelSourceError
from xbackend.job.schema import Job
from xbackend.messages import note
from xbackend.ranks import launcher_rank_info
from xbackend.spec.backend import BackendSpec
from xbackend.spec.registry import family_specs, load_object


def find_target_hardware(file: JobFile, platform: BackendSpec | None) -> Hardware | None:
    """Return the device to plan for, or None if it is unknown.

    This is the job's `cluster.hardware` if that belongs to `platform`, and otherwise this machine's device. If
    `platform` is None, only `cluster.hardware` is considered.
    """
    job_hardware = None
    if file.job.cluster.hardware:
        job_hardware = find_hardware_by_name(file.job.cluster.hardware, file.root)
    if platform is None:
        return job_hardware

    if job_hardware and job_hardware.platform != platform.name and platform.is_accelerator:
        note(f"cluster.hardware is ignored: {job_hardware.name} is not a device of {platform.name}")
    return choose_platform_hardware(platform, job_hardware, file.job)


def resolve_model_for_planning(file: JobFile) -> ResolvedModel:
    """Return the job's model. If `model.source` is unusable, fall back to a built-in config that fits its name."""
    _require_known_size(file.job)
    try:
        return resolve_model_offline(file) or resolve_model(file)
    except ModelSourceError as error:
        guessed = guess_preset_model(file)
        if guessed is None:
            raise
        note(f"planning for the preset {guessed.preset}, in place of {error}")
        return guessed.model


def _require_known_size(job: Job) -> None:
    """Raise InputError if the model's depth, width or feed-forward size is listed in the job's `[unsettled]` table.

    That table lists the settings that `xb import` could not translate. The config class would fill in its default, and
    the planner would then plan for a different model. Other unsettled keys only get a note.
    """
    depth_and_width_keys: set[str] = set()
    # A flag that has no equivalent job key, such as `--num-experts`, is listed as unsettled under its own name.
    size_keys = {"num_experts"}
    for family in family_specs():
        depth_and_width_keys.update(family.depth_and_width_keys)
        size_keys.update(f"model.config.{key}" for key in (*family.depth_and_width_keys, *family.feed_forward_keys))

    unsettled = job.unsettled_keys
    for key in unsettled:
        if key in size_keys:
            require_no_unsettled_keys(job, only=key)

    has_depth_and_width = len(depth_and_width_keys.intersection(job.model.config)) >= 2
    if job.model.source is None and not has_depth_and_width:
        require_no_unsettled_keys(job, only="model.source")

    if unsettled:
        note(f"the plan ignores these unsettled keys: {', '.join(unsettled)}")


def resolve_auto_keys(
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
    if not file.job.auto_keys:
        return file

    hardware = find_target_hardware(file, None if is_toy else platform)
    if hardware is None and is_toy:
        note('the job has no cluster.hardware, so the keys that are "auto" have their defaults')
        return file
    if hardware is None:
        raise InputError(
            f'{file.job.auto_keys[0]} is "auto", but the device to plan for is unknown. Name it, as in '
            f"--set cluster.hardware={_example_hardware(platform)}, or measure it with `xb plan --calibrate`."
        )

    if hardware.is_memory_shared:  # As on a CPU, where the job may still name an accelerator.
        job_hardware = find_target_hardware(file, None)
        if job_hardware and job_hardware.platform != hardware.platform:
            advice = f"To plan for {job_hardware.name}, give --platform {job_hardware.platform}"
            note(f'"auto" plans for {hardware.name}. {advice}')

    rank_info = launcher_rank_info()
    if rank_info:
        cluster = {"nodes": rank_info.world_size // rank_info.local_size, "devices_per_node": rank_info.local_size}
        file = replace(file, job=file.job.with_values(cluster=cluster))

    if model is None:
        model = resolve_model_for_planning(file)
    else:
        _require_known_size(file.job)
    choose_layout = load_object("xbackend.planner.planning:choose_layout")
    return replace(file, job=choose_layout(file, model, hardware))


def _example_hardware(platform: BackendSpec | None) -> str:
    """Return the name of some device of `platform`, for a message."""
    for name, hardware in load_hardware_table().items():
        if platform is None or hardware.platform == platform.name:
            return name
    return "FILE"

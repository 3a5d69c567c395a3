"""Builds the value of PYTORCH_NPU_ALLOC_CONF from a job's allocator settings.

torch_npu refuses some values and combinations that CUDA's allocator accepts. Those settings are adjusted or dropped,
with a note for the user, so that a job written for CUDA also starts on Ascend.
"""

from xbackend.spec.backend import Environment, Request

from ..allocator import AllocatorSettings, format_settings, translate_settings
from .variables import MIN_SIZES_MB, NOT_WITH_EXPANDABLE_SEGMENTS


def configure_allocator(request: Request) -> Environment:
    """Return the allocator's variable, and a note for each of the job's settings that had to change.

    torch_npu fails if both PYTORCH_ALLOC_CONF and PYTORCH_NPU_ALLOC_CONF are set, so one of them is always unset. If
    the user sets PYTORCH_ALLOC_CONF, it replaces the job's settings.
    """
    if "PYTORCH_ALLOC_CONF" in request.job_env:
        note = "dropped PYTORCH_NPU_ALLOC_CONF: PYTORCH_ALLOC_CONF is given, and torch_npu fails if both are set"
        return Environment(unset=["PYTORCH_NPU_ALLOC_CONF"], notes=[note])

    settings, notes = translate_settings(request.intents, "ascend")
    for key, conflicts_with in _find_conflicts(settings).items():
        del settings[key]
        notes.append(f"dropped backend.allocator.{key}: torch_npu refuses it together with {conflicts_with}")

    for key, minimum in MIN_SIZES_MB.items():
        if key in settings and int(settings[key]) < minimum:
            notes.append(f"changed backend.allocator.{key} from {settings[key]} to {minimum}, the lowest allowed")
            settings[key] = str(minimum)

    if "garbage_collection_threshold" in settings and "per_process_memory_fraction" not in settings:
        notes.append("backend.allocator.garbage_collection_threshold has no effect without per_process_memory_fraction")

    # Expandable segments are on by default, unless the job has asked for a setting that rules them out.
    if "expandable_segments" not in settings:
        incompatible = [key for key in NOT_WITH_EXPANDABLE_SEGMENTS if key in settings]
        if incompatible:
            settings["expandable_segments"] = "False"
            notes.append(f"left expandable segments off: torch_npu refuses them together with {incompatible[0]}")
        else:
            settings["expandable_segments"] = "True"

    variables = {"PYTORCH_NPU_ALLOC_CONF": format_settings(settings)}
    return Environment(variables=variables, unset=["PYTORCH_ALLOC_CONF"], notes=notes)


def _find_conflicts(settings: AllocatorSettings) -> dict[str, str]:
    """Map each setting that torch_npu would refuse to the enabled feature that it conflicts with."""
    conflicts = {}
    if settings.get("expandable_segments") == "True":
        for key in NOT_WITH_EXPANDABLE_SEGMENTS:
            if key in settings:
                conflicts[key] = "expandable segments"
    if settings.get("pin_memory_expandable_segments") == "True" and "pinned_mem_register" in settings:
        conflicts["pinned_mem_register"] = "pin_memory_expandable_segments"
    return conflicts

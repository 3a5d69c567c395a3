"""The torch-free half of the Ascend backend: it detects NPUs, and chooses the workers' environment variables.

The launcher calls `AscendSpec.environment` with a `Request`, which has two inputs:

- `request.intents` is the job's `[backend]` table. An *intent* is one of its platform-neutral keys, such as
  `timeout_seconds`.
- `request.given` has the variables that the user sets directly. They override what is chosen here.

The result is an `Environment`: variables to set, variables to unset, and `notes` that tell the user which intents were
changed or dropped. `Environment.set` ignores a value of None. `Environment.drop` only adds a note, and only for an
intent that the job has set.

CANN is Ascend's toolkit, and HCCL is its collective library. The allowed ranges are those of Atlas A2 and A3.
"""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents

from ..allocator import AllocatorSettings, format_settings, settings_from_intents
from ..tools import tool_output
from . import versions
from .variables import (
    LOG_LEVELS,
    LONGEST_AIV_SECONDS,
    LOWEST_SIZES_MB,
    NOT_WITH_EXPANDABLE_SEGMENTS,
    NUMERIC_VARIABLES,
    RING_ALGORITHM,
    VARIABLES,
    variable_problems,
)

_DEFAULT_CONNECT_SECONDS = 600  # HCCL's own 120 s is less than a large model takes to load.
#: `npu-smi info` gives the chip of an Atlas A3 this name, which does not tell the model.
_GENERIC_CHIP_NAME = "Ascend910"
#: A row of `npu-smi info` begins with an NPU's number and its chip. An Atlas A3 has a row for each die.
_DEVICE_ROW = re.compile(r"^\| *(?P<number>\d+) +(?P<chip>\S*9[15]0\S*) ", re.MULTILINE)
_CUDA_PREFIXES = ("NCCL_", "TORCH_NCCL_", "PYTORCH_CUDA_", "CUDA_VISIBLE_")


class AscendSpec(BackendSpec):
    """Huawei's Ascend NPUs, over HCCL."""

    name = "ascend"
    known_as = ("npu", "huawei", "cann")
    collectives = "hccl"
    runtime = f"{__package__}.runtime:load"
    template = "ascend.sh.j2"
    launchers = ("msrun", "torchrun")
    variables = VARIABLES
    variable_prefixes = ("HCCL_", "ASCEND_", "PYTORCH_NPU_", "TORCH_HCCL_", "TASK_QUEUE", "CPU_AFFINITY")
    caveats: Mapping[str, str] = {
        "memory.frozen_dtype": "may fail: it needs a cast from float8, which has not been tried on an NPU",
        "memory.text_encoder_4bit": "may fail: it needs bitsandbytes, made for CUDA. Drop it, or prepare elsewhere",
        "optimizer.name": "may fail: it needs bitsandbytes, made for CUDA. Use adamw_optimi",
    }

    hardware = Path(__file__).with_name("hardware.toml")
    fuses = ("rms_norm", "swiglu", "rotary")
    visible_devices = "ASCEND_RT_VISIBLE_DEVICES"
    resources: Mapping[str, str] = {"slurm": "npu", "kubernetes": "huawei.com/Ascend910"}
    libraries: Mapping[str, str] = {"torch-npu": "torch_npu"}
    load_advice = (
        "torch_npu needs CANN, with its set_env.sh sourced, and torch's CPU build. "
        "To train on another platform, run: pip uninstall torch-npu"
    )

    def device_names(self) -> list[str]:
        """Return the chip name of each NPU that `npu-smi info` lists. The list is empty if the tool is missing."""
        rows = list(_DEVICE_ROW.finditer(tool_output("npu-smi", "info")))
        if rows and rows[0]["chip"] == _GENERIC_CHIP_NAME:
            name = _chip_name_from_board(rows[0]["number"])
            return [name] * len(rows)
        return [row["chip"] for row in rows]

    def diagnose_install(self, is_needed: bool) -> Iterator[Diagnosis]:
        return versions.diagnose(is_needed)

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        """For `xb doctor`, yield an error for each invalid variable, and a warning for each that has no effect."""
        for problem in variable_problems(variables):
            yield Diagnosis("error", "variables", problem)
        for warning in _ineffective_variables(given=variables, final=variables):
            yield Diagnosis("warning", "variables", warning)

    def is_present(self) -> bool:
        return os.path.exists("/dev/davinci_manager")

    def environment(self, request: Request) -> Environment:
        """Translate the job's intents into the variables of CANN, HCCL and torch_npu.

        An intent that Ascend cannot honour is adjusted or dropped, with a note. The user's own variables are never
        changed, but get a note if they are invalid or have no effect.
        """
        intents = request.intents
        environment = Environment()
        if intents.visible_devices:
            _set_visible_devices(intents.visible_devices, environment)
        _set_allocator(request, environment)
        _set_network(intents, environment)
        _set_timeouts(request, environment)

        if intents.deterministic:
            environment.set("HCCL_DETERMINISTIC", "true")
            environment.set("CLOSE_MATMUL_K_SHIFT", 1)
        if intents.log_level:
            environment.set("ASCEND_GLOBAL_LOG_LEVEL", LOG_LEVELS[intents.log_level])
        if intents.blocking_launch:
            environment.set("ASCEND_LAUNCH_BLOCKING", 1)

        for problem in variable_problems(request.given):
            environment.notes.append(f"passed as written, but {problem}")
        final = {**environment.variables, **request.given}
        environment.notes += _ineffective_variables(given=request.given, final=final)
        return environment


def _chip_name_from_board(npu_number: str) -> str:
    """Return the name that torch_npu gives the chip of an Atlas A3, such as Ascend910_9392."""
    board = tool_output("npu-smi", "info", "-t", "board", "-i", npu_number, "-c", "0")
    model = re.search(r"^\s*NPU Name\s*:\s*(\S+)", board, re.MULTILINE)
    if model is None:
        return _GENERIC_CHIP_NAME
    return f"{_GENERIC_CHIP_NAME}_{model[1]}"


def _set_visible_devices(devices: list[int], environment: Environment) -> None:
    """Set ASCEND_RT_VISIBLE_DEVICES to the devices in ascending order, with a note if they had to be sorted."""
    ascending = sorted(devices)
    value = ",".join(map(str, ascending))
    environment.set("ASCEND_RT_VISIBLE_DEVICES", value)
    if ascending != devices:
        environment.notes.append(f"changed backend.visible_devices to {value}: CANN takes ascending lists only")


def _set_allocator(request: Request, environment: Environment) -> None:
    """Set PYTORCH_NPU_ALLOC_CONF to settings that torch_npu accepts, with a note for each one that had to change.

    torch_npu fails if both PYTORCH_ALLOC_CONF and PYTORCH_NPU_ALLOC_CONF are set. If the user gives the former, it is
    used alone. Otherwise the job's settings are used: conflicting ones are dropped, and sizes are raised to their
    minimum.
    """
    notes = environment.notes
    if "PYTORCH_ALLOC_CONF" in request.given:
        environment.unset.append("PYTORCH_NPU_ALLOC_CONF")
        notes.append("dropped PYTORCH_NPU_ALLOC_CONF: PYTORCH_ALLOC_CONF is given, and torch_npu dies on both")
        return
    environment.unset.append("PYTORCH_ALLOC_CONF")

    settings = settings_from_intents(request.intents, "ascend", environment)
    _drop_clashing_settings(settings, notes)
    for key, lowest in LOWEST_SIZES_MB.items():
        if key in settings and int(settings[key]) < lowest:
            notes.append(f"changed backend.allocator.{key} from {settings[key]} to {lowest}, the lowest allowed")
            settings[key] = str(lowest)
    if "garbage_collection_threshold" in settings and "per_process_memory_fraction" not in settings:
        notes.append("backend.allocator.garbage_collection_threshold needs a per_process_memory_fraction to act")

    # Expandable segments are on by default, unless the job has asked for a setting that rules them out.
    if "expandable_segments" not in settings:
        clashing = [key for key in NOT_WITH_EXPANDABLE_SEGMENTS if key in settings]
        settings["expandable_segments"] = str(not clashing)
        if clashing:
            notes.append(f"left expandable segments off: torch_npu refuses them together with {clashing[0]}")
    environment.set("PYTORCH_NPU_ALLOC_CONF", format_settings(settings))


def _drop_clashing_settings(settings: AllocatorSettings, notes: list[str]) -> None:
    """Remove, in place, each setting that conflicts with an enabled kind of expandable segments, and add a note."""

    def drop(key: str, clashes_with: str) -> None:
        if key in settings:
            del settings[key]
            notes.append(f"dropped backend.allocator.{key}: torch_npu refuses it together with {clashes_with}")

    if settings.get("expandable_segments") == "True":
        for key in NOT_WITH_EXPANDABLE_SEGMENTS:
            drop(key, clashes_with="expandable segments")
    if settings.get("pin_memory_expandable_segments") == "True":
        drop("pinned_mem_register", clashes_with="pin_memory_expandable_segments")


def _set_network(intents: Intents, environment: Environment) -> None:
    """Set the variables for the network interface, for RDMA and for the collective algorithm."""
    environment.set("HCCL_SOCKET_IFNAME", intents.interface)
    for key in NUMERIC_VARIABLES:
        wanted = getattr(intents, key)
        if wanted is not None:
            _set_nearest_allowed(key, wanted, environment)
    environment.drop(
        intents, "each NPU has its own RoCE port, set up with hccn_tool", "rdma_adapters", "rdma_gid_index"
    )

    if intents.algorithm == "ring":
        environment.set("HCCL_ALGO", RING_ALGORITHM)
        note = f"changed backend.algorithm to {RING_ALGORITHM}: HCCL lets you choose between servers only"
        environment.notes.append(note)
    else:
        environment.drop(intents, "HCCL has no tree", "algorithm")


def _set_nearest_allowed(key: str, wanted: int, environment: Environment) -> None:
    """Set the variable of the numeric intent `key`, rounded down into HCCL's range, and note any change.

    For example, HCCL_RDMA_TC takes multiples of 4, so 162 becomes 160. A value below the range becomes its minimum.
    """
    name, allowed = NUMERIC_VARIABLES[key]
    if key == "rdma_timeout" and wanted == 0:
        value = allowed[-1]  # A timeout of 0 means "never", so the longest comes nearest.
    else:
        not_above = [candidate for candidate in allowed if candidate <= wanted]
        value = max(not_above, default=allowed[0])
    environment.set(name, value)
    if value == wanted:
        return

    note = f"changed backend.{key} from {wanted} to {value}: {name} takes {allowed[0]} to {allowed[-1]}"
    if allowed.step > 1:
        note += f" in multiples of {allowed.step}"
    if key == "rdma_traffic_class":
        note += ". Check that the class matches this site's switches"
    environment.notes.append(note)


def _set_timeouts(request: Request, environment: Environment) -> None:
    """Set how long HCCL waits, and what torch does when the wait runs out."""
    environment.variables.setdefault("HCCL_CONNECT_TIMEOUT", str(_DEFAULT_CONNECT_SECONDS))

    seconds = request.intents.timeout_seconds
    if request.given.get("HCCL_OP_EXPANSION_MODE") == "AIV" and seconds > LONGEST_AIV_SECONDS:
        environment.notes.append(
            f"changed backend.timeout_seconds from {seconds} to {LONGEST_AIV_SECONDS}, "
            "the most that HCCL_OP_EXPANSION_MODE=AIV allows"
        )
        seconds = LONGEST_AIV_SECONDS
    environment.set("HCCL_EXEC_TIMEOUT", seconds)

    if request.intents.blocking_wait:
        environment.set("TORCH_HCCL_BLOCKING_WAIT", 1)
        environment.notes.append("backend.blocking_wait turns the watchdog and asynchronous error handling off")
    else:
        environment.set("TORCH_HCCL_ASYNC_ERROR_HANDLING", 1)


def _ineffective_variables(given: Mapping[str, str], final: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each variable that is set, but will have no effect.

    `given` has the user's own variables. `final` has those together with the ones that the backend sets.
    """
    foreign = [name for name in given if name.startswith(_CUDA_PREFIXES)]
    if foreign:
        yield f"{', '.join(foreign)}: no effect on ascend. State the intent in [backend], which is translated"
    if "ASCEND_VISIBLE_DEVICES" in given:
        yield "ASCEND_VISIBLE_DEVICES is for the container runtime. Use backend.visible_devices"
    if final.get("ASCEND_LAUNCH_BLOCKING") == "1" and final.get("TASK_QUEUE_ENABLE", "0") != "0":
        yield "TASK_QUEUE_ENABLE has no effect: blocking launches force the task queue off"
    if final.get("TORCH_HCCL_BLOCKING_WAIT") == "1" and given.get("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0") != "0":
        yield "TORCH_HCCL_ASYNC_ERROR_HANDLING has no effect: a blocking wait removes the watchdog"

    affinity = given.get("CPU_AFFINITY_CONF", "0")
    if affinity != "0" and "force:1" not in affinity:
        yield "CPU_AFFINITY_CONF is skipped under a cpuset that conflicts with it, unless it has force:1"


SPEC = AscendSpec()

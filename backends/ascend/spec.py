"""Ascend's and HCCL's variables. The ranges are those of Atlas A2 and A3."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis

from ..allocator import allocator_settings, format_settings
from ..tools import output_of
from . import versions
from .variables import (
    LOG_LEVELS,
    LONGEST_AIV_SECONDS,
    LOWEST_SIZES_MB,
    NOT_WITH_EXPANDABLE_SEGMENTS,
    NUMERIC,
    VARIABLES,
    variable_problems,
)

_DEFAULT_CONNECT_SECONDS = 600  # HCCL's own 120 s is less than a large model takes to load.
#: All that `npu-smi info` says of the chip of an Atlas A3.
_UNSPECIFIC_CHIP = "Ascend910"


class AscendSpec(BackendSpec):
    name = "ascend"
    known_as = ("npu", "huawei", "cann")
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
        """A row of `npu-smi info` begins with an NPU's number and its chip. An A3 has one for each die."""
        rows = re.findall(r"^\| *(\d+) +(\S*9[15]0\S*) ", output_of("npu-smi", "info"), re.M)
        if rows and rows[0][1] == _UNSPECIFIC_CHIP:
            return [_chip_on_board(rows[0][0])] * len(rows)
        return [chip for _, chip in rows]

    def diagnose_install(self, is_needed: bool) -> Iterator[Diagnosis]:
        return versions.diagnose(is_needed)

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        yield from (Diagnosis("error", "variables", problem) for problem in variable_problems(variables))
        yield from (Diagnosis("warning", "variables", text) for text in _without_effect(variables, variables))

    def is_present(self) -> bool:
        return os.path.exists("/dev/davinci_manager")

    def environment(self, request: Request) -> Environment:
        intents, env = request.intents, Environment()
        if intents.visible_devices:
            devices = ",".join(map(str, sorted(intents.visible_devices)))
            env.set("ASCEND_RT_VISIBLE_DEVICES", devices)
            if sorted(intents.visible_devices) != intents.visible_devices:
                env.notes.append(f"changed backend.visible_devices to {devices}: CANN takes ascending lists only")
        _allocator(request, env)
        _network(request, env)
        _timeouts(request, env)
        if intents.deterministic:
            env.set("HCCL_DETERMINISTIC", "true")
            env.set("CLOSE_MATMUL_K_SHIFT", 1)
        if intents.log_level:
            env.set("ASCEND_GLOBAL_LOG_LEVEL", LOG_LEVELS[intents.log_level])
        if intents.blocking_launch:
            env.set("ASCEND_LAUNCH_BLOCKING", 1)
        _review(request, env)
        return env


def _chip_on_board(npu: str) -> str:
    """The name that torch_npu gives such a chip, as in Ascend910_9392."""
    board = output_of("npu-smi", "info", "-t", "board", "-i", npu, "-c", "0")
    model = re.search(r"^\s*NPU Name\s*:\s*(\S+)", board, re.M)
    return f"{_UNSPECIFIC_CHIP}_{model[1]}" if model else _UNSPECIFIC_CHIP


def _allocator(request: Request, env: Environment) -> None:
    if "PYTORCH_ALLOC_CONF" in request.given:
        env.unset.append("PYTORCH_NPU_ALLOC_CONF")
        env.notes.append("dropped PYTORCH_NPU_ALLOC_CONF: PYTORCH_ALLOC_CONF is given, and torch_npu dies on both")
        return
    env.unset.append("PYTORCH_ALLOC_CONF")
    settings = allocator_settings(request.intents, "ascend", env)

    def drop(key: str, reason: str) -> None:
        if settings.pop(key, None) is not None:
            env.notes.append(f"dropped backend.allocator.{key}: {reason}")

    if settings.get("expandable_segments") == "True":
        for key in NOT_WITH_EXPANDABLE_SEGMENTS:
            drop(key, "torch_npu refuses it together with expandable segments")
    if settings.get("pin_memory_expandable_segments") == "True":
        drop("pinned_mem_register", "torch_npu refuses it together with pin_memory_expandable_segments")
    for key, lowest in LOWEST_SIZES_MB.items():
        if int(settings.get(key, lowest)) < lowest:
            env.notes.append(f"changed backend.allocator.{key} from {settings[key]} to {lowest}, the lowest allowed")
            settings[key] = str(lowest)
    if "garbage_collection_threshold" in settings and "per_process_memory_fraction" not in settings:
        env.notes.append("backend.allocator.garbage_collection_threshold needs a per_process_memory_fraction to act")
    if "expandable_segments" not in settings:
        clashing = [key for key in NOT_WITH_EXPANDABLE_SEGMENTS if key in settings]
        settings["expandable_segments"] = str(not clashing)
        if clashing:
            env.notes.append(f"left expandable segments off: torch_npu refuses them together with {clashing[0]}")
    env.set("PYTORCH_NPU_ALLOC_CONF", format_settings(settings))


def _accepts(allowed: range) -> str:
    multiples = f" in multiples of {allowed.step}" if allowed.step > 1 else ""
    return f"{allowed[0]} to {allowed[-1]}{multiples}"


def _network(request: Request, env: Environment) -> None:
    intents = request.intents
    env.set("HCCL_SOCKET_IFNAME", intents.interface)
    for key, (name, allowed) in NUMERIC.items():
        if (wanted := getattr(intents, key)) is None:
            continue
        # An RDMA timeout of 0 means "never", so the longest comes nearest.
        never = key == "rdma_timeout" and wanted == 0
        value = allowed[-1] if never else max((v for v in allowed if v <= wanted), default=allowed[0])
        env.set(name, value)
        if value != wanted:
            advice = ". Check that the class matches this site's switches" if key == "rdma_traffic_class" else ""
            env.notes.append(
                f"changed backend.{key} from {wanted} to {value}: {name} takes {_accepts(allowed)}{advice}"
            )
    env.drop(intents, "each NPU has its own RoCE port, set up with hccn_tool", "rdma_adapters", "rdma_gid_index")
    if intents.algorithm == "ring":
        env.set("HCCL_ALGO", "level0:NA;level1:ring")
        env.notes.append(
            "changed backend.algorithm to level0:NA;level1:ring: HCCL lets you choose between servers only"
        )
    else:
        env.drop(intents, "HCCL has no tree", "algorithm")


def _timeouts(request: Request, env: Environment) -> None:
    env.variables.setdefault("HCCL_CONNECT_TIMEOUT", str(_DEFAULT_CONNECT_SECONDS))
    seconds = request.intents.timeout_seconds
    if request.given.get("HCCL_OP_EXPANSION_MODE") == "AIV" and seconds > LONGEST_AIV_SECONDS:
        env.notes.append(
            f"changed backend.timeout_seconds from {seconds} to {LONGEST_AIV_SECONDS}, "
            "the most that HCCL_OP_EXPANSION_MODE=AIV allows"
        )
        seconds = LONGEST_AIV_SECONDS
    env.set("HCCL_EXEC_TIMEOUT", seconds)
    if request.intents.blocking_wait:
        env.set("TORCH_HCCL_BLOCKING_WAIT", 1)
        env.notes.append("backend.blocking_wait turns the watchdog and asynchronous error handling off")
    else:
        env.set("TORCH_HCCL_ASYNC_ERROR_HANDLING", 1)


def _review(request: Request, env: Environment) -> None:
    """Report what is wrong with the variables that pass through as written."""
    env.notes += [f"passed as written, but {problem}" for problem in variable_problems(request.given)]
    env.notes += _without_effect(request.given, env.variables | dict(request.given))


def _without_effect(given: Mapping[str, str], final: Mapping[str, str]) -> Iterator[str]:
    """Of the `given` variables, among the `final` ones."""
    if foreign := [
        name for name in given if name.startswith(("NCCL_", "TORCH_NCCL_", "PYTORCH_CUDA_", "CUDA_VISIBLE_"))
    ]:
        yield f"{', '.join(foreign)}: no effect on ascend. State the intent in [backend], which is translated"
    if "ASCEND_VISIBLE_DEVICES" in given:
        yield "ASCEND_VISIBLE_DEVICES is for the container runtime. Use backend.visible_devices"
    if final.get("ASCEND_LAUNCH_BLOCKING") == "1" and final.get("TASK_QUEUE_ENABLE", "0") != "0":
        yield "TASK_QUEUE_ENABLE has no effect: blocking launches force the task queue off"
    if final.get("TORCH_HCCL_BLOCKING_WAIT") == "1" and given.get("TORCH_HCCL_ASYNC_ERROR_HANDLING", "0") != "0":
        yield "TORCH_HCCL_ASYNC_ERROR_HANDLING has no effect: a blocking wait removes the watchdog"
    if given.get("CPU_AFFINITY_CONF", "0") != "0" and "force:1" not in given["CPU_AFFINITY_CONF"]:
        yield "CPU_AFFINITY_CONF is skipped under a cpuset that conflicts with it, unless it has force:1"


SPEC = AscendSpec()

"""Describes the Ascend platform and lists its NPUs, without importing torch."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis

from ..tools import run_vendor_tool
from . import versions
from .environment import build_environment, find_ineffective_variables
from .variables import VARIABLES, find_variable_problems

#: `npu-smi info` gives the chip of an Atlas A3 this name, which does not identify the model.
_GENERIC_CHIP_NAME = "Ascend910"
#: Matches a row of `npu-smi info` such as "| 0     910B2     | OK". An Atlas A3 has one row for each die.
_DEVICE_ROW = re.compile(r"^\| *(?P<number>\d+) +(?P<chip>\S*9[15]0\S*) ", re.MULTILINE)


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
        "memory.frozen_dtype": "may fail: neither float8 nor bitsandbytes' NF4 has been tried on an NPU",
        "memory.text_encoder_4bit": "may fail: it needs bitsandbytes, made for CUDA. Drop it, or prepare elsewhere",
        "optimizer.name": "may fail: it needs bitsandbytes, made for CUDA. Use adamw_optimi",
    }

    hardware = Path(__file__).with_name("hardware.toml")
    fused_kernel_names = ("rms_norm", "swiglu", "rotary")
    visible_devices = "ASCEND_RT_VISIBLE_DEVICES"
    resources: Mapping[str, str] = {"slurm": "npu", "kubernetes": "huawei.com/Ascend910"}
    libraries: Mapping[str, str] = {"torch-npu": "torch_npu"}
    load_advice = (
        "torch_npu needs CANN, with its set_env.sh sourced, and torch's CPU build. "
        "To train on another platform, run: pip uninstall torch-npu"
    )

    def device_names(self) -> list[str]:
        """Return the chip name of each NPU that `npu-smi info` lists. The list is empty if the tool is missing."""
        rows = list(_DEVICE_ROW.finditer(run_vendor_tool("npu-smi", "info")))
        if rows and rows[0]["chip"] == _GENERIC_CHIP_NAME:
            name = _query_chip_name(rows[0]["number"])
            return [name] * len(rows)
        return [row["chip"] for row in rows]

    def diagnose_install(self, is_needed: bool) -> Iterator[Diagnosis]:
        return versions.diagnose(is_needed)

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        """For `xb doctor`, yield an error for each invalid variable, and a warning for each that has no effect."""
        for problem in find_variable_problems(variables):
            yield Diagnosis("error", "variables", problem)
        for warning in find_ineffective_variables(user_variables=variables, all_variables=variables):
            yield Diagnosis("warning", "variables", warning)

    def is_present(self) -> bool:
        return os.path.exists("/dev/davinci_manager")

    def environment(self, request: Request) -> Environment:
        return build_environment(request)


def _query_chip_name(npu_number: str) -> str:
    """Return the name that torch_npu gives the chip of an Atlas A3, such as Ascend910_9392."""
    board = run_vendor_tool("npu-smi", "info", "-t", "board", "-i", npu_number, "-c", "0")
    # The output has a line such as "NPU Name : 9392".
    model = re.search(r"^\s*NPU Name\s*:\s*(\S+)", board, re.MULTILINE)
    if model is None:
        return _GENERIC_CHIP_NAME
    return f"{_GENERIC_CHIP_NAME}_{model[1]}"


SPEC = AscendSpec()

"""Describes the CUDA platform and lists its GPUs, without importing torch."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from xbackend.spec.backend import BackendSpec, Environment, Request
from xbackend.spec.diagnosis import Diagnosis

from ..tools import run_vendor_tool
from .environment import build_environment
from .variables import VARIABLES

#: One of these files exists wherever NVIDIA's driver is loaded: the first on Linux, and the second under WSL.
_DRIVER_FILES = ("/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so")


class CudaSpec(BackendSpec):
    """NVIDIA GPUs, over NCCL."""

    name = "cuda"
    known_as = ("gpu", "nvidia")
    collectives = "nccl"
    runtime = f"{__package__}.runtime:load"
    variables = VARIABLES
    variable_prefixes = ("NCCL_", "TORCH_NCCL_", "CUDA_", "PYTORCH_CUDA_")
    hardware = Path(__file__).with_name("hardware.toml")
    fused_kernel_names = ("rms_norm",)
    visible_devices = "CUDA_VISIBLE_DEVICES"
    resources: Mapping[str, str] = {"slurm": "gpu", "kubernetes": "nvidia.com/gpu"}

    def is_present(self) -> bool:
        """Return whether NVIDIA's driver is loaded, and CUDA_VISIBLE_DEVICES does not hide every GPU."""
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return False
        return any(os.path.exists(file) for file in _DRIVER_FILES)

    def device_names(self) -> list[str]:
        return _query_gpus("name")

    def visible_device_names(self, listed: str | None) -> list[str]:
        """Return the names of the GPUs that are visible when CUDA_VISIBLE_DEVICES is `listed` (None if it is unset).

        Entries are indices ("0,1") or UUID prefixes ("GPU-8f6a"). The list ends at the first entry that does not
        identify exactly one GPU, which includes a MIG instance.
        """
        if listed is None or not listed.strip().startswith(("GPU-", "MIG-")):
            return super().visible_device_names(listed)

        name_by_uuid = dict(zip(_query_gpus("uuid"), self.device_names(), strict=False))
        visible = []
        for entry in listed.split(","):
            prefix = entry.strip()
            # A MIG instance matches no GPU. That is intended, because the planner has figures only for whole GPUs.
            matches = [name for uuid, name in name_by_uuid.items() if uuid.startswith(prefix)]
            if not prefix or len(matches) != 1:
                break
            visible.append(matches[0])
        return visible

    def diagnose_variables(self, variables: Mapping[str, str]) -> Iterator[Diagnosis]:
        """For `xb doctor`, yield a warning for each variable that is invalid, has no effect, or slows training."""
        # The list of devices is not checked, because it may give UUIDs.
        checked = {name: value for name, value in variables.items() if name != self.visible_devices}
        problems = [diagnosis.text for diagnosis in super().diagnose_variables(checked)]
        if "PYTORCH_ALLOC_CONF" in variables:
            problems.append("PYTORCH_ALLOC_CONF is overridden by PYTORCH_CUDA_ALLOC_CONF, which xbackend sets")
        if variables.get("CUDA_LAUNCH_BLOCKING") == "1":
            problems.append("CUDA_LAUNCH_BLOCKING=1 is for debugging, and makes training slow")

        # None of these is an error, because NCCL ignores a value that it does not recognise.
        for problem in problems:
            yield Diagnosis("warning", "variables", problem)

    def environment(self, request: Request) -> Environment:
        return build_environment(request)


def _query_gpus(field: str) -> list[str]:
    """Return one of nvidia-smi's fields for every GPU, or nothing if the tool is missing."""
    return run_vendor_tool("nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader").splitlines()


SPEC = CudaSpec()

"""The Ascend backend, on torch_npu. It never imports `transfer_to_npu`, which patches the whole process."""

import os
from datetime import timedelta

import torch

from xbackend.backend import Backend
from xbackend.errors import InputError
from xbackend.spec.intents import Intents

from ..accelerator import AcceleratorBackend, Driver, unavailable
from ..emulation import AscendStandIn, stand_in_driver
from .spec import longest_wait_seconds


class AscendBackend(AcceleratorBackend):
    device_type = "npu"
    collectives = "hccl"

    @property
    def group_timeout(self) -> timedelta:
        return timedelta(seconds=max(self.intents.timeout_seconds, longest_wait_seconds(os.environ)) + 30)

    def _select_device(self, local_rank: int) -> torch.device:
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if listed and len(listed.split(",")) != self.device_count():
            raise InputError(
                f"ASCEND_RT_VISIBLE_DEVICES={listed} gives only {self.device_count()} devices. CANN numbers them "
                "from 0 without gaps, which npu-smi may not. Correct backend.visible_devices or the variable."
            )
        device = super()._select_device(local_rank)
        self._api.set_compile_mode(jit_compile=False)
        if self.intents.tf32 is not None:
            # HF32 is Ascend's reduced fp32. torch's TF32 switches do not reach it.
            self._api.matmul.allow_hf32 = self.intents.tf32
            self._api.conv.allow_hf32 = self.intents.tf32
        return device


def _real_driver() -> Driver:
    try:
        import torch_npu
    except (ImportError, OSError, RuntimeError) as error:
        reason = f"torch_npu does not load ({error}); it needs the `ascend` extra, and CANN's set_env.sh sourced"
        raise InputError(unavailable("ascend", reason)) from None
    return Driver(torch_npu.npu)


def load(intents: Intents, emulate: bool) -> Backend:
    driver = stand_in_driver(AscendStandIn()) if emulate else _real_driver()
    if not driver.api.is_available():
        reason = "no NPU is visible (check npu-smi info, and that ASCEND_RT_VISIBLE_DEVICES is in ascending order)"
        raise InputError(unavailable("ascend", reason))
    return AscendBackend(intents, driver)

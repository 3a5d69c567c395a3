"""Declares which jobs the deepspeed engine can run, and which it must adjust. This module does not import torch."""

from collections.abc import Iterator

from xbackend.job.engine_spec import EngineSpec
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.messages import note


class DeepSpeedSpec(EngineSpec):
    """DeepSpeed has every ZeRO stage, offloading and pipelines, but no tensor, context or expert parallelism."""

    name = "deepspeed"
    preference = 2
    runtime = "xbackend.engines.deepspeed.engine:DeepSpeedEngine"
    ignored_parallel_keys = ("virtual_stages", "overlap_param_gather")

    def find_unsupported_settings(self, job: Job) -> Iterator[str]:
        """Yield the job's settings that this engine cannot run on any devices."""
        parallel = job.parallel
        if parallel.tp > 1:
            yield f"parallel.tp = {parallel.tp}"
        if parallel.cp > 1:
            yield f"parallel.cp = {parallel.cp}"
        if parallel.ep > 1:
            yield f"parallel.ep = {parallel.ep}"
        if parallel.pp > 1 and parallel.zero > 1:
            yield f"parallel.zero = {parallel.zero} together with parallel.pp = {parallel.pp}"
        if job.memory.offload_optimizer and parallel.zero == 0:
            yield "memory.offload_optimizer without parallel.zero = 1, 2 or 3"
        if job.memory.offload_parameters and parallel.zero != 3:
            yield "memory.offload_parameters without parallel.zero = 3"
        yield from self._find_zero_3_frozen_weight_settings(job)
        yield from self._find_bf16_gradient_settings(job)

    def adjust(self, job: Job) -> Job:
        """Turn ZeRO 1 on for a half-precision job with AdamW, because only ZeRO accumulates gradients in fp32."""
        is_half_precision = job.train.precision != "fp32"
        if job.parallel.zero == 0 and is_half_precision and not reason_for_unsharded_state(job):
            note(f"changed parallel.zero to 1: without ZeRO, DeepSpeed would add up gradients in {job.train.precision}")
            return job.with_values(parallel={"zero": 1})
        return job


SPEC = DeepSpeedSpec()

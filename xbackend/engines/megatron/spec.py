"""Declares which jobs the megatron engine can run. This module does not import torch."""

from collections.abc import Iterator

from xbackend.job.divisors import format_nearest_multiples
from xbackend.job.engine_spec import EngineSpec
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job


class MegatronSpec(EngineSpec):
    """megatron-core has every parallel axis, but only AdamW, ZeRO up to stage 1, and no offloading."""

    name = "megatron"
    preference = 1
    runtime = "xbackend.engines.megatron.engine:MegatronEngine"

    def find_unsupported_settings(self, job: Job) -> Iterator[str]:
        """Yield the job's settings that this engine cannot run on any devices."""
        if job.parallel.zero > 1:
            yield f"parallel.zero = {job.parallel.zero}"
        unsharded_setting = reason_for_unsharded_state(job)
        if unsharded_setting:
            yield unsharded_setting
        yield from self._find_offload_settings(job)

    def batch_problems(self, job: Job) -> Iterator[str]:
        """Yield a message if an interleaved pipeline cannot run the job's number of micro-batches."""
        parallel = job.parallel
        if parallel.virtual_stages > 1 and job.micro_batches % parallel.pp != 0:
            batch_multiple = job.train.micro_batch_size * job.dp * parallel.pp
            yield (
                f"interleaving needs the micro-batches of an update, {job.micro_batches}, to be a multiple of "
                f"parallel.pp = {parallel.pp}. Use train.global_batch_size = "
                f"{format_nearest_multiples(job.global_batch_size, batch_multiple)}, or parallel.virtual_stages = 1."
            )

    def needs_ordered_launches(self, job: Job) -> bool:
        """Return whether kernels must start in the order of their launches, so that collectives overlap compute."""
        return job.parallel.tp > 1 or job.parallel.cp > 1


SPEC = MegatronSpec()

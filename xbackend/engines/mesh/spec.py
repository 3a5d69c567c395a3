"""Declares which jobs the mesh engine can run. This module does not import torch."""

from collections.abc import Iterator

from xbackend.job.engine_spec import EngineSpec
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job


class MeshSpec(EngineSpec):
    """The mesh engine combines every ZeRO stage with TP and PP, but has no context parallelism or offloading."""

    name = "mesh"
    preference = 3
    runtime = "xbackend.engines.mesh.engine:MeshEngine"
    ignored_parallel_keys = ("virtual_stages", "overlap_grad_reduce", "overlap_param_gather", "bucket_elements")

    def find_unsupported_settings(self, job: Job) -> Iterator[str]:
        """Yield the job's settings that this engine cannot run on any devices."""
        if job.parallel.cp > 1:
            yield f"parallel.cp = {job.parallel.cp}"
        unsharded_setting = reason_for_unsharded_state(job)
        if unsharded_setting and job.parallel.pp > 1:
            yield f"{unsharded_setting} together with parallel.pp = {job.parallel.pp}"
        yield from self._find_offload_settings(job)
        yield from self._find_zero_3_frozen_weight_settings(job)
        yield from self._find_bf16_gradient_settings(job)


SPEC = MeshSpec()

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
    ignores = ("virtual_stages", "overlap_grad_reduce", "overlap_param_gather", "bucket_elements")

    def lacks(self, job: Job) -> Iterator[str]:
        """Yield the job's settings that this engine cannot run on any devices."""
        if job.parallel.cp > 1:
            yield f"parallel.cp = {job.parallel.cp}"
        unsharded_setting = reason_for_unsharded_state(job)
        if unsharded_setting and job.parallel.pp > 1:
            yield f"{unsharded_setting} together with parallel.pp = {job.parallel.pp}"
        yield from self._offloading(job)
        yield from self._frozen_storage_with_zero_3(job)
        yield from self._half_gradients(job)


SPEC = MeshSpec()

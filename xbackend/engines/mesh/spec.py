"""What the mesh engine cannot run."""

from collections.abc import Iterator

from xbackend.job.optimizer import whole_state
from xbackend.job.schema import Job
from xbackend.spec.engine import EngineSpec


class MeshSpec(EngineSpec):
    runtime = "xbackend.engines.mesh.engine:MeshEngine"
    ignores = ("virtual_stages", "overlap_grad_reduce", "overlap_param_gather", "bucket_elements")

    def lacks(self, job: Job) -> Iterator[str]:
        if job.parallel.cp > 1:
            yield f"parallel.cp = {job.parallel.cp}"
        if (cause := whole_state(job)) and job.parallel.pp > 1:
            yield f"{cause} together with parallel.pp = {job.parallel.pp}"
        yield from self._offloading(job)
        yield from self._storing_apart(job)
        yield from self._half_gradients(job)


SPEC = MeshSpec()

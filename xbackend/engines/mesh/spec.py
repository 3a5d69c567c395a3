"""What the mesh engine cannot run."""

from collections.abc import Iterator

from xbackend.job.schema import Job
from xbackend.spec.engine import EngineSpec


class MeshSpec(EngineSpec):
    runtime = "xbackend.engines.mesh.engine:MeshEngine"
    ignores = ("virtual_stages", "overlap_grad_reduce", "overlap_param_gather", "bucket_elements")

    def lacks(self, job: Job) -> Iterator[str]:
        if job.parallel.cp > 1:
            yield f"parallel.cp = {job.parallel.cp}"
        yield from self._offloading(job)


SPEC = MeshSpec()

"""What the deepspeed engine cannot run."""

from collections.abc import Iterator

from xbackend.job.engine_spec import EngineSpec
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job
from xbackend.messages import note


class DeepSpeedSpec(EngineSpec):
    name = "deepspeed"
    preference = 2
    runtime = "xbackend.engines.deepspeed.engine:DeepSpeedEngine"
    ignores = ("virtual_stages", "overlap_param_gather")

    def lacks(self, job: Job) -> Iterator[str]:
        parallel = job.parallel
        for key in ("tp", "cp"):
            if getattr(parallel, key) > 1:
                yield f"parallel.{key} = {getattr(parallel, key)}"
        if parallel.pp > 1 and parallel.zero > 1:
            yield f"parallel.zero = {parallel.zero} together with parallel.pp = {parallel.pp}"
        if job.memory.offload_optimizer and parallel.zero == 0:
            yield "memory.offload_optimizer without parallel.zero = 1, 2 or 3"
        if job.memory.offload_parameters and parallel.zero != 3:
            yield "memory.offload_parameters without parallel.zero = 3"
        yield from self._storing_apart(job)
        yield from self._half_gradients(job)

    def adjust(self, job: Job) -> Job:
        if job.parallel.zero == 0 and job.train.precision != "fp32" and not reason_for_unsharded_state(job):
            note(f"changed parallel.zero to 1: without ZeRO, DeepSpeed would add up gradients in {job.train.precision}")
            return job.with_values(parallel={"zero": 1})
        return job


SPEC = DeepSpeedSpec()

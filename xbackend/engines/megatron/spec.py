"""What the megatron engine cannot run."""

from collections.abc import Iterator

from xbackend.job.divisors import nearest_multiples
from xbackend.job.engine_spec import EngineSpec
from xbackend.job.optimizer import reason_for_unsharded_state
from xbackend.job.schema import Job


class MegatronSpec(EngineSpec):
    name = "megatron"
    preference = 1
    runtime = "xbackend.engines.megatron.engine:MegatronEngine"

    def lacks(self, job: Job) -> Iterator[str]:
        if job.parallel.zero > 1:
            yield f"parallel.zero = {job.parallel.zero}"
        if cause := reason_for_unsharded_state(job):
            yield cause
        yield from self._offloading(job)

    def batch_problems(self, job: Job) -> Iterator[str]:
        parallel = job.parallel
        if parallel.virtual_stages > 1 and job.micro_batches % parallel.pp:
            one_round = job.train.micro_batch_size * job.dp * parallel.pp
            yield (
                f"interleaving needs the micro-batches of an update, {job.micro_batches}, to be a multiple of "
                f"parallel.pp = {parallel.pp}. Use train.global_batch_size = "
                f"{nearest_multiples(job.global_batch_size, one_round)}, or parallel.virtual_stages = 1."
            )

    def needs_ordered_launches(self, job: Job) -> bool:
        return job.parallel.tp > 1 or job.parallel.cp > 1


SPEC = MegatronSpec()

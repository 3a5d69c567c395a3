"""What the megatron engine cannot run."""

from xbackend.job.checks import nearest_multiples
from xbackend.job.schema import Job
from xbackend.spec.engine import EngineSpec


class MegatronSpec(EngineSpec):
    runtime = "xbackend.engines.megatron.engine:MegatronEngine"

    def refusals(self, job: Job) -> list[str]:
        parallel, problems = job.parallel, []
        if parallel.zero > 1:
            problems.append(
                f"parallel.zero is {parallel.zero}, but the megatron engine shards only the optimizer's state. "
                "Use parallel.zero = 1, which is its distributed optimizer, or 0."
            )
        if parallel.virtual_stages > 1 and job.micro_batches % parallel.pp:
            one_round = job.train.micro_batch_size * job.dp * parallel.pp
            problems.append(
                f"interleaving needs the micro-batches of an update, {job.micro_batches}, to be a multiple of "
                f"parallel.pp = {parallel.pp}. Use train.global_batch_size = "
                f"{nearest_multiples(job.global_batch_size, one_round)}, or parallel.virtual_stages = 1."
            )
        return problems

    def needs_ordered_launches(self, job: Job) -> bool:
        return job.parallel.tp > 1 or job.parallel.cp > 1


SPEC = MegatronSpec()

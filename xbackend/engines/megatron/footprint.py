"""The memory and traffic of megatron-core's data parallelism and optimizer."""

from xbackend.job.footprint import Footprint, Holding, gradient_bytes, working_bytes
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec


def footprint(job: Job, holding: Holding, platform: BackendSpec) -> Footprint:
    parallel, working, gradient = job.parallel, working_bytes(job), gradient_bytes(job)
    updated = holding.trained / (job.dp * parallel.cp if parallel.zero else 1)
    return Footprint(
        weights=holding.trained * working + holding.frozen_bytes,
        gradients=holding.trained * gradient,
        in_update=4 * updated * (gradient < 4),
        optimizer=updated * (8 + 4 * (working < 4)),
        ema=4 * updated * bool(job.ema),
        updated=updated,
        ring_bytes_per_update=holding.trained * (gradient + (working if parallel.zero else gradient)),
        overlaps=parallel.overlap_grad_reduce is not False,
    )

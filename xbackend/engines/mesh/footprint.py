"""The memory and traffic of FSDP2, as the mesh engine uses it."""

from dataclasses import replace

from xbackend.job.footprint import Footprint, Holding, state_bytes, working_bytes
from xbackend.job.optimizer import has_masters
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec


def footprint(job: Job, holding: Holding, platform: BackendSpec) -> Footprint:
    zero, working, master = job.parallel.zero, working_bytes(job), 4 if has_masters(job) else working_bytes(job)
    shards = job.dp if zero else 1
    updated, whole = holding.trained / shards, holding.trained * working + holding.frozen_bytes
    plain = Footprint(
        weights=whole,
        gradients=4 * holding.trained,
        gradients_grow=True,
        optimizer=updated * state_bytes(job),
        ema=4 * updated * bool(job.ema),
        updated=updated,
        # torch's schedule has a buffer for each micro-batch, in either direction.
        crossing_buffers=2 * job.micro_batches,
    )
    if job.dp == 1 and working == 4:
        return plain
    # A pipeline reduces only after its last micro-batch.
    each_round = zero >= 2 and job.parallel.pp == 1
    is_whole_kept = not each_round and job.micro_batches > 1
    return replace(
        plain,
        weights=updated * master + holding.frozen_bytes / shards,
        gradients=4 * holding.trained if is_whole_kept else updated * master,
        buffers=holding.ends * working + (0 if zero == 3 else whole - holding.ends * working),
        # Stage 3 gathers the next block too. The block before is still being reduced.
        per_weight=2 * working * (zero == 3),
        per_gradient=4 * (not is_whole_kept),
        per_gradient_after=working + 4 * (1 + (not is_whole_kept)),
        # The output's gradients wait for the input's, with which they are reduced.
        in_blocks=holding.ends_trained * working / 2 * (not is_whole_kept),
        in_ends=(holding.block * working if zero == 3 else 0),
        in_update=holding.ends_trained * (working + 4),
        ring_bytes_per_round=4 * holding.trained * each_round + 2 * whole * (zero == 3),
        ring_bytes_per_update=4 * holding.trained * (not each_round) * (1 + (zero == 0)) + whole * (zero in (1, 2)),
    )

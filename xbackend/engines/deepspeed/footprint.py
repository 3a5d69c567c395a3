"""The memory and traffic of DeepSpeed's ZeRO stages."""

from xbackend.job.footprint import Footprint, Holding, gradient_bytes, state_bytes, working_bytes
from xbackend.job.optimizer import has_masters
from xbackend.job.schema import Job
from xbackend.spec.backend import BackendSpec

BUCKET_ELEMENTS = 50_000_000
#: Without ZeRO, it flattens gradients into buckets of this size, whatever the config says.
_PLAIN_BUCKET_ELEMENTS = 500_000_000


def footprint(job: Job, holding: Holding, platform: BackendSpec) -> Footprint:
    zero, memory, trained, working = job.parallel.zero, job.memory, holding.trained, working_bytes(job)
    bucket = job.parallel.bucket_elements or platform.bucket_elements or BUCKET_ELEMENTS
    updated, whole = trained / (job.dp if zero else 1), trained * working + holding.frozen_bytes
    on_device = not memory.offload_optimizer or not platform.is_accelerator
    masters = 4 * (zero > 0 or (working < 4 and has_masters(job)))
    # Stage 1 in bf16 adds the gradients up in a lasting buffer, and keeps their own tensors too.
    is_buffered = zero == 1 and job.train.precision == "bf16" and not memory.offload_optimizer
    gradient = gradient_bytes(job) + working * is_buffered
    gathered = (2 * holding.block + bucket) * working * (zero == 3)
    return Footprint(
        weights=whole if zero < 3 else whole / job.dp * (not memory.offload_parameters or not platform.is_accelerator),
        gradients=gradient * (trained if zero < 2 else updated * on_device),
        gradients_grow=zero < 2 and not is_buffered,
        optimizer=updated * (masters + state_bytes(job)) * on_device,
        ema=4 * updated * bool(job.ema) * on_device,
        updated=updated,
        in_blocks=gathered + 2 * 4 * bucket * (zero > 1),
        in_ends=gathered + 2 * 4 * bucket * (zero > 1),
        in_update=4 * updated * on_device * (not is_buffered) if zero else 4 * min(trained, _PLAIN_BUCKET_ELEMENTS),
        ring_bytes_per_round=4 * trained * (zero > 1) * (2 if zero == 2 else 1) + 2 * whole * (zero == 3),
        ring_bytes_per_update=2 * 4 * trained * (zero < 2) + trained * working * (zero in (1, 2)),
        host_bytes_per_round=4 * updated * (memory.offload_optimizer and zero > 1)
        + 2 * whole / job.dp * memory.offload_parameters,
        overlaps=False,
    )

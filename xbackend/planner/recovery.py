"""Builds the advice that is printed after a run has run out of device memory.

The estimate may have said that the job fits, so asking the planner what fits is not enough. This module plans for a
smaller imaginary device instead, so that each suggestion needs clearly less memory than the job that failed.
"""

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.planner.advice import suggest_remedies
from xbackend.planner.estimate import Estimate, Estimator
from xbackend.ranks import RankInfo

#: A remedy may take at most this share of the memory that the failed job was estimated to take.
_REMEDY_MEMORY_FRACTION = 0.85


def out_of_memory_advice(
    rank_info: RankInfo | None, file: JobFile, model: ResolvedModel, hardware: Hardware
) -> list[str]:
    """Return lines that give the failed job's estimate, and the changes that would need clearly less memory.

    `rank_info` is unused: the launcher passes it to every worker function.
    """
    estimator = Estimator(file.job, model, hardware)
    estimate = estimator(file.job)
    needed_gib = estimate.peak_memory.total / GIB
    summary = (
        f"The estimate is {needed_gib:.1f} GiB per rank, where {hardware.name} has {estimate.capacity_bytes / GIB:.1f}."
    )
    if estimate.fits and not estimate.barely_fits:
        summary += " The job should have fitted, so check whether another process holds memory."

    cautious_estimator = Estimator(file.job, model, _with_less_memory(hardware, estimate))
    remedies = list(suggest_remedies(file, model, cautious_estimator, searched_keys=()))
    if not remedies:
        return [f"{summary} No layout needs much less memory. Shorten the samples, or use a smaller model."]
    indented_remedies = [f"  {remedy}" for remedy in remedies]
    return [f"{summary} These options need less memory:", *indented_remedies]


def _with_less_memory(hardware: Hardware, failed: Estimate) -> Hardware:
    """Return a device so small that only layouts which need clearly less than `failed` fit on it."""
    # No layout can save the memory that the driver takes, so that part is not scaled down.
    reserved_allowance = (1 - _REMEDY_MEMORY_FRACTION) * hardware.reserved_gib * GIB
    allowed_bytes = _REMEDY_MEMORY_FRACTION * failed.peak_memory.total + reserved_allowance
    share_of_device = min(allowed_bytes / failed.capacity_bytes, 1)
    return hardware.model_copy(update={"memory_gib": hardware.memory_gib * share_of_device})

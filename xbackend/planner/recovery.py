"""Advice for a job that has run out of memory, whatever the estimate had been."""

from xbackend.hardware.table import GIB, Hardware
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.planner.advice import what_would_fit
from xbackend.planner.estimate import Estimator
from xbackend.ranks import RankInfo

#: Of a job that was expected to fit, a remedy takes at most this share of the memory.
_SAFER = 0.85


def after_running_out(rank_info: RankInfo | None, file: JobFile, model: ResolvedModel, hardware: Hardware) -> list[str]:
    """For a settled job."""
    estimate = Estimator(file.job, model, hardware)(file.job)
    needed = estimate.fullest.total
    lines = [
        f"The estimate is {needed / GIB:.1f} GiB per rank, where {hardware.name} has {estimate.capacity / GIB:.1f}."
    ]
    if estimate.fits and not estimate.is_tight:
        lines.append("So see whether another process holds memory.")
    # What a process takes by itself is no layout's to save.
    allowed = _SAFER * needed + (1 - _SAFER) * hardware.reserved_gib * GIB
    smaller = hardware.model_copy(update={"memory_gib": hardware.memory_gib * min(allowed / estimate.capacity, 1)})
    remedies = list(what_would_fit(file, model, Estimator(file.job, model, smaller), open_keys=()))
    if not remedies:
        return [" ".join([*lines, "No layout takes much less: shorten the samples, or take a smaller model."])]
    return [" ".join([*lines, "These need less:"]), *(f"  {remedy}" for remedy in remedies)]

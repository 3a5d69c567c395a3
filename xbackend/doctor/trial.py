"""The entry point of the doctor's workers: checks one device, and summarizes the results of all ranks."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from xbackend.doctor.collectives import check_collectives
from xbackend.doctor.kernels import check_kernels
from xbackend.ranks import RankInfo
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


@dataclass(frozen=True)
class _RankReport:
    """The results that one rank shares with the others."""

    device_name: str
    #: Every rank checks the same kernels in the same order.
    kernels: list[Diagnosis]


def check_device(rank_info: RankInfo, platform: str, emulate: bool, settings: Intents) -> list[Diagnosis]:
    """Start a backend, check its collectives and kernels, and return diagnoses that summarize all ranks.

    Every rank must call this. The backend is started with `settings`, which is a job's `[backend]` table.
    """
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated")
    with backend_spec(platform).load(settings, emulate) as backend:
        backend.start(rank_info)
        diagnoses = list(check_collectives(backend))
        if not backend.supports(torch.bfloat16):
            diagnoses.append(Diagnosis("warning", "bf16", f"{backend.describe()} lacks bf16. Train in fp16 or fp32"))

        local_report = _RankReport(backend.describe(), list(check_kernels(backend)))
        reports = [local_report] * backend.world_size
        dist.all_gather_object(reports, local_report)

    kernels_by_rank = [report.kernels for report in reports]
    for kernel_on_each_rank in zip(*kernels_by_rank, strict=True):
        diagnoses.append(_summarize_kernel(kernel_on_each_rank))
    return [_summarize_devices(reports), *diagnoses]


def _summarize_devices(reports: Sequence[_RankReport]) -> Diagnosis:
    """Count the devices by name, and warn if they are not all of one kind."""
    counts = Counter(report.device_name for report in reports)
    text = ", ".join(f"{count} x {name}" for name, count in counts.items())
    if len(counts) > 1:
        return Diagnosis("warning", "devices", text)
    return Diagnosis("ok", "devices", text)


def _summarize_kernel(diagnoses_by_rank: Sequence[Diagnosis]) -> Diagnosis:
    """Return the first error with a list of the ranks that failed, or rank 0's figures if none failed."""
    failed_ranks = [rank for rank, diagnosis in enumerate(diagnoses_by_rank) if diagnosis.status == "error"]
    if not failed_ranks:
        return diagnoses_by_rank[0]
    first_error = diagnoses_by_rank[failed_ranks[0]]
    return replace(first_error, text=f"on ranks {failed_ranks}: {first_error.text}")

"""What each of the doctor's workers does on its device."""

import warnings

import torch
import torch.distributed as dist

from xbackend.doctor.collectives import check_collectives
from xbackend.doctor.kernels import check_kernels
from xbackend.ranks import RankInfo
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def try_device(rank_info: RankInfo, platform: str, emulate: bool, intents: Intents) -> list[Diagnosis]:
    """Every rank's errors, or else the first rank's figures."""
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated")
    with backend_spec(platform).load(intents, emulate) as backend:
        backend.start(rank_info)
        found = list(check_collectives(backend))
        if not backend.supports(torch.bfloat16):
            found.append(Diagnosis("warning", "bf16", f"{backend.describe()} lacks it. Train in fp16 or fp32"))
        ranks: list[tuple[str, list[Diagnosis]]] = [("", [])] * backend.world_size
        dist.all_gather_object(ranks, (backend.describe(), list(check_kernels(backend))))
    names = [name for name, _ in ranks]
    devices = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    for results in zip(*(kernels for _, kernels in ranks), strict=True):
        failed = [rank for rank, result in enumerate(results) if result.status == "error"]
        first = results[failed[0] if failed else 0]
        found.append(Diagnosis(first.status, first.subject, f"on ranks {failed}: " * bool(failed) + first.text))
    return [Diagnosis("ok" if len({*names}) == 1 else "warning", "devices", devices), *found]

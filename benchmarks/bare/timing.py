"""What the bare loops share: a plain process group, the data, and metrics in our own format."""

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from xbackend.job.schema import Job
from xbackend.ranks import RankInfo
from xbackend.spec.registry import backend_spec


class Clock:
    """Its backend is never started, so none of our tuning applies: it only waits, and reads the memory."""

    def __init__(self, job: Job, platform: str) -> None:
        self.gauge = backend_spec(platform).load(job.backend)
        self._ends: list[float] = []

    def tick(self) -> None:
        self.gauge.synchronize()
        self._ends.append(time.perf_counter())

    def write(self, output: Path, device: torch.device) -> None:
        peak = torch.tensor([self.gauge.memory().peak_bytes], device=device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            lines = [{"step_seconds": b - a, "peak_memory_bytes": int(peak)} for a, b in itertools.pairwise(self._ends)]
            output.mkdir(exist_ok=True)
            (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        self.gauge.close()


def join(rank_info: RankInfo, platform: str) -> torch.device:
    os.environ.update(RANK=str(rank_info.rank), WORLD_SIZE=str(rank_info.world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(rank_info.local_size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(max(torch.get_num_threads() // rank_info.local_size, 1))
    collectives = "gloo" if platform == "cpu" else "nccl"
    dist.init_process_group(collectives, rank_info.rendezvous, rank=rank_info.rank, world_size=rank_info.world_size)
    return torch.device("cpu") if platform == "cpu" else torch.device(platform, rank_info.local_rank)


def time_updates(job: Job, platform: str, output: Path, device: torch.device, update: Callable[[], None]) -> None:
    clock = Clock(job, platform)
    if device.type == "cuda":  # Users load a model in its precision, where these loops cast one.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    clock.tick()
    for _ in range(job.train.steps or 0):
        update()
        clock.tick()
    clock.write(output, device)


def random_tokens(job: Job, seed: int) -> Iterator[Tensor]:
    generator, words = torch.Generator().manual_seed(seed), job.model.config["vocab_size"]
    while True:
        yield torch.randint(words, (job.train.micro_batch_size, job.data.seq_len), generator=generator)

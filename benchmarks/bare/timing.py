"""What the baseline loops share: a plain process group, random data, and metrics in xbackend's format."""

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

MAX_GRADIENT_NORM = 1.0


class UpdateClock:
    """Records when each update ends, and writes the times and the peak memory as a run's metrics."""

    def __init__(self, job: Job, platform: str) -> None:
        # The backend is never started, so none of xbackend's tuning applies. It only synchronizes and reads memory.
        self._backend = backend_spec(platform).load(job.backend)
        self._ticks: list[float] = []

    def tick(self) -> None:
        """Wait for the device, and note the time. Call this before the first update, and after each update."""
        self._backend.synchronize()
        self._ticks.append(time.perf_counter())

    def finish(self, output: Path, device: torch.device) -> None:
        """Write the metrics to the folder `output`, with the highest peak of any rank, and leave the process group."""
        peak_bytes = torch.tensor([self._backend.memory().peak_bytes], device=device)
        dist.all_reduce(peak_bytes, dist.ReduceOp.MAX)

        if dist.get_rank() == 0:
            output.mkdir(exist_ok=True)
            with (output / "metrics.jsonl").open("w") as file:
                for start, end in itertools.pairwise(self._ticks):
                    metrics = {"step_seconds": end - start, "peak_memory_bytes": int(peak_bytes)}
                    print(json.dumps(metrics), file=file)
        self._backend.close()


def join_process_group(rank_info: RankInfo, platform: str) -> torch.device:
    """Join a process group with the variables that torchrun would set, and return this rank's device."""
    os.environ.update(
        RANK=str(rank_info.rank),
        WORLD_SIZE=str(rank_info.world_size),
        LOCAL_WORLD_SIZE=str(rank_info.local_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
    )
    torch.set_num_threads(max(torch.get_num_threads() // rank_info.local_size, 1))

    collectives = "gloo" if platform == "cpu" else "nccl"
    dist.init_process_group(collectives, rank_info.rendezvous, rank=rank_info.rank, world_size=rank_info.world_size)
    if platform == "cpu":
        return torch.device("cpu")
    return torch.device(platform, rank_info.local_rank)


def time_updates(update: Callable[[], None], *, job: Job, platform: str, device: torch.device, output: Path) -> None:
    """Call `update` for each of the job's steps, and write the metrics to the folder `output`."""
    clock = UpdateClock(job, platform)
    if device.type == "cuda":
        # These loops build a model in fp32 and cast it, where users load one in its precision. That peak is left out.
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    clock.tick()
    for _ in range(job.train.steps or 0):
        update()
        clock.tick()
    clock.finish(output, device)


def generate_random_tokens(job: Job, seed: int) -> Iterator[Tensor]:
    """Yield random micro-batches of (samples, sequence) without end."""
    generator = torch.Generator().manual_seed(seed)
    vocabulary = job.model.config["vocab_size"]
    shape = (job.train.micro_batch_size, job.data.seq_len)
    while True:
        yield torch.randint(vocabulary, shape, generator=generator)

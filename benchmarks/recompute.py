"""CogVideoX's activation memory under selective recompute, beside that under diffusers' gradient checkpointing.

It is the most bytes in tensors during a forward and backward pass, above the weights, gradients and optimizer.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.bare.video import model_and_loss
from benchmarks.runs import command_line, plan_of
from benchmarks.workloads import changed, cogvideox, lay_out
from xbackend.kernels.tracer import LiveTensors
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_start, load_family
from xbackend.planner.workload import largest_sample
from xbackend.ranks import RankInfo
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import micro_batches
from xbackend.training.setup import load_engine


def _peak(passes: Callable[[], object]) -> int:
    """Of the second time, when the gradients exist."""
    passes()
    with LiveTensors() as live:
        passes()
    peak: int = live.peak
    return peak


def measure(rank_info: RankInfo, plan: RunPlan) -> tuple[int, int]:
    setup, job = plan.setup, plan.setup.job
    family, (model, loss) = load_family(setup.model, job.train.precision), model_and_loss(job, torch.device("cpu"))
    with backend_spec("cpu").load(job.backend) as backend:
        backend.start(rank_info)
        engine = load_engine(setup, family, backend)
        fill_start(engine.pieces("weight"), setup, family)
        batches = micro_batches(job, family, [largest_sample(job, family)], 0, 1)
        return _peak(lambda: torch.autograd.backward(loss(model))), _peak(lambda: engine.backward(batches))


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()
    tables = cogvideox("cpu", options.tiny)
    tables = changed(
        tables,
        model={"config": tables["model"]["config"] | {"num_layers": options.layers}},
        memory={"recompute": "selective"},
        train={"global_batch_size": 1},
        cluster={"devices_per_node": 1},
    )
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_of(lay_out(Path(folder), tables, steps=1))
        ((theirs, ours),) = run_workers(1, "benchmarks.recompute:measure", plan, timeout=900)
    print(f"activations {ours / theirs:.2f}x: {ours / 2**20:.0f} MiB, beside {theirs / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()

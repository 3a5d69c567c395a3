"""Measure CogVideoX's activation memory under selective recompute, beside diffusers' gradient checkpointing.

The figure is the most bytes in tensors during a forward and backward pass, above the weights, gradients and optimizer.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.bare.video import DenoisingLoss, build_model
from benchmarks.comparison import Pair
from benchmarks.runs import MIB, TIMEOUT_SECONDS, make_parser, plan_cpu_run
from benchmarks.workloads import make_cogvideox_job, with_changes, write_job_and_data
from xbackend.kernels.tracer import LiveTensors
from xbackend.launch.workers import run_workers
from xbackend.modeling.loading import fill_initial_weights, load_family
from xbackend.planner.workload import make_largest_sample
from xbackend.ranks import RankInfo
from xbackend.runplan import RunPlan
from xbackend.spec.registry import backend_spec
from xbackend.training.batches import build_micro_batches
from xbackend.training.setup import load_engine


def _peak_bytes(forward_and_backward: Callable[[], object]) -> int:
    """Return the peak bytes in new tensors during a second call, when the gradients exist already."""
    forward_and_backward()
    live_tensors = LiveTensors()
    with live_tensors:
        forward_and_backward()
    return live_tensors.peak_bytes


def measure(rank_info: RankInfo, plan: RunPlan) -> Pair[int]:
    """Return the peak activation bytes of the stock model and of ours."""
    setup = plan.setup
    job = setup.job
    family = load_family(setup.model, job.train.precision)
    stock_model = build_model(job, torch.device("cpu"))
    stock_loss = DenoisingLoss(job, torch.device("cpu"))

    with backend_spec("cpu").load(job.backend) as backend:
        backend.start(rank_info)
        engine = load_engine(setup, family, backend)
        fill_initial_weights(engine.pieces("weight"), setup, family)
        batches = build_micro_batches(job, family, [make_largest_sample(job, setup.model, family)], 0, 1)

        stock_peak = _peak_bytes(lambda: torch.autograd.backward(stock_loss(stock_model)))
        our_peak = _peak_bytes(lambda: engine.backward(batches))
    return Pair(baseline=stock_peak, ours=our_peak)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    options = parser.parse_args()

    tables = with_changes(
        make_cogvideox_job("cpu", tiny=options.tiny),
        memory={"recompute": "selective"},
        train={"global_batch_size": 1},
        cluster={"devices_per_node": 1},
    )
    tables["model"]["config"]["num_layers"] = options.layers
    with tempfile.TemporaryDirectory() as folder:
        plan = plan_cpu_run(write_job_and_data(Path(folder), tables, steps=1))
        (peaks,) = run_workers(1, "benchmarks.recompute:measure", plan, timeout=TIMEOUT_SECONDS)

    ratio = peaks.ours / peaks.baseline
    print(f"activations {ratio:.2f}x: {peaks.ours / MIB:.0f} MiB, beside {peaks.baseline / MIB:.0f} MiB")


if __name__ == "__main__":
    main()

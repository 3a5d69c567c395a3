"""The fault campaign: inject faults into runs at seeded moments. Each run must end bit for bit like an unbroken one."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.fault_injector import FAULT_KINDS, MOMENTS, RANKS, UPDATES_PER_FAULT, FaultInjector, Schedule, is_alive
from benchmarks.runs import TIMEOUT_SECONDS, Table, Tables, make_parser, read_metrics, write_job
from benchmarks.workloads import with_changes
from xbackend.faults.outcome import STOPPED_EXIT_STATUS

LAYOUTS: dict[str, Tables] = {
    "megatron tp 2": {"parallel": {"engine": "megatron", "tp": 2}},
    "deepspeed zero 3": {"parallel": {"engine": "deepspeed", "zero": 3}},
    "mesh zero 3": {"parallel": {"engine": "mesh", "zero": 3}, "checkpoint": {"background": False}},
    "megatron dp 2, fp16": {
        "parallel": {"engine": "megatron"},
        "train": {"precision": "fp16", "loss_scale": 2.0**20, "loss_scale_window": 7},
        "checkpoint": {"background": False},
    },
    "deepspeed pp 2, bf16": {"parallel": {"engine": "deepspeed", "pp": 2}, "train": {"precision": "bf16"}},
    "mesh tp 2, LoRA": {"parallel": {"engine": "mesh", "tp": 2}, "lora": {"rank": 4, "dropout": 0.1}},
}


#: The metrics that must be the same as in an unbroken run.
_EXACT_METRICS = ("step", "loss", "grad_norm", "lr", "loss_scale", "eval_loss")
#: The exit statuses of a command that has itself been killed or stopped.
_INTERRUPTED_STATUSES = (-signal.SIGKILL, STOPPED_EXIT_STATUS, 128 + signal.SIGTERM)

#: Runs `xb train` on a job file into a run's folder, and returns the exit status. If the command is a process of its
#: own, the function sets the injector's `command_pid`.
Launch = Callable[[Path, Path, FaultInjector], int]


def make_fault_job(layout: str, *, faults: int) -> Tables:
    """Return a job that is long enough for `faults` faults.

    The job has dropout, a moving average, evaluations and one kept checkpoint, all of which a resume must preserve.
    """
    config = {
        "model_type": "gpt2",
        "vocab_size": 259,
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 32,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    tables: Tables = {
        "model": {"config": config},
        "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": 32, "split": [9, 1]},
        "train": {"steps": UPDATES_PER_FAULT * (faults + 2), "global_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"lr": 3e-3},
        "schedule": {"kind": "cosine", "warmup_steps": 4},
        "ema": {},
        "eval": {"every_steps": 5, "max_samples": 4},
        "checkpoint": {"every_steps": 3, "keep": 1},
        "cluster": {"devices_per_node": RANKS, "max_restarts": faults},
        "backend": {"timeout_seconds": 20},
    }
    return with_changes(tables, **LAYOUTS[layout])


def launch_in_subprocess(job: Path, run: Path, injector: FaultInjector) -> int:
    """Run `xb train` as a process that the injector may signal, and return its status. A log goes beside the job."""
    argv = [sys.executable, "-m", "xbackend", "train", str(job), "--platform", "cpu", "--output", str(run)]
    with job.with_name("log").open("a") as log, subprocess.Popen(argv, stdout=log, stderr=log) as command:
        injector.command_pid = command.pid
        try:
            return command.wait(TIMEOUT_SECONDS)
        finally:
            command.kill()


def run_trial(folder: Path, layout: str, seed: int, schedule: Schedule, launch: Launch) -> Counter[str]:
    """Train one layout without faults and with them, and count the injected faults of each kind.

    Raises AssertionError unless both runs end with the same metrics and the same checkpoint.
    """
    job = write_job(folder, make_fault_job(layout, faults=len(schedule)))
    reference_run = folder / "unbroken"
    status = launch(job, reference_run, FaultInjector(reference_run, seed="", schedule=()))
    assert status == 0, "the unbroken run failed"

    faulted_run = folder / "run"
    injector = FaultInjector(faulted_run, seed=f"{seed} {layout}", schedule=schedule)
    thread = threading.Thread(target=injector.inject_all)
    thread.start()
    try:
        # The command must restart a dead rank itself. It is launched again only after a fault has hit the command.
        for _ in range(len(schedule) + 1):
            status = launch(job, faulted_run, injector)
            if status not in _INTERRUPTED_STATUSES:
                break
    finally:
        injector.run_finished.set()
        thread.join()

    assert status == 0, f"the run ended with status {status}"
    assert not any(is_alive(pid) for pid in injector.previous_rank_pids), "a worker was left behind"
    assert _read_exact_metrics(faulted_run) == _read_exact_metrics(reference_run), "the metrics differ"
    assert _read_final_state(faulted_run) == _read_final_state(reference_run), "the last checkpoints differ"
    return injector.injected


def _read_exact_metrics(run: Path) -> list[Table]:
    updates = []
    for metrics in read_metrics(run):
        updates.append({key: metrics.get(key) for key in _EXACT_METRICS})
    return updates


def _read_final_state(run: Path) -> Table:
    """Return the counters of the run's last checkpoint, and the bytes of each tensor as stock torch reads it."""
    manifest_path = max(run.glob("checkpoints/*/checkpoint.json"))
    manifest = json.loads(manifest_path.read_bytes())
    state = {key: manifest[key] for key in ("step", "samples", "optimizer_steps", "loss_scale")}

    unsharded_path = run / "unsharded.pt"
    dcp_to_torch_save(manifest_path.parent, unsharded_path)
    for name, tensor in torch.load(unsharded_path).items():
        state[name] = tensor.flatten().view(torch.uint8).numpy().tobytes()
    return state


def _draw_schedule(generator: random.Random, faults: int) -> Schedule:
    """Draw a kind and a moment for each of `faults` faults, according to their weights."""
    kind_weights = [kind.weight for kind in FAULT_KINDS.values()]
    moment_weights = [moment.weight for moment in MOMENTS.values()]
    kinds = generator.choices(list(FAULT_KINDS), kind_weights, k=faults)
    moments = generator.choices(list(MOMENTS), moment_weights, k=faults)
    return list(zip(kinds, moments, strict=True))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=12, help="the faults to inject into each of the six layouts")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")

    layouts = list(LAYOUTS)
    faults_per_layout = options.faults
    if options.tiny:
        layouts = layouts[:1]
        faults_per_layout = 1

    generator = random.Random(options.seed)
    total_injected: Counter[str] = Counter()
    for layout in layouts:
        schedule = _draw_schedule(generator, faults_per_layout)
        with tempfile.TemporaryDirectory() as folder:
            try:
                injected = run_trial(
                    Path(folder), layout, seed=options.seed, schedule=schedule, launch=launch_in_subprocess
                )
            except AssertionError as error:
                sys.exit(f"{Path(folder, 'log').read_text()}\n{layout}: {error}")
        fault_count = sum(injected[kind] for kind in FAULT_KINDS)
        print(f"{layout}: bit for bit after {fault_count} injected faults", flush=True)
        total_injected += injected

    for name, count in total_injected.most_common():
        print(f"{count:4} {name}")


if __name__ == "__main__":
    main()

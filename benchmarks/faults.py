"""The fault campaign: inject faults into runs at seeded moments. Each run must end bit for bit like an unbroken one."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from benchmarks.runs import TIMEOUT_SECONDS, Table, Tables, command_line, read_metrics, write_job
from benchmarks.workloads import with_changes
from xbackend.faults.heartbeat import read_heartbeats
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


@dataclass(frozen=True)
class _FaultKind:
    target: Literal["one rank", "every process", "the command"]
    signal_number: int
    #: How often the campaign draws this kind, relative to the others.
    weight: int


@dataclass(frozen=True)
class _Moment:
    #: The fault comes a random time of up to this long after the moment has begun.
    longest_delay_seconds: float
    #: How often the campaign draws this moment, relative to the others.
    weight: int


#: The kinds of injected fault, by name.
FAULT_KINDS = {
    "one rank killed": _FaultKind("one rank", signal.SIGKILL, weight=6),
    "one rank frozen": _FaultKind("one rank", signal.SIGSTOP, weight=1),
    "every process killed": _FaultKind("every process", signal.SIGKILL, weight=3),
    "the command killed": _FaultKind("the command", signal.SIGKILL, weight=1),
    "the command asked to stop": _FaultKind("the command", signal.SIGTERM, weight=1),
}
_MOMENTS = {
    "at any moment": _Moment(longest_delay_seconds=0.1, weight=2),
    "in a save": _Moment(longest_delay_seconds=0.02, weight=3),
    "while starting": _Moment(longest_delay_seconds=0.3, weight=1),
}
MOMENTS = tuple(_MOMENTS)
#: The faults to inject into one run, in order. Each is the name of a kind and the name of a moment.
Schedule = Sequence[tuple[str, str]]

_RANKS = 2
_UPDATES_PER_FAULT = 6
_POLL_SECONDS = 0.001
#: The metrics that must be the same as in an unbroken run.
_EXACT_METRICS = ("step", "loss", "grad_norm", "lr", "loss_scale", "eval_loss")
#: The exit statuses of a command that has itself been killed or stopped.
_INTERRUPTED_STATUSES = (-signal.SIGKILL, STOPPED_EXIT_STATUS, 128 + signal.SIGTERM)

#: Runs `xb train` on a job file into a run's folder, and returns the exit status. If the command is a process of its
#: own, the function tells the injector its id.
Launch = Callable[[Path, Path, "FaultInjector"], int]


def job_for(layout: str, *, faults: int) -> Tables:
    """Return a job that is long enough for `faults` faults.

    The job has dropout, a moving average, evaluations and one kept checkpoint, which a careless resume would spoil.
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
        "train": {"steps": _UPDATES_PER_FAULT * (faults + 2), "global_batch_size": 4, "micro_batch_size": 2},
        "optimizer": {"lr": 3e-3},
        "schedule": {"kind": "cosine", "warmup_steps": 4},
        "ema": {},
        "eval": {"every_steps": 5, "max_samples": 4},
        "checkpoint": {"every_steps": 3, "keep": 1},
        "cluster": {"devices_per_node": _RANKS, "max_restarts": faults},
        "backend": {"timeout_seconds": 20},
    }
    return with_changes(tables, **LAYOUTS[layout])


class FaultInjector:
    """Follows a run through the files in its folder, and signals its processes as `schedule` says.

    The seed decides each fault's rank, update and delay. Where exactly the fault lands is up to the scheduler.
    """

    def __init__(self, run: Path, seed: str, schedule: Schedule) -> None:
        self.schedule = schedule
        #: The id of the `xb train` process, unless the command runs inside this process.
        self.command_pid: int | None = None
        #: How many faults of each kind have landed, and how many of them left a checkpoint unfinished.
        self.landed: Counter[str] = Counter()
        #: The ids of all ranks that were running when a fault landed.
        self.old_rank_pids: set[int] = set()
        #: Setting this event ends `inject_all`.
        self.run_has_ended = threading.Event()
        self._run = run
        self._random = random.Random(seed)
        self._starts_at_last_fault = 0

    def inject_all(self) -> None:
        """Inject each fault of the schedule, at a random update within its own part of the run."""
        for index, (kind, moment) in enumerate(self.schedule):
            update = index * _UPDATES_PER_FAULT + self._random.randint(1, _UPDATES_PER_FAULT)
            self._inject(kind, moment, update)

    def _inject(self, kind: str, moment: str, update: int) -> None:
        """Wait for the moment, send the signal, and wait until the ranks that were running have gone."""
        rank = self._random.randrange(_RANKS)
        delay_seconds = self._random.random() * _MOMENTS[moment].longest_delay_seconds

        self._wait_until(lambda: len(self._running_rank_pids()) == _RANKS)
        rank_pids = self._running_rank_pids()
        if moment != "while starting":
            self._wait_until(lambda: self._has_restarted() and self._count_updates() >= update)
        if moment == "in a save":
            self._wait_until(self._has_unfinished_checkpoint)
        if self.run_has_ended.wait(delay_seconds):
            return

        fault = FAULT_KINDS[kind]
        for pid in self._target_pids(fault, rank_pids, rank):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, fault.signal_number)
        self.old_rank_pids.update(rank_pids)
        self.landed[kind] += 1

        self._wait_until(lambda: not any(_is_alive(pid) for pid in rank_pids))
        self._starts_at_last_fault = self._count_starts()
        if moment != "while starting" and self._has_unfinished_checkpoint():
            self.landed["left a checkpoint unfinished"] += 1

    def _target_pids(self, fault: _FaultKind, rank_pids: list[int], rank: int) -> list[int]:
        """Return the processes to signal. A command that runs inside this process is spared."""
        if fault.target == "one rank":
            return [rank_pids[rank]]
        if self.command_pid is None:
            return rank_pids if fault.target == "every process" else []
        if fault.target == "the command":
            return [self.command_pid]
        descendants = psutil.Process(self.command_pid).children(recursive=True)
        return [self.command_pid, *(process.pid for process in descendants)]

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Return when `condition` holds, or when the run has ended."""
        while not condition():
            if self.run_has_ended.wait(_POLL_SECONDS):
                return

    def _running_rank_pids(self) -> list[int]:
        heartbeats = read_heartbeats(self._run / "ranks").values()
        return [heartbeat.pid for heartbeat in heartbeats if heartbeat.pid not in self.old_rank_pids]

    def _has_restarted(self) -> bool:
        """Return whether training has begun since the last fault. Until then, the run's files are what that left."""
        return self._count_starts() > self._starts_at_last_fault

    def _count_starts(self) -> int:
        return _read_if_present(self._run / "events.jsonl").count(b'"event": "start"')

    def _count_updates(self) -> int:
        return _read_if_present(self._run / "metrics.jsonl").count(b"\n")

    def _has_unfinished_checkpoint(self) -> bool:
        try:
            return any(self._run.glob("checkpoints/*/checkpoint.json.partial"))
        except FileNotFoundError:
            # The run has removed an old checkpoint during the search.
            return False


def _read_if_present(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def as_a_process(job: Path, run: Path, injector: FaultInjector) -> int:
    """Run `xb train` as a process that the injector may signal, and return its status. A log goes beside the job."""
    words = [sys.executable, "-m", "xbackend", "train", str(job), "--platform", "cpu", "--output", str(run)]
    with job.with_name("log").open("a") as log, subprocess.Popen(words, stdout=log, stderr=log) as command:
        injector.command_pid = command.pid
        try:
            return command.wait(TIMEOUT_SECONDS)
        finally:
            command.kill()


def trial(folder: Path, layout: str, seed: int, schedule: Schedule, launch: Launch) -> Counter[str]:
    """Train one layout without faults and with them, and return how many faults of each kind landed.

    Raises AssertionError unless both runs end with the same metrics and the same checkpoint.
    """
    job = write_job(folder, job_for(layout, faults=len(schedule)))
    unbroken_run = folder / "unbroken"
    status = launch(job, unbroken_run, FaultInjector(unbroken_run, seed="", schedule=()))
    assert status == 0, "the unbroken run failed"

    broken_run = folder / "run"
    injector = FaultInjector(broken_run, seed=f"{seed} {layout}", schedule=schedule)
    thread = threading.Thread(target=injector.inject_all)
    thread.start()
    try:
        # The command must restart a dead rank itself. It is launched again only after a fault has hit the command.
        for _ in range(len(schedule) + 1):
            status = launch(job, broken_run, injector)
            if status not in _INTERRUPTED_STATUSES:
                break
    finally:
        injector.run_has_ended.set()
        thread.join()

    assert status == 0, f"the run ended with status {status}"
    assert not any(_is_alive(pid) for pid in injector.old_rank_pids), "a worker was left behind"
    assert _exact_metrics(broken_run) == _exact_metrics(unbroken_run), "the metrics differ"
    assert _final_state(broken_run) == _final_state(unbroken_run), "the last checkpoints differ"
    return injector.landed


def _exact_metrics(run: Path) -> list[Table]:
    updates = []
    for metrics in read_metrics(run):
        updates.append({key: metrics.get(key) for key in _EXACT_METRICS})
    return updates


def _final_state(run: Path) -> Table:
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
    kind_weights = [kind.weight for kind in FAULT_KINDS.values()]
    moment_weights = [moment.weight for moment in _MOMENTS.values()]
    kinds = generator.choices(list(FAULT_KINDS), kind_weights, k=faults)
    moments = generator.choices(MOMENTS, moment_weights, k=faults)
    return list(zip(kinds, moments, strict=True))


def main() -> None:
    parser = command_line(__doc__)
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
    landed_in_all: Counter[str] = Counter()
    for layout in layouts:
        schedule = _draw_schedule(generator, faults_per_layout)
        with tempfile.TemporaryDirectory() as folder:
            try:
                landed = trial(Path(folder), layout, seed=options.seed, schedule=schedule, launch=as_a_process)
            except AssertionError as error:
                sys.exit(f"{Path(folder, 'log').read_text()}\n{layout}: {error}")
        landed_faults = sum(landed[kind] for kind in FAULT_KINDS)
        print(f"{layout}: bit for bit after {landed_faults} injected faults", flush=True)
        landed_in_all += landed

    for name, count in landed_in_all.most_common():
        print(f"{count:4} {name}")


if __name__ == "__main__":
    main()

"""Kills, freezes or stops the processes of a training run at seeded moments, for the fault campaign."""

import contextlib
import os
import random
import signal
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from xbackend.faults.heartbeat import read_heartbeats

#: The number of ranks in the run.
RANKS = 2
#: Each fault is injected within its own span of this many updates.
UPDATES_PER_FAULT = 6
_POLL_SECONDS = 0.001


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
#: The moments at which a fault can be injected, by name.
MOMENTS = {
    "at any moment": _Moment(longest_delay_seconds=0.1, weight=2),
    "in a save": _Moment(longest_delay_seconds=0.02, weight=3),
    "while starting": _Moment(longest_delay_seconds=0.3, weight=1),
}
#: The faults to inject into one run, in order. Each is the name of a kind and the name of a moment.
Schedule = Sequence[tuple[str, str]]


class FaultInjector:
    """Follows a run through the files in its folder, and signals its processes as `schedule` says.

    The seed decides each fault's rank, update and delay. The exact instant also depends on the OS scheduler.
    """

    def __init__(self, run: Path, seed: str, schedule: Schedule) -> None:
        self.schedule = schedule
        #: The id of the `xb train` process, unless the command runs inside this process.
        self.command_pid: int | None = None
        #: How many faults of each kind have been injected, and how many of them left a checkpoint unfinished.
        self.injected: Counter[str] = Counter()
        #: The ids of all ranks that were running when a fault was injected.
        self.previous_rank_pids: set[int] = set()
        #: Setting this event ends `inject_all`.
        self.run_finished = threading.Event()
        self._run = run
        self._random = random.Random(seed)
        self._starts_at_last_fault = 0

    def inject_all(self) -> None:
        """Inject each fault of the schedule, at a random update within its own part of the run."""
        for index, (kind, moment) in enumerate(self.schedule):
            update = index * UPDATES_PER_FAULT + self._random.randint(1, UPDATES_PER_FAULT)
            self._inject(kind, moment, update)

    def _inject(self, kind: str, moment: str, update: int) -> None:
        """Wait for the moment, send the signal, and wait until the ranks that were running have gone."""
        rank = self._random.randrange(RANKS)
        delay_seconds = self._random.random() * MOMENTS[moment].longest_delay_seconds

        self._wait_until(lambda: len(self._find_running_rank_pids()) == RANKS)
        rank_pids = self._find_running_rank_pids()
        if moment != "while starting":
            self._wait_until(lambda: self._has_restarted() and self._count_updates() >= update)
        if moment == "in a save":
            self._wait_until(self._has_unfinished_checkpoint)
        if self.run_finished.wait(delay_seconds):
            return

        fault = FAULT_KINDS[kind]
        for pid in self._select_target_pids(fault, rank_pids, rank):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, fault.signal_number)
        self.previous_rank_pids.update(rank_pids)
        self.injected[kind] += 1

        self._wait_until(lambda: not any(is_alive(pid) for pid in rank_pids))
        self._starts_at_last_fault = self._count_starts()
        if moment != "while starting" and self._has_unfinished_checkpoint():
            self.injected["left a checkpoint unfinished"] += 1

    def _select_target_pids(self, fault: _FaultKind, rank_pids: list[int], rank: int) -> list[int]:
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
            if self.run_finished.wait(_POLL_SECONDS):
                return

    def _find_running_rank_pids(self) -> list[int]:
        heartbeats = read_heartbeats(self._run / "ranks").values()
        return [heartbeat.pid for heartbeat in heartbeats if heartbeat.pid not in self.previous_rank_pids]

    def _has_restarted(self) -> bool:
        """Return whether training has restarted since the last fault. Until then, the run's files are stale."""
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


def is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False

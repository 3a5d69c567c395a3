"""The process that has started a run's workers: it passes signals on, explains a loss, and starts them again."""

import contextlib
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType

from xbackend.errors import InputError, Interrupted, OutOfMemory, RankError, RunError
from xbackend.faults.diagnosis import diagnose, with_last_words
from xbackend.faults.heartbeat import clear_heartbeats, interval, is_writable, read_heartbeats
from xbackend.faults.outcome import Outcome, verdict
from xbackend.faults.stopping import announce_save, heeded_signals
from xbackend.job.checks import settle_layout
from xbackend.launch.machine import Machine, available_devices
from xbackend.launch.workers import RankLost, signal_workers
from xbackend.messages import collected_notes, error, note
from xbackend.rundir.events import record_event
from xbackend.runplan import RunPlan, Setup, plan_run
from xbackend.spec.registry import backend_spec

#: Tools that pass Ctrl-C on deliver it twice.
_ECHO_SECONDS = 0.5
_RECENT_INTERVALS = 5


def supervise(machine: Machine, plan: RunPlan) -> Outcome:
    """Raises the failure that was not, or no longer, answered by a restart."""
    allowed = 0 if plan.rehearsal else plan.setup.job.cluster.max_restarts or 0
    restarts = 0
    signals = _Signals(plan.setup.job.backend.timeout_seconds)
    with signals.passed_on():
        while True:
            try:
                ending = _attempt(machine, plan)
                return replace(ending, stopped_by=signals.name) if ending.stopped_by and signals.name else ending
            except (RankError, Interrupted) as failure:
                heartbeats = read_heartbeats(plan.folder.ranks).values()
                has_trained = bool(heartbeats) and all(heartbeat.is_training for heartbeat in heartbeats)
                if isinstance(failure, Interrupted) or (signals.first and not has_trained):
                    raise _interruption(
                        plan, signals, max(p.step for p in heartbeats) if has_trained else None
                    ) from None
                if restarts == allowed or signals.first:
                    raise
                error(str(verdict(plan.folder, failure)))
            restarts += 1
            note(f"restart {restarts} of {allowed}")
            setup = _on_remaining_devices(plan.setup)
            if any(
                heartbeat.rank == 0 and heartbeat.is_training for heartbeat in heartbeats
            ):  # The folder is now this run's own.
                setup = replace(setup, job=setup.job.with_values(checkpoint={"resume": True}))
            plan = replace(plan_run(setup, plan.rehearsal), deadline=plan.deadline)


def _interruption(plan: RunPlan, signals: "_Signals", step: int | None) -> Interrupted:
    """`step` is None if training had not begun."""
    how = "at the start." if step is None else "without saving. The checkpoints are whole."
    text = f"ended by {signals.name} {how}"
    if step is not None:
        record_event(plan.folder.events, "failure", step, text)
    return Interrupted(text, signals.first or signal.SIGINT)


class _Signals:
    """The first asks the workers to stop. Until they train, that ends them. A second Ctrl-C ends them at once."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.first: signal.Signals | None = None
        self._when = 0.0

    @property
    def name(self) -> str | None:
        return self.first.name if self.first else None

    @contextlib.contextmanager
    def passed_on(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for number in heeded_signals() if threading.current_thread() is threading.main_thread() else ():
                stack.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    def _receive(self, number: int, _: FrameType | None) -> None:
        received = signal.Signals(number)
        if self.first is None:
            self.first, self._when = received, time.monotonic()
            if not signal_workers(signal.SIGTERM):
                raise Interrupted(f"ended by {received.name} at the start.", received)
            announce_save(self._timeout_seconds)
            hint = " Ctrl-C again ends it without saving." * (received == signal.SIGINT)
            with contextlib.suppress(OSError):  # Not `note`, whose stream the interrupted code may hold.
                os.write(2, f"xb: {received.name}: finishing the update, and saving.{hint}\n".encode())
        elif received == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise Interrupted(f"ended by {received.name}.", received)


def _attempt(machine: Machine, plan: RunPlan) -> Outcome:
    job, folder = plan.setup.job, plan.folder.ranks
    clear_heartbeats(folder)
    lookout = _Lookout(folder, job.backend.timeout_seconds, job.world_size)
    try:
        with _in_a_thread(lookout.keep):
            ending: Outcome = machine.run(job.world_size, plan)
    except RankLost as lost:
        heartbeats = read_heartbeats(folder)
        if lookout.verdict:
            raise RankError(lookout.verdict) from None
        kind: type[RunError] = RankError
        headline = str(lost)
        if lost.status == -signal.SIGKILL and _kills_for_memory() > lookout.kills_for_memory[0]:
            headline += " The host was out of memory."
            if plan.setup.emulate or not backend_spec(plan.setup.platform).is_accelerator:
                kind = OutOfMemory
            else:
                headline += " checkpoint.background, offloading and block swapping all take some."
        raise kind(
            with_last_words(headline, [heartbeats[lost.rank]] if lost.rank in heartbeats else [], heartbeats)
        ) from None
    return ending


class _Lookout:
    """Ranks watch each other. This is for when all are frozen, or there is only one."""

    def __init__(self, folder: Path, timeout: float, ranks: int) -> None:
        self._folder, self._timeout, self._interval = folder, timeout, interval(timeout, ranks)
        self.verdict: str | None = None
        self.kills_for_memory = deque([_kills_for_memory()], _RECENT_INTERVALS)

    def keep(self, done: threading.Event) -> None:
        before, silent = read_heartbeats(self._folder), 0.0
        while not done.wait(self._interval):
            self.kills_for_memory.append(_kills_for_memory())
            heartbeats = read_heartbeats(self._folder)
            is_silent = (
                heartbeats == before and any(p.is_training for p in heartbeats.values()) and is_writable(self._folder)
            )
            before, silent = heartbeats, silent + self._interval if is_silent else 0.0
            if silent >= self._timeout - 3 * self._interval:
                symptom = f"nothing has been heard for nearly backend.timeout_seconds, {self._timeout:g} s"
                self.verdict = diagnose(heartbeats, heartbeats, symptom)
                signal_workers(signal.SIGKILL)
                return


@contextlib.contextmanager
def _in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=work, args=(done,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _kills_for_memory() -> int:
    """By Linux, of any process, since it booted."""
    with contextlib.suppress(OSError), open("/proc/vmstat", encoding="ascii") as counts:
        return next((int(line.split()[1]) for line in counts if line.startswith("oom_kill ")), 0)
    return 0


def _on_remaining_devices(setup: Setup) -> Setup:
    """With fewer replicas if devices are gone. The global batch stays, so it is the same training."""
    job = setup.job
    available = available_devices(backend_spec(setup.platform), job.backend, setup.emulate, None)
    if available is None or available >= job.world_size:
        return setup
    for devices in range(available, 0, -1):
        with contextlib.suppress(InputError), collected_notes():
            job = settle_layout(job.with_values(cluster={"devices_per_node": devices}), setup.model.sizes, available)
            break
    else:
        raise RunError(
            f"only {available} of {job.world_size} devices are left, too few for this layout. "
            "Resume with a lower parallel.tp, parallel.pp or parallel.cp."
        )
    note(f"only {available} of {setup.job.world_size} devices are left: going on with {job.world_size}")
    return replace(setup, job=job)

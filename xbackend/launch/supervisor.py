"""Supervise the workers that `xb train` starts: forward signals, explain a lost worker, and restart after failures.

This runs in the parent process, and only without an external launcher. It learns how far a failed attempt came from the
heartbeat files, which each rank regularly writes to the folder `plan.folder.ranks`.
"""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import FrameType

from xbackend import messages
from xbackend.errors import InputError, Interrupted, OutOfMemory, RankError, RunError
from xbackend.faults.diagnosis import describe_lost_ranks
from xbackend.faults.heartbeat import Heartbeat, clear_heartbeats, read_heartbeats
from xbackend.faults.outcome import Outcome, record_failure
from xbackend.faults.status_file import announce_save
from xbackend.faults.stop_reasons import list_stop_signals
from xbackend.job.checks import resolve_layout
from xbackend.job.schema import Job
from xbackend.launch.machine import Machine, available_devices
from xbackend.launch.monitor import WorkerMonitor
from xbackend.launch.workers import RankLost, signal_workers
from xbackend.rundir.events import record_event
from xbackend.runplan import RunPlan, Setup, plan_run
from xbackend.spec.registry import backend_spec

#: Wrappers that forward Ctrl-C make it arrive twice. A second SIGINT within this time is ignored as a duplicate.
_DUPLICATE_SIGINT_SECONDS = 0.5
_STDERR = 2


def supervise(machine: Machine, plan: RunPlan) -> Outcome:
    """Run the plan on this machine's workers, and restart them after a rank fails, up to `cluster.max_restarts` times.

    A restart resumes from the newest checkpoint, on fewer devices if some are gone. There is no restart in a rehearsal,
    or after a stop signal.

    Raises:
        RankError: If a rank fails and no restart follows. Other errors of the workers are never retried.
        Interrupted: If a signal ends the run without a checkpoint being saved.
    """
    max_restarts = plan.setup.job.cluster.max_restarts or 0
    if plan.rehearsal:
        max_restarts = 0

    restarts = 0
    signals = _SignalForwarder(plan.setup.job.backend.timeout_seconds)
    with signals.installed():
        while True:
            try:
                outcome = _run_once(machine, plan)
                if outcome.stopped_by and signals.first_signal:
                    # The workers know only of the SIGTERM that was forwarded to them.
                    return replace(outcome, stopped_by=signals.first_signal.name)
                return outcome
            except (RankError, Interrupted) as failure:
                heartbeats = read_heartbeats(plan.folder.ranks)
                last_step = _last_trained_step(heartbeats)

                # Until the workers train, a forwarded signal kills them. That is an interruption too, not a failure.
                was_killed_by_signal = signals.first_signal is not None and last_step is None
                if isinstance(failure, Interrupted) or was_killed_by_signal:
                    raise _record_interruption(plan, signals.first_signal, last_step) from None
                if restarts == max_restarts or signals.first_signal:
                    raise
                messages.error(str(record_failure(plan.folder, failure)))

            restarts += 1
            messages.note(f"restart {restarts} of {max_restarts}")
            plan = _plan_restart(plan, heartbeats)


class _SignalForwarder:
    """Handles the stop signals for the workers.

    The first signal asks the workers to finish their update and save. Before they train, it ends them instead. A second
    Ctrl-C ends them at once, by raising Interrupted in the main thread.
    """

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        #: The first signal that has arrived, if any has.
        self.first_signal: signal.Signals | None = None
        self._first_signal_time = 0.0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Handle the signals within the block. Python allows that only in the main thread: elsewhere, do nothing."""
        with contextlib.ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in list_stop_signals():
                    previous_handler = signal.signal(number, self._handle_signal)
                    stack.callback(signal.signal, number, previous_handler)
            yield

    def _handle_signal(self, number: int, _frame: FrameType | None) -> None:
        """On the first signal, ask the workers to save and stop. On a later Ctrl-C, raise Interrupted."""
        received = signal.Signals(number)
        if self.first_signal is None:
            self.first_signal = received
            self._first_signal_time = time.monotonic()
            self._ask_workers_to_stop(received)
        elif received == signal.SIGINT and time.monotonic() - self._first_signal_time > _DUPLICATE_SIGINT_SECONDS:
            raise Interrupted(f"ended by {received.name}.", received)

    def _ask_workers_to_stop(self, received: signal.Signals) -> None:
        """Send the workers SIGTERM, and tell the user. Raises Interrupted if there are no workers yet."""
        if not signal_workers(signal.SIGTERM):
            raise Interrupted(f"ended by {received.name} at the start.", received)
        announce_save(self._timeout_seconds)

        text = f"xb: {received.name}: finishing the update, and saving."
        if received == signal.SIGINT:
            text += " Ctrl-C again ends it without saving."
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"{text}\n".encode())  # The interrupted code may hold the lock of `sys.stderr`.


def _run_once(machine: Machine, plan: RunPlan) -> Outcome:
    """Start the workers and wait for their outcome, while monitoring their heartbeats."""
    job = plan.setup.job
    clear_heartbeats(plan.folder.ranks)
    monitor = WorkerMonitor(plan.folder.ranks, timeout_seconds=job.backend.timeout_seconds, world_size=job.world_size)
    try:
        with monitor.running():
            outcome: Outcome = machine.run(job.world_size, plan)
    except RankLost as lost:
        raise _explain_lost_rank(lost, plan, monitor) from None
    return outcome


def _explain_lost_rank(lost: RankLost, plan: RunPlan, monitor: WorkerMonitor) -> RunError:
    """Return the error for a worker that died without reporting one, with its last known stack."""
    heartbeats = read_heartbeats(plan.folder.ranks)
    if monitor.diagnosis:
        return RankError(monitor.diagnosis)  # The monitor has killed the workers, because they were frozen.

    error_type: type[RunError] = RankError
    headline = str(lost)
    if lost.status == -signal.SIGKILL and monitor.saw_recent_oom_kill():
        headline += " The host was out of memory."
        model_is_on_host = plan.setup.emulate or not backend_spec(plan.setup.platform).is_accelerator
        if model_is_on_host:
            error_type = OutOfMemory  # This error gets advice on a layout that needs less memory.
        else:
            headline += " checkpoint.background, offloading and block swapping all use host memory."

    if lost.rank not in heartbeats:
        return error_type(headline)
    return error_type(describe_lost_ranks(headline, [heartbeats[lost.rank]], heartbeats))


def _last_trained_step(heartbeats: Mapping[int, Heartbeat]) -> int | None:
    """Return the last update that any rank has finished, or None unless every rank had begun to train."""
    if not heartbeats or not all(heartbeat.is_training for heartbeat in heartbeats.values()):
        return None
    return max(heartbeat.step for heartbeat in heartbeats.values())


def _record_interruption(plan: RunPlan, received: signal.Signals | None, last_step: int | None) -> Interrupted:
    """Return the error for a run that a signal ended without saving, and record an event if training had begun.

    `last_step` is None if training had not begun. If no signal is known, SIGINT is assumed.
    """
    received = received or signal.SIGINT
    if last_step is None:
        return Interrupted(f"ended by {received.name} at the start.", received)

    text = f"ended by {received.name} without saving. The checkpoints are intact."
    record_event(plan.folder.events, "failure", last_step, text)
    return Interrupted(text, received)


def _plan_restart(plan: RunPlan, heartbeats: Mapping[int, Heartbeat]) -> RunPlan:
    """Return the plan for the next attempt, given the last heartbeats of the attempt that has failed."""
    setup = _fit_to_remaining_devices(plan.setup)

    # Once rank 0 has begun to train, the folder's checkpoints are this run's own, even if the job said not to resume.
    if 0 in heartbeats and heartbeats[0].is_training:
        setup = replace(setup, job=setup.job.with_values(checkpoint={"resume": True}))

    return replace(plan_run(setup, rehearsal=plan.rehearsal), deadline=plan.deadline)


def _fit_to_remaining_devices(setup: Setup) -> Setup:
    """Return the setup with fewer replicas if devices are gone. The global batch stays, so it is the same training."""
    world_size = setup.job.world_size
    available = available_devices(backend_spec(setup.platform), setup.job.backend, setup.emulate, None)
    if available is None or available >= world_size:
        return setup

    smaller_job = _largest_job_that_fits(setup, available)
    if smaller_job is None:
        raise RunError(
            f"only {available} of {world_size} devices are left, too few for this layout. "
            "Resume with a lower parallel.tp, parallel.pp or parallel.cp."
        )

    messages.note(f"only {available} of {world_size} devices are left: continuing with {smaller_job.world_size}")
    return replace(setup, job=smaller_job)


def _largest_job_that_fits(setup: Setup, available: int) -> Job | None:
    """Return the job on as many of the `available` devices as its layout and batch allow, or None if no count works."""
    for devices in range(available, 0, -1):
        with contextlib.suppress(InputError), messages.collected_notes():  # Notes on these trials are not shown.
            job = setup.job.with_values(cluster={"devices_per_node": devices})
            return resolve_layout(job, setup.model.sizes, available)
    return None

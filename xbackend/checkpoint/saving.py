"""Schedules a run's checkpoint saves: the checkpoint timer, and blocking or background writing.

The "default timer" is the one that runs if the job does not set `checkpoint.every_minutes`. A value of 0 turns the
timer off. `LongWork` lets the ranks wait for slow work without hitting the collective timeout.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from xbackend.backend import Backend
from xbackend.checkpoint.disk import CheckpointDisk
from xbackend.checkpoint.writer import CheckpointWriter
from xbackend.engines.base import Engine
from xbackend.engines.pinned import allocate_pinned_tensors, count_pinned_bytes
from xbackend.errors import RunError
from xbackend.faults.long_work import LongWork
from xbackend.faults.watchdog import Watchdog
from xbackend.hardware.host_memory import host_memory
from xbackend.messages import note
from xbackend.rundir.checkpoints import step_folder
from xbackend.rundir.manifest import Position, SaveReason
from xbackend.runplan import RunPlan

#: The minutes from one checkpoint to the next, where the job does not state `checkpoint.every_minutes`.
DEFAULT_MINUTES = 30.0
_GIB = 2**30


class Saver:
    """Saves a run's checkpoints. Every rank has a saver, and calls it at the same points.

    A blocking save writes straight from the engine's memory. A background save copies the state to the host, and a
    thread writes that copy while training goes on. At most one save is under way at a time.
    """

    def __init__(self, plan: RunPlan, engine: Engine, backend: Backend, watchdog: Watchdog | None = None) -> None:
        self._job = plan.setup.job
        self._root = plan.folder.checkpoints
        self._engine = engine
        self._backend = backend
        self._watchdog = watchdog
        self._long_work = LongWork(backend, watchdog)
        self._writer = CheckpointWriter(plan, engine=engine, backend=backend, long_work=self._long_work)
        self._disk = CheckpointDisk(plan)

        self._timer_started = time.monotonic()
        #: Host memory for a copy of each tensor that this rank stores. While it is None, every save blocks.
        self._host_buffers: list[Tensor] | None = None
        self._has_tried_to_reserve = False
        self._background_save: Future[None] | None = None

    def reserve_host_buffers(self) -> None:
        """Allocate host memory for background saves, if every node can spare it. Only the first call has an effect."""
        # An unsharded optimizer's state has no size before the first update, and may change its size later.
        if self._writer.has_unsharded_optimizer or self._has_tried_to_reserve:
            return
        self._has_tried_to_reserve = True

        views = [part.view for part in self._writer.list_parts(weights_only=False)]
        ranks_per_node = self._job.world_size // self._job.cluster.nodes
        (bytes_per_rank,) = self._backend.max_over_ranks(count_pinned_bytes(views))
        bytes_per_node = bytes_per_rank * ranks_per_node

        takes_over_half = 2 * bytes_per_node > host_memory().available_bytes
        if not self._on_any_rank(takes_over_half):
            self._host_buffers = allocate_pinned_tensors(self._backend, views)
        elif self._backend.rank == 0:
            size = f"{bytes_per_node / _GIB:.1f} GiB"
            note(f"saving will block: a copy of {size} would take over half of a node's free memory")

    def has_timer_expired(self) -> bool:
        """Return whether the checkpoint timer has expired on this rank. Clocks differ, so the ranks must still vote."""
        minutes = self._job.checkpoint.every_minutes
        if minutes is None:
            minutes = DEFAULT_MINUTES
        elapsed_seconds = time.monotonic() - self._timer_started
        return minutes > 0 and elapsed_seconds >= 60 * minutes

    def postpone_timer_if_disk_is_full(self) -> bool:
        """Restart the default timer if its checkpoint would leave no disk space for one that the job asks for.

        Returns True if the timer was restarted, in which case the caller must not save.
        """
        self._wait_on_all_ranks()
        checkpoint_bytes = self._writer.estimate_bytes()

        is_disk_full = False
        if self._backend.rank == 0:
            is_disk_full = not self._disk.has_room_for_timer_save(checkpoint_bytes)
        if not self._on_any_rank(is_disk_full):
            return False

        self._timer_started = time.monotonic()
        return True

    def save(self, position: Position, *, blocking: bool = True, save_reason: SaveReason = "interval") -> None:
        """Save a checkpoint, then delete those that it makes surplus, and restart the timer.

        With `blocking=False`, this returns as soon as the state is copied to the host, provided that
        `reserve_host_buffers` got the memory for that.

        `save_reason` is recorded in the checkpoint, and decides how long it is kept.
        """
        self._wait_on_all_ranks()
        started = time.monotonic()
        checkpoint_bytes = self._writer.estimate_bytes()
        host_buffers = None if blocking else self._host_buffers
        finish_writing = self._writer.begin(self._root, position, save_reason=save_reason, host_buffers=host_buffers)
        paused_seconds = time.monotonic() - started

        def announce_and_prune() -> None:
            message = f"saved {step_folder(self._root, position.step)} in {time.monotonic() - started:.1f} s"
            if host_buffers is not None:
                message += f", of which training waited {paused_seconds:.2f} s"
            note(message)
            self._disk.delete_surplus(checkpoint_bytes)

        def finish_in_background() -> None:
            finish_writing()
            if self._backend.rank == 0:
                announce_and_prune()

        if host_buffers is None:
            finish_writing()
            # All ranks wait here. Rank 0 may host the rendezvous store, and must not exit while others still read it.
            self.on_first_rank(announce_and_prune)
        else:
            executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
            self._background_save = executor.submit(finish_in_background)
            executor.shutdown(wait=False)
        self._timer_started = time.monotonic()

    def save_weights(self, root: Path, position: Position) -> None:
        """Write a checkpoint without the optimizer's state under `root`, for an export to read."""
        # A schedule-free optimizer's model cannot be derived without its state, so that model itself is stored.
        with self._engine.evaluation_weights():
            finish_writing = self._writer.begin(root, position, save_reason="interval", weights_only=True)
            finish_writing()

    def wait(self) -> None:
        """Wait for this rank's background save, and raise its error if it failed. No collective is used."""
        save = self._background_save
        if save is None:
            return
        self._background_save = None
        save.result()

    def check_background_save(self) -> None:
        """Raise the error of a background save that has failed, without waiting for one that is still running."""
        if self._background_save is not None and self._background_save.done():
            self.wait()

    def finish_after_failure(self) -> None:
        """After the run has failed, give the background save a limited time to complete its checkpoint."""
        self._writer.enable_timeout()
        is_saving = self._background_save is not None and not self._background_save.done()
        if is_saving and self._backend.rank == 0:
            note("the run has stopped, but is finishing a checkpoint")

        watched = self._watchdog.long_work() if self._watchdog else contextlib.nullcontext()
        # The store may have died with the rank that hosted it. The run's own failure is the one to report.
        with watched, contextlib.suppress(RunError, RuntimeError):
            self.wait()

    def on_first_rank(self, action: Callable[[], None]) -> None:
        """Run `action` on rank 0 while the other ranks wait. If it fails, all ranks end."""
        self._long_work.on_first_rank(action)

    def _wait_on_all_ranks(self) -> None:
        """Wait until every rank's background save has ended, polling with collectives that notice a dead rank."""
        saves = [self._background_save] if self._background_save else []
        self._long_work.run(functools.partial(futures.wait, saves))
        self.wait()

    def _on_any_rank(self, condition: bool) -> bool:
        (largest,) = self._backend.max_over_ranks(condition)
        return bool(largest)

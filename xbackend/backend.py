"""The `Backend` interface, through which training code does everything that differs between chips at run time.

Each platform (CPU, CUDA, Ascend, or a plug-in) subclasses `Backend`. A worker creates one, calls `start` to take its
device and join the process group, and then uses it for collectives, attention, random seeds and memory statistics.

`Intents` is the job's `[backend]` table of platform-neutral settings, such as `deterministic` and `timeout_seconds`.
`RankInfo` gives a process's rank, the number of ranks on its machine and in all, and the rendezvous address.
"""

import contextlib
import functools
import os
import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.kernels.attention_dispatch import AttentionDispatch
from xbackend.kernels.grouped import RowGroups, multiply_groups
from xbackend.kernels.recompute import selective_recompute_contexts
from xbackend.libraries.older_torch import silence_older_torch
from xbackend.libraries.torch_compat import all_process_groups
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents

P = ParamSpec("P")
R = TypeVar("R")

#: A mean is a sum of terms that were divided first, because not every collective library has an average.
_REDUCE_OPS = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
_LOOPBACK_INTERFACE_INDEX = 1
_SECONDS_BEFORE_CLOSING = 0.1
#: At any lower level, torch's profiler announces each start and stop.
_SILENT_PROFILER_LOG_LEVEL = "6"


@dataclass(frozen=True)
class MemoryStats:
    """The memory use of this process: bytes reserved on an accelerator, or resident bytes on a CPU."""

    current_bytes: int
    peak_bytes: int


class Collectives(NamedTuple):
    """A platform's replacements for two of torch's collectives, with the same arguments."""

    #: Replaces `torch.distributed.all_gather_into_tensor`.
    all_gather: Callable[..., object]
    #: Replaces `torch.distributed.reduce_scatter_tensor`.
    reduce_scatter: Callable[..., object]


class Backend(AttentionDispatch):
    """One process's view of its platform. `xbackend.open_backend` returns a backend that has been started."""

    #: The collective library, as torch.distributed names it.
    collectives: str
    #: How many gradient elements are best reduced at once. None leaves the choice to the engine.
    bucket_elements: int | None = None
    #: Faster collectives that the engines' libraries should call in place of torch's.
    own_collectives: Collectives | None = None
    #: Whether torch's fused AdamW has a kernel for the device.
    has_fused_adamw: bool = True
    fused = FusedKernels()

    #: The backend that this process has started and not yet closed.
    active: ClassVar["Backend | None"] = None

    # `start` sets these four.
    device: torch.device
    rank: int
    local_rank: int
    world_size: int

    def __init__(self, intents: Intents) -> None:
        self.intents = intents

    @abstractmethod
    def device_count(self) -> int | None:
        """Return how many devices this machine offers, or None if any number of ranks can share one."""

    @abstractmethod
    def describe(self) -> str:
        """Return the device's name, for people to read."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has finished all queued work."""

    @abstractmethod
    def memory(self) -> MemoryStats:
        """Return how much of the device's memory this process holds now, and has held at most."""

    @abstractmethod
    def memory_capacity(self) -> int:
        """Return the size of the device's memory, in bytes."""

    @abstractmethod
    def release_memory(self) -> None:
        """Give back the freed memory that the allocator has kept for reuse."""

    @abstractmethod
    def _select_device(self, local_rank: int) -> torch.device:
        """Make this rank's device the current one, and apply the intents that are not environment variables."""

    @abstractmethod
    def _join_group(self, **options: Any) -> None:
        """Call `init_process_group` with this platform's collective library and the given keywords."""

    def supports(self, dtype: torch.dtype) -> bool:
        """Return whether the device computes in `dtype`."""
        return True

    @property
    def computes_on_host(self) -> bool:
        """Whether the device's tensors live in the host's memory, as they also do under emulation."""
        return self.device.type == "cpu"

    @property
    def group_timeout(self) -> timedelta:
        """The timeout to give every process group."""
        return timedelta(seconds=self.intents.timeout_seconds)

    def start(self, rank_info: RankInfo) -> None:
        """Take this rank's device, join the default process group, and become `Backend.active`.

        This also sets torch's thread count, and turns on deterministic algorithms if the job asks for them. Raises
        InputError if the process is already in a group, or if the machine has no device for this rank.
        """
        if dist.is_initialized():
            raise InputError("this process is in a process group already. Close that one first, or keep using it.")
        self._require_device_for(rank_info.local_rank)
        silence_older_torch()

        self.rank = rank_info.rank
        self.local_rank = rank_info.local_rank
        self.world_size = rank_info.world_size
        self.device = self._select_device(rank_info.local_rank)

        if self.intents.deterministic:
            torch.use_deterministic_algorithms(True)
        self._set_thread_count(ranks_on_machine=rank_info.local_size)
        self._rendezvous(rank_info)
        Backend.active = self

    def _require_device_for(self, local_rank: int) -> None:
        """Raise InputError if this machine has too few devices to give `local_rank` one."""
        count = self.device_count()
        if count is not None and local_rank >= count:
            raise InputError(
                f"worker {local_rank} of this machine has no device: only {count} are visible. "
                f"Start at most {count} workers per machine."
            )

    def _set_thread_count(self, ranks_on_machine: int) -> None:
        """Use the number of threads that the job or the shell states, or else this rank's share of the cores."""
        if self.intents.threads:
            torch.set_num_threads(self.intents.threads)
        elif "OMP_NUM_THREADS" not in os.environ:
            share = torch.get_num_threads() // ranks_on_machine
            torch.set_num_threads(max(1, share))

    def _rendezvous(self, rank_info: RankInfo) -> None:
        """Form the default process group with the other ranks, or alone if there is no rendezvous address."""
        is_single_machine = rank_info.local_size == rank_info.world_size
        if is_single_machine:
            # torch's library for host tensors would otherwise listen on whatever address the host's name resolves to.
            loopback = socket.if_indextoname(_LOOPBACK_INTERFACE_INDEX)
            os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)

        options: dict[str, object] = {"rank": self.rank, "world_size": self.world_size, "timeout": self.group_timeout}
        if rank_info.rendezvous:
            options["init_method"] = rank_info.rendezvous
        else:
            options["store"] = dist.HashStore()  # type: ignore[attr-defined]
        self._join_group(**options)

    def max_over_ranks(self, *numbers: int) -> list[int]:
        """Return each number's largest value on any rank. Every rank must call this at the same point."""
        on_host = torch.tensor([int(number) for number in numbers])
        on_device = self.to_device(on_host)
        largest: list[int] = self.all_reduce(on_device, "max").tolist()
        return largest

    def select_device_in_thread(self) -> None:
        """Make this rank's device the current one in a new thread, which would otherwise use the first device."""
        self._select_device(self.local_rank)

    def apply_timeout(self) -> None:
        """Give `group_timeout` to the process groups that a library has made with torch's default timeout."""
        for group in all_process_groups():
            # Before torch_npu 2.12, a group may be unable to change its timeout, and then keeps torch's half hour.
            with contextlib.suppress(RuntimeError):
                group.set_timeout(self.group_timeout)

    def close(self) -> None:
        """Leave the process group."""
        self.synchronize()
        # In torch 2.13, gloo's threads need the GIL to free their last tensors, and deadlock with a destructor that
        # holds it. Sleeping hands the GIL over.
        time.sleep(_SECONDS_BEFORE_CLOSING)
        dist.destroy_process_group()
        Backend.active = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After a failure the other ranks may sit in a collective, and closing would wait for them.
        if error_type is None:
            self.close()

    def all_reduce(
        self, tensor: Tensor, op: Literal["sum", "mean", "max"] = "sum", group: dist.ProcessGroup | None = None
    ) -> Tensor:
        """Reduce `tensor` in place over `group` (default: all ranks), and return it."""
        is_integer_mean = op == "mean" and not tensor.is_floating_point()
        if op not in _REDUCE_OPS or is_integer_mean:
            raise InputError(f"cannot reduce {tensor.dtype} by {op!r}. Use sum, max or, for floating point, mean.")

        buffer = tensor.contiguous()
        if op == "mean":
            # Dividing before the sum also keeps fp16 from overflowing.
            buffer.div_(dist.get_world_size(group))
        dist.all_reduce(buffer, _REDUCE_OPS[op], group)

        if buffer is not tensor:
            tensor.copy_(buffer)
        return tensor

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device without waiting for the device."""
        return tensor.to(self.device)

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return zeros on the host, in memory that the device can read without waiting."""
        return torch.zeros(shape, dtype=dtype, device="cpu")

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Return the context for an update's work on the device. An emulator enforces its platform's rules in it."""
        return contextlib.nullcontext()

    def profile(self, folder: str | Path) -> contextlib.AbstractContextManager[object]:
        """Return a context whose work the platform's profiler traces, to files in `folder`."""
        os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT_PROFILER_LOG_LEVEL)
        handler = torch.profiler.tensorboard_trace_handler(str(folder), f"rank{self.rank}")
        return torch.profiler.profile(on_trace_ready=handler)

    def seed(self, seed: int) -> None:
        """Seed this device's generator."""
        self._generator().manual_seed(seed)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed this device's generator for the length of the context, and then restore its state."""
        state = self._generator().get_state()
        self.seed(seed)
        try:
            yield
        finally:
            self._generator().set_state(state)

    def recompute(self, function: Callable[P, R], mode: Literal["full", "selective"] = "full") -> Callable[P, R]:
        """Wrap `function` so that the backward pass runs it again in place of keeping its activations.

        `selective` keeps the results of fused attention, which cost the most to redo for the memory that they take.
        """
        options: dict[str, Any] = {"use_reentrant": False}
        if mode == "selective":
            options["context_fn"] = selective_recompute_contexts
        elif mode != "full":
            raise InputError(f"unknown recompute mode {mode!r}. Choose from: full, selective.")

        def recomputed(*args: P.args, **kwargs: P.kwargs) -> R:
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            # The keywords are bound first, so that `checkpoint` cannot take one of them for its own.
            with_keywords = functools.partial(function, **kwargs)
            result: R = checkpoint(with_keywords, *args, **options)
            return result

        return recomputed

    def grouped_linear(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Apply `weights[0]` to the first `counts[0]` rows, `weights[1]` to the next `counts[1]`, and so on.

        `rows` is (rows, in), `weights` is (groups, out, in), and the result is (rows, out). The counts are integers on
        the device, and must add up to the number of rows. That is not checked, since it would take a wait.
        """
        fits = rows.ndim == 2 and weights.ndim == 3 and rows.shape[1] == weights.shape[2]
        if not fits or counts.shape != weights.shape[:1]:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (rows, weights, counts))
            raise InputError(f"grouped_linear takes (rows, in), (groups, out, in) and (groups,), but got {shapes}.")
        if rows.dtype != weights.dtype or counts.is_floating_point():
            raise InputError("grouped_linear takes rows and weights of one dtype, and counts that are integers.")
        return multiply_groups(rows, weights, RowGroups(counts.long()), self.fused.grouped)

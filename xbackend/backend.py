"""The Backend interface: everything that differs between chips, at run time."""

import contextlib
import functools
import os
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal, ParamSpec, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.utils.checkpoint import checkpoint

from xbackend.errors import InputError
from xbackend.fused import FusedKernels
from xbackend.kernels.recompute import keeping_attention
from xbackend.kernels.sliding_window import attend_in_window
from xbackend.libraries.older_torch import quieten
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class MemoryStats:
    """Bytes that this process holds: reserved on the device, or resident on a CPU."""

    current_bytes: int
    peak_bytes: int


class Backend(ABC):
    """One process's view of its platform. `xbackend.open_backend` returns one that has been started."""

    #: The collective library, as torch.distributed names it.
    collectives: str
    #: How many gradient elements are best reduced at once. None leaves it to the engine.
    bucket_elements: int | None = None
    #: For the engines' libraries, in place of torch's `all_gather_into_tensor` and `reduce_scatter_tensor`.
    own_collectives: tuple[Callable[..., Any], Callable[..., Any]] | None = None
    #: Whether torch's fused AdamW has a kernel for the device.
    has_fused_adamw: bool = True
    fused = FusedKernels()

    #: The one that this process has started and not yet closed.
    active: ClassVar["Backend | None"] = None

    device: torch.device
    rank: int
    local_rank: int
    world_size: int

    def __init__(self, intents: Intents) -> None:
        self.intents = intents

    @abstractmethod
    def device_count(self) -> int | None:
        """Devices that this machine offers, or None if any number of ranks can share it."""

    @abstractmethod
    def describe(self) -> str:
        """The device, in a few words."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until the device has finished all that was queued."""

    @abstractmethod
    def memory(self) -> MemoryStats: ...

    @abstractmethod
    def memory_capacity(self) -> int:
        """The bytes that the device has."""

    @abstractmethod
    def release_memory(self) -> None:
        """Give back the freed memory that the allocator has kept for reuse."""

    @abstractmethod
    def _select_device(self, local_rank: int) -> torch.device:
        """Make this rank's device the current one, and apply the intents that are not variables."""

    @abstractmethod
    def _generator(self) -> torch.Generator:
        """The generator that dropout on this device draws from."""

    @abstractmethod
    def _join_group(self, **options: Any) -> None:
        """`init_process_group` with this platform's library."""

    def supports(self, dtype: torch.dtype) -> bool:
        """Whether the device computes in `dtype`."""
        return True

    @property
    def group_timeout(self) -> timedelta:
        """The timeout to give every process group."""
        return timedelta(seconds=self.intents.timeout_seconds)

    def start(self, rank_info: RankInfo) -> None:
        """Take a device and join the process group."""
        if dist.is_initialized():
            raise InputError("this process is in a process group already. Close that one first, or keep using it.")
        count = self.device_count()
        if count is not None and rank_info.local_rank >= count:
            raise InputError(
                f"worker {rank_info.local_rank} of this machine has no device: only {count} are visible. "
                f"Start at most {count} workers per machine."
            )
        quieten()
        self.rank, self.local_rank, self.world_size = rank_info.rank, rank_info.local_rank, rank_info.world_size
        self.device = self._select_device(rank_info.local_rank)
        if self.intents.deterministic:
            torch.use_deterministic_algorithms(True)
        if self.intents.threads:
            torch.set_num_threads(self.intents.threads)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // rank_info.local_size))
        if rank_info.local_size == rank_info.world_size:
            # gloo would otherwise listen on whatever address the host's name resolves to.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))
        rendezvous = {"init_method": rank_info.rendezvous} if rank_info.rendezvous else {"store": HashStore()}
        self._join_group(rank=self.rank, world_size=self.world_size, timeout=self.group_timeout, **rendezvous)
        Backend.active = self

    def max_over_ranks(self, *numbers: int) -> list[int]:
        """Return each number's largest value on any rank. Every rank must call this at the same point."""
        own = self.to_device(torch.tensor([int(number) for number in numbers]))
        largest: list[int] = self.all_reduce(own, "max").tolist()
        return largest

    def select_device_in_thread(self) -> None:
        """Make this rank's device the current one of a further thread, which would otherwise use the first."""
        self._select_device(self.local_rank)

    def apply_timeout(self) -> None:
        """Give `group_timeout` to the groups that a library has made with torch's default."""
        for group in dist.distributed_c10d._world.pg_map:
            # Before torch_npu 2.12, a group may be unable to change it, and then keeps torch's half hour.
            with contextlib.suppress(RuntimeError):
                group.set_timeout(self.group_timeout)

    def close(self) -> None:
        """Leave the process group."""
        self.synchronize()
        # In torch 2.13, gloo's threads need the GIL to free their last tensors, and deadlock with a destructor that
        # holds it. Sleeping hands it over.
        time.sleep(0.1)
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
        buffer = tensor.contiguous()
        ops = {"sum": dist.ReduceOp.SUM, "mean": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}
        if op not in ops or (op == "mean" and not tensor.is_floating_point()):
            raise InputError(f"cannot reduce {tensor.dtype} by {op!r}. Use sum, max or, for floating point, mean.")
        if op == "mean":
            # Dividing first keeps fp16 from overflowing, and not every library has an average.
            buffer.div_(dist.get_world_size(group))
        dist.all_reduce(buffer, ops[op], group)
        return tensor if buffer is tensor else tensor.copy_(buffer)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device without waiting for the device."""
        return tensor.to(self.device)

    def host_tensor(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros on the host, in memory that the device can read without waiting."""
        return torch.zeros(shape, dtype=dtype, device="cpu")

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Around an update's work on the device. Under emulation, the platform's rules hold inside it."""
        return contextlib.nullcontext()

    def profile(self, folder: str | Path) -> contextlib.AbstractContextManager[object]:
        """Trace what runs inside it with the platform's profiler, to files in `folder`."""
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it announces each start and stop.
        handler = torch.profiler.tensorboard_trace_handler(str(folder), f"rank{self.rank}")
        return torch.profiler.profile(on_trace_ready=handler)

    def seed(self, seed: int) -> None:
        """Seed this device's generator."""
        self._generator().manual_seed(seed)

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Draw from another stream for a while, then go on with the present one."""
        state = self._generator().get_state()
        self.seed(seed)
        try:
            yield
        finally:
            self._generator().set_state(state)

    def recompute(self, function: Callable[P, R], mode: Literal["full", "selective"] = "full") -> Callable[P, R]:
        """Wrap `function` so that the backward pass runs it again in place of keeping its activations.

        `selective` keeps the results of fused attention, which cost the most to redo for the memory they take.
        """
        options: dict[str, Any] = {"use_reentrant": False}
        if mode == "selective":
            options["context_fn"] = keeping_attention
        elif mode != "full":
            raise InputError(f"unknown recompute mode {mode!r}. Choose from: full, selective.")

        def recomputed(*args: P.args, **kwargs: P.kwargs) -> R:
            if not torch.is_grad_enabled():
                return function(*args, **kwargs)
            result: R = checkpoint(functools.partial(function, **kwargs), *args, **options)
            return result

        return recomputed

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """Fused attention over (batch, heads, sequence, head size). Keys and values may have fewer heads.

        With `window`, a position sees itself and the `window - 1` before it. Fewer queries than keys are the last
        positions, as with a cache.
        """
        if (causal or window is not None) and query.shape[2] > key.shape[2]:
            raise InputError(f"causal attention has {query.shape[2]} queries, but only {key.shape[2]} keys.")
        result = self._own_attention(query, key, value, causal, window, scale, dropout)
        if result is not None:
            return result
        queries = query.shape[2]
        keys = key.shape[2]
        causal = causal or window is not None
        window = min(window or keys, keys)
        # torch's own causal mask takes the queries for the first positions.
        needs_mask = causal and (window < keys or queries != keys)
        groups = query.shape[1] // key.shape[1]
        if groups > 1 and not self._fuses_grouped_heads(query.dtype, masked=needs_mask):
            key = key.repeat_interleave(groups, dim=1)
            value = value.repeat_interleave(groups, dim=1)
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            dropout_p=dropout,
            scale=scale,
            enable_gqa=key.shape[1] != query.shape[1],
        )
        if not needs_mask:
            return attend(query, key, value, is_causal=causal)
        return attend_in_window(attend, query, key, value, window=window, mask_dtype=self._mask_dtype(query.dtype))

    def _mask_dtype(self, query_dtype: torch.dtype) -> torch.dtype:
        """Additive by default, since torch makes a new additive mask of a boolean one at every call, and keeps it."""
        return query_dtype

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor | None:
        """Through an operator of the platform's, with `attention`'s options in order. None leaves it to torch."""
        return None

    def _fuses_grouped_heads(self, dtype: torch.dtype, masked: bool) -> bool:
        return True

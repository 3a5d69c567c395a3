"""A backend and a tensor-parallel group on the meta device, which make tensors of real sizes and note their work."""

from collections.abc import Callable
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.backend import Backend
from xbackend.engines.tensor_split import TensorSplit
from xbackend.fused import FusedKernels
from xbackend.hardware.table import Hardware
from xbackend.job.schema import Job
from xbackend.kernels.attention import attention_flops
from xbackend.kernels.tracer import Tracer
from xbackend.spec.registry import backend_spec

#: Attention's backward pass makes the scores again, and four products where the forward pass has two.
_BACKWARD_OVER_FORWARD = 2.5


class _Kernel(torch.autograd.Function):
    """An operator that keeps `inputs` and whatever `run` returns. `run` is told if the pass is the backward one."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[bool], tuple[Tensor, ...]], keeps_result: bool, *inputs: Tensor) -> Tensor:
        result, *others = run(False)
        ctx.run = run
        ctx.save_for_backward(*inputs, *others, *[result] * keeps_result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.run(True)
        needed = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=False)
        return None, None, *(torch.empty_like(x) if is_needed else None for x, is_needed in needed)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, forward: Callable[[Tensor], Tensor], backward: Callable[[Tensor], Tensor]
    ) -> Tensor:
        ctx.back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(gradient), None, None


_kernel: Callable[..., Tensor] = _Kernel.apply
_collective: Callable[..., Tensor] = _Collective.apply


class TracedBackend(Backend):
    def __init__(self, job: Job, hardware: Hardware, tracer: Tracer) -> None:
        super().__init__(job.backend)
        self.device, self.rank = torch.device("meta"), 0
        self._hardware, self._precision, self._tracer = hardware, job.train.precision, tracer
        #: Of the results of fused attention, which selective recompute keeps.
        self.attention_results = 0
        #: Of queries and of keys, in the latest attention.
        self.heads = 1, 1
        kernels: dict[str, Any] = {
            "rms_norm": lambda x, weight, eps: self._in_one_pass(x.shape, x, weight),
            "swiglu": lambda gate, up: self._in_one_pass(gate.shape, torch.cat([gate, up], -1)),
            "rotary": lambda x, cos, sin: self._in_one_pass(x.shape, x),
        }
        names = backend_spec(hardware.platform).fuses if job.backend.fused_kernels else ()
        self.fused = FusedKernels(**{name: kernels[name] for name in names})

    def _in_one_pass(self, shape: torch.Size, x: Tensor, *others: Tensor) -> Tensor:
        size, dtype = x.nbytes, x.dtype

        def run(is_backward: bool) -> tuple[Tensor, ...]:
            self._tracer.work.moved_bytes += size * (1 + is_backward) + shape.numel() * dtype.itemsize
            self._tracer.work.operators += 1
            return () if is_backward else (torch.empty(shape, dtype=dtype, device="meta"),)

        return _kernel(run, False, x, *others)

    def _own_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        causal: bool,
        window: int | None,
        scale: float | None,
        dropout: float,
    ) -> Tensor | None:
        (batch, heads, queries, size), dtype = query.shape, query.dtype
        exchanged, self.heads = 2 * (query.nbytes + key.nbytes), (heads, key.shape[1])
        if not self._hardware.fuses_attention(self._precision) or (dropout and not self._hardware.attention_drops_out):
            self._tracer.work.attention_bytes += exchanged
            return None  # On the meta device, torch's own takes the quadratic path.
        flops = attention_flops(query, key, causal, window)
        self.attention_results += query.nbytes + 4 * batch * heads * queries

        def run(is_backward: bool) -> tuple[Tensor, ...]:
            work = self._tracer.work
            work.attention_flops += flops * (_BACKWARD_OVER_FORWARD if is_backward else 1)
            work.attention_bytes += exchanged
            work.operators += 1
            if is_backward:
                return ()
            result = torch.empty(batch, queries, heads, size, dtype=dtype, device="meta")
            return result, torch.empty(batch, heads, queries, device="meta")

        return _kernel(run, True, query, key, value).transpose(1, 2)

    def _generator(self) -> torch.Generator:
        return torch.Generator()

    def _untraced(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a trace has no device")

    device_count = describe = synchronize = _select_device = _join_group = _untraced
    memory = memory_capacity = release_memory = _untraced


class FusedDropout(TorchFunctionMode):
    """An accelerator keeps a mask of bytes, where the CPU and the meta device keep one of floats."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.dropout and kwargs["p"] and kwargs["training"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)


class _Group:
    """As much of a process group as the sharded layers use."""

    def __init__(self, ranks: int, tracer: Tracer) -> None:
        self._ranks, self._tracer = ranks, tracer

    def size(self) -> int:
        return self._ranks

    def rank(self) -> int:
        return 0

    def allreduce(self, tensors: list[Tensor], options: object = None) -> None:
        self.note(tensors[0], 2)

    def note(self, whole: Tensor, passes: int) -> Tensor:
        self._tracer.work.ring_bytes += passes * whole.nbytes
        self._tracer.work.ring_passes += passes
        return whole


class TracedSplit(TensorSplit):
    def __init__(self, job: Job, dtype: torch.dtype, tracer: Tracer) -> None:
        self._group = _Group(ranks := job.parallel.tp, tracer)
        super().__init__(cast(Any, self._group), job.parallel.sequence_parallel, dtype)
        self._ranks = ranks

    def _summed(self, x: Tensor) -> Tensor:
        result: Tensor = self._group.note(x.view_as(x), 2)
        return result

    def _gathered(self, x: Tensor) -> Tensor:
        result: Tensor = self._group.note(x.new_empty(len(x), x.shape[1] * self._ranks, *x.shape[2:]), 1)
        return result

    def _part(self, x: Tensor) -> Tensor:
        return x.new_empty(len(x), x.shape[1] // self._ranks, *x.shape[2:])

    def _scattered(self, x: Tensor) -> Tensor:
        return self._part(self._group.note(x, 1))

    def _then(self, layer: nn.Module, scatters: bool) -> nn.Module:
        moves = (self._scattered, self._gathered) if scatters else (self._summed, _same)
        layer.register_forward_hook(lambda _, args, output: _collective(output, *moves))
        return layer

    def column(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return nn.Linear(inputs, outputs // self._ranks, bias)

    def row(self, inputs: int, outputs: int, bias: bool) -> nn.Module:
        return self._then(nn.Linear(inputs // self._ranks, outputs, bias), self.sequence_parallel)

    def embedding(self, rows: int, width: int, padding_idx: int | None) -> nn.Module:
        return self._then(nn.Embedding(rows // self._ranks, width), scatters=False)

    def sum_gradient(self, x: Tensor) -> Tensor:
        return _collective(x, _same, self._summed)

    def split_sequence(self, x: Tensor) -> Tensor:
        return _collective(x, self._part, self._gathered)

    def join_sequence(self, x: Tensor, partial_gradients: bool) -> Tensor:
        return _collective(x, self._gathered, self._scattered if partial_gradients else self._part)


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)

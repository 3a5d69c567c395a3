"""The meta-device backend: its kernels compute nothing, but make tensors of the real sizes and record their cost.

The planner runs the real model on this backend to measure it without a device or weights. A `Tracer` records the memory
and FLOPs of torch's own operators. Fused kernels do not run on meta tensors, so this module models them, and adds their
cost to the same tracer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbackend.backend import Backend
from xbackend.fused import FusedKernels
from xbackend.hardware.table import Hardware
from xbackend.job.schema import Job
from xbackend.kernels.attention_flops import count_attention_flops
from xbackend.kernels.attention_options import AttentionOptions
from xbackend.kernels.tracer import OperatorCost, OperatorValue, Tracer
from xbackend.libraries.torch_compat import AutogradContext
from xbackend.spec.registry import backend_spec

#: Attention's backward pass computes the scores again and four more products, where the forward pass has two.
_ATTENTION_BACKWARD_FLOPS_RATIO = 2.5


@dataclass(frozen=True, kw_only=True)
class _KernelModel:
    """What one call of a fused kernel costs, returns, and saves for its backward pass besides its inputs."""

    tracer: Tracer
    forward_cost: OperatorCost
    backward_cost: OperatorCost
    result_shape: Sequence[int]
    saves_result: bool = False
    #: The shape of an fp32 tensor that the kernel also saves, such as attention's log-sum-exp.
    statistics_shape: Sequence[int] | None = None

    def run(self, *inputs: Tensor) -> Tensor:
        """Record the call, and return an empty result in the first input's dtype."""
        result: Tensor = _ModelledKernel.apply(self, *inputs)  # type: ignore[no-untyped-call]
        return result


class _ModelledKernel(torch.autograd.Function):
    """An autograd function that holds the memory and records the cost that a `_KernelModel` describes."""

    @staticmethod
    def forward(ctx: AutogradContext, model: _KernelModel, *inputs: Tensor) -> Tensor:
        model.tracer.cost += model.forward_cost
        result = torch.empty(model.result_shape, dtype=inputs[0].dtype, device="meta")

        saved = list(inputs)
        if model.statistics_shape is not None:
            saved.append(torch.empty(model.statistics_shape, device="meta"))
        if model.saves_result:
            saved.append(result)
        ctx.save_for_backward(*saved)
        ctx.model = model
        return result

    @staticmethod
    def backward(ctx: AutogradContext, result_gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.model.tracer.cost += ctx.model.backward_cost

        # The first argument is the model, which has no gradient. The saved tensors begin with the other arguments.
        gradients: list[Tensor | None] = [None]
        for tensor, needs_gradient in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=False):
            gradients.append(torch.empty_like(tensor) if needs_gradient else None)
        return tuple(gradients)


@dataclass(frozen=True)
class AttentionHeads:
    """The numbers of query heads and of key/value heads in a call of attention."""

    query: int
    key_value: int


class MetaDeviceBackend(Backend):
    """A backend on the meta device that fuses the same kernels as `hardware`, and records their cost in `tracer`."""

    def __init__(self, job: Job, hardware: Hardware, tracer: Tracer) -> None:
        super().__init__(job.backend)
        self.device = torch.device("meta")
        self.rank = 0
        self._hardware = hardware
        self._precision = job.train.precision
        self._tracer = tracer
        is_accelerator = backend_spec(hardware.platform).is_accelerator
        self._fuses_sinks = is_accelerator and job.backend.fused_kernels and self._precision != "fp32"
        #: The bytes of fused attention's results so far, which selective recompute keeps.
        self.attention_result_bytes = 0
        #: The heads of the latest call of attention.
        self.attention_heads = AttentionHeads(query=1, key_value=1)

        kernels: dict[str, Any] = {
            "rms_norm": self._rms_norm,
            "swiglu": self._swiglu,
            "rotary": self._rotary,
        }
        if job.backend.fused_kernels:
            fused_names = backend_spec(hardware.platform).fused_kernel_names
            self.fused = FusedKernels(**{name: kernels[name] for name in fused_names})

    def _rms_norm(self, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._memory_bound_kernel(hidden, result_shape=hidden.shape).run(hidden, weight)

    def _swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        gate_and_up = torch.cat([gate, up], dim=-1)
        return self._memory_bound_kernel(gate_and_up, result_shape=gate.shape).run(gate_and_up)

    def _rotary(self, hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return self._memory_bound_kernel(hidden, result_shape=hidden.shape).run(hidden)

    def _memory_bound_kernel(self, source: Tensor, *, result_shape: torch.Size) -> _KernelModel:
        """Model a kernel that reads `source` and writes its result once. Its backward pass also writes a gradient."""
        result_bytes = result_shape.numel() * source.dtype.itemsize
        return _KernelModel(
            tracer=self._tracer,
            forward_cost=OperatorCost(non_matmul_bytes=source.nbytes + result_bytes, kernel_launches=1),
            backward_cost=OperatorCost(non_matmul_bytes=2 * source.nbytes + result_bytes, kernel_launches=1),
            result_shape=result_shape,
        )

    def _modified_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        options: AttentionOptions,
        document_lengths: Sequence[int],
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Model attention with a soft cap or sinks. Only sinks can be fused, and they add nothing to the cost."""
        if softcap is None and self._fuses_sinks and self._is_fused(options):
            return self._plain_attention(query, key, value, options, document_lengths)

        # Attention in blocks is made of torch's own operators, which the tracer sees.
        self.attention_heads = AttentionHeads(query=query.shape[1], key_value=key.shape[1])
        self.attention_result_bytes += query.nbytes
        self._tracer.cost.attention_io_bytes += _count_exchanged_bytes(query, key)
        return super()._modified_attention(query, key, value, options, document_lengths, softcap, sinks)

    def _is_fused(self, options: AttentionOptions) -> bool:
        if options.dropout and not self._hardware.attention_drops_out:
            return False
        return self._hardware.fuses_attention(self._precision)

    def _own_attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor | None:
        """Model fused attention over (batch, heads, sequence, head size), or return None if the hardware has none."""
        batch, heads, queries, head_size = query.shape
        self.attention_heads = AttentionHeads(query=heads, key_value=key.shape[1])
        exchanged_bytes = _count_exchanged_bytes(query, key)

        if not self._is_fused(options):
            # On the meta device, torch's own attention takes the path with quadratic memory.
            self._tracer.cost.attention_io_bytes += exchanged_bytes
            return None

        log_sum_exp_bytes = torch.float32.itemsize * batch * heads * queries
        self.attention_result_bytes += query.nbytes + log_sum_exp_bytes

        forward_flops = count_attention_flops(query, key, causal=options.causal, window=options.window)
        backward_flops = forward_flops * _ATTENTION_BACKWARD_FLOPS_RATIO
        kernel = _KernelModel(
            tracer=self._tracer,
            forward_cost=OperatorCost(
                attention_flops=forward_flops, attention_io_bytes=exchanged_bytes, kernel_launches=1
            ),
            backward_cost=OperatorCost(
                attention_flops=backward_flops, attention_io_bytes=exchanged_bytes, kernel_launches=1
            ),
            result_shape=(batch, queries, heads, head_size),
            saves_result=True,
            statistics_shape=(batch, heads, queries),
        )
        return kernel.run(query, key, value).transpose(1, 2)

    def _generator(self) -> torch.Generator:
        return torch.Generator()

    def _raise_no_device(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("the meta-device backend has no real device")

    # Tracing calls none of these abstract methods of Backend.
    device_count = _raise_no_device
    describe = _raise_no_device
    synchronize = _raise_no_device
    memory = _raise_no_device
    memory_capacity = _raise_no_device
    release_memory = _raise_no_device
    _select_device = _raise_no_device
    _join_group = _raise_no_device


def _count_exchanged_bytes(query: Tensor, key: Tensor) -> int:
    """Return the bytes of attention's inputs and result. The result is as large as the queries, values as the keys."""
    return 2 * (query.nbytes + key.nbytes)


class FusedDropout(TorchFunctionMode):
    """Makes dropout save a mask of bytes, as on an accelerator. The CPU and the meta device save a mask of floats."""

    def __torch_function__(
        self,
        function: Callable[..., OperatorValue],
        types: Sequence[type],
        args: Sequence[OperatorValue] = (),
        kwargs: dict[str, OperatorValue] | None = None,
    ) -> OperatorValue:
        kwargs = kwargs or {}
        if function is nn.functional.dropout and kwargs["p"] and kwargs["training"]:
            result, _ = torch.native_dropout(args[0], kwargs["p"], train=True)
            return result
        return function(*args, **kwargs)

"""Runs one unit of a model forward and backward on meta tensors, and measures its memory and work.

A unit is the model's input layers, one transformer block, or its output layers.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from xbackend.engines.stage import UnitModule
from xbackend.family import Batch, Streams
from xbackend.kernels.tracer import OperatorCost, Tracer, collect_tensors
from xbackend.planner.meta_device import FusedDropout, MetaDeviceBackend
from xbackend.planner.unit_costs import UnitProfile

#: For MFU, attention's backward pass counts as two forward passes, although its kernel does more.
_ATTENTION_PASSES_FOR_MFU = 3


@dataclass(frozen=True)
class OutputStream:
    """What the backward pass and the next unit need to know of a unit's output, without keeping the tensor alive."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "OutputStream":
        return cls(tensor.shape, tensor.dtype, tensor.requires_grad)

    def new_empty(self, *, requires_grad: bool = False) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta", requires_grad=requires_grad)


@dataclass(frozen=True)
class _ForwardTrace:
    """The measurements of one unit's forward pass."""

    cost: OperatorCost
    #: The tracer's peak, which includes whatever was alive before the pass.
    peak_bytes: int
    #: The bytes of the inputs that the unit consumes.
    input_bytes: int
    #: The inputs that the unit returns unchanged. These are the only tensors that this record keeps alive.
    pass_through: list[Tensor]
    outputs: dict[str, OutputStream]
    #: Where the gradient of each output that has one enters the autograd graph.
    gradient_edges: dict[str, GradientEdge]


@dataclass(frozen=True)
class _BackwardTrace:
    """The measurements of one unit's backward pass."""

    cost: OperatorCost
    #: The tracer's peak, which includes whatever was alive before the pass.
    peak_bytes: int


@dataclass(frozen=True)
class TracedUnit:
    """The profile of one unit, and its outputs, which are the inputs for tracing the next unit."""

    profile: UnitProfile
    outputs: dict[str, OutputStream]


class UnitTracer:
    """Traces the units of a model that was built on `backend`, whose kernels record their cost in `tracer`."""

    def __init__(self, tracer: Tracer, backend: MetaDeviceBackend, *, has_fused_dropout: bool) -> None:
        self._tracer = tracer
        self._backend = backend
        self._has_fused_dropout = has_fused_dropout

    def trace(self, unit: UnitModule, inputs: Mapping[str, OutputStream], batch: Batch) -> TracedUnit:
        """Run one unit forward and backward, and measure its memory above what was alive before.

        This resets the tracer's peak and cost. Input tensors that the unit returns unchanged are reported as
        `pass_through_bytes`, and are left out of the saved and peak bytes.
        """
        input_streams = {name: stream.new_empty(requires_grad=stream.requires_grad) for name, stream in inputs.items()}
        baseline = self._tracer.live_bytes

        with _discarding_gradients(unit), self._tracer:
            forward = self._trace_forward(unit, input_streams, batch)
            # Now only the streams in `forward.pass_through` and what autograd has saved are alive.
            live_after_forward = self._tracer.live_bytes
            backward = self._trace_backward(forward)

        pass_through_bytes = sum(stream.nbytes for stream in forward.pass_through)
        # Streams that only pass through belong to the stage, and would otherwise count once for every unit.
        excluded_bytes = baseline + pass_through_bytes
        matmul_flops = forward.cost.matmul_flops + backward.cost.matmul_flops
        profile = UnitProfile(
            input_bytes=forward.input_bytes,
            pass_through_bytes=pass_through_bytes,
            saved_bytes=live_after_forward - excluded_bytes,
            attention_result_bytes=self._backend.attention_result_bytes,
            forward_peak_bytes=forward.peak_bytes - excluded_bytes,
            backward_peak_bytes=backward.peak_bytes - excluded_bytes,
            batch_bytes=sum(tensor.nbytes for tensor in collect_tensors(batch)),
            forward_cost=forward.cost,
            backward_cost=backward.cost,
            model_flops=matmul_flops + _ATTENTION_PASSES_FOR_MFU * forward.cost.attention_flops,
        )
        return TracedUnit(profile, forward.outputs)

    def _trace_forward(self, unit: UnitModule, input_streams: Streams, batch: Batch) -> _ForwardTrace:
        """Run the unit's forward pass. Call this inside the tracer."""
        self._tracer.peak_bytes = self._tracer.live_bytes
        # The tracer counts only the tensors that are made inside it. Copying them is not part of the unit's cost.
        inputs = {name: stream.clone() for name, stream in input_streams.items()}
        self._tracer.cost = OperatorCost()
        self._backend.attention_result_bytes = 0

        with FusedDropout() if self._has_fused_dropout else contextlib.nullcontext():
            results = unit(inputs, batch, seed=0)
        cost = self._tracer.cost
        peak_bytes = self._tracer.peak_bytes

        pass_through = [stream for name, stream in inputs.items() if results.get(name) is stream]
        all_input_bytes = sum(stream.nbytes for stream in inputs.values())
        return _ForwardTrace(
            cost=cost,
            peak_bytes=peak_bytes,
            input_bytes=all_input_bytes - sum(stream.nbytes for stream in pass_through),
            pass_through=pass_through,
            outputs={name: OutputStream.from_tensor(result) for name, result in results.items()},
            gradient_edges={
                name: get_gradient_edge(result) for name, result in results.items() if result.requires_grad
            },
        )

    def _trace_backward(self, forward: _ForwardTrace) -> _BackwardTrace:
        """Run the backward pass from a unit's outputs. Call this inside the tracer."""
        self._tracer.cost = OperatorCost()
        self._tracer.peak_bytes = self._tracer.live_bytes
        _run_backward(forward)
        return _BackwardTrace(cost=self._tracer.cost, peak_bytes=self._tracer.peak_bytes)


def _run_backward(forward: _ForwardTrace) -> None:
    """Run the backward pass from each output that has a gradient."""
    gradients = [forward.outputs[name].new_empty() for name in forward.gradient_edges]
    if gradients:
        torch.autograd.backward(list(forward.gradient_edges.values()), gradients)


@contextlib.contextmanager
def _discarding_gradients(unit: nn.Module) -> Iterator[None]:
    """Free each weight's gradient as soon as it is made. The engine's footprint accounts for stored gradients."""

    def discard_gradient(weight: Tensor) -> None:
        weight.grad = None

    with contextlib.ExitStack() as hooks:
        for weight in unit.parameters():
            if weight.requires_grad:
                hooks.enter_context(weight.register_post_accumulate_grad_hook(discard_gradient))
        yield

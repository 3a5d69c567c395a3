"""Profiles a model without a device, by running its forward and backward pass on meta tensors.

The model is profiled one unit at a time: its input layers, a transformer block, or its output layers. Most blocks are
identical, so only one representative of each set of identical units is run. The planner derives its memory and time
estimates from these profiles.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from xbackend.data.samples import Sample
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import UnitModule
from xbackend.engines.stored import count_stored_bytes
from xbackend.errors import InputError
from xbackend.family import Batch, Family, Streams
from xbackend.hardware.table import Hardware
from xbackend.job.schema import Job, Memory
from xbackend.kernels.tracer import OperatorCost, Tracer, collect_tensors
from xbackend.planner.meta_device import FusedDropout, MetaDeviceBackend
from xbackend.planner.meta_tensor_parallel import MetaTensorParallel
from xbackend.planner.unit_costs import UnitProfile, WeightCounts
from xbackend.planner.unit_kinds import find_representatives
from xbackend.spec.registry import backend_spec

#: The profile of each representative unit, by the unit's index in the model.
UnitProfiles = dict[int, UnitProfile]

#: For MFU, attention's backward pass counts as two forward passes, although its kernel does more.
_ATTENTION_PASSES_FOR_MFU = 3


class UntraceableModelError(InputError):
    """The model cannot run on meta tensors one unit at a time, so the planner has no estimate. It can still train."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the planner cannot estimate this model: {reason}. The model can train all the same. Choose its layout "
            "in [parallel], and see the memory that it takes in a short run."
        )
        self.reason = reason


@dataclass(frozen=True)
class _OutputStream:
    """What the backward pass and the next unit need to know of a unit's output, without keeping the tensor alive."""

    shape: torch.Size
    dtype: torch.dtype
    #: Where the output's gradient enters the autograd graph, or None if it has no gradient.
    gradient_edge: GradientEdge | None

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "_OutputStream":
        gradient_edge = get_gradient_edge(tensor) if tensor.requires_grad else None
        return cls(tensor.shape, tensor.dtype, gradient_edge)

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
    outputs: dict[str, _OutputStream]


@dataclass(frozen=True)
class _BackwardTrace:
    """The measurements of one unit's backward pass."""

    cost: OperatorCost
    #: The tracer's peak, which includes whatever was alive before the pass.
    peak_bytes: int


@dataclass(frozen=True)
class _TracedUnit:
    """The profile of one unit, and the inputs for tracing the next unit."""

    profile: UnitProfile
    #: Fresh tensors with the shapes and dtypes of the unit's outputs.
    next_inputs: Streams


class ModelTrace:
    """The profiles of a model's units under the job's tensor and sequence parallelism.

    The model is traced with `micro_batch_size` copies of `sample` and with twice as many. Every cost is linear in
    the number of samples, so other sizes and context parallelism follow from those two traces.

    Raises UntraceableModelError if the model cannot be traced.
    """

    def __init__(self, job: Job, family: Family, hardware: Hardware, *, sample: Sample, micro_batch_size: int) -> None:
        self._tracer = Tracer()
        self._backend = MetaDeviceBackend(job, hardware, self._tracer)
        self._has_fused_dropout = backend_spec(hardware.platform).is_accelerator
        self._traced_size = micro_batch_size
        self._profiles_by_size_and_cp: dict[tuple[int, int], UnitProfiles] = {}

        layout = self._build_single_stage(job, family)
        self._units = layout.stages[0].units
        if any(unit.is_nested for unit in self._units):
            raise UntraceableModelError("its blocks run only inside its own forward pass, and not one at a time")
        #: The sizes of each unit's weights.
        self.weight_counts = _count_weights(job, family, layout.model, self._units)
        #: For each unit, the index of the first identical unit, which is traced in its place.
        self.representatives = find_representatives(self._units)

        self._at_traced_size = self._trace_model(family.make_batch([sample] * micro_batch_size))
        self._at_double_size = self._trace_model(family.make_batch([sample] * (2 * micro_batch_size)))

    def get_profiles(self, micro_batch_size: int, cp: int) -> UnitProfiles:
        """Return the profile of each representative unit on one of `cp` context-parallel ranks."""
        key = (micro_batch_size, cp)
        if key not in self._profiles_by_size_and_cp:
            self._profiles_by_size_and_cp[key] = self._extrapolate(micro_batch_size, cp)
        return self._profiles_by_size_and_cp[key]

    def _extrapolate(self, micro_batch_size: int, cp: int) -> UnitProfiles:
        """Derive the profiles for any micro-batch size and CP degree, linearly from the two traced sizes.

        A context-parallel rank is treated as having `micro_batch_size / cp` samples. Attention's cost is then scaled up
        for the heads that have to be padded or repeated.
        """
        # Ulysses context parallelism shards the heads. Query heads are padded to a multiple of `cp`. If `cp` does not
        # divide the key-value heads, they are repeated to match the query heads.
        heads = self._backend.attention_heads
        query_heads = heads.query + (-heads.query) % cp
        key_value_heads = query_heads if heads.key_value % cp else heads.key_value
        query_factor = query_heads / heads.query
        bytes_factor = (query_heads + key_value_heads) / (heads.query + heads.key_value)

        samples_per_rank = micro_batch_size / cp
        fraction = samples_per_rank / self._traced_size - 1

        profiles = {}
        for index, at_traced_size in self._at_traced_size.items():
            profile = at_traced_size.interpolate(self._at_double_size[index], fraction)
            profiles[index] = profile.with_scaled_attention(query_factor=query_factor, bytes_factor=bytes_factor)
        return profiles

    def _build_single_stage(self, job: Job, family: Family) -> RankLayout:
        """Build one tensor-parallel rank of the entire model, with no pipeline and no memory-saving options."""
        tensor_parallel = None
        if job.parallel.tp > 1:
            tensor_parallel = MetaTensorParallel(job, family.dtype, self._tracer)

        plain_job = job.with_values(parallel={"pp": 1, "cp": 1, "virtual_stages": 1})
        plain_job = plain_job.model_copy(update={"memory": Memory()})
        return RankLayout(
            plain_job, family, self._backend, coordinates=MeshCoordinates(), tensor_parallel=tensor_parallel
        )

    def _trace_model(self, host_batch: Batch) -> UnitProfiles:
        """Trace the representative units in order, giving each the outputs of the one before."""
        batch = dict(host_batch)
        for name, value in host_batch.items():
            if isinstance(value, Tensor):
                batch[name] = value.to("meta")

        profiles = {}
        streams: Streams = {}
        for index in dict.fromkeys(self.representatives):
            try:
                traced = self._trace_unit(self._units[index], streams, batch)
            except InputError:
                raise
            except Exception as error:  # Stock code that meets a tensor without values can raise any error.
                raise UntraceableModelError(_explain_failure(self._units[index], error)) from error
            profiles[index] = traced.profile
            streams = traced.next_inputs
        return profiles

    def _trace_unit(self, unit: UnitModule, input_streams: Streams, batch: Batch) -> _TracedUnit:
        """Run one unit forward and backward, and measure its memory above what was alive before.

        This resets the tracer's peak and cost. Input tensors that the unit returns unchanged are reported as
        `pass_through_bytes`, and are left out of the saved and peak bytes.
        """
        baseline = self._tracer.live_bytes

        with _discarding_gradients(unit), self._tracer:
            forward = self._trace_forward(unit, input_streams, batch)
            # Now only the streams in `forward.pass_through` and what autograd has saved are alive.
            live_after_forward = self._tracer.live_bytes
            backward = self._trace_backward(list(forward.outputs.values()))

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
        next_inputs = {}
        for name, output in forward.outputs.items():
            next_inputs[name] = output.new_empty(requires_grad=output.gradient_edge is not None)
        return _TracedUnit(profile, next_inputs)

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
            outputs={name: _OutputStream.from_tensor(result) for name, result in results.items()},
        )

    def _trace_backward(self, outputs: list[_OutputStream]) -> _BackwardTrace:
        """Run the backward pass from a unit's outputs. Call this inside the tracer."""
        self._tracer.cost = OperatorCost()
        self._tracer.peak_bytes = self._tracer.live_bytes
        _run_backward(outputs)
        return _BackwardTrace(cost=self._tracer.cost, peak_bytes=self._tracer.peak_bytes)


def _explain_failure(unit: UnitModule, error: Exception) -> str:
    """Say which of the model's layers failed on meta tensors, and with which error."""
    layers = f"its {type(unit.members[0]).__name__}" if unit.is_block else "its input or output"
    cause, _, _ = str(error).strip().partition("\n")
    return f"{layers} does not run on meta tensors, which have shapes but no values ({cause.rstrip('.')})"


def _run_backward(outputs: list[_OutputStream]) -> None:
    """Run the backward pass from each output that has a gradient."""
    edges = []
    gradients = []
    for output in outputs:
        if output.gradient_edge is not None:
            edges.append(output.gradient_edge)
            gradients.append(output.new_empty())
    if edges:
        torch.autograd.backward(edges, gradients)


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


def _count_weights(job: Job, family: Family, model: nn.Module, units: list[UnitModule]) -> list[WeightCounts]:
    """Count the weights of each of the model's units."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    input_unit = units[0]
    input_weight_ids = {id(weight) for weight in input_unit.parameters()}

    counts = []
    for unit in units:
        weights = list(unit.parameters())
        trained_sizes = [weight.numel() for weight in weights if weight.requires_grad]
        frozen_weights = [weight for weight in weights if not weight.requires_grad]

        frozen_bytes = 0
        for weight in frozen_weights:
            if unit.is_block:
                frozen_bytes += count_stored_bytes(job, family, names[id(weight)], weight)
            else:
                frozen_bytes += weight.nbytes

        tied_numel = 0
        if unit is not input_unit:
            tied_numel = sum(weight.numel() for weight in weights if id(weight) in input_weight_ids)

        counts.append(
            WeightCounts(
                trainable_numel=sum(trained_sizes),
                frozen_numel=sum(weight.numel() for weight in frozen_weights),
                frozen_bytes=frozen_bytes,
                buffer_bytes=sum(buffer.nbytes for buffer in unit.buffers()),
                tied_numel=tied_numel,
                largest_trainable_numel=max(trained_sizes, default=0),
            )
        )
    return counts

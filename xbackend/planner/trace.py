"""Profiles a model without a device, by running its forward and backward pass on meta tensors.

The model is profiled one unit at a time: its input layers, a transformer block, or its output layers. Most blocks are
identical, so only one representative of each set of identical units is run. The planner derives its memory and time
estimates from these profiles.
"""

from dataclasses import dataclass, field

from torch import Tensor

from xbackend.data.samples import Sample
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import UnitModule
from xbackend.errors import InputError
from xbackend.family import Batch, Family
from xbackend.hardware.table import Hardware
from xbackend.job.schema import Job, Memory
from xbackend.kernels.tracer import Tracer
from xbackend.planner.meta_device import AttentionHeads, MetaDeviceBackend
from xbackend.planner.meta_expert_parallel import MetaExpertParallel
from xbackend.planner.meta_tensor_parallel import MetaTensorParallel
from xbackend.planner.unit_costs import UnitProfile, WeightCounts
from xbackend.planner.unit_kinds import find_representatives
from xbackend.planner.unit_trace import OutputStream, TracedUnit, UnitTracer
from xbackend.planner.weight_counting import count_weights
from xbackend.spec.registry import backend_spec

#: The profile of each representative unit, by the unit's index in the model.
UnitProfiles = dict[int, UnitProfile]


class UntraceableModelError(InputError):
    """The model cannot run on meta tensors one unit at a time, so the planner has no estimate. It can still train."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"the planner cannot estimate this model: {reason}. The model can train all the same. Choose its layout "
            "in [parallel], and see the memory that it takes in a short run."
        )
        self.reason = reason


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelTrace:
    """The profiles of a model's units under one choice of tensor, sequence and expert parallelism.

    The model is traced with `traced_size` samples and with twice as many. Every cost is linear in the number of
    samples, so other sizes and context parallelism follow from those two traces.
    """

    #: The sizes of each unit's weights on one rank.
    weight_counts: list[WeightCounts]
    #: The elements of each unit's weights before any sharding, by which the engines can partition the stages.
    unsharded_numels: list[int]
    #: For each unit, the index of the first identical unit, which is traced in its place.
    representatives: list[int]
    attention_heads: AttentionHeads
    traced_size: int
    at_traced_size: UnitProfiles
    at_double_size: UnitProfiles
    _profiles_by_size_and_cp: dict[tuple[int, int], UnitProfiles] = field(default_factory=dict)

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
        heads = self.attention_heads
        query_heads = heads.query + (-heads.query) % cp
        key_value_heads = query_heads if heads.key_value % cp else heads.key_value
        query_factor = query_heads / heads.query
        bytes_factor = (query_heads + key_value_heads) / (heads.query + heads.key_value)

        samples_per_rank = micro_batch_size / cp
        fraction = samples_per_rank / self.traced_size - 1

        profiles = {}
        for index, at_traced_size in self.at_traced_size.items():
            profile = at_traced_size.interpolate(self.at_double_size[index], fraction)
            profiles[index] = profile.with_scaled_attention(query_factor=query_factor, bytes_factor=bytes_factor)
        return profiles


class MetaModel:
    """One rank of the entire model on the meta device, under the job's tensor and sequence parallelism.

    Building a model takes far longer than tracing a block, so one instance serves every degree of expert parallelism.
    Raises UntraceableModelError if the model's units cannot run one at a time.
    """

    def __init__(self, job: Job, family: Family, hardware: Hardware, *, sample: Sample, micro_batch_size: int) -> None:
        self._job = job
        self._family = family
        self._traced_size = micro_batch_size
        tracer = Tracer()
        self._backend = MetaDeviceBackend(job, hardware, tracer)
        has_fused_dropout = backend_spec(hardware.platform).is_accelerator
        self._unit_tracer = UnitTracer(tracer, self._backend, has_fused_dropout=has_fused_dropout)

        self._expert_parallel = MetaExpertParallel(tracer)
        self._layout = self._build_single_stage(tracer)
        self._units = self._layout.stages[0].units
        if any(unit.is_nested for unit in self._units):
            raise UntraceableModelError("its blocks run only inside its own forward pass, and not one at a time")
        self._representatives = find_representatives(self._units)
        self._unsharded_numels = [self._layout.count_parameters(unit) for unit in self._layout.units]

        sizes = (micro_batch_size, 2 * micro_batch_size)
        self._host_batches = {size: family.make_batch([sample] * size) for size in sizes}
        #: The latest trace of each unit, by its index and the number of samples.
        self._traced_units: dict[tuple[int, int], TracedUnit] = {}

    def trace(self, ep: int) -> ModelTrace:
        """Trace the model with its experts spread over `ep` ranks. Raises UntraceableModelError if a unit fails."""
        self._keep_own_experts(ep)
        at_traced_size = self._trace_units(self._traced_size)
        at_double_size = self._trace_units(2 * self._traced_size)
        return ModelTrace(
            weight_counts=count_weights(self._job, self._family, self._layout.model, self._units),
            unsharded_numels=self._unsharded_numels,
            representatives=self._representatives,
            attention_heads=self._backend.attention_heads,
            traced_size=self._traced_size,
            at_traced_size=at_traced_size,
            at_double_size=at_double_size,
        )

    def _build_single_stage(self, tracer: Tracer) -> RankLayout:
        """Build one tensor-parallel rank with all the experts, with no pipeline and no memory-saving options."""
        tensor_parallel = None
        if self._job.parallel.tp > 1:
            tensor_parallel = MetaTensorParallel(self._job, self._family.dtype, tracer)

        plain_job = self._job.with_values(parallel={"pp": 1, "cp": 1, "ep": 1, "virtual_stages": 1})
        plain_job = plain_job.model_copy(update={"memory": Memory()})
        return RankLayout(
            plain_job,
            self._family,
            self._backend,
            coordinates=MeshCoordinates(),
            tensor_parallel=tensor_parallel,
            expert_parallel=self._expert_parallel,
        )

    def _keep_own_experts(self, ep: int) -> None:
        """Resize the experts' weights to the share of one of `ep` ranks."""
        self._expert_parallel.set_degree(ep)
        for layer in self._family.plan.experts:
            for weight in self._layout.model.get_submodule(layer.module).parameters():
                weight.data = weight.new_empty(layer.experts // ep, *weight.shape[1:])

    def _make_meta_batch(self, size: int) -> Batch:
        """Return a new training batch on the meta device, with the entries from which the routers are balanced."""
        unpadded = self._host_batches[size]
        padded = unpadded
        if self._job.parallel.sequence_parallel:
            padded = self._family.pad_batch(unpadded, self._job.parallel.tp)

        batch = {**padded, **self._layout.experts.describe_training_batch(padded, unpadded=unpadded, cp_rank=0)}
        for name, value in batch.items():
            if isinstance(value, Tensor):
                batch[name] = value.to("meta")
        return batch

    def _trace_units(self, size: int) -> UnitProfiles:
        """Trace the representative units in order, giving each the outputs of the one before.

        Only a unit with experts depends on their degree of parallelism, so the others are traced once.
        """
        batch = self._make_meta_batch(size)
        profiles = {}
        streams: dict[str, OutputStream] = {}
        for index in dict.fromkeys(self._representatives):
            unit = self._units[index]
            if unit.experts or (index, size) not in self._traced_units:
                self._traced_units[index, size] = self._trace_unit(unit, streams, batch)
            profiles[index] = self._traced_units[index, size].profile
            streams = self._traced_units[index, size].outputs
        return profiles

    def _trace_unit(self, unit: UnitModule, streams: dict[str, OutputStream], batch: Batch) -> TracedUnit:
        try:
            return self._unit_tracer.trace(unit, streams, batch)
        except InputError:
            raise
        except Exception as error:  # Stock code that meets a tensor without values can raise any error.
            raise UntraceableModelError(_explain_failure(unit, error)) from error


def _explain_failure(unit: UnitModule, error: Exception) -> str:
    """Say which of the model's layers failed on meta tensors, and with which error."""
    layers = f"its {type(unit.members[0]).__name__}" if unit.is_block else "its input or output"
    cause, _, _ = str(error).strip().partition("\n")
    return f"{layers} does not run on meta tensors, which have shapes but no values ({cause.rstrip('.')})"

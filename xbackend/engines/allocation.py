"""Allocates one rank's parameters and buffers, in a model that was built and sharded on the meta device.

`RankLayout` calls the allocator once for each unit that the rank runs: the model's input layers (index 0), a
transformer block, or its output layers (the last index).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from xbackend.backend import Backend
from xbackend.engines.experts.sharding import list_expert_parameters
from xbackend.engines.nf4 import Nf4Matrix, require_nf4_kernels, require_unsplit_blocks
from xbackend.engines.partition import select_swapped_blocks
from xbackend.engines.pinned import allocate_pinned_tensors
from xbackend.engines.sharding import ModelSharding
from xbackend.engines.stored import FLOAT8, StoredWeights, is_quantized
from xbackend.family import Family, Unit
from xbackend.job.schema import Job
from xbackend.pieces import ShardSpec


@dataclass(frozen=True, kw_only=True)
class LocalTensor:
    """A parameter or buffer that this rank has allocated, and what an engine must know about it."""

    #: The module that owns the tensor, and the tensor's name in that module, such as "weight".
    module: nn.Module
    attribute: str
    #: The tensor's name in checkpoints, and where this tensor-parallel rank's shard lies in the unsharded tensor.
    spec: ShardSpec
    #: The shape after tensor parallelism has sharded the tensor, and before data parallelism does.
    shape: tuple[int, ...]
    is_trained: bool
    #: Whether each tensor-parallel rank computes only a part of the gradient, so that the parts must be summed.
    summed_over_tp: bool
    #: Whether the first and the last pipeline stage each have a copy, whose gradients must be summed.
    tied_across_stages: bool
    #: Whether a lower tensor-parallel rank or an earlier stage has the same values.
    is_replica: bool
    #: Whether the tensor belongs to routed experts. Tensor-parallel ranks are then among its data-parallel replicas.
    is_expert: bool = False
    #: For a frozen weight that is quantized or on the host, the memory that keeps it. It is copied into `tensor`
    #: only while its block runs, and is hidden from ZeRO and FSDP. None for any other tensor.
    stored: Tensor | None = None
    #: How to read and write `stored`, if it is NF4's bytes. Such a weight has no pieces, which are views of values.
    nf4: Nf4Matrix | None = None

    @property
    def tensor(self) -> Tensor:
        """The tensor itself. It is looked up each time, because a library may replace a parameter with its own."""
        tensor: Tensor = getattr(self.module, self.attribute)
        return tensor

    def write(self, values: Tensor) -> None:
        """Set the values of a tensor that data parallelism has not sharded, wherever they are kept."""
        if self.nf4 is not None:
            values = self.nf4.quantize(values)
        target = self.tensor if self.stored is None else self.stored
        target.copy_(values)


def named_unit_tensors(model: nn.Module, unit: Unit, *, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield the parameters and buffers of a unit, each with its name in the model."""
    for module_name in unit.modules:
        module = model.get_submodule(module_name)
        yield from module.named_parameters(module_name, remove_duplicate=remove_duplicate)
        yield from module.named_buffers(module_name)


class WeightAllocator:
    """Replaces meta tensors with real ones, a unit at a time, and records each in `tensors`."""

    def __init__(
        self,
        job: Job,
        family: Family,
        backend: Backend,
        *,
        model: nn.Module,
        units: Sequence[Unit],
        sharding: ModelSharding,
        tp_rank: int,
        trained_dtype: torch.dtype,
    ) -> None:
        self._job = job
        self._family = family
        self._backend = backend
        self._model = model
        self._units = units
        self._sharding = sharding
        self._tp_rank = tp_rank
        self._trained_dtype = trained_dtype
        self._expert_names = list_expert_parameters(model, family.plan)
        #: The host memory of the swapped weights, by their names in the model.
        self._host_memory: dict[str, Tensor] = {}

        #: The tensors that have been allocated so far, by `spec.name`. Tied weights share one entry.
        self.tensors: dict[str, LocalTensor] = {}
        self.stored_weights = StoredWeights()

        if job.memory.frozen_dtype == "nf4":
            require_nf4_kernels(backend, family.dtype)

    def reserve_host_memory(self, unit_indices: Sequence[int]) -> None:
        """Allocate pinned memory for the frozen weights of those units that `memory.swap_blocks` keeps on the host.

        The memory is allocated all at once, because it can then be packed into a few large blocks.
        """
        swapped = select_swapped_blocks(len(self._units), self._job.memory.swap_blocks)

        templates: dict[str, Tensor] = {}
        for unit_index in unit_indices:
            if unit_index not in swapped:
                continue
            for name, meta in named_unit_tensors(self._model, self._units[unit_index]):
                if _is_frozen_parameter(meta):
                    templates[name] = self._build_storage_template(name, meta, unit_index)

        memory = allocate_pinned_tensors(self._backend, list(templates.values()))
        self._host_memory = dict(zip(templates, memory, strict=True))

    def allocate_unit(self, unit_index: int) -> None:
        """Give every parameter and buffer of a unit memory that is filled with zeros."""
        meta_tensors = list(named_unit_tensors(self._model, self._units[unit_index], remove_duplicate=False))
        for name, meta in meta_tensors:
            self._allocate(name, meta, unit_index)

    def _allocate(self, name: str, meta: Tensor, unit_index: int) -> None:
        """Replace the model's meta tensor `name` with zeros on the device, and record it in `self.tensors`.

        A DTensor stays a DTensor, and a parameter stays a parameter, with two exceptions. The second name of a tied
        weight reuses the first one's tensor, and a weight that is quantized or on the host becomes a plain
        attribute of its module.
        """
        module_name, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(module_name)
        spec = self._sharding.specs[name]

        if spec.name in self.tensors:
            # This is the second name of a tied weight that the rank has already.
            setattr(module, attribute, self.tensors[spec.name].tensor)
            return

        # The memory must start as zeros, because nothing fills the vocabulary's padding.
        shape = _local_shape(meta)
        local = torch.zeros(shape, dtype=self._working_dtype(meta), device=self._backend.device)
        stored = self._get_separate_storage(name, meta, unit_index)
        nf4 = self._find_nf4_matrix(name, meta, unit_index)

        tensor = local
        if isinstance(meta, DTensor):
            tensor = DTensor.from_local(local, meta.device_mesh, meta.placements, run_check=False)

        if stored is not None:
            # The weight becomes a plain attribute, because data parallelism would shard or broadcast a parameter.
            self.stored_weights.add(unit_index, local, stored, nf4)
            delattr(module, attribute)
        elif isinstance(meta, nn.Parameter):
            tensor = nn.Parameter(tensor, meta.requires_grad)
        setattr(module, attribute, tensor)

        is_trained = meta.requires_grad
        is_tied = self._is_tied_across_stages(spec)
        is_expert = name in self._expert_names
        is_tp_replica = spec.is_replicated and self._tp_rank > 0 and not is_expert
        is_last_stage_copy = is_tied and unit_index > 0
        self.tensors[spec.name] = LocalTensor(
            module=module,
            attribute=attribute,
            spec=spec,
            shape=shape,
            is_trained=is_trained,
            summed_over_tp=is_trained and self._has_partial_gradient(name, meta, unit_index),
            tied_across_stages=is_trained and is_tied,
            is_replica=is_tp_replica or is_last_stage_copy,
            is_expert=is_expert,
            stored=stored,
            nf4=nf4,
        )

    def _is_tied_across_stages(self, spec: ShardSpec) -> bool:
        """Return whether the first and the last pipeline stage both use this weight, as with a tied embedding."""
        if self._job.parallel.pp == 1 or spec.name not in self._family.plan.tied.values():
            return False
        # BERT's head has two names for its bias, and both are in the last stage.
        return any(spec.name.startswith(f"{module}.") for module in self._units[0].modules)

    def _has_partial_gradient(self, name: str, meta: Tensor, unit_index: int) -> bool:
        """Return whether each tensor-parallel rank computes only a part of this parameter's gradient."""
        parallel = self._job.parallel
        if parallel.tp == 1 or name in self._expert_names:
            return False
        if isinstance(meta, DTensor):
            # A DTensor's placements have completed its gradient already.
            return False
        if name in self._sharding.partial_gradients:
            return True

        # Under sequence parallelism, a block's replicated parameters see only this rank's tokens.
        is_replicated = self._sharding.specs[name].is_replicated
        return parallel.sequence_parallel and is_replicated and self._is_block(unit_index)

    def _working_dtype(self, meta: Tensor) -> torch.dtype:
        """Return the dtype of the tensor that the model's module gets. A buffer keeps its own."""
        if meta.requires_grad:
            return self._trained_dtype
        if isinstance(meta, nn.Parameter):
            return self._family.dtype
        return meta.dtype

    def _is_quantized(self, name: str, meta: Tensor, unit_index: int) -> bool:
        return self._is_block(unit_index) and is_quantized(self._job, self._family, name, meta)

    def _find_nf4_matrix(self, name: str, meta: Tensor, unit_index: int) -> Nf4Matrix | None:
        """Return the form of this rank's shard of a weight in NF4, or None if the weight is not stored so."""
        if self._job.memory.frozen_dtype != "nf4" or not self._is_quantized(name, meta, unit_index):
            return None
        spec = self._sharding.specs[name]
        require_unsplit_blocks(spec, _local_shape(meta))

        # A tensor-parallel layer has turned its weight to (out_features, in_features) already.
        is_transposed_upstream = self._family.base.plan.is_transposed(spec.name.removesuffix(".weight"))
        return Nf4Matrix(_local_shape(meta), is_transposed=is_transposed_upstream and not spec.transposed)

    def _build_storage_template(self, name: str, meta: Tensor, unit_index: int) -> Tensor:
        """Return a meta tensor with the shape and dtype in which a block's frozen weight is kept between its uses."""
        nf4 = self._find_nf4_matrix(name, meta, unit_index)
        if nf4 is not None:
            return torch.empty(nf4.nbytes, dtype=torch.uint8, device="meta")
        dtype = FLOAT8 if self._is_quantized(name, meta, unit_index) else self._family.dtype
        return torch.empty(_local_shape(meta), dtype=dtype, device="meta")

    def _get_separate_storage(self, name: str, meta: Tensor, unit_index: int) -> Tensor | None:
        """Return the host or quantized memory that keeps a frozen weight, or None if the model's tensor keeps it."""
        if not _is_frozen_parameter(meta):
            return None
        if name in self._host_memory:
            return self._host_memory[name]
        if self._is_quantized(name, meta, unit_index):
            template = self._build_storage_template(name, meta, unit_index)
            return torch.empty_like(template, device=self._backend.device)
        return None

    def _is_block(self, unit_index: int) -> bool:
        return 0 < unit_index < len(self._units) - 1


def _is_frozen_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _local_shape(tensor: Tensor) -> tuple[int, ...]:
    """Return the shape that the tensor has on this rank. A DTensor's own shape is the unsharded one."""
    if isinstance(tensor, DTensor):
        return tuple(tensor.to_local().shape)
    return tuple(tensor.shape)

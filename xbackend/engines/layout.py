"""Builds one rank's pipeline stages. Every engine creates one `RankLayout`.

The model's `Family` builds it on the meta device and cuts it into units: the input layers (index 0), each transformer
block, and the output layers (the last index). The model is sharded while it is still on the meta device. Only the units
that this rank runs are then given memory, and each is wrapped with dropout seeding, sequence parallelism and activation
recomputation.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xbackend.backend import Backend
from xbackend.engines.allocation import LocalTensor, WeightAllocator, named_unit_tensors
from xbackend.engines.dropout import DropoutSeeds
from xbackend.engines.experts.exchange import ExpertParallel
from xbackend.engines.experts.runner import ExpertRunner
from xbackend.engines.experts.sharding import shard_experts
from xbackend.engines.flops import FlopCounter
from xbackend.engines.partition import partition_units, require_trained_stages, select_recomputed_blocks
from xbackend.engines.sequence_parallel import enter_sequence_parallelism, leave_sequence_parallelism
from xbackend.engines.sharding import shard_model
from xbackend.engines.stage import Stage, StreamShapes, UnitForward, UnitModule
from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Attention, Batch, Family, Kernels, Streams, Unit
from xbackend.job.schema import Job
from xbackend.kernels.attention import Timeline, attend_in_time
from xbackend.kernels.documents import Document, drop_shared_prefixes, expand_shared_prefixes


@dataclass(frozen=True)
class MeshCoordinates:
    """A rank's index along the data-, pipeline-, context- and tensor-parallel axes."""

    dp: int = 0
    pp: int = 0
    cp: int = 0
    tp: int = 0


class RankLayout:
    """The part of a model that one rank runs: its pipeline stages, and the tensors that it has allocated for them.

    Args:
        tensor_parallel: The parallel layers and collectives of the engine's library, or None without tensor
            parallelism.
        expert_parallel: The ranks that share the experts, or None if those are placed like any other weight.
        wrap_attention: Wraps the attention kernel. Context parallelism uses this to attend over all of the sequence.
        sum_over_sequence_ranks: Sums a tensor over the context-parallel ranks.
        trained_dtype: The dtype of the trained parameters, if it is not the family's.
        on_unit_allocated: Is called with each unit as soon as the unit has memory. ZeRO 3 and FSDP shard the unit
            there, so that a rank never has the unsharded weights of all its units.
    """

    def __init__(
        self,
        job: Job,
        family: Family,
        backend: Backend,
        coordinates: MeshCoordinates,
        tensor_parallel: TensorParallel | None = None,
        *,
        expert_parallel: ExpertParallel | None = None,
        wrap_attention: Callable[[Attention], Attention] = lambda attention: attention,
        sum_over_sequence_ranks: Callable[[Tensor], Tensor] = torch.clone,
        trained_dtype: torch.dtype | None = None,
        on_unit_allocated: Callable[[UnitModule], None] = lambda unit: None,
    ) -> None:
        self._job = job
        self._family = family
        self._backend = backend
        self._dropout = DropoutSeeds(backend, heads_copy=0 if family.plan.splits_heads else coordinates.tp)
        #: The dropout seed of the micro-batch that is running.
        self._micro_batch_seed = 0
        self.coordinates = coordinates
        self.tensor_parallel = tensor_parallel
        self.expert_parallel = expert_parallel
        #: The summed loss is multiplied by this: the loss scale, divided by the total weight of the global batch.
        self.loss_factor = torch.ones((), device=backend.device)

        with torch.device("meta"):
            self.model = family.build()
        tensor_sharding = shard_model(self.model, family, tensor_parallel)
        self._sharding = shard_experts(self.model, family.plan, tensor_sharding, expert_parallel)
        family.base.fuse(self.model, backend.fused)
        self.flops = FlopCounter(self.model, self._sharding.specs, job.parallel.tp)
        self.experts = ExpertRunner(
            job,
            family,
            backend,
            model=self.model,
            tensor_parallel=tensor_parallel,
            expert_parallel=expert_parallel,
            sum_over_sequence_ranks=sum_over_sequence_ranks,
        )

        kernels = Kernels(
            attention=wrap_attention(self._run_attention),
            cross_entropy=self._run_cross_entropy,
            token_cross_entropy=self._run_token_cross_entropy,
            sum_over_sequence_ranks=sum_over_sequence_ranks,
            has_sequence_start=coordinates.cp == 0,
            run_block=self._run_nested_block,
            run_experts=self.experts.run,
        )
        #: Every unit of the model, also those that other ranks run.
        self.units = family.units(self.model, kernels)

        # Stages are assigned round-robin: with 2 ranks and 4 interleaved stages, rank 0 runs stages 0 and 2.
        own_stages = self._partition_stages()[coordinates.pp :: job.parallel.pp]
        own_units: list[int] = []
        for unit_indices in own_stages:
            own_units.extend(unit_indices)

        self._allocator = WeightAllocator(
            job,
            family,
            backend,
            model=self.model,
            units=self.units,
            sharding=self._sharding,
            tp_rank=coordinates.tp,
            trained_dtype=trained_dtype or family.dtype,
        )
        self._allocator.reserve_host_memory(own_units)
        self.stages = [self._build_stage(unit_indices, on_unit_allocated) for unit_indices in own_stages]
        #: The parameters and buffers of this rank's stages, by their names in the unmodified model.
        self.tensors: dict[str, LocalTensor] = self._allocator.tensors

    def local_stream_shapes(self, batch: Batch) -> StreamShapes:
        """Return this rank's shapes of the tensors that one block passes to the next, by name."""
        parallel = self._job.parallel
        shapes = dict(self._family.stream_shapes(batch))
        if not parallel.sequence_parallel:
            return shapes

        for name in shapes.keys() & self._family.plan.sequence:
            samples, tokens, *features = shapes[name]
            shapes[name] = (samples, tokens // parallel.tp, *features)
        return shapes

    def _partition_stages(self) -> list[range]:
        """Return the unit indices of every stage. Raises InputError if a stage has no trained parameter."""
        parallel = self._job.parallel
        stages = partition_units(
            [self.count_parameters(unit) for unit in self.units],
            parallel.pp * parallel.virtual_stages,
            by_parameters=parallel.partition == "parameters",
        )

        require_trained_stages(stages, [self._has_trainable_parameter(unit) for unit in self.units])
        return stages

    def count_parameters(self, unit: Unit) -> int:
        """Count the elements of a unit's unsharded parameters and buffers."""
        names = dict(named_unit_tensors(self.model, unit))
        return sum(math.prod(self._sharding.specs[name].full_shape) for name in names)

    def _has_trainable_parameter(self, unit: Unit) -> bool:
        return any(tensor.requires_grad for _, tensor in named_unit_tensors(self.model, unit))

    def _build_stage(self, unit_indices: range, on_unit_allocated: Callable[[UnitModule], None]) -> Stage:
        """Allocate and wrap the given units, and join them into a pipeline stage."""
        output_index = len(self.units) - 1
        recomputed = select_recomputed_blocks(unit_indices, len(self.units), self._job.memory.recompute_layers)
        expert_modules = {self.model.get_submodule(layer.module) for layer in self._family.plan.experts}

        unit_modules = []
        for index in unit_indices:
            self._allocator.allocate_unit(index)

            forward = self._wrap_unit_forward(index, index in recomputed)
            forward = self._allocator.stored_weights.with_weights_loaded(index, forward)
            members = [self.model.get_submodule(name) for name in self.units[index].modules]
            is_block = 0 < index < output_index
            unit_module = UnitModule(members, forward, is_block=is_block, is_nested=self.units[index].is_nested)
            unit_module.experts = [module for module in unit_module.modules() if module in expert_modules]

            on_unit_allocated(unit_module)
            unit_modules.append(unit_module)

        return Stage(
            unit_modules,
            is_first=0 in unit_indices,
            is_last=output_index in unit_indices,
            to_device=self._backend.to_device,
            flops=self.flops,
        )

    def _wrap_unit_forward(self, index: int, recompute: bool) -> UnitForward:
        """Return a unit's forward with dropout seeding, sequence parallelism and the job's recomputation around it."""
        unit = self.units[index]
        parallel = self._job.parallel
        is_input = index == 0
        is_output = index == len(self.units) - 1
        sequence_parallel = self.tensor_parallel if parallel.sequence_parallel else None
        sequence_names = self._family.plan.sequence

        # Ranks draw the same dropout masks exactly if they see the same part of the sequence. Only the blocks are
        # sequence-parallel: the input and the output see all the tokens of their context-parallel rank.
        sequence_part = self.coordinates.cp * parallel.tp
        if sequence_parallel and not is_input and not is_output:
            sequence_part += self.coordinates.tp

        def forward(streams: Streams, batch: Batch, seed: int) -> Streams:
            self._micro_batch_seed = seed
            self._dropout.enter_unit(seed, index, sequence_part)
            self.experts.enter_unit(index, batch, self.loss_factor)
            if sequence_parallel and is_output:
                streams = leave_sequence_parallelism(streams, sequence_names, sequence_parallel)
            streams = unit.forward(streams, batch)
            if sequence_parallel and is_input:
                streams = enter_sequence_parallelism(streams, sequence_names, sequence_parallel)
            return streams

        mode = self._job.memory.recompute
        if recompute and mode != "none":
            return self._backend.recompute(forward, mode)
        return forward

    def _run_nested_block(self, index: int, streams: Streams, batch: Batch) -> Streams:
        """Run a block on behalf of the output unit. A model with nested blocks has only one stage."""
        (stage,) = self.stages
        outputs: Streams = stage.units[index](streams, batch, self._micro_batch_seed)
        return outputs

    def _run_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        parts: Sequence[int] = (),
        times: Timeline | None = None,
        whole_keys: bool = False,
        documents: Sequence[Document] = (),
        **options: Any,
    ) -> Tensor:
        """Run the backend's attention on (batch, heads, sequence, head size), count its FLOPs and seed its dropout.

        `parts` and `whole_keys` are ignored, because only the context-parallel wrapper around this method uses them.
        `times` assigns each token a time step, such as its video frame. A token then attends only to its own and
        earlier time steps, which takes one unmasked call per sample and time step.
        """
        if times:
            plain_attention = functools.partial(self._run_attention, **options)
            return attend_in_time(plain_attention, query, key, value, times)

        if documents:
            # Only attention sees a shared prefix twice. The layers around it compute the prefix once.
            query = expand_shared_prefixes(query, documents)
            key = expand_shared_prefixes(key, documents)
            value = expand_shared_prefixes(value, documents)
            lengths = [document.full_length for document in documents]
            output = self._run_attention(query, key, value, document_lengths=lengths, **options)
            return drop_shared_prefixes(output, documents)

        self.flops.count_attention(
            query,
            key,
            value,
            causal=options.get("causal", False),
            window=options.get("window"),
            document_lengths=options.get("document_lengths", ()),
        )
        if not options.get("dropout"):
            return self._backend.attention(query, key, value, **options)
        with self._dropout.for_attention():
            return self._backend.attention(query, key, value, **options)

    def _run_cross_entropy(self, head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return the summed loss from the model's head, which sharding has made a fused linear cross-entropy."""
        loss: Tensor = head(hidden, labels, self.loss_factor)
        return loss

    def _run_token_cross_entropy(self, head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return each token's loss from the model's head."""
        losses: Tensor = head(hidden, labels, None)
        return losses

"""Building this rank's stages from a family: shard, allocate only its own weights, and wrap each unit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor, nn

from xbackend.backend import Backend
from xbackend.engines.dropout import DropoutSeeds
from xbackend.engines.megatron import layers
from xbackend.engines.megatron.context import over_whole_sequence
from xbackend.engines.megatron.groups import Groups
from xbackend.engines.megatron.sharding import shard_model
from xbackend.engines.megatron.stage import Stage, Step
from xbackend.engines.partition import split_units
from xbackend.family import Batch, Family, Kernels, Streams, Unit
from xbackend.job.schema import Job
from xbackend.pieces import Shard


@dataclass(frozen=True)
class Held:
    """A parameter or buffer that this rank has allocated."""

    tensor: Tensor
    shard: Shard
    summed_over_tp: bool


class RankLayout:
    """The stages of one rank (several when interleaved), and their tensors by upstream name."""

    def __init__(
        self,
        job: Job,
        family: Family,
        backend: Backend,
        groups: Groups,
        config: Any,
        expected_gradient: Callable[[], Tensor],
    ) -> None:
        self._job, self._plan, self._backend, self._groups = job, family.plan, backend, groups
        self._dropout = DropoutSeeds(backend)
        with torch.device("meta"):
            self._model = family.build()
        self._sharding = shard_model(self._model, family.plan, groups.tp, job.parallel.sequence_parallel, family.dtype)
        kernels = Kernels(
            over_whole_sequence(self._attention, groups.cp),
            lambda head, hidden, labels: head(hidden, labels, expected_gradient()),
        )
        self._units = family.units(self._model, kernels)
        self.held: dict[str, Held] = {}
        runs = split_units(len(self._units) - 2, job.parallel.pp * job.parallel.virtual_stages)
        self.stages = [self._stage(run, config) for run in runs[groups.pp.rank() :: job.parallel.pp]]

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        if not options.get("dropout"):
            return self._backend.attention(query, key, value, **options)
        with self._dropout.over_heads():
            return self._backend.attention(query, key, value, **options)

    def _stage(self, run: range, config: Any) -> Stage:
        last = len(self._units) - 1
        blocks = [index for index in run if 0 < index < last]
        memory = self._job.memory
        recomputed = [] if memory.recompute == "none" else blocks[: memory.recompute_layers]
        tied = None
        for index in run:
            for name in self._tensor_names(self._units[index]):
                tensor = self._allocate(name, in_block=index in blocks)
                if self._job.parallel.pp > 1 and self._sharding.shards[name].name in self._plan.tied.values():
                    tied = self._share_across_stages(tensor, is_copy=index == last)
        modules = [self._model.get_submodule(name) for index in run for name in self._units[index].modules]
        steps = [self._step(index, index in recomputed) for index in run]
        return Stage(config, modules, steps, 0 in run, last in run, tied)

    def _tensor_names(self, unit: Unit) -> Iterator[str]:
        for prefix in unit.modules:
            module = self._model.get_submodule(prefix)
            yield from [name for name, _ in (*module.named_parameters(prefix), *module.named_buffers(prefix))]

    def _allocate(self, name: str, in_block: bool) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        module, shard = self._model.get_submodule(owner), self._sharding.shards[name]
        if shard.name not in self.held:
            empty = getattr(module, attribute)
            # Zeros, since nothing fills the vocabulary's padding.
            tensor = torch.zeros(empty.shape, dtype=empty.dtype, device=self._backend.device)
            if isinstance(empty, nn.Parameter):
                tensor = nn.Parameter(tensor, empty.requires_grad)
                # Without these, the gradient norm takes a split weight for a replicated one, and counts one part.
                set_tensor_model_parallel_attributes(tensor, shard.spans is not None, shard.dim, 1)
            # Under sequence parallelism, a block's whole parameters see only this rank's tokens.
            sees_a_part = in_block and shard.spans is None and self._job.parallel.sequence_parallel
            summed = tensor.requires_grad and (sees_a_part or name in self._sharding.summed)
            self.held[shard.name] = Held(tensor, shard, summed)
        setattr(module, attribute, self.held[shard.name].tensor)
        return self.held[shard.name].tensor

    @staticmethod
    def _share_across_stages(tensor: Tensor, is_copy: bool) -> nn.Parameter | None:
        if not isinstance(tensor, nn.Parameter) or not tensor.requires_grad:
            return None
        # `shared_embedding` gives both copies a bucket of their own, so that both stages shard it alike over data
        # parallelism before their gradients are added. `shared` keeps the second out of the gradient norm.
        vars(tensor).update(shared_embedding=True, shared=is_copy)
        return tensor

    def _step(self, index: int, recompute: bool) -> Step:
        unit, tp, cp = self._units[index], self._groups.tp, self._groups.cp
        is_input, is_output = index == 0, index == len(self._units) - 1
        sequence_parallel, sequence = self._job.parallel.sequence_parallel, self._plan.sequence
        split_here = sequence_parallel and not is_input and not is_output
        sequence_part = cp.rank() * tp.size() + (tp.rank() if split_here else 0)

        def step(streams: Streams, batch: Batch, seed: int) -> Streams:
            self._dropout.enter_unit(seed, index, sequence_part)
            # The input and the output see whole streams; only the blocks between them are sequence-parallel.
            if sequence_parallel and is_output:
                streams = {
                    name: layers.join_sequence(x, tp, False) if name in sequence else layers.share_gradient(x, tp)
                    for name, x in streams.items()
                }
            streams = unit.forward(streams, batch)
            if sequence_parallel and is_input:
                streams = {
                    name: layers.split_sequence(x, tp) if name in sequence else layers.sum_gradient(x, tp)
                    for name, x in streams.items()
                }
            return streams

        mode = self._job.memory.recompute
        return self._backend.recompute(step, mode) if recompute and mode != "none" else step

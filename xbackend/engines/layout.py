"""Building this rank's stages from a family: shard, allocate only its own weights, and wrap each unit."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from xbackend.backend import Backend
from xbackend.engines.dropout import DropoutSeeds
from xbackend.engines.flops import FlopCounter
from xbackend.engines.partition import balance_units, split_units
from xbackend.engines.pinned import host_tensors
from xbackend.engines.sharding import shard_model
from xbackend.engines.stage import Shapes, Stage, Step
from xbackend.engines.stored import FLOAT8, StoredWeights, in_float8
from xbackend.engines.tensor_split import TensorSplit
from xbackend.errors import InputError
from xbackend.family import Attention, Batch, Family, Kernels, Streams, Unit
from xbackend.job.schema import Job
from xbackend.kernels.attention import Timeline, attend_in_time
from xbackend.pieces import Shard


@dataclass(frozen=True)
class MeshCoordinates:
    """A rank's coordinates."""

    dp: int = 0
    pp: int = 0
    cp: int = 0
    tp: int = 0


@dataclass(frozen=True)
class Held:
    """A parameter or buffer that this rank has allocated."""

    module: nn.Module
    attribute: str
    shard: Shard
    #: After the split over TP, and before any over data parallelism.
    shape: tuple[int, ...]
    trained: bool
    summed_over_tp: bool
    #: The first and the last stage each have a copy, whose gradients must be added.
    tied_across_stages: bool
    #: An earlier TP rank or stage has the same values.
    is_replica: bool
    #: Its values, where they are kept in float8 or on the host. No library then knows of it.
    stored: Tensor | None = None

    @property
    def tensor(self) -> Any:
        """Looked up each time, since a library may put a parameter of its own in its place."""
        return getattr(self.module, self.attribute)


class RankLayout:
    """The stages of one rank (several when interleaved), and their tensors by upstream name."""

    def __init__(
        self,
        job: Job,
        family: Family,
        backend: Backend,
        place: MeshCoordinates,
        split: TensorSplit | None = None,
        *,
        over_ranks: Callable[[Attention], Attention] = lambda attention: attention,
        trained_dtype: torch.dtype | None = None,
        allocated: Callable[[Step], None] = lambda step: None,
    ) -> None:
        """`allocated` gets each unit as soon as it has its weights, to shard them before the next unit's are made."""
        self._job, self._family, self._backend, self._split, self.place = job, family, backend, split, place
        self._trained_dtype = trained_dtype or family.dtype
        self._dropout = DropoutSeeds(backend)
        self._stored = StoredWeights()
        #: What the summed loss is multiplied by: the loss scale over the global batch's weight.
        self.loss_factor = torch.ones((), device=backend.device)
        with torch.device("meta"):
            self.model = family.build()
        self._sharding = shard_model(self.model, family, split)
        family.base.fuse(self.model, backend.fused)
        self.flops = FlopCounter(self.model, self._sharding.shards, job.parallel.tp)
        kernels = Kernels(over_ranks(self._attention), lambda head, x, labels: head(x, labels, self.loss_factor))
        self.units = family.units(self.model, kernels)
        self.held: dict[str, Held] = {}
        own_runs = self._runs()[place.pp :: job.parallel.pp]
        self._swapped = self._allocate_on_host([index for run in own_runs for index in run])
        self.stages = [self._stage(run, allocated) for run in own_runs]

    def shapes(self, batch: Batch) -> Shapes:
        """Of the streams between blocks, on this rank."""
        parallel = self._job.parallel
        parts = parallel.tp if parallel.sequence_parallel else 1
        return {
            name: (shape[0], shape[1] // parts, *shape[2:]) if name in self._family.plan.sequence else shape
            for name, shape in self._family.stream_shapes(batch).items()
        }

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        parts: Sequence[int] = (),
        times: Timeline | None = None,
        whole_keys: bool = False,
        **options: Any,
    ) -> Tensor:
        if times:
            return attend_in_time(functools.partial(self._attention, **options), query, key, value, times)
        self.flops.attention(query, key, options.get("causal", False), options.get("window"))
        if not options.get("dropout"):
            return self._backend.attention(query, key, value, **options)
        with self._dropout.over_heads():
            return self._backend.attention(query, key, value, **options)

    def _runs(self) -> list[range]:
        parallel = self._job.parallel
        stages = parallel.pp * parallel.virtual_stages
        tensors = [dict(self._tensors(unit)) for unit in self.units]
        if parallel.partition == "parameters":
            sizes = [sum(torch.Size(self._sharding.shards[n].full_shape).numel() for n in unit) for unit in tensors]
            runs = balance_units(sizes, stages)
        else:
            runs = split_units(len(self.units) - 2, stages)
        for stage, run in enumerate(runs):
            if not any(tensor.requires_grad for index in run for tensor in tensors[index].values()):
                raise InputError(
                    f"pipeline stage {stage} would have nothing to train. Widen lora.targets, or lower parallel.pp."
                )
        return runs

    def _stage(self, run: range, allocated: Callable[[Step], None]) -> Stage:
        last = len(self.units) - 1
        blocks = [index for index in run if 0 < index < last]
        memory = self._job.memory
        recomputed = [] if memory.recompute == "none" else blocks[: memory.recompute_layers]
        steps = []
        for index in run:
            for name, empty in list(self._tensors(self.units[index])):
                self._allocate(name, empty, index)
            modules = [self.model.get_submodule(name) for name in self.units[index].modules]
            wrapped = self._stored.around(index, self._wrap(index, index in recomputed))
            steps.append(Step(modules, wrapped, index in blocks))
            allocated(steps[-1])
        return Stage(steps, 0 in run, last in run, self._backend.to_device, self.flops)

    def _tensors(self, unit: Unit) -> Iterator[tuple[str, Tensor]]:
        for prefix in unit.modules:
            module = self.model.get_submodule(prefix)
            yield from (*module.named_parameters(prefix), *module.named_buffers(prefix))

    def _allocate(self, name: str, empty: Tensor, unit: int) -> None:
        owner, _, attribute = name.rpartition(".")
        module, shard, parallel = self.model.get_submodule(owner), self._sharding.shards[name], self._job.parallel
        if shard.name in self.held:
            setattr(module, attribute, self.held[shard.name].tensor)
            return
        local = empty.to_local() if isinstance(empty, DTensor) else empty
        is_parameter, trained = isinstance(empty, nn.Parameter), empty.requires_grad
        dtype = self._trained_dtype if trained else self._family.dtype if is_parameter else empty.dtype
        # Zeros, since nothing fills the vocabulary's padding.
        tensor = torch.zeros(local.shape, dtype=dtype, device=self._backend.device)
        working, stored = tensor, self._storage(name, empty, tensor, unit) if is_parameter and not trained else None
        if isinstance(empty, DTensor):
            tensor = DTensor.from_local(tensor, empty.device_mesh, empty.placements, run_check=False)
        if stored is not None:
            # As a plain attribute it is no parameter, which data parallelism would shard or broadcast.
            self._stored.add(unit, working, stored)
            delattr(module, attribute)
        setattr(module, attribute, nn.Parameter(tensor, trained) if is_parameter and stored is None else tensor)
        is_whole = shard.spans is None
        # Under sequence parallelism, a block's whole parameters see only this rank's tokens. A DTensor's gradient
        # is complete, since its placements have taken care of that.
        sees_a_part = parallel.sequence_parallel and 0 < unit < len(self.units) - 1 and is_whole
        summed = (sees_a_part or name in self._sharding.summed) and not isinstance(empty, DTensor)
        tied = parallel.pp > 1 and shard.name in self._family.plan.tied.values()
        self.held[shard.name] = Held(
            module,
            attribute,
            shard,
            tuple(local.shape),
            trained,
            summed_over_tp=trained and summed and parallel.tp > 1,
            tied_across_stages=trained and tied,
            is_replica=(is_whole and self.place.tp > 0) or (tied and unit > 0),
            stored=stored,
        )

    def _allocate_on_host(self, units: Sequence[int]) -> dict[str, Tensor]:
        """By name, the memory for the frozen weights of the blocks that are swapped."""
        output = len(self.units) - 1
        first_swapped = max(output - self._job.memory.swap_blocks, 1)
        likes = {}
        for unit in units:
            if not first_swapped <= unit < output:
                continue
            for name, empty in self._tensors(self.units[unit]):
                if isinstance(empty, nn.Parameter) and not empty.requires_grad:
                    local = empty.to_local() if isinstance(empty, DTensor) else empty
                    likes[name] = torch.empty(local.shape, dtype=self._frozen_dtype(name, empty), device="meta")
        return dict(zip(likes, host_tensors(self._backend, list(likes.values())), strict=True))

    def _frozen_dtype(self, name: str, empty: Tensor) -> torch.dtype:
        """The type in which a block's frozen weight is kept."""
        return FLOAT8 if in_float8(self._job, self._family, name, empty) else self._family.dtype

    def _storage(self, name: str, empty: Tensor, working: Tensor, unit: int) -> Tensor | None:
        """Where a frozen weight is kept between its uses, unless that is the working tensor itself."""
        if name in self._swapped:
            return self._swapped[name]
        is_block = 0 < unit < len(self.units) - 1
        if is_block and self._frozen_dtype(name, empty) == FLOAT8:
            return torch.empty_like(working, dtype=FLOAT8)
        return None

    def _wrap(self, index: int, recompute: bool) -> Callable[[Streams, Batch, int], Streams]:
        unit, parallel, sequence = self.units[index], self._job.parallel, self._family.plan.sequence
        is_input, is_output = index == 0, index == len(self.units) - 1
        split = self._split if parallel.sequence_parallel else None
        sequence_part = self.place.cp * parallel.tp + (self.place.tp if split and not (is_input or is_output) else 0)

        def run(streams: Streams, batch: Batch, seed: int) -> Streams:
            self._dropout.enter_unit(seed, index, sequence_part)
            # The input and the output see whole streams; only the blocks between them are sequence-parallel.
            if split and is_output:
                streams = {
                    name: split.join_sequence(x, False) if name in sequence else split.share_gradient(x)
                    for name, x in streams.items()
                }
            streams = unit.forward(streams, batch)
            if split and is_input:
                streams = {
                    name: split.split_sequence(x) if name in sequence else split.sum_gradient(x)
                    for name, x in streams.items()
                }
            return streams

        mode = self._job.memory.recompute
        return self._backend.recompute(run, mode) if recompute and mode != "none" else run

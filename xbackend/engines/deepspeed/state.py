"""Finding a parameter's master weights and gradient under each of DeepSpeed 0.20's ZeRO stages.

The deepspeed engine uses these views to clip gradients, and to save and load checkpoints without gathering. Master
weights are the fp32 copies that the optimizer updates. In DeepSpeed's own names, `hp` (high precision) and `fp32` refer
to the masters, and `lp` and `fp16` to the model's weights, whatever their dtype.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from xbackend.engines.base import FlatShard
from xbackend.engines.deepspeed import compat
from xbackend.engines.deepspeed.compat import ZeroOptimizer, ZeroParameter
from xbackend.engines.optimizers.adamw import list_parameters


@dataclass(frozen=True)
class Fragment:
    """The part of a parameter's master weights that this rank owns."""

    #: The tensor that the optimizer updates. Under ZeRO it is flat, and has the fragments of many parameters.
    master: Tensor
    #: The fragment's elements in the flattened `master`.
    in_master: slice
    #: The index of the fragment's first element in the flattened parameter, or None if the parameter is replicated.
    start: int | None


class ZeroState:
    """The state under ZeRO 0, where DeepSpeed shards nothing and keeps no masters. Subclasses are for other stages."""

    def __init__(self, optimizer: ZeroOptimizer) -> None:
        self._optimizer = optimizer

    def masters(self) -> Iterable[Tensor]:
        """Return the tensors that the optimizer updates on this rank."""
        return list_parameters(self._optimizer)

    def fragment(self, parameter: ZeroParameter) -> Fragment | None:
        """Return this rank's part of a trained parameter's master weights, or None if it owns no part."""
        return Fragment(master=parameter, in_master=slice(None), start=None)

    def reduced_gradient(self, parameter: ZeroParameter, fragment: Fragment) -> Tensor:
        """Return the fragment's flat gradient, after data parallelism has reduced it."""
        return self.local_gradient(parameter).view(-1)

    def local_gradient(self, parameter: ZeroParameter) -> Tensor:
        """Return the unsharded tensor in which this rank accumulates the parameter's gradient before reducing it."""
        gradient: Tensor = parameter.grad
        return gradient

    def frozen_shard(self, tensor: ZeroParameter) -> FlatShard | None:
        """Return this rank's part of a frozen parameter or a buffer, or None if it has no part."""
        return FlatShard(tensor.view(-1))

    def copy_masters_to_model(self) -> None:
        """Bring the model's weights up to date with the masters. Under ZeRO 0 they are the same tensors."""


class Zero1And2State(ZeroState):
    """The state under ZeRO 1 and 2. Each parameter group is one flat tensor, of which a rank owns one partition."""

    def fragment(self, parameter: ZeroParameter) -> Fragment | None:
        address = compat.find_fragment_address(parameter)
        if address is None:
            return None
        master = self._optimizer.param_groups[address.group_index]["params"][0]
        return Fragment(master, address.in_master, address.start_in_parameter)

    def reduced_gradient(self, parameter: ZeroParameter, fragment: Fragment) -> Tensor:
        return compat.fragment_gradient(parameter).view(-1)

    def local_gradient(self, parameter: ZeroParameter) -> Tensor:
        gradient: Tensor = self._optimizer.get_gradient_for_reduction(parameter)
        return gradient

    def copy_masters_to_model(self) -> None:
        self._optimizer.update_lp_params()


class Zero1Bf16State(Zero1And2State):
    """The state under ZeRO 1 in bf16, for which DeepSpeed has a separate optimizer with fp32 gradient buffers."""

    def reduced_gradient(self, parameter: ZeroParameter, fragment: Fragment) -> Tensor:
        address = compat.find_fragment_address(parameter)
        assert address is not None
        partition: Tensor = self._optimizer.fp32_groups_gradient_flat_partition[address.group_index]
        return partition[fragment.in_master]

    def local_gradient(self, parameter: ZeroParameter) -> Tensor:
        return compat.fp32_gradient(parameter)


class Zero3State(ZeroState):
    """The state under ZeRO 3. A rank has one partition of every parameter, padded to the same length on all ranks."""

    def __init__(self, optimizer: ZeroOptimizer) -> None:
        super().__init__(optimizer)
        #: The position of each parameter in its sub-group, by the parameter's `id`.
        self._index_in_group: dict[int, int] = {}
        for group in optimizer.fp16_groups:
            for index, parameter in enumerate(group):
                self._index_in_group[id(parameter)] = index

    def masters(self) -> Iterable[Tensor]:
        return list(self._optimizer.fp32_partitioned_groups_flat)

    def fragment(self, parameter: ZeroParameter) -> Fragment | None:
        owned = _owned_elements(parameter)
        if not owned:
            return None
        group_index, offset = self._position_in_masters(parameter)
        master = self._optimizer.fp32_partitioned_groups_flat[group_index]
        return Fragment(master, in_master=slice(offset, offset + len(owned)), start=owned.start)

    def reduced_gradient(self, parameter: ZeroParameter, fragment: Fragment) -> Tensor:
        if self._optimizer.offload_optimizer and fragment.master.grad is not None:
            return fragment.master.grad[fragment.in_master]

        group_index, _ = self._position_in_masters(parameter)
        group_gradients = self._optimizer.averaged_gradients[group_index]
        padded_gradient: Tensor = group_gradients[self._index_in_group[id(parameter)]]
        return padded_gradient[: len(_owned_elements(parameter))]

    def frozen_shard(self, tensor: ZeroParameter) -> FlatShard | None:
        is_sharded = hasattr(tensor, "ds_tensor")
        if not is_sharded:
            return super().frozen_shard(tensor)

        owned = _owned_elements(tensor)
        if not owned:
            return None
        return FlatShard(tensor.ds_tensor[: len(owned)], owned.start)

    @torch.no_grad()
    def copy_masters_to_model(self) -> None:
        # The prologue drops the gathered copies of small parameters, which would otherwise stay in use.
        self._optimizer.checkpoint_event_prologue()
        for partition, master in zip(self._optimizer.fp16_partitioned_groups_flat, self.masters(), strict=True):
            partition.copy_(master)
        self._optimizer.checkpoint_event_epilogue()

    def _position_in_masters(self, parameter: ZeroParameter) -> tuple[int, int]:
        """Return the index of the flat master that has the parameter's partition, and the partition's offset in it."""
        parameter_id = self._optimizer.get_param_id(parameter)
        group_index, offset, _length = self._optimizer.grad_position[parameter_id]
        return group_index, offset


def _owned_elements(parameter: ZeroParameter) -> range:
    """Return the elements of a flattened ZeRO 3 parameter that are in this rank's partition, without padding."""
    partition_size = parameter.partition_numel()
    start = torch.distributed.get_rank() * partition_size
    return range(start, min(start + partition_size, parameter.ds_numel))


_STATE_BY_OPTIMIZER_CLASS = {
    DeepSpeedZeroOptimizer: Zero1And2State,
    BF16_Optimizer: Zero1Bf16State,
    DeepSpeedZeroOptimizer_Stage3: Zero3State,
}


def make_zero_state(optimizer: ZeroOptimizer) -> ZeroState:
    """Return the view of the state that fits the optimizer which DeepSpeed has built."""
    state_class = _STATE_BY_OPTIMIZER_CLASS.get(type(optimizer), ZeroState)
    return state_class(optimizer)

"""Where DeepSpeed 0.20's optimizers keep masters and gradients. Every use of their private names is here."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from xbackend.engines.base import Share


@dataclass(frozen=True)
class Fragment:
    """The part `span` of the flat `master` holds a parameter's elements from `start` on."""

    master: Tensor
    span: slice
    start: int | None


class Unsharded:
    """ZeRO 0: DeepSpeed knows of no masters but the parameters."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer

    def masters(self) -> Iterable[Tensor]:
        return [master for group in self._optimizer.param_groups for master in group["params"]]

    def fragment(self, parameter: Any) -> Fragment | None:
        return Fragment(parameter, slice(None), None)

    def gradient(self, parameter: Any, fragment: Fragment) -> Tensor:
        """The fragment's reduced gradient, flat."""
        return self.local_gradient(parameter).view(-1)

    def local_gradient(self, parameter: Any) -> Tensor:
        """The whole gradient as this rank accumulated it, before it is reduced."""
        gradient: Tensor = parameter.grad
        return gradient

    def frozen(self, tensor: Any) -> Share | None:
        return Share(tensor.view(-1))

    def publish_masters(self) -> None:
        """Bring the working weights up to date."""


class FlatPartitions(Unsharded):
    """ZeRO 1 and 2: each parameter group is one flat tensor, of which a rank has one run."""

    def fragment(self, parameter: Any) -> Fragment | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        address = mapping.hp_fragment_address
        master = self._optimizer.param_groups[mapping.param_group_index]["params"][0]
        return Fragment(master, slice(address.start, address.start + address.numel), mapping.lp_fragment_address.start)

    def gradient(self, parameter: Any, fragment: Fragment) -> Tensor:
        gradient: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
        return gradient.view(-1)

    def local_gradient(self, parameter: Any) -> Tensor:
        gradient: Tensor = self._optimizer.get_gradient_for_reduction(parameter)
        return gradient

    def publish_masters(self) -> None:
        self._optimizer.update_lp_params()


class Bf16Partitions(FlatPartitions):
    """ZeRO 1 in bf16, for which DeepSpeed has an optimizer of its own."""

    def gradient(self, parameter: Any, fragment: Fragment) -> Tensor:
        flat: Tensor = self._optimizer.fp32_groups_gradient_flat_partition[parameter._hp_mapping.param_group_index]
        return flat[fragment.span]

    def local_gradient(self, parameter: Any) -> Tensor:
        gradient: Tensor = parameter._hp_grad
        return gradient


class ParameterPartitions(Unsharded):
    """ZeRO 3: a rank has one run of every parameter, padded to the same length on all ranks."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._index_in_group = {id(p): index for group in optimizer.fp16_groups for index, p in enumerate(group)}

    def masters(self) -> Iterable[Tensor]:
        return list(self._optimizer.fp32_partitioned_groups_flat)

    @staticmethod
    def _owned(parameter: Any) -> range:
        size, rank = parameter.partition_numel(), torch.distributed.get_rank()
        return range(rank * size, min((rank + 1) * size, parameter.ds_numel))

    def _position(self, parameter: Any) -> list[int]:
        position: list[int] = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
        return position

    def fragment(self, parameter: Any) -> Fragment | None:
        owned, (group, offset, _) = self._owned(parameter), self._position(parameter)
        master = self._optimizer.fp32_partitioned_groups_flat[group]
        return Fragment(master, slice(offset, offset + len(owned)), owned.start) if owned else None

    def gradient(self, parameter: Any, fragment: Fragment) -> Tensor:
        if self._optimizer.offload_optimizer and fragment.master.grad is not None:
            return fragment.master.grad[fragment.span]
        group = self._position(parameter)[0]
        padded: Tensor = self._optimizer.averaged_gradients[group][self._index_in_group[id(parameter)]]
        return padded[: len(self._owned(parameter))]

    def frozen(self, tensor: Any) -> Share | None:
        if not hasattr(tensor, "ds_tensor"):
            return super().frozen(tensor)
        owned = self._owned(tensor)
        return Share(tensor.ds_tensor[: len(owned)], owned.start) if owned else None

    @torch.no_grad()
    def publish_masters(self) -> None:
        # The prologue drops the gathered copies of small parameters, which would otherwise stay in use.
        self._optimizer.checkpoint_event_prologue()
        for working, master in zip(self._optimizer.fp16_partitioned_groups_flat, self.masters(), strict=True):
            working.copy_(master)
        self._optimizer.checkpoint_event_epilogue()


_BY_OPTIMIZER = {
    DeepSpeedZeroOptimizer: FlatPartitions,
    BF16_Optimizer: Bf16Partitions,
    DeepSpeedZeroOptimizer_Stage3: ParameterPartitions,
}


def state_of(optimizer: Any) -> Unsharded:
    return _BY_OPTIMIZER.get(type(optimizer), Unsharded)(optimizer)

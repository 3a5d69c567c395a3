"""Every private name of torch that the engines use, and the patches to torch 2.9's pipeline objects.

The names are those of torch 2.9 to 2.13. The patches change single objects that the mesh engine has made, and never
torch's modules or classes.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import DeviceMesh

from xbackend.libraries.older_torch import IS_OLDER
from xbackend.libraries.torch_compat import MappingKey, tree_map_with_path

if TYPE_CHECKING:
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.pipelining.schedules import PipelineScheduleSingle

#: The context of a `torch.autograd.Function`. It takes arbitrary attributes, so torch gives it no useful type.
AutogradContext = Any


# torch has no public form of the `foreach` operators, which handle a list of tensors in a few kernel launches.


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the L2 norm of each tensor, computed in fp32."""
    return torch._foreach_norm(list(tensors), dtype=torch.float32)


def foreach_copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target."""
    torch._foreach_copy_(list(targets), list(sources))


def foreach_multiply(tensors: Sequence[Tensor], factor: float) -> None:
    """Multiply each tensor by `factor`, in place."""
    torch._foreach_mul_(list(tensors), factor)


def move_optimizer_state(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Return a copy of nested optimizer state whose tensors are on `device`.

    Tensors under the key `step` stay on the host, where optimizers keep them. torch's walk over nested containers is
    private, but it keeps the types of deques and default dictionaries, which some optimizers rely on.
    """

    def move(path: Sequence[object], value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        if path[-1] == MappingKey("step"):
            return value.to("cpu", copy=True)
        return value.to(device, copy=True)

    moved: dict[str, Any] = tree_map_with_path(move, state)
    return moved


def wait_for_collective(tensor: Tensor) -> Tensor:
    """Return the result of a DTensor collective as a plain tensor, waiting for it if it is still under way.

    DTensor returns a private subclass of Tensor, which neither stock models nor pipeline sends expect.
    """
    if not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    result: Tensor = _WaitForCollective.apply(tensor)
    return result


class _WaitForCollective(torch.autograd.Function):
    """`AsyncCollectiveTensor.wait`, with the gradient passed through."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: AsyncCollectiveTensor) -> Tensor:
        return tensor.wait()

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> Tensor:
        return gradient


def can_unflatten(mesh: DeviceMesh) -> bool:
    """Return whether this torch can split a dimension of an existing mesh. torch 2.9 cannot."""
    return hasattr(mesh, "_unflatten")


def unflatten_mesh(mesh: DeviceMesh, dim_name: str, new_dims: dict[str, int]) -> DeviceMesh:
    """Return `mesh` with one dimension split into `new_dims`, which gives their sizes by name."""
    return mesh._unflatten(dim_name, tuple(new_dims.values()), tuple(new_dims))


def options_to_drop_outputs(schedule_class: "type[PipelineScheduleSingle]") -> dict[str, Any]:
    """Return the keywords that stop a schedule's `step` from collecting the last stage's outputs.

    torch 2.9 has no such keyword, and would hand it on to the stage.
    """
    if "return_outputs" in inspect.signature(schedule_class.step).parameters:
        return {"return_outputs": False}
    return {}


def make_schedule(
    schedule_class: "type[PipelineScheduleSingle]",
    stage: "PipelineStage",
    *,
    micro_batches: int,
    loss_function: Callable[[Tensor, Tensor], Tensor] | None,
) -> "PipelineScheduleSingle":
    """Build a pipeline schedule that does not scale gradients. On torch 2.9, patch it to behave as later ones do."""
    if not IS_OLDER:
        return schedule_class(stage, micro_batches, loss_function, scale_grads=False)

    _patch_handshake_dtype(stage)

    # torch 2.9 refuses fewer micro-batches than stages even for GPipe, which runs them correctly.
    accepted_micro_batches = max(micro_batches, stage.num_stages)
    schedule = schedule_class(stage, accepted_micro_batches, loss_function, scale_grads=False)
    vars(schedule)["_n_microbatches"] = micro_batches

    # torch 2.9 concatenates the last stage's outputs, which fails because they are scalars.
    vars(schedule)["_merge_outputs"] = lambda outputs: None
    return schedule


def _patch_handshake_dtype(stage: "PipelineStage") -> None:
    """Make the first exchange between neighbouring stages use float32 on both sides.

    torch 2.9 sends an int64 and receives a float32, at which gloo aborts the process.
    """
    stock_handshake = getattr(stage, "_get_init_p2p_neighbors_ops", None)
    if stock_handshake is None:
        return

    def handshake_in_float32() -> list[dist.P2POp]:
        transfers: list[dist.P2POp] = stock_handshake()
        for transfer in transfers:
            transfer.tensor = transfer.tensor.float()
        return transfers

    vars(stage)["_get_init_p2p_neighbors_ops"] = handshake_in_float32

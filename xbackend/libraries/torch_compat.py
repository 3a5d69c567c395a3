"""The private names of torch that xbackend uses, each with the reason why no public one serves.

They are the same in torch 2.9 and 2.13, which are the versions that the tests run on. The private names of torch's
pipeline schedules are in `torch_pipelining_compat.py`, because that package is slow to import.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store
from torch.distributed.device_mesh import DeviceMesh

# torch documents dispatch modes as an extension point, but exports their base class from no public module.
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# torch has no public way to walk the nested arguments and results of an operator.
from torch.utils._pytree import MappingKey, tree_leaves, tree_map_only, tree_map_with_path

if TYPE_CHECKING:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

__all__ = [
    "BACKEND_SELECT",
    "INDEX_PUT_IMPL",
    "UNSAFE_VIEW",
    "AutogradContext",
    "DispatchKeySet",
    "MappingKey",
    "Operator",
    "TorchDispatchMode",
    "all_process_groups",
    "arguments_by_name",
    "can_unflatten",
    "checkpoint_metadata_classes",
    "convolution_unfolds_input",
    "copy_with_children",
    "default_store",
    "disable_dispatch_modes",
    "disable_function_modes",
    "foreach_copy",
    "foreach_multiply",
    "foreach_norm",
    "has_forward_pre_hooks",
    "has_kernel",
    "has_onednn_linear",
    "is_tensor_wrapper",
    "move_optimizer_state",
    "onednn_linear",
    "operator_name",
    "tree_leaves",
    "tree_map_only",
    "tree_map_with_path",
    "unflatten_mesh",
    "wait_for_collective",
]

#: One overload of an operator, such as `torch.ops.aten.mm.default`. A dispatch mode is handed these.
Operator = torch._ops.OpOverload
#: The dispatch keys of a call. A kernel that is registered with `with_keyset=True` is handed these.
DispatchKeySet = torch._C.DispatchKeySet
#: The dispatch key that every call passes on its way to a device's kernel.
BACKEND_SELECT = torch._C.DispatchKey.BackendSelect
#: A view that autograd does not track as one, so its `is_view` is false. Reshapes and matrix products dispatch to it.
UNSAFE_VIEW = torch.ops.aten._unsafe_view
#: The operator to which the backward pass of indexing dispatches.
INDEX_PUT_IMPL = torch.ops.aten._index_put_impl_


def operator_name(operator: Operator) -> str:
    """Return the operator's name without its namespace and overload, such as `mm`."""
    return str(operator._opname)


def arguments_by_name(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    """Return the arguments of a call under the names that the operator's schema gives them, without defaults."""
    names = [argument.name for argument in operator._schema.arguments]
    positional = dict(zip(names, args, strict=False))
    return {**positional, **kwargs}


def is_tensor_wrapper(tensor_type: type) -> bool:
    """Return whether the type is a subclass, such as DTensor, that holds its values in other tensors."""
    return hasattr(tensor_type, "__tensor_flatten__")


def disable_dispatch_modes() -> AbstractContextManager[object]:
    """Return a context in which no `TorchDispatchMode` sees operators. A mode's own `with` cannot be left early."""
    context: AbstractContextManager[object] = _disable_current_modes()
    return context


def disable_function_modes() -> AbstractContextManager[object]:
    """Return a context in which no `TorchFunctionMode` sees calls."""
    context: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return context


def has_kernel(operator: str, dispatch_key: str) -> bool:
    """Return whether the operator has a kernel of its own for the key. Calling it would hide a slow fallback."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator, dispatch_key)


def all_process_groups() -> Iterable[dist.ProcessGroup]:
    """Return every process group of this process, including those that a library has made and keeps to itself."""
    return dist.distributed_c10d._world.pg_map


def default_store() -> Store:
    """Return the key-value store through which the ranks made their rendezvous. torch offers no public getter."""
    store: Store = dist.distributed_c10d._get_default_store()
    return store


def checkpoint_metadata_classes() -> tuple[type, ...]:
    """Return the private classes that the pickled `.metadata` file of a distributed checkpoint names."""
    # This package is slow to import, and most users of this module do not need it.
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import _MEM_FORMAT_ENCODING

    return (_MEM_FORMAT_ENCODING, _StorageInfo)


def convolution_unfolds_input(inputs: Tensor, weight: Tensor, bias: Tensor | None, *settings: object) -> bool:
    """Return whether the CPU would run `aten.convolution` with these arguments on an unfolded copy of its input.

    That copy has the input once for every tap of the kernel. torch makes it for small inputs, and for a dtype that
    oneDNN lacks on this processor. Only the tensors' shapes and dtypes are read.
    """
    host_inputs = torch.empty((), dtype=inputs.dtype).expand(inputs.shape)
    host_weight = torch.empty((), dtype=weight.dtype).expand(weight.shape)

    select_backend: Any = torch._C._select_conv_backend
    backend = select_backend(host_inputs, host_weight, None, *settings)
    return bool(backend.name.startswith("Slow"))


def has_onednn_linear() -> bool:
    """Return whether this build of torch has the operator behind `onednn_linear`."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `inputs @ weight.T + bias` with oneDNN. The public `linear` sends fp32 to MKL."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return output


def has_forward_pre_hooks(module: torch.nn.Module) -> bool:
    """Return whether something runs before each call of the module. torch has no public way to list hooks."""
    return bool(module._forward_pre_hooks)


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
    # Only the mesh engine needs this module of torch's, so the other users of this file do not load it.
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if not isinstance(tensor, AsyncCollectiveTensor):
        return tensor
    result: Tensor = _WaitForCollective.apply(tensor)  # type: ignore[no-untyped-call]
    return result


class _WaitForCollective(torch.autograd.Function):
    """`AsyncCollectiveTensor.wait`, with the gradient passed through."""

    @staticmethod
    def forward(ctx: AutogradContext, tensor: "AsyncCollectiveTensor") -> Tensor:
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


def copy_with_children(module: torch.nn.Module, children: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
    """Return a shallow copy of `module` that has other `children`. `copy.copy` alone shares the table of children."""
    copied = copy.copy(module)
    copied._modules = {**module._modules, **children}
    return copied

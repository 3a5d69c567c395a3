"""A simulated torch_npu: an `npu` device type on torch's PrivateUse1, under the rules that `--emulate` keeps."""

import functools

import torch
import torch.distributed as dist
from simulated_device import collectives, native
from xbackend.backends.ascend.emulator import operators, rules
from xbackend.backends.ascend.emulator.collectives import install_hccl_checks
from xbackend.backends.ascend.emulator.facilities import make_emulated_profiler

from xbackend.libraries.torch_compat import tree_leaves

torch.utils.rename_privateuse1_backend("npu")

from torch_npu import npu  # noqa: E402  (It needs the device type's name.)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _autoload():
    """Do nothing. torch calls this entry point, and importing the package has already done the work."""


def _only_on_device(operator):
    """Wrap an emulated operator so that it refuses host tensors, as torch_npu's own does."""

    @functools.wraps(operator)
    def checked(*arguments, **options):
        tensors = [value for value in tree_leaves((arguments, options)) if isinstance(value, torch.Tensor)]
        if any(tensor.device.type != "npu" for tensor in tensors):
            raise NotImplementedError(f"Could not run 'npu::{operator.__name__}' with arguments from the 'CPU' backend")
        return operator(*arguments, **options)

    return checked


def _read_without_waiting(numbers):
    return torch.ops.simulator.host_alias(numbers).tolist()


operators.read_on_device = _read_without_waiting
profiler = make_emulated_profiler()
npu_fusion_attention = _only_on_device(operators.npu_fusion_attention)
npu_grouped_matmul = _only_on_device(operators.npu_grouped_matmul)
npu_rms_norm = _only_on_device(operators.npu_rms_norm)
npu_rotary_mul = _only_on_device(operators.npu_rotary_mul)
npu_swiglu = _only_on_device(operators.npu_swiglu)


def _register_npu_limits():
    """Tell the simulator's compiled half which types and operators an Ascend NPU lacks."""
    for dtype, reason in rules.REFUSED_DTYPES.items():
        name = str(dtype).removeprefix("torch.")
        native.library.refuse_dtype(name.encode(), f"{dtype}, {reason}".encode())
    for name, reason in rules.REFUSED_OPERATORS.items():
        native.library.refuse_operator(f"aten::{name}".encode(), reason.encode())


def _attention(query, *arguments, **options):
    """Compute `scaled_dot_product_attention`, but refuse to train through a call that an NPU could not fuse.

    Frozen encoders may leave the fused path, since they keep nothing for a backward pass.
    """
    if query.requires_grad:
        rules.require_fused_attention(query, *arguments, **options)
    return torch.ops.aten.scaled_dot_product_attention.default._op_dk(_COMPOSITE, query, *arguments, **options)


def _make_hccl_backend(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout=timeout)


torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

dist.Backend.register_backend("hccl", _make_hccl_backend, devices=["npu"])
collectives.install("npu", "PrivateUse1")
# torch drops a library's kernels once nothing refers to it, so `_hccl_checks` and `_aten` have names.
_hccl_checks = install_hccl_checks()
_register_npu_limits()

_aten = torch.library.Library("aten", "IMPL")
_aten.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")

# Printing a tensor would otherwise use float64 on the device.
torch._tensor_str.tensor_totype = lambda tensor: tensor.cpu().double()

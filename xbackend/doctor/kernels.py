"""Compares each fused kernel's output and gradients on the device with an fp32 reference on the CPU."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from xbackend.backend import Backend
from xbackend.doctor.kernel_cases import Kernel, KernelCase, make_attention_cases, make_fused_cases
from xbackend.spec.diagnosis import Diagnosis

#: The largest relative error that rounding can explain. A wrong mask, scale or pairing gives errors of 0.1 or more.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

#: The report cuts a kernel's error message to this length.
_MAX_MESSAGE_LENGTH = 300
_WORKAROUND = "Set backend.fused_kernels = false to train without the platform's own kernels"

_ErrorsByDtype = dict[torch.dtype, float]


def check_kernels(backend: Backend) -> Iterator[Diagnosis]:
    """Yield a diagnosis for each kind of attention, and for each fused kernel that the backend has."""
    for case in make_attention_cases(backend) + make_fused_cases(backend):
        yield _diagnose_kernel(case.name, functools.partial(_measure_kernel_errors, case, backend))
    if backend.has_fused_adamw:
        yield _diagnose_kernel("AdamW", functools.partial(_measure_adamw_errors, backend))


def _diagnose_kernel(name: str, measure_errors: Callable[[], _ErrorsByDtype]) -> Diagnosis:
    """Call `measure_errors`, and report an error if it raises or if any result exceeds its dtype's tolerance."""
    try:
        errors = measure_errors()
    except Exception as failure:  # A vendor's library may raise anything, and the other kernels must still be checked.
        message = " ".join(str(failure).split())
        return Diagnosis("error", name, f"fails: {message[:_MAX_MESSAGE_LENGTH]}\n{_WORKAROUND}")

    summary = ", ".join(f"{error:.0e} in {_PRECISION_NAMES[dtype]}" for dtype, error in errors.items())
    # An error of NaN fails this comparison, and so is reported too.
    is_accurate = all(error <= _TOLERANCES[dtype] for dtype, error in errors.items())
    if is_accurate:
        return Diagnosis("ok", name, f"off by {summary}")
    return Diagnosis("error", name, f"off by {summary}, which is more than rounding\n{_WORKAROUND}")


def _measure_kernel_errors(case: KernelCase, backend: Backend) -> _ErrorsByDtype:
    """Return the kernel's relative error in each dtype that the device supports."""
    dtypes = [dtype for dtype in _TOLERANCES if backend.supports(dtype)]
    return {dtype: _measure_error_in_dtype(case, backend, dtype) for dtype in dtypes}


def _measure_error_in_dtype(case: KernelCase, backend: Backend, dtype: torch.dtype) -> float:
    """Return the largest relative error in the kernel's output and gradients, on random inputs of `dtype`."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in case.input_shapes]
    output_gradient = torch.randn(case.input_shapes[0], generator=generator).to(dtype)

    fp32_inputs = [tensor.float() for tensor in inputs]
    expected = _run_forward_and_backward(case.reference, fp32_inputs, output_gradient.float())

    with backend.computing():
        device_inputs = [tensor.to(backend.device) for tensor in inputs]
        actual = _run_forward_and_backward(case.kernel, device_inputs, output_gradient.to(backend.device))
    return _max_relative_error(actual, expected)


def _run_forward_and_backward(kernel: Kernel, inputs: list[Tensor], output_gradient: Tensor) -> list[Tensor]:
    """Return the kernel's output, followed by the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = kernel(*leaves)
    if output is None:
        raise RuntimeError(f"the kernel does not take {inputs[0].dtype} inputs of shape {tuple(inputs[0].shape)}")
    gradients = torch.autograd.grad(output, leaves, output_gradient)
    return [output.detach(), *gradients]


def _measure_adamw_errors(backend: Backend) -> _ErrorsByDtype:
    """Return the relative error of fused AdamW on the device, against unfused AdamW on the host."""
    actual = _run_adamw(backend.device, fused=True)
    expected = _run_adamw(torch.device("cpu"), fused=False)
    return {torch.float32: _max_relative_error([actual], [expected])}


def _run_adamw(device: torch.device, *, fused: bool) -> Tensor:
    """Take three AdamW steps on a random weight, and return the change in that weight."""
    generator = torch.Generator().manual_seed(0)
    initial_weight, *gradients = torch.randn(4, 1000, generator=generator)

    weight = initial_weight.to(device, copy=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5, fused=fused)
    for gradient in gradients:
        weight.grad = gradient.to(device)
        optimizer.step()
    change: Tensor = weight.cpu() - initial_weight
    return change


def _max_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest `norm(actual - expected) / norm(expected)` over the pairs of tensors."""
    errors = []
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        difference = actual_tensor.float().cpu() - expected_tensor
        errors.append(difference.norm() / expected_tensor.norm())
    # `Tensor.max` propagates NaN, whereas the built-in `max` may drop it.
    return float(torch.stack(errors).max())

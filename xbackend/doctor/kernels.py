"""Checks each fused kernel's result and gradients on the device against plain fp32 arithmetic on the host.

Every worker of `xb doctor` calls `check_kernels`. A `Diagnosis` is one line of the doctor's report: a status, a subject
and a text.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.backend import Backend
from xbackend.spec.diagnosis import Diagnosis

#: The largest relative error that rounding can explain. A wrong mask, scale or pairing gives errors of 0.1 or more.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}

_BATCH = 2
_HEADS = 4
_TOKENS = 160
_HEAD_SIZE = 64
_FULL_SHAPE = (_BATCH, _HEADS, _TOKENS, _HEAD_SIZE)
#: Keys and values under grouped-query attention.
_GROUPED_SHAPE = (_BATCH, _HEADS // 2, _TOKENS, _HEAD_SIZE)
#: Queries for the last few positions only, as in generating with a cache.
_LAST_QUERIES_SHAPE = (_BATCH, _HEADS, 16, _HEAD_SIZE)
#: This epsilon is so large that a kernel which ignores it fails the check.
_NORM_EPSILON = 1e-2

#: The report cuts a kernel's error message to this length.
_QUOTED_CHARACTERS = 300
_WORKAROUND = "Set backend.fused_kernels = false to train without the platform's own kernels"

#: A fused kernel returns None for inputs that it does not cover.
_Kernel = Callable[..., Tensor | None]
_ErrorsByDtype = dict[torch.dtype, float]


@dataclass(frozen=True, kw_only=True)
class _KernelCase:
    """A platform's kernel, and plain arithmetic that must give the same result."""

    name: str
    kernel: _Kernel
    reference: _Kernel
    #: The shape of each input. The result has the shape of the first input.
    input_shapes: Sequence[tuple[int, ...]]


def check_kernels(backend: Backend) -> Iterator[Diagnosis]:
    """Yield a diagnosis for each kind of attention, and for each fused kernel that the backend has."""
    for case in [*_attention_cases(backend), *_fused_cases(backend)]:
        yield _diagnose(case.name, functools.partial(_kernel_errors, case, backend))
    if backend.has_fused_adamw:
        yield _diagnose("AdamW", functools.partial(_adamw_errors, backend))


def _attention_cases(backend: Backend) -> Iterator[_KernelCase]:
    """Yield cases for full, causal grouped-query, sliding-window, and key/value-cached attention."""

    def case(name: str, *shapes: tuple[int, ...], causal: bool = False, window: int | None = None) -> _KernelCase:
        return _KernelCase(
            name=name,
            kernel=functools.partial(backend.attention, causal=causal, window=window),
            reference=functools.partial(_plain_attention, causal=causal, window=window),
            input_shapes=shapes,
        )

    yield case("attention", _FULL_SHAPE, _FULL_SHAPE, _FULL_SHAPE)
    yield case("causal attention", _FULL_SHAPE, _GROUPED_SHAPE, _GROUPED_SHAPE, causal=True)
    yield case("windowed attention", _FULL_SHAPE, _FULL_SHAPE, _FULL_SHAPE, causal=True, window=5)
    yield case("cached attention", _LAST_QUERIES_SHAPE, _FULL_SHAPE, _FULL_SHAPE, causal=True)


def _fused_cases(backend: Backend) -> Iterator[_KernelCase]:
    """Yield a case for each of RMS norm, SwiGLU and rotary embedding that the backend fuses."""
    fused_rms_norm = backend.fused.rms_norm
    if fused_rms_norm:
        yield _KernelCase(
            name="RMS norm",
            kernel=lambda hidden, weight: fused_rms_norm(hidden, weight, _NORM_EPSILON),
            reference=lambda hidden, weight: functional.rms_norm(hidden, (_HEAD_SIZE,), weight, _NORM_EPSILON),
            input_shapes=[_FULL_SHAPE, (_HEAD_SIZE,)],
        )
    if backend.fused.swiglu:
        yield _KernelCase(
            name="SwiGLU",
            kernel=backend.fused.swiglu,
            reference=lambda gate, up: functional.silu(gate) * up,
            input_shapes=[_FULL_SHAPE, _FULL_SHAPE],
        )
    if backend.fused.rotary:
        yield _KernelCase(
            name="rotary",
            kernel=functools.partial(_rotate_by_position, backend.fused.rotary),
            reference=functools.partial(_rotate_by_position, _plain_rotary),
            input_shapes=[_FULL_SHAPE],
        )


def _plain_attention(query: Tensor, key: Tensor, value: Tensor, *, causal: bool, window: int | None) -> Tensor:
    """Compute attention over (batch, heads, tokens, head size). Fewer queries than keys are the last positions."""
    queries_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(queries_per_key, dim=1)
    value = value.repeat_interleave(queries_per_key, dim=1)

    key_positions = torch.arange(key.shape[2])
    query_positions = key_positions[-query.shape[2] :]
    distance = query_positions[:, None] - key_positions

    scores = query @ key.mT / _HEAD_SIZE**0.5
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(distance >= window, -torch.inf)
    return torch.matmul(scores.softmax(-1), value)


def _rotate_by_position(rotary: _Kernel, hidden: Tensor) -> Tensor | None:
    """Call `rotary` on `hidden`, with cosine and sine tables of (1, 1, tokens, head size)."""
    positions = torch.arange(_TOKENS)[:, None]
    periods = torch.arange(1, _HEAD_SIZE // 2 + 1)
    angles = (positions / periods).repeat(1, 1, 1, 2)
    return rotary(hidden, angles.cos().to(hidden), angles.sin().to(hidden))


def _plain_rotary(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first_half, second_half = hidden.chunk(2, dim=-1)
    rotated = torch.cat([-second_half, first_half], dim=-1)
    return hidden * cos + rotated * sin


def _kernel_errors(case: _KernelCase, backend: Backend) -> _ErrorsByDtype:
    """Return the kernel's relative error in each dtype that the device supports."""
    return {dtype: _kernel_error(case, backend, dtype) for dtype in _TOLERANCES if backend.supports(dtype)}


def _kernel_error(case: _KernelCase, backend: Backend, dtype: torch.dtype) -> float:
    """Return the largest relative error in the kernel's result and gradients, on random inputs of `dtype`."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in case.input_shapes]
    result_gradient = torch.randn(case.input_shapes[0], generator=generator).to(dtype)

    fp32_inputs = [tensor.float() for tensor in inputs]
    expected = _result_and_gradients(case.reference, fp32_inputs, result_gradient.float())

    with backend.computing():
        device_inputs = [tensor.to(backend.device) for tensor in inputs]
        actual = _result_and_gradients(case.kernel, device_inputs, result_gradient.to(backend.device))
    return _largest_relative_error(actual, expected)


def _result_and_gradients(kernel: _Kernel, inputs: list[Tensor], result_gradient: Tensor) -> list[Tensor]:
    """Return the kernel's result, followed by the gradient of each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = kernel(*leaves)
    if result is None:
        raise RuntimeError(f"the kernel does not take {inputs[0].dtype} inputs of shape {tuple(inputs[0].shape)}")
    gradients = torch.autograd.grad(result, leaves, result_gradient)
    return [result.detach(), *gradients]


def _adamw_errors(backend: Backend) -> _ErrorsByDtype:
    """Return the relative error of fused AdamW on the device, against unfused AdamW on the host."""
    actual = _adamw_movement(backend.device, fused=True)
    expected = _adamw_movement(torch.device("cpu"), fused=False)
    return {torch.float32: _largest_relative_error([actual], [expected])}


def _adamw_movement(device: torch.device, *, fused: bool) -> Tensor:
    """Return how far three updates of AdamW move a random weight."""
    generator = torch.Generator().manual_seed(0)
    initial_weight, *gradients = torch.randn(4, 1000, generator=generator)

    weight = initial_weight.to(device, copy=True)
    optimizer = torch.optim.AdamW([weight], lr=0.1, weight_decay=0.5, fused=fused)
    for gradient in gradients:
        weight.grad = gradient.to(device)
        optimizer.step()
    movement: Tensor = weight.cpu() - initial_weight
    return movement


def _largest_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest `norm(actual - expected) / norm(expected)` over the pairs of tensors."""
    errors = []
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        difference = actual_tensor.float().cpu() - expected_tensor
        errors.append(difference.norm() / expected_tensor.norm())
    # torch's maximum keeps a NaN, where Python's may drop it.
    return float(torch.stack(errors).max())


def _diagnose(kernel_name: str, measure_errors: Callable[[], _ErrorsByDtype]) -> Diagnosis:
    """Call `measure_errors`, and report an error if it raises or if any result exceeds its dtype's tolerance."""
    try:
        errors = measure_errors()
    except Exception as failure:  # A vendor's library may raise anything, and the other kernels must still be checked.
        cause = " ".join(str(failure).split())[:_QUOTED_CHARACTERS]
        return Diagnosis("error", kernel_name, f"fails: {cause}\n{_WORKAROUND}")

    figures = ", ".join(f"{error:.0e} in {_PRECISION_NAMES[dtype]}" for dtype, error in errors.items())
    if all(error <= _TOLERANCES[dtype] for dtype, error in errors.items()):
        return Diagnosis("ok", kernel_name, f"off by {figures}")
    return Diagnosis("error", kernel_name, f"off by {figures}, which is more than rounding\n{_WORKAROUND}")

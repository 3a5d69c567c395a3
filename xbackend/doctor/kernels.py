"""Each fused kernel on the device, against plain arithmetic on the host: its result and its gradients."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.backend import Backend
from xbackend.spec.diagnosis import Diagnosis

#: Of a tensor's norm. A wrong mask, scale or pairing is off by tenths.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 3e-3}
_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_HEADS, _TOKENS, _SIZE = 4, 160, 64
_Shapes = Sequence[tuple[int, ...]]
_Function = Callable[..., Any]


def check_kernels(backend: Backend) -> Iterator[Diagnosis]:
    whole, grouped = (2, _HEADS, _TOKENS, _SIZE), (2, _HEADS // 2, _TOKENS, _SIZE)
    attentions: dict[str, tuple[dict[str, Any], _Shapes]] = {
        "attention": ({}, [whole] * 3),
        "causal attention": ({"causal": True}, [whole, grouped, grouped]),
        "windowed attention": ({"causal": True, "window": 5}, [whole] * 3),
        "cached attention": ({"causal": True}, [(2, _HEADS, 16, _SIZE), whole, whole]),
    }
    for name, (options, shapes) in attentions.items():
        ours, plain = (functools.partial(function, **options) for function in (backend.attention, _attention))
        yield _compare(name, ours, plain, shapes, backend)
    if norm := backend.fused.rms_norm:
        ours_and_plain = lambda x, w: norm(x, w, 1e-2), lambda x, w: functional.rms_norm(x, (_SIZE,), w, 1e-2)
        yield _compare("RMS norm", *ours_and_plain, [whole, (_SIZE,)], backend)
    if swiglu := backend.fused.swiglu:
        yield _compare("SwiGLU", swiglu, lambda gate, up: functional.silu(gate) * up, [whole] * 2, backend)
    if rotary := backend.fused.rotary:
        yield _compare(
            "rotary", functools.partial(_turned, rotary), functools.partial(_turned, _rotary), [whole], backend
        )
    if backend.has_fused_adamw:
        yield _guarded("AdamW", lambda: {torch.float32: _off(_adamw(backend.device, True), _adamw("cpu", False))})


def _attention(query: Tensor, key: Tensor, value: Tensor, causal: bool = False, window: int = _TOKENS) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    back = torch.arange(_TOKENS)[-query.shape[2] :, None] - torch.arange(_TOKENS)
    scores = (query @ key.mT / _SIZE**0.5).masked_fill((back < 0) & causal | (back >= window), -torch.inf)
    return torch.matmul(scores.softmax(-1), value)


def _turned(rotate: _Function, x: Tensor) -> Any:
    angles = (torch.arange(_TOKENS)[:, None] / torch.arange(1, _SIZE // 2 + 1)).repeat(1, 1, 1, 2)
    return rotate(x, angles.cos().to(x), angles.sin().to(x))


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def _adamw(device: torch.device | str, fused: bool) -> list[Tensor]:
    """How far three updates move a weight."""
    start, *gradients = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    weight = start.to(device, copy=True)
    optimizer = torch.optim.AdamW([weight], 0.1, weight_decay=0.5, fused=fused)
    for gradient in gradients:
        weight.grad = gradient.to(device)
        optimizer.step()
    return [weight.cpu() - start]


def _compare(name: str, ours: _Function, plain: _Function, shapes: _Shapes, backend: Backend) -> Diagnosis:
    def error(dtype: torch.dtype) -> float:
        generator = torch.Generator().manual_seed(0)
        *inputs, weights = (torch.randn(shape, generator=generator).to(dtype) for shape in (*shapes, shapes[0]))
        expected = _with_gradients(plain, [x.float() for x in inputs], weights.float())
        with backend.computing():
            made = _with_gradients(ours, [x.to(backend.device) for x in inputs], weights.to(backend.device))
        return _off(made, expected)

    return _guarded(name, lambda: {dtype: error(dtype) for dtype in _TOLERANCES if backend.supports(dtype)})


def _with_gradients(function: _Function, inputs: list[Tensor], weights: Tensor) -> list[Tensor]:
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    return [result.detach(), *torch.autograd.grad(result, inputs, weights)]


def _off(made: list[Tensor], expected: list[Tensor]) -> float:
    errors = [(ours.float().cpu() - plain).norm() / plain.norm() for ours, plain in zip(made, expected, strict=True)]
    return float(torch.stack(errors).max())


def _guarded(name: str, measure: Callable[[], dict[torch.dtype, float]]) -> Diagnosis:
    way_out = "backend.fused_kernels = false trains without the platform's own kernels"
    try:
        errors = measure()
    except Exception as error:  # A vendor's library raises what it likes, and the other kernels are still of interest.
        return Diagnosis("error", name, f"fails: {' '.join(str(error).split())[:300]}\n{way_out}")
    figures = "off by " + ", ".join(f"{error:.0e} in {_NAMES[dtype]}" for dtype, error in errors.items())
    if all(error <= _TOLERANCES[dtype] for dtype, error in errors.items()):
        return Diagnosis("ok", name, figures)
    return Diagnosis("error", name, f"{figures}, which is more than rounding\n{way_out}")

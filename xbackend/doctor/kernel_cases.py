"""The kernels that `xb doctor` checks, each paired with a reference implementation in plain PyTorch."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.backend import Backend

#: A function from input tensors to one output. A fused kernel returns None for inputs that it does not support.
Kernel = Callable[..., Tensor | None]

_BATCH_SIZE = 2
_HEADS = 4
_SEQ_LEN = 160
_HEAD_DIM = 64
_STATES_SHAPE = (_BATCH_SIZE, _HEADS, _SEQ_LEN, _HEAD_DIM)
#: The shape of keys and values under grouped-query attention.
_GROUPED_KV_SHAPE = (_BATCH_SIZE, _HEADS // 2, _SEQ_LEN, _HEAD_DIM)
#: The shape of queries that cover only the last positions, as when generating with a key/value cache.
_DECODING_QUERY_SHAPE = (_BATCH_SIZE, _HEADS, 16, _HEAD_DIM)
#: Joined documents, of which one has a single token and one is longer than a kernel's tile of 128.
_DOCUMENT_LENGTHS = (23, 1, 131, 5)
#: This cap is low enough that a kernel which ignores it fails the check.
_SOFTCAP = 2.0
#: The rows of each group of a grouped product. One group is empty, and no size is a multiple of a kernel's tile.
_GROUP_SIZES = (23, 0, 131, 1, 5)
#: This epsilon is large enough that a kernel which ignores it fails the check.
_NORM_EPSILON = 1e-2


@dataclass(frozen=True, kw_only=True)
class KernelCase:
    """A backend's kernel, and a reference that must give the same output for the same inputs."""

    name: str
    kernel: Kernel
    reference: Kernel
    #: The shape of each input tensor. The output has the shape of the first input.
    input_shapes: Sequence[tuple[int, ...]]


def make_attention_cases(backend: Backend) -> list[KernelCase]:
    """Return cases for full, causal grouped-query, sliding-window, cached, per-document and modified attention."""

    def make_case(
        name: str,
        *,
        causal: bool,
        window: int | None = None,
        softcap: float | None = None,
        query_shape: tuple[int, ...] = _STATES_SHAPE,
        kv_shape: tuple[int, ...] = _STATES_SHAPE,
    ) -> KernelCase:
        return KernelCase(
            name=name,
            kernel=functools.partial(backend.attention, causal=causal, window=window, softcap=softcap),
            reference=functools.partial(_reference_attention, causal=causal, window=window, softcap=softcap),
            input_shapes=[query_shape, kv_shape, kv_shape],
        )

    return [
        make_case("attention", causal=False),
        make_case("causal attention", causal=True, kv_shape=_GROUPED_KV_SHAPE),
        make_case("windowed attention", causal=True, window=5),
        make_case("cached attention", causal=True, query_shape=_DECODING_QUERY_SHAPE),
        _make_document_case(backend, "document attention", window=None),
        _make_document_case(backend, "windowed documents", window=5),
        make_case("soft-capped attention", causal=True, softcap=_SOFTCAP, kv_shape=_GROUPED_KV_SHAPE),
        _make_sink_case(backend),
        _make_document_case(backend, "documents with sinks", window=5, has_sinks=True),
    ]


def _make_sink_case(backend: Backend) -> KernelCase:
    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> Tensor:
        return backend.attention(query, key, value, causal=True, sinks=sinks)

    return KernelCase(
        name="attention with sinks",
        kernel=attend,
        reference=functools.partial(_reference_attention, causal=True, window=None),
        input_shapes=[_STATES_SHAPE, _GROUPED_KV_SHAPE, _GROUPED_KV_SHAPE, (_HEADS,)],
    )


def _make_document_case(backend: Backend, name: str, *, window: int | None, has_sinks: bool = False) -> KernelCase:
    """Return a case of causal grouped-query attention over joined documents, which must not see each other."""

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        return backend.attention(query, key, value, window=window, sinks=sinks, document_lengths=_DOCUMENT_LENGTHS)

    def attend_to_each_document(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        parts = [tensor.split(list(_DOCUMENT_LENGTHS), dim=2) for tensor in (query, key, value)]
        attend_to_one = functools.partial(_reference_attention, sinks=sinks, causal=True, window=window)
        return torch.cat([attend_to_one(*states) for states in zip(*parts, strict=True)], dim=2)

    tokens = sum(_DOCUMENT_LENGTHS)
    kv_shape = (1, _HEADS // 2, tokens, _HEAD_DIM)
    input_shapes: list[tuple[int, ...]] = [(1, _HEADS, tokens, _HEAD_DIM), kv_shape, kv_shape]
    if has_sinks:
        input_shapes.append((_HEADS,))
    return KernelCase(name=name, kernel=attend, reference=attend_to_each_document, input_shapes=input_shapes)


def make_fused_cases(backend: Backend) -> list[KernelCase]:
    """Return a case for each of RMS norm, SwiGLU, rotary embedding and grouped products that the backend fuses."""
    fused = backend.fused
    cases = []
    if fused.rms_norm is not None:
        cases.append(_make_rms_norm_case(fused.rms_norm))
    if fused.swiglu is not None:
        cases.append(_make_swiglu_case(fused.swiglu))
    if fused.rotary is not None:
        cases.append(_make_rotary_case(fused.rotary))
    if fused.grouped is not None:
        cases.append(_make_grouped_case(backend))
    return cases


def _make_grouped_case(backend: Backend) -> KernelCase:
    def multiply(rows: Tensor, weights: Tensor) -> Tensor:
        return backend.grouped_linear(rows, weights, torch.tensor(_GROUP_SIZES, device=rows.device))

    def multiply_each_group(rows: Tensor, weights: Tensor) -> Tensor:
        groups = rows.split(list(_GROUP_SIZES))
        return torch.cat([functional.linear(group, weight) for group, weight in zip(groups, weights, strict=True)])

    return KernelCase(
        name="grouped product",
        kernel=multiply,
        reference=multiply_each_group,
        input_shapes=[(sum(_GROUP_SIZES), _HEAD_DIM), (len(_GROUP_SIZES), _HEAD_DIM, _HEAD_DIM)],
    )


def _make_rms_norm_case(rms_norm: Kernel) -> KernelCase:
    return KernelCase(
        name="RMS norm",
        kernel=lambda hidden, weight: rms_norm(hidden, weight, _NORM_EPSILON),
        reference=lambda hidden, weight: functional.rms_norm(hidden, (_HEAD_DIM,), weight, _NORM_EPSILON),
        input_shapes=[_STATES_SHAPE, (_HEAD_DIM,)],
    )


def _make_swiglu_case(swiglu: Kernel) -> KernelCase:
    return KernelCase(
        name="SwiGLU",
        kernel=swiglu,
        reference=lambda gate, up: functional.silu(gate) * up,
        input_shapes=[_STATES_SHAPE, _STATES_SHAPE],
    )


def _make_rotary_case(rotary: Kernel) -> KernelCase:
    # The cosine and sine tables are constants and not inputs, because fused kernels compute no gradients for them.
    return KernelCase(
        name="rotary",
        kernel=lambda hidden: rotary(hidden, *_make_rotary_tables(like=hidden)),
        reference=lambda hidden: _reference_rotary(hidden, *_make_rotary_tables(like=hidden)),
        input_shapes=[_STATES_SHAPE],
    )


def _make_rotary_tables(like: Tensor) -> tuple[Tensor, Tensor]:
    """Return cosine and sine tables of shape (1, 1, sequence, head dim), with the dtype and device of `like`."""
    positions = torch.arange(_SEQ_LEN)[:, None]
    periods = torch.arange(1, _HEAD_DIM // 2 + 1)
    angles = (positions / periods).repeat(1, 1, 1, 2)
    return angles.cos().to(like), angles.sin().to(like)


def _reference_rotary(hidden: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first_half, second_half = hidden.chunk(2, dim=-1)
    rotated = torch.cat([-second_half, first_half], dim=-1)
    return hidden * cos + rotated * sin


def _reference_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None = None,
    *,
    causal: bool,
    window: int | None,
    softcap: float | None = None,
) -> Tensor:
    """Compute attention from its definition, over tensors of shape (batch, heads, sequence, head dim).

    If there are fewer queries than keys, the queries are those of the last positions.
    """
    queries_per_key = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(queries_per_key, dim=1)
    value = value.repeat_interleave(queries_per_key, dim=1)

    key_positions = torch.arange(key.shape[2])
    query_positions = key_positions[-query.shape[2] :]
    distance = query_positions[:, None] - key_positions

    scores = query @ key.mT / _HEAD_DIM**0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if causal:
        scores = scores.masked_fill(distance < 0, -torch.inf)
    if window is not None:
        scores = scores.masked_fill(distance >= window, -torch.inf)

    log_denominator = scores.logsumexp(dim=-1, keepdim=True)
    if sinks is not None:
        log_denominator = torch.logaddexp(log_denominator, sinks.view(-1, 1, 1))
    return torch.matmul(torch.exp(scores - log_denominator), value)

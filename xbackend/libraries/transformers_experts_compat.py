"""The private names of transformers 5.27's experts modules. Its own implementations of experts call the same ones."""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import _default_apply_gate


def apply_gate(experts: Any, gate_and_up: Tensor) -> Tensor:
    """Turn the rows of the first projection, (rows, 2 * inner width), into the activations, (rows, inner width)."""
    activations: Tensor = experts._apply_gate(gate_and_up)
    return activations


def has_default_gate(experts: Any) -> bool:
    """Return whether `apply_gate` is `act_fn(first half) * second half` for this module."""
    return getattr(experts._apply_gate, "__func__", None) is _default_apply_gate


def apply_post_expert_norm(experts: Any, output: Tensor, row_experts: Tensor) -> Tensor:
    """Normalize each row of the experts' output by the norm of its expert, whose index `row_experts` gives."""
    normalized: Tensor = experts._apply_post_expert_norm(output, row_experts)
    return normalized

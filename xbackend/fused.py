"""A platform's fused kernels, and the functions with which a model family installs them into a model.

Only the `forward` of the given transformers or diffusers module is replaced, so its class and other instances are
unaffected. If a kernel returns None, the module falls back to plain torch for that call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from xbackend.libraries.transformers_compat import get_rotary_function, replace_rotary_function

if TYPE_CHECKING:
    from xbackend.kernels.grouped import GroupedKernels


@dataclass(frozen=True)
class FusedKernels:
    """A platform's kernels. A missing kernel is None, and a kernel returns None for unsupported inputs."""

    #: `(hidden, weight, eps)` gives the RMS norm over the last dimension.
    rms_norm: Callable[[Tensor, Tensor, float], Tensor | None] | None = None
    #: `(gate, up)` gives `silu(gate) * up`.
    swiglu: Callable[[Tensor, Tensor], Tensor | None] | None = None
    #: `(states, cos, sin)` rotates states of shape (batch, heads, sequence, head size) by tables of shape
    #: (1, 1, sequence, head size). Each feature is paired with the one half a head away.
    rotary: Callable[[Tensor, Tensor, Tensor], Tensor | None] | None = None
    #: The products of routed experts, which `xbackend.kernels.grouped.multiply_groups` takes.
    grouped: "GroupedKernels | None" = None


def fuse_rms_norm(norm: nn.Module, eps: float, kernels: FusedKernels) -> None:
    """Make an RMS norm module that has a `weight` use the platform's kernel, if there is one."""
    kernel = kernels.rms_norm
    if kernel is None:
        return
    original_forward: Callable[[Tensor], Tensor] = norm.forward

    def forward(x: Tensor) -> Tensor:
        # The weight is looked up in each call, because engines replace it when they shard or gather it.
        output = kernel(x, norm.weight, eps)  # type: ignore[arg-type]
        if output is None:
            return original_forward(x)
        return output

    norm.forward = forward


def fuse_swiglu(mlp: nn.Module, kernels: FusedKernels, *, gate: str, up: str, down: str) -> None:
    """Make a module that computes `down(silu(gate(x)) * up(x))` use the platform's kernel, if there is one.

    `gate`, `up` and `down` are the names of the module's linear layers.
    """
    kernel = kernels.swiglu
    if kernel is None:
        return

    # The argument keeps the original module's name for it, by which a sharding plan refers to it.
    def forward(x: Tensor) -> Tensor:
        gate_output = getattr(mlp, gate)(x)
        up_output = getattr(mlp, up)(x)
        activated = kernel(gate_output, up_output)
        if activated is None:
            activated = nn.functional.silu(gate_output) * up_output
        output: Tensor = getattr(mlp, down)(activated)
        return output

    mlp.forward = forward


def fuse_rotary(attention: nn.Module, kernels: FusedKernels) -> None:
    """Make an attention module of transformers use the platform's rotary kernel, if there is one."""
    kernel = kernels.rotary
    if kernel is None:
        return
    original_rotate = get_rotary_function(attention)

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> tuple[Tensor, Tensor]:
        # The kernels take the heads before the sequence, and one table for all the rows of a batch.
        if unsqueeze_dim != 1 or len(cos) != 1:
            return original_rotate(query, key, cos, sin, unsqueeze_dim)
        rotated_query = kernel(query, cos.unsqueeze(1), sin.unsqueeze(1))
        rotated_key = kernel(key, cos.unsqueeze(1), sin.unsqueeze(1))
        if rotated_query is None or rotated_key is None:
            return original_rotate(query, key, cos, sin)
        return rotated_query, rotated_key

    replace_rotary_function(attention, rotate)

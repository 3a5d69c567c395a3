"""Selective recompute: a block runs again in the backward pass, except for its fused attention.

torch 2.13 has a selective policy too, but it demands the same operators in both passes. ZeRO-3 breaks that rule,
because its all-gathers fall at different points in the two passes.

Fused attention is recognised by "attention" in the operator's name. The dispatch modes here run below autograd, so they
see the kernel that `scaled_dot_product_attention` chose, and not that function itself:

- CPU: `aten._scaled_dot_product_flash_attention_for_cpu`.
- CUDA: `aten._scaled_dot_product_{flash,efficient,cudnn}_attention`, and `aten._flash_attention_forward` for a sliding
  window.
- Ascend: `npu_fusion_attention`, which states its dropout as `keep_prob`.
- Every platform: `xbackend.blockwise_attention`, for soft caps and sinks.

A substring is used because each device's plug-in names its own kernels. An operator that does not match, such as the
matrix products of unfused attention, is recomputed, which costs time and gives the same result.
"""

from collections import deque
from collections.abc import Mapping, Sequence

from torch import Tensor

from xbackend.libraries.torch_compat import Operator, TorchDispatchMode, arguments_by_name, tree_map_only


def selective_recompute_contexts() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """Return the contexts for the forward pass and its recomputation: a `context_fn` for torch's `checkpoint`."""
    results: deque[object] = deque()
    return _RecordAttention(results), _ReplayAttention(results)


class _AttentionMode(TorchDispatchMode):
    """The base of the two modes, which share a queue of attention results."""

    def __init__(self, results: deque[object]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results = results


class _RecordAttention(_AttentionMode):
    """Runs every operator, and queues the results of fused attention."""

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        result = operator(*args, **kwargs)
        if _is_replayable(operator, args, kwargs):
            self._results.append(tree_map_only(Tensor, Tensor.detach, result))
        return result


class _ReplayAttention(_AttentionMode):
    """Returns the recorded result for each fused attention call, and runs every other operator."""

    def __torch_dispatch__(
        self, operator: Operator, types: object, args: Sequence[object] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self._results and _is_replayable(operator, args, kwargs):
            return self._results.popleft()
        return operator(*args, **kwargs)


def _is_replayable(operator: Operator, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Return whether the call is fused attention without dropout.

    A kernel that draws random numbers must run again, or the draws of every later dropout would shift.
    """
    if "attention" not in operator.__name__:
        return False
    arguments = arguments_by_name(operator, args, kwargs)
    has_dropout = bool(arguments.get("dropout_p")) or arguments.get("keep_prob", 1.0) != 1.0
    return not has_dropout

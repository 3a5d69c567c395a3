"""Selective recompute: a block runs again in the backward pass, but for its fused attention.

torch 2.13's own policy demands the same operators in both passes, and ZeRO-3 gathers weights as it sees fit.
"""

from collections import deque
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


def keeping_attention() -> tuple[TorchDispatchMode, TorchDispatchMode]:
    """For the first pass, and for the second."""
    results: deque[Any] = deque()
    return _Keeping(results, is_first=True), _Keeping(results, is_first=False)


class _Keeping(TorchDispatchMode):
    def __init__(self, results: deque[Any], is_first: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._results, self._is_first = results, is_first

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A kernel that draws random numbers is run again: skipping it would shift the draws of every dropout after it.
        is_kept = "attention" in operator.__name__ and not _drops_out(operator, args, kwargs or {})
        if is_kept and not self._is_first and self._results:
            return self._results.popleft()
        result = operator(*args, **kwargs or {})
        if is_kept and self._is_first:
            self._results.append(tree_map_only(Tensor, Tensor.detach, result))
        return result


def _drops_out(operator: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> bool:
    values = dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | kwargs
    return bool(values.get("dropout_p")) or values.get("keep_prob", 1.0) != 1.0

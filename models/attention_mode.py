"""Lets an unmodified diffusers block use the engine's attention, which may span context-parallel ranks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from diffusers.models.attention_dispatch import attention_backend
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class AttentionThrough(TorchFunctionMode):
    """A context that redirects calls of torch's `scaled_dot_product_attention` to other functions.

    This lets a stock block use the engine's attention without a rewrite of its attention processors. For example,
    inside `with AttentionThrough(self_attention, cross_attention)`, a block's first call goes to `self_attention` and
    its second to `cross_attention`.
    """

    def __init__(self, *attentions: Callable[..., Tensor]) -> None:
        """Take the functions to call, in rotation. Each is called as `function(query, key, value, scale=scale)`."""
        super().__init__()
        self._attentions = itertools.cycle(attentions)
        # Only diffusers' native backend calls torch's attention. DIFFUSERS_ATTN_BACKEND may name another, which would
        # silently bypass this mode.
        self._native_backend = attention_backend("native")

    def __enter__(self) -> Self:
        self._native_backend.__enter__()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._native_backend.__exit__(*error)

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if function is nn.functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        return function(*args, **kwargs)

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Take the arguments of `scaled_dot_product_attention`, and call the next function in the rotation."""
        if attn_mask is not None or dropout_p or is_causal or enable_gqa:
            raise NotImplementedError("AttentionThrough cannot forward attn_mask, dropout_p, is_causal or enable_gqa")
        attention = next(self._attentions)
        return attention(query, key, value, scale=scale)

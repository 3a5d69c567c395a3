"""Routes the attention of transformers' blocks to the engine's function.

Importing this module registers an attention implementation with transformers. Under it, a model's `forward` makes no
mask tensor, but a `CausalMask` that says which mask it wants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from xbackend.errors import InputError
from xbackend.family import Attention

#: The name under which transformers knows the implementation.
ENGINE_ATTENTION = "xbackend"
#: Keywords that blocks pass along to their attention, and that do not change its result.
_IDLE_KEYWORDS = ("position_ids", "cache_position", "use_cache", "output_attentions", "output_router_logits")


class UnmodelledAttention(InputError):
    """The model asks for an attention that the engine's function does not compute."""


@dataclass(frozen=True)
class CausalMask:
    """Takes the place of a mask under which a token sees itself and earlier tokens, `window` of them at most."""

    window: int | None = None
    #: The engine's function. It travels with the mask, which is the one argument that every block hands on.
    attention: Attention | None = None


def _describe_mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **_: object) -> CausalMask:
    """Return the mask that `mask_function(sample, head, query, key)` stands for, in transformers' convention."""

    def sees(query: int, key: int) -> bool:
        indices = [torch.tensor(index, device="cpu") for index in (0, 0, query, key)]
        return bool(mask_function(*indices))

    if sees(query=0, key=1):
        raise UnmodelledAttention("the model's attention is not causal")
    # A chunk's first token sees no earlier one, whereas a window slides.
    if local_size and not sees(query=local_size, key=1):
        raise UnmodelledAttention("the model attends within chunks")
    return CausalMask(window=local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: CausalMask | None,
    *,
    attention: Attention | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    """Compute a stock block's attention with the engine's function, in transformers' calling convention.

    The function comes with the mask. A unit that gives its block no mask passes `attention=` instead, which the block
    hands on like any unknown keyword. The result is (batch, sequence, heads, head size), and None for the weights.
    """
    for keyword, argument in others.items():
        if argument is not None and keyword not in _IDLE_KEYWORDS:
            raise UnmodelledAttention(f"the model's attention takes `{keyword}`, which xbackend does not model")

    if isinstance(attention_mask, CausalMask):
        attention = attention_mask.attention
        sliding_window = attention_mask.window
    elif attention_mask is not None or is_causal is False:
        raise UnmodelledAttention("the model's attention has a mask of its own")
    if attention is None:
        raise UnmodelledAttention("the model's blocks do not hand their mask to their attention")

    extras: dict[str, Any] = {}
    if softcap is not None:
        extras["softcap"] = softcap
    if s_aux is not None:
        extras["sinks"] = s_aux
    output = attention(query, key, value, causal=True, window=sliding_window, scale=scaling, dropout=dropout, **extras)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(ENGINE_ATTENTION, _attend)
AttentionMaskInterface.register(ENGINE_ATTENTION, _describe_mask)

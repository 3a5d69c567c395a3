"""What the general family must know about a model's code. `probe.py` finds it out by running a toy-sized copy."""

from dataclasses import dataclass

from ..engine_attention import ENGINE_ATTENTION
from .structure import Structure


@dataclass(frozen=True, kw_only=True)
class Traits:
    """How a model can be run. The defaults are those of Llama, which can take every axis."""

    structure: Structure
    #: transformers' name of the attention implementation: the engine's, or else "sdpa" or "eager".
    attention: str = ENGINE_ATTENTION
    #: Whether the blocks pass each other more than the hidden states, so that the stock `forward` must call them.
    is_nested: bool = False
    #: Whether the `forward` should be given positions. Some models count their own, and not from 0.
    takes_positions: bool = True
    #: Whether the engine's attention is all that mixes tokens. Documents can then share a row, and ranks a sequence.
    joins_documents: bool = True
    #: Patterns of the parameters that get no gradient, such as those of a sparse attention's index. They are frozen.
    gradientless: tuple[str, ...] = ()
    #: Whether the hidden states between blocks are in the training precision.
    keeps_precision: bool = True
    #: Whether the model's code fails if all its parameters are in half precision.
    needs_fp32: bool = False

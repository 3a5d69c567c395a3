"""The plan with which a family tells the engines how its model is sharded, as data over the stock model's names."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Router:
    """The module that chooses a layer's experts. It runs before them, on the same tokens."""

    module: str
    #: Turns the logits into scores that are not negative, as a softmax or a sigmoid does.
    score: Callable[[Tensor], Tensor]
    #: The position of the logits, (tokens, experts), among the module's results, if it has several.
    logits_index: int = 0
    #: The name of the buffer, (experts,), that is added to the scores only for the choice. Bias balancing moves it.
    bias: str | None = None


@dataclass(frozen=True)
class ExpertLayer:
    """A module of routed experts, which expert parallelism (EP) shards. The names here are not patterns.

    Every parameter in or below the module has one entry per expert along dimension 0, and so must an adapter's. Under
    EP, a rank has only its own experts' entries, so the arithmetic must take their number from the tensors.
    """

    module: str
    experts: int
    #: None if the router is not known. The layer's load is then logged, but cannot be balanced.
    router: Router | None = None


@dataclass(frozen=True)
class Linear:
    """A linear layer that tensor parallelism splits."""

    pattern: str
    #: The number of projections that are fused in the layer, such as 3 for Q, K and V. Each is sharded separately.
    parts: int = 1
    #: Whether the weight is stored as (in, out).
    transposed: bool = False


@dataclass(frozen=True)
class Region:
    """A module, such as an attention or an MLP, that begins with column-parallel layers and ends in row-parallel ones.

    The fields name the inputs of the column-parallel layers, on which the engine runs a collective first.
    """

    pattern: str
    #: The arguments of shape (batch, sequence, ...), which sequence parallelism has split.
    sequence: tuple[str, ...] = ("hidden_states",)
    #: The arguments that are replicated on every tensor-parallel rank, such as the text of cross-attention.
    whole: tuple[str, ...] = ()
    #: A submodule whose first result, (batch, sequence, ...), feeds the columns and nothing else.
    source: str | None = None


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output: `softcap * tanh(scale * output / softcap)`, or only the scaling."""

    scale: float = 1.0
    softcap: float | None = None

    def apply(self, output: Tensor) -> Tensor:
        if self.softcap is None:
            return output * self.scale
        return self.softcap * torch.tanh(output * (self.scale / self.softcap))


@dataclass(frozen=True)
class ShardingPlan:
    """How a model is sharded, as patterns over upstream names.

    `*` matches within one part of a dotted name, so `model.layers.*.mlp.up_proj` names that layer in every block.
    """

    regions: tuple[Region, ...] = ()
    #: The layers that are split by their outputs.
    columns: tuple[Linear, ...] = ()
    #: The layers that are split by their inputs, and whose results are summed over the ranks.
    rows: tuple[Linear, ...] = ()
    #: The columns outside any region, whose whole output every rank gets, and the rows that get their whole input.
    gathered_outputs: tuple[str, ...] = ()
    split_inputs: tuple[str, ...] = ()
    #: Whether every attention is inside a region. If not, the ranks draw the same masks for its dropout.
    splits_heads: bool = True
    #: Parameters with a value for each head, such as attention sinks, which are split as the heads are.
    split_vectors: tuple[str, ...] = ()
    #: The embedding and the output projection, both split by vocabulary.
    embedding: str | None = None
    head: str | None = None
    #: Whether the engines replace those two with their own layers, of which the head is fused with the loss.
    shards_vocabulary: bool = True
    #: What the replaced layers did beside their lookup and their product.
    embedding_scale: float = 1.0
    logits: LogitTransform = LogitTransform()
    #: For each pattern of modules, the attributes, such as head counts, that must be divided by the TP degree.
    divided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Replicated parameters that see only local heads, so that their gradients must be summed over TP.
    summed: tuple[str, ...] = ()
    #: RMS norms over all of a column layer's output, whose statistic must be summed over TP.
    norms: tuple[str, ...] = ()
    #: A frozen matrix with one of these words in its name is never stored in float8 or NF4.
    precise: tuple[str, ...] = ()
    #: Maps a tied parameter's alias to its canonical name, as "lm_head.weight" to "model.embed_tokens.weight".
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Whether a tied parameter is in a block. FSDP then gathers the blocks together, and no pipeline can part them.
    ties_blocks: bool = False
    #: The streams and batch entries whose dimension 1 is the sequence. Context parallelism splits these.
    sequence: frozenset[str] = frozenset()
    #: The layers of routed experts, in the model's order. They are in no region: TP splits their tokens.
    experts: tuple[ExpertLayer, ...] = ()
    #: The default of `moe.balance_weight`.
    balance_weight: float = 0.0

    def is_transposed(self, layer: str) -> bool:
        """Return whether the linear layer keeps its weight as (inputs, outputs), as those of GPT-2 do."""
        linears = (*self.columns, *self.rows)
        return any(linear.transposed and fnmatch.fnmatchcase(layer, linear.pattern) for linear in linears)


def names_matching(pattern: str, names: Iterable[str]) -> list[str]:
    """Return the names that a ShardingPlan pattern matches.

    Raises LookupError if there are none, which usually means that the stock model has renamed a module.
    """
    # A plan that is made from a model names each of its hundreds of layers.
    if isinstance(names, Collection) and pattern in names:
        return [pattern]
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]*"))
    found = [name for name in names if expression.fullmatch(name)]
    if not found:
        raise LookupError(f"the sharding plan's pattern {pattern!r} matches nothing in the model")
    return found

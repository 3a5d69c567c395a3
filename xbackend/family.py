"""The Family interface: a stock model as ordered units, with a plan for sharding it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from xbackend.data.samples import Sample
from xbackend.fused import FusedKernels, fuse_rms_norm
from xbackend.kernels.attention import Timeline
from xbackend.spec.family import Config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

#: A micro-batch's inputs and targets. Every pipeline stage has its own copy, so none of it crosses a stage.
#: What is no tensor stays on the host.
Batch = Mapping[str, Any]
#: The differentiable tensors that one unit hands to the next, by name.
Streams = dict[str, Tensor]


@dataclass(frozen=True)
class Unit:
    """One step of the model: the input, a block, or the output.

    The input gets no streams. The output returns the stream `loss`: the sum over the micro-batch, in fp32.
    For a batch that has no targets, it may add `prediction`: (batch, sequence, ...).
    """

    #: Upstream names of the modules whose weights the unit uses.
    modules: tuple[str, ...]
    forward: Callable[[Streams, Batch], Streams]


class Attention(Protocol):
    """`Backend.attention`, over the whole sequence even where a rank holds a part of it.

    A sequence that joins several, such as text and image, gives their whole lengths as `parts`. The ranks need not
    divide them, and the order of the tokens is then not kept. With `times`, a token sees only those of its own time
    or earlier. `whole_keys` is for attending to another sequence, of which every rank holds all.
    """

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        parts: Sequence[int] = (),
        times: Timeline | None = None,
        whole_keys: bool = False,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Kernels:
    """The operations that span ranks. An engine supplies them, so that a family need not know the layout."""

    attention: Attention
    #: (the plan's `head` module, hidden states, labels) -> summed loss. Negative labels do not count.
    cross_entropy: Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Linear:
    """A linear layer that tensor parallelism splits."""

    pattern: str
    #: A column layer's output, or a row layer's input, is this many equal parts, each of which is split on its own.
    parts: int = 1
    #: The weight is stored as (in, out).
    transposed: bool = False


@dataclass(frozen=True)
class Region:
    """A module that holds column layers and ends in row layers, with the arguments that feed its columns."""

    pattern: str
    #: Arguments of shape (batch, sequence, ...), which sequence parallelism has split.
    sequence: tuple[str, ...] = ("hidden_states",)
    whole: tuple[str, ...] = ()
    #: A submodule whose first result, (batch, sequence, ...), feeds the columns and nothing else.
    source: str | None = None


@dataclass(frozen=True)
class ShardingPlan:
    """How a model splits, as patterns over upstream's names. `*` stands for one part of a dotted name."""

    regions: tuple[Region, ...] = ()
    columns: tuple[Linear, ...] = ()
    rows: tuple[Linear, ...] = ()
    #: The embedding and the output projection, both split by vocabulary.
    embedding: str | None = None
    head: str | None = None
    #: Attributes, such as head counts, that must be divided by the TP degree.
    divided: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Whole parameters that see only local heads, so that their gradients must be summed over TP.
    summed: tuple[str, ...] = ()
    #: RMS norms over all of a column layer's output, whose statistic must be summed over TP.
    norms: tuple[str, ...] = ()
    #: A frozen matrix with one of these words in its name is never stored in float8.
    precise: tuple[str, ...] = ()
    #: A parameter's second name, and the name that it is stored under.
    tied: Mapping[str, str] = field(default_factory=dict)
    #: Streams and batch entries whose dimension 1 is the sequence.
    sequence: frozenset[str] = frozenset()


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    """The names that a plan's pattern matches. Matching none means that upstream has renamed something."""
    expression = re.compile(re.escape(pattern).replace(r"\*", r"[^.]*"))
    found = [name for name in names if expression.fullmatch(name)]
    if not found:
        raise LookupError(f"the sharding plan's pattern {pattern!r} matches nothing in the model")
    return found


@dataclass(frozen=True)
class Initial:
    """A parameter's random start: normal or uniform, or constant where `std` is 0."""

    mean: float = 0.0
    std: float = 0.0
    #: A row that starts at zero, as a padding token's does.
    zero_row: int | None = None
    uniform: bool = False


@dataclass(frozen=True)
class Sampling:
    """What `xb sample` asks of a language model."""

    prompt: str
    max_tokens: int
    #: 0 takes the likeliest token.
    temperature: float
    top_p: float


class Family(ABC):
    """A model from its own library, and what training needs to know about it."""

    plan: ShardingPlan
    #: PEFT's name for the task, which an exported adapter states.
    peft_task: str | None = None
    #: What `lora.targets` defaults to. None is every linear layer that tensor parallelism splits.
    lora_targets: tuple[str, ...] | None = None

    def __init__(self, config: Config, precision: str) -> None:
        self.dtype = DTYPES[precision]

    @property
    def base(self) -> "Family":
        """The family inside whatever has been wrapped around it."""
        return self

    @abstractmethod
    def build(self) -> nn.Module:
        """The stock model. Engines call this on the meta device, so it allocates nothing."""

    @abstractmethod
    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        """The input, each block and the output. Running them in order is the stock `forward` and its loss."""

    def fuse(self, model: Any, kernels: FusedKernels) -> None:
        """Have the model's modules use those of the platform's kernels that compute the same."""
        for norm in model.modules():
            if type(norm) is nn.RMSNorm and norm.elementwise_affine and norm.eps and len(norm.normalized_shape) == 1:
                fuse_rms_norm(norm, norm.eps, kernels)

    @abstractmethod
    def initial(self, name: str) -> Initial:
        """How the parameter or buffer `name` starts in a model that is not pretrained."""

    def upstream_name(self, name: str) -> str:
        """The one name that pieces and checkpoints know the model's tensor `name` by."""
        return self.plan.tied.get(name, name)

    def stored_names(self, name: str) -> Sequence[str]:
        """The names that a pretrained file may keep a parameter under, best first."""
        return [name]

    @abstractmethod
    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """Inputs and targets, on the host. A sample that is padding must add nothing to the loss."""

    @abstractmethod
    def loss_weight(self, batch: Batch) -> float:
        """What the summed loss of this batch counts for, such as its number of labels."""

    @abstractmethod
    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        """The streams that pass between units for this batch. The first is (batch, tokens, ...)."""

    def build_plain(self) -> nn.Module:
        """The stock model with its library's own kernels, which `xb verify` holds every layout to."""
        return self.build()

    @abstractmethod
    def plain_loss(self, model: Any, batch: Batch) -> Tensor:
        """The summed loss, from the `forward` of what `build_plain` made."""

    @abstractmethod
    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write what the stock library needs, beside weights of `dtype`, to load the model."""


class TextFamily(Family):
    @abstractmethod
    def sample(self, weights: dict[str, Tensor], assets: Path, request: Sampling, device: torch.device) -> str:
        """Generate with whole `weights`. `assets` is the folder of the run's tokenizer."""


class FamilyWrapper(Family):
    """A family around another, which it passes every call on to. LoRA is one, and so is a task's own objective."""

    def __init__(self, inner: Family) -> None:
        self.inner = inner
        self.dtype = inner.dtype
        self.plan = inner.plan
        self.peft_task = inner.peft_task
        self.lora_targets = inner.lora_targets

    @property
    def base(self) -> Family:
        return self.inner.base

    def build(self) -> nn.Module:
        return self.inner.build()

    def build_plain(self) -> nn.Module:
        return self.inner.build_plain()

    def units(self, model: Any, kernels: Kernels) -> list[Unit]:
        return self.inner.units(model, kernels)

    def initial(self, name: str) -> Initial:
        return self.inner.initial(name)

    def upstream_name(self, name: str) -> str:
        return self.inner.upstream_name(name)

    def stored_names(self, name: str) -> Sequence[str]:
        return self.inner.stored_names(name)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        return self.inner.make_batch(samples)

    def loss_weight(self, batch: Batch) -> float:
        return self.inner.loss_weight(batch)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return self.inner.stream_shapes(batch)

    def plain_loss(self, model: Any, batch: Batch) -> Tensor:
        return self.inner.plain_loss(model, batch)

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.inner.write_config(folder, dtype)


def named_tensors(model: nn.Module, family: Family) -> dict[str, Tensor]:
    """The state of a whole model that `family` built, by upstream name."""
    return {family.upstream_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}

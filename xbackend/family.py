"""The Family interface, which adapts one kind of model, such as Llama or GPT-2, to the training engines.

A family builds the stock model, which is the unmodified class from transformers or diffusers. It cuts that model into
units (the input, each block, the output) that pipeline stages can run, and its `ShardingPlan` says which layers tensor
parallelism (TP) shards. Upstream names are the module and parameter names of the stock model.

docs/adding-a-family.md shows how to write one. A plug-in imports `ShardingPlan`, `Linear` and `Region` from here too.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from xbackend.data.samples import Sample
from xbackend.errors import InputError
from xbackend.fused import FusedKernels, fuse_rms_norm
from xbackend.job.stored_form import StoredForm
from xbackend.kernels.attention import Timeline
from xbackend.kernels.documents import Document
from xbackend.kernels.experts import ExpertArithmetic, Routing, apply_experts
from xbackend.sharding_plan import ExpertLayer
from xbackend.sharding_plan import Linear as Linear
from xbackend.sharding_plan import Region as Region
from xbackend.sharding_plan import ShardingPlan as ShardingPlan
from xbackend.spec.family import Config

#: The type of each value of `train.precision`.
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

#: A model of transformers or diffusers. A family reaches its submodules by attribute, which torch's types do not allow.
StockModel: TypeAlias = Any
#: A micro-batch's inputs and targets. Every pipeline stage has its own copy, so none of it crosses a stage.
#: Entries that are not tensors stay on the host.
Batch = Mapping[str, Any]
#: The differentiable tensors that one unit hands to the next, by name.
Streams = dict[str, Tensor]


@dataclass(frozen=True)
class Unit:
    """One step of the model: the input, a block, or the output.

    The input unit gets no streams. The output unit returns the stream `loss`, which is the sum over the micro-batch, in
    fp32. For a batch that has no targets, it may add `prediction`: (batch, sequence, ...). A family that has
    `metric_names` or a `score_count` also returns `metrics`, (names,), or `scores`, (samples, score count).
    """

    #: The upstream names of the modules whose weights the unit uses.
    modules: tuple[str, ...]
    forward: Callable[[Streams, Batch], Streams]
    #: Whether the output unit runs this block, through `Kernels.run_block`. Such a model cannot be pipelined.
    is_nested: bool = False


class Attention(Protocol):
    """Attention over the whole sequence, even where this rank holds only a part of it.

    The tensors are (batch, heads, sequence, head size), and the first six options are those of `Backend.attention`.
    The value may have another head size than the query and the key.

    - `parts` gives the full lengths of the sequences that were joined into this one, such as a caption and an image.
      The ranks need not divide them evenly, and the order of the tokens is then not kept.
    - `times` lets a token see only the tokens of its own time step and of earlier ones.
    - `whole_keys` is for cross-attention to another sequence, of which every rank holds all.
    - `documents` says that the batch is one row of documents, and that causal attention stays within each of them.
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
        softcap: float | None = None,
        sinks: Tensor | None = None,
        parts: Sequence[int] = (),
        times: Timeline | None = None,
        whole_keys: bool = False,
        documents: Sequence[Document] = (),
    ) -> Tensor: ...


def run_local_experts(layer: ExpertLayer, hidden: Tensor, routing: Routing, arithmetic: ExpertArithmetic) -> Tensor:
    """The default of `Kernels.run_experts`, for a process that has all the experts."""
    return apply_experts(hidden, routing, arithmetic, experts=layer.experts)


class RoutedSequence(NamedTuple):
    """The tokens that the balancing loss treats as one sequence."""

    #: Ranges of the micro-batch's flattened (batch, sequence) tokens: the sequence's own, and a prefix that it shares.
    tokens: range
    prefix: range
    #: The sequence's part of the micro-batch's `loss_weight`.
    weight: float


@dataclass(frozen=True)
class Kernels:
    """The operations that span ranks. An engine supplies them, so that a family need not know the layout."""

    attention: Attention
    #: Fused linear cross-entropy. It takes the plan's `head` module, hidden states (batch, sequence, width) and labels
    #: (batch, sequence), and returns the summed loss. Negative labels do not count.
    cross_entropy: Callable[[nn.Module, Tensor, Tensor], Tensor]
    #: Like `cross_entropy`, but it returns each token's loss, as (batch, sequence).
    token_cross_entropy: Callable[[nn.Module, Tensor, Tensor], Tensor] | None = None
    #: Sums a tensor over the context-parallel ranks. Each rank's term gets the gradient of that rank's sum.
    sum_over_sequence_ranks: Callable[[Tensor], Tensor] = torch.clone
    #: Whether this is the first of the context-parallel ranks, or the only one.
    has_sequence_start: bool = True
    #: Runs the nested unit of the given index, with its weights gathered and with the job's recomputation.
    run_block: Callable[[int, Streams, Batch], Streams] | None = None
    #: Sends each token of (tokens, width) to its experts in one of the plan's `experts`, wherever they are, and returns
    #: the weighted sums of their outputs. Call it from that module's `forward`, where its weights are gathered.
    run_experts: Callable[[ExpertLayer, Tensor, Routing, ExpertArithmetic], Tensor] = run_local_experts


@dataclass(frozen=True)
class Initial:
    """The distribution that a parameter starts from: normal or uniform, or a constant where `std` is 0."""

    mean: float = 0.0
    std: float = 0.0
    #: A row that starts at zero, as a padding token's does.
    zero_row: int | None = None
    uniform: bool = False
    #: For values that no such distribution describes: returns the unsharded tensor, on the host. Random numbers come
    #: from torch's global generator, which the caller seeds.
    compute: Callable[[], Tensor] | None = None


@dataclass(frozen=True)
class Sampling:
    """The prompt and the decoding settings with which `xb sample` generates text."""

    prompt: str
    max_tokens: int
    #: At a temperature of 0, the likeliest token is always taken.
    temperature: float
    top_p: float


@dataclass(frozen=True)
class Decoding:
    """How many tokens to generate at most, and how each is chosen."""

    max_tokens: int
    #: At a temperature of 0, the likeliest token is always taken.
    temperature: float
    top_p: float


class TokenGenerator(ABC):
    """A language model that is loaded on a device, and continues one prompt after another."""

    #: The most tokens that a prompt and its continuation can have together.
    positions: int
    #: The tokens that end a continuation.
    stop_tokens: list[int]

    @abstractmethod
    def generate(self, prompt: list[int], decoding: Decoding) -> list[int]:
        """Return the new tokens, with the stop token if one came. Raises InputError if the prompt leaves no room."""


class Family(ABC):
    """Builds one kind of stock model, and tells the engines how to split it, feed it and compute its loss."""

    plan: ShardingPlan
    #: How the model's tensors correspond to those in its files. Ask the innermost family, `base`, for it.
    stored_form = StoredForm()
    #: PEFT's name for the task, which an exported adapter states.
    peft_task: str | None = None
    #: The default of `lora.targets`. None stands for every linear layer that tensor parallelism splits.
    lora_targets: tuple[str, ...] | None = None
    #: The names of the output unit's `metrics`. Like the loss, each is a sum that is divided by the total weight.
    metric_names: tuple[str, ...] = ()
    #: How many `scores` the output unit gives each sample. If there are any, each sample also gets those of the run's
    #: starting model, as its value `starting_scores`.
    score_count: int = 0

    def __init__(self, config: Config, precision: str) -> None:
        self.dtype = DTYPES[precision]

    @property
    def base(self) -> "Family":
        """The innermost family, without wrappers such as LoRA. An unwrapped family returns itself."""
        return self

    @abstractmethod
    def build(self) -> nn.Module:
        """Return the stock model. Engines call this on the meta device, so it allocates nothing."""

    @abstractmethod
    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        """Cut the model into its input, blocks and output. Run in order, they give the stock model's loss."""

    def fuse(self, model: StockModel, kernels: FusedKernels) -> None:
        """Switch the model's modules to the platform's fused kernels, in place. By default this covers `nn.RMSNorm`."""
        for module in model.modules():
            if type(module) is not nn.RMSNorm or not module.elementwise_affine:
                continue
            if module.eps and len(module.normalized_shape) == 1:
                fuse_rms_norm(module, module.eps, kernels)

    @abstractmethod
    def initial(self, name: str) -> Initial:
        """Return the distribution that the parameter or buffer `name` starts from, unless it is pretrained."""

    def upstream_name(self, name: str) -> str:
        """Return the canonical name of the model's tensor `name`, as checkpoints store it. Tied weights share one."""
        return self.plan.tied.get(name, name)

    def stored_names(self, name: str) -> Sequence[str]:
        """Return the names that a pretrained file may keep a parameter under, best first."""
        return [name]

    @abstractmethod
    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        """Return the samples' inputs and targets, on the host. Padding samples must add nothing to the loss."""

    def pad_batch(self, batch: Batch, multiple: int) -> Batch:
        """Lengthen a batch of uneven samples, so that the `multiple` ranks that share its sequence get equal parts."""
        return batch

    def finish_local_batch(self, batch: Batch) -> Batch:
        """Add, on the host, the entries that depend on which part of the sequence this rank has."""
        return batch

    @abstractmethod
    def loss_weight(self, batch: Batch) -> float:
        """Return the weight of this batch's summed loss in the mean, such as its number of labels."""

    def list_sequences(self, batch: Batch) -> Sequence[RoutedSequence]:
        """Return all the sequences of a batch from `make_batch`, in order. Only a plan with `experts` needs this."""
        raise NotImplementedError(f"{type(self).__name__} does not list its sequences")

    @abstractmethod
    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the streams that pass between units. The first stream is (batch, tokens, ...)."""

    def build_plain(self) -> nn.Module:
        """Return the stock model with its library's own kernels, as the reference that `xb verify` compares against."""
        return self.build()

    @abstractmethod
    def plain_loss(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the summed loss by the model's own `forward`. The model is one that `build_plain` made."""

    def plain_scores(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the samples' scores, (samples, `score_count`), by the model's own `forward`."""
        raise NotImplementedError(f"{type(self).__name__} has no scores")

    @abstractmethod
    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        """Write into `folder` the config files with which the stock library loads exported weights of `dtype`."""


class TextFamily(Family):
    """A family of language models, which can continue a prompt."""

    @abstractmethod
    def sample(self, weights: dict[str, Tensor], assets: Path, request: Sampling, device: torch.device) -> str:
        """Continue the prompt with unsharded `weights`. `assets` is the folder of the run's tokenizer."""

    def load_generator(self, weights: dict[str, Tensor], assets: Path, device: torch.device) -> TokenGenerator:
        """Load unsharded `weights` for a conversation. `assets` is the folder of the run's tokenizer."""
        raise InputError(f"{type(self).__name__} has no load_generator, so it cannot chat. Use `xb export` instead.")

    def plain_document_losses(self, model: StockModel, batch: Batch) -> Tensor:
        """Return the summed loss of each document of a joined batch, by the model's own `forward` on each alone."""
        raise NotImplementedError(f"{type(self).__name__} does not separate documents")


class FamilyWrapper(Family):
    """A family that passes every call on to another. LoRA builds on this class, and so can a task's own objective."""

    def __init__(self, inner: Family) -> None:
        self.inner = inner
        self.dtype = inner.dtype
        self.plan = inner.plan
        # What a subclass sets in its own body takes priority.
        self.peft_task = self.peft_task or inner.peft_task
        self.lora_targets = self.lora_targets or inner.lora_targets
        self.metric_names = self.metric_names or inner.metric_names
        self.score_count = self.score_count or inner.score_count

    @property
    def base(self) -> Family:
        return self.inner.base

    def build(self) -> nn.Module:
        return self.inner.build()

    def build_plain(self) -> nn.Module:
        return self.inner.build_plain()

    def units(self, model: StockModel, kernels: Kernels) -> list[Unit]:
        return self.inner.units(model, kernels)

    def initial(self, name: str) -> Initial:
        return self.inner.initial(name)

    def upstream_name(self, name: str) -> str:
        return self.inner.upstream_name(name)

    def stored_names(self, name: str) -> Sequence[str]:
        return self.inner.stored_names(name)

    def make_batch(self, samples: Sequence[Sample]) -> Batch:
        return self.inner.make_batch(samples)

    def pad_batch(self, batch: Batch, multiple: int) -> Batch:
        return self.inner.pad_batch(batch, multiple)

    def finish_local_batch(self, batch: Batch) -> Batch:
        return self.inner.finish_local_batch(batch)

    def loss_weight(self, batch: Batch) -> float:
        return self.inner.loss_weight(batch)

    def list_sequences(self, batch: Batch) -> Sequence[RoutedSequence]:
        return self.inner.list_sequences(batch)

    def stream_shapes(self, batch: Batch) -> dict[str, tuple[int, ...]]:
        return self.inner.stream_shapes(batch)

    def plain_loss(self, model: StockModel, batch: Batch) -> Tensor:
        return self.inner.plain_loss(model, batch)

    def plain_scores(self, model: StockModel, batch: Batch) -> Tensor:
        return self.inner.plain_scores(model, batch)

    def write_config(self, folder: Path, dtype: torch.dtype) -> None:
        self.inner.write_config(folder, dtype)


def named_tensors(model: nn.Module, family: Family) -> dict[str, Tensor]:
    """Return the parameters and buffers of an unsharded model that `family` built, by their upstream names."""
    return {family.upstream_name(name): tensor for name, tensor in model.state_dict(keep_vars=True).items()}

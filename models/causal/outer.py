"""Measures what a full-size model's `forward` does before, between and after its blocks.

The measurements feed known values through the skeleton. They use the real config, since factors such as Gemma's
embedding scale follow from the model's sizes.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xbackend.sharding_plan import LogitTransform

from .arguments import BlockCall
from .skeleton import Skeleton
from .structure import StopForward

_SHAPE = (1, 3)
#: A logit that no soft cap changes, and one that every soft cap saturates.
_TINY_LOGIT = 2.0**-20
_HUGE_LOGIT = 2.0**30
_SIGNIFICANT_DIGITS = 7


@dataclass(frozen=True, kw_only=True)
class OuterSteps:
    """What happens outside a model's blocks."""

    #: Whether each block runs once, in order, on just what the one before returned.
    is_chain: bool
    #: The shape of one token's hidden states between blocks.
    token_shape: tuple[int, ...]
    #: Whether the first block gets just what the embedding returned.
    has_plain_input: bool
    #: The norm between the last block and the head, if nothing else happens there.
    final_norm: str | None


@dataclass(frozen=True, kw_only=True)
class VocabularySteps:
    """An embedding that only looks up and scales, and a head without a bias. The engines can shard and fuse these."""

    embedding_scale: float
    logits: LogitTransform


def _draw(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cpu")


def measure_outer_steps(skeleton: Skeleton) -> OuterSteps:
    """Follow random values through the `forward`. It runs as in training, so that any dropout shows."""
    structure = skeleton.structure
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}
    calls: list[tuple[int, Tensor, Tensor]] = []

    def answer_outer(name: str, hidden: Tensor) -> Tensor:
        inputs[name] = hidden
        if name == skeleton.head:
            raise StopForward
        width = skeleton.model.get_parameter(f"{skeleton.embedding}.weight").shape[1]
        outputs[name] = _draw(*_SHAPE, width, dtype=skeleton.dtype)
        return outputs[name].clone()

    def answer_block(index: int, call: BlockCall) -> Tensor:
        answer = _draw(*call.hidden.shape, dtype=call.hidden.dtype)
        calls.append((index, call.hidden, answer))
        return answer.clone()

    norm = _find_only_norm(skeleton)
    outer_names = {*structure.input_modules, *structure.output_modules}
    replacements = {}
    for name in outer_names & {skeleton.embedding, norm, skeleton.head}:
        replacements[name] = skeleton.answer_for(name, lambda hidden, name=name: answer_outer(name, hidden))
    skeleton.model.train()
    skeleton.run(_SHAPE, None, answer_block, replacements, training=True)
    skeleton.model.eval()

    order, received, returned = zip(*calls, strict=True)
    is_chain = list(order) == list(range(skeleton.block_count)) and all(map(torch.equal, received[1:], returned))
    has_plain_input = _list_weighted(skeleton, structure.input_modules) == [skeleton.embedding]
    has_plain_input = has_plain_input and torch.equal(received[0], outputs[str(skeleton.embedding)])
    if norm is not None:
        is_norm_fed_directly = torch.equal(inputs[norm], returned[-1])
        is_head_fed_directly = torch.equal(inputs[str(skeleton.head)], outputs[norm])
        if not (is_norm_fed_directly and is_head_fed_directly):
            norm = None
    return OuterSteps(
        is_chain=is_chain and received[0].shape[:2] == _SHAPE,
        token_shape=tuple(received[0].shape[2:]),
        has_plain_input=has_plain_input,
        final_norm=norm,
    )


def _list_weighted(skeleton: Skeleton, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if skeleton.model.get_submodule(name).state_dict()]


def _find_only_norm(skeleton: Skeleton) -> str | None:
    """Return the one output module beside the head, if there is just one and it is a norm."""
    others = [name for name in skeleton.structure.output_modules if name != skeleton.head]
    if len(others) != 1 or skeleton.head not in skeleton.structure.output_modules:
        return None
    is_norm = type(skeleton.model.get_submodule(others[0])).__name__.endswith("Norm")
    return others[0] if is_norm else None


def measure_vocabulary_steps(skeleton: Skeleton) -> VocabularySteps | None:
    """Return what the embedding and the head do, or None if they do more than the engines' own layers can."""
    structure = skeleton.structure
    if skeleton.embedding not in structure.input_modules or skeleton.head not in structure.output_modules:
        return None
    embedding = skeleton.model.get_submodule(skeleton.embedding)
    head = skeleton.model.get_submodule(skeleton.head)
    if type(head) is not nn.Linear or head.bias is not None:
        return None
    if not isinstance(embedding, nn.Embedding) or list(embedding.state_dict()) != ["weight"]:
        return None

    scale = _measure_embedding_scale(embedding, skeleton.dtype)
    logits = _measure_logit_transform(skeleton, head.out_features)
    if scale is None or logits is None:
        return None
    return VocabularySteps(embedding_scale=scale, logits=logits)


def _measure_embedding_scale(embedding: nn.Embedding, dtype: torch.dtype) -> float | None:
    """Return the factor by which the embedding multiplies its rows, or None if it does anything else."""

    def look_up(row: Tensor) -> Tensor:
        one_row = copy.copy(embedding)
        # An attribute of the copy hides the parameter, which the copy shares with the original.
        vars(one_row)["weight"] = row.expand(embedding.num_embeddings, -1)
        embedded: Tensor = one_row(torch.zeros(_SHAPE, dtype=torch.long, device="cpu"))[0, 0]
        return embedded

    row = _draw(embedding.embedding_dim, dtype=dtype)
    # Gemma rounds its factor to the weights' precision, and other models do not.
    for factor_dtype in (torch.float64, dtype):
        scale = float(look_up(torch.ones_like(row, dtype=factor_dtype))[0])
        if torch.equal(look_up(row), row * scale):
            return scale
    return None


def _measure_logit_transform(skeleton: Skeleton, vocabulary: int) -> LogitTransform | None:
    """Return the scale and the soft cap that turn the head's output into logits, or None if more happens."""
    head_output = 10 * _draw(*_SHAPE, vocabulary, dtype=torch.float64)
    head_output[0, 0, 0] = _TINY_LOGIT
    head_output[0, 1, 0] = _HUGE_LOGIT
    head = str(skeleton.head)
    replacements = {head: skeleton.answer_for(head, lambda hidden: head_output.clone())}
    logits = skeleton.run(_SHAPE, None, lambda index, call: call.hidden, replacements).double()
    if logits.shape != head_output.shape:
        return None

    scale = _round(float(logits[0, 0, 0]) / _TINY_LOGIT)
    largest = _round(float(logits[0, 1, 0]))
    is_capped = largest < scale * _HUGE_LOGIT / 2
    transform = LogitTransform(scale=scale, softcap=largest if is_capped else None)
    if not torch.allclose(transform.apply(head_output), logits, rtol=1e-6, atol=1e-9):
        return None
    return transform


def _round(number: float) -> float:
    return float(f"{number:.{_SIGNIFICANT_DIGITS}g}")

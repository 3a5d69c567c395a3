"""Runs a mixture of experts on one rank: sorts the tokens by expert, and adds up each token's results.

No token is dropped, and nothing waits for the device. Copying tokens to rows and summing rows into tokens are each
other's backward pass. So neither keeps an activation, and neither has atomic additions, whose order would change from
call to call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.kernels.grouped import RowRecipe
from xbackend.libraries.torch_compat import AutogradContext


class Routing(NamedTuple):
    """A router's decision. Both tensors are (tokens, experts per token)."""

    #: The indices of the experts that each token goes to.
    choices: Tensor
    #: The factor of each chosen expert's output.
    weights: Tensor


class ExpertRows(NamedTuple):
    """The input of a rank's experts: one row for each choice of one of them, sorted by expert."""

    #: (rows, width). There is at least one row.
    hidden: Tensor
    #: Each row's routing weight, (rows,), in any floating-point dtype.
    weights: Tensor
    #: Each row's index among this rank's experts, (rows,), in int64.
    experts: Tensor
    #: The number of rows of each of this rank's experts, in int64 and on the device. It may have zeros.
    counts: Tensor
    #: Gives `hidden` again from the tokens, which take several times less memory than their copies.
    recipe: RowRecipe


#: Returns each row's output times its weight, as (rows, width) in the dtype of the input. The weights are applied here
#: because a narrow expert can scale its inner activations, and need not keep its output for the backward pass.
#: Every trained weight must get a gradient, also that of an expert without rows.
ExpertArithmetic = Callable[[ExpertRows], Tensor]


@dataclass(frozen=True)
class Fanout:
    """Copies of tokens, sorted by where they go: to an expert, or to a rank."""

    #: Each row's index in the flattened table of destinations, (rows,).
    slots: Tensor
    #: Each row's destination and token, both (rows,).
    destinations: Tensor
    tokens: Tensor
    #: The rows in the order of their tokens, (rows,), and where each token's rows start among those, (tokens,).
    rows_by_token: Tensor
    token_starts: Tensor

    @classmethod
    def sort(cls, destinations: Tensor, *, limit: int, rows: int) -> "Fanout":
        """Sort a table of destinations, (tokens, slots). `rows` of them are below `limit`, and the others equal it."""
        flat = destinations.flatten()
        slots = _argsort(flat, limit)[:rows]
        copies = (destinations < limit).sum(dim=1)
        return cls(
            slots=slots,
            destinations=flat.index_select(0, slots),
            tokens=slots // destinations.shape[1],
            rows_by_token=_argsort(slots, len(flat)),
            token_starts=copies.cumsum(0) - copies,
        )

    def spread(self, values: Tensor) -> Tensor:
        """Copy (tokens, width) to (rows, width)."""
        rows: Tensor = _Spread.apply(values, self)  # type: ignore[no-untyped-call]
        return rows

    def collect(self, rows: Tensor) -> Tensor:
        """Sum (rows, width) into (tokens, width). A token without rows gets zeros."""
        sums: Tensor = _Collect.apply(rows, self)  # type: ignore[no-untyped-call]
        return sums


def apply_experts(
    hidden: Tensor, routing: Routing, arithmetic: ExpertArithmetic, *, experts: int, rows: int | None = None
) -> Tensor:
    """Return the weighted sum of the chosen experts' outputs for each token of `hidden`, (tokens, width).

    Under expert parallelism, `rows` of the choices name one of this rank's `experts`. The others have the value
    `experts`, and add nothing.
    """
    if rows is None:
        rows = routing.choices.numel()
    fanout = Fanout.sort(routing.choices, limit=experts, rows=rows)
    expert_rows = ExpertRows(
        hidden=fanout.spread(hidden),
        weights=routing.weights.flatten().index_select(0, fanout.slots),
        experts=fanout.destinations,
        counts=count_values(fanout.destinations, experts),
        recipe=RowRecipe(fanout.spread, (hidden,)),
    )
    return fanout.collect(arithmetic(expert_rows))


def count_values(values: Tensor, limit: int) -> Tensor:
    """Count how often each number below `limit` occurs in a vector. `torch.bincount` would wait for the device."""
    return values.new_zeros(limit).scatter_add_(0, values, torch.ones_like(values))


#: fp32 represents every integer up to this one.
_LARGEST_EXACT_FLOAT = 1 << 24


def _argsort(keys: Tensor, largest: int) -> Tensor:
    """Return the stable order of integers up to `largest`. An NPU sorts floats on its AI cores, but not integers."""
    if largest <= _LARGEST_EXACT_FLOAT:
        keys = keys.float()
    return torch.sort(keys, stable=True).indices


def _copy_to_rows(values: Tensor, fanout: Fanout) -> Tensor:
    return values.index_select(0, fanout.tokens)


def _sum_into_tokens(rows: Tensor, fanout: Fanout) -> Tensor:
    """An embedding bag gathers and adds in one pass, in a fixed order."""
    return functional.embedding_bag(fanout.rows_by_token, rows.detach().contiguous(), fanout.token_starts, mode="sum")


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, values: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        return _copy_to_rows(values, fanout)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_into_tokens(gradient, ctx.fanout), None


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: AutogradContext, rows: Tensor, fanout: Fanout) -> Tensor:
        ctx.fanout = fanout
        return _sum_into_tokens(rows, fanout)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None]:
        return _copy_to_rows(gradient, ctx.fanout), None

"""Expert parallelism's all-to-all: tokens travel to the ranks that have their experts, and the results travel back.

A token goes to a rank once, however many of its experts are there, and that rank adds up their outputs before it
answers. No token is dropped, so the sizes of the messages depend on the routing. Reading them is the one time per layer
that the host waits for the device.
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn import functional

from xbackend.kernels.experts import ExpertArithmetic, Fanout, Routing, apply_experts, count_values
from xbackend.libraries.torch_compat import AutogradContext


class Traffic(NamedTuple):
    """The sizes of one layer's exchange, as this rank sees it."""

    #: The number of tokens for each rank of the group, and from each.
    sent: list[int]
    received: list[int]
    #: How many choices of the received tokens name one of this rank's experts.
    rows: int


class ExpertParallel:
    """A rank's place among those that have a stage's experts.

    Args:
        group: The ranks that together have every expert once. Each has an equal, consecutive part of them.
        replica: The rank's index among those that have the same experts.
    """

    def __init__(self, group: ProcessGroup, *, replica: int) -> None:
        self.group = group
        self.replica = replica

    def apply_experts(self, hidden: Tensor, routing: Routing, arithmetic: ExpertArithmetic, *, experts: int) -> Tensor:
        """Like the function of this name, for `experts` that are spread over the group. Every rank must call this."""
        ranks = self.group.size()
        if ranks == 1:
            return apply_experts(hidden, routing, arithmetic, experts=experts)

        experts_per_rank = experts // ranks
        owners = routing.choices // experts_per_rank
        # (tokens, ranks): a rank's own number if the token goes there, and otherwise `ranks`.
        destinations = owners.new_full((len(owners), ranks), ranks).scatter_(1, owners, owners)
        traffic = self._measure_traffic(destinations, owners)
        fanout = Fanout.sort(destinations, limit=ranks, rows=sum(traffic.sent))

        # The choices and their weights travel together. fp32 has the choices exactly.
        decisions = torch.cat([routing.choices.float(), routing.weights.float()], dim=1)
        received_decisions = self._all_to_all(fanout.spread(decisions), traffic.sent, traffic.received)
        received_hidden = self._all_to_all(fanout.spread(hidden), traffic.sent, traffic.received)

        outputs = self._apply_own_experts(
            received_hidden, received_decisions, arithmetic, experts=experts_per_rank, rows=traffic.rows
        )
        return fanout.collect(self._all_to_all(outputs, traffic.received, traffic.sent))

    def _measure_traffic(self, destinations: Tensor, owners: Tensor) -> Traffic:
        """Tell each rank how many tokens and choices it will get from this one."""
        ranks = self.group.size()
        tokens = (destinations < ranks).sum(dim=0)
        outgoing = torch.stack([tokens, count_values(owners.flatten(), ranks)], dim=1)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)

        sent, received, rows = torch.stack([tokens, *incoming.unbind(dim=1)]).tolist()
        return Traffic(sent=sent, received=received, rows=sum(rows))

    def _apply_own_experts(
        self, hidden: Tensor, decisions: Tensor, arithmetic: ExpertArithmetic, *, experts: int, rows: int
    ) -> Tensor:
        """Return, for each received token, the weighted sum over those of its experts that this rank has."""
        choices, weights = decisions.chunk(2, dim=1)
        choices = choices.detach().long() - self.group.rank() * experts
        is_own = (choices >= 0) & (choices < experts)
        choices = torch.where(is_own, choices, experts)
        if rows > 0:
            return apply_experts(hidden, Routing(choices, weights), arithmetic, experts=experts, rows=rows)

        # A rank that gets nothing must still take part in the same collectives of the backward pass, and give its
        # weights gradients of zero. So it computes one token of zeros, and drops the result.
        filler = Routing(_append_zero_rows(choices, 1), _append_zero_rows(weights, 1))
        return apply_experts(_append_zero_rows(hidden, 1), filler, arithmetic, experts=experts)[:0]

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result: Tensor = _AllToAll.apply(rows, sent, received, self.group)  # type: ignore[no-untyped-call]
        return result


def _append_zero_rows(matrix: Tensor, count: int) -> Tensor:
    return functional.pad(matrix, (0, 0, 0, count))


def _exchange_rows(rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
    result = rows.new_empty(sum(received), rows.shape[1])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class _AllToAll(torch.autograd.Function):
    """Sends `sent[r]` consecutive rows to rank r, and gets `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(
        ctx: AutogradContext, rows: Tensor, sent: list[int], received: list[int], group: ProcessGroup
    ) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _exchange_rows(rows, sent, received, group)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange_rows(gradient, *ctx.way_back), None, None, None

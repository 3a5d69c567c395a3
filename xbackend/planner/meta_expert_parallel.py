"""Expert parallelism on the meta device: the engines' own dispatch, with all-to-alls that only record their bytes.

Meta tensors have no values, so routers are assumed to choose experts evenly. Every rank then receives as many tokens as
it sends, and computes as many rows as it would with all the experts.
"""

import math
from typing import cast

from torch import Tensor
from torch.distributed import ProcessGroup

from xbackend.engines.experts.exchange import ExpertParallel, Traffic
from xbackend.kernels.experts import ExpertArithmetic, Routing
from xbackend.kernels.tracer import Tracer
from xbackend.planner.meta_tensor_parallel import MetaProcessGroup, communicate


class MetaExpertParallel(ExpertParallel):
    """The first rank of an expert-parallel group. It is alone in the group until `set_degree` is called."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(cast(ProcessGroup, MetaProcessGroup(1, tracer)), replica=0)
        self._tracer = tracer
        #: The number of experts in the layer that is running.
        self._experts = 1

    def set_degree(self, ranks: int) -> None:
        """Change the size of the group. The caller must give the experts' weights the matching sizes."""
        self.group = cast(ProcessGroup, MetaProcessGroup(ranks, self._tracer))

    def apply_experts(self, hidden: Tensor, routing: Routing, arithmetic: ExpertArithmetic, *, experts: int) -> Tensor:
        self._experts = experts
        # The tracer gives a router's choices real values, and sorting those would take real time.
        routing = routing._replace(choices=routing.choices.to("meta"))
        return super().apply_experts(hidden, routing, arithmetic, experts=experts)

    def _measure_traffic(self, destinations: Tensor, owners: Tensor) -> Traffic:
        """Return the expected traffic. A token goes to a rank unless all its choices fall on other ranks' experts."""
        tokens, choices = owners.shape
        ranks = self.group.size()
        other_experts = self._experts - self._experts // ranks
        miss_probability = math.comb(other_experts, choices) / math.comb(self._experts, choices)

        # Only the sums matter here. Rounding each rank's share would spoil the extrapolation to other batch sizes.
        copies = [round(ranks * tokens * (1 - miss_probability))]
        self._tracer.cost.expert_all_to_alls += 1  # The ranks first exchange these sizes.
        return Traffic(sent=copies, received=copies, rows=tokens * choices)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        return communicate(rows, forward=self._exchange, backward=self._exchange)

    def _exchange(self, rows: Tensor) -> Tensor:
        self._tracer.cost.expert_parallel_bytes += rows.nbytes
        self._tracer.cost.expert_all_to_alls += 1
        return rows.new_empty(rows.shape)

"""Records of the memory, work and weights of one unit of a model, which the planner fills in by tracing.

A unit is the model's input layers, one transformer block, or its output layers.
"""

from dataclasses import dataclass, replace

from xbackend.job.footprint import ExpertWeights
from xbackend.kernels.tracer import OperatorCost


@dataclass(frozen=True, kw_only=True)
class UnitProfile:
    """The memory and work of one unit's forward and backward pass over one micro-batch, without recompute."""

    #: The tensors from the previous unit that this unit consumes, such as the hidden states.
    input_bytes: float
    #: The tensors from the previous unit that this unit returns unchanged.
    pass_through_bytes: float
    #: What the unit saves in its forward pass for its backward pass.
    saved_bytes: float
    #: The results of fused attention, which selective recompute keeps.
    attention_result_bytes: float
    forward_peak_bytes: float
    backward_peak_bytes: float
    #: The micro-batch itself, of which each stage has one copy.
    batch_bytes: float
    forward_cost: OperatorCost
    backward_cost: OperatorCost
    #: The arithmetic that counts for MFU.
    model_flops: float

    def interpolate(self, other: "UnitProfile", fraction: float) -> "UnitProfile":
        """Interpolate every field linearly: 0 gives `self`, 1 gives `other`, and values outside 0-1 extrapolate."""
        figures = {}
        for name, value in vars(self).items():
            figures[name] = value * (1 - fraction) + getattr(other, name) * fraction
        return UnitProfile(**figures)

    def with_scaled_attention(self, *, query_factor: float, bytes_factor: float) -> "UnitProfile":
        """Return a copy with `query_factor` times the query heads, and `bytes_factor` times attention's bytes.

        This models context parallelism that pads or repeats heads. The extra bytes are added to the saved and the peak
        memory too.
        """

        def scale(cost: OperatorCost) -> OperatorCost:
            return replace(
                cost,
                attention_flops=cost.attention_flops * query_factor,
                attention_io_bytes=cost.attention_io_bytes * bytes_factor,
            )

        added_bytes = self.forward_cost.attention_io_bytes * (bytes_factor - 1)
        return replace(
            self,
            saved_bytes=self.saved_bytes + added_bytes,
            attention_result_bytes=self.attention_result_bytes * query_factor,
            forward_peak_bytes=self.forward_peak_bytes + added_bytes,
            backward_peak_bytes=self.backward_peak_bytes + added_bytes,
            forward_cost=scale(self.forward_cost),
            backward_cost=scale(self.backward_cost),
        )


@dataclass(frozen=True, kw_only=True)
class WeightCounts:
    """The sizes of one unit's weights on one tensor- and expert-parallel rank."""

    trainable_numel: int
    frozen_numel: int
    #: The size of the frozen weights as they are stored between uses, which may be in float8 or NF4.
    frozen_bytes: int
    buffer_bytes: int
    #: The elements that the unit shares with the input unit, such as a tied embedding. They are also counted above.
    tied_numel: int
    #: The elements of the largest single trainable tensor.
    largest_trainable_numel: int
    #: The unit's routed experts. They are also counted above.
    experts: ExpertWeights

    @property
    def total_numel(self) -> int:
        return self.trainable_numel + self.frozen_numel

    def without_tied(self) -> "WeightCounts":
        """Return the counts without the tied weights, for a rank that already has those in its input unit."""
        are_tied_weights_trainable = self.trainable_numel >= self.tied_numel
        if are_tied_weights_trainable:
            return replace(self, trainable_numel=self.trainable_numel - self.tied_numel)

        untied_numel = self.frozen_numel - self.tied_numel
        untied_bytes = self.frozen_bytes * untied_numel // self.frozen_numel
        return replace(self, frozen_numel=untied_numel, frozen_bytes=untied_bytes)

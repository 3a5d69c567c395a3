"""Records of the memory, work and weights of one unit of a model, which the planner fills in by tracing.

A *unit* is the model's input layers, one transformer block, or its output layers. An `OperatorCost` adds up the FLOPs,
memory traffic and launches of a pass. Its `attention_io_bytes` is the size of attention's inputs and result.
"""

from dataclasses import dataclass, replace

from xbackend.kernels.tracer import OperatorCost


@dataclass(frozen=True, kw_only=True)
class UnitProfile:
    """The memory and work of one unit's forward and backward pass over one micro-batch, without recompute."""

    #: The streams that the unit consumes. A stream is a tensor that goes from one unit to the next.
    input_bytes: float
    #: The streams that the unit hands on unchanged.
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
        """Interpolate every field linearly: 0 gives `self`, 1 gives `other`, and a `fraction` beyond extrapolates."""
        figures = {}
        for name, value in vars(self).items():
            figures[name] = value * (1 - fraction) + getattr(other, name) * fraction
        return UnitProfile(**figures)

    def with_scaled_attention(self, *, query_factor: float, bytes_factor: float) -> "UnitProfile":
        """Return the passes with `query_factor` times the query heads, and `bytes_factor` times attention's bytes.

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
    """One unit's weights on one tensor-parallel rank. Figures that are not called bytes count elements."""

    trained: int
    frozen: int
    #: The frozen weights as they are stored between uses, which may be in float8.
    frozen_bytes: int
    buffer_bytes: int
    #: The trained or frozen weights that the unit shares with the input unit, such as a tied embedding.
    tied: int
    largest_trained_tensor: int

    @property
    def total(self) -> int:
        return self.trainable_numel + self.frozen

    def without_tied(self) -> "WeightCounts":
        """Return the weights less the tied ones, for a rank that already holds those in the input unit."""
        if self.trainable_numel >= self.tied:
            return replace(self, trained=self.trainable_numel - self.tied)
        untied = self.frozen - self.tied
        return replace(self, frozen=untied, frozen_bytes=self.frozen_bytes * untied // self.frozen)

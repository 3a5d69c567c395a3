"""The Engine interface."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from xbackend.family import Batch
from xbackend.pieces import Kind, Piece


@dataclass(frozen=True)
class MicroBatch:
    #: On the host, and over the whole sequence.
    batch: Batch
    loss_weight: float
    #: Where its dropout comes from.
    seed: int


@dataclass(frozen=True)
class StepResult:
    #: Before clipping. None when the gradients overflowed their loss scale, and the update was skipped.
    grad_norm: float | None
    loss_scale: float | None = None


class Engine(ABC):
    """A family laid out on ranks. It is built as `Engine(job, family, backend)`, with no weights filled in.

    Every rank calls every method, with the micro-batches of its own data-parallel replica.
    """

    dp_rank: int

    @abstractmethod
    def pieces(self, kind: Kind) -> Iterator[Piece]:
        """What this rank holds. Gradients are there between `backward` and `step`, times any loss scale."""

    @abstractmethod
    def weights_changed(self) -> None:
        """Call after writing to `weight` pieces, to bring every working copy up to date."""

    @abstractmethod
    def backward(self, micro_batches: Sequence[MicroBatch]) -> Tensor:
        """Compute and reduce the gradients of one global batch, and return its weighted mean loss."""

    @abstractmethod
    def step(self, lr: float) -> StepResult:
        """Clip and apply the gradients. Gradients that are not finite are never applied."""

    @abstractmethod
    def evaluate(self, micro_batches: Sequence[MicroBatch]) -> tuple[Tensor, Tensor]:
        """The summed loss and the total weight of one global batch, without dropout or gradients."""

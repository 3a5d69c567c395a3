"""Dropout's random numbers, named by where they are used, so that there is no generator state to track."""

from contextlib import AbstractContextManager

from xbackend.backend import Backend
from xbackend.seeds import derive_seed


class DropoutSeeds:
    """Ranks that hold the same activations must drop the same elements, and ranks that hold others must not."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._key: tuple[int, ...] = ()
        self._attentions = 0

    def enter_unit(self, micro_batch_seed: int, unit: int, sequence_part: int) -> None:
        """Call as a unit starts, also when it is recomputed, which then repeats its masks."""
        self._key, self._attentions = (micro_batch_seed, unit), 0
        self._backend.seed(derive_seed(*self._key, sequence_part))

    def over_heads(self) -> AbstractContextManager[None]:
        """The stream for one attention call, whose heads no other rank has."""
        self._attentions += 1
        return self._backend.seeded(derive_seed(*self._key, "heads", self._attentions, self._backend.rank))

"""Derives dropout seeds from the micro-batch and the layer, so that checkpoints need no random generator state.

`RankLayout` calls this around each unit of the model, which is its input, one transformer block, or its output.
"""

from contextlib import AbstractContextManager

from xbackend.backend import Backend
from xbackend.seeds import derive_seed


class DropoutSeeds:
    """Seeds the device's generator for each unit of the model and for each attention call.

    Ranks that hold the same activations must drop the same elements, and ranks that hold different ones must not.
    """

    def __init__(self, backend: Backend, heads_copy: int) -> None:
        """`heads_copy` is the number of ranks just below this one that compute the same heads on the same tokens."""
        self._backend = backend
        self._heads_copy = heads_copy
        #: The seed of the micro-batch and the index of the unit that is running.
        self._unit_key: tuple[int, ...] = ()
        self._attention_calls = 0

    def enter_unit(self, micro_batch_seed: int, unit_index: int, sequence_part: int) -> None:
        """Seed the generator as a unit starts. A unit that is recomputed calls this again, and repeats its masks.

        `sequence_part` numbers the part of the sequence that this rank holds.
        """
        self._unit_key = (micro_batch_seed, unit_index)
        self._attention_calls = 0
        self._backend.seed(derive_seed(*self._unit_key, sequence_part))

    def for_attention(self) -> AbstractContextManager[None]:
        """Return a context that gives one attention call a seed that is specific to this rank's heads.

        Tensor- and context-parallel ranks that compute different heads must draw different masks.
        """
        self._attention_calls += 1
        first_rank_with_heads = self._backend.rank - self._heads_copy
        seed = derive_seed(*self._unit_key, "heads", self._attention_calls, first_rank_with_heads)
        return self._backend.seeded(seed)

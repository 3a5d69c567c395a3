"""Which sample stands where in a run. It depends on the seed and the position, and on nothing else."""

import bisect
import hashlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol

from numpy.typing import NDArray

from xbackend.seeds import derive_seed

Values = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class Sample:
    values: Values
    #: For all that is random about this sample at this place in the run.
    seed: int
    #: Only there to fill an evaluation's last batch.
    is_padding: bool = False


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Values: ...


def digest(dataset: Dataset, count: int) -> str:
    """Tells a dataset from another by its length and first `count` samples. It is stored, so the rule must hold."""
    hashed = hashlib.sha256(str(len(dataset)).encode())
    for index in range(count):
        for _, values in sorted(dataset[index].items()):
            hashed.update(values.tobytes())
    return hashed.hexdigest()


class Concatenation:
    def __init__(self, parts: Sequence[Dataset]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Values:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part][index - self._starts[part]]


class Epochs:
    """A dataset over and over, in a new order each time. Any position is valid; the length is one epoch's."""

    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        """With no seed, the order is the dataset's own."""
        self._dataset, self._seed = dataset, seed

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, position: int) -> Values:
        epoch, index = divmod(position, len(self))
        return self._dataset[index if self._seed is None else permute(index, len(self), derive_seed(self._seed, epoch))]


class Blend:
    """Endless sources, taken in turns so that every stretch of the run has them in proportion to their weights."""

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float]) -> None:
        half = len(sources) // 2
        self._first, self._second = blend(sources[:half], weights[:half]), blend(sources[half:], weights[half:])
        exact = [Fraction(str(weight)) for weight in weights]
        self._share = Fraction(sum(exact[:half]), sum(exact))

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def __getitem__(self, position: int) -> Values:
        taken = self._from_first(position)
        return self._first[taken] if self._from_first(position + 1) > taken else self._second[position - taken]

    def _from_first(self, count: int) -> int:
        """How many of the first `count` samples come from the first half."""
        return (2 * count * self._share.numerator + self._share.denominator) // (2 * self._share.denominator)


def blend(sources: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    return sources[0] if len(sources) == 1 else Blend(sources, weights)


def permute(index: int, size: int, seed: int) -> int:
    """Where a shuffle of `range(size)` sends `index`, without building the shuffle, which may have billions.

    A Feistel network permutes the next power of four, and is applied until the result is back in range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            left, right = right, left ^ (derive_seed(seed, turn, right) & mask)
        index = left << bits | right
        if index < size:
            return index

"""Which sample stands where in a run. It depends on the seed and the position, and on nothing else."""

import bisect
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

from xbackend.job.schema import Job
from xbackend.seeds import derive_seed

#: NumPy arrays of tokens, or tensors from the media cache.
Values = Mapping[str, Any]


@dataclass(frozen=True)
class Sample:
    values: Values
    #: For all that is random about this sample at this place in the run.
    seed: int
    #: Only there to fill an evaluation's last batch.
    is_padding: bool = False
    #: The noise level at which a diffusion model is evaluated. None in training, where it is drawn.
    level: float | None = None
    #: How many samples the run has drawn before it.
    position: int = 0
    #: In an evaluation, the index of the part of the objective that it is for.
    part: int = 0


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any:
        """`Values`, or a `Sample` that is ready made, with a seed of its own."""

    def origin(self, index: int) -> str:
        """Where a user would find that sample."""


@dataclass(frozen=True)
class Splits:
    """A held-out part is evaluated whole."""

    train: Dataset
    validation: Dataset | None = None
    test: Dataset | None = None
    #: Held-out data is equal runs of whole batches, one for each of these parts of the objective.
    parts: tuple[str, ...] = field(default=(), kw_only=True)


class PreparedData(Protocol):
    """A job's data, found and checked. It is sent to every worker, which opens it."""

    def splits(self, job: Job) -> Splits: ...

    def digest(self, job: Job, count: int) -> str:
        """Tells this data from other data, by its length and first `count` training samples."""

    def fingerprint(self, job: Job) -> str:
        """Tells this training data from data that differs in any byte, wherever its files lie."""

    def aligned(self, job: Job, position: int) -> int:
        """The first count of samples from `position` on at which an update may begin."""


def digest(dataset: Dataset, count: int) -> str:
    """Tells a dataset from another by its length and first `count` samples. It is stored, so the rule must hold."""
    hashed = hashlib.sha256(str(len(dataset)).encode())
    for index in range(count):
        for _, values in sorted(dataset[index].items()):
            hashed.update(values.tobytes())
    return hashed.hexdigest()


class _Rearranged(ABC):
    """A dataset whose samples are those of others."""

    @abstractmethod
    def _locate(self, index: int, /) -> tuple[Dataset, int]: ...

    def __getitem__(self, index: int) -> Any:
        source, inside = self._locate(index)
        return source[inside]

    def origin(self, index: int) -> str:
        source, inside = self._locate(index)
        return source.origin(inside)


class Concatenation(_Rearranged):
    def __init__(self, parts: Sequence[Dataset]) -> None:
        self._parts = parts
        self._starts = list(itertools.accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Dataset, int]:
        part = bisect.bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


@dataclass(frozen=True)
class First(_Rearranged):
    """The start of a dataset that goes on beyond its length, as `Epochs` does."""

    dataset: Dataset
    most: int

    def __len__(self) -> int:
        return min(len(self.dataset), self.most)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, index


class Epochs(_Rearranged):
    """A dataset over and over, in a new order each time. Any position is valid; the length is one epoch's."""

    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        """With no seed, the order is the dataset's own."""
        self._dataset, self._seed = dataset, seed

    def __len__(self) -> int:
        return len(self._dataset)

    def _locate(self, position: int) -> tuple[Dataset, int]:
        epoch, index = divmod(position, len(self))
        return self._dataset, index if self._seed is None else permute(index, len(self), derive_seed(self._seed, epoch))


class Blend(_Rearranged):
    """Endless sources, taken in turns so that every stretch of the run has them in proportion to their weights."""

    def __init__(self, sources: Sequence[Dataset], weights: Sequence[float]) -> None:
        half = len(sources) // 2
        self._first, self._second = blend(sources[:half], weights[:half]), blend(sources[half:], weights[half:])
        exact = [Fraction(str(weight)) for weight in weights]
        self._share = Fraction(sum(exact[:half]), sum(exact))

    def __len__(self) -> int:
        return len(self._first) + len(self._second)

    def _locate(self, position: int) -> tuple[Dataset, int]:
        taken = self._from_first(position)
        return (self._first, taken) if self._from_first(position + 1) > taken else (self._second, position - taken)

    def _from_first(self, count: int) -> int:
        """How many of the first `count` samples come from the first half."""
        return (2 * count * self._share.numerator + self._share.denominator) // (2 * self._share.denominator)


def blend(sources: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    return sources[0] if len(sources) == 1 else Blend(sources, weights)


def split_range(count: int, shares: Sequence[float]) -> list[range]:
    """Consecutive ranges in proportion to `shares`. One that is wanted gets a sample, if training keeps one."""
    ranges, stop = [], count
    for share in reversed(shares[1:]):
        size = min(max(round(count * share / sum(shares)), int(share > 0)), max(stop - 1, 0))
        ranges.append(range(stop - size, stop))
        stop -= size
    return [range(stop), *reversed(ranges)]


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

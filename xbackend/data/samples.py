"""The data set interfaces that the training loop uses, and views that repeat, shuffle, join and blend data sets.

The sample at any position of a run is a pure function of the seed and that position. No sampler state is kept, so a run
can resume, or change its number of ranks, and still see the same samples.
"""

import bisect
import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple, Protocol

from xbackend.job.schema import Job
from xbackend.seeds import derive_seed

#: A sample's arrays by name: NumPy arrays of tokens, or tensors from the media cache.
Values = Mapping[str, Any]
#: A data set gives `Values`, or a ready `Sample` with a seed of its own.
DatasetItem = Any

#: The label of a position that adds nothing to a language model's loss.
IGNORED_LABEL = -100

_FEISTEL_ROUNDS = 6
_MIN_HALF_BITS = 2


@dataclass(frozen=True)
class Sample:
    """One example as it is passed to a model family's batching code, with its position in the run."""

    values: Values
    #: The seed for this sample's random draws, such as its noise. It depends on the position in the run.
    seed: int
    #: Whether the sample only fills up the last batch of an evaluation, and must not count.
    is_padding: bool = False
    #: The noise level at which a diffusion model is evaluated. It is None in training, where the level is drawn.
    level: float | None = None
    #: How many samples the run has drawn before this one.
    position: int = 0
    #: In an evaluation, the index of the part of the objective that the sample is for.
    part: int = 0


class Dataset(Protocol):
    """A map-style data set that can also say where each sample came from."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> DatasetItem: ...

    def origin(self, index: int) -> str:
        """Return where a user would find that sample, for messages."""


@dataclass(frozen=True)
class Splits:
    """The data sets of a run. An evaluation goes through the whole validation or test set."""

    train: Dataset
    validation: Dataset | None = None
    test: Dataset | None = None
    #: The names of the objective's parts, if it has several. A validation or test set then consists of one
    #: equally long block of whole batches for each part.
    parts: tuple[str, ...] = field(default=(), kw_only=True)


class PreparedData(ABC):
    """A job's data, found and checked. The launcher sends this object to every worker, which opens the data."""

    @abstractmethod
    def splits(self, job: Job) -> Splits:
        """Open the training, validation and test sets."""

    @abstractmethod
    def fingerprint(self, job: Job) -> str:
        """Return a digest of every byte of the training data, which does not depend on where the files are."""

    def digest(self, job: Job, count: int) -> str:
        """Return a digest of the training set's length and its first `count` samples."""
        return digest_first_samples(self.splits(job).train, count)

    def aligned(self, job: Job, position: int) -> int:
        """Return the first position in the training set, from `position` on, at which an update may begin."""
        return position


def digest_first_samples(dataset: Dataset, count: int) -> str:
    """Return a digest of the data set's length and its first `count` samples.

    Checkpoints store this digest, so the way in which it is computed must not change.
    """
    digest = hashlib.sha256(str(len(dataset)).encode())
    for index in range(count):
        values = dataset[index]
        for name in sorted(values):
            digest.update(values[name].tobytes())
    return digest.hexdigest()


class _Location(NamedTuple):
    dataset: Dataset
    sample_index: int


class _View(ABC):
    """A data set whose samples are those of other data sets, rearranged."""

    @abstractmethod
    def _locate(self, index: int, /) -> _Location:
        """Return the data set that has this view's sample `index`, and the sample's index there."""

    def __getitem__(self, index: int) -> DatasetItem:
        location = self._locate(index)
        return location.dataset[location.sample_index]

    def origin(self, index: int) -> str:
        location = self._locate(index)
        return location.dataset.origin(location.sample_index)


class Concatenation(_View):
    """Several data sets, one after the other."""

    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets
        lengths = [len(dataset) for dataset in datasets]
        self._starts = list(itertools.accumulate(lengths, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> _Location:
        number = bisect.bisect_right(self._starts, index) - 1
        return _Location(self._datasets[number], index - self._starts[number])


@dataclass(frozen=True)
class Truncated(_View):
    """A data set whose reported length is capped at `max_length`.

    Indexing is not capped: a larger index is passed on, so an endless data set such as `Epochs` stays endless.
    """

    dataset: Dataset
    max_length: int

    def __len__(self) -> int:
        return min(len(self.dataset), self.max_length)

    def _locate(self, index: int) -> _Location:
        return _Location(self.dataset, index)


class Epochs(_View):
    """A data set that repeats forever. Any position is valid, and the length is that of one epoch.

    With a seed, each epoch has an order of its own. Without one, every epoch has the data set's order.
    """

    def __init__(self, dataset: Dataset, seed: int | None) -> None:
        self._dataset = dataset
        self._seed = seed

    def __len__(self) -> int:
        return len(self._dataset)

    def _locate(self, position: int) -> _Location:
        epoch, index = divmod(position, len(self))
        if self._seed is not None:
            index = permute(index, len(self), derive_seed(self._seed, epoch))
        return _Location(self._dataset, index)


class Blend(_View):
    """Endless data sets, interleaved so that every interval of the run has them in proportion to their weights.

    The data sets are divided into two halves, each of which is blended in the same way.
    """

    def __init__(self, datasets: Sequence[Dataset], weights: Sequence[float]) -> None:
        half = len(datasets) // 2
        self._first_half = blend(datasets[:half], weights[:half])
        self._second_half = blend(datasets[half:], weights[half:])

        # Going through `str` makes 0.1 exactly one tenth.
        exact_weights = [Fraction(str(weight)) for weight in weights]
        self._first_share = Fraction(sum(exact_weights[:half]), sum(exact_weights))

    def __len__(self) -> int:
        return len(self._first_half) + len(self._second_half)

    def _locate(self, position: int) -> _Location:
        taken_from_first = self._count_from_first_half(position)
        if self._count_from_first_half(position + 1) > taken_from_first:
            return _Location(self._first_half, taken_from_first)
        return _Location(self._second_half, position - taken_from_first)

    def _count_from_first_half(self, count: int) -> int:
        """Return how many of the first `count` samples come from the first half: its share, rounded half up."""
        share = self._first_share
        return (2 * count * share.numerator + share.denominator) // (2 * share.denominator)


def blend(datasets: Sequence[Dataset], weights: Sequence[float]) -> Dataset:
    """Return the blend of endless data sets. A single data set is returned as it is, and needs no weight."""
    if len(datasets) == 1:
        return datasets[0]
    return Blend(datasets, weights)


def split_range(count: int, shares: Sequence[float]) -> list[range]:
    """Cut `range(count)` into consecutive ranges in proportion to `shares`, of which the first is for training.

    A share above zero gets at least one sample, as long as training keeps one. For example, 10 samples with the shares
    `[98, 1, 1]` give `[range(0, 8), range(8, 9), range(9, 10)]`.
    """
    held_out_ranges: list[range] = []
    stop = count
    for share in reversed(shares[1:]):
        size = round(count * share / sum(shares))
        if share > 0:
            size = max(size, 1)
        spare_samples = max(stop - 1, 0)
        size = min(size, spare_samples)

        held_out_ranges.insert(0, range(stop - size, stop))
        stop -= size
    return [range(stop), *held_out_ranges]


def permute(index: int, size: int, seed: int) -> int:
    """Return where a shuffle of `range(size)` sends `index`, without building the shuffle, which may have billions.

    A Feistel network permutes the numbers below the next power of four, and is applied until the result is in range.
    """
    index_bits = (size - 1).bit_length()
    half_bits = max(_MIN_HALF_BITS, (index_bits + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_number in range(_FEISTEL_ROUNDS):
            mixed = left ^ (derive_seed(seed, round_number, right) & half_mask)
            left = right
            right = mixed

        index = (left << half_bits) | right
        if index < size:
            return index

"""The order of media samples. An update draws from one bucket, so that any micro-batch of it has one shape."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from xbackend.data.media.buckets import Example
from xbackend.data.samples import Sample, Values, permute
from xbackend.seeds import derive_seed
from xbackend.spec.media import Shape


def _by_bucket(examples: Iterable[Example]) -> list[list[Example]]:
    buckets: dict[Shape, list[Example]] = {}
    for example in examples:
        buckets.setdefault(example.clip.shape, []).append(example)
    return [buckets[shape] for shape in sorted(buckets)]


class BucketEpochs:
    """Every example in every epoch. A bucket's last batch is filled by going through the bucket again."""

    def __init__(
        self, examples: Sequence[Example], batch: int, seed: int | None, load: Callable[[Example], Values]
    ) -> None:
        """With no seed, the order is the examples' own."""
        self._buckets, self._batch, self._seed, self._load = _by_bucket(examples), batch, seed, load
        self._starts = list(itertools.accumulate((-(-len(bucket) // batch) for bucket in self._buckets), initial=0))

    def __len__(self) -> int:
        return self._starts[-1] * self._batch

    def __getitem__(self, position: int) -> Values:
        return self._load(self.example(position))

    def origin(self, position: int) -> str:
        return self.example(position).clip.file

    def example(self, position: int) -> Example:
        epoch, inside = divmod(position, len(self))
        update = self._shuffled(inside // self._batch, self._starts[-1], epoch)
        number = bisect.bisect_right(self._starts, update) - 1
        bucket, place = self._buckets[number], (update - self._starts[number]) * self._batch + inside % self._batch
        return bucket[self._shuffled(place % len(bucket), len(bucket), epoch, number)]

    def _shuffled(self, index: int, size: int, *key: int) -> int:
        return index if self._seed is None else permute(index, size, derive_seed(self._seed, "buckets", *key))


class FixedNoise:
    """Each example at each level, once per part, with noise from neither seed nor batch. Padding ends each bucket."""

    def __init__(
        self,
        examples: Sequence[Example],
        levels: Sequence[float],
        batch: int,
        load: Callable[[Example], Values],
        parts: int,
    ) -> None:
        self._load, self._parts, self._slots = load, parts, list[tuple[Example, float, bool]]()
        for bucket in _by_bucket(examples):
            self._slots += [(example, level, False) for example in bucket for level in levels]
            self._slots += [(bucket[0], levels[0], True)] * (-len(self._slots) % batch)

    def __len__(self) -> int:
        return self._parts * len(self._slots)

    def __getitem__(self, index: int) -> Sample:
        part, slot = divmod(index, len(self._slots))
        example, level, is_padding = self._slots[slot]
        seed = derive_seed("evaluation", repr(example.clip.content), repr(level))
        return Sample(self._load(example), seed, is_padding, level, part=part)

    def origin(self, index: int) -> str:
        return self._slots[index % len(self._slots)][0].clip.file

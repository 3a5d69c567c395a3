"""The order of media samples. An update draws from one bucket, so that any micro-batch of it has one shape."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence

from xbackend.data.media.buckets import Example
from xbackend.data.samples import Sample, Values, permute
from xbackend.job.diffusion_tables import LastBatch
from xbackend.seeds import derive_seed
from xbackend.spec.diffusion import Shape


def _by_bucket(examples: Iterable[Example]) -> list[list[Example]]:
    buckets: dict[Shape, list[Example]] = {}
    for example in examples:
        buckets.setdefault(example.clip.shape, []).append(example)
    return [buckets[shape] for shape in sorted(buckets)]


def drawn_per_epoch(samples: int, batch: int, last_batch: LastBatch) -> int:
    """How many samples an epoch draws from a bucket of `samples`. With "carry" that is the mean over the epochs."""
    if last_batch == "fill":
        return samples + -samples % batch
    if last_batch == "drop":
        return samples - samples % batch
    return samples


def bucket_figures(samples: int, batch: int, last_batch: LastBatch) -> dict[str, float]:
    """Per epoch, for `xb check`."""
    drawn = drawn_per_epoch(samples, batch, last_batch)
    updates = drawn // batch if drawn % batch == 0 else float(f"{drawn / batch:.2f}")
    return {"dropped": max(samples - drawn, 0), "updates": updates, "repeated": max(drawn - samples, 0)}


def never_drawn(examples: Sequence[Example], batch: int, last_batch: LastBatch) -> tuple[str, bool] | None:
    """What to say of the buckets that give no update at all, and whether they hold most of the samples."""
    buckets = _by_bucket(examples)
    lost = [example for bucket in buckets if not drawn_per_epoch(len(bucket), batch, last_batch) for example in bucket]
    if not lost:
        return None
    message = (
        f"{len(lost):,} of {len(examples):,} samples, such as {lost[0].clip.file}, are never trained on: their buckets "
        f'are smaller than the global batch of {batch}, and data.last_batch is "drop". Set it to "carry"'
    )
    return message, 2 * len(lost) > len(examples)


class BucketEpochs:
    """Each bucket is read pass after pass, and gets updates in proportion to what an epoch draws from it.

    So with "carry" every sample comes equally often, to within one batch of its bucket. A bucket that is smaller than
    the batch waits until it is owed a whole one.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        load: Callable[[Example], Values],
        *,
        batch: int,
        seed: int | None,
        last_batch: LastBatch,
    ) -> None:
        """With no seed, the order is the examples' own."""
        self._buckets = _by_bucket(examples)
        self._load = load
        self._batch = batch
        self._seed = seed
        self._drawn = [drawn_per_epoch(len(bucket), batch, last_batch) for bucket in self._buckets]
        # Each bucket starts with the remainder of those before it, so that the small ones do not all fall due at once.
        self._head_starts = [before % batch for before in itertools.accumulate(self._drawn[:-1], initial=0)]

    @property
    def carries_over(self) -> bool:
        return any(drawn % self._batch for drawn in self._drawn)

    def __len__(self) -> int:
        return sum(self._drawn)

    def __getitem__(self, position: int) -> Values:
        return self._load(self.example(position))

    def origin(self, position: int) -> str:
        return self.example(position).clip.file

    def example(self, position: int) -> Example:
        update, slot = divmod(position, self._batch)
        number, own_update = self._bucket_of(update)
        bucket = self._buckets[number]
        own_pass, place = divmod(own_update * self._batch + slot, self._drawn[number])
        return bucket[self._shuffled(place % len(bucket), len(bucket), own_pass, number)]

    def _bucket_of(self, update: int) -> tuple[int, int]:
        """The number of the bucket that the run's `update` draws from, and which of that bucket's updates it is."""
        # No bucket is a whole update ahead of its share or behind it, which bounds the search.
        earliest = max(update - len(self._buckets), 0) * self._batch // len(self)
        epochs = range(earliest, (update + len(self._buckets)) * self._batch // len(self) + 1)
        passed = bisect.bisect_right(epochs, update, key=lambda epoch: sum(self._updates_before(epoch)))
        epoch = epochs[passed - 1]
        before = self._updates_before(epoch)
        counts = [end - start for start, end in zip(before, self._updates_before(epoch + 1), strict=True)]
        starts = list(itertools.accumulate(counts, initial=0))
        turn = self._shuffled(update - sum(before), starts[-1], epoch)
        number = bisect.bisect_right(starts, turn) - 1
        return number, before[number] + turn - starts[number]

    def _updates_before(self, epoch: int) -> list[int]:
        """Of each bucket."""
        owed = [epoch * drawn + head_start for drawn, head_start in zip(self._drawn, self._head_starts, strict=True)]
        return [samples // self._batch for samples in owed]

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

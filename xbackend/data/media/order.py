"""Orders a diffusion job's examples for training and for evaluation.

Each update (optimizer step) takes its whole global batch from one bucket of examples with the same shape, so that they
can be stacked. `last_batch` says what happens to the remainder of a bucket. With 10 examples and a batch of 4:

- "drop" draws 8 per epoch.
- "fill" draws 12, by repeating two.
- "carry" draws 10 on average, by carrying the remainder into the next epoch.

The order is computed from the position alone, so a resumed run needs no stored iterator state.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypedDict

from xbackend.data.media.buckets import Example
from xbackend.data.samples import Sample, Values, permute
from xbackend.job.diffusion_tables import LastBatch
from xbackend.seeds import derive_seed

#: Reads the cached tensors of an example.
LoadExample = Callable[[Example], Values]


class DroppedBuckets(NamedTuple):
    """A report on the buckets that are never trained on."""

    message: str
    #: Whether these buckets contain more than half of all samples.
    is_majority: bool


class _BucketUpdate(NamedTuple):
    bucket_index: int
    #: How many updates have drawn from that bucket before.
    earlier_updates: int


class _EvaluationSlot(NamedTuple):
    example: Example
    noise_level: float
    is_padding: bool = False


def _group_by_bucket(examples: Iterable[Example]) -> list[list[Example]]:
    buckets = defaultdict(list)
    for example in examples:
        buckets[example.clip.shape].append(example)
    return [buckets[shape] for shape in sorted(buckets)]


def _count_drawn_per_epoch(bucket_size: int, batch: int, last_batch: LastBatch) -> int:
    """Return how many samples an epoch draws from a bucket. With "carry" that is the mean over the epochs."""
    remainder = bucket_size % batch
    if last_batch == "fill" and remainder:
        return bucket_size - remainder + batch
    if last_batch == "drop":
        return bucket_size - remainder
    return bucket_size


class EpochStats(TypedDict):
    """A bucket's dropped samples, updates and repeated samples in one epoch."""

    dropped: int
    updates: float
    repeated: int


def compute_epoch_stats(bucket_size: int, batch: int, last_batch: LastBatch) -> EpochStats:
    """Return a bucket's updates and its dropped and repeated samples per epoch, as `xb check` shows them."""
    drawn = _count_drawn_per_epoch(bucket_size, batch, last_batch)
    updates = round(drawn / batch, 2) if drawn % batch else drawn // batch
    return {"dropped": max(bucket_size - drawn, 0), "updates": updates, "repeated": max(drawn - bucket_size, 0)}


def find_dropped_buckets(examples: Sequence[Example], batch: int, last_batch: LastBatch) -> DroppedBuckets | None:
    """Report the buckets that "drop" discards entirely, since they are smaller than `batch`. None if there are none."""
    dropped = []
    for bucket in _group_by_bucket(examples):
        if _count_drawn_per_epoch(len(bucket), batch, last_batch) == 0:
            dropped += bucket
    if not dropped:
        return None

    message = (
        f"{len(dropped):,} of {len(examples):,} samples, such as {dropped[0].clip.file}, are never trained on: their "
        f'buckets are smaller than the global batch of {batch}, and data.last_batch is "drop". Set it to "carry"'
    )
    return DroppedBuckets(message, is_majority=2 * len(dropped) > len(examples))


class BucketedTrainingDataset:
    """The training samples as an endless sequence. Any position is valid, and `len` is the length of one epoch.

    Each bucket is read in repeated "passes", each shuffled anew, and gets a number of updates in proportion to its
    size. Within an epoch, the updates of all buckets are shuffled together. With "carry", every sample is drawn equally
    often, to within one batch, and a bucket smaller than the batch gets an update only in some epochs. A `seed` of None
    turns all shuffling off.
    """

    def __init__(
        self, examples: Sequence[Example], load: LoadExample, *, batch: int, seed: int | None, last_batch: LastBatch
    ) -> None:
        self._buckets = _group_by_bucket(examples)
        self._load = load
        self._batch = batch
        self._seed = seed
        self._drawn_per_epoch = [_count_drawn_per_epoch(len(bucket), batch, last_batch) for bucket in self._buckets]

        # A bucket earns credit for its samples in each epoch, and spends `batch` credits on an update. Staggering the
        # initial credits keeps the small buckets from all getting their updates in the same epoch.
        drawn_before = itertools.accumulate(self._drawn_per_epoch[:-1], initial=0)
        self._initial_credits = [drawn % batch for drawn in drawn_before]

    @property
    def carries_over(self) -> bool:
        """Whether some bucket's samples fill no whole batches, so that an epoch leaves some for the next."""
        return any(drawn % self._batch for drawn in self._drawn_per_epoch)

    def __len__(self) -> int:
        return sum(self._drawn_per_epoch)

    def __getitem__(self, position: int) -> Values:
        return self._load(self.get_example(position))

    def origin(self, position: int) -> str:
        """Return the file of the sample at `position`."""
        return self.get_example(position).clip.file

    def get_example(self, position: int) -> Example:
        """Return the example that the run draws after `position` others."""
        update, position_in_batch = divmod(position, self._batch)
        bucket_index, earlier_updates = self._locate_update(update)
        bucket = self._buckets[bucket_index]

        position_in_bucket = earlier_updates * self._batch + position_in_batch
        pass_number, position_in_pass = divmod(position_in_bucket, self._drawn_per_epoch[bucket_index])

        # With "fill", a pass is longer than its bucket, so the position wraps around.
        index = self._shuffle(position_in_pass % len(bucket), len(bucket), key=(pass_number, bucket_index))
        return bucket[index]

    def _locate_update(self, update: int) -> _BucketUpdate:
        """Return the bucket that the run's update number `update` draws from."""
        epoch = self._find_epoch(update)
        before_epoch = self._count_updates_before(epoch)
        after_epoch = self._count_updates_before(epoch + 1)

        # The epoch's updates are laid out bucket after bucket, and then shuffled.
        counts = [after - before for before, after in zip(before_epoch, after_epoch, strict=True)]
        bucket_starts = list(itertools.accumulate(counts, initial=0))
        slot = self._shuffle(update - sum(before_epoch), sum(counts), key=(epoch,))

        bucket_index = bisect.bisect_right(bucket_starts, slot) - 1
        return _BucketUpdate(bucket_index, before_epoch[bucket_index] + slot - bucket_starts[bucket_index])

    def _find_epoch(self, update: int) -> int:
        """Return the epoch that contains `update`. This is a search, since epochs differ in their number of updates."""
        # Each bucket's update count is within one of its average, which bounds the search.
        slack = len(self._buckets)
        earliest = max(update - slack, 0) * self._batch // len(self)
        latest = (update + slack) * self._batch // len(self)
        candidates = range(earliest, latest + 1)

        epochs_started = bisect.bisect_right(
            candidates, update, key=lambda epoch: sum(self._count_updates_before(epoch))
        )
        return candidates[epochs_started - 1]

    def _count_updates_before(self, epoch: int) -> list[int]:
        """Return how many updates each bucket has had when `epoch` begins."""
        updates = []
        for drawn, initial_credit in zip(self._drawn_per_epoch, self._initial_credits, strict=True):
            credited_samples = epoch * drawn + initial_credit
            updates.append(credited_samples // self._batch)
        return updates

    def _shuffle(self, index: int, size: int, key: tuple[int, ...]) -> int:
        """Return element `index` of a random permutation of `range(size)`, which the seed and `key` determine."""
        if self._seed is None:
            return index
        return permute(index, size, derive_seed(self._seed, "buckets", *key))


class EvaluationDataset:
    """The evaluation samples: each example at each noise level, with noise that depends on neither seed nor batch.

    Each bucket is padded to whole batches with samples marked `is_padding`. The whole sequence is repeated `part_count`
    times, once for each part of the objective that reports a validation loss of its own.
    """

    def __init__(
        self, examples: Sequence[Example], load: LoadExample, *, levels: Sequence[float], batch: int, part_count: int
    ) -> None:
        self._load = load
        self._part_count = part_count

        self._slots: list[_EvaluationSlot] = []
        for bucket in _group_by_bucket(examples):
            for example in bucket:
                self._slots += [_EvaluationSlot(example, level) for level in levels]
            while len(self._slots) % batch:
                self._slots.append(_EvaluationSlot(bucket[0], levels[0], is_padding=True))

    def __len__(self) -> int:
        return self._part_count * len(self._slots)

    def __getitem__(self, index: int) -> Sample:
        part, slot_index = divmod(index, len(self._slots))
        slot = self._slots[slot_index]
        return Sample(
            values=self._load(slot.example),
            seed=derive_seed("evaluation", repr(slot.example.clip.content_key), repr(slot.noise_level)),
            is_padding=slot.is_padding,
            level=slot.noise_level,
            part=part,
        )

    def origin(self, index: int) -> str:
        """Return the file of the sample at `index`."""
        return self._slots[index % len(self._slots)].example.clip.file

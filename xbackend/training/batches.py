"""Builds one data-parallel replica's micro-batches for each update, and prefetches them in a background thread."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from xbackend.data.samples import Dataset, Sample
from xbackend.engines.base import MicroBatch
from xbackend.family import Family
from xbackend.job.schema import Job
from xbackend.seeds import derive_seed

_UPDATES_AHEAD = 2


def build_micro_batches(
    job: Job,
    family: Family,
    dataset: Dataset | Sequence[Sample],
    dp_rank: int,
    step: int,
    *,
    padding_start: int | None = None,
    sample_offset: int = 0,
) -> list[MicroBatch]:
    """Return the micro-batches that the replica `dp_rank` runs in update `step`, which counts from 1.

    Each replica takes a contiguous slice of the global batch. A sample's seed depends only on the job's seed, the
    update and the sample's index in the global batch, so it is the same in every parallel layout.

    Args:
        family: The model's adapter, which collates samples into a batch.
        dataset: Indexed by a sample's position in the whole run. Items that are `Sample`s already are used unchanged.
        padding_start: Samples at this position and beyond are marked as padding, which fills an evaluation's last
            batch. None marks no sample.
        sample_offset: Added to every position. It is nonzero after a resume that changed the global batch size: after
            10 updates of 8 samples, a resume with 4 has an offset of 80 - 40 = 40.
    """
    samples_per_replica = job.global_batch_size // job.dp
    samples_before = (step - 1) * job.global_batch_size + sample_offset

    samples = []
    for index in range(dp_rank * samples_per_replica, (dp_rank + 1) * samples_per_replica):
        position = samples_before + index
        item = dataset[position]
        if not isinstance(item, Sample):
            item = Sample(
                values=item,
                seed=derive_seed(job.train.seed, step, index),
                is_padding=padding_start is not None and position >= padding_start,
                position=position,
            )
        samples.append(item)

    result = []
    for start in range(0, samples_per_replica, job.train.micro_batch_size):
        group = samples[start : start + job.train.micro_batch_size]
        batch = family.make_batch(group)
        result.append(MicroBatch(batch=batch, loss_weight=family.loss_weight(batch), seed=group[0].seed))
    return result


def prefetch(read: Callable[[int], list[MicroBatch]], steps: Iterable[int]) -> Iterator[list[MicroBatch]]:
    """Yield `read(step)` for each step, in order. A background thread reads up to `_UPDATES_AHEAD` steps ahead."""
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch") as reader:
        pending: deque[Future[list[MicroBatch]]] = deque()
        for step in steps:
            pending.append(reader.submit(read, step))
            if len(pending) > _UPDATES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

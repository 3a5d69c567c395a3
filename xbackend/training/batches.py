"""One replica's micro-batches for each update, read ahead of the device."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from xbackend.data.samples import Dataset, Sample
from xbackend.engines.base import MicroBatch
from xbackend.family import Family
from xbackend.job.schema import Job
from xbackend.seeds import derive_seed

_UPDATES_AHEAD = 2


def micro_batches(
    job: Job,
    family: Family,
    dataset: Dataset | Sequence[Sample],
    dp_rank: int,
    step: int,
    *,
    limit: int | None = None,
    shift: int = 0,
) -> list[MicroBatch]:
    """Return the micro-batches that the replica `dp_rank` runs in update `step`, which counts from 1.

    A sample's seed depends only on the update and on its index in the global batch, so no layout changes it.
    Samples at position `limit` and beyond are padding. `shift` is how many more samples came before this update than
    at the present batch size, which a resume may have changed.
    """
    samples_per_replica = job.global_batch_size // job.dp
    samples_before = (step - 1) * job.global_batch_size + shift

    samples = []
    for index in range(dp_rank * samples_per_replica, (dp_rank + 1) * samples_per_replica):
        position = samples_before + index
        item = dataset[position]
        if not isinstance(item, Sample):
            item = Sample(
                values=item,
                seed=derive_seed(job.train.seed, step, index),
                is_padding=limit is not None and position >= limit,
                position=position,
            )
        samples.append(item)

    result = []
    for start in range(0, samples_per_replica, job.train.micro_batch_size):
        group = samples[start : start + job.train.micro_batch_size]
        batch = family.make_batch(group)
        result.append(MicroBatch(batch=batch, loss_weight=family.loss_weight(batch), seed=group[0].seed))
    return result


def prefetched(read: Callable[[int], list[MicroBatch]], steps: Iterable[int]) -> Iterator[list[MicroBatch]]:
    """Yield `read(step)` for each step, from a thread that stays a little ahead."""
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch") as reader:
        pending: deque[Future[list[MicroBatch]]] = deque()
        for step in steps:
            pending.append(reader.submit(read, step))
            if len(pending) > _UPDATES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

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
    limit: int | None = None,
    shift: int = 0,
) -> list[MicroBatch]:
    """A replica's share of global batch `step` (from 1). Positions from `limit` on are padding.

    `shift` is how many more samples came before than at the present batch size, which a resume may have changed.
    """
    share, size = job.global_batch_size // job.dp, job.train.micro_batch_size
    before = (step - 1) * job.global_batch_size + shift

    def sample(index: int) -> Sample:
        if isinstance(item := dataset[position := before + index], Sample):
            return item
        return Sample(
            item, derive_seed(job.train.seed, step, index), limit is not None and position >= limit, None, position
        )

    samples = list(map(sample, range(dp_rank * share, (dp_rank + 1) * share)))
    groups = [samples[start : start + size] for start in range(0, share, size)]
    batches = map(family.make_batch, groups)
    return [MicroBatch(b, family.loss_weight(b), group[0].seed) for b, group in zip(batches, groups, strict=True)]


def prefetched(read: Callable[[int], list[MicroBatch]], steps: Iterable[int]) -> Iterator[list[MicroBatch]]:
    """`read(step)` for each step, from a thread that stays a little ahead."""
    with ThreadPoolExecutor(max_workers=1, thread_name_prefix="prefetch") as reader:
        pending: deque[Future[list[MicroBatch]]] = deque()
        for step in steps:
            pending.append(reader.submit(read, step))
            if len(pending) > _UPDATES_AHEAD:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

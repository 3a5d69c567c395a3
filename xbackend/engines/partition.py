"""Which units each pipeline stage runs. Unit 0 is the input and the last unit the output; every stage has a block."""

import functools
import itertools
from collections.abc import Sequence


def split_units(blocks: int, stages: int) -> list[range]:
    """Evenly. Blocks that do not divide go to the middle stages first, since the outer ones have more to do."""
    counts = [blocks // stages] * stages
    for stage in [*range(1, stages - 1), 0][: blocks % stages]:
        counts[stage] += 1
    counts[0] += 1
    counts[-1] += 1
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def balance_units(sizes: Sequence[int], stages: int) -> list[range]:
    """So that the stages' summed sizes are as even as they can be: the largest first, then the next, and so on."""
    before, count = list(itertools.accumulate(sizes, initial=0)), len(sizes)

    @functools.cache
    def best(start: int, left: int) -> tuple[list[int], tuple[int, ...]]:
        """The loads, largest first, and the ends of the `left` stages that run the units from `start` on."""
        if left == 1:
            return [before[count] - before[start]], (count,)
        rests = ((stop, *best(stop, left - 1)) for stop in range(max(start, 1) + 1, count - left + 1))
        return min(
            (sorted([before[stop] - before[start], *loads], reverse=True), (stop, *ends)) for stop, loads, ends in rests
        )

    return [range(*ends) for ends in itertools.pairwise((0, *best(0, stages)[1]))]

"""Which units each pipeline stage runs."""

import itertools


def split_units(blocks: int, stages: int) -> list[range]:
    """Unit indices per stage, where unit 0 is the input and unit `blocks + 1` the output.

    Blocks that do not divide go to the middle stages first, since the outer ones also have the input and output.
    """
    counts = [blocks // stages] * stages
    for stage in [*range(1, stages - 1), 0][: blocks % stages]:
        counts[stage] += 1
    counts[0] += 1
    counts[-1] += 1
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(counts, initial=0))]

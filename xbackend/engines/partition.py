"""Choosing which units each pipeline stage runs, and which blocks are recomputed or swapped to the host.

A model is a list of units: the input at index 0, then the blocks, then the output. The engines and the planner both
use these functions, so that an estimate is for the stages that will run.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from xbackend.errors import InputError


class FrozenStageError(InputError):
    """A pipeline stage has no trained parameter, and so could have no optimizer."""


def partition_units(unit_parameters: Sequence[int], stages: int, *, by_parameters: bool) -> list[range]:
    """Return the indices of the units that each stage runs. Every stage gets at least one block.

    Args:
        unit_parameters: The number of parameters of each unit, the input and the output included.
        stages: The number of stages, which is the pipeline degree times the virtual stages per rank.
        by_parameters: Whether to even out the stages' parameters, instead of their numbers of blocks.
    """
    if by_parameters:
        return _balance_by_size(unit_parameters, stages)
    return _split_evenly(len(unit_parameters) - 2, stages)


def require_trained_stages(stages: Sequence[range], is_unit_trained: Sequence[bool]) -> None:
    """Raise FrozenStageError unless each stage has a unit with a trained parameter."""
    block_count = len(is_unit_trained) - 2
    for stage_index, units in enumerate(stages):
        if any(is_unit_trained[index] for index in units):
            continue
        # Block 0 is unit 1.
        first_block = max(units.start - 1, 0)
        last_block = min(units.stop - 1, block_count) - 1
        raise FrozenStageError(
            f"pipeline stage {stage_index} would have nothing to train: it runs blocks {first_block} to {last_block}. "
            "Widen lora.targets or narrow model.freeze, or lower parallel.pp."
        )


def select_recomputed_blocks(stage_units: range, unit_count: int, limit: int | None) -> range:
    """Return the indices of the first `limit` blocks among a stage's units, or of all its blocks for None."""
    first_block = max(stage_units.start, 1)
    blocks_end = min(stage_units.stop, unit_count - 1)
    return range(first_block, blocks_end)[:limit]


def select_swapped_blocks(unit_count: int, swap_blocks: int) -> range:
    """Return the indices of the model's last `swap_blocks` blocks, whose frozen weights are kept on the host."""
    output_index = unit_count - 1
    return range(max(output_index - swap_blocks, 1), output_index)


def _split_evenly(blocks: int, stages: int) -> list[range]:
    """Give every stage the same number of blocks, as nearly as possible.

    Spare blocks go to the middle stages first, because the outer stages also run the input and the output.

    For example, 7 blocks in 3 stages give `[range(0, 3), range(3, 6), range(6, 9)]`: the input and 2 blocks, then 3
    blocks, then 2 blocks and the output.
    """
    blocks_per_stage, spare_blocks = divmod(blocks, stages)
    unit_counts = [blocks_per_stage] * stages

    middle_stages_then_first = [*range(1, stages - 1), 0]
    for stage in middle_stages_then_first[:spare_blocks]:
        unit_counts[stage] += 1

    unit_counts[0] += 1  # The input.
    unit_counts[-1] += 1  # The output.
    return _make_ranges(list(itertools.accumulate(unit_counts)))


class _Partition(NamedTuple):
    """A candidate of `_balance_by_size`. Candidates compare as tuples, and the smaller one is the more even."""

    #: The summed size of each stage, largest first.
    loads: list[int]
    #: For each stage in order, the index after its last unit.
    stops: tuple[int, ...]


def _balance_by_size(sizes: Sequence[int], stages: int) -> list[range]:
    """Cut the units into `stages` consecutive ranges whose summed `sizes` are as even as possible.

    The search minimises the largest stage, then the second largest, and so on, by dynamic programming. Ties go to the
    earliest cuts.
    """
    unit_count = len(sizes)
    size_before = list(itertools.accumulate(sizes, initial=0))

    @functools.cache
    def best_partition(start: int, stages_left: int) -> _Partition:
        """Return the most even partition of the units from `start` on into `stages_left` stages."""
        if stages_left == 1:
            load = size_before[unit_count] - size_before[start]
            return _Partition([load], (unit_count,))

        # This stage needs a block, and so does each later one.
        earliest_end = max(start, 1) + 1
        latest_end = unit_count - stages_left

        candidates = []
        for end in range(earliest_end, latest_end + 1):
            load = size_before[end] - size_before[start]
            rest = best_partition(end, stages_left - 1)
            loads = sorted([load, *rest.loads], reverse=True)
            candidates.append(_Partition(loads, (end, *rest.stops)))
        return min(candidates)

    return _make_ranges(best_partition(0, stages).stops)


def _make_ranges(stops: Sequence[int]) -> list[range]:
    """Return consecutive ranges that stop at each of `stops`: `[2, 5]` gives `[range(0, 2), range(2, 5)]`."""
    return [range(start, stop) for start, stop in itertools.pairwise([0, *stops])]

"""Units are assigned to pipeline stages in order, and every stage gets a block."""

import pytest

from xbackend.engines.partition import partition_units


@pytest.mark.parametrize(
    ("blocks", "stages", "blocks_per_stage"),
    [
        (4, 1, [4]),
        (4, 2, [2, 2]),
        (5, 2, [3, 2]),
        (30, 4, [7, 8, 8, 7]),
        (7, 4, [2, 2, 2, 1]),
        (3, 3, [1, 1, 1]),
    ],
)
def test_spare_layers_go_to_the_middle_stages(blocks, stages, blocks_per_stage):
    unit_count = blocks + 2
    block_indices = set(range(1, blocks + 1))

    partition = partition_units([1] * unit_count, stages, by_parameters=False)

    units_in_order = []
    for stage_units in partition:
        units_in_order.extend(stage_units)
    assert units_in_order == list(range(unit_count))
    assert [len(block_indices.intersection(stage_units)) for stage_units in partition] == blocks_per_stage


@pytest.mark.parametrize(
    ("unit_parameters", "stages", "stage_stops"),
    [
        ([4, 1, 1, 1, 1, 1, 1, 0], 2, [2, 8]),
        ([0, 1, 1, 1, 1, 1, 1, 2], 2, [5, 8]),
        ([9, 1, 1, 1, 9], 3, [2, 3, 5]),
        ([9, 1, 1, 1, 1, 1, 1, 0], 3, [2, 4, 8]),
    ],
)
def test_stages_split_by_parameters_are_even_and_each_has_a_block(unit_parameters, stages, stage_stops):
    partition = partition_units(unit_parameters, stages, by_parameters=True)
    assert [stage_units.stop for stage_units in partition] == stage_stops

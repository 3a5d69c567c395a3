"""The page draws each rank where the engines have it."""

from dataclasses import asdict

import pytest

from tests.harness import spawn, started
from tests.jobs import exhaustive, layout
from tests.report.html_tree import report_page
from tests.report.runs import start, write_run
from xbackend.report.layout import AXES, RankLayout


def engine_coordinates(rank_info, job):
    """Start the job's engine on this rank, and return the rank's coordinate on each axis."""
    with started(rank_info, job, "llama") as (_, _, engine):
        return asdict(engine.layout.coordinates)


@pytest.mark.parametrize(
    ("engine", "sizes"),
    [
        ("megatron", {"tp": 2, "dp": 2}),
        exhaustive("megatron", {"tp": 2, "cp": 2, "dp": 2}),
        exhaustive("megatron", {"cp": 2, "dp": 2, "pp": 2}),
        exhaustive("deepspeed", {"dp": 2, "pp": 2}),
        exhaustive("mesh", {"tp": 2, "dp": 2, "pp": 2}),
    ],
    ids=str,
)
def test_ranks_are_where_the_engine_has_them(engine, sizes):
    job = layout(engine=engine, **sizes)
    degrees = dict.fromkeys(AXES, 1) | sizes
    drawn = RankLayout(engine=engine, zero=0, nodes=1, devices_per_node=job.world_size, **degrees)

    expected = []
    for rank in range(job.world_size):
        expected.append({axis: drawn.coordinate(rank, axis) for axis in AXES})
    assert spawn(job.world_size, engine_coordinates, job) == expected


def test_a_thousand_ranks_are_all_drawn(xb):
    write_run(events=[start(nodes=128, devices_per_node=8, tp=4, cp=2, dp=16, pp=8)])
    section = report_page(xb, "run").section("layout")
    nodes = section.find_all("table", "node")

    drawn_ranks = []
    for node in nodes:
        _, *ranks = node.rows()[0]
        drawn_ranks += [int(rank) for rank in ranks]
    assert drawn_ranks == list(range(1024))

    assert nodes[17].rows()[1:] == [["pp", "1"], ["dp", "1"], ["cp", "0", "1"], ["tp", *"01230123"]]
    assert section.find_all("table", "groups")[0].rows()[1:] == [
        ["pp", "128, with 8 ranks in each", "0, 128, 256, 384, 512, 640, 768, 896", "across 8 nodes"],
        ["dp", "64, with 16 ranks in each", "0, 8, 16, …, 120", "across 16 nodes"],
        ["cp", "512, with 2 ranks in each", "0, 4", "within a node"],
        ["tp", "256, with 4 ranks in each", "0, 1, 2, 3", "within a node"],
    ]


def test_a_group_may_straddle_nodes_where_the_first_does_not():
    drawn = RankLayout(engine="mesh", zero=0, nodes=2, devices_per_node=3, dp=3, tp=2, pp=1, cp=1)
    assert drawn.groups("tp").max_nodes == 2


@pytest.mark.parametrize("sizes", [{"dp": 3}, {"tp": 0}, {"nodes": "2"}, {"nodes": 10**9, "dp": 2 * 10**9}], ids=str)
def test_a_layout_that_does_not_add_up_is_not_drawn(xb, sizes):
    write_run(events=[start(**sizes)])
    assert not report_page(xb, "run").find_all("div", "layout")

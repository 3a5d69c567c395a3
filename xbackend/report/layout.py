"""Computes each rank's node and parallel coordinates, for the report's drawing of a run's layout.

The axes are tensor (`tp`), context (`cp`), data (`dp`) and pipeline (`pp`) parallelism. The drawing has a small table
(`Strip`) for up to 16 ranks of a node, with a row of `Cell`s for each axis.
"""

import itertools
import math
from dataclasses import dataclass

#: Every engine numbers its ranks through these axes in this order: neighbouring ranks differ in `tp`.
AXES = ("tp", "cp", "dp", "pp")
_AXES_IN_TITLES = ("dp", "tp", "pp", "cp")

#: A record of a layout must state each of these as a positive whole number.
_REQUIRED_SIZES = ("nodes", "devices_per_node", "tp", "pp", "cp")
_MAX_RANKS = 2**20
_MAX_ENGINE_NAME_LENGTH = 40
_RANKS_PER_STRIP = 16


@dataclass(frozen=True)
class AxisGroups:
    """The process groups of one axis. The ranks of a group differ only in their coordinate on that axis."""

    #: The number of ranks in each group.
    size: int
    #: The ranks of the group that has rank 0.
    first_group: range
    #: The largest number of nodes that one group is spread over.
    max_nodes: int


@dataclass(frozen=True)
class Cell:
    """Neighbouring ranks that have the same coordinate on an axis, and so share one cell of the drawing."""

    coordinate: int
    rank_count: int


@dataclass(frozen=True)
class Strip:
    """Neighbouring ranks of one node, which are drawn as one small table."""

    node: int
    ranks: range
    cells_by_axis: dict[str, list[Cell]]


@dataclass(frozen=True)
class RankLayout:
    """The engine, the machines and the parallel degrees that a run used. `zero` is the ZeRO sharding stage."""

    engine: str
    zero: int
    nodes: int
    devices_per_node: int
    dp: int
    tp: int
    pp: int
    cp: int

    def __str__(self) -> str:
        degrees = [f"{axis} {self.degree(axis)}" for axis in _AXES_IN_TITLES if self.degree(axis) > 1]
        degrees_text = ", ".join(degrees) or "one device"
        return f"{self.engine}, {degrees_text}, zero {self.zero}"

    @property
    def world_size(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def used_axes(self) -> list[str]:
        """The axes whose degree is above one, the outermost first."""
        return [axis for axis in reversed(AXES) if self.degree(axis) > 1]

    def degree(self, axis: str) -> int:
        """Return the parallel degree of `axis`, which is one of `AXES`."""
        return int(getattr(self, axis))

    def coordinate(self, rank: int, axis: str) -> int:
        """Return the index of `rank` along `axis`. With tp 2 and dp 2, rank 2 has tp index 0 and dp index 1."""
        return rank // self._stride(axis) % self.degree(axis)

    def groups(self, axis: str) -> AxisGroups:
        """Describe the process groups of an axis."""
        stride = self._stride(axis)
        size = self.degree(axis)

        max_nodes = 1
        for first_rank in range(self.world_size):
            begins_group = first_rank // stride % size == 0
            if begins_group:
                group = range(first_rank, first_rank + size * stride, stride)
                nodes = {rank // self.devices_per_node for rank in group}
                max_nodes = max(max_nodes, len(nodes))
        return AxisGroups(size, first_group=range(0, size * stride, stride), max_nodes=max_nodes)

    def strips(self, max_ranks: int) -> list[Strip]:
        """Return the strips from rank 0 on, until they hold at least `max_ranks` ranks or there are no more."""
        strips: list[Strip] = []
        for node in range(self.nodes):
            node_ranks = range(node * self.devices_per_node, (node + 1) * self.devices_per_node)
            for offset in range(0, len(node_ranks), _RANKS_PER_STRIP):
                ranks = node_ranks[offset : offset + _RANKS_PER_STRIP]
                if ranks.start >= max_ranks:
                    return strips
                cells_by_axis = {axis: self._merge_into_cells(ranks, axis) for axis in self.used_axes}
                strips.append(Strip(node, ranks, cells_by_axis))
        return strips

    def _merge_into_cells(self, ranks: range, axis: str) -> list[Cell]:
        """Merge consecutive `ranks` with the same coordinate on `axis` into one cell each."""
        coordinates = [self.coordinate(rank, axis) for rank in ranks]
        cells = []
        for coordinate, repeats in itertools.groupby(coordinates):
            cells.append(Cell(coordinate, rank_count=len(list(repeats))))
        return cells

    def _stride(self, axis: str) -> int:
        """Return how far apart two ranks are that are neighbours on `axis`."""
        inner_axes = AXES[: AXES.index(axis)]
        return math.prod(self.degree(inner) for inner in inner_axes)


def parse_layout(record: object) -> RankLayout | None:
    """Return the layout that a record from a run's files states, or None if its sizes are missing or do not add up.

    The record may leave out `dp`, which follows from the other sizes.
    """
    if not isinstance(record, dict) or type(record.get("zero")) is not int:
        return None
    sizes = {}
    for name in _REQUIRED_SIZES:
        size = record.get(name)
        if type(size) is not int or size <= 0:
            return None
        sizes[name] = size

    world_size = sizes["nodes"] * sizes["devices_per_node"]
    ranks_per_replica = sizes["tp"] * sizes["cp"] * sizes["pp"]
    dp, spare_ranks = divmod(world_size, ranks_per_replica)
    if spare_ranks or record.get("dp", dp) != dp or world_size > _MAX_RANKS:
        return None

    engine = str(record.get("engine"))[:_MAX_ENGINE_NAME_LENGTH]
    return RankLayout(engine=engine, zero=record["zero"], dp=dp, **sizes)

"""Which rank is where. Every engine counts through TP first, then CP, then DP, then the pipeline's stages."""

import itertools
import math
from dataclasses import dataclass, fields
from typing import Any

#: The fastest first.
AXES = ("tp", "cp", "dp", "pp")
_MOST_RANKS = 2**20
_RANKS_PER_ROW = 16


@dataclass(frozen=True)
class Groups:
    """Those of one axis: each is the ranks that differ in nothing else."""

    axis: str
    size: int
    first: range
    #: The most that one of them is spread over.
    nodes: int


@dataclass(frozen=True)
class Strip:
    """Neighbouring ranks of a node."""

    node: int
    ranks: range
    #: By axis, each coordinate with how many ranks in a row have it.
    coordinates: dict[str, list[tuple[int, int]]]


@dataclass(frozen=True)
class Layout:
    engine: str
    zero: int
    nodes: int
    devices_per_node: int
    dp: int
    tp: int
    pp: int
    cp: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices_per_node

    @property
    def axes(self) -> list[str]:
        """Those that split anything, the slowest first."""
        return [axis for axis in reversed(AXES) if self.size(axis) > 1]

    def __str__(self) -> str:
        sizes = [f"{axis} {self.size(axis)}" for axis in ("dp", "tp", "pp", "cp") if axis in self.axes]
        return ", ".join([self.engine, *(sizes or ["one device"]), f"zero {self.zero}"])

    def size(self, axis: str) -> int:
        return int(getattr(self, axis))

    def coordinate(self, rank: int, axis: str) -> int:
        return rank // self._stride(axis) % self.size(axis)

    def groups(self, axis: str) -> Groups:
        stride, size = self._stride(axis), self.size(axis)
        starts = (rank for rank in range(self.ranks) if rank // stride % size == 0)
        spread = max(len({(start + n * stride) // self.devices_per_node for n in range(size)}) for start in starts)
        return Groups(axis, size, range(0, size * stride, stride), spread)

    def strips(self, most_ranks: int) -> list[Strip]:
        """From rank 0 on, until they hold `most_ranks`."""
        strips: list[Strip] = []
        for node in range(self.nodes):
            own = range(node * self.devices_per_node, (node + 1) * self.devices_per_node)
            for offset in range(0, len(own), _RANKS_PER_ROW):
                ranks = own[offset : offset + _RANKS_PER_ROW]
                if ranks[0] >= most_ranks:
                    return strips
                strips.append(Strip(node, ranks, {axis: self._stretches(ranks, axis) for axis in self.axes}))
        return strips

    def _stretches(self, ranks: range, axis: str) -> list[tuple[int, int]]:
        coordinates = (self.coordinate(rank, axis) for rank in ranks)
        return [(coordinate, len(list(same))) for coordinate, same in itertools.groupby(coordinates)]

    def _stride(self, axis: str) -> int:
        return math.prod(map(self.size, AXES[: AXES.index(axis)]))


def parse_layout(stated: object) -> Layout | None:
    """None unless it adds up. `dp` may be left out."""
    if not isinstance(stated, dict):
        return None
    sizes: dict[str, Any] = {field.name: stated.get(field.name) for field in fields(Layout)[2:] if field.name != "dp"}
    if not all(type(size) is int and size > 0 for size in sizes.values()) or type(stated.get("zero")) is not int:
        return None
    ranks = sizes["nodes"] * sizes["devices_per_node"]
    dp, rest = divmod(ranks, sizes["tp"] * sizes["cp"] * sizes["pp"])
    if rest or stated.get("dp", dp) != dp or ranks > _MOST_RANKS:
        return None
    return Layout(str(stated.get("engine"))[:40], stated["zero"], dp=dp, **sizes)

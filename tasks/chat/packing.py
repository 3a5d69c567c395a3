"""Packs whole conversations into samples of at most `data.seq_len` tokens, for `data.packing`.

The method is best-fit decreasing, on a window of consecutive rows at a time, so that time is linear in the rows and
memory is bounded. The packs depend only on the rows' lengths and on `seq_len`, and are the same in every epoch.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from xbackend.data.cache import cache_key
from xbackend.data.samples import Dataset, Values
from xbackend.files.atomic import atomic_write

from .rows.store import StoredRows, join_samples, map_array

#: Changing this changes the packs, and so the samples of a resumed run.
_WINDOW_ROWS = 8192
_INDEX_DTYPE = np.dtype("<i8")


@dataclass(frozen=True)
class Packs:
    """The two files that say which rows each pack has."""

    #: The numbers of the rows, pack after pack.
    members: Path
    #: For each pack, the position in `members` at which it ends.
    ends: Path


def pack_lengths(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the indexes of `lengths` into packs whose lengths sum to at most `capacity`.

    Each, from the longest down, goes into the pack that it fills best. For example, the lengths `[3, 8, 5, 2]` with a
    capacity of 10 give `[[0, 2], [1, 3]]`. Indexes and packs are returned in their original order.
    """
    packs: list[list[int]] = []
    # Each pack's free room, with the pack's number, in ascending order.
    rooms: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        position = bisect.bisect_left(rooms, (lengths[index], 0))
        if position < len(rooms):
            room, number = rooms.pop(position)
        else:
            room = capacity
            number = len(packs)
            packs.append([])
        packs[number].append(index)
        bisect.insort(rooms, (room - lengths[index], number))
    return sorted(sorted(pack) for pack in packs)


def write_packs(stored: StoredRows, row_count: int, seq_len: int) -> Packs:
    """Pack the first `row_count` rows, unless the cache has their packs already."""
    prefix = stored.prefix.with_name(cache_key(stored.records.name, row_count, seq_len, _WINDOW_ROWS))
    packs = Packs(members=prefix.with_suffix(".members"), ends=prefix.with_suffix(".ends"))
    if _are_complete(packs, row_count):
        return packs

    with (
        atomic_write(packs.members) as members_path,
        atomic_write(packs.ends) as ends_path,
        members_path.open("wb") as members_file,
        ends_path.open("wb") as ends_file,
    ):
        for window, records in enumerate(stored.read_records(stop=row_count, window_rows=_WINDOW_ROWS)):
            start = window * _WINDOW_ROWS
            # A conversation's last token is only a label, and takes no room.
            lengths = records["first_length"] - 1
            window_packs = pack_lengths(lengths.tolist(), seq_len)
            members = start + np.concatenate(window_packs)
            ends = start + np.cumsum([len(pack) for pack in window_packs])
            members_file.write(members.astype(_INDEX_DTYPE).tobytes())
            ends_file.write(ends.astype(_INDEX_DTYPE).tobytes())
    return packs


def _are_complete(packs: Packs, row_count: int) -> bool:
    try:
        ends = map_array(packs.ends, _INDEX_DTYPE)
        members = map_array(packs.members, _INDEX_DTYPE)
    except (FileNotFoundError, ValueError):
        return False
    return len(members) == row_count and len(ends) > 0 and bool(ends[-1] == row_count)


class PackedSamples:
    """A data set whose samples are packs of the conversations in `rows`."""

    def __init__(self, rows: Dataset, packs: Packs) -> None:
        self._rows = rows
        self._members = map_array(packs.members, _INDEX_DTYPE)
        self._ends = map_array(packs.ends, _INDEX_DTYPE)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Values:
        return join_samples([self._rows[row] for row in self._list_rows(index)])

    def origin(self, index: int) -> str:
        return " and ".join(self._rows.origin(row) for row in self._list_rows(index))

    def _list_rows(self, index: int) -> list[int]:
        start = self._ends[index - 1] if index > 0 else 0
        rows: list[int] = self._members[start : self._ends[index]].tolist()
        return rows

"""Opens the encoded rows of the token cache as memory-mapped arrays, and makes samples of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from xbackend.data.corpus.rows import format_row_location
from xbackend.data.samples import Dataset, Values

#: The label of a token that is not predicted, as in PyTorch's cross-entropy.
NO_LABEL = -100
TOKEN_DTYPE = np.dtype("<u4")
#: One row: where its tokens start, how many each side has, how many are labels, and the file and line that it is from.
#: A conversation has no second side, so that length is 0.
ROW_RECORD = np.dtype(
    [
        ("start", "<i8"),
        ("first_length", "<i4"),
        ("second_length", "<i4"),
        ("labels", "<i4"),
        ("file", "<i4"),
        ("line", "<i8"),
    ]
)
_RECORDS_IN_MEMORY = 1 << 16


class StoreFiles(NamedTuple):
    tokens: Path
    labels: Path
    rows: Path


def list_store_files(prefix: Path) -> StoreFiles:
    return StoreFiles(prefix.with_suffix(".tokens"), prefix.with_suffix(".labels"), prefix.with_suffix(".rows"))


def map_array(path: Path, dtype: DTypeLike) -> NDArray[Any]:
    """Return a file's content as a read-only array, which is read from the disk only where it is used."""
    if path.stat().st_size == 0:
        return np.empty(0, dtype)  # An empty file cannot be mapped.
    return np.memmap(path, dtype, mode="r").view(np.ndarray)


@dataclass(frozen=True)
class DataFile:
    """What messages need to know of a file of rows."""

    name: str
    format: str


@dataclass(frozen=True)
class StoredRows:
    """The encoded rows of one split of one path. This is sent to the workers, and holds only paths."""

    prefix: Path
    #: The `ROW_RECORD`s of the rows that are used. It lacks the training rows that are also held out.
    records: Path
    #: The data files, by the number that a record has.
    files: tuple[DataFile, ...]

    def count_rows(self) -> int:
        return self.records.stat().st_size // ROW_RECORD.itemsize

    def read_records(
        self, *, stop: int | None = None, window_rows: int = _RECORDS_IN_MEMORY
    ) -> Iterator[NDArray[np.void]]:
        """Yield the records of the rows before `stop`, or of all rows, with one window of them in memory at a time."""
        if stop is None:
            stop = self.count_rows()
        with self.records.open("rb") as file:
            for start in range(0, stop, window_rows):
                yield np.fromfile(file, ROW_RECORD, count=min(window_rows, stop - start))


class RowSamples:
    """A range of the stored rows, each of which is one sample with a document for each side."""

    def __init__(self, stored: StoredRows, row_numbers: range) -> None:
        files = list_store_files(stored.prefix)
        self._tokens = map_array(files.tokens, TOKEN_DTYPE)
        self._is_label = map_array(files.labels, np.bool_)
        self._records = map_array(stored.records, ROW_RECORD)[row_numbers.start : row_numbers.stop]
        self._files = stored.files

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Values:
        """Return `tokens`, the `labels` that follow them, and `document_lengths`."""
        record = self._records[index]
        start = int(record["start"])
        sides = [self._read_side(start, int(record["first_length"]))]
        if record["second_length"]:
            sides.append(self._read_side(start + int(record["first_length"]), int(record["second_length"])))
        return join_samples(sides)

    def origin(self, index: int) -> str:
        record = self._records[index]
        file = self._files[record["file"]]
        return format_row_location(file.name, file.format, int(record["line"]))

    def _read_side(self, start: int, length: int) -> Values:
        window = self._tokens[start : start + length].astype(np.int64)
        labels = np.where(self._is_label[start + 1 : start + length], window[1:], NO_LABEL)
        return {"tokens": window[:-1], "labels": labels, "document_lengths": np.array([length - 1], np.int64)}


@dataclass(frozen=True)
class NumberedSamples:
    """A data set whose samples also have an `index`: their own number, counted from `first_index`.

    A position beyond the end starts again at the first sample, as the last batch of an evaluation may need.
    """

    dataset: Dataset
    first_index: int = 0

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, position: int) -> Values:
        number = position % len(self)
        return {**self.dataset[number], "index": np.array(self.first_index + number, np.int64)}

    def origin(self, position: int) -> str:
        return self.dataset.origin(position % len(self))


def join_samples(samples: Sequence[Values]) -> Values:
    """Return one sample that has the documents of all the `samples`."""
    return {name: np.concatenate([sample[name] for sample in samples]) for name in samples[0]}

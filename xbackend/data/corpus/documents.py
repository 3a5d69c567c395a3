"""Reading the documents of a data file, whatever its format."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.data.corpus.compression import reading
from xbackend.data.corpus.formats import FORMAT_ENDINGS, Format, csv_header, ending, format_of, starts_with_key
from xbackend.data.corpus.json_records import is_description, json_passages
from xbackend.data.corpus.passages import Passage
from xbackend.data.corpus.plain_text import text_passages
from xbackend.data.split_names import TRAIN, split_named
from xbackend.errors import InputError

_SPLIT_COLUMNS = ("split", "Split", "SPLIT", "set", "Set", "partition", "Partition")


@dataclass(frozen=True)
class Reader:
    """The keys of `[data]` that say how files become documents."""

    text_key: str
    encoding: str
    text_part_characters: int | None
    named_splits: bool = True
    #: As `data.file_rules = 1` asks.
    goes_by_ending: bool = False

    def format_of(self, path: Path) -> Format:
        if self.goes_by_ending and FORMAT_ENDINGS.get(ending(path)) is Format.TEXT:
            return Format.TEXT
        return format_of(path, self.text_key, self.encoding)

    def passages(self, path: Path, scratch: Path) -> Iterator[Passage]:
        form = self.format_of(path)
        if form is Format.TEXT:
            return text_passages(path, self.encoding, self.text_part_characters)
        if form is Format.JSON:
            return json_passages(path, self.text_key, self.encoding)
        with reading(path):
            from xbackend.data.corpus.tables import Column, table_passages
        return table_passages(Column(path, self.text_key, self.encoding), form, scratch)

    def require_one_split(self, path: Path, scratch: Path) -> None:
        """A file is trained on whole, so none of its rows may be marked as held out while others are for training."""
        if self.goes_by_ending or not self.named_splits or self.format_of(path) is Format.TEXT:
            return
        for column in _SPLIT_COLUMNS:
            self._require_one_split_in(column, path, scratch)

    def _require_one_split_in(self, column: str, path: Path, scratch: Path) -> None:
        labels = replace(self, text_key=column)
        if labels.lacks_text_key(path):
            return
        splits = set()
        split_of = functools.lru_cache(split_named)
        # A file without such a column has one split. One that cannot be read is refused when its text is.
        with contextlib.suppress(InputError):
            for passage in labels.passages(path, scratch):
                splits.add(split_of(passage.text))
        if TRAIN in splits and splits - {TRAIN, None}:
            raise InputError(
                f"{path}: the column {column!r} gives some rows to training and holds others out. "
                "Write a file for each split, or set data.named_splits = false to train on every row."
            )

    def is_description(self, path: Path) -> bool:
        return is_description(path, self.text_key, self.encoding)

    def lacks_text_key(self, path: Path) -> bool:
        """Whether this is a JSON or CSV file whose records have no text."""
        form = self.format_of(path)
        if form is Format.CSV:
            _, names = csv_header(path, self.text_key, self.encoding)
            return self.text_key not in names
        return form is Format.JSON and not starts_with_key(path, self.text_key, self.encoding)

"""Reads the documents of a data file by dispatching to the reader for its format.

A plain text file is one document. In JSON, CSV, Parquet and Arrow files, each record or row is one. Documents are
yielded as `Passage`s, which are pieces of bounded length, so that a huge document is never in memory whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.corpus.compression import translate_read_errors
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.formats import detect_format, first_records_have_key
from xbackend.data.corpus.json_columns import read_json_column_values
from xbackend.data.corpus.json_metadata import is_json_metadata
from xbackend.data.corpus.json_records import read_json_passages
from xbackend.data.corpus.passages import Passage
from xbackend.data.corpus.plain_text import read_text_passages
from xbackend.data.corpus.previews import read_csv_header
from xbackend.data.corpus.python_literals import decode_python_literals
from xbackend.data.corpus.split_columns import ColumnValue, require_one_split


@dataclass(frozen=True)
class Reader:
    """Turns files into documents. The fields are the job's `[data]` keys of the same names.

    The `repr` of a reader is part of the token cache's key, so changing a field invalidates cached tokens.
    """

    #: The JSON key or the column that contains the text.
    text_key: str
    encoding: str
    #: If set, a text file is tokenized in separate parts of about this length. If None, it is tokenized as one text.
    text_part_characters: int | None
    #: Whether file names, split lists and columns may assign splits.
    named_splits: bool = True

    def detect_format(self, path: Path) -> Format:
        return detect_format(path, self.text_key, self.encoding)

    def read_passages(self, path: Path, scratch: Path) -> Iterator[Passage]:
        """Yield the text of the file's documents. Temporary files go in the folder `scratch`."""
        file_format = self.detect_format(path)
        passages = self.read_raw_passages(path, file_format, scratch)
        if file_format is Format.TEXT:
            return passages
        if file_format is Format.CSV:
            passages = _blank_sql_nulls(passages)
        return decode_python_literals(passages, path, self.encoding, is_csv=file_format is Format.CSV)

    def read_raw_passages(self, path: Path, file_format: Format, scratch: Path) -> Iterator[Passage]:
        """Like `read_passages`, but text that is stored as a Python bytes literal, such as `b'abc'`, is not decoded."""
        if file_format is Format.TEXT:
            return read_text_passages(path, self.encoding, self.text_part_characters)
        if file_format is Format.JSON:
            return read_json_passages(path, self.text_key, self.encoding)

        with translate_read_errors(path):  # pyarrow is slow to import, and only tables need it.
            from xbackend.data.corpus.tables import Table
        return Table(path, file_format, self.text_key, self.encoding, scratch).read_passages()

    def require_one_split(self, paths: Sequence[Path], scratch: Path) -> None:
        """Raise InputError if a column of these files, such as `split`, contains both training and held-out rows."""
        if self.named_splits:
            require_one_split({path: self._read_column_values(path, scratch) for path in paths})

    def _read_column_values(self, path: Path, scratch: Path) -> Iterator[ColumnValue]:
        """Yield the values of the file's columns other than the text. A plain text file has none."""
        file_format = self.detect_format(path)
        if file_format is Format.JSON:
            yield from read_json_column_values(path, self.text_key, self.encoding)
        elif file_format is not Format.TEXT:
            with translate_read_errors(path):
                from xbackend.data.corpus.tables import Table
            yield from Table(path, file_format, self.text_key, self.encoding, scratch).read_column_values()

    def is_json_metadata(self, path: Path) -> bool:
        """Whether the file is one JSON value without documents, such as a data set's statistics."""
        return is_json_metadata(path, self.text_key, self.encoding)

    def is_missing_text_key(self, path: Path) -> bool:
        """Whether the file is JSON or CSV, and its first records do not have `text_key`."""
        file_format = self.detect_format(path)
        if file_format is Format.CSV:
            header = read_csv_header(path, self.text_key, self.encoding)
            return self.text_key not in header.names
        if file_format is Format.JSON:
            return not first_records_have_key(path, self.text_key, self.encoding)
        return False


def _blank_sql_nulls(passages: Iterator[Passage]) -> Iterator[Passage]:
    r"""Empty the records whose whole text is `\N`, which is how MySQL and PostgreSQL export a null."""
    for passage in passages:
        if passage == Passage(r"\N"):
            yield Passage("")
        else:
            yield passage

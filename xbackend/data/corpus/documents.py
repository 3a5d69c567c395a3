"""Reading the documents of a data file, whatever its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.corpus.compression import naming_read_errors
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.formats import detect_format, first_records_have_key, read_csv_header
from xbackend.data.corpus.json_records import is_json_description, json_labels, json_passages
from xbackend.data.corpus.passages import Passage
from xbackend.data.corpus.plain_text import text_passages
from xbackend.data.corpus.python_literals import undo_python_literals
from xbackend.data.corpus.split_columns import Label, require_one_split


@dataclass(frozen=True)
class Reader:
    """Turns files into documents. The fields are the job's `[data]` keys of the same names."""

    text_key: str
    encoding: str
    text_part_characters: int | None
    named_splits: bool = True

    def detect_format(self, path: Path) -> Format:
        return detect_format(path, self.text_key, self.encoding)

    def passages(self, path: Path, scratch: Path) -> Iterator[Passage]:
        """Yield the text of the file's documents. Temporary files go in the folder `scratch`."""
        file_format = self.detect_format(path)
        passages = self.stored_passages(path, file_format, scratch)
        if file_format is Format.TEXT:
            return passages
        return undo_python_literals(passages, path, self.encoding, is_csv=file_format is Format.CSV)

    def stored_passages(self, path: Path, file_format: Format, scratch: Path) -> Iterator[Passage]:
        """Yield the text of the file's documents as it is stored, with no Python literals undone."""
        if file_format is Format.TEXT:
            return text_passages(path, self.encoding, self.text_part_characters)
        if file_format is Format.JSON:
            return json_passages(path, self.text_key, self.encoding)

        with naming_read_errors(path):  # pyarrow is slow to import, and only tables need it.
            from xbackend.data.corpus.tables import Table
        return Table(path, file_format, self.text_key, self.encoding, scratch).passages()

    def require_one_split(self, paths: Sequence[Path], scratch: Path) -> None:
        """Raise InputError if a column of these files labels some rows for training and others as held out."""
        if self.named_splits:
            require_one_split({path: self._split_labels(path, scratch) for path in paths})

    def _split_labels(self, path: Path, scratch: Path) -> Iterator[Label]:
        file_format = self.detect_format(path)
        if file_format is Format.JSON:
            yield from json_labels(path, self.text_key, self.encoding)
        elif file_format is not Format.TEXT:
            with naming_read_errors(path):
                from xbackend.data.corpus.tables import Table
            yield from Table(path, file_format, self.text_key, self.encoding, scratch).labels()

    def is_json_description(self, path: Path) -> bool:
        """Whether the file is one JSON value without documents, such as a data set's statistics."""
        return is_json_description(path, self.text_key, self.encoding)

    def lacks_text_key(self, path: Path) -> bool:
        """Whether the file is JSON or CSV, and its first records do not have `text_key`."""
        file_format = self.detect_format(path)
        if file_format is Format.CSV:
            header = read_csv_header(path, self.text_key, self.encoding)
            return self.text_key not in header.names
        if file_format is Format.JSON:
            return not first_records_have_key(path, self.text_key, self.encoding)
        return False

"""Reading the documents of a data file, whatever its format."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.corpus.compression import reading
from xbackend.data.corpus.formats import Format, csv_header, format_of, starts_with_key
from xbackend.data.corpus.json_records import is_description, json_passages
from xbackend.data.corpus.passages import Passage
from xbackend.data.corpus.plain_text import text_passages


@dataclass(frozen=True)
class Reader:
    """The keys of `[data]` that say how files become documents."""

    text_key: str
    encoding: str
    text_part_characters: int | None

    def format_of(self, path: Path) -> Format:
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

    def is_description(self, path: Path) -> bool:
        return is_description(path, self.text_key, self.encoding)

    def lacks_text_key(self, path: Path) -> bool:
        """Whether this is a JSON or CSV file whose records have no text."""
        form = self.format_of(path)
        if form is Format.CSV:
            _, names = csv_header(path, self.text_key, self.encoding)
            return self.text_key not in names
        return form is Format.JSON and not starts_with_key(path, self.text_key, self.encoding)

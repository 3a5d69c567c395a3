"""Reads the columns of Parquet, Arrow and CSV files with pyarrow, a few rows at a time."""

import codecs
import contextlib
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet

from xbackend.data.corpus.compression import detect_codec, read_chunks, temporary_file
from xbackend.data.corpus.csv_files import read_csv_column
from xbackend.data.corpus.file_names import CHAT_ROWS_ADVICE, Format
from xbackend.data.corpus.passages import PASSAGE_CHARACTERS, Passage, cut_into_passages
from xbackend.data.corpus.previews import read_csv_header, read_first_rows
from xbackend.data.corpus.split_columns import ColumnValue, is_split_column
from xbackend.errors import InputError, suggest
from xbackend.files.text import decode_chunks

_BATCH_BYTES = 1 << 20
#: Batches are also limited by rows, since a row group states only its total size, and long rows may be adjacent.
_BATCH_ROWS = 64
_MAX_CAUSE_CHARACTERS = 200
_ARROW_FILE_SIGNATURE = b"ARROW1"
_STRING_TYPES = (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view())
_TEXT_TYPES = (*_STRING_TYPES, pyarrow.null())
_BINARY_TYPES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


@dataclass(frozen=True)
class Table:
    """A Parquet, Arrow or CSV file in which each row is a document."""

    path: Path
    file_format: Format
    text_key: str
    encoding: str
    #: The folder for a decompressed or re-encoded copy, which is made if pyarrow cannot read the file directly.
    scratch: Path

    def read_passages(self) -> Iterator[Passage]:
        """Yield the text of each row, from the column `text_key`."""
        # A CSV file that was concatenated from several repeats the header row.
        repeated_header = Passage(self.text_key) if self.file_format is Format.CSV else None
        with self._translate_errors():
            for array in self._read_arrays(self.text_key):
                for passage in self._decode_cells(array):
                    if passage != repeated_header:
                        yield passage

    def read_records(self) -> Iterator[dict[str, object]]:
        """Yield each row of a Parquet or Arrow file, with all of its columns."""
        with self._translate_errors():
            for batch in self._read_batches(column=None):
                yield from batch.to_pylist()

    def read_column_names(self) -> list[str]:
        """Return the columns of a Parquet or Arrow file, from its schema."""
        with self._translate_errors():
            return list(self._read_schema().names)

    def read_column_values(self) -> Iterator[ColumnValue]:
        """Yield the values of every column that might assign rows to splits, including nested fields.

        A column is abandoned after the first value that proves it does not, such as `sports` in a column `topic`.
        Repeated values may be omitted.
        """
        with self._translate_errors():
            for keys in self._find_candidate_columns():
                if keys == [self.text_key]:
                    continue
                for cell in self._read_values_of_column(keys):
                    yield cell
                    if cell.rules_out_column:
                        break

    def _read_values_of_column(self, keys: Sequence[str]) -> Iterator[ColumnValue]:
        """Yield the non-empty values of the column at the path `keys`, such as `["meta", "split"]`."""
        name = ".".join(keys)
        if self.file_format is Format.CSV and not is_split_column(name):
            # pyarrow needs a copy of the whole file, and the first rows rule most columns out without one.
            header = read_csv_header(self.path, self.text_key, self.encoding)
            if header.names.count(name) > 1:
                return
            position = header.names.index(name)
            first_values = [row[position] for row in read_first_rows(self.path, header, self.encoding)]
            if not any(first_values):
                return
            yield from (ColumnValue(name, value) for value in first_values if value)

        for array in self._read_arrays(keys[0]):
            for value in _distinct_values(array, inner_keys=keys[1:]):
                yield ColumnValue(name, value)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn pyarrow's errors into an InputError that names the file."""
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            first_line = str(error).strip().partition("\n")[0]
            cause = first_line[:_MAX_CAUSE_CHARACTERS].rstrip(".")
            raise InputError(
                f"{self.path} cannot be read as {self.file_format}: {cause}. Repair it, or copy it again."
            ) from None

    @contextlib.contextmanager
    def _open_decompressed(self) -> Iterator[Path]:
        """Yield the path of the uncompressed data: the file itself, or a temporary copy if it is compressed."""
        if detect_codec(self.path) is None:
            yield self.path
            return
        with temporary_file(read_chunks(self.path), self.scratch) as copy:
            yield copy

    def _find_candidate_columns(self) -> list[list[str]]:
        """Return the path of each column that might assign splits: `["split"]`, or `["meta", "split"]` if nested."""
        if self.file_format is Format.CSV:
            header = read_csv_header(self.path, self.text_key, self.encoding)
            return [[name] for name in header.names]

        schema = self._read_schema()
        return [keys for keys in _find_candidate_fields(schema) if schema.names.count(keys[0]) == 1]

    def _read_schema(self) -> pyarrow.Schema:
        with self._open_decompressed() as path, path.open("rb") as file:
            if self.file_format is Format.PARQUET:
                return pyarrow.parquet.read_schema(file)
            return _open_arrow(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).schema

    def _read_arrays(self, column: str) -> Iterator[pyarrow.Array]:
        """Yield the cells of a column, a few rows at a time."""
        if self.file_format is Format.CSV:
            header = read_csv_header(self.path, self.text_key, self.encoding)
            if header.names:
                self._require_column(column, header.names)
                yield from read_csv_column(
                    self.path, header, column=column, encoding=self.encoding, scratch=self.scratch
                )
            return

        for batch in self._read_batches(column):
            yield batch.column(column)

    def _read_batches(self, column: str | None) -> Iterator[pyarrow.RecordBatch]:
        """Yield a Parquet or Arrow file a few rows at a time: one column of it, or with None all of them."""
        with self._open_decompressed() as path:
            if self.file_format is Format.PARQUET:
                yield from self._read_parquet_batches(path, column)
            else:
                yield from self._read_arrow_batches(path, column)

    def _read_parquet_batches(self, path: Path, column: str | None) -> Iterator[pyarrow.RecordBatch]:
        """Yield batches of about `_BATCH_BYTES`, and of at most `_BATCH_ROWS` rows."""
        # With a buffer and no reading ahead, pyarrow holds a page at a time, not a row group.
        options = {"buffer_size": _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
        with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, **options) as file:
            columns = None
            if column is not None:
                self._require_column(column, file.schema_arrow.names)
                columns = [column]
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows_that_fit = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
                batch_size = min(max(rows_that_fit, 1), _BATCH_ROWS)
                yield from file.iter_batches(batch_size, row_groups=[number], columns=columns, use_threads=False)

    def _read_arrow_batches(self, path: Path, column: str | None) -> Iterator[pyarrow.RecordBatch]:
        """Yield a memory-mapped Arrow file in validated slices of at most `_BATCH_ROWS` rows."""
        # Unlike pyarrow's memory map, Python's has `madvise`, which releases the pages that have been read.
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader = _open_arrow(mapped)
        if column is not None:
            self._require_column(column, reader.schema.names)

        batches = reader
        if isinstance(reader, pyarrow.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            selected = batch if column is None else batch.select([column])
            for start in range(0, len(selected), _BATCH_ROWS):
                rows = selected.slice(start, _BATCH_ROWS)
                # pyarrow trusts a file's offsets, and would read wherever damaged ones point.
                rows.validate(full=True)
                yield rows
                mapped.madvise(mmap.MADV_DONTNEED)

    def _require_column(self, column: str, names: Sequence[str]) -> None:
        """Raise InputError unless `column` occurs exactly once in `names`."""
        if column not in names:
            advice = suggest(column, filter(None, names))
            advice += f" {CHAT_ROWS_ADVICE}"
            if self.file_format is Format.CSV and len(list(filter(None, names))) == 1:
                advice += " If the first line is a title, delete the lines above the header."
            raise InputError(f"{self.path}: no column {column!r}. Set data.text_key. {advice}")
        if names.count(column) > 1:
            raise InputError(f"{self.path} has several columns called {column!r}. Rename all but one.")

    def _decode_cells(self, array: pyarrow.Array) -> Iterator[Passage]:
        """Yield the text of each cell, without ever holding a long one as a single Python string."""
        if pyarrow.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        is_binary = array.type in _BINARY_TYPES
        if not is_binary and array.type not in _TEXT_TYPES:
            raise InputError(f"{self.path}: the column {self.text_key!r} holds {array.type}, but must hold text.")

        for cell in array:
            if not cell.is_valid:
                yield Passage("")
            elif is_binary:
                yield from cut_into_passages(decode_chunks(_read_cell_chunks(cell), self.path, self.encoding))
            else:
                # Arrow's strings are UTF-8 by definition, and a U+FEFF in one is text.
                yield from cut_into_passages(codecs.iterdecode(_read_cell_chunks(cell), "utf-8"))


def _open_arrow(mapped: mmap.mmap) -> pyarrow.ipc.RecordBatchFileReader | pyarrow.ipc.RecordBatchStreamReader:
    """Open either of Arrow's two IPC formats: the random-access file format or the streaming format."""
    buffer = pyarrow.py_buffer(mapped)
    if mapped[: len(_ARROW_FILE_SIGNATURE)] == _ARROW_FILE_SIGNATURE:
        return pyarrow.ipc.open_file(buffer)
    return pyarrow.ipc.open_stream(buffer)


def _find_candidate_fields(fields: Iterable[pyarrow.Field]) -> Iterator[list[str]]:
    """Yield the path of each leaf field that is a string, is dictionary-encoded, or is named like a split column."""
    for field in fields:
        if pyarrow.types.is_struct(field.type):
            for inner_keys in _find_candidate_fields(field.type):
                yield [field.name, *inner_keys]
        elif is_split_column(field.name) or field.type in _STRING_TYPES or pyarrow.types.is_dictionary(field.type):
            yield [field.name]


def _distinct_values(array: pyarrow.Array, inner_keys: Sequence[str]) -> list[str]:
    """Return, as text and without repeats, the values that `inner_keys` lead to in an array of nested structs."""
    for key in inner_keys:
        array = array.flatten()[array.type.get_field_index(key)]
    values = [str(value) for value in array.to_pylist() if value not in (None, "")]
    return list(dict.fromkeys(values))


def _read_cell_chunks(cell: pyarrow.Scalar) -> Iterator[bytes]:
    """Yield the raw bytes of a string or binary cell in chunks."""
    content = memoryview(cell.as_buffer())
    for start in range(0, len(content), PASSAGE_CHARACTERS):
        yield content[start : start + PASSAGE_CHARACTERS].tobytes()

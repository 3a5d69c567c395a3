"""Reading one column of Parquet, Arrow and CSV files with pyarrow, a few rows at a time."""

import codecs
import contextlib
import mmap
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.csv
import pyarrow.parquet

from xbackend.data.corpus.compression import codec_of, read_chunks
from xbackend.data.corpus.formats import Format, csv_header
from xbackend.data.corpus.passages import PASSAGE_CHARACTERS, Passage, passages_of
from xbackend.data.corpus.plain_text import read_text
from xbackend.errors import InputError, suggest
from xbackend.files.text import decoded_chunks

_BATCH_BYTES = 1 << 20
#: A row group states only its total size, and its long rows may lie together.
_BATCH_ROWS = 64
_QUOTES = re.compile(b'"+')
_TEXT_TYPES = (pyarrow.string(), pyarrow.large_string(), pyarrow.string_view(), pyarrow.null())
_BINARY_TYPES = (pyarrow.binary(), pyarrow.large_binary(), pyarrow.binary_view())


@dataclass(frozen=True)
class Column:
    """The column of a user's file that has the text."""

    path: Path
    name: str
    encoding: str

    def require_in(self, names: Sequence[str]) -> None:
        if self.name not in names:
            choice = suggest(self.name, filter(None, names))
            raise InputError(f"{self.path}: no column {self.name!r}. Set data.text_key. {choice}")
        if names.count(self.name) > 1:
            raise InputError(f"{self.path} has several columns called {self.name!r}. Rename all but one.")


def table_passages(column: Column, form: Format, scratch: Path) -> Iterator[Passage]:
    """A row is a document. What pyarrow cannot read as it lies is first written to a file in `scratch`."""
    read = {Format.PARQUET: _parquet_arrays, Format.ARROW: _arrow_arrays, Format.CSV: _csv_arrays}[form]
    with contextlib.ExitStack() as stack:
        readable = column.path
        if form is Format.CSV:
            as_utf8 = (text.encode() for text in read_text(column.path, column.encoding))
            readable = stack.enter_context(_written(as_utf8, scratch))
        elif codec_of(column.path):
            readable = stack.enter_context(_written(read_chunks(column.path), scratch))
        try:
            for array in read(readable, column):
                for passage in _passages(array, column):
                    # Files that were joined with cat have a header each.
                    if form is not Format.CSV or passage != Passage(column.name):
                        yield passage
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise InputError(f"{column.path} cannot be read as {form}: {cause}. Mend it, or copy it again.") from None


@contextlib.contextmanager
def _written(chunks: Iterable[bytes], folder: Path) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
        file.writelines(chunks)
        file.flush()
        yield Path(file.name)


def _passages(array: pyarrow.Array, column: Column) -> Iterator[Passage]:
    if pyarrow.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.type not in (*_TEXT_TYPES, *_BINARY_TYPES):
        raise InputError(f"{column.path}: the column {column.name!r} holds {array.type}, but must hold text.")
    is_binary = array.type in _BINARY_TYPES
    for cell in array:
        if not cell.is_valid:
            yield Passage("")
            continue
        content = memoryview(cell.as_buffer())
        starts = range(0, len(content), PASSAGE_CHARACTERS)
        chunks = (content[start : start + PASSAGE_CHARACTERS].tobytes() for start in starts)
        if is_binary:
            yield from passages_of(decoded_chunks(chunks, column.path, column.encoding))
        else:  # Arrow's strings are UTF-8 by definition, and a U+FEFF in one is text.
            yield from passages_of(codecs.iterdecode(chunks, "utf-8"))


def _parquet_arrays(readable: Path, column: Column) -> Iterator[pyarrow.Array]:
    # With a buffer and no reading ahead, pyarrow holds a page at a time, not a row group.
    options = {"buffer_size": _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
    with readable.open("rb") as stream, pyarrow.parquet.ParquetFile(stream, **options) as file:
        column.require_in(file.schema_arrow.names)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            batch_size = min(max(rows, 1), _BATCH_ROWS)
            for batch in file.iter_batches(batch_size, row_groups=[number], columns=[column.name], use_threads=False):
                yield batch.column(column.name)


def _arrow_arrays(readable: Path, column: Column) -> Iterator[pyarrow.Array]:
    # Unlike pyarrow's own, this map can give back the pages that have been read.
    with readable.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if mapped[:6] == b"ARROW1":
        reader = pyarrow.ipc.open_file(pyarrow.py_buffer(mapped))
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = pyarrow.ipc.open_stream(pyarrow.py_buffer(mapped))
        batches = iter(reader)
    column.require_in(reader.schema.names)
    for batch in batches:
        array = batch.column(column.name)
        for start in range(0, len(array), _BATCH_ROWS):
            rows = array.slice(start, _BATCH_ROWS)
            rows.validate(full=True)  # pyarrow trusts a file's offsets, and would read wherever damaged ones point.
            yield rows
            mapped.madvise(mmap.MADV_DONTNEED)


def _csv_arrays(readable: Path, column: Column) -> Iterator[pyarrow.Array]:
    delimiter, names = csv_header(column.path, column.name, column.encoding)
    if not names:
        return
    column.require_in(names)
    stray_line = _line_of_stray_quote(readable, delimiter)
    if stray_line and delimiter != "\t":
        raise InputError(
            f"{column.path}:{stray_line}: a quote opens this field, and none ends it. "
            "Put the whole field in quotes and double the quotes inside it, or copy the file again."
        )
    # Many tab-separated files have no quoting, so that their quotes are text.
    is_unquoted = stray_line or (delimiter == "\t" and _quotes_span_whole_rows(readable, len(names)))
    quote = False if is_unquoted else '"'
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, quote_char=quote, newlines_in_values=True, invalid_row_handler=_skip_if_blank
    )
    converting = pyarrow.csv.ConvertOptions(include_columns=[column.name], column_types={column.name: pyarrow.string()})
    block_size = _BATCH_BYTES // 4
    rows_given = 0
    while True:
        blocks = pyarrow.csv.ReadOptions(block_size=block_size, use_threads=False)
        rows_read = 0
        try:
            with pyarrow.csv.open_csv(pyarrow.OSFile(bytes(readable)), blocks, parsing, converting) as reader:
                for batch in reader:
                    yield batch.column(0).slice(min(max(rows_given - rows_read, 0), len(batch)))
                    rows_read += len(batch)
            return
        except pyarrow.ArrowInvalid as error:
            if "straddl" not in str(error):
                raise
        # A row must fit pyarrow's block, and one did not.
        block_size *= 4
        rows_given = max(rows_given, rows_read)


def _skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _quotes_span_whole_rows(readable: Path, columns: int) -> bool:
    """Whether a quote is left open on a line, though every line of this tab-separated file is a row by itself."""
    has_open_quote = False
    with readable.open("rb") as file:
        for line in file:
            if line.strip() and line.count(b"\t") != columns - 1:
                return False
            has_open_quote = has_open_quote or line.count(b'"') % 2 == 1
    return has_open_quote and columns > 1


def _line_of_stray_quote(readable: Path, delimiter: str) -> int | None:
    """Where a field opens with a quote and does not end with one. pyarrow would run such rows together in silence."""
    boundaries = f"{delimiter}\r\n".encode()
    opening = None
    with readable.open("rb") as file:
        for number, line in enumerate(file, 1):
            for run in _QUOTES.finditer(line):
                quotes = len(run[0])
                if opening is None:
                    if run.start() > 0 and line[run.start() - 1] not in boundaries:
                        continue
                    opening = number
                    quotes -= 1
                if quotes % 2:  # Within a field, two quotes stand for one.
                    if run.end() < len(line) and line[run.end()] not in boundaries:
                        return opening
                    opening = None
    return opening

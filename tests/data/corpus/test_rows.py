"""Whole rows, with their lines, from every format."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.data.corpora import write, zstd_bytes
from xbackend.data.corpus.rows import RowReader
from xbackend.errors import InputError

ROWS = [{"prompt": 'Say "a, b"', "completion": "a,\nb"}, {"prompt": "你好", "completion": "好"}]
JSON_LINES = "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in ROWS)


def read_rows(name, encoding="utf-8"):
    reader = RowReader("prompt", encoding, None, is_row=lambda columns: "prompt" in columns)
    return list(reader.read_rows(Path(name), scratch=Path()))


def csv_text(**options):
    output = io.StringIO()
    writer = csv.DictWriter(output, list(ROWS[0]), **options)
    writer.writeheader()
    writer.writerows(ROWS)
    return output.getvalue()


def table_bytes(write_table, rows=ROWS):
    sink = pyarrow.BufferOutputStream()
    write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


#: Each file's content, and the lines on which its two rows begin.
FILES = {
    "a.jsonl": (JSON_LINES, [1, 2]),
    "blank-lines.jsonl": ("\n" + JSON_LINES.replace("\n", "\r\n\r\n"), [2, 4]),
    "utf-16.jsonl": (JSON_LINES.encode("utf-16"), [1, 2]),
    "a.jsonl.gz": (gzip.compress(JSON_LINES.encode()), [1, 2]),
    "a.jsonl.zst": (zstd_bytes(JSON_LINES.encode()), [1, 2]),
    "json.txt": (json.dumps(ROWS, indent=1), [2, 6]),
    "array.json": (json.dumps(ROWS, indent=1), [2, 6]),
    "wrapped.json": (json.dumps({"tags": ["a"], "data": ROWS, "version": 1}), [1, 1]),
    "pandas.json": (json.dumps({key: {"0": ROWS[0][key], "1": ROWS[1][key]} for key in ROWS[0]}), [1, 1]),
    "a.csv": (csv_text(), [2, 4]),
    "excel.csv": ("\ufeffsep=;\r\n" + csv_text(delimiter=";").replace(",\nb", ",\r\nb") + ";\r\n", [3, 5]),
    "spaced.csv": ('prompt, completion\n"Say ""a, b""", "a,\nb"\n你好, 好\n', [2, 4]),
    "a.tsv": (csv_text(delimiter="\t"), [2, 4]),
    "csv.txt": (csv_text(delimiter=";"), [2, 4]),
    "a.parquet": (table_bytes(pyarrow.parquet.write_table), [1, 2]),
    "a.arrow": (table_bytes(pyarrow.feather.write_feather), [1, 2]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows(name):
    content, lines = FILES[name]
    write(name, content)
    rows = read_rows(name)
    assert [row.values for row in rows] == ROWS
    assert [row.line for row in rows] == lines


def test_a_stated_encoding_is_used():
    write("a.csv", csv_text().encode("gbk"))
    assert [row.values for row in read_rows("a.csv", "gbk")] == ROWS


def test_the_nulls_that_fill_a_tables_structs_are_removed():
    rows = [
        {"prompt": [{"role": "user", "content": "a"}, {"role": "assistant", "calls": [{"arguments": {"x": 1}}]}]},
        {"prompt": [{"role": "assistant", "calls": [{"arguments": {"y": "b"}}]}]},
    ]
    write("a.parquet", table_bytes(pyarrow.parquet.write_table, rows))
    assert [row.values for row in read_rows("a.parquet")] == rows


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_rows_and_lines_are_right_beyond_the_parsers_window(monkeypatch, is_wrapped):
    monkeypatch.setattr("xbackend.data.corpus.json_stream._WINDOW_CHARACTERS", 1 << 18)
    rows = [{"prompt": "a" * length, "completion": [number]} for number, length in enumerate([9, 1 << 21, 9, 9])]
    lines = [json.dumps(row) for row in rows]
    write("a.json", '{"data": [' + ",\n".join(lines) + "]}" if is_wrapped else "\n".join(lines))
    assert [(row.line, row.values) for row in read_rows("a.json")] == list(enumerate(rows, 1))


MALFORMED_FILES = {
    "cut.jsonl": (JSON_LINES + '{"prompt": "a", "compl', "cut.jsonl:3: not JSON"),
    "list.jsonl": (JSON_LINES + '["a", "b"]\n', "list.jsonl:3: expected a row"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}), "both 'train' and 'test' hold rows"),
    "held-out.json": (json.dumps({"test": ROWS}), "names held-out data"),
    "comma.csv": ("prompt,completion\na,b\nc,d, e\n", "comma.csv:3: this row has 3 field(s)"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', "quote.csv:2: a quote opens this field"),
    "twice.csv": ("prompt,prompt\na,b\n", "several columns called 'prompt'"),
    "prose.txt": ("Once upon a time.\n", "is plain text, and has no rows"),
}


@pytest.mark.parametrize("name", MALFORMED_FILES)
def test_a_malformed_file_is_refused(name):
    content, message = MALFORMED_FILES[name]
    write(name, content)
    with pytest.raises(InputError) as error:
        read_rows(name)
    assert message in str(error.value)

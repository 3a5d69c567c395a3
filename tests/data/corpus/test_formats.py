"""Every format gives its documents, and a file that cannot be read is an error."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re
from pathlib import Path

import datasets
import pyarrow
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.data.corpora import (
    LFS_POINTER,
    documents_in,
    jsonl_bytes,
    parquet_bytes,
    prepare,
    prepared_documents,
    refusal,
    write,
    write_documents,
    zip_bytes,
    zstd_bytes,
)
from xbackend.data.corpus import json_records, json_stream

TEXTS = ['she said "hi", twice\nand left', "山水; a\ttab 😀", "NA", "007"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
LINES = jsonl_bytes(TEXTS)


def csv_text(delimiter=",", documents=TEXTS):
    """Return the documents as Python's csv module writes them, after a column of numbers."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    writer.writerow(["id", "text"])
    writer.writerows(enumerate(documents))
    return buffer.getvalue()


def arrow_bytes(open_writer, column_type=None, **options):
    """Return `TEXTS` in two record batches, as an Arrow stream or file, whichever `open_writer` makes."""
    table = pyarrow.table({"text": pyarrow.array(TEXTS, column_type)})
    sink = pyarrow.BufferOutputStream()
    with open_writer(sink, table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=3)
    return sink.getvalue().to_pybytes()


#: The `datasets` library reads these files too. Each file of either table holds `TEXTS`.
STOCK_FILES = {
    "a.parquet": parquet_bytes(TEXTS, row_group_size=3),
    "a.arrow": arrow_bytes(pyarrow.ipc.new_stream),
    "file.arrow": arrow_bytes(pyarrow.ipc.new_file, pyarrow.large_string(), compression="zstd"),
    "a.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.zip": zip_bytes("inner/a.jsonl", LINES),
}
OTHER_FILES = {
    "a.csv": csv_text().encode("utf-8-sig"),
    "blank-lines.csv": csv_text() + "\r\n  \r\n",
    "semicolons.csv": csv_text(";").encode("utf-16"),
    "a.tsv.gz": gzip.compress(csv_text("\t").encode()),
    "a.jsonl.zst": zstd_bytes(LINES[:30]) + zstd_bytes(LINES[30:]),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.lz4": pyarrow.compress(LINES, "lz4", asbytes=True),
    "a.parquet.gzip": parquet_bytes(TEXTS, compression="gzip"),
    "a.parquet.gz": gzip.compress(parquet_bytes(TEXTS)),
    "categories.feather": arrow_bytes(pyarrow.ipc.new_file, pyarrow.dictionary(pyarrow.int8(), pyarrow.string())),
    "binary.parquet": parquet_bytes([text.encode() for text in TEXTS]),
    "indented.json": "".join(json.dumps(record, indent=1) for record in RECORDS),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in LINES.splitlines(keepends=True)),
    "part-00000": LINES,
    "part-00001.gz": gzip.compress(LINES),
    "000000_0": parquet_bytes(TEXTS),
    "part-00002": csv_text(),
    "a.jsonl.001": LINES,
    "records.txt": LINES,
    "packed.jsonl": gzip.compress(LINES),
}
ALL_FILES = STOCK_FILES | OTHER_FILES


@pytest.mark.parametrize("name", ALL_FILES)
def test_a_file_gives_its_records_alone_and_in_a_folder(xb, name):
    write(f"corpus/{name}", ALL_FILES[name])
    assert prepared_documents(xb, f"corpus/{name}") == {"training": TEXTS}
    assert prepared_documents(xb, "corpus") == {"training": TEXTS}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STOCK_FILES)
def test_the_datasets_library_reads_the_same(xb, name):
    write(f"corpus/{name}", STOCK_FILES[name])
    stock = datasets.load_dataset(str(Path("corpus").resolve()), cache_dir="stock", split="train")
    assert prepared_documents(xb, "corpus") == {"training": list(stock["text"])}


def short_id(value):
    """Keep a file's content out of a test's name."""
    if isinstance(value, str) and len(value) < 50:
        return value
    return ""


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.parquet", parquet_bytes(TEXTS)[:-9], "b.parquet cannot be read as Parquet"),
        ("b.parquet", b"", "b.parquet cannot be read as Parquet"),
        ("b.parquet", LFS_POINTER, "b.parquet is a Git LFS pointer"),
        ("b.txt", LFS_POINTER, "b.txt is a Git LFS pointer"),
        ("b.parquet", parquet_bytes([[1, 2]]), "holds list<element: int64>, but must hold text"),
        ("b.arrow", arrow_bytes(pyarrow.ipc.new_stream)[:-30], "b.arrow cannot be read as Arrow"),
        ("b.jsonl.zst", zstd_bytes(LINES)[:-5], "b.jsonl.zst cannot be read"),
        ("b.jsonl.gz", gzip.compress(LINES)[:-5], "b.jsonl.gz cannot be read"),
        ("b.jsonl.gz", b"", "b.jsonl.gz cannot be read"),
        ("b.json", json.dumps(RECORDS)[:-1], "b.json:1: not JSON"),
        ("b.json", json.dumps({"data": RECORDS, "more": RECORDS}), "b.json:1: no key 'text'"),
        ("b.json", '{"body": "a"}\n{"body": "b"}', "b.json:1: no key 'text'"),
        ("b.jsonl", '["a", "b"]\n["c", "d"]', "expected one object per line"),
        ("b.jsonl", "[" * 5000, "b.jsonl:1: "),
        ("part-00001", LINES[:-9], "part-00001:4: not JSON"),
        ("b.csv", 'id,text\n1,"cut\n2,short\n', "b.csv:2: a quote opens this field"),
        ("b.csv", "id,text\n1,two,fields\n", "b.csv cannot be read as CSV"),
        ("b.csv", "id,texts\n" + "1,a\n" * 99, "b.csv: no column 'text'. Set data.text_key. Did you mean texts?"),
        ("b.csv", "id,text\n1,你好\n".encode("gbk"), "b.csv:2: this is not UTF-8 text"),
        ("b.parquet.incomplete", b"PAR1", "a download that has not finished"),
        (".cache/huggingface/download/x.incomplete", b"", "has not finished"),
        ("b.xlsx", b"PK", "b.xlsx holds data in a form that is not read"),
        ("b.tar.gz", gzip.compress(b"x"), "b.tar.gz is an archive"),
        ("b.zip", b"PK", "b.zip cannot be read"),
    ],
    ids=short_id,
)
def test_one_bad_file_among_good_ones_is_an_error(xb, name, content, message):
    write_documents("corpus", "a.jsonl")
    write(f"corpus/{name}", content)
    assert message in refusal(xb, "corpus")


@pytest.mark.parametrize("path", ["corpus", "corpus/*"])
@pytest.mark.parametrize("name", ["b.jsonl", "b.parquet", "more"])
def test_a_dangling_link_among_the_shards_is_an_error(xb, path, name):
    write_documents("corpus", "a.jsonl")
    os.symlink("../gone", f"corpus/{name}")
    assert f"{name} is a link to ../gone, which does not exist" in refusal(xb, path)


def test_quotes_are_text_in_a_table_that_has_no_quoting(xb):
    documents = ['"Well," she said', '"an open quote', 'a 12" record']
    write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in documents))
    assert prepared_documents(xb, "a.tsv") == {"training": documents}


def test_a_row_may_be_longer_than_pyarrows_block(xb):
    short_rows = [f"row {number} " * 200 for number in range(300)]
    documents = [*short_rows, "long line " * 80_000, "last"]
    write("a.csv", csv_text(documents=documents))
    assert prepared_documents(xb, "a.csv") == {"training": documents}


def test_an_empty_shard_is_warned_of(xb):
    write_documents("corpus", "a.jsonl")
    write("corpus/b.jsonl", "")
    assert "b.jsonl: there is no text at all" in prepare(xb, "corpus").err


def test_rows_without_text_are_counted(xb):
    write("a.parquet", parquet_bytes([None, "some text", "", "more text"]))
    result = prepare(xb, "a.parquet")
    assert documents_in(result) == {"training": ["some text", "more text"]}
    assert "2 documents, 20 tokens, 2 without text" in result.out


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", "你好。世界"), ("a.jsonl", '{"text": "你好。世界"}'), ("a.csv", "text\n你好。世界")],
    ids=["text", "JSON", "CSV"],
)
def test_an_encoding_is_named_and_a_byte_order_mark_overrules_it(xb, name, content):
    write(name, content.encode("gbk"))
    message = refusal(xb, name)
    assert name in message
    assert "data.encoding" in message

    for encoding in ("gbk", "utf-8-sig", "utf-16"):
        write(name, content.encode(encoding))
        assert prepared_documents(xb, name, encoding="gbk") == {"training": ["你好。世界"]}


def test_the_encoding_is_part_of_the_caches_key(xb):
    write("a.txt", "山水山水".encode("gbk"))
    assert prepared_documents(xb, "a.txt") == {"training": ["ɽˮɽˮ"]}
    assert prepared_documents(xb, "a.txt", encoding="gbk") == {"training": ["山水山水"]}


STRINGS = st.text('ab "\\\n{[,😀é', max_size=150)
VALUES = st.recursive(
    st.none() | st.integers(-99, 99) | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "k"]), inner),
    max_leaves=5,
)


@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(VALUES, STRINGS, VALUES), max_size=3), st.booleans(), st.booleans())
def test_json_that_overflows_the_window_reads_as_it_was_written(monkeypatch, rows, as_array, escaped):
    records = [{"before": before, "text": text, "after": after} for before, text, after in rows]
    top_level_values = [records] if as_array else records
    content = "\n".join(json.dumps(value, ensure_ascii=escaped) for value in top_level_values)

    # With a tiny window that is fed one character at a time, these short records take the path of very long ones.
    short_stretch = json_stream._STRING_STRETCH.pattern.replace("{1,256}", "{1,3}").replace("{1,1024}", "{1,2}")
    monkeypatch.setattr(json_stream, "_STRING_STRETCH", re.compile(short_stretch))
    monkeypatch.setattr(json_stream, "_WINDOW_CHARACTERS", 30)
    monkeypatch.setattr(json_stream, "read_text_with_line_feeds", lambda *_: iter(content))

    passages = json_records.read_json_passages(Path("a.json"), "text", "utf-8")
    assert [passage.text for passage in passages] == [record["text"] for record in records]

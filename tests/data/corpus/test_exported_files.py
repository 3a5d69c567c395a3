"""Files as pandas, Excel, Spark and cloud folders leave them."""

import json

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from tests.data.corpora import (
    documents_by_split,
    documents_in,
    jsonl_bytes,
    numbered_documents,
    prepare,
    prepared_documents,
    refusal,
    write,
    write_documents,
)

TOKEN = "hf_" + "aB3" * 12
#: By file name, the content of the file and the documents that it must give.
READABLE = {
    "excel.csv": ("sep=;\r\nid;text\r\n1;one, two\r\n2;three\r\n", ["one, two", "three"]),
    "excel-quoted.csv": ('"sep=^"\nid^text\n1^one; two\n', ["one; two"]),
    "spark.csv": (
        'id,text\n1,"say \\"hi\\", \\\\\nand \\"go\\""\n2,C:\\new\n3,""\n',
        ['say "hi", \\\nand "go"', "C:\\new"],
    ),
    "spark.tsv": ('id\ttext\n1\t"say \\"hi\\" now"\n', ['say "hi" now']),
    "backslash.csv": ('id,text\n1,"in C:\\"\n2,"a \\""b"""\n', ["in C:\\", 'a \\"b"']),
    "mysql.tsv": ("id\ttext\n1\t\\N\n2\tsome \\N words\n", ["some \\N words"]),
    "missing.jsonl": ('{"text": "some words"}\n{"text": NaN}\n', ["some words"]),
    "bytes.csv": ('id,text\n1,b\'caf\\xc3\\xa9\\n\'\n2,\n3,"b""it\'s"""\n', ["café\n", "it's"]),
    "bytes.jsonl": (jsonl_bytes([str("山水".encode())]), ["山水"]),
    "code.jsonl": (jsonl_bytes(["b'one'", "x = b'two'", "['a', 'b']"]), ["b'one'", "x = b'two'", "['a', 'b']"]),
    "tabs.txt": ("id\ttext\tlabel\n1\tone, two\t0\n2\tthree\t1\n", ["one, two", "three"]),
    "commas.txt": ("id,text\n1,some words\n", ["some words"]),
    "prose.txt": ("sound,text,image\nare three media.\n", ["sound,text,image\nare three media.\n"]),
}


@pytest.mark.parametrize("name", READABLE)
def test_an_export_gives_the_text_that_was_exported(xb, name):
    content, documents = READABLE[name]
    write(name, content)
    assert prepared_documents(xb, name) == {"training": documents}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,\"['a', 'b']\"\n2,[]\n3,['c']\n", "holds Python lists or dicts"),
        ("a.csv", "id,text\n1,['a' 'b']\n", "holds Python lists or dicts"),
        ("a.csv", "id,text\n1,\"[{'role': 'user'}]\"\n", "holds Python lists or dicts"),
        ("a.txt", "{'id': 1, 'text': 'one'}\n{'id': 2, 'text': 'two'}\n", "holds Python dicts"),
    ],
)
def test_printed_python_containers_stop_the_job(xb, name, content, message):
    write(name, content)
    assert message in refusal(xb, name)


def test_a_table_named_as_text_that_lacks_the_column_is_warned_of(xb):
    write("table.txt", "ham\tsome words\n" * 9)
    write("indented.txt", "\tsome words\n" * 9)
    assert "table.txt: this looks like a table" in prepare(xb, "table.txt").err
    assert "warning" not in prepare(xb, "indented.txt").err


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.feather"])
@pytest.mark.parametrize(
    ("labels", "column"),
    [
        ([{"meta": {"split": "train"}}, {"meta": {"split": "test"}}], "meta.split"),
        ([{"Data_Split": "train"}, {"Data_Split": "dev"}], "Data_Split"),
        ([{"is_train": True}, {"is_train": False}], "is_train"),
    ],
    ids=["nested", "spelling", "flag"],
)
def test_a_column_of_splits_is_found_wherever_it_is(xb, name, labels, column):
    rows = [{"text": "some words", **label} for label in labels]
    write("a.jsonl", "\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(rows), "a.feather")
    assert f"column {column!r}" in refusal(xb, name)


def test_a_file_whose_rows_are_all_held_out_is_not_trained_on_with_the_rest(xb):
    write("corpus/a.csv", "text,split\nto train on,train\n")
    write("corpus/b.csv", "text,split\nto test on,test\n")
    assert "b.csv: the column 'split'" in refusal(xb, "corpus")


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("eng.train.txt", "eng.testa.txt", "eng.testb.txt"),
        ("train.en.txt", "newsdev2014.txt", "newstest2014.txt"),
    ],
)
def test_the_splits_of_shared_tasks_are_held_out(xb, training, validation, test):
    write_documents("corpus", training, validation, test)
    assert prepared_documents(xb, "corpus") == documents_by_split([training], [validation], [test])


def test_a_name_with_a_splits_word_inside_it_is_warned_of_beside_a_training_split(xb):
    write_documents("corpus", "latest.jsonl", "blindtest.jsonl")
    assert "warning" not in prepare(xb, "corpus").err
    write_documents("corpus", "train.jsonl")
    assert "warning: blindtest.jsonl: trained on" in prepare(xb, "corpus").err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("hf_token.txt", f"{TOKEN}\n".encode("utf-16")),
        ("setup.md", "Some words on logging in. " * 40 + f"Use {TOKEN}."),
        ("wandb.txt", "0123456789abcdef" * 2 + "01234567\n"),
        ("env.txt", "DB_PASSWORD=hunter2hunter2\n"),
        ("password.txt", "hunter2hunter2\n"),
        ("settings.txt", "HOST=db\n \n  # For the hub\nHF_TOKEN=hunter2hunter2\n"),
    ],
    ids=["token", "note", "key", "variable", "password", "settings with spaces"],
)
def test_a_file_that_holds_a_secret_is_left_out(xb, name, content):
    story = "The password is a word. Contact:me@example.com"
    write("corpus/the secret.txt", story)
    write(f"corpus/{name}", content)

    result = prepare(xb, "corpus")

    assert documents_in(result) == {"training": [story]}
    assert f"{name}: it holds a secret" in result.out


@pytest.mark.parametrize("path", ["corpus", "corpus/*"])
@pytest.mark.parametrize("placeholder", [".b.jsonl.icloud", "b.jsonl.dvc", "b.jsonl.nextcloud"])
def test_a_placeholder_for_a_data_file_stops_the_job(xb, path, placeholder):
    write_documents("corpus", "a.jsonl")
    write("corpus/.picture.png.icloud", "a placeholder")
    write(f"corpus/{placeholder}", "a placeholder")
    assert "stands for b.jsonl, which has not been downloaded" in refusal(xb, path)

    write_documents("corpus", "b.jsonl")
    assert prepared_documents(xb, path) == {"training": numbered_documents("a.jsonl") + numbered_documents("b.jsonl")}


@pytest.mark.parametrize("unassigned", ["NOT-USED", "not_set"])
def test_a_split_column_is_known_though_it_leaves_some_rows_unassigned(xb, unassigned):
    write("rows.csv", f"text,kind\none,{unassigned}\ntwo,TRAIN\nthree,TEST\n")
    assert "'kind' contains both training and held-out rows" in refusal(xb, "rows.csv")


def test_printed_spark_rows_are_refused(xb):
    write("rows/part-00000", "Row(id=0, text='one')\nRow(id=1, text='two')\n")
    assert "holds Spark's rows as Python prints them" in refusal(xb, "rows/part-00000")


def test_a_microsoft_word_lock_file_is_ignored(xb):
    write("book/chapter.txt", "Once upon a time.")
    write("book/~$apter.txt", b"\x04Jane\x00\x00\x00\xff\xfe\x00")
    assert prepared_documents(xb, "book") == {"training": ["Once upon a time."]}

"""Folders whose names or content could be misread. They are read right, or the job stops with the cause."""

import io
import json
import lzma
import shutil
import tarfile

import pyarrow.parquet
import pytest

from tests.data.corpora import (
    documents_by_split,
    documents_of,
    jsonl_bytes,
    numbered_documents,
    parquet_bytes,
    prepare,
    prepared_documents,
    refusal,
    write,
    write_documents,
)


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        (["trainset.jsonl"], ["valset.jsonl"], ["testset.jsonl"]),
        (["trainData.jsonl"], [], ["testData.jsonl"]),
        (["训练集.jsonl"], ["验证集.jsonl"], ["测试集.jsonl"]),
        (["train.jsonl"], [], ["test(1).jsonl"]),
        (["train.jsonl"], [], ["dev_test.jsonl"]),
        (["wikitrain.jsonl"], [], ["wikitest.jsonl"]),
        (["split=train/part-0.jsonl"], [], ["split=test/part-0.jsonl"]),
        (["TinyStories-train.txt"], ["TinyStoriesV2-GPT4-valid.txt"], []),
        (["shakespeare_train.txt"], ["val_data.txt"], ["my_test_set.txt"]),
        (["books.jsonl", "training_manuals.jsonl", "wiki.jsonl"], [], []),
        (["training-mono/news.en-00001-of-00100"], ["heldout-mono/news.en.heldout-00000-of-00050"], []),
        (["data/train-00000-of-00002-123456.jsonl", "data/train-00001-of-00002-abc123.jsonl"], [], []),
    ],
    ids=str,
)
def test_splits_are_known_however_they_are_spelled(xb, training, validation, test):
    write_documents("corpus", *training, *validation, *test)
    assert prepared_documents(xb, "corpus") == documents_by_split(training, validation, test)


@pytest.mark.parametrize(
    ("names", "ambiguous_name"),
    [
        (["books.jsonl", "dev_to_articles.jsonl", "training_manuals.jsonl", "wiki.jsonl"], "dev_to_articles.jsonl"),
        (["dev_to_articles.jsonl", "training_manuals.jsonl"], "dev_to_articles.jsonl"),
        (["books.jsonl", "unit_test_code.jsonl", "wiki.jsonl"], "unit_test_code.jsonl"),
        (["cooking/a.jsonl", "dog-training/a.jsonl", "game-dev/a.jsonl"], "game-dev/a.jsonl"),
        (["2019.jsonl", "2020.jsonl", "test.jsonl", "train_extra.jsonl"], "2019.jsonl"),
        (["a.jsonl", "dev/a.jsonl", "dev/b.jsonl", "dev/c.jsonl"], "dev/a.jsonl"),
        (["plays_val.txt", "wiki.txt"], "plays_val.txt"),
    ],
    ids=str,
)
def test_ambiguous_names_stop_the_job_until_it_says_what_they_mean(xb, names, ambiguous_name):
    write_documents("corpus", *names)
    message = refusal(xb, "corpus")
    assert ambiguous_name in message
    assert "data.named_splits = false" in message
    assert prepared_documents(xb, "corpus", named_splits=False) == {"training": documents_of(*names)}


def test_naming_an_ambiguous_file_resolves_the_ambiguity(xb):
    write_documents("corpus", "books.jsonl", "unit_test_code.jsonl")
    books = documents_of("books.jsonl")
    code = documents_of("unit_test_code.jsonl")
    assert prepared_documents(xb, "corpus", "corpus/unit_*") == {"training": books, "validation": code}
    assert prepared_documents(xb, ["corpus", "corpus/unit_test_code.jsonl"]) == {"training": books + code}


def test_a_text_whose_title_has_a_splits_word_is_trained_on_with_a_warning(xb):
    write_documents("corpus", "a.txt", "the-turing-test.txt")
    assert "warning: the-turing-test.txt" in prepare(xb, "corpus").err


@pytest.mark.parametrize("data_file", ["data.jsonl", "input.txt", "wiki.train.tokens"])
def test_side_files_are_not_trained_on(xb, data_file):
    content = jsonl_bytes(["the data"]) if data_file.endswith("jsonl") else "the data"
    write(f"corpus/{data_file}", content)
    for name in ("vocab.txt", "merges.txt", "DESCRIPTION.md", "about.txt", "urls.txt", "notes.txt"):
        write(f"corpus/{name}", f"{name}, which accompanies the data")
    assert prepared_documents(xb, "corpus") == {"training": ["the data"]}
    assert prepared_documents(xb, "corpus/about.txt") == {"training": ["about.txt, which accompanies the data"]}


def test_text_beside_records_is_left_out_if_small_and_causes_a_warning_if_large(xb):
    write("corpus/a.jsonl", jsonl_bytes(numbered_documents("a", 100)))
    write("corpus/how I made this.txt", "with a crawler")
    assert prepared_documents(xb, "corpus") == {"training": numbered_documents("a", 100)}
    write("corpus/how I made this.txt", "a long story " * 100)
    assert "warning: how I made this.txt" in prepare(xb, "corpus").err


@pytest.mark.parametrize(
    "content",
    [
        {"id0": {"text": "one"}, "id1": {"text": "two"}},
        {"text": {"0": ["one"], "1": ["two"]}},
        {f"id{number}": "a poem of some length " * 9 for number in range(999)},
    ],
    ids=["by id", "by column", "large"],
)
def test_json_that_holds_text_in_another_shape_is_not_taken_for_metadata(xb, content):
    write_documents("corpus", "wiki.jsonl")
    write("corpus/poems.json", json.dumps(content))
    assert "poems.json:1: " in refusal(xb, "corpus")


def test_a_copy_of_a_file_is_read_once(xb):
    write_documents("corpus", "a.jsonl")
    shutil.copy("corpus/a.jsonl", "corpus/a (1).jsonl")
    assert prepared_documents(xb, "corpus") == {"training": numbered_documents("a.jsonl")}


@pytest.mark.parametrize(
    "names",
    [
        ["wiki-raw-v1/train.jsonl", "wiki-v1/train.jsonl"],
        ["data/train-00000-of-00001-abc123.jsonl", "data/train-00000-of-00001.jsonl"],
        ["train-00000-of-00001.jsonl", "train-00000-of-00002.jsonl"],
    ],
    ids=str,
)
def test_two_versions_of_a_data_set_are_read_together_only_by_a_glob(xb, names):
    write_documents("corpus", *names)
    assert "two versions" in refusal(xb, "corpus")
    splits = prepared_documents(xb, "corpus/**/*.jsonl")
    assert sorted(splits["training"]) == sorted(documents_of(*names))


def test_spark_and_delta_bookkeeping_folders_are_not_data(xb):
    write_documents("corpus", "part-0.jsonl", "_temporary/0/part-1.jsonl")
    write("corpus/_delta_log/0.json", '{"add": {"path": "part-0.jsonl"}}')
    assert prepared_documents(xb, "corpus") == {"training": numbered_documents("part-0.jsonl")}
    write("corpus/_delta_log/1.json", '{"remove": {"path": "part-0.jsonl"}}')
    assert "Delta table" in refusal(xb, "corpus")


@pytest.mark.parametrize("name", ["all.jsonl", "all.csv", "all.parquet"])
def test_rows_of_several_splits_in_one_file_stop_the_job(xb, name):
    rows = [{"text": "to train on", "split": "train"}, {"text": "to test on", "split": "test"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "all.parquet")
    write("all.jsonl", "\n".join(map(json.dumps, rows)))
    write("all.csv", "text,split\nto train on,train\nto test on,test\n")
    assert "column 'split'" in refusal(xb, name)
    assert prepared_documents(xb, name, named_splits=False) == {"training": ["to train on", "to test on"]}


@pytest.mark.parametrize("column", ["Split", "set", "partition"])
def test_a_column_of_splits_is_known_by_its_other_names(xb, column):
    write("all.csv", f"text,{column}\nto train on,train\nto test on,test\n")
    assert f"column {column!r}" in refusal(xb, "all.csv")


@pytest.mark.parametrize(
    "answer",
    [
        '<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
        "404: Not Found",
        "Entry not found\n",
        "Access to dataset a/b is restricted. You must have access to it.",
    ],
)
def test_a_downloaded_error_page_stops_the_job(xb, answer):
    write("corpus/a.txt", answer)
    assert "a web server's error page" in refusal(xb, "corpus")


def tar_of_one_file():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", '{"content": "one"}\n{"content": "two"}\n', "no key 'text'"),
        ("a.txt", r"{\rtf1\ansi some words}", "is RTF"),
        ("a.txt", "<!DOCTYPE html><html><title>404 Not Found</title></html>", "a web server's error page"),
        ("subset-1_data.xz", lzma.compress(tar_of_one_file()), "is an archive"),
        ("a.csv", ",content\n0,some words\n", "Choose from: content."),
    ],
    ids=["records", "rtf", "error page", "tar", "column"],
)
def test_a_file_that_is_not_what_its_name_says_stops_the_job(xb, name, content, message):
    write(f"corpus/{name}", content)
    assert message in refusal(xb, "corpus")


@pytest.mark.parametrize(
    ("name", "content", "documents"),
    [
        ("a.jsonl", '{"text": "one more"}\n{"text": null}\n', ["one more"]),
        ("a.csv", ",text\n0,one\n,text\n0,two\n", ["one", "two"]),
        ("a.tsv", 'id\ttext\n1\t"one\n2\ttwo\n3\t5 inch"\n', ['"one', "two", '5 inch"']),
        ("a.tsv", 'id\ttext\n1\t"one\nline more"\n', ["one\nline more"]),
        ("a.parquet", parquet_bytes(["text", "more"]), ["text", "more"]),
    ],
    ids=["null", "joined tables", "stray quotes", "quoted lines", "the column's name"],
)
def test_rows_are_read_as_they_were_meant(xb, name, content, documents):
    write(name, content)
    assert prepared_documents(xb, name) == {"training": documents}


@pytest.mark.parametrize(("encoding", "text"), [("gbk", "你好你好"), ("windows-1252", "un café noir")])
def test_utf_8_among_files_of_the_stated_encoding_stops_the_job(xb, encoding, text):
    write("corpus/a.txt", text.encode(encoding))
    write("corpus/b.txt", text.encode())
    assert "b.txt is valid UTF-8" in refusal(xb, "corpus", encoding=encoding)
    write("corpus/b.txt", f"{text}!".encode("utf-8-sig"))
    assert prepared_documents(xb, "corpus", encoding=encoding) == {"training": [text, f"{text}!"]}

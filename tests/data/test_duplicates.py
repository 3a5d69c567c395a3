"""Documents that a corpus has twice, or that are also held out."""

import json

import pytest

from tests.data.corpora import (
    documents_in,
    jsonl_bytes,
    numbered_documents,
    parquet_bytes,
    prepare,
    prepared_documents,
    refusal,
    write,
    write_corpus_job,
)

FIRST = numbered_documents("first", 5)
SECOND = numbered_documents("second", 4)


def test_held_out_documents_are_not_trained_on(xb):
    write("all.jsonl", jsonl_bytes([*FIRST[:2], *SECOND, *FIRST[2:]]))
    write("validation.parquet", parquet_bytes([f"{text}\n" for text in SECOND]))

    result = prepare(xb, "all.jsonl", "validation.parquet")

    assert documents_in(result)["training"] == FIRST
    assert "leaving out 4 document(s) that are also held out" in result.err


def test_a_data_sets_own_splits_are_kept_out_of_every_entry(xb):
    write("corpus/train.jsonl", jsonl_bytes([*FIRST, SECOND[0]]))
    write("corpus/test.jsonl", jsonl_bytes(SECOND))
    write("more.jsonl", jsonl_bytes([SECOND[1], "one more document"]))
    path = write_corpus_job(["corpus", "more.jsonl"])

    assert documents_in(xb("prepare", path)) == {"training": [*FIRST, "one more document"], "test": SECOND}
    report = json.loads(xb("check", path, "--json").out)
    assert [corpus["read"][0]["held_out"] for corpus in report["corpora"]] == [1, 1]


def test_a_short_row_that_training_has_often_stays_though_it_is_held_out_too(xb):
    heading = " = = History = = "
    paragraph = "A paragraph that is too long to be there by chance, however often it is repeated."
    write("corpus/train.jsonl", jsonl_bytes([heading, paragraph] * 3 + FIRST))
    write("corpus/test.jsonl", jsonl_bytes([heading, paragraph, FIRST[0]]))
    assert prepared_documents(xb, "corpus")["training"] == [heading] * 3 + FIRST[1:]


def test_a_corpus_that_is_all_held_out_stops_the_job(xb):
    write("a.jsonl", jsonl_bytes(FIRST))
    write("b.jsonl", jsonl_bytes(FIRST[::-1] + SECOND))
    assert "every document of a.jsonl is also held out" in refusal(xb, "a.jsonl", "b.jsonl")


@pytest.mark.parametrize("merged", ["merged.jsonl", "whole.jsonl"])
def test_a_merged_file_beside_its_parts_is_read_once(xb, merged):
    write("corpus/part1.jsonl", jsonl_bytes(FIRST))
    write("corpus/part2.parquet", parquet_bytes(SECOND))
    write(f"corpus/{merged}", jsonl_bytes(SECOND + FIRST))

    result = prepare(xb, "corpus")

    assert documents_in(result) == {"training": SECOND + FIRST}
    assert "part1.jsonl, part2.parquet: its documents are all in other files" in result.out


def test_repeated_documents_are_trained_on_with_a_warning(xb):
    write("a.jsonl", jsonl_bytes(FIRST + FIRST))
    result = prepare(xb, "a.jsonl")
    assert documents_in(result) == {"training": FIRST + FIRST}
    assert "50% of the tokens of a.jsonl are in documents that repeat" in result.err


def test_a_few_repeats_are_warned_of_only_where_a_share_is_held_out(xb):
    write("a.jsonl", jsonl_bytes(numbered_documents("a", 30) + numbered_documents("a", 1)))
    assert "warning" not in prepare(xb, "a.jsonl").err
    assert "data.split may hold out copies" in prepare(xb, "a.jsonl", split=[9, 1]).err


def test_more_documents_than_fit_in_memory_are_compared_in_buckets(xb, monkeypatch):
    monkeypatch.setattr("xbackend.data.duplicates._DOCUMENTS_IN_MEMORY", 7)
    documents = numbered_documents("a", 60)
    write("corpus/a.jsonl", jsonl_bytes(documents))
    write("corpus/b.jsonl", jsonl_bytes(documents[10:40]))
    write("corpus/test.jsonl", jsonl_bytes(documents[::2]))
    assert prepared_documents(xb, "corpus")["training"] == documents[1::2]


def test_the_first_file_rules_keep_every_document(xb):
    write("corpus/a.jsonl", jsonl_bytes(FIRST + SECOND))
    write("corpus/b.jsonl", jsonl_bytes(FIRST))
    write("validation.jsonl", jsonl_bytes(SECOND))
    splits = prepared_documents(xb, "corpus", "validation.jsonl", file_rules=1)
    assert splits["training"] == FIRST + SECOND + FIRST

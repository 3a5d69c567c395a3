"""Which files of a folder or a glob are data, and of which split."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest
import yaml

from tests.data.corpora import (
    LFS_POINTER,
    documents_by_split,
    documents_in,
    documents_of,
    jsonl_bytes,
    numbered_documents,
    prepare,
    prepared_documents,
    write,
    write_corpus_job,
    write_documents,
    zip_bytes,
)
from tests.data.test_indexed import write_with_megatron
from tests.jobs import read_metrics


def card(*configs):
    """Return a data set's README.md that lists `configs` as its subsets."""
    front_matter = yaml.safe_dump({"license": "mit", "configs": list(configs)})
    return f"---\n{front_matter}---\n# A data set\n"


def subset(name, **patterns_by_split):
    """Return one entry of a card's `configs`."""
    data_files = [{"split": split, "path": path} for split, path in patterns_by_split.items()]
    return {"config_name": name, "data_files": data_files}


def stock_splits(folder):
    """Return the documents of each split as the `datasets` library reads the folder, under our names for splits."""
    loaded = datasets.load_dataset(str(Path(folder).resolve()), cache_dir="stock")
    splits = {}
    for name, dataset in loaded.items():
        splits[name.replace("train", "training")] = list(dataset["text"])
    return splits


def sorted_within_splits(splits):
    return {split: sorted(documents) for split, documents in splits.items()}


@pytest.mark.parametrize("extension", ["parquet", "jsonl.zst"])
def test_a_downloaded_data_set_trains_on_its_shards_and_not_its_card(xb, extension):
    shards = [f"data/train-0000{number}.{extension}" for number in range(2)]
    write_documents("corpus", *shards)
    for name in ("README.md", "LICENSE", "LICENSE-MIT.txt", "README_zh.md", "data/_SUCCESS", "ABOUT.md", "HOW.md"):
        write(f"corpus/{name}", "This is no data, though it is long enough to be.")
    result = prepare(xb, "corpus")
    assert documents_in(result) == {"training": documents_of(*shards)}
    assert "leaving out 7 other file(s), such as ABOUT.md (a note on the data)" in result.err


def test_json_shards_are_read_beside_json_lines_and_descriptions_are_not(xb):
    names = ["a.jsonl.gz", "b.json", "c4-train.00001.json.gz", "summary.jsonl"]
    write_documents("corpus", *names, "metadata.jsonl")
    write("corpus/counts.json", json.dumps({"rows": 9, "features": {"text": {"dtype": "string"}}}, indent=2))
    write("corpus/shards.json", json.dumps(names))
    write("corpus/index.jsonl", '{"file": "a"}\n{"file": "b"}')
    write("corpus/download.log.1", "a log")
    write("corpus/pictures.zip", zip_bytes("a.png", "a picture"))
    write("corpus/labels.csv", "file,label\na,1\n")
    assert prepared_documents(xb, "corpus") == {"training": documents_of(*names)}


@pytest.mark.parametrize(
    ("training", "validation", "test", "left_out"),
    [
        (["train.jsonl"], ["validation.jsonl"], ["test.jsonl"], []),
        (["Train.jsonl"], ["DEV.jsonl"], [], ["all.jsonl", "notes.txt", "raw/source.jsonl"]),
        (["a.jsonl", "latest.jsonl"], [], ["a_test.jsonl"], []),
        (["train/a.txt", "train/test_utils.txt"], ["val/a.txt"], ["test/train.txt"], []),
        (["books/a.txt", "wiki/train.jsonl"], ["wiki/valid.jsonl"], [], []),
        (["stories-train.txt"], ["stories-valid.txt"], [], []),
        (["a.txt", "the train.txt", "the-turing-test.txt"], [], [], []),
        (["plays.txt"], ["plays_val.txt"], [], []),
        (["train.txt"], [], ["my_test.txt"], ["input.txt"]),
        (["a.txt", "b.txt", "c.txt", "training.txt"], [], ["testing.txt"], []),
        (["index.md", "testing.md", "training.md"], [], [], []),
        (["wiki.train.raw"], ["wiki.valid.raw"], [], []),
        (["train_test_split/train.jsonl"], [], ["train_test_split/test.jsonl"], []),
        (["data/train-00000-of-00001.parquet"], [], [], ["data/unsupervised-00000-of-00001.parquet", "notes.md"]),
    ],
)
@pytest.mark.parametrize("path", ["corpus", "corpus/**/*"])
def test_splits_are_assigned_by_file_and_folder_names(xb, path, training, validation, test, left_out):
    write_documents("corpus", *training, *validation, *test, *left_out)
    assert prepared_documents(xb, path) == documents_by_split(training, validation, test)


def test_every_word_of_the_datasets_library_names_the_same_split(xb):
    for words in datasets.data_files.SPLIT_KEYWORDS.values():
        write_documents("corpus", *(f"my_{word}-1.jsonl" for word in words))
    ours = prepared_documents(xb, "corpus")
    assert sorted_within_splits(ours) == sorted_within_splits(stock_splits("corpus"))


@pytest.mark.exhaustive
def test_a_run_evaluates_on_the_data_sets_own_splits(xb):
    write_documents("corpus", "train.jsonl", "validation.jsonl", "test.jsonl")
    result = xb("train", write_corpus_job("corpus/*.jsonl"))
    assert "holding out validation.jsonl as validation data" in result.err
    assert {"eval_loss", "test_loss"} <= read_metrics()[-1].keys()


def test_the_jobs_own_validation_data_replaces_the_data_sets(xb):
    write_documents("corpus", "train.jsonl", "validation.jsonl", "test.jsonl")
    expected = {"training": numbered_documents("train.jsonl"), "test": numbered_documents("test.jsonl")}
    assert prepared_documents(xb, "corpus", split=[3, 1]) == expected
    write_documents(".", "other.jsonl")
    assert prepared_documents(xb, "corpus", "other.jsonl") == expected | {
        "validation": numbered_documents("other.jsonl")
    }
    assert prepared_documents(xb, "corpus", "corpus") == expected | {
        "validation": numbered_documents("validation.jsonl")
    }


def test_a_split_too_short_for_a_sample_is_left_out(xb):
    write_documents("corpus", "train.jsonl")
    write("corpus/test.jsonl", jsonl_bytes(["a"]))
    result = prepare(xb, "corpus")
    assert documents_in(result) == {"training": numbered_documents("train.jsonl")}
    assert "test.jsonl: a test split that is too short" in result.out


@pytest.mark.parametrize("evaluation", ["corpus/more/b.jsonl", "corpus/more", "corpus/*/b.*", "link", "copy.jsonl"])
@pytest.mark.parametrize("path", ["corpus", "corpus/**/*.jsonl"])
def test_what_eval_path_names_is_never_trained_on(xb, path, evaluation):
    write_documents("corpus", "a.jsonl", "more/b.jsonl")
    os.symlink("corpus/more", "link")
    shutil.copy("corpus/more/b.jsonl", "copy.jsonl")
    splits = prepared_documents(xb, path, evaluation)
    assert splits == {"training": numbered_documents("a.jsonl"), "validation": numbered_documents("more/b.jsonl")}


def test_all_of_a_folder_without_a_training_split_is_held_out_in_every_form(xb):
    write_documents("corpus", "a.jsonl", "more/b.jsonl", "more/math_test.jsonl", "more/b.parquet")
    held_out = documents_of("more/b.jsonl", "more/math_test.jsonl")
    assert prepared_documents(xb, "corpus", "corpus/more/*.jsonl") == {
        "training": numbered_documents("a.jsonl"),
        "validation": held_out,
    }


def test_parts_without_an_extension_are_all_text_or_all_records(xb):
    write("corpus/Makefile", "all: download")
    write("corpus/part-00001", "plain text")
    assert prepared_documents(xb, "corpus") == {"training": ["plain text"]}
    write_documents("corpus", "part-00000")
    assert "part-00001 does not begin with a record" in prepare(xb, "corpus").err


def test_a_folder_that_is_mostly_unread_is_warned_of(xb):
    write("corpus/notes.txt", "some notes")
    write("corpus/book.rst", "the real data of this folder")
    assert "most of corpus is in formats that are not read, such as book.rst" in prepare(xb, "corpus").err
    assert prepared_documents(xb, "corpus/*.rst") == {"training": ["the real data of this folder"]}


def test_a_link_does_not_lead_a_held_out_folder_into_training(xb):
    write_documents("corpus", "a.jsonl", "test/b.jsonl")
    os.symlink("test", "corpus/alias")
    assert prepared_documents(xb, "corpus") == {
        "training": numbered_documents("a.jsonl"),
        "test": numbered_documents("test/b.jsonl"),
    }


def test_held_out_files_are_trained_on_only_by_name(xb):
    write_documents("corpus", "test-1.jsonl")
    assert "has only held-out data" in prepare(xb, "corpus").err
    assert "but what eval.path holds out" in prepare(xb, "corpus/test-1.jsonl", "corpus").err
    for path in ("corpus/test-1.jsonl", "corpus/test-*.jsonl"):
        assert prepared_documents(xb, path) == {"training": numbered_documents("test-1.jsonl")}
    assert "in spite of its name" in prepare(xb, ["builtin:rehearsal", "corpus/test-1.jsonl"]).err


def test_token_files_have_splits_too(xb):
    write_with_megatron("tokens/train_text_document", [[*b"to train on", 0]])
    write_with_megatron("tokens/valid_text_document", [[*b"to validate on", 0]])
    assert prepared_documents(xb, "tokens") == {"training": ["to train on"], "validation": ["to validate on"]}


def test_a_data_set_card_assigns_the_splits_of_its_default_subset(xb):
    write_documents("corpus", "en/a.parquet", "en/b.parquet", "en/c.parquet", "stray.parquet")
    write("corpus/fr/a.parquet", LFS_POINTER)
    english = subset("en", train="en/[ab].*", test=["en/c.parquet"]) | {"default": True}
    write("corpus/README.md", card(english, subset("fr", train="fr/*")))
    result = prepare(xb, "corpus")
    assert documents_in(result) == stock_splits("corpus")
    assert "fr/a.parquet: of the subset fr, not en" in result.out


def test_of_several_subsets_the_user_chooses(xb):
    write_documents("corpus", "en/train.jsonl", "en/test.jsonl", "fr/train.jsonl")
    write("corpus/README.md", card(subset("en", train="en/train*", test="en/test*"), subset("fr", train="fr/*")))
    assert "has 2 subsets and no default one" in prepare(xb, "corpus").err
    english = {"training": numbered_documents("en/train.jsonl"), "test": numbered_documents("en/test.jsonl")}
    assert prepared_documents(xb, "corpus/en") == english

    shutil.rmtree("corpus/fr")
    assert prepared_documents(xb, "corpus") == english


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (subset("default", train=["a.jsonl", "b/*"]), "lists b/* for the split train, and no file matches"),
        (subset("default", train="a.jsonl") | {"field": "rows"}, "field, a setting that is not supported"),
        ({"data_files": "a.jsonl"}, "its configs cannot be read"),
    ],
)
def test_a_card_that_cannot_be_followed_is_an_error(xb, config, message):
    write_documents("corpus", "a.jsonl")
    write("corpus/README.md", card(config))
    assert message in prepare(xb, "corpus").err


def test_saved_data_sets_are_read_as_load_from_disk_reads_them(xb):
    splits = {}
    for name in ("train", "test", "extra"):
        splits[name] = datasets.Dataset.from_dict({"text": numbered_documents(name, 5)})
    datasets.DatasetDict(splits).save_to_disk("saved", num_shards={"train": 2, "test": 1, "extra": 1})
    # Mapping leaves a cache file beside the shards, which is no data.
    datasets.load_from_disk("saved")["train"].map(lambda row: {"text": row["text"].upper()})

    stock = datasets.load_from_disk("saved")
    expected = {"training": list(stock["train"]["text"]), "test": list(stock["test"]["text"])}
    assert prepared_documents(xb, "saved") == expected
    assert prepared_documents(xb, "saved/extra") == {"training": list(stock["extra"]["text"])}

    os.remove("saved/train/data-00001-of-00002.arrow")
    assert "data-00001-of-00002.arrow, which is missing" in prepare(xb, "saved").err


def test_a_snapshot_in_the_hubs_cache_is_read_through_its_links(xb):
    repository = Path("datasets--someone--corpus")
    snapshot = repository / "snapshots/abc"
    (snapshot / "data").mkdir(parents=True)
    (repository / "snapshots/older").mkdir()
    write(repository / "refs/main", "abc")
    write_documents(repository / "blobs", "1f.parquet")
    (repository / "blobs/1f.parquet").rename(repository / "blobs/1f")
    (snapshot / "data/train-00000-of-00002.parquet").symlink_to("../../../blobs/1f")

    for path in (repository, snapshot):
        result = prepare(xb, str(path))
        assert documents_in(result) == {"training": numbered_documents("1f.parquet")}
        assert "has only 1 of the 2 shards data/train-*" in result.err

    write(repository / "blobs/2e.incomplete", "")
    assert "has not finished" in prepare(xb, str(snapshot)).err


def test_the_same_data_in_several_formats_is_read_once(xb):
    write_documents("corpus", "a.jsonl", "b.jsonl", "b.parquet")
    write("corpus/a.json", json.dumps([{"text": text} for text in numbered_documents("a.jsonl")]))
    write("corpus/download.zip", zip_bytes("b.jsonl", jsonl_bytes(numbered_documents("b.jsonl"))))
    assert prepared_documents(xb, "corpus") == {"training": documents_of("a.jsonl", "b.jsonl", "b.parquet")}


def test_check_lists_what_is_read_and_left_out_and_shows_samples(xb):
    write("corpus/train.jsonl", jsonl_bytes(["one\n", "two \x1b", "three"]))
    write_documents("corpus", "validation.jsonl", "README.md")
    path = write_corpus_job("corpus", shuffle=False, seq_len=6)
    out = xb("check", path, "--show", 2).out
    assert "  train.jsonl (JSON): 3 documents, 17 tokens\n" in out
    assert "corpus, left out:\n  README.md: a card or licence\n" in out
    assert "Sample 1, from corpus at token 0:\n  'one\\n<|end|>t'\n" in out
    assert "Sample 2, from corpus at token 6:\n  'wo \\x1b<|end|>t'\n" in out

    report = json.loads(xb("check", path, "--show", 1, "--json").out)
    (corpus,) = report["corpora"]
    read = [(file["file"], file["split"], file["documents"]) for file in corpus["read"]]
    assert read == [("train.jsonl", "training", 3), ("validation.jsonl", "validation", 3)]
    assert corpus["left_out"] == [{"file": "README.md", "reason": "a card or licence"}]
    assert [sample["tokens"] for sample in report["samples"]] == [[*b"one\n\0t"]]


def test_evaluation_settings_cause_a_warning_only_without_validation_data(xb):
    write_documents("corpus", "train.jsonl")
    arguments = ("check", write_corpus_job("corpus"), "--set", "eval.every_steps=2")
    assert "eval.every_steps has no effect" in xb(*arguments).out
    write_documents("corpus", "validation.jsonl")
    assert "has no effect" not in xb(*arguments).out

"""Files and columns that are known by what they hold: lists of splits, labels, logs, secrets and shapes of JSON."""

import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.corpora import (
    documents_by_split,
    documents_in,
    documents_of,
    jsonl_bytes,
    prepare,
    prepared_documents,
    refusal,
    write,
    write_corpus_job,
    write_documents,
)

STORIES = ["docs/a.txt", "docs/b.txt", "docs/c.txt"]
TOKEN = "hf_" + "aB3" * 12


def write_files(content_by_name):
    for name, content in content_by_name.items():
        write(f"corpus/{name}", content)


def write_rows(name, rows):
    """Write the rows in the format that the name stands for."""
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    elif name.endswith(".csv"):
        lines = [rows[0].keys(), *(row.values() for row in rows)]
        write(name, "\n".join(",".join(line) for line in lines))
    elif name == "wrapped.json":
        write(name, json.dumps({"version": 1, "data": rows, "tags": ["a b"]}))
    elif name == "columns.json":
        columns = {key: dict(enumerate(row[key] for row in rows)) for key in rows[0]}
        write(name, json.dumps(columns))
    else:
        write(name, "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize(
    "lists",
    [
        {"train.txt": "docs/a.txt\ndocs/b.txt\n", "test.txt": "docs/c.txt\n"},
        {"splits/train_ids.txt": "a\nb\nc\n", "splits/test_ids.txt": "c\n"},
        {"splits.json": '{"train": ["a.txt", "b.txt"], "test": ["c.txt"]}'},
        {"metadata.csv": "id,file_name,mode\n1,docs/a.txt,train\n2,docs/b.txt,train\n3,docs/c.txt,test\n"},
        {"splits.yaml": "train:\n- a.txt\n- b.txt\ntest:\n- c.txt\n"},
    ],
    ids=lambda lists: next(iter(lists)),
)
def test_lists_give_files_to_splits_and_are_not_trained_on(xb, lists):
    write_documents("corpus", *STORIES)
    write_files(lists)
    assert prepared_documents(xb, "corpus") == documents_by_split(STORIES[:2], [], STORIES[2:])
    assert prepared_documents(xb, "corpus", named_splits=False) == {"training": documents_of(*STORIES)}


def test_a_list_does_not_train_on_a_held_out_folder_and_warns_of_unlisted_files(xb):
    write_documents("corpus", "more.txt", "train/1.txt", "train/2.txt", "test/1.txt")
    write_files({"train.txt": "1.txt\n", "val.txt": "train/2.txt\n"})
    result = prepare(xb, "corpus")
    assert documents_in(result) == documents_by_split(["more.txt", "train/1.txt"], ["train/2.txt"], ["test/1.txt"])
    assert "warning: more.txt: trained on" in result.err


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.txt", "elsewhere/b.txt\n/old/disk/docs/c.txt\n"),
        ("splits.json", json.dumps({"train": ["docs/a.txt"], "val": ["elsewhere/b.txt", "/old/disk/docs/c.txt"]})),
    ],
)
def test_a_held_out_entry_in_another_folder_only_warns(xb, name, content):
    write_documents("corpus", *STORIES)
    write_files({name: content})
    result = prepare(xb, "corpus")
    assert documents_in(result) == documents_by_split(STORIES[:2], STORIES[2:], [])
    assert "warning: docs/b.txt: trained on, though a list of held-out files has the same name" in result.err
    assert result.err.count("docs/b.txt: trained on") == 1


def test_a_list_that_the_job_names_stands_for_its_files(xb):
    write_documents("corpus", *STORIES)
    write_files({"first.txt": "docs/a.txt\ndocs/b.txt\n", "second.txt": "docs/c.txt\n"})
    splits = prepared_documents(xb, "corpus/first.txt", "corpus/second.txt")
    assert splits == documents_by_split(STORIES[:2], STORIES[2:], [])
    assert prepared_documents(xb, "corpus/second.txt", file_rules=1) == {"training": ["docs/c.txt\n"]}

    write_files({"first.txt": "docs/a.txt\ndocs/b.txt\ndocs/gone.txt\n"})
    assert "docs/gone.txt, which is not there" in refusal(xb, "corpus/first.txt")


def test_a_text_that_mentions_a_file_is_not_a_split_list(xb):
    text = "b.txt is where the story goes on.\nIt begins here,\nand takes its time.\n"
    write_files({"train/a.txt": "a story", "train/b.txt": "its end", "test.txt": text})
    assert prepared_documents(xb, "corpus") == {"training": ["a story", "its end"], "test": [text]}


@pytest.mark.parametrize("name", ["all.jsonl", "all.csv", "all.parquet", "wrapped.json", "columns.json"])
def test_a_column_of_splits_is_known_by_its_values(xb, name):
    rows = [{"text": f"row {number}", "kind": "train"} for number in range(20)]
    rows.append({"text": "the next row", "kind": "val"})
    write_rows(name, rows)
    assert "column 'kind'" in refusal(xb, name)

    rows.append({"text": "the last row", "kind": "bus"})
    write_rows(name, rows)
    assert prepared_documents(xb, name) == {"training": [row["text"] for row in rows]}


@pytest.mark.parametrize(
    "content",
    [
        {"train": [{"text": "one"}], "test": [{"text": "two"}]},
        {"test": [{"text": "two"}]},
        {"text": {"en": "one", "fr": "un"}},
    ],
    ids=str,
)
def test_an_object_whose_documents_are_unclear_stops_the_job(xb, content):
    write("a.json", json.dumps(content))
    assert "a.json:1: " in refusal(xb, "a.json")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("cookies.txt", "# Netscape HTTP Cookie File\n" + ".a.example\tTRUE\t/\tTRUE\t1999999999\tSID\tmadeup\n" * 300),
        ("codes.txt", "".join(f"a1b{number}c-9f8e{number}\n" for number in range(8))),
        ("mail.txt", "Keep these backup codes safe.\n" + "".join(f"{n}. 123{n} 567{n}\n" for n in range(8))),
        ("train_labels.txt", "0\n1\n" * 9),
        ("train_classes.txt", "pos\nneg\n" * 9),
        ("ratings.txt", "0.049\n-2e-05\n1.5\n"),
        ("train/urls_pos.txt", "http://a.example/1\nhttp://a.example/2\n"),
        ("mapping.txt", "0\tanger\n1\tjoy\n"),
        ("train_log.txt", "step 1 loss 3.2\nstep 2 loss 3.1\nstep 3 loss 3.0\n"),
        ("env/lib/entry_points.txt", "some words"),
        ("sample_submission.csv", "id,target\n1,0\n"),
    ],
    ids=lambda value: value[:24],
)
def test_a_non_prose_file_beside_the_splits_is_left_out(xb, name, content):
    write_files({"train.csv": "text\nto train on\n", "test.csv": "text\nto test on\n", "env/pyvenv.cfg": "home=/usr"})
    write_files({name: content})
    result = prepare(xb, "corpus")
    assert documents_in(result) == {"training": ["to train on"], "test": ["to test on"]}
    assert name in result.out


@pytest.mark.parametrize(
    "content",
    [
        "12+3=15\n7+1=8\n2+2=4\n",
        "0\t你好\n1\t再见\n",
        "apple\nbanana\ncherry\n",
        "10:01 ann: hello\n10:02 bob: a loss, 3 to 1\n10:03 ann: pity\n",
        "A key's id looks like AKIAIOSFODNN7EXAMPLE, and a token like hf_" + "x" * 34 + ".\n",
        "Backup codes came up in 2019, 2020, 2021 and 2022.\n",
    ],
)
def test_unusual_text_is_still_data(xb, content):
    write_files({"a.txt": "a story " * 30, "chat_log.txt": content})
    assert prepared_documents(xb, "corpus") == {"training": ["a story " * 30, content]}


def test_a_flag_that_may_mark_unit_tests_is_only_warned_of(xb):
    write_rows("a.jsonl", [{"text": "code", "meta": {"is_test": False}}, {"text": "check", "meta": {"is_test": True}}])
    result = prepare(xb, "a.jsonl")
    assert documents_in(result) == {"training": ["code", "check"]}
    assert "the column 'meta.is_test'" in result.err


def test_numbers_are_the_data_where_there_is_nothing_else(xb):
    write_files({"primes.txt": "2\n3\n5\n"})
    assert prepared_documents(xb, "corpus") == {"training": ["2\n3\n5\n"]}


def test_a_table_with_prose_in_another_column_stops_the_job(xb):
    write_files({"a.csv": "text\n" + "a story\n" * 30, "b.csv": "body\nthis is a story too\n"})
    assert "b.csv: no column 'text'" in refusal(xb, "corpus")


def test_the_ambiguity_error_suggests_eval_path_before_training_on_everything(xb):
    write_documents("corpus", "train.jsonl", "test.jsonl", "extra.jsonl")
    message = refusal(xb, "corpus")
    assert message.index("eval.path") < message.index("data.named_splits = false")


def test_a_shown_sample_hides_an_access_token(xb):
    write("a.jsonl", jsonl_bytes([f"Log in with {TOKEN} and go on. " * 2]))
    job = write_corpus_job("a.jsonl", seq_len=60)
    result = xb("check", job, "--show", "1")
    assert "Log in with *** and" in result.out
    assert "has an access token" in result.out + result.err

    (sample,) = json.loads(xb("check", job, "--show", "1", "--json").out)["samples"]
    assert TOKEN not in sample["text"]
    assert sample["tokens"] is None


def made_up_prose(seed, words=100):
    """Return text that shares no long stretch with that of another seed."""
    return " ".join(random.Random(seed).choices(["river", "town", "boat", "quiet", "hills", "garden"], k=words))


def test_a_page_named_like_a_note_is_data_among_similar_pages(xb):
    pages = {name: made_up_prose(name) for name in ("about.md", "guide/notes.md", "install.md", "intro.md")}
    write_files({**pages, "todo.md": "tidy up", "info.txt": made_up_prose("info")})
    assert prepared_documents(xb, "corpus") == {"training": list(pages.values())}


def test_pages_named_like_splits_count_as_similar_pages(xb):
    pages = {name: made_up_prose(name) for name in ("about.md", "evaluation.md", "intro.md", "testing.md")}
    write_files(pages)
    assert prepared_documents(xb, "corpus") == {"training": list(pages.values())}


def test_a_note_beside_splits_of_short_texts_is_left_out(xb):
    write_documents("corpus", "about.txt", "train/a.txt", "train/b.txt", "test/c.txt")
    assert prepared_documents(xb, "corpus") == documents_by_split(["train/a.txt", "train/b.txt"], [], ["test/c.txt"])


def test_password_notes_are_left_out_and_pages_about_passwords_are_not(xb):
    pages = {
        "a.md": "Choose a password: it should be long.\n\nPassword: required\n",
        "b.md": "Connect with postgresql://user:password123@localhost/db, or https://example.com:8443/a1b2@c3d4.\n",
        "c.md": "Set it in the file:\n\n    password: ${DB_PASSWORD_2}\n    password = base64.b64decode(text)\n",
        "secrets.txt": "The secrets of the deep\n\nChapter: one\n",
    }
    notes = {
        "lab.txt": "Lab server\nuser: jane\npassword: Xk3fP9qLm2Zt\n",
        "wifi.txt": "SSID: Home\nPassword: sunflower2021\n",
        "admin.md": "# Admin\n\n- **Admin password:** `Xk3fP9qLm2Zt`\n",
        "db.txt": "postgresql://admin:Xk3fP9qLm2Zt@db.example.com:5432/prod\n",
        "passwords.txt": "mail: Xk3fP9qLm2Zt\nbank: r8TqW2nB5v\n",
        "account.txt": "jane@example.com\nXk3fP9qLm2Zt\n",
        "备忘.txt": "账号\uff1ajane\n密码\uff1aXk3fP9qLm2Zt\n",
    }
    write_files({**pages, **notes})
    assert prepared_documents(xb, "corpus") == {"training": list(pages.values())}


def test_text_that_a_larger_training_text_contains_is_warned_of(xb):
    parts = {name: made_up_prose(name) for name in ("1.txt", "2.txt", "test/t.txt")}
    write_files({**parts, "book.txt": made_up_prose("book", words=300)})
    assert "seems to contain" not in prepare(xb, "corpus").err

    write_files({"merged.txt": "\n".join(parts.values())})
    warnings = prepare(xb, "corpus").err
    assert "merged.txt is trained on, and seems to contain the held-out text of test/t.txt" in warnings
    assert "merged.txt seems to contain 1.txt and 1 more, whose text is then trained on twice" in warnings


def test_held_out_text_of_eval_path_inside_a_training_text_is_warned_of(xb):
    write_files({"book.txt": made_up_prose("start") + made_up_prose("end"), "tail.txt": made_up_prose("end")})
    assert "seems to contain the held-out text of tail.txt" in prepare(xb, "corpus/book.txt", "corpus/tail.txt").err


def test_node_modules_is_left_out(xb):
    write_documents("corpus", "a.txt", "node_modules/x/History.md")
    assert prepared_documents(xb, "corpus") == {"training": documents_of("a.txt")}
    assert prepared_documents(xb, "corpus", file_rules=1) == {
        "training": documents_of("a.txt", "node_modules/x/History.md")
    }

"""A job that names no task gets the one that its rows are for."""

import json
import subprocess
import sys
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from tests.commands import load_job
from tests.data.corpora import write, zip_bytes
from tests.jobs import write_job
from tests.tasks.chat.row_files import exchange, numbered_exchanges, pair, write_rows, write_rows_job
from xbackend.job.model import resolve_model
from xbackend.rundir.inherited import with_inherited_settings

CHAT_LINE = json.dumps(exchange("a", "b"))
TEXT_AND_ALPACA = {"instruction": "a", "output": "b", "text": "a and b, " * 10}


def find_task(path, overrides=(), **data):
    file = load_job(write_job(data={"path": path, **data}), list(overrides))
    return resolve_model(file).task.name


@pytest.mark.parametrize(
    ("row", "task"),
    [
        ({"text": "a"}, "pretraining"),
        ({"question": "a", "answer": "b"}, "pretraining"),
        (TEXT_AND_ALPACA, "pretraining"),
        (exchange("a", "b"), "chat"),
        ({"conversations": []}, "chat"),
        ({"instruction": "a", "output": "b"}, "chat"),
        ({"prompt": "a", "completion": "b"}, "chat"),
        (pair("a", "b", "c"), "dpo"),
        (pair("a", "b", "c") | exchange("a", "b"), "dpo"),
    ],
)
def test_the_columns_choose_the_task(row, task):
    assert find_task(write_rows("rows.jsonl", [row])) == task


def test_the_jobs_keys_come_first():
    write_rows("a.jsonl", [{"prompt": "a", "completion": "b"}])
    assert find_task("a.jsonl", ["train.objective=pretraining"]) == "pretraining"
    assert find_task("a.jsonl", text_key="completion") == "pretraining"
    write_rows("b.jsonl", [{"text": "a", "good": "b", "bad": "c"}])
    assert find_task("b.jsonl", columns={"prompt": "text", "completion": "good"}) == "chat"
    assert find_task("b.jsonl", columns={"prompt": "text", "chosen": "good", "rejected": "bad"}) == "dpo"


@pytest.mark.parametrize("path", ["set", "set/data/*.jsonl", "set.zip", "list.txt", "set/data/train.jsonl"])
def test_rows_are_recognized_however_their_files_are_named(path):
    write("set/README.md", "A data set.\n" * 100)
    write("set/stats.json", json.dumps({"lengths": list(range(100))}))
    write("set/data/train.jsonl", CHAT_LINE)
    write("set.zip", zip_bytes("train.jsonl", CHAT_LINE))
    write("list.txt", "set/data/train.jsonl\n")
    assert find_task(path) == "chat"


def test_a_small_table_beside_a_corpus_does_not_choose():
    write("corpus/book.txt", "Once upon a time. " * 100)
    write("corpus/quiz.csv", "prompt,completion\na,b\n")
    assert find_task("corpus") == "pretraining"


def test_choosing_does_not_hold_a_huge_document_in_memory():
    assert find_task(write_rows("small.jsonl", [{"text": "a"}])) == "pretraining"
    write_rows("huge.jsonl", [{"text": "a" * (64 << 20)}])
    tracemalloc.start()
    task = find_task("huge.jsonl")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert task == "pretraining"
    assert peak_bytes < 32 << 20


def test_choosing_does_not_convert_the_other_columns_of_a_corpus():
    beyond_year_9999 = pyarrow.array([1 << 50], pyarrow.timestamp("ms"))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a"], "date": beyond_year_9999}), "a.parquet")
    assert find_task("a.parquet") == "pretraining"


def test_text_that_is_also_a_conversation_gets_a_warning(xb):
    job = write_job(data={"path": write_rows("a.jsonl", [TEXT_AND_ALPACA])})
    assert 'set train.objective = "chat"' in xb("check", job).out
    assert "train.objective" not in xb("check", job, "--set", "train.objective=pretraining").out


def test_the_keys_choose_where_the_data_is_on_another_machine(xb):
    assert find_task("/elsewhere/a.jsonl") == "pretraining"
    assert find_task("/elsewhere/a.jsonl", ["dpo.beta=0.2"]) == "dpo"
    assert find_task("/elsewhere/a.jsonl", packing=True) == "chat"

    # The script leaves the choice to the machine that has the rows.
    rendered = xb("render", "job.toml", "--platform", "cpu")
    assert rendered.status == 0
    assert "objective" not in rendered.out
    assert "no effect" not in rendered.err


def test_a_resumed_run_keeps_its_task(xb):
    rows = numbered_exchanges(4)
    job = write_rows_job(write_rows("a.jsonl", rows), train={"steps": 1})
    assert xb("train", job, "--platform", "cpu").status == 0

    write_rows("a.jsonl", [row | {"text": "a"} for row in rows])
    new_file = load_job(job, [])
    assert resolve_model(new_file).task.name == "pretraining"
    resumed_file, _ = with_inherited_settings(new_file)
    assert resolve_model(resumed_file).task.name == "chat"

    # Another run that starts from its weights, with other rows, chooses anew.
    write_rows("b.jsonl", [pair("a", "b", "c")])
    other_file = load_job(job, ["data.path=b.jsonl", "output.dir=other", "checkpoint.start_from=run"])
    assert resolve_model(with_inherited_settings(other_file)[0]).task.name == "dpo"


def test_choosing_loads_no_large_library():
    job = write_rows_job(write_rows("a.jsonl", [exchange("a", "b")]))
    script = (
        "import sys; from xbackend.job.file import open_job; from xbackend.data.task_choice import with_inferred_task;"
        f"print(with_inferred_task(open_job({job!r})).job.inferred_task.name,"
        "{'numpy', 'pyarrow', 'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "chat set()\n"

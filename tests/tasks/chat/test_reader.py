"""From files of rows to samples: labels, truncation, splits, blends, packing, the cache, and what `xb check` says."""

import json
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from xbackend.tasks.chat.packing import pack_lengths

from tests.data.corpora import write
from tests.jobs import CONFIGS, column, write_job
from tests.tasks.chat.row_files import (
    assistant,
    check_rows,
    decode,
    exchange,
    list_questions,
    numbered_exchanges,
    open_splits,
    pair,
    prepare_rows,
    user,
    write_rows,
    write_rows_job,
)
from xbackend.errors import InputError
from xbackend.job.schema import Job
from xbackend.job.task_spec import task_spec
from xbackend.spec.registry import family_spec

#: ChatML's tokens before the answer, besides the question: "<user\n", ">\n" and "<assistant\n".
HEADER_TOKENS = 19


def test_a_sample_is_one_conversation_with_its_answers_as_labels():
    turns = [user("Hi"), assistant("Hello"), user("Bye"), assistant("No", weight=0), user("?"), assistant("Ok")]
    sample = open_splits(write_rows("a.jsonl", [{"messages": [*turns, user("unanswered")]}])).train[0]

    text = "<user\nHi>\n<assistant\nHello>\n<user\nBye>\n<assistant\nNo>\n<user\n?>\n<assistant\nOk"
    assert decode(sample["tokens"]) == text
    assert decode(sample["labels"]) == "Hello>Ok>"
    assert sample["document_lengths"].tolist() == [len(text)]
    is_label = sample["labels"][:-1] != -100
    assert np.array_equal(sample["labels"][:-1][is_label], sample["tokens"][1:][is_label])


def test_truncation_is_counted_with_lines_and_invents_no_end_token(xb):
    rows = [exchange(f"q{number}", "short") for number in range(10)]
    for line in (2, 5, 9):
        rows[line - 1] = exchange("q" * 40, f"lost {line}")
    for line in (3, 7):
        rows[line - 1] = exchange(f"q{line}", "0123456789" * 3)
    write_rows("a.jsonl", rows)
    data = {"seq_len": 32, "shuffle": False}

    result = check_rows(xb, "a.jsonl", data=data)
    assert result.status == 0
    assert "10 rows read, 7 kept, 201 tokens, 54 labels, 2 cut, 3 dropped as too long" in result.out
    assert "cuts off all of an answer: a.jsonl, lines 2, 5, 9. The longest row needs 65" in result.out
    assert "lose part of their answers: a.jsonl, lines 3, 7." in result.out

    train = open_splits("a.jsonl", data=data).train
    assert [train.origin(index) for index in range(len(train))] == [f"a.jsonl:{n}" for n in (1, 3, 4, 6, 7, 8, 10)]
    assert len(train[1]["tokens"]) == 32
    assert decode(train[1]["labels"]) == "012345678901"


def test_a_row_is_whole_at_the_length_that_the_warning_names(xb):
    write_rows("a.jsonl", [exchange("q", "answer")])
    needed = HEADER_TOKENS + len("qanswer")
    assert f"The longest row needs {needed}" in check_rows(xb, "a.jsonl", data={"seq_len": needed - 1}).out
    assert decode(open_splits("a.jsonl", data={"seq_len": needed}).train[0]["labels"]) == "answer>"


@pytest.mark.parametrize(
    ("rows", "message"),
    [([exchange("q" * 200, "a")], "has no row left. 1 row(s) are dropped"), ([], "a.jsonl has no rows")],
)
def test_a_job_without_a_row_is_refused(xb, rows, message):
    result = xb("prepare", write_rows_job(write_rows("a.jsonl", rows), train={"objective": "chat"}))
    assert result.status == 2
    assert message in result.err


def test_a_pair_keeps_its_whole_prompt_on_both_sides_or_is_dropped(xb):
    rows = [pair("q", "yes", "n" * 50), pair("q" * 50, "yes", "no"), pair("r", "yes", ""), pair("s", "same", "same")]
    write_rows("a.jsonl", rows)
    data = {"seq_len": 32, "shuffle": False}
    train = open_splits("a.jsonl", data=data).train

    assert len(train) == 2
    assert decode(train[0]["tokens"]) == "<user\nq>\n<assistant\nyes" + "<user\nq>\n<assistant\n" + "n" * 12
    assert decode(train[0]["labels"]) == "yes>" + "n" * 13
    assert train[0]["document_lengths"].tolist() == [23, 32]
    printed = check_rows(xb, "a.jsonl", data=data).out
    assert "cuts off all of an answer: a.jsonl, line 2" in printed
    assert "an answer is empty: a.jsonl, line 3" in printed
    assert "teach no preference: a.jsonl, line 4" in printed


def test_a_pairs_index_is_dense_and_the_same_in_every_epoch():
    for name, count in (("a", 12), ("b", 6)):
        write_rows(f"{name}.jsonl", [pair(f"{name}{number}", "yes", "no") for number in range(count)])
    blend = [{"path": "a.jsonl", "weight": 1}, {"path": "b.jsonl", "weight": 2}]
    splits = open_splits(blend, data={"split": [2, 1]}, eval={"max_samples": 5})

    for dataset, count in ((splits.train, 12), (splits.validation, 5)):
        numbered = {(int(dataset[position]["index"]), dataset.origin(position)) for position in range(60)}
        assert len(dataset) == count
        assert sorted(index for index, _ in numbered) == list(range(count))
    assert sum(splits.train.origin(position).startswith("b") for position in range(60)) == 40


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_malformed_row_is_an_error_with_its_line(xb, name):
    rows = [exchange("a", "b"), exchange("c", "d"), {"messages": [user("e"), {"role": "robot", "content": "f"}]}]
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), name)
    else:
        write_rows(name, rows)
    result = xb("prepare", write_rows_job(name))
    assert result.status == 2
    location = "a.parquet, row 3" if name.endswith(".parquet") else "a.jsonl:3"
    assert f"{location}: turn 2 of 'messages' has the unknown role 'robot'" in result.err
    assert not list(Path("cache/tokens").glob("*.tokens"))


def test_what_the_template_leaves_out_or_refuses_is_reported_with_lines(xb):
    write(
        "plain.jinja",
        "{% for m in messages if m.role != 'system' %}{% if m.content == 'bad' %}{{ raise_exception('no') }}{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    )
    thinking = [user("a"), assistant("b", reasoning_content="hm"), user("c"), assistant("d", reasoning="so")]
    rows = [exchange("a", "b"), {"messages": thinking}, exchange("e", "f") | {"system": "Be brief."}]
    data = {"chat_template": "plain.jinja"}
    printed = check_rows(xb, write_rows("a.jsonl", rows), data=data).out
    assert "2 turn(s) lose their reasoning, which the chat template leaves out, in 1 row(s): a.jsonl, line 2" in printed
    assert "leaves out a system turn in 1 row(s): a.jsonl, line 3" in printed

    with pytest.raises(InputError, match=r"b\.jsonl:2: "):
        prepare_rows(write_rows("b.jsonl", [exchange("a", "b"), exchange("bad", "c")]), data=data)


def test_show_marks_the_labels_and_keeps_text_as_text(xb):
    token = "hf_" + "aB3" * 11 + "x"
    write_rows("a.jsonl", [exchange("Hi \x1b[2J", "Hé") | {"id": 1}, exchange("Key?", token)])
    printed = check_rows(xb, "a.jsonl", "--show", 5).out
    assert "Sample 1, from a.jsonl:1:" in printed
    assert r"'<|im_start|>user\nHi \x1b[2J<|im_end|>\n<|im_start|>assistant\n«Hé<|im_end|>»'" in printed
    assert "not read: 'id'" in printed
    assert token not in printed

    report = json.loads(check_rows(xb, "a.jsonl", "--show", 2, "--json").out)
    assert decode(np.array(report["samples"][0]["labels"])) == "Hé>"
    assert report["samples"][1]["tokens"] is None
    assert report["samples"][1]["labels"] is None
    assert report["corpora"][0]["read"][0]["rows"] == 2


def test_show_works_in_a_terminal_that_lacks_the_marks(xb):
    sys.stdout.reconfigure(encoding="gbk")
    try:
        result = check_rows(xb, write_rows("a.jsonl", [exchange("q", "yes")]), "--show", 1)
    finally:
        sys.stdout.reconfigure(encoding="utf-8")
    assert r"\xabyes<|im_end|>\xbb" in result.out


def test_show_names_the_sides_of_a_pair(xb):
    printed = check_rows(xb, write_rows("a.jsonl", [pair("q", "yes", "no")]), "--show", 1).out
    assert r"chosen: '<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«yes<|im_end|>»'" in printed
    assert r"rejected: '<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n«no<|im_end|>»'" in printed


def test_a_data_sets_own_splits_are_held_out_and_leaks_are_removed(xb):
    rows = numbered_exchanges(8)
    write_rows("set/train.jsonl", rows[:5])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[:5]), "set/train.parquet")
    write("set/validation.csv", "prompt,completion\nq4,aaaaaa\nq5,b\n")
    write_rows("set/test.jsonl", rows[6:])
    write("set/README.md", "A data set.\n")
    write("set/summary.json", '{"rows": 8}')

    splits = open_splits("set", data={"shuffle": False})
    assert list_questions(splits.train) == ["q0", "q1", "q2", "q3"]
    assert list_questions(splits.validation) == ["q4", "q5"]
    assert list_questions(splits.test) == ["q6", "q7"]
    printed = check_rows(xb, "set").out
    assert "train.jsonl: leaving out 1 row(s) that are also held out" in printed
    assert "train.parquet: its rows are all in other files" in printed

    with pytest.raises(InputError, match=r"every row of set/train\.jsonl is also held out"):
        open_splits("set/train.jsonl", eval={"path": write_rows("other.jsonl", rows)})


def test_a_short_row_that_is_held_out_is_removed_however_often_it_repeats():
    write_rows("a.jsonl", 3 * [exchange("leak", "b")] + [exchange("q", "b")])
    splits = open_splits("a.jsonl", eval={"path": write_rows("b.jsonl", [exchange("leak", "b")])})
    assert list_questions(splits.train) == ["q"]


def test_rows_that_learn_other_turns_are_no_repeats_but_are_still_held_out():
    def make_row(question, weight):
        return {"messages": [user(question), assistant("A", weight=weight), user("?"), assistant("B")]}

    write_rows("set/all_turns.jsonl", [make_row("q", 1), make_row("leak", 1)])
    write_rows("set/last_turns.jsonl", [make_row("q", 0), make_row("leak", 0)])
    held_out = write_rows("b.jsonl", [make_row("leak", 1)])
    train = open_splits("set", data={"shuffle": False}, eval={"path": held_out}).train
    assert [decode(train[index]["labels"]) for index in range(len(train))] == ["A>B>", "B>"]


def test_an_answer_that_looks_like_turns_is_text_if_its_column_has_other_text(capsys):
    answer = json.dumps([user("Hi"), assistant("Hello")])
    rows = [{"instruction": "Write a chat as JSON", "output": answer}, {"instruction": "Hi", "output": "Hello"}]
    train = open_splits(write_rows("a.jsonl", rows), data={"shuffle": False, "seq_len": 160}).train
    assert decode(train[0]["labels"]) == f"{answer}>"
    assert "in 1 row(s), text that looks like turns in JSON is read as text" in capsys.readouterr().err


def test_one_plain_answer_does_not_turn_a_column_of_turns_into_text():
    answers = [json.dumps([assistant("a")]), json.dumps([assistant("b")]), "c"]
    rows = [{"prompt": "Hi", "completion": answer} for answer in answers]
    train = open_splits(write_rows("a.jsonl", rows), data={"shuffle": False}).train
    assert [decode(train[index]["labels"]) for index in range(3)] == ["a>", "b>", "c>"]


def test_special_tokens_in_a_turn_and_empty_questions_are_reported(xb):
    rows = [exchange("a", "<think>b</think>c"), exchange("a", "b<|im_end|>"), exchange(" ", "b")]
    printed = check_rows(xb, write_rows("a.jsonl", rows)).out
    assert "own text has <|im_end|>, which the model cannot tell from the chat template's: a.jsonl, line 2" in printed
    assert "1 row(s) have an empty user turn, which is left as it is: a.jsonl, line 3" in printed
    assert "think>" not in printed


def test_malformed_rows_are_listed_together():
    formatted = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    no_answer = {"messages": [user("a")]}
    rows = [exchange("a", "b"), {"prompt": formatted, "completion": "Hello"}, no_answer, no_answer]
    with pytest.raises(InputError) as error:
        prepare_rows(write_rows("a.jsonl", rows))
    first, second = str(error.value).splitlines()
    assert "a.jsonl:2: a user's turn is already written in the chat template" in first
    assert "a.jsonl:3: this row has no assistant turn" in second
    assert "The row(s) at 4 have the same fault" in second


def test_turns_that_were_run_together_are_refused():
    turns = '{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "role": "user", "content": "c"}'
    write("a.jsonl", f'{json.dumps(exchange("a", "b"))}\n{{"messages": [{turns}]}}\n')
    with pytest.raises(InputError, match=r"a\.jsonl:2: an object has the key 'role' twice"):
        prepare_rows("a.jsonl")


def test_training_names_the_columns_that_it_does_not_read(capsys):
    prepare_rows(write_rows("a.jsonl", [exchange("a", "b") | {"persona": "A pirate."}]))
    assert "a.jsonl has columns or keys that are not read: 'persona'" in capsys.readouterr().err


def test_a_parquet_date_that_python_cannot_hold_is_named():
    columns = {"prompt": ["a"], "completion": ["b"], "date": pyarrow.array([2**31 - 1], pyarrow.date32())}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    with pytest.raises(InputError, match=r"a\.parquet cannot be read as Parquet"):
        prepare_rows("a.parquet")


def test_a_column_that_assigns_splits_is_refused():
    rows = [exchange("a", "b") | {"split": "train"}, exchange("c", "d") | {"split": "test"}]
    with pytest.raises(InputError, match="contains both training and held-out rows"):
        prepare_rows(write_rows("a.jsonl", rows))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"question": "prompt"}, 'goes on the right: { prompt = "question" }'),
        ({"prompt": "question", "completion": "answer", "system": "sytem"}, "names 'sytem' as the system"),
        ({"prompt": "qestion", "completion": "answer"}, "a.jsonl:1: this row is no conversation"),
    ],
)
def test_a_mistake_in_the_columns_is_refused(xb, columns, message):
    write_rows("a.jsonl", [{"question": "a", "answer": "b", "system": "c"}])
    result = xb("prepare", write_rows_job("a.jsonl", data={"columns": columns}))
    assert result.status == 2
    assert message in result.err


def test_packs_hold_each_training_conversation_once_and_whole(monkeypatch):
    monkeypatch.setattr("xbackend.tasks.chat.packing._WINDOW_ROWS", 32)
    write_rows("a.jsonl", numbered_exchanges(100))
    data = {"split": [9, 1], "seq_len": 128}
    alone = open_splits("a.jsonl", data=data)
    packed = open_splits("a.jsonl", data=data | {"packing": True})

    def list_documents(dataset):
        documents = []
        for index in range(len(dataset)):
            sample = dataset[index]
            assert sample["document_lengths"].sum() == len(sample["tokens"]) <= 128
            both = np.stack([sample["tokens"], sample["labels"]], axis=1)
            documents += [part.tolist() for part in np.split(both, np.cumsum(sample["document_lengths"])[:-1])]
        return documents

    documents = list_documents(packed.train)
    assert sorted(documents) == sorted(list_documents(alone.train))
    assert sum(map(len, documents)) > 0.85 * 128 * len(packed.train)
    assert list_documents(packed.validation) == list_documents(alone.validation)
    assert sorted(list_questions(packed.validation)) == [f"q{number}" for number in range(90, 100)]

    other_layout = open_splits("a.jsonl", data=data | {"packing": True, "cache": "other"}, parallel={"cp": 2})
    assert list_documents(other_layout.train) == documents


def test_each_length_goes_into_the_pack_that_it_fills_best():
    assert pack_lengths([3, 8, 5, 2], 10) == [[0, 2], [1, 3]]
    assert pack_lengths([10, 10], 10) == [[0], [1]]


def test_keys_of_another_task_are_refused_or_warned_about(xb):
    pairs = write_rows("pairs.jsonl", [pair("a", "b", "c")])
    assert "data.packing is not for DPO" in check_rows(xb, pairs, data={"packing": True}).out
    assert "lora.dropout has no effect" in check_rows(xb, pairs, lora={"dropout": 0.1}).out

    chats = write_rows("chats.jsonl", [exchange("a", "b")])
    printed = check_rows(xb, chats, data={"eod_mask_loss": True}, dpo={"beta": 0.5}, eval={"every_steps": 2}).out
    for key in ("data.eod_mask_loss", "dpo.beta", "eval.every_steps"):
        assert f"{key} has no effect" in printed

    write("a.txt", "Once upon a time. " * 10)
    assert "data.packing has no effect" in xb("check", write_job(data={"path": "a.txt", "packing": True})).out


def test_the_default_learning_rate_gets_a_warning_where_all_weights_are_tuned():
    def list_warnings(**tables):
        job = Job.model_validate({"model": {"source": "a/model"}, **tables})
        return list(task_spec("dpo").warnings(job, family_spec("llama").sizes(CONFIGS["llama"])))

    (warning,) = list_warnings()
    assert "Set it to about 1e-6" in warning
    assert list_warnings(optimizer={"lr": 1e-4}) == []
    assert list_warnings(lora={}) == []


def test_the_cache_is_reused_and_repaired_and_follows_the_rows(capsys):
    rows = numbered_exchanges(3)

    def prepare(path, **data):
        job, prepared = prepare_rows(path, data=data)
        return prepared.fingerprint(job), "tokenizing" in capsys.readouterr().err

    fingerprint, _ = prepare(write_rows("a.jsonl", rows))
    assert prepare("a.jsonl") == (fingerprint, False)
    (token_file,) = Path("cache/tokens").glob("*.tokens")
    token_file.write_bytes(token_file.read_bytes()[:-4])
    assert prepare("a.jsonl") == (fingerprint, True)

    write("b.json", json.dumps(rows, indent=2))
    assert prepare("b.json") == (fingerprint, True)
    assert prepare("a.jsonl", seq_len=30)[0] != fingerprint
    rows[0] = exchange("q0", "b")
    assert prepare(write_rows("a.jsonl", rows))[0] != fingerprint


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_rows():
    prepare_rows(write_rows("warm.jsonl", numbered_exchanges(2)))
    peaks = []
    for count in (3_000, 12_000):
        write_rows("a.jsonl", ({**row, "notes": "n" * 200} for row in numbered_exchanges(count)))
        tracemalloc.start()
        prepare_rows("a.jsonl", data={"packing": True})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (3 << 20)


@pytest.mark.parametrize("keys", [("data.packing=true",), ("dpo.beta=0.2",)])
def test_a_rehearsal_needs_neither_rows_nor_a_template(xb, keys):
    job = write_job(data={"path": "/elsewhere/a.jsonl", "tokenizer": "nobody/nothing"})
    result = xb("train", job, "--platform", "cpu", "--rehearse", "--devices", 1, "--output", "run", "--set", *keys)
    assert result.status == 0, result.err
    assert "are cut" not in result.err
    assert len(column("loss")) == 3
    assert np.isfinite(column("loss")).all()

"""Rows for the tests of chat and preference data, and jobs that read them with the byte tokenizer and ChatML."""

import json

from tests.commands import load_job
from tests.data.corpora import write
from tests.jobs import write_job
from xbackend.data.reader import load_reader
from xbackend.job.model import resolve_model


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def system(text):
    return {"role": "system", "content": text}


def exchange(question, answer):
    return {"messages": [user(question), assistant(answer)]}


def pair(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def numbered_exchanges(count, name="q"):
    """Return distinct rows whose answers differ in length."""
    return [exchange(f"{name}{number}", "a" * (1 + number * 7 % 23)) for number in range(count)]


def write_rows(name, rows):
    write(name, "".join(f"{json.dumps(row, ensure_ascii=False)}\n" for row in rows))
    return name


def write_rows_job(path, *, data=None, **tables):
    """Write a job that trains on `path` and names no task. `data` has more `[data]` keys."""
    data = {"path": path, "seq_len": 96, "chat_template": "chatml", "cache": "cache", **(data or {})}
    return write_job(data=data, **tables)


def prepare_rows(path, *, data=None, **tables):
    """Return the job that trains on `path`, and its prepared data."""
    file = load_job(write_rows_job(path, data=data, **tables), [])
    model = resolve_model(file)
    return file.job, load_reader(model).prepare(file, model)


def open_splits(path, *, data=None, **tables):
    job, prepared = prepare_rows(path, data=data, **tables)
    return prepared.splits(job)


def check_rows(xb, path, *arguments, data=None, **tables):
    return xb("check", write_rows_job(path, data=data, **tables), *arguments)


def decode(tokens):
    """Return the text of byte tokens, with ChatML's two tokens as `<` and `>`, and without labels of -100."""
    byte_by_token = {254: ord("<"), 255: ord(">")}
    return bytes(byte_by_token.get(token, token) for token in tokens.tolist() if token >= 0).decode()


def list_questions(dataset):
    """Return the user turns of one epoch, in order."""
    questions = []
    for index in range(len(dataset)):
        turns = decode(dataset[index]["tokens"]).split("<user\n")[1:]
        questions += [turn.partition(">")[0] for turn in turns]
    return questions

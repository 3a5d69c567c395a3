"""Faults that a rank meets at a chosen moment."""

import functools
import json
import os
from pathlib import Path

from tests.checkpoint.runs import assert_identical, stored
from tests.harness import wrap
from tests.jobs import read_metrics
from xbackend.engines.base import Engine


def _install(action, step, rank, once):
    def backward(original, engine, batches):
        is_due = engine.optimizer_steps == step - 1 and int(os.environ["LOCAL_RANK"]) == rank
        if is_due and not (once and Path("struck").exists()):
            Path("struck").touch()
            action()
        return original(engine, batches)

    Path(f"pid-{os.getpid()}").touch()
    wrap(Engine, "backward", backward)


def in_update(step, action, *arguments, rank=1, once=True):
    return functools.partial(_install, functools.partial(action, *arguments), step, rank, once)


def kill_self(number):
    os.kill(os.getpid(), number)


def worker_ids():
    return [int(path.name[4:]) for path in Path().glob("pid-*")]


def events(run="run"):
    return [json.loads(line) for line in Path(run, "events.jsonl").read_text().splitlines()]


def history(run="run"):
    return [(event["event"], event["step"]) for event in events(run)]


def assert_same_run(run, expected):
    keys = ("step", "loss", "grad_norm", "lr", "eval_loss")
    assert [list(map(line.get, keys)) for line in read_metrics(run)] == [
        list(map(line.get, keys)) for line in read_metrics(expected)
    ]
    assert_identical(stored(run), stored(expected))

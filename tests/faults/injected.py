"""Injecting a fault into a rank at a chosen update, and reading what a run made of it."""

import functools
import json
import os
from pathlib import Path

from tests.checkpoint.runs import assert_identical, read_saved_tensors
from tests.harness import wrap
from tests.jobs import read_metrics
from xbackend.engines.base import Engine

#: This file, in the test's folder, exists once a fault has been injected. It outlasts a restart of the workers.
INJECTED_MARK = Path("fault-injected")
#: The metrics that must not change by a bit when a run is interrupted.
EXACT_METRICS = ("step", "loss", "grad_norm", "lr", "eval_loss")


def in_update(step, action, *arguments, rank=1, once=True):
    """Return a `fault` for `train` that calls `action(*arguments)` on one rank, as update `step` begins.

    With `once`, workers that are started again do not meet the fault a second time.
    """
    bound_action = functools.partial(action, *arguments)
    return functools.partial(_install, bound_action, step=step, rank=rank, once=once)


def _install(action, *, step, rank, once):
    """Patch the engine in this worker, and leave a file that has the worker's process id in its name."""

    def backward(original, engine, batches):
        is_due = engine.optimizer_steps == step - 1 and int(os.environ["LOCAL_RANK"]) == rank
        is_spent = once and INJECTED_MARK.exists()
        if is_due and not is_spent:
            INJECTED_MARK.touch()
            action()
        return original(engine, batches)

    Path(f"pid-{os.getpid()}").touch()
    wrap(Engine, "backward", backward)


def kill_self(number):
    """Send this process a signal."""
    os.kill(os.getpid(), number)


def worker_ids():
    """Return the process ids of all workers that were started with an `in_update` fault."""
    return [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]


def read_events(run="run"):
    """Return the run's events, oldest first."""
    lines = Path(run, "events.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_event_history(run="run"):
    """Return the kind and the update of each of the run's events."""
    return [(event["event"], event["step"]) for event in read_events(run)]


def assert_same_run(run, expected):
    """Assert that two runs have the same metrics and the same last checkpoint, bit for bit."""
    assert _exact_metrics(run) == _exact_metrics(expected)
    assert_identical(read_saved_tensors(run), read_saved_tensors(expected))


def _exact_metrics(run):
    rows = []
    for metrics in read_metrics(run):
        rows.append({name: metrics.get(name) for name in EXACT_METRICS})
    return rows

"""Every command in the README and the docs is run, or `table.py` says why not."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.docs.pages import PAGES, ROOT, all_examples, block_languages, is_runnable
from tests.docs.shell import run_command, run_python
from tests.docs.table import TABLE, USUAL_FILES, NotHere, Run, find_key, find_row

SLOW_MARKS = [pytest.mark.exhaustive, pytest.mark.timeout(900)]


class Step(NamedTuple):
    """One command of an example, with the row that says how to run it."""

    command: str
    row: Run


def _all_commands():
    """Yield the page and the text of every command in the docs."""
    for example in all_examples():
        for command in example.commands:
            yield example.page, command


def _runnable_steps(example):
    steps = []
    for command in example.commands:
        row = find_row(example.page, command)
        if isinstance(row, Run):
            steps.append(Step(command, row))
    return steps


def _cases():
    """Yield up to two cases for each example.

    The default case leaves out the slow commands. The exhaustive case runs everything up to the last slow command.
    """
    for example in all_examples():
        steps = _runnable_steps(example)

        quick_steps = [step for step in steps if not step.row.slow]
        if quick_steps:
            yield pytest.param(example, quick_steps, id=f"{example.page}: {quick_steps[0].command}")

        slow_indexes = [index for index, step in enumerate(steps) if step.row.slow]
        if slow_indexes:
            first_slow_step = steps[slow_indexes[0]]
            needed_steps = steps[: slow_indexes[-1] + 1]
            yield pytest.param(example, needed_steps, id=f"{example.page}: {first_slow_step.command}", marks=SLOW_MARKS)


@pytest.fixture(scope="session")
def written_paths():
    """Map each writer in `given.py` to the path that it has written, so that a writer runs once per session."""
    return {}


@pytest.fixture
def provide(xb, written_paths, tmp_path_factory):
    """Return a function that copies a writer's file or folder into the working folder, under a given name."""

    def copy_to_working_folder(name, writer):
        if writer not in written_paths:
            folder = tmp_path_factory.mktemp("given")
            with contextlib.chdir(folder):
                writer(xb, folder / "made")
            written_paths[writer] = folder / "made"

        original = written_paths[writer]
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if original.is_dir():
            shutil.copytree(original, name)
        else:
            shutil.copy(original, name)

    return copy_to_working_folder


def _needed_files(step):
    """Return the writer of each file that the step reads, by the file's name."""
    before_redirection = step.command.partition(" > ")[0]
    words = re.split(r"[ =]", before_redirection)
    usual_files = {word: USUAL_FILES[word] for word in words if word in USUAL_FILES}
    return usual_files | step.row.files


@pytest.mark.parametrize(("example", "steps"), list(_cases()))
def test_an_example_runs(example, steps, xb, provide, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    writes_its_own_job = any(command.startswith("xb init") for command in example.commands)
    if not writes_its_own_job:
        provide("xb.toml", USUAL_FILES["xb.toml"])

    for step in steps:
        row = step.row
        for name, writer in _needed_files(step).items():
            if not Path(name).exists():
                provide(name, writer)
        for setup_command in row.setup_commands:
            result = run_command(setup_command, xb, capsys)
            assert result.status == 0, f"{setup_command}\n{result.output}"

        command = step.command
        for old, new in row.replacements.items():
            command = command.replace(old, new)
        if example.code:
            result = run_python(example.code)
        else:
            result = run_command(command, xb, capsys, extra_arguments=row.extra_arguments)

        transcript = f"{command} {row.extra_arguments}\n{result.output}"
        assert result.status == row.status, transcript
        assert row.prints in result.output, transcript


def test_every_command_is_run_or_has_a_reason():
    without_row = [f"{page}: {command}" for page, command in _all_commands() if find_row(page, command) is None]
    assert without_row == []


@pytest.mark.parametrize("page", PAGES)
def test_no_block_is_in_a_language_that_would_hide_its_commands(page):
    assert block_languages(page) <= {"bash", "python", "toml", "", "text", "jinja", "json"}


def test_every_row_is_of_a_command_in_the_docs():
    used_keys = {find_key(page, command) for page, command in _all_commands()}
    assert TABLE.keys() - used_keys == set()


def test_the_tests_that_rows_name_exist():
    for row in TABLE.values():
        if isinstance(row, NotHere) and row.test:
            file, _, name = row.test.partition("::")
            assert f"def {name}(" in (ROOT / file).read_text(), row.test


def test_a_span_is_runnable_only_if_it_is_a_complete_command():
    complete = [
        "xb check",
        "xb trian",
        "xb export a b --merge",
        "make new",
        "ci/a-b",
        "A=1 torchrun x.py",
        "python -m x",
    ]
    partial = [
        "xb export --merge",
        "xb train [JOB]",
        "xb plan --hardware",
        "torchrun ... -m xbackend",
        "make",
        "--json",
    ]

    runnable = [span for span in complete + partial if is_runnable(span)]
    assert runnable == complete

"""Every command in the README and the docs is run, or `table.py` says why not."""

import contextlib
import re
import shutil
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, is_whole, languages, passages
from tests.docs.shell import run_code, run_line
from tests.docs.table import TABLE, USUAL, NotHere, Run, key_of, row_of

COMMANDS = [(passage.page, command) for passage in passages() for command in passage.commands]
SLOW = [pytest.mark.exhaustive, pytest.mark.timeout(900)]


def _cases():
    """A passage without its slow commands, and for `make test-exhaustive` up to the last of those."""
    for passage in passages():
        rows = [(command, row_of(passage.page, command)) for command in passage.commands]
        rows = [(command, row) for command, row in rows if isinstance(row, Run)]
        if quick := [(command, row) for command, row in rows if not row.slow]:
            yield pytest.param(passage, quick, id=f"{passage.page}: {quick[0][0]}")
        if slow := [index for index, (_, row) in enumerate(rows) if row.slow]:
            name = f"{passage.page}: {rows[slow[0]][0]}"
            yield pytest.param(passage, rows[: slow[-1] + 1], id=name, marks=SLOW)


@pytest.fixture(scope="session")
def made():
    """Where each function of `given` has written its file."""
    return {}


@pytest.fixture
def provide(xb, made, tmp_path_factory):
    def copy(name, make):
        if make not in made:
            with contextlib.chdir(folder := tmp_path_factory.mktemp("given")):
                make(xb, folder / "made")
            made[make] = folder / "made"
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if made[make].is_dir() else shutil.copy)(made[make], name)

    return copy


@pytest.mark.parametrize(("passage", "rows"), list(_cases()))
def test_a_passage_runs(passage, rows, xb, provide, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if not any(command.startswith("xb init") for command in passage.commands):
        provide("xb.toml", USUAL["xb.toml"])
    for command, row in rows:
        named = {word: USUAL[word] for word in re.split(r"[ =]", command.partition(" > ")[0]) if word in USUAL}
        for name, make in (named | row.files).items():
            if not Path(name).exists():
                provide(name, make)
        for line in row.before:
            status, output = run_line(line, "", xb, capsys)
            assert status == 0, f"{line}\n{output}"
        for old, new in row.swap.items():
            command = command.replace(old, new)
        status, output = run_code(passage.code) if passage.code else run_line(command, row.add, xb, capsys)
        assert status == row.status and row.shows in output, f"{command} {row.add}\n{output}"


def test_every_command_is_run_or_has_a_reason():
    assert [f"{page}: {command}" for page, command in COMMANDS if row_of(page, command) is None] == []


def test_no_block_is_in_a_language_that_would_hide_its_commands():
    used = {language for page in PAGES for language in languages(page)}
    assert used <= {"bash", "python", "toml", "", "text", "jinja", "json"}


def test_every_row_is_of_a_command_in_the_docs():
    assert TABLE.keys() - {key_of(page, command) for page, command in COMMANDS} == set()


def test_the_tests_that_rows_name_exist():
    for row in (row for row in TABLE.values() if isinstance(row, NotHere) and row.test):
        file, _, name = row.test.partition("::")
        assert f"def {name}(" in (ROOT / file).read_text(), row.test


def test_a_span_is_a_command_only_if_it_is_whole():
    whole = ["xb check", "xb trian", "xb export a b --merge", "make new", "ci/a-b", "A=1 torchrun x.py", "python -m x"]
    parts = ["xb export --merge", "xb train [JOB]", "xb plan --hardware", "torchrun ... -m xbackend", "make", "--json"]
    assert list(filter(is_whole, whole + parts)) == whole

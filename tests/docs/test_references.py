"""The flags, keys, files and links that the pages name exist, and their TOML loads."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.docs.pages import (
    MANUAL,
    PAGES,
    ROOT,
    XB,
    bash_commands,
    code_blocks,
    code_spans,
    heading_anchors,
    link_targets,
)
from xbackend.hardware.table import find_hardware_by_name
from xbackend.job.file import parse_job
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job

JOB_KEYS = known_keys(Job)
#: Flags that a page gives alone, and that belong to another program.
OTHER_PROGRAMS_FLAGS = {
    "--gres",
    "--mm-model",
    "--mm-data",
    "--results",
    "--tiny",
    "--bytes",
    "--search",
    "--plain",
    "--engine",
    "--recompute",
    "--train_fps",
    "--input_dir",
    "--join",
    "--token",
    "--api-key",
    "--tokenizer",
    "--id_token",
    "--append-eod",
    "--calculate-per-token-loss",
    "--eod-mask-loss",
    "--fix-sub-seq-length",
    "--reset-attention-mask",
    "--reset-position-ids",
}
#: Spans that look like a job's key, and are something else.
NOT_JOB_KEYS = {"optimizer.exp_avg.NAME", "optimizer.exp_avg_sq.NAME", "ema.NAME"}
ENTRY_POINT_GROUPS = {"xbackend.backends", "xbackend.engines", "xbackend.models", "xbackend.tasks"}

_FILE_NAME = re.compile(r".*\.(json|jsonl|toml|py|mp4|png|partial|html|txt|safetensors)")
_SOURCE_PATH = re.compile(
    r"(xbackend|backends|models|tasks|templates|tools|benchmarks|tests|ci|docs|examples)/[a-z_/.-]*"
)
_XB_CALL = re.compile(r"(?:^xb|-m xbackend) (?P<subcommand>[a-z]+)(?P<arguments>.*)")
_FLAG = re.compile(r"(?<!\S)--[a-z][\w-]*")
_SET_OPTION_KEY = re.compile(r"--set '?([a-z][\w.]*)")
#: A span such as `train.steps` or `train.steps = 3`.
_DOTTED_KEY = re.compile(r"(?P<key>(?P<table>\w+)\.[\w.]+)( ?=.*)?")
_TABLE_HEADER = re.compile(r"^\[([a-z]+)\]$")

each_page = pytest.mark.parametrize("page", PAGES)


def _spans_and_commands(page):
    """Return the page's inline code spans, and the commands of its bash blocks."""
    texts = code_spans(page)
    for block in code_blocks(page, "bash"):
        texts += bash_commands(block)
    return texts


def _accepted_flags(*commands):
    """Return every flag that any of these click commands takes."""
    flags = {"--help"}
    for command in commands:
        for parameter in command.params:
            flags.update(parameter.opts, parameter.secondary_opts)
    return flags


def _unknown_flags(text):
    """Return the flags in a span or a command that `xb` does not take. Other programs' commands are not checked."""
    call = _XB_CALL.search(text)
    if call:
        accepted = _accepted_flags(XB.commands[call["subcommand"]])
        # The words after `--` belong to an imported script.
        text = call["arguments"].partition(" -- ")[0]
    elif text.startswith(("--", "xb ")):
        accepted = _accepted_flags(XB, *XB.commands.values()) | OTHER_PROGRAMS_FLAGS
    else:
        return []
    return [flag for flag in _FLAG.findall(text) if flag not in accepted]


def _mentioned_keys(page):
    """Return the dotted keys and the tables of a job that the page names."""
    keys = set()
    for text in _spans_and_commands(page):
        keys.update(_SET_OPTION_KEY.findall(text))

    for span in code_spans(page):
        keys.update(_TABLE_HEADER.findall(span))
        dotted = _DOTTED_KEY.fullmatch(span)
        if dotted and dotted["table"] in JOB_KEYS and not _FILE_NAME.fullmatch(dotted["key"]):
            keys.add(dotted["key"])

    # `flags.NAME` is a flag of an imported script.
    return {key for key in keys - NOT_JOB_KEYS if not key.startswith("flags.")}


def _is_job_key(key):
    """Return whether the schema has this dotted key, or the key is inside a free-form table such as `model.config`."""
    if key in JOB_KEYS:
        return True

    parts = key.split(".")
    parents = [".".join(parts[:count]) for count in range(1, len(parts))]
    return any(parent in JOB_KEYS and _takes_any_key(parent) for parent in parents)


def _takes_any_key(key):
    """Return whether the schema types this key as a dict."""
    table, _, name = key.partition(".")
    if name:
        table_class = next(kind for kind in JOB_KEYS[table] if hasattr(kind, "model_fields"))
        field = table_class.model_fields[name]
    else:
        field = Job.model_fields[table]
    return "dict[" in str(field.annotation)


def _link_resolves(page, link):
    """Return whether a relative link's file exists, and has the heading that the link names."""
    file, _, anchor = link.partition("#")
    target = ROOT / page
    if file:
        target = (target.parent / file).resolve()

    if not target.exists():
        return False
    return not anchor or anchor in heading_anchors(target)


@each_page
def test_the_flags_that_a_page_names_exist(page):
    unknown = []
    for text in _spans_and_commands(page):
        unknown += _unknown_flags(text)
    assert unknown == []


@each_page
def test_the_job_keys_that_a_page_names_exist(page):
    unknown = [key for key in _mentioned_keys(page) if not _is_job_key(key)]
    assert unknown == []


@each_page
def test_the_toml_blocks_of_a_page_load(page):
    for block in code_blocks(page, "toml"):
        tables = tomllib.loads(block)
        is_pyproject = "project" in tables or "build-system" in tables
        is_hardware = any("like" in table or "tflops" in table for table in tables.values())

        if is_pyproject:
            groups = tables["project"].get("entry-points", {})
            assert groups.keys() <= ENTRY_POINT_GROUPS
        elif is_hardware:
            Path("hardware.toml").write_text(block)
            last_row_name = list(tables)[-1]
            assert find_hardware_by_name("hardware.toml").name == last_row_name
        else:
            assert parse_job(block, page).model_fields_set >= tables.keys()


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_the_links_of_a_page_resolve(page):
    relative_links = [link for link in link_targets(page) if "://" not in link]
    broken = [link for link in relative_links if not _link_resolves(page, link)]
    assert broken == []


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    paths = [span for span in code_spans(page) if _SOURCE_PATH.fullmatch(span)]
    missing = [path for path in paths if not (ROOT / path).exists()]
    assert missing == []


def test_the_index_lists_every_page_of_the_manual():
    index = "docs/README.md"
    listed = {f"docs/{link}" for link in link_targets(index)}
    assert set(MANUAL) - listed == {index}


def test_the_readme_links_to_the_index():
    assert "docs/README.md" in link_targets("README.md")

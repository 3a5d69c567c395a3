"""The flags, keys, files and links that the pages name exist, and their TOML loads."""

import re
import tomllib
from pathlib import Path

import pytest

from tests.docs.pages import PAGES, ROOT, XB, anchors, blocks, lines, links, spans
from xbackend.hardware.table import named_hardware
from xbackend.job.file import parse_job
from xbackend.job.problems import known_keys
from xbackend.job.schema import Job

KEYS = known_keys(Job)
#: Flags that a page gives alone, and that belong to another program.
OTHERS_FLAGS = {
    "--gres",
    "--mm-model",
    "--mm-data",
    "--results",
    "--tiny",
    "--bytes",
    "--train_fps",
    "--input_dir",
    "--join",
    "--token",
    "--api-key",
    "--tokenizer",
    "--id_token",
}
#: Spans that look like a job's key, and are something else.
NOT_KEYS = {"optimizer.exp_avg.NAME", "optimizer.exp_avg_sq.NAME", "ema.NAME"}
_FILE = re.compile(r".*\.(json|jsonl|toml|py|mp4|png|partial|html|txt|safetensors)")

each_page = pytest.mark.parametrize("page", PAGES)


def _fragments(page):
    return [*spans(page), *(line for block in blocks(page, "bash") for line in lines(block))]


def _flags(*commands):
    return {"--help"} | {flag for c in commands for p in c.params for flag in (*p.opts, *p.secondary_opts)}


def _is_key(key):
    """Also one inside a table that takes any key, such as `model.config`."""
    parts = key.split(".")
    parents = (".".join(parts[:count]) for count in range(1, len(parts)))
    return key in KEYS or any(parent in KEYS and _is_open(parent) for parent in parents)


def _is_open(key):
    table, _, name = key.partition(".")
    owner = next(kind for kind in KEYS[table] if hasattr(kind, "model_fields")) if name else Job
    return "dict[" in str(owner.model_fields[name or table].annotation)


@each_page
def test_its_flags_exist(page):
    wrong = []
    for text in _fragments(page):
        if match := re.search(r"(?:^xb|-m xbackend) ([a-z]+)(.*)", text):
            known, text = _flags(XB.commands[match[1]]), match[2].partition(" -- ")[0]
        elif text.startswith(("--", "xb ")):
            known = _flags(XB, *XB.commands.values()) | OTHERS_FLAGS
        else:
            continue
        wrong += [flag for flag in re.findall(r"(?<!\S)--[a-z][\w-]*", text) if flag not in known]
    assert wrong == []


@each_page
def test_its_keys_exist(page):
    keys = {key for text in _fragments(page) for key in re.findall(r"--set '?([a-z][\w.]*)", text)}
    for span in spans(page):
        if (match := re.fullmatch(r"((\w+)\.[\w.]+)( ?=.*)?", span)) and match[2] in KEYS:
            keys |= set() if _FILE.fullmatch(match[1]) else {match[1]}
        keys |= set(re.findall(r"^\[([a-z]+)\]$", span))
    # `flags.NAME` is a flag of an imported script.
    assert [key for key in keys - NOT_KEYS if not _is_key(key) and not key.startswith("flags.")] == []


@each_page
def test_its_toml_loads(page):
    for block in blocks(page, "toml"):
        tables = tomllib.loads(block)
        if "project" in tables or "build-system" in tables:
            groups = tables["project"].get("entry-points", {})
            assert groups.keys() <= {"xbackend.backends", "xbackend.engines", "xbackend.models", "xbackend.tasks"}
        elif any("like" in table or "tflops" in table for table in tables.values()):
            Path("hardware.toml").write_text(block)
            assert named_hardware("hardware.toml").name == list(tables)[-1]
        else:
            assert parse_job(block, page).model_fields_set >= tables.keys()


@each_page
def test_its_links_resolve(page):
    broken = []
    for link in (link for link in links(page) if "://" not in link):
        file, _, anchor = link.partition("#")
        target = ((ROOT / page).parent / file if file else ROOT / page).resolve()
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@each_page
def test_the_source_files_that_it_names_exist(page):
    folders = "xbackend|backends|models|templates|benchmarks|tests|ci|docs|examples"
    paths = [span for span in spans(page) if re.fullmatch(rf"({folders})/[a-z_/.-]*", span)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - set(links("README.md")) == set()

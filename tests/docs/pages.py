"""What the Markdown pages hold: commands, code, links and headings."""

import functools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import typer
from markdown_it import MarkdownIt

from xbackend.cli.commands import app

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]
XB = typer.main.get_command(app)
_COMMAND = re.compile(r"(\w+=\S+ )*((xb|make|torchrun|python -m) .+|bash [^-].*|ci/[\w.-]+( .+)?)")
_PLACEHOLDER = re.compile(r"(^|[ =])([A-Z]+|\[.*\])($| )|\.\.\.")


@dataclass(frozen=True)
class Passage:
    """Commands that a reader runs in turn, in one folder: a bash block's lines, a Python block, or an inline span."""

    page: str
    commands: tuple[str, ...]
    #: A Python block's code. Its one command is then `python` and its number in the page, from 1.
    code: str = ""


@functools.cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def _inline(page, kind):
    return [child for token in _tokens(page) for child in token.children or () if child.type == kind]


def blocks(page, language):
    return [token.content for token in _tokens(page) if token.type == "fence" and token.info == language]


def languages(page):
    return {token.info for token in _tokens(page) if token.type == "fence"}


def spans(page):
    return [token.content for token in _inline(page, "code_inline")]


def links(page):
    return [token.attrs["href"] for token in _inline(page, "link_open")] + [
        token.attrs["src"] for token in _inline(page, "image")
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = _tokens(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def lines(block):
    """A bash block's commands, without comments."""
    bare = (re.sub(r"(^|\s)#.*", "", line).strip() for line in re.sub(r"\s*\\\n\s*", " ", block).splitlines())
    return tuple(filter(None, bare))


def is_whole(span):
    """Whether an inline span can be run as it stands, unlike `xb export --merge` or `xb train [JOB]`."""
    if not _COMMAND.fullmatch(span) or _PLACEHOLDER.search(span):
        return False
    program, name, *words = [*shlex.split(span), ""]
    if program != "xb" or name not in XB.commands:
        return True
    parameters, words = XB.commands[name].params, words[:-1]
    given = next((index for index, word in enumerate(words) if word.startswith("-")), len(words))
    lacks_value = any(words[-1:] == [flag] for p in parameters if not getattr(p, "is_flag", True) for flag in p.opts)
    return given >= sum(parameter.required for parameter in parameters) and not lacks_value


@functools.cache
def passages():
    """Every block, and each inline command that no block or earlier span has."""
    found = []
    for page in PAGES:
        found += [Passage(page, lines(block)) for block in blocks(page, "bash")]
        found += [Passage(page, (f"python {n}",), code) for n, code in enumerate(blocks(page, "python"), 1)]
    for page in PAGES:
        for span in filter(is_whole, spans(page)):
            if not any(span in passage.commands for passage in found):
                found.append(Passage(page, (span,)))
    return found

"""Reads the commands, code, links and headings out of the Markdown pages."""

import functools
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import typer
from markdown_it import MarkdownIt

from xbackend.cli.commands import app

ROOT = Path(__file__).parents[2]
#: The pages of the manual, as paths from the repository's root.
MANUAL = sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))
PAGES = ["README.md", *MANUAL]
#: The `xb` command as click describes it, with its subcommands in `commands`.
XB = typer.main.get_command(app)

#: A call of a program that the pages use, perhaps after assignments to variables.
_COMMAND = re.compile(r"(\w+=\S+ )*((xb|make|torchrun|python -m) .+|bash [^-].*|ci/[\w.-]+( .+)?)")
#: Text that the reader must replace: `NAME`, `[JOB]` or `...`.
_PLACEHOLDER = re.compile(r"(^|[ =])([A-Z]+|\[.*\])($| )|\.\.\.")


@dataclass(frozen=True)
class Example:
    """Commands that a reader runs in turn, in one folder: a bash block's lines, a Python block, or an inline span."""

    page: str
    commands: tuple[str, ...]
    #: A Python block's code. The example's one command is then `python N`, for the page's N-th Python block.
    code: str = ""


@functools.cache
def _tokens(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return MarkdownIt().enable("table").parse(text)


def _inline_tokens(page, token_type):
    """Return the page's tokens of one type from inside its paragraphs, headings and table cells."""
    found = []
    for token in _tokens(page):
        children = token.children or ()
        found += [child for child in children if child.type == token_type]
    return found


def code_blocks(page, language):
    """Return the text of each fenced block in that language."""
    return [token.content for token in _tokens(page) if token.type == "fence" and token.info == language]


def block_languages(page):
    """Return the languages that the page's fenced blocks state."""
    return {token.info for token in _tokens(page) if token.type == "fence"}


def code_spans(page):
    """Return the text of each inline span between backticks."""
    return [token.content for token in _inline_tokens(page, "code_inline")]


def link_targets(page):
    """Return the target of each link and image."""
    links = [token.attrs["href"] for token in _inline_tokens(page, "link_open")]
    images = [token.attrs["src"] for token in _inline_tokens(page, "image")]
    return links + images


def heading_anchors(page):
    """Return the anchors that GitHub makes from the page's headings."""
    tokens = _tokens(page)
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            title = tokens[index + 1].content.lower()
            without_punctuation = re.sub(r"[^\w -]", "", title)
            anchors.add(without_punctuation.replace(" ", "-"))
    return anchors


def bash_commands(block):
    """Return a bash block's commands, with continued lines joined and comments removed."""
    joined = re.sub(r"\s*\\\n\s*", " ", block)
    commands = []
    for line in joined.splitlines():
        command = re.sub(r"(^|\s)#.*", "", line).strip()
        if command:
            commands.append(command)
    return tuple(commands)


def is_runnable(span):
    """Return whether an inline span can be run as it stands, unlike `xb export --merge` or `xb train [JOB]`."""
    if not _COMMAND.fullmatch(span) or _PLACEHOLDER.search(span):
        return False

    program, *arguments = shlex.split(span)
    if program != "xb" or arguments[0] not in XB.commands:
        # A misspelt subcommand counts as runnable, so that running it fails a test.
        return True

    subcommand, *words = arguments
    parameters = XB.commands[subcommand].params
    required_count = sum(parameter.required for parameter in parameters)
    return _count_positional(words) >= required_count and not _is_missing_last_value(words, parameters)


def _count_positional(words):
    """Return the number of words before the first option."""
    for index, word in enumerate(words):
        if word.startswith("-"):
            return index
    return len(words)


def _is_missing_last_value(words, parameters):
    """Return whether the last word is an option that needs a value after it."""
    if not words:
        return False

    for parameter in parameters:
        # Positional parameters have no `is_flag`.
        takes_value = not getattr(parameter, "is_flag", True)
        if takes_value and words[-1] in parameter.opts:
            return True
    return False


@functools.cache
def all_examples():
    """Return every bash and Python block, and each runnable span that no block or earlier span already has."""
    examples = []
    for page in PAGES:
        for block in code_blocks(page, "bash"):
            examples.append(Example(page, bash_commands(block)))
        for number, code in enumerate(code_blocks(page, "python"), start=1):
            examples.append(Example(page, (f"python {number}",), code))

    for page in PAGES:
        for span in code_spans(page):
            is_known = any(span in example.commands for example in examples)
            if is_runnable(span) and not is_known:
                examples.append(Example(page, (span,)))
    return examples

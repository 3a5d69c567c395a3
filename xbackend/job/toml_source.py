"""Recover from the text of a job file what `tomllib` discards: line numbers, and the spelling of values.

The line numbers are used only in messages, so they are found with regular expressions instead of a full parser.
"""

import re
import tomllib

import tomlkit

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.secrets import HIDDEN, mask_secrets

#: A line that is quoted in a message is truncated to this many characters.
_MAX_QUOTED_LINE_LENGTH = 200
_TABLE_HEADER = re.compile(r"\s*\[+\s*(?P<table>[\w.-]+)\s*\]")
_KEY_AND_EQUALS_SIGN = re.compile(r"""\s*["']?(?P<key>[\w.-]+)["']?\s*=""")
_TOMLLIB_MESSAGE = re.compile(r"(?P<cause>.*) \(at line (?P<line>\d+), column \d+\)")
_ENV_HEADER = re.compile(r"""\[+\s*["']?env\b""")
#: Matches the part of a line before a variable's value, such as `export NAME=` or `NAME: `. A line that merely ends in
#: `=` does not match, because it may be a Base64 secret.
_VARIABLE_NAME = re.compile(r"""(?:export +)?[\w."'-]+ *[=:](?=.*[^=]) *""")


def find_key_lines(text: str) -> dict[str, int]:
    """Return the 1-based line number at which each table and each dotted key first appears.

    For example, a `[train]` header followed by `steps = 3` gives `{"train": 1, "train.steps": 2}`.
    """
    lines: dict[str, int] = {}
    prefix = ""
    for number, line in enumerate(text.split("\n"), start=1):
        header = _TABLE_HEADER.match(line)
        if header:
            prefix = f"{header['table']}."
            lines.setdefault(header["table"], number)
            continue
        assignment = _KEY_AND_EQUALS_SIGN.match(line)
        if assignment:
            lines.setdefault(prefix + assignment["key"], number)
    return lines


def explain_syntax_error(text: str, source: str, error: tomllib.TOMLDecodeError) -> str:
    """Return tomllib's error as a message that names `source` and quotes the line, without any secret in it."""
    located = _TOMLLIB_MESSAGE.fullmatch(str(error))
    if not located:
        return f"{source}: not valid TOML: {error}."

    number = int(located["line"])
    message = f"{source}:{number}: not valid TOML: {located['cause']} in `{_quote_line(text, number)}`."
    if located["cause"] == "Invalid value":
        message += " Text needs quotes, and true and false are lower case."
    return message


def _quote_line(text: str, number: int) -> str:
    """Return line `number` of `text` for an error message, with secrets and all values of `[env]` hidden."""
    lines_so_far = [line.strip() for line in text.split("\n")[:number]]
    line = lines_so_far[-1]
    headers = [earlier for earlier in lines_so_far if earlier.startswith("[")]

    is_in_env_table = bool(headers and _ENV_HEADER.match(headers[-1])) and not line.startswith("[")
    if is_in_env_table or re.match(r"(?:env|export)\b", line):
        name = _VARIABLE_NAME.match(line)
        line = name[0] + HIDDEN if name else HIDDEN
    return mask_secrets(line)[:_MAX_QUOTED_LINE_LENGTH]


def restore_env_spelling(tables: DocumentTable, text: str) -> None:
    """Replace each unquoted value of `[env]` by its text, in place. `X = 1.10` means "1.10", and not "1.1"."""
    variables = tables.get("env")
    if not isinstance(variables, dict):
        return
    unquoted = [name for name, value in variables.items() if not isinstance(value, str | list | dict)]
    if not unquoted:
        return

    # tomlkit is slower than tomllib, but remembers how a value was written.
    written: DocumentValue = tomlkit.parse(text)["env"]
    for name in unquoted:
        if isinstance(variables[name], bool):
            variables[name] = str(variables[name]).lower()
        else:
            variables[name] = written[name].as_string()

"""What only the text of a job file can tell: the line of each key, and how a value or a bad line was written."""

import re
import tomllib

import tomlkit

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.secrets import HIDDEN, masked

_LONGEST_QUOTE = 200
_TABLE_HEADER = re.compile(r"\s*\[+\s*(?P<table>[\w.-]+)\s*\]")
_KEY_AND_EQUALS_SIGN = re.compile(r"""\s*["']?(?P<key>[\w.-]+)["']?\s*=""")
_TOMLLIB_MESSAGE = re.compile(r"(?P<cause>.*) \(at line (?P<line>\d+), column \d+\)")
_ENV_HEADER = re.compile(r"""\[+\s*["']?env\b""")
#: A variable's name, up to where its value begins. A line that only ends in `=` may be Base64, and has no name.
_VARIABLE_NAME = re.compile(r"""(?:export +)?[\w."'-]+ *[=:](?=.*[^=]) *""")


def key_lines(text: str) -> dict[str, int]:
    """Return the number of the line on which each table and each dotted key first stands."""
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
    """Return a line that does not parse, as a message may show it. Any value of `[env]` may be a secret."""
    lines_so_far = [line.strip() for line in text.split("\n")[:number]]
    line = lines_so_far[-1]
    headers = [earlier for earlier in lines_so_far if earlier.startswith("[")]

    is_in_env_table = bool(headers and _ENV_HEADER.match(headers[-1])) and not line.startswith("[")
    if is_in_env_table or re.match(r"(?:env|export)\b", line):
        name = _VARIABLE_NAME.match(line)
        line = name[0] + HIDDEN if name else HIDDEN
    return masked(line)[:_LONGEST_QUOTE]


def keep_variables_as_written(tables: DocumentTable, text: str) -> None:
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

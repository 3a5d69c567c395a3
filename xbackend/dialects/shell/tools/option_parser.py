"""Simulates util-linux's `getopt` program, which scripts use before `eval set -- "$OPTIONS"`."""

import getopt
import re

from xbackend.dialects.shell.tools.invocation import Invocation, Output, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate

#: Options with no value or a required one. An optional value, written `::`, is not modelled.
_SHORT_OPTIONS = re.compile(r"\+?:?(?:[a-zA-Z0-9]:?)*")
_LONG_OPTION = re.compile(r"[a-zA-Z0-9][\w-]*:?", re.ASCII)


def simulate_getopt(invocation: Invocation) -> Output:
    """Print the options with their quoted values, then `--`, then the other arguments.

    For example, `getopt -o vn: -- x -vn4` prints ` -v -n '4' -- 'x'`.
    """
    try:
        settings, arguments = getopt.getopt(
            invocation.require_arguments(), "l:n:o:q", ["longoptions=", "name=", "options=", "quiet"]
        )
    except getopt.GetoptError:
        raise CannotEvaluate from None

    short_options = None
    long_options: list[str] = []
    for setting, value in settings:
        if setting in ("-o", "--options"):
            short_options = value
        elif setting in ("-l", "--longoptions"):
            long_options += re.findall(r"[^,\s]+", value)

    if short_options is None or not _SHORT_OPTIONS.fullmatch(short_options):
        raise CannotEvaluate
    if not all(_LONG_OPTION.fullmatch(option) for option in long_options):
        raise CannotEvaluate
    return make_line_output([_normalize(arguments, short_options, long_options)])


def _normalize(arguments: list[str], short_options: str, long_options: list[str]) -> str:
    """Return the line that getopt prints. Raises CannotEvaluate where getopt reports a wrong option."""
    python_long_options = [option.replace(":", "=") for option in long_options]
    try:
        found, operands = getopt.gnu_getopt(arguments, short_options, python_long_options)
    except getopt.GetoptError:
        raise CannotEvaluate from None

    taking_values = {f"-{letter}" for letter in re.findall(r"(\w):", short_options)}
    taking_values |= {f"--{option[:-1]}" for option in long_options if option.endswith(":")}

    words = []
    for option, value in found:
        words.append(option)
        if option in taking_values:
            words.append(_quote(value))
    words.append("--")
    words += [_quote(operand) for operand in operands]
    return " " + " ".join(words)


def _quote(text: str) -> str:
    escaped = text.replace("'", "'\\''")
    return f"'{escaped}'"

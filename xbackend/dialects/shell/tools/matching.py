"""Simulates `grep`, and of the `s` and `p` commands of `sed`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from xbackend.dialects.shell import regexes, streams
from xbackend.dialects.shell.limits import MAX_TEXT_LENGTH
from xbackend.dialects.shell.tools.invocation import Invocation, Output, is_standard_input, make_line_output
from xbackend.dialects.shell.values import CannotEvaluate, make_unknown_text

#: Matches one `s` command, such as `s/a/b/g;`.
_SUBSTITUTION = re.compile(
    r"\s*s([/|#,@:])"  # Group 1: the delimiter.
    r"((?:\\.|(?!\1)[^\\\n])+)\1"  # Group 2: the pattern, up to an unescaped delimiter.
    r"((?:\\.|(?!\1)[^\\\n])*)\1"  # Group 3: the replacement.
    r"(g?p?)\s*(?:;|\Z)"  # Group 4: the flags.
)

#: The most characters in a modelled script of sed.
_MAX_SCRIPT_LENGTH = 1000


@dataclass(frozen=True)
class _Substitution:
    """One `s/pattern/replacement/flags` of sed."""

    pattern: str
    replacement: str
    is_global: bool
    prints: bool


def _find_all(regex: regexes.Regex, line: str) -> Iterator[regexes.Match]:
    """Yield the matches in a line from left to right. An empty match directly after another does not count."""
    start = 0
    last_end = -1
    while start <= len(line):
        found = regex.search(line, start)
        if found is None:
            return
        if found.end != last_end:
            yield found
        last_end = found.end
        start = max(found.end, found.start + 1)


def simulate_grep(invocation: Invocation) -> Output:
    """Print the lines that match one pattern. The status is 1 if there are none."""
    options = invocation.parse_options("ce:ioqsvxEF")
    operands = [options.values["e"], *options.operands] if "e" in options else options.operands
    if not operands or "\n" in operands[0]:
        raise CannotEvaluate
    if ("E" in options and "F" in options) or ("o" in options and "v" in options):
        raise CannotEvaluate

    source = regexes.escape(operands[0]) if "F" in options else operands[0]
    regex = invocation.compile_regex(source, extended="E" in options or "F" in options, ignores_case="i" in options)
    selected = []
    for line in invocation.read_lines(operands[1:]):
        found = regex.search(line)
        is_match = found is not None and ("x" not in options or found.groups[0] == line)
        if is_match != ("v" in options):
            selected.append(line)

    status = 0 if selected else 1
    if "q" in options:
        if is_standard_input(operands[1:]):  # grep stops reading at the first match.
            streams.put_back(invocation.shell.state, make_unknown_text("the input", invocation.call.location))
        return Output("", status)

    if "c" in options:
        selected = [str(len(selected))]
    elif "o" in options:
        selected = _list_matching_parts(regex, selected)
    return Output(make_line_output(selected).text, status)


def _list_matching_parts(regex: regexes.Regex, lines: list[str]) -> list[str]:
    """Return what `grep -o` prints: every match that is not empty."""
    parts = []
    for line in lines:
        parts += [found.groups[0] for found in _find_all(regex, line) if found.groups[0]]
    return parts


def simulate_sed(invocation: Invocation) -> Output:
    """Apply a list of `s` commands, as in `sed 's/a/b/; s/c/d/g'`, or print one line, as in `sed -n 3p`."""
    options = invocation.parse_options("e:nrE")
    operands = [options.values["e"], *options.operands] if "e" in options else options.operands
    if not operands or not 0 < len(operands[0]) <= _MAX_SCRIPT_LENGTH:
        raise CannotEvaluate
    script = operands[0]
    is_quiet = "n" in options

    text = invocation.read_input(operands[1:])
    has_final_newline = text.endswith("\n")
    lines = text.removesuffix("\n").split("\n") if text else []

    line_to_print = re.fullmatch(r"([1-9][0-9]{0,8})p", script)
    if line_to_print and is_quiet and has_final_newline:
        number = int(line_to_print[1])
        return make_line_output(lines[number - 1 : number])

    commands = _parse_substitutions(script)
    for command in commands:
        # `s///p` is modelled only as the last command, where it selects the lines that -n leaves out.
        must_print = is_quiet and command is commands[-1]
        if command.prints != must_print or (command.prints and not has_final_newline):
            raise CannotEvaluate

        regex = invocation.compile_regex(command.pattern, extended="r" in options or "E" in options)
        if command.prints:
            lines = [line for line in lines if regex.search(line)]
        lines = [_substitute(regex, line, command.replacement, everywhere=command.is_global) for line in lines]
        if sum(len(line) for line in lines) > MAX_TEXT_LENGTH:
            raise CannotEvaluate

    if has_final_newline:
        return make_line_output(lines)
    return Output("\n".join(lines))


def _parse_substitutions(script: str) -> list[_Substitution]:
    """Parse `s` commands between semicolons. Raises CannotEvaluate for any other command."""
    commands = []
    position = 0
    while position < len(script):
        command = _SUBSTITUTION.match(script, position)
        if not command:
            raise CannotEvaluate
        delimiter, pattern, replacement, flags = command.groups()

        # An escaped delimiter other than a slash may become an operator, as `\\|` does.
        if f"\\{delimiter}" in command[0].replace("\\/", ""):
            raise CannotEvaluate
        commands.append(_Substitution(pattern, replacement, is_global="g" in flags, prints="p" in flags))
        position = command.end()
    return commands


def _substitute(regex: regexes.Regex, line: str, replacement: str, *, everywhere: bool) -> str:
    """Replace the first match in a line, or every match."""
    result = ""
    end = 0
    for found in _find_all(regex, line):
        result += line[end : found.start] + _expand_replacement(replacement, found)
        end = found.end
        if len(result) > MAX_TEXT_LENGTH:
            raise CannotEvaluate
        if not everywhere:
            break
    return result + line[end:]


def _expand_replacement(written: str, found: regexes.Match) -> str:
    """Return sed's replacement for one match, with `&` and the references to groups filled in."""

    def expand_token(token: re.Match[str]) -> str:
        if token[0] == "&":
            return found.groups[0]
        escaped = token[0][1]
        if escaped in "0123456789" and int(escaped) < len(found.groups):
            return found.groups[int(escaped)]
        if escaped.isalnum() and escaped not in "nt":
            raise CannotEvaluate
        return {"n": "\n", "t": "\t"}.get(escaped, escaped)

    return re.sub(r"&|\\.", expand_token, written)

"""`grep`, and the `s` and `p` commands of `sed`."""

import re
from collections.abc import Iterator

from xbackend.dialects.shell import regexes, streams
from xbackend.dialects.shell.limits import MAX_CHARACTERS
from xbackend.dialects.shell.tools.invocation import Invocation, Output, as_lines
from xbackend.dialects.shell.values import Unknown, unknown_text

_SUBSTITUTION = re.compile(r"\s*s([/|#,@:])((?:\\.|(?!\1)[^\\\n])+)\1((?:\\.|(?!\1)[^\\\n])*)\1(g?p?)\s*(?:;|\Z)")


def _matches(regex: regexes.Regex, line: str) -> Iterator[regexes.Match]:
    """One after the other. An empty match directly after another does not count."""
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


def grep(tool: Invocation) -> Output:
    options = tool.options("ce:ioqsvxEF")
    operands = [options.values["e"], *options.operands] if "e" in options else options.operands
    if (
        not operands
        or "\n" in operands[0]
        or {"E", "F"} <= options.values.keys()
        or {"o", "v"} <= options.values.keys()
    ):
        raise Unknown
    source = regexes.escape(operands[0]) if "F" in options else operands[0]
    regex = tool.regex(source, extended="E" in options or "F" in options, ignores_case="i" in options)
    selected = []
    for line in tool.lines(operands[1:]):
        found = regex.search(line)
        is_match = found is not None and ("x" not in options or found.groups[0] == line)
        if is_match != ("v" in options):
            selected.append(line)
    status = 0 if selected else 1
    if "q" in options:
        if not operands[1:]:  # It stops reading at the first match.
            streams.put_back(tool.shell.state, unknown_text("the input", tool.call.place))
        return Output("", status)
    if "c" in options:
        selected = [str(len(selected))]
    elif "o" in options:
        selected = [found.groups[0] for line in selected for found in _matches(regex, line) if found.groups[0]]
    return Output(as_lines(selected).text, status)


def sed(tool: Invocation) -> Output:
    options = tool.options("e:nrE")
    operands = [options.values["e"], *options.operands] if "e" in options else options.operands
    if not operands or not 0 < len(operands[0]) <= 1000:
        raise Unknown
    script = operands[0]
    text = tool.input(operands[1:])
    lines = text.removesuffix("\n").split("\n") if text else []
    printed = re.fullmatch(r"([1-9][0-9]{0,8})p", script)
    if printed and "n" in options and text.endswith("\n"):
        return as_lines(lines[int(printed[1]) - 1 :][:1])
    at = 0
    while at < len(script):
        command = _SUBSTITUTION.match(script, at)
        # `s///p` is modelled only as the last command, where it selects the lines that -n leaves out.
        selects = command is not None and "p" in command[4]
        if not command or f"\\{command[1]}" in command[0].replace("\\/", ""):
            raise Unknown
        at = command.end()
        if selects != ("n" in options and at == len(script)) or (selects and not text.endswith("\n")):
            raise Unknown
        regex = tool.regex(command[2], extended="r" in options or "E" in options)
        if selects:
            lines = [line for line in lines if regex.search(line)]
        lines = [_substituted(regex, line, command[3], everywhere="g" in command[4]) for line in lines]
        if sum(map(len, lines)) > MAX_CHARACTERS:
            raise Unknown
    if text.endswith("\n"):
        return as_lines(lines)
    return Output("\n".join(lines))


def _substituted(regex: regexes.Regex, line: str, replacement: str, *, everywhere: bool) -> str:
    result = ""
    end = 0
    for found in _matches(regex, line):
        result += line[end : found.start] + _replacement(replacement, found)
        end = found.end
        if len(result) > MAX_CHARACTERS:
            raise Unknown
        if not everywhere:
            break
    return result + line[end:]


def _replacement(written: str, found: regexes.Match) -> str:
    def part(token: re.Match[str]) -> str:
        if token[0] == "&":
            return found.groups[0]
        escaped = token[0][1]
        if escaped in "0123456789" and int(escaped) < len(found.groups):
            return found.groups[int(escaped)]
        if escaped.isalnum() and escaped not in "nt":
            raise Unknown
        return {"n": "\n", "t": "\t"}.get(escaped, escaped)

    return re.sub(r"&|\\.", part, written)

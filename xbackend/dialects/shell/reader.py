"""`read_script`, the entry point of the shell reader: it lists the programs that a bash script would run.

Nothing is executed. Every value is either the one that bash gives in an empty environment, or marked as unknown. The
package is organized as follows:

- `scanner` and the parsers turn the text into the tree that `syntax` defines.
- `interpreter`, `loops` and `commands` walk that tree.
- `expansion` and `parameters` expand words into the partly known strings of `values`.
- `builtins` and `tools` model known commands. For other commands, `programs` and `unreadable` mark whatever they could
  change as unknown.
- `shell` follows both branches of an unknown condition, each with its own `state`, and `branches` merges them.
"""

import contextlib
import enum
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from xbackend.dialects.shell.commands import call_function
from xbackend.dialects.shell.context import Analysis, Context
from xbackend.dialects.shell.interpreter import Interpreter
from xbackend.dialects.shell.limits import MAX_NESTING, make_limit_error
from xbackend.dialects.shell.script import Script
from xbackend.dialects.shell.shell import PathEnded
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import SymbolicText, join_words, make_unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Finding, SourceLocation


class Effort(enum.Enum):
    """How hard to search for a launch in a script that was given without the arguments it needs."""

    #: Follow the script exactly as bash would.
    AS_CALLED = enum.auto()
    #: Also continue past `exit`, as after a usage message.
    PAST_EXITS = enum.auto()
    #: Also simulate every function at the end, whether or not the script calls it.
    EVERY_FUNCTION = enum.auto()


def read_script(
    path: Path,
    arguments: Sequence[str] = (),
    *,
    effort: Effort = Effort.AS_CALLED,
    variables: Mapping[str, SymbolicText] | None = None,
    encoding: str | None = None,
) -> Script:
    """Return the commands that the script at `path` would run if it were called with `arguments`.

    `variables` are set before the script starts. `encoding` is the script's text encoding, UTF-8 by default. Raises
    InputError if the file cannot be read or exceeds one of the reader's limits.
    """
    script = Script(read_source(path, encoding, is_script=True))
    command_line = SourceLocation("the command line")
    start = SourceLocation(str(path), 1)
    global_scope = {name: Variable(elements={0: text}) for name, text in (variables or {}).items()}
    positional_parameters = tuple(SymbolicText.known(argument, command_line) for argument in arguments)
    state = State([global_scope], positional_parameters)
    analysis = Analysis(
        script,
        path,
        encoding,
        ignores_exits=effort != Effort.AS_CALLED,
        mentions_pipe_status="PIPESTATUS" in script.text,
    )
    shell = Interpreter(analysis, state, Context(script_name=SymbolicText.known(path, command_line)))
    try:
        with contextlib.suppress(PathEnded):
            shell.run_code(script.text, start)
        if effort == Effort.EVERY_FUNCTION:
            _call_every_function(shell, start)
    except RecursionError:
        raise make_limit_error(SourceLocation(str(path)), f"more than {MAX_NESTING} levels of nesting") from None
    _record_final_state(script, shell.state, analysis, start)
    return script


def _call_every_function(shell: Interpreter, location: SourceLocation) -> None:
    """Simulate each of the script's functions without arguments, in a subshell of its own."""
    for bodies in list(shell.state.functions.values()):
        for body in filter(None, bodies):
            shell.run_in_subshell(functools.partial(call_function, shell, body, [], location), location)


def _record_final_state(script: Script, state: State, analysis: Analysis, start: SourceLocation) -> None:
    """Record the script's final variables, and warn if an unsupported feature has made them all unknown."""
    for name, variable in state.scopes[0].items():
        if not variable.words:
            continue
        script.variables[name] = join_words(variable.words, " ", start)
        if state.all_unknown_since:
            script.variables[name] = make_unknown_text(f"${name}", state.all_unknown_since)
        if name not in analysis.used_variables and not variable.has(Attribute.EXPORTED):
            script.unused_variables.append(name)

    if state.all_unknown_since:
        message = "this line changes how bash behaves in a way that is not supported, so every later value is unknown"
        script.findings.append(
            Finding("warning", message, state.all_unknown_since, "remove it, or give the values with --set")
        )

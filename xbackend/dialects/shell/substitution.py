"""Expands command substitutions, `$(...)`, and process substitutions, `<(...)` and `>(...)`.

The inner commands are simulated in a simulated subshell, and never executed. Their output is known only as far as the
reader has models for them.
"""

from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, File, State
from xbackend.dialects.shell.syntax import Chain, Node, Simple, Substitution, Word
from xbackend.dialects.shell.values import SymbolicText


def substitute_command(shell: Shell, part: Substitution, expand_word: Callable[[Word], SymbolicText]) -> SymbolicText:
    """Return the output of `$(...)`, without NULs and trailing newlines. `expand_word` expands `file` in `$(<file)`."""

    def run_commands() -> None:
        _inherit_errexit(shell.state)
        file_name = _find_input_file(part.body)
        if file_name:
            content = streams.read_file(shell.state, expand_word(file_name), part.location)
            streams.write(shell, content, part.location)
            shell.state.status = UNKNOWN_STATUS if content.unknown_part else 0
        elif part.body:
            shell.run(part.body)
        else:
            shell.state.status = 0

    with shell.using_context(replace(shell.context, in_substitution=True)):
        output = streams.capture_output(shell, run_commands, part.location)
    shell.substitution_count += 1

    fragments = output.strip_end("\n").fragments
    if len(fragments) == 1 and fragments[0].unknown_reason in ("output", "branch"):
        # Messages then name the substitution as it was written, and not a program inside it.
        fragments = (replace(fragments[0], text=part.text, location=part.location),)
    without_nuls = [replace(fragment, text=fragment.text.replace("\0", "")) for fragment in fragments]
    return SymbolicText(tuple(without_nuls))


def _inherit_errexit(state: State) -> None:
    """Turn `set -e` off inside a command substitution, unless `inherit_errexit` is on."""
    inherits = state.is_option_on("inherit_errexit")
    if state.option_may_be_on("errexit") and not inherits:
        state.options["errexit"] = inherits


def _find_input_file(body: list[Node]) -> Word | None:
    """Return the file's name if the substitution is `$(<file)`, which stands for the file's text."""
    match body:
        case [Chain(pipelines=[pipeline])]:
            commands = pipeline.commands
        case _:
            return None

    match commands:
        case [Simple(assignments=[], words=[], redirections=[redirection])] if redirection.operator == "<":
            return redirection.target
    return None


def substitute_process(shell: Shell, part: Substitution) -> SymbolicText:
    """Simulate `<(...)` or `>(...)`, and return the name of the simulated pipe, such as `/dev/fd/1000`."""
    status = shell.state.status
    pipe = shell.allocate_pipe()

    def produce() -> None:
        shell.run(part.body)

    def consume() -> None:
        shell.state.descriptors[0] = pipe
        shell.run(part.body)

    with shell.using_context(replace(shell.context, in_substitution=True)):
        if part.kind == "<":
            output = streams.capture_output(shell, produce, part.location)
            shell.state.virtual_files[pipe] = File(output)
        else:
            # The commands run alongside the script, so it is unknown what they have read and done so far.
            shell.run_or_skip(lambda: shell.run_in_subshell(consume, part.location), part.location)

    shell.state.status = status
    return SymbolicText.known(pipe, part.location)

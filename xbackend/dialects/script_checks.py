"""Find common shell mistakes in an imported training script, such as a broken line continuation.

Each check returns `Finding`s, which `xb check` prints with the script's line and a suggested fix.
"""

import re
from collections.abc import Iterator, Sequence

from xbackend.dialects.command_line import is_flag
from xbackend.dialects.shell.script import Command, Script
from xbackend.job.findings import Finding, SourceLocation

#: Matches `-r`, `-Rf` or `--recursive`.
_RECURSIVE_OPTION = re.compile("-[a-z]*[rR][a-z]*|--recursive")
#: Matches `$OUT` and `${OUT}`, but not `${OUT:?}`, which stops the script if the variable is empty.
_UNGUARDED_VARIABLE = re.compile(r"\$\{?\w+\b(?!:\?)")
_ENABLES_ERREXIT = re.compile(
    r"""
    (?: ^[ \t]*set | \A\#!\S+ )  # The `set` builtin, or the interpreter in the `#!` line,
    (?: [ \t]+ (?!--\s) [\w+-]+ )*?  # any earlier options, but not the `--` that ends them,
    [ \t]+ (?: -[a-zA-Z]*e | -[a-zA-Z]*o[ \t]+errexit )  # and `-e` or `-o errexit`.
    """,
    re.MULTILINE | re.VERBOSE,
)
#: Matches a line continuation with no space before it, as in `--lr 1\`.
_BACKSLASH_AFTER_WORD = re.compile(r"\w\\$")
_STARTS_WITH_FLAG = re.compile(r"\s*--[a-z]")
#: At most this many lines of one `rm` command are searched for variables.
_MAX_RM_LINES = 50


def check_script(script: Script, file: str, training_commands: Sequence[Command]) -> Iterator[Finding]:
    """Yield a finding for each shell mistake in a script.

    Args:
        script: The evaluated script. Its `commands` include those of the files that it sources.
        file: The script's path. Line continuations are checked only in this file.
        training_commands: The commands that start a trainer.
    """
    lines = script.text.split("\n")
    for command in script.commands:
        yield from _check_flag_run_as_command(command)
        yield from _check_recursive_delete(command, file, lines)

    for command in training_commands:
        yield from _check_hidden_exit_status(command)
        if command.location.file == file:
            yield from _check_line_continuations(command.location, lines)

    yield from _check_unused_flag_variables(script)
    yield from _check_stops_after_failure(script, training_commands)


def _check_flag_run_as_command(command: Command) -> Iterator[Finding]:
    """Report a command that starts with a flag, which means that the previous line lacks its backslash."""
    first_word = command.words[0]
    if is_flag(first_word):
        message = f"{first_word} starts a command of its own, so the trainer never gets it or the flags after it"
        yield Finding(
            "error", message, first_word.location, fix="end the line before it with a backslash, and no comment"
        )


def _check_recursive_delete(command: Command, file: str, lines: list[str]) -> Iterator[Finding]:
    """Report a command like `rm -r $OUT/`, which deletes `/` if the variable is empty."""
    words = [str(word) for word in command.words]
    is_recursive = any(_RECURSIVE_OPTION.fullmatch(word) for word in words)
    if words[0] != "rm" or not is_recursive:
        return

    # The variables in `words` are already expanded, so the source text is searched instead.
    if command.location.file == file:
        command_lines = _collect_command_lines(command.location, lines)[:_MAX_RM_LINES]
        source = " ".join(line.source for line in command_lines)
    else:
        source = command.location.source
    without_comment = source.partition(" #")[0]

    if _UNGUARDED_VARIABLE.search(without_comment):
        message = (
            f"`{' '.join(words)}` deletes a path from a variable: if the variable is empty, it deletes the wrong path. "
            "A run cannot resume once its checkpoints are deleted"
        )
        yield Finding(
            "warning", message, command.location, fix='remove it, or write "${NAME:?}". xbackend never runs it'
        )


def _check_hidden_exit_status(command: Command) -> Iterator[Finding]:
    """Report a command like `train.py | tee log`, where the pipeline has the exit status of `tee`."""
    last_program = command.status_hidden_by
    if last_program:
        message = f"`| {last_program}` hides a crash: the script goes on, and reports success"
        yield Finding("warning", message, command.location, fix="put `set -o pipefail` at the top")


def _check_line_continuations(start: SourceLocation, lines: list[str]) -> Iterator[Finding]:
    """Report backslashes that work now but break easily: one that touches a word, or one on a command's last line."""
    command_lines = _collect_command_lines(start, lines)
    if command_lines and not command_lines[-1].source.strip():
        command_lines.pop()  # The last backslash is followed by a blank line.
    if not command_lines:
        return

    *continued_lines, last_line = command_lines
    for line in continued_lines:
        if _BACKSLASH_AFTER_WORD.search(line.source):
            message = "the backslash touches the word before it: only the next line's indent ends that word"
            yield Finding("note", message, line, fix="put a space before it")

    if last_line.source.endswith("\\"):
        message = "the command ends in a backslash: whatever is written on the next line will join it"
        yield Finding("note", message, last_line, fix="remove the backslash")


def _collect_command_lines(start: SourceLocation, lines: list[str]) -> list[SourceLocation]:
    """Return the script's lines from `start` up to and including the first one that does not end in a backslash."""
    command_lines = []
    for number in range(start.line or 1, len(lines) + 1):
        text = lines[number - 1]
        command_lines.append(SourceLocation(start.file, number, text))
        if not text.endswith("\\"):
            break
    return command_lines


def _check_unused_flag_variables(script: Script) -> Iterator[Finding]:
    """Report a variable like `SAVE_ARGS="--save out"` that the script never expands."""
    for name in script.unused_variables:
        value = script.variables[name]
        if _STARTS_WITH_FLAG.match(str(value)):
            first_fragment = next(fragment for fragment in value.fragments if fragment.text.strip())
            message = f"the flags in {name} are never passed to the trainer"
            yield Finding("warning", message, first_fragment.location, fix=f"add ${name} to the launch")


def _check_stops_after_failure(script: Script, training_commands: Sequence[Command]) -> Iterator[Finding]:
    """Report a script that starts several trainers without `set -e`."""
    job_count = len(training_commands)
    if job_count > 1 and not _ENABLES_ERREXIT.search(script.text):
        message = f"the file has {job_count} jobs, and would start each even if the one before failed"
        yield Finding("note", message, training_commands[1].location, fix="choose one with --job N")

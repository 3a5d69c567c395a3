"""Applies a command's redirections, such as `> log`, `2>&1` and `<<END`, to the simulated file descriptors.

`state.descriptors` maps each descriptor to a simulated file or pipe in `state.virtual_files`, to EXTERNAL_TARGET (for
example the terminal) or to UNKNOWN_TARGET. No file on disk is changed.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.expansion import expand_fields, expand_text
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import EXTERNAL_TARGET, UNKNOWN_TARGET, File, State
from xbackend.dialects.shell.syntax import Redirection
from xbackend.dialects.shell.values import SymbolicText, make_unknown_fragment, make_unknown_text

#: Matches a descriptor after `>&` or `<&`: `2` duplicates it, `2-` moves it, and `-` closes. Other words name files.
_DESCRIPTOR = re.compile("-|[0-9]+-*")


class Redirections:
    """Applies the redirections of one command, and remembers the previous targets so that `undo` can restore them."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._previous_targets: dict[int, str] = {}
        #: Becomes True if a redirection may fail, in which case bash would not run the command.
        self.may_fail = False

    def apply(self, redirections: Sequence[Redirection]) -> None:
        """Apply the redirections from left to right. A descriptor that bash chooses, `{name}>`, is unknown."""
        for redirection in redirections:
            target = self._expand_target(redirection)
            if redirection.descriptor.startswith("{"):
                name = redirection.descriptor[1:-1]
                cause = make_unknown_fragment(f"${name}", redirection.location)
                store.mark_unknown(self._shell.state, name, cause)
                if redirection.operator.endswith(">"):
                    streams.mark_file_unknown(self._shell.state, target, cause)
            else:
                self._redirect(redirection, target)

    def undo(self, state: State) -> None:
        """Give the descriptors in `state` their earlier targets back."""
        state.descriptors |= self._previous_targets

    def _expand_target(self, redirection: Redirection) -> SymbolicText:
        """Expand what follows the operator. A file's name is unknown unless it becomes exactly one word."""
        if redirection.operator.startswith("<<"):
            return expand_text(self._shell, redirection.target)
        fields = expand_fields(self._shell, redirection.target)
        if len(fields) != 1:
            return make_unknown_text(" ".join(map(str, fields)), redirection.location)
        return fields[0].as_one_word()

    def _redirect(self, redirection: Redirection, target: SymbolicText) -> None:
        """Apply one redirection, whose `target` has been expanded."""
        operator = redirection.operator
        default = 0 if operator.startswith("<") else 1
        descriptor = int(redirection.descriptor or default)
        may_be_descriptor = target.known_value is None or bool(_DESCRIPTOR.fullmatch(target.known_value))
        if operator in ("<&", ">&") and may_be_descriptor:
            self._set_target(descriptor, self._duplicate(target))
        elif operator == "<>":
            cause = make_unknown_fragment(str(target), redirection.location)
            streams.mark_file_unknown(self._shell.state, target, cause)
            self._set_target(descriptor, EXTERNAL_TARGET)
        elif operator.startswith("<"):
            self._set_target(descriptor, self._open_for_reading(redirection, target))
        else:
            path = self._open_for_writing(redirection, target)
            self._set_target(descriptor, path)
            if "&" in operator:
                self._set_target(2, path)

    def _set_target(self, descriptor: int, path: str) -> None:
        """Point a descriptor at a file or a pipe, and save its first previous target for `undo`."""
        descriptors = self._shell.state.descriptors
        self._previous_targets.setdefault(descriptor, descriptors.get(descriptor, EXTERNAL_TARGET))
        descriptors[descriptor] = path

    def _duplicate(self, target: SymbolicText) -> str:
        """Return the target of descriptor N, for `>&N` or `<&N`.

        Closing a descriptor with `>&-` gives EXTERNAL_TARGET.
        """
        number = target.known_value
        if number is None or len(number) > 4:
            return UNKNOWN_TARGET
        if number == "-":
            return EXTERNAL_TARGET
        source = int(number.rstrip("-"))
        if source not in self._shell.state.descriptors:
            self.may_fail = True
        return self._shell.state.descriptors.get(source, EXTERNAL_TARGET)

    def _open_for_reading(self, redirection: Redirection, target: SymbolicText) -> str:
        """Create a pipe with the text of the file, here-document or here-string, and return the pipe's name."""
        state = self._shell.state
        text = target
        pipe = self._shell.allocate_pipe()
        if redirection.operator == "<<<":
            text += SymbolicText.known("\n", redirection.location)
        elif redirection.operator == "<":
            path = streams.resolve_path(state, target)
            if path and streams.is_pipe(path):
                return path
            text = streams.read_file(state, target, redirection.location)
            if text.unknown_part:
                self.may_fail = True
            pipe += path or ""  # `streams.invalidate_readers` finds the pipe by this suffix.
        state.virtual_files[pipe] = File(text)
        return pipe

    def _open_for_writing(self, redirection: Redirection, target: SymbolicText) -> str:
        """Create or empty the file, unless the operator appends, and return its path."""
        state = self._shell.state
        path = streams.resolve_path(state, target)
        if path is None:
            streams.mark_file_unknown(state, target, make_unknown_fragment(str(target), redirection.location))
            self.may_fail = True
            return EXTERNAL_TARGET
        if path in (streams.NULL, EXTERNAL_TARGET, UNKNOWN_TARGET) or streams.is_pipe(path):
            return path

        if not streams.is_writable(self._shell, path):
            self.may_fail = True
        if redirection.operator.endswith(">>"):
            streams.append(self._shell, path, SymbolicText(), redirection.location)
        elif state.is_option_on("noclobber") is False or redirection.operator == ">|":
            streams.invalidate_readers(state, path, redirection.location)
            # Two descriptors of one file each keep their own position, and overwrite each other's text.
            state.virtual_files[path] = File(SymbolicText(), is_stale=path in state.descriptors.values())
        else:
            streams.mark_file_unknown(state, target, make_unknown_fragment(str(target), redirection.location))
            self.may_fail = True
        return path


@contextlib.contextmanager
def apply_redirections(shell: Shell, redirections: Sequence[Redirection]) -> Iterator[Redirections]:
    """Apply redirections for the length of a block."""
    applied = Redirections(shell)
    with shell.cleanup_on_every_path(applied.undo):
        applied.apply(redirections)
        yield applied

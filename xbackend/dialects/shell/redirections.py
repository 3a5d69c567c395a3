"""Pointing a command's descriptors at files, here-documents and each other."""

import contextlib
from collections.abc import Iterator, Sequence

from xbackend.dialects.shell import store, streams
from xbackend.dialects.shell.expansion import expand_fields, expand_text
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import ANYWHERE, OUTSIDE, File, State
from xbackend.dialects.shell.syntax import Redirection
from xbackend.dialects.shell.values import Fragment, Text, unknown_text


class Redirections:
    """Those of one command."""

    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._replaced: dict[int, str] = {}
        #: A file may not open, and then bash does not run the command.
        self.may_fail = False

    def apply(self, redirections: Sequence[Redirection]) -> None:
        for redirection in redirections:
            target = self._expand_target(redirection)
            if redirection.descriptor.startswith("{"):
                name = redirection.descriptor[1:-1]
                cause = Fragment(f"${name}", redirection.place, "output")
                store.forget(self._shell.state, name, cause)
                if redirection.operator.endswith(">"):
                    streams.may_change(self._shell.state, target, cause)
            else:
                self._redirect(redirection, target)

    def undo(self, state: State) -> None:
        state.descriptors |= self._replaced

    def _expand_target(self, redirection: Redirection) -> Text:
        """Expand what follows the operator. A file's name is unknown unless it becomes exactly one word."""
        if redirection.operator.startswith("<<"):
            return expand_text(self._shell, redirection.target)
        fields = expand_fields(self._shell, redirection.target)
        if len(fields) != 1:
            return unknown_text(" ".join(map(str, fields)), redirection.place)
        return fields[0].as_one_word()

    def _redirect(self, redirection: Redirection, target: Text) -> None:
        operator = redirection.operator
        default = 0 if operator.startswith("<") else 1
        descriptor = int(redirection.descriptor or default)
        copies = operator in ("<&", ">&") and (target.exact is None or target.exact.rstrip("-").isdigit())
        if copies or (operator in ("<&", ">&") and target.exact == "-"):
            self._point(descriptor, self._copied(target))
        elif operator == "<>":
            streams.may_change(self._shell.state, target, Fragment(str(target), redirection.place, "output"))
            self._point(descriptor, OUTSIDE)
        elif operator.startswith("<"):
            self._point(descriptor, self._opened_to_read(redirection, target))
        else:
            path = self._opened_to_write(redirection, target)
            self._point(descriptor, path)
            if "&" in operator:
                self._point(2, path)

    def _point(self, descriptor: int, path: str) -> None:
        descriptors = self._shell.state.descriptors
        self._replaced.setdefault(descriptor, descriptors.get(descriptor, OUTSIDE))
        descriptors[descriptor] = path

    def _copied(self, target: Text) -> str:
        number = target.exact
        if number is None or len(number) > 4:
            return ANYWHERE
        if number == "-":
            return OUTSIDE
        source = int(number.rstrip("-"))
        if source not in self._shell.state.descriptors:
            self.may_fail = True
        return self._shell.state.descriptors.get(source, OUTSIDE)

    def _opened_to_read(self, redirection: Redirection, target: Text) -> str:
        state = self._shell.state
        text = target
        pipe = self._shell.new_pipe()
        if redirection.operator == "<<<":
            text += Text.known("\n", redirection.place)
        elif redirection.operator == "<":
            path = streams.resolve_path(state, target)
            if path and streams.is_pipe(path):
                return path
            text = streams.read_file(state, target, redirection.place)
            if text.unknown_part:
                self.may_fail = True
            pipe += path or ""  # So that a write to the file finds those who are reading it.
        state.files[pipe] = File(text)
        return pipe

    def _opened_to_write(self, redirection: Redirection, target: Text) -> str:
        state = self._shell.state
        path = streams.resolve_path(state, target)
        if path is None:
            streams.may_change(state, target, Fragment(str(target), redirection.place, "output"))
            self.may_fail = True
            return OUTSIDE
        if path in (streams.NULL, OUTSIDE, ANYWHERE) or streams.is_pipe(path):
            return path
        if not streams.is_writable(self._shell, path):
            self.may_fail = True
        if redirection.operator.endswith(">>"):
            streams.append(self._shell, path, Text(), redirection.place)
        elif state.option("noclobber") is False or redirection.operator == ">|":
            streams.disturb_readers(state, path, redirection.place)
            # Two descriptors of one file each keep their own position, and overwrite each other's text.
            state.files[path] = File(Text(), is_stale=path in state.descriptors.values())
        else:
            streams.may_change(state, target, Fragment(str(target), redirection.place, "output"))
            self.may_fail = True
        return path


@contextlib.contextmanager
def redirected(shell: Shell, redirections: Sequence[Redirection]) -> Iterator[Redirections]:
    applied = Redirections(shell)
    with shell.on_leaving(applied.undo):
        applied.apply(redirections)
        yield applied

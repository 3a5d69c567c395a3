"""Going through a script as bash would, and noting each command in place of running it."""

import contextlib
import enum
import fnmatch
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from xbackend.dialects.shell import commands, syntax
from xbackend.dialects.shell.branches import agreed
from xbackend.dialects.shell.conditions import Operand, holds
from xbackend.dialects.shell.parser import DECLARATIONS, Parser
from xbackend.dialects.shell.script import Command, Script
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.state import ShellState, Status
from xbackend.dialects.shell.syntax import Node, Simple, Word
from xbackend.dialects.shell.values import MOST_NESTING, MOST_ROUNDS, Piece, Text, Variable, beyond
from xbackend.findings import Finding, Place

_Variables = dict[str, Variable]


class Effort(enum.Enum):
    """How far to go for a script whose arguments are missing."""

    AS_CALLED = enum.auto()
    PAST_EXITS = enum.auto()
    EVERY_FUNCTION = enum.auto()


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""


def read_script(
    path: Path,
    arguments: Sequence[str] = (),
    effort: Effort = Effort.AS_CALLED,
    given: Mapping[str, Text] | None = None,
    encoding: str | None = None,
) -> Script:
    """`given` are variables that are set before it starts. `encoding` is the job's `data.encoding`."""
    script, start = Script(read_source(path, encoding, is_script=True)), Place("the command line")
    reader = _Reader(script, path, [Text.of(word, start) for word in (path, *arguments)], effort != Effort.AS_CALLED)
    reader.encoding = encoding
    reader.variables = {name: {"0": text} for name, text in (given or {}).items()}
    try:
        with contextlib.suppress(_Jump):
            reader.include(script.text, Place(str(path), 1))
        if effort == Effort.EVERY_FUNCTION:
            reader.call_every_function()
    except RecursionError:
        raise beyond(Place(str(path)), f"more than {MOST_NESTING} levels of nesting") from None
    script.variables = {name: _joined(list(value.values())) for name, value in reader.variables.items()}
    script.never_used = [name for name in reader.variables if name not in reader.used | reader.exported]
    return script


def _joined(texts: Sequence[Text]) -> Text:
    spaced = ((*text.pieces, Piece(" ", text.pieces[0].place)) for text in texts if text.pieces)
    return Text(tuple(piece for pieces in spaced for piece in pieces)[:-1])


class _Reader(ShellState):
    def __init__(self, script: Script, path: Path, arguments: list[Text], past_exits: bool) -> None:
        super().__init__(arguments, "PIPESTATUS" in script.text)
        self._script, self._path, self._past_exits = script, path, past_exits
        self._functions: dict[str, Node] = {}
        self._depth = 0
        self.encoding: str | None = None
        self._piped_into: str | None = None
        #: The words before the shell that is being read, such as srun's.
        self._wrapper: list[Text] = []

    def include(self, text: str, start: Place) -> Status:
        self.spend(len(text) // 20, start)
        nodes = (parser := Parser(text, start.file, start.line or 1)).parse()
        self._script.findings += parser.findings
        with self._deeper(start):
            return self._run_all(nodes)

    def call_every_function(self) -> None:
        for body in list(self._functions.values()):
            self._apart(functools.partial(self._function, body, Place(str(self._path))))

    @contextlib.contextmanager
    def _deeper(self, place: Place) -> Iterator[None]:
        self._depth += 1
        try:
            if self._depth > MOST_NESTING:
                raise beyond(place, f"more than {MOST_NESTING} levels of functions and sourced files")
            yield
        finally:
            self._depth -= 1

    def _run_all(self, nodes: Sequence[Node]) -> Status:
        status: Status = True
        for node in nodes:
            status = self._run(node)
        return status

    def _run(self, node: Node) -> Status:
        match node:
            case Simple():
                return self._simple(node)
            case syntax.Chain(links):
                return self._chain(links)
            case syntax.Function(name, body):
                self._functions[name] = body
            case syntax.Group(body, _, is_subshell):
                return self._apart(lambda: self._run_all(body)) if is_subshell else self._run_all(body)
            case syntax.Arithmetic(expression, place):
                return None if (value := self.number(self.text(expression), place)).gap else str(value) != "0"
            case syntax.Test(words):
                return holds([Operand(self.text(w).plain, self.pattern(w)) for w in words], self.variables.__contains__)
            case syntax.Branches(arms, place):
                self._choose([(lambda c=condition: self._run_all(c), body) for condition, body in arms], place)
            case syntax.Case(subject, cases, place):
                text = self.text(subject).plain
                self._choose([(lambda p=own: self._matches(text, p), body) for own, body in cases], place)
            case syntax.For() | syntax.While():
                self._loop(node)
        return True

    def _matches(self, text: str | None, words: Sequence[Word]) -> Status:
        patterns = list(map(self.pattern, words))
        if "*" not in patterns and (text is None or None in patterns):
            return None
        return any(fnmatch.fnmatchcase(text or "", pattern) for pattern in patterns if pattern is not None)

    def _chain(self, links: Sequence[tuple[str, bool, list[Node]]]) -> Status:
        status: Status = True
        is_external = False
        for joint, is_negated, pipeline in links:
            # Between && and ||, a program is taken to succeed.
            before, commands = is_external or status, len(self._script.commands)
            if joint and before is None:
                self._choose([(lambda: None, [syntax.Chain([("", False, pipeline)])])], Place(str(self._path)))
            elif not joint or before == (joint == "&&"):
                status = self._pipeline(pipeline)
                is_external = status is None and len(self._script.commands) > commands and not is_negated
                status = not status if is_negated and status is not None else status
        return status

    def _pipeline(self, nodes: Sequence[Node]) -> Status:
        if len(nodes) == 1:
            return self._run(nodes[0])
        last, outer = nodes[-1], self._piped_into
        name = last.words[0] if isinstance(last, Simple) and last.words else None
        for node in nodes:
            self._piped_into = syntax.bare(name) if isinstance(name, list) and node is not last else outer
            self._apart(lambda node=node: self._run(node))  # type: ignore[misc]
        self._piped_into = outer
        return None

    def _apart(self, run: Callable[[], Status]) -> Status:
        """As in a subshell, whose changes end with it."""
        self.spend(len(self.variables) // 50, Place(str(self._path)))
        before = dict(self.variables), set(self.exported), self.arguments, self.folder
        try:
            return run()
        except _Jump:
            return None
        finally:
            self.variables, self.exported, self.arguments, self.folder = before

    def _choose(self, arms: Sequence[tuple[Callable[[], Status], list[Node]]], place: Place) -> None:
        """The first arm that holds. Those before it that may hold are read too, and what they dispute is unknown."""
        outcomes: list[_Variables] = []
        for condition, body in arms:
            if (status := condition()) is None:
                self.spend(len(self.variables) // 10, place)
                before = dict(self.variables)
                with contextlib.suppress(_Jump):
                    self._run_all(body)
                    outcomes.append(self.variables)
                self.variables = before
            elif status:
                try:
                    self._run_all(body)
                except _Jump:
                    if not outcomes:
                        raise
                    self.variables = outcomes.pop()
                break
        for other in outcomes:
            for name in other | self.variables:
                if (theirs := other.get(name, {})) is not (ours := self.variables.get(name, {})):
                    self.variables[name] = agreed(ours, theirs, Piece(f"${name}", place, "branch"))

    def _loop(self, node: syntax.For | syntax.While) -> None:
        items = [text for word in node.items for text in self.fields(word)] if isinstance(node, syntax.For) else []
        for index in range(MOST_ROUNDS + 1):
            before = dict(self.variables), self.arguments, self._options_read
            if isinstance(node, syntax.For):
                if index == len(items):
                    return
                self.variables[node.name] = {"0": items[index]}
            elif (status := self._run_all(node.condition)) is None:
                self._choose([(lambda: None, node.body)], node.place)
                return
            elif status == node.until:
                return
            try:
                self._run_all(node.body)
            except _Jump as jump:
                if jump.args[0] == "break":
                    return
                if jump.args[0] != "continue":
                    raise
            if isinstance(node, syntax.While):
                self._run_all(node.step)
                if before == (self.variables, self.arguments, self._options_read):
                    return  # Every further round would be the same.
        raise beyond(node.place, f"a loop of more than {MOST_ROUNDS:,} rounds")

    def _simple(self, node: Simple) -> Status:
        self.spend(1, node.place)
        words = [text for word in node.words if isinstance(word, list) for text in self.fields(word)]
        # A variable that is not set leaves no word for a command's name.
        while len(words) > 1 and words[0].gap and words[0].plain == "":
            words.pop(0)
        if not words or str(words[0]) in DECLARATIONS:
            self._declare(node, [str(word) for word in words])
            return True
        names = [assignment.name for assignment in node.assignments]
        before, exported = {name: self.variables.get(name) for name in names}, set(self.exported)
        for assignment in node.assignments:
            self._assign(assignment)
        self.exported |= {*names}
        try:
            return self._call(words, node)
        finally:
            self._restore(before)
            self.exported -= {*names} - exported

    def _call(self, words: list[Text], node: Simple) -> Status:
        name, rest, place = str(words[0]), words[1:], node.place
        texts = list(map(str, rest))
        if name in self._functions:
            return self._with_arguments(rest, lambda: self._function(self._functions[name], place))
        if name in ("[", "test"):
            return holds(
                [Operand(word.plain) for word in rest[: -1 if name == "[" else None]], self.variables.__contains__
            )
        if node.output and name in ("cat", "echo"):
            self._script.written[os.path.normpath(str(self.text(node.output)))] = (
                self.text(node.given or []) if name == "cat" else _joined(rest)
            )
        if name == "printf" and texts[:1] == ["-v"] and texts[1:]:
            text = None if _joined(rest).gap else commands.printed([name, *texts[2:]])
            self.variables[texts[1]] = {"0": Text((Piece(text or f"${texts[1]}", place, None if text else "output"),))}
        if name == "getopts" and len(texts) == 2:
            return self._next_option(texts[0], texts[1], place)
        if name in ("true", "false", ":", "echo", "printf"):
            return name != "false"
        if name in ("exit", "return", "break", "continue"):
            if name == "exit" and self._past_exits:
                return True
            raise _Jump(name, texts[:1] in ([], ["0"]))
        if name in ("source", ".") and rest:
            return self._source(rest[0], rest[1:], place)
        if name == "eval":
            return self._evaluate(_joined(rest), place)
        if name in ("set", "shift", "unset", "read", "let", "cd"):
            return self._builtin(name, rest, node)
        exported = {key: value["0"] for key, value in self.variables.items() if key in self.exported and "0" in value}
        self.spend(len(exported) // 20, place)
        hidden_by = None if self._pipefail else self._piped_into
        self._script.commands.append(Command([*self._wrapper, *words], place, exported, self.folder, hidden_by))
        # A shell may stand behind a wrapper, such as srun.
        shells = [index for index, word in enumerate(words[:-1]) if os.path.basename(str(word)) in ("bash", "sh")]
        if shells and (given := words[shells[0] + 1 :]):
            outer, self._wrapper = self._wrapper, self._wrapper + words[: shells[0]]
            if re.fullmatch("-[a-z]*c", str(given[0])) and given[1:]:
                self._apart(lambda: self._evaluate(given[1], place))
            elif not str(given[0]).startswith("-"):
                self._apart(lambda: self._source(given[0], given[1:], place))
            self._wrapper = outer
        return None

    def _with_arguments(self, arguments: list[Text], run: Callable[[], Status]) -> Status:
        outer, self.arguments = self.arguments, [self.arguments[0], *arguments]
        try:
            return run()
        finally:
            self.arguments = outer

    def _function(self, body: Node, place: Place) -> Status:
        self._hidden.append({})
        try:
            with self._deeper(place):
                return self._until_return(lambda: self._run(body))
        finally:
            self._restore(self._hidden.pop())

    @staticmethod
    def _until_return(run: Callable[[], Status]) -> Status:
        try:
            return run()
        except _Jump as jump:
            if jump.args[0] != "return":
                raise
            return bool(jump.args[1])

    def _evaluate(self, code: Text, place: Place) -> Status:
        """What is unknown in it stays so, through a variable of its own."""
        parts = []
        for piece in code.pieces:
            if piece.unknown:
                self.variables[name := f"_unknown{len(self.variables)}"] = {"0": Text((piece,))}
            parts.append(f"${{{name}}}" if piece.unknown else piece.text)
        return self.include("".join(parts), code.pieces[0].place if code.pieces else place)

    def _source(self, name: Text, arguments: list[Text], place: Place) -> Status:
        # What is unknown before its name is usually the script's own folder.
        known = "".join("\0" if piece.unknown else piece.text for piece in name.pieces).rpartition("\0")[2]
        relative = known.lstrip("/") if name.gap else known
        if relative.endswith(("set_env.sh", "activate", "conda.sh", "bashrc", "profile")):
            return True  # It sets up a machine, and not a job.
        folders = (self._path.parent, Path(self.folder))[:: 1 if name.gap else -1]
        if not (path := next(filter(os.path.isfile, (folder / relative for folder in folders)), None)):
            self._script.findings.append(Finding("note", f"{name} is not here, so what it sets is unknown", place))
            self._script.is_incomplete = True
            return True

        def run() -> Status:
            text = read_source(path, self.encoding, is_script=True)
            return self._until_return(lambda: self.include(text, Place(str(path), 1)))

        return self._with_arguments(arguments, run) if arguments else run()

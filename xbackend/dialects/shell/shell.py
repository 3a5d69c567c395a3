"""A shell that follows every path which a script may take, and joins the paths where they meet."""

import abc
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.dialects.shell.branches import merge
from xbackend.dialects.shell.limits import MAX_NESTING, Budget, limit_error
from xbackend.dialects.shell.script import Script
from xbackend.dialects.shell.state import State, Status
from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import Fragment, Text
from xbackend.job.findings import Place

Action = Callable[[], object]
#: Where a jump leads. Those of `break` and `continue` also name their loop.
EXIT = "exit"
RETURN = "return"
END_OF_LINE = "end of line"
_FIRST_PRIVATE_CHARACTER = 0x100000
_BEFORE_A_VALUE = re.compile(r"\s--[\w-]+(?:=|\s+)['\"]?\Z")


class PathEnded(Exception):
    """The current path has jumped, and waits at its target."""


@dataclass(frozen=True)
class Context:
    """Where in the script the shell is, which is the same on every path."""

    #: `$0`
    script_name: Text
    #: The index of the scope that `local` uses, inside a function.
    function_scope: int | None = None
    can_return: bool = False
    loops: int = 0
    loops_outside_subshell: int = 0
    #: Of functions, sourced files and `eval`.
    depth: int = 0
    in_subshell: bool = False
    #: Where a failure is expected, so that `set -e` does not apply.
    in_condition: bool = False
    in_trap: bool = False
    #: A command whose output becomes a word is no launch, unless it names a Python program.
    in_substitution: bool = False
    piped_into: str | None = None
    #: The words before the shell that is being read, such as srun's.
    wrapper: tuple[Text, ...] = ()


@dataclass(frozen=True)
class Reading:
    """What is being read, and what has been found."""

    script: Script
    path: Path
    encoding: str | None
    past_exits: bool
    mentions_pipe_status: bool
    budget: Budget = field(default_factory=Budget)
    used_variables: set[str] = field(default_factory=set)
    exported_functions: set[str] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    #: The unknown fragments in code that is parsed again, as by `eval`, by the character that stands for each there.
    embedded: dict[str, Fragment] = field(default_factory=dict)

    def as_code(self, text: Text) -> str:
        """To be parsed. A variable that is not set is kept only as a flag's value, where it is worth reporting."""
        code = ""
        for fragment in text.fragments:
            if not fragment.unknown and not fragment.is_home:
                code += fragment.text
            elif not fragment.is_unset or _BEFORE_A_VALUE.search(code[-100:]):
                self.budget.spend(2, fragment.place)
                character = chr(_FIRST_PRIVATE_CHARACTER + len(self.embedded))
                self.embedded[character] = fragment
                code += character
        return code


@dataclass(frozen=True)
class _Jump:
    target: str
    state: State


class Shell(abc.ABC):
    def __init__(self, reading: Reading, state: State, context: Context) -> None:
        self.reading = reading
        self.state = state
        self.context = context
        #: How many command substitutions have run so far.
        self.substitution_count = 0
        self._jumps: list[_Jump] = []
        self._exits = 0
        self._pipe_numbers = itertools.count(1000)

    @abc.abstractmethod
    def run(self, nodes: Sequence[Node]) -> None:
        """Follows the commands. The status of the last is then in the state."""

    @abc.abstractmethod
    def run_code(self, code: str, start: Place) -> None:
        """Parses it and follows it."""

    @abc.abstractmethod
    def expand_code(self, code: str, place: Place) -> Text:
        """Parses it as one word, and expands that without splitting."""

    @property
    def waiting_paths(self) -> int:
        """How many paths have jumped, and have not been joined again."""
        return len(self._jumps) + self._exits

    def spend(self, steps: float, place: Place) -> None:
        self.reading.budget.spend(steps, place)

    def snapshot(self, place: Place) -> State:
        self.spend(self.state.size / 200, place)
        return self.state.copy()

    def new_pipe(self) -> str:
        return f"/dev/fd/{next(self._pipe_numbers)}"

    @contextlib.contextmanager
    def using_context(self, context: Context) -> Iterator[None]:
        outer = self.context
        self.context = context
        try:
            yield
        finally:
            self.context = outer

    def nested_context(self, place: Place) -> Context:
        if self.context.depth >= MAX_NESTING:
            raise limit_error(place, f"more than {MAX_NESTING} levels of functions and sourced files")
        return replace(self.context, depth=self.context.depth + 1)

    @contextlib.contextmanager
    def on_leaving(self, undo: Callable[[State], object]) -> Iterator[None]:
        """Applies `undo` to every path that leaves the block, whether at its end or by a jump."""
        first_jump = len(self._jumps)
        try:
            yield
        finally:
            for jump in self._jumps[first_jump:]:
                undo(jump.state)
            undo(self.state)

    def may_jump(self, target: str, status: Status, place: Place) -> None:
        """One path jumps from here, and the current one goes on."""
        if target == EXIT and not self.context.in_subshell:
            self._exits += 1
            return  # Nothing is launched after that.
        state = self.snapshot(place)
        state.status = status
        self._jumps.append(_Jump(target, state))

    def jump(self, target: str, status: Status, place: Place) -> None:
        is_tested = self.context.in_substitution or (self.context.in_subshell and self.context.in_condition)
        if target == EXIT and self.reading.past_exits and not is_tested:
            return
        self.may_jump(target, status, place)
        raise PathEnded

    def may_fail(self, place: Place) -> None:
        """After an error in an expansion, bash drops the rest of the line, or ends a subshell."""
        self.may_jump(END_OF_LINE, None, place)
        self.may_jump(EXIT, None, place)

    def run_path(self, state: State, action: Action) -> State | None:
        """The state in which `action` ends, unless each of its paths jumps away."""
        self.state = state
        try:
            action()
        except PathEnded:
            return None
        return self.state

    def merge_paths(self, states: Iterable[State | None], place: Place) -> None:
        """Goes on with what these paths agree on."""
        paths = [state for state in states if state]
        if not paths:
            raise PathEnded
        self.state = paths[0]
        for other in paths[1:]:
            self.spend(1 + other.size / 20, place)
            self.state = merge(self.state, other, place)

    def run_one_of(self, actions: Sequence[Action], place: Place) -> None:
        """One of the actions happens, and it is unknown which."""
        starts = [self.snapshot(place) for _ in actions[1:]] + [self.state]
        self.merge_paths(list(map(self.run_path, starts, actions)), place)

    def run_or_skip(self, action: Action, place: Place) -> None:
        self.run_one_of([action, lambda: None], place)

    def branch(self, holds: bool | None, then: Action, otherwise: Action, place: Place) -> None:
        if holds is None:
            self.run_one_of([then, otherwise], place)
        elif holds:
            then()
        else:
            otherwise()

    def run_to_target(self, target: str | None, action: Action, place: Place) -> None:
        """Follows `action`, and is joined at its end by the paths that jumped to `target`, or with None by all."""
        first_jump = len(self._jumps)
        end = self.run_path(self.state, action)
        jumps = self._jumps[first_jump:]
        self._jumps[first_jump:] = [jump for jump in jumps if target not in (None, jump.target)]
        self.merge_paths([end, *(jump.state for jump in jumps if target in (None, jump.target))], place)

    def subshell(self, action: Action, place: Place) -> None:
        """Of what `action` does, only its status and what it reads and writes outlast it."""
        outer = self.state
        self.state = self.snapshot(place)
        self.state.traps = {}
        if "ERR" in outer.traps and outer.option("errtrace") is not False:
            self.state.traps["ERR"] = (*outer.traps["ERR"], Text())
        with self.using_context(replace(self.context, in_subshell=True, loops_outside_subshell=self.context.loops)):
            self.run_to_target(None, action, place)
            self._run_exit_trap(place)
        outer.files = self.state.files
        outer.made_folders = self.state.made_folders
        outer.disk_changes = self.state.disk_changes
        outer.status = None if self.state.unmodelled_at else self.state.status
        self.state = outer

    def _run_exit_trap(self, place: Place) -> None:
        if "EXIT" in self.state.traps:
            self.run_to_target(None, lambda: self.run_trap("EXIT", place), place)

    def run_trap(self, signal: str, place: Place) -> None:
        if self.context.in_trap or signal not in self.state.traps:
            return

        def run(action: Text) -> None:
            status = self.state.status
            self.run_code(self.reading.as_code(action), place)
            self.state.status = status

        with self.using_context(replace(self.context, in_trap=True, in_condition=True)):
            self.run_one_of([functools.partial(run, action) for action in self.state.traps[signal]], place)

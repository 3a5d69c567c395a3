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
    """Where in the script the shell is. Unlike the state, this is the same on every path."""

    #: `$0`
    script_name: Text
    #: The index of the scope that `local` uses, inside a function.
    function_scope: int | None = None
    can_return: bool = False
    #: How many loops enclose this point, and how many of those lie outside the current subshell.
    loops: int = 0
    loops_outside_subshell: int = 0
    #: How deeply functions, sourced files and `eval` are nested.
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
    """The script that is being read, and what has been found in it on any path."""

    script: Script
    path: Path
    encoding: str | None
    #: Whether `exit` is passed over, to reach the launch of a script whose arguments are missing.
    past_exits: bool
    mentions_pipe_status: bool
    budget: Budget = field(default_factory=Budget)
    used_variables: set[str] = field(default_factory=set)
    exported_functions: set[str] = field(default_factory=set)
    aliases: set[str] = field(default_factory=set)
    #: The unknown fragments in code that is parsed again, as by `eval`, by the character that stands for each there.
    embedded: dict[str, Fragment] = field(default_factory=dict)

    def as_code(self, text: Text) -> str:
        """Return text for the parser, with a private character in place of each unknown fragment.

        A variable that is not set is kept only as a flag's value, where it is worth reporting.
        """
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
    """A path that has left by `exit`, `return`, `break`, `continue` or an error, and waits to arrive at `target`."""

    target: str
    state: State


class Shell(abc.ABC):
    """The current path through a script, and the operations that fork paths and merge them again."""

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
        """Follow the commands. The status of the last is then in the state."""

    @abc.abstractmethod
    def run_code(self, code: str, start: Place) -> None:
        """Parse `code`, which begins at `start`, and follow it."""

    @abc.abstractmethod
    def expand_code(self, code: str, place: Place) -> Text:
        """Parse `code` as one word, and expand that without splitting."""

    @property
    def waiting_paths(self) -> int:
        """How many paths have jumped, and have not been joined again."""
        return len(self._jumps) + self._exits

    def spend_steps(self, steps: float, place: Place) -> None:
        """Count work against the script's budget, in steps of about a command or a word."""
        self.reading.budget.spend(steps, place)

    def snapshot(self, place: Place) -> State:
        """Return a copy of the current state, at which another path can start."""
        self.spend_steps(self.state.size / 200, place)
        return self.state.copy()

    def new_pipe(self) -> str:
        """Return a name that no pipe has had yet."""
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
        """Return the context for a function or a sourced file. Raises InputError if that nests too deeply."""
        if self.context.depth >= MAX_NESTING:
            raise limit_error(place, f"more than {MAX_NESTING} levels of functions and sourced files")
        return replace(self.context, depth=self.context.depth + 1)

    @contextlib.contextmanager
    def on_leaving(self, undo: Callable[[State], object]) -> Iterator[None]:
        """Apply `undo` to every path that leaves the block, whether at its end or by a jump."""
        first_jump = len(self._jumps)
        try:
            yield
        finally:
            for jump in self._jumps[first_jump:]:
                undo(jump.state)
            undo(self.state)

    def may_jump(self, target: str, status: Status, place: Place) -> None:
        """Let one path jump to `target` from here, while the current one goes on."""
        if target == EXIT and not self.context.in_subshell:
            self._exits += 1
            return  # Nothing is launched after that.
        state = self.snapshot(place)
        state.status = status
        self._jumps.append(_Jump(target, state))

    def jump(self, target: str, status: Status, place: Place) -> None:
        """End the current path here, to go on at `target`. When reading past exits, most `exit`s do nothing."""
        is_tested = self.context.in_substitution or (self.context.in_subshell and self.context.in_condition)
        if target == EXIT and self.reading.past_exits and not is_tested:
            return
        self.may_jump(target, status, place)
        raise PathEnded

    def may_fail(self, place: Place) -> None:
        """Fork the paths of a failed expansion, after which bash drops the rest of the line or ends a subshell."""
        self.may_jump(END_OF_LINE, None, place)
        self.may_jump(EXIT, None, place)

    def run_path(self, state: State, action: Action) -> State | None:
        """Follow `action` from `state`. Return the state in which it ends, or None if every path jumps away."""
        self.state = state
        try:
            action()
        except PathEnded:
            return None
        return self.state

    def merge_paths(self, states: Iterable[State | None], place: Place) -> None:
        """Go on with what these paths agree on. If none has arrived, the current path ends."""
        paths = [state for state in states if state]
        if not paths:
            raise PathEnded
        self.state = paths[0]
        for other in paths[1:]:
            self.spend_steps(1 + other.size / 20, place)
            self.state = merge(self.state, other, place)

    def run_one_of(self, actions: Sequence[Action], place: Place) -> None:
        """Follow each action from the current state, since it is unknown which happens, and merge the results."""
        starts = [self.snapshot(place) for _ in actions[1:]]
        starts.append(self.state)
        ends = [self.run_path(start, action) for start, action in zip(starts, actions, strict=True)]
        self.merge_paths(ends, place)

    def run_or_skip(self, action: Action, place: Place) -> None:
        """Follow an action of which it is unknown whether it happens."""
        self.run_one_of([action, lambda: None], place)

    def branch(self, holds: bool | None, then: Action, otherwise: Action, place: Place) -> None:
        """Follow `then` or `otherwise`, or both if `holds` is unknown."""
        if holds is None:
            self.run_one_of([then, otherwise], place)
        elif holds:
            then()
        else:
            otherwise()

    def run_to_target(self, target: str | None, action: Action, place: Place) -> None:
        """Follow `action`, and merge its end with the paths that jumped to `target` in it, or with None to any."""
        first_jump = len(self._jumps)
        arrived = [self.run_path(self.state, action)]

        still_waiting = []
        for jump in self._jumps[first_jump:]:
            if target is None or jump.target == target:
                arrived.append(jump.state)
            else:
                still_waiting.append(jump)
        self._jumps[first_jump:] = still_waiting
        self.merge_paths(arrived, place)

    def subshell(self, action: Action, place: Place) -> None:
        """Follow `action` in a subshell. Only its status and what it reads and writes outlast that."""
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
        """Follow the code that `trap` has set for a signal, and keep the status."""
        if self.context.in_trap or signal not in self.state.traps:
            return

        def run(action: Text) -> None:
            status = self.state.status
            self.run_code(self.reading.as_code(action), place)
            self.state.status = status

        with self.using_context(replace(self.context, in_trap=True, in_condition=True)):
            self.run_one_of([functools.partial(run, action) for action in self.state.traps[signal]], place)

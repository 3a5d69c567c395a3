"""`Shell`, the base class that tracks the execution paths through a script. `Interpreter` is its subclass.

The reader executes nothing, so the result of a condition may be unknown. It then forks: each branch is followed with
its own copy of the `State` (variables, options, files), and the copies are merged where the branches meet. Values on
which the copies differ become unknown.

`exit`, `return`, `break` and `continue` are jumps. A jump saves the path's state under a `JumpTarget` and raises
`PathEnded`. The enclosing `run_to_target` call for that target merges the saved state back in.
"""

import abc
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from xbackend.dialects.shell.branches import merge_states
from xbackend.dialects.shell.context import Analysis, Context
from xbackend.dialects.shell.limits import MAX_NESTING, make_limit_error
from xbackend.dialects.shell.state import UNKNOWN_STATUS, State, Status
from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import SymbolicText
from xbackend.job.findings import SourceLocation

#: A callback that simulates some commands, and changes `Shell.state` as it goes.
Action = Callable[[], object]


@dataclass(frozen=True)
class JumpTarget:
    """The point at which a path resumes after a jump."""

    kind: Literal["exit", "return", "break", "continue", "end of line"]
    #: For `break` and `continue`, the nesting level of the loop. The outermost loop is 1.
    loop_depth: int | None = None


EXIT = JumpTarget("exit")
RETURN = JumpTarget("return")
#: After some errors, bash skips the rest of the current line.
END_OF_LINE = JumpTarget("end of line")


class PathEnded(Exception):
    """Raised when the current path has jumped away, so that the commands after the jump are skipped."""


@dataclass(frozen=True)
class _Jump:
    """A path that has left by `exit`, `return`, `break`, `continue` or an error, and waits to arrive at `target`."""

    target: JumpTarget
    state: State


class Shell(abc.ABC):
    """The current path through a script, and the operations that fork paths and merge them again."""

    def __init__(self, analysis: Analysis, state: State, context: Context) -> None:
        self.analysis = analysis
        self.state = state
        self.context = context
        #: How many command substitutions have run so far.
        self.substitution_count = 0
        self._jumps: list[_Jump] = []
        self._exits = 0
        self._pipe_numbers = itertools.count(1000)  # Well above the descriptors that scripts use.

    @abc.abstractmethod
    def run(self, nodes: Sequence[Node]) -> None:
        """Simulate the commands. The status of the last is then in the state."""

    @abc.abstractmethod
    def run_code(self, code: str, start: SourceLocation) -> None:
        """Parse `code`, which begins at `start`, and simulate it."""

    @abc.abstractmethod
    def expand_code(self, code: str, location: SourceLocation) -> SymbolicText:
        """Parse `code` as one word, and expand that without splitting."""

    @property
    def pending_jump_count(self) -> int:
        """How many paths have jumped, and have not been joined again."""
        return len(self._jumps) + self._exits

    def charge_budget(self, steps: float, location: SourceLocation) -> None:
        """Count work against the script's budget, in steps of about a command or a word."""
        self.analysis.budget.spend(steps, location)

    def snapshot(self, location: SourceLocation) -> State:
        """Return a copy of the current state, at which another path can start."""
        self.charge_budget(self.state.size / 200, location)
        return self.state.copy()

    def allocate_pipe(self) -> str:
        """Return a name that no pipe has had yet."""
        return f"/dev/fd/{next(self._pipe_numbers)}"

    @contextlib.contextmanager
    def using_context(self, context: Context) -> Iterator[None]:
        """Replace `self.context` for the duration of the block."""
        outer = self.context
        self.context = context
        try:
            yield
        finally:
            self.context = outer

    def make_nested_context(self, location: SourceLocation) -> Context:
        """Return the context for a function or a sourced file. Raises InputError if that nests too deeply."""
        if self.context.depth >= MAX_NESTING:
            raise make_limit_error(location, f"more than {MAX_NESTING} levels of functions and sourced files")
        return replace(self.context, depth=self.context.depth + 1)

    @contextlib.contextmanager
    def cleanup_on_every_path(self, undo: Callable[[State], object]) -> Iterator[None]:
        """Apply `undo` to every path that leaves the block, whether at its end or by a jump."""
        first_jump = len(self._jumps)
        try:
            yield
        finally:
            for jump in self._jumps[first_jump:]:
                undo(jump.state)
            undo(self.state)

    def record_possible_jump(self, target: JumpTarget, status: Status, location: SourceLocation) -> None:
        """Record that the script may jump to `target` here with `status`. The current path continues as well."""
        if target == EXIT and not self.context.in_subshell:
            self._exits += 1
            return  # The script is over on that path, so its state is not needed.
        state = self.snapshot(location)
        state.status = status
        self._jumps.append(_Jump(target, state))

    def jump(self, target: JumpTarget, status: Status, location: SourceLocation) -> None:
        """Jump to `target` with `status`, and end the current path by raising PathEnded.

        With `analysis.ignores_exits`, a jump to EXIT is ignored, unless it only ends a substitution or a subshell whose
        status is being tested.
        """
        is_tested = self.context.in_substitution or (self.context.in_subshell and self.context.in_condition)
        if target == EXIT and self.analysis.ignores_exits and not is_tested:
            return
        self.record_possible_jump(target, status, location)
        raise PathEnded

    def record_possible_error(self, location: SourceLocation) -> None:
        """Record that an expansion may fail here, which makes bash skip the rest of the line or exit."""
        self.record_possible_jump(END_OF_LINE, UNKNOWN_STATUS, location)
        self.record_possible_jump(EXIT, UNKNOWN_STATUS, location)

    def run_path(self, state: State, action: Action) -> State | None:
        """Simulate `action` from `state`. Return the state in which it ends, or None if every path jumps away."""
        self.state = state
        try:
            action()
        except PathEnded:
            return None
        return self.state

    def merge_paths(self, states: Iterable[State | None], location: SourceLocation) -> None:
        """Make the merge of `states` the current state. None entries are paths that jumped away.

        Raises PathEnded if no path is left.
        """
        paths = [state for state in states if state]
        if not paths:
            raise PathEnded
        self.state = paths[0]
        for other in paths[1:]:
            self.charge_budget(1 + other.size / 20, location)
            self.state = merge_states(self.state, other, location)

    def run_one_of(self, actions: Sequence[Action], location: SourceLocation) -> None:
        """Simulate each action from the current state, since it is unknown which happens, and merge the results."""
        starts = [self.snapshot(location) for _ in actions[1:]]
        starts.append(self.state)
        final_states = [self.run_path(start, action) for start, action in zip(starts, actions, strict=True)]
        self.merge_paths(final_states, location)

    def run_or_skip(self, action: Action, location: SourceLocation) -> None:
        """Simulate an action that may or may not happen, and merge both outcomes."""
        self.run_one_of([action, lambda: None], location)

    def branch(self, is_true: bool | None, then: Action, otherwise: Action, location: SourceLocation) -> None:
        """Simulate `then` if `is_true` is True, `otherwise` if it is False, and both if it is None (unknown)."""
        if is_true is None:
            self.run_one_of([then, otherwise], location)
        elif is_true:
            then()
        else:
            otherwise()

    def run_to_target(self, target: JumpTarget | None, action: Action, location: SourceLocation) -> None:
        """Simulate `action`, and merge its final state with the paths inside it that jumped to `target`.

        For example, a function's body runs with the target RETURN. A `target` of None collects every jump, as the end
        of a subshell does.
        """
        first_jump = len(self._jumps)
        arrived = [self.run_path(self.state, action)]

        still_waiting = []
        for jump in self._jumps[first_jump:]:
            if target is None or jump.target == target:
                arrived.append(jump.state)
            else:
                still_waiting.append(jump)
        self._jumps[first_jump:] = still_waiting
        self.merge_paths(arrived, location)

    def run_in_subshell(self, action: Action, location: SourceLocation) -> None:
        """Simulate `action` in a subshell. Only its exit status and its effects on files and pipes are kept."""
        outer = self.state
        self.state = self.snapshot(location)
        self.state.traps = {}
        if "ERR" in outer.traps and outer.option_may_be_on("errtrace"):
            self.state.traps["ERR"] = (*outer.traps["ERR"], SymbolicText())

        context = replace(self.context, in_subshell=True, loop_depth_at_subshell=self.context.loop_depth)
        with self.using_context(context):
            self.run_to_target(None, action, location)
            self._run_exit_trap(location)
        outer.virtual_files = self.state.virtual_files
        outer.created_folders = self.state.created_folders
        outer.disk_changes = self.state.disk_changes
        outer.status = UNKNOWN_STATUS if self.state.all_unknown_since else self.state.status
        self.state = outer

    def _run_exit_trap(self, location: SourceLocation) -> None:
        if "EXIT" in self.state.traps:
            self.run_to_target(None, lambda: self.run_trap("EXIT", location), location)

    def run_trap(self, signal: str, location: SourceLocation) -> None:
        """Simulate the code that `trap` has set for a signal, and keep the status."""
        if self.context.in_trap or signal not in self.state.traps:
            return

        def run(action: SymbolicText) -> None:
            status = self.state.status
            self.run_code(self.analysis.embed_unknowns(action), location)
            self.state.status = status

        with self.using_context(replace(self.context, in_trap=True, in_condition=True)):
            self.run_one_of([functools.partial(run, action) for action in self.state.traps[signal]], location)

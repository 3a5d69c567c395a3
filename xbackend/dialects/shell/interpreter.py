"""`Interpreter`, which walks a script's syntax tree: lists, pipelines, `if`, `case` and groups.

Nothing is executed: the interpreter only applies each command's effects to `self.state`. Where a condition's result is
unknown, each branch is simulated from its own copy of the state, with these methods of the base class `Shell`:

- `snapshot` copies the current state.
- `run_path(state, action)` follows one path. It returns the final state, or None if the path left by a jump such as
  `exit` or `break`.
- `merge_paths(states)` continues with what the states agree on, and makes the rest unknown.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from xbackend.dialects.shell import conditions, loops, store, streams, syntax
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.commands import run_simple
from xbackend.dialects.shell.expansion import expand_text
from xbackend.dialects.shell.logic import logical_or
from xbackend.dialects.shell.parser import Parser
from xbackend.dialects.shell.redirections import apply_redirections
from xbackend.dialects.shell.scanner import Unparsable
from xbackend.dialects.shell.shell import END_OF_LINE, EXIT, Shell
from xbackend.dialects.shell.state import EXTERNAL_TARGET, UNKNOWN_STATUS, File, State, Status, to_exit_status
from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import SymbolicText, make_unknown_fragment, make_unknown_text
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import SourceLocation

#: Matches an `=` in arithmetic that is not part of `==`, `!=`, `<=` or `>=`.
_ASSIGNMENT_SIGN = re.compile("(?<![=!<>])=(?!=)")

#: Matches a name that does not follow `$` or `{`. The second group is a following `=`, `+=` or `[`, if any.
_MENTIONED_NAME = re.compile(r"(?<![\w${])([A-Za-z_]\w*)(\+?=|\[)?", re.ASCII)
#: Matches a character that starts an expansion, a quotation or an escape.
_QUOTE_OR_EXPANSION = re.compile(r"[$`'\"\\]")


class Interpreter(Shell):
    """A shell that simulates each kind of node in the syntax tree."""

    def run_code(self, code: str, start: SourceLocation) -> None:
        """Parse `code` and simulate it line by line. After an expansion error, bash resumes at the next line."""
        with self.using_context(self.make_nested_context(start)):
            parser = Parser(code, start, self.analysis.budget)
            lines = [line for line in parser.parse_lines() if line]
            self.analysis.script.findings += parser.findings
            if not lines:
                self.state.status = 0
            for line in lines:
                self.run_to_target(END_OF_LINE, functools.partial(self.run, line), start)

    def expand_code(self, code: str, location: SourceLocation) -> SymbolicText:
        """Parse `code` as one word, such as an array subscript, and expand it. It is unknown if it does not parse."""
        if not _QUOTE_OR_EXPANSION.search(code):
            return SymbolicText.known(code, location)
        try:
            return expand_text(self, Parser(code, location, self.analysis.budget).read_word(""))
        except Unparsable:
            return make_unknown_text(code, location)

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._run(node)

    def _run(self, node: Node) -> None:
        """Simulate one node, by its kind."""
        match node:
            case syntax.Simple():
                run_simple(self, node)
            case syntax.Chain(in_background=False):
                self._run_chain(node)
            case syntax.Chain():
                self._run_in_background(node)
            case syntax.Redirected():
                self._run_redirected(node)
            case syntax.Function():
                self.state.functions[node.name] = (node.body,)
                self.state.status = 0
            case syntax.Group(is_subshell=True):
                self.run_in_subshell(functools.partial(self.run, node.body), node.location)
            case syntax.Group():
                self.run(node.body)
            case syntax.Arithmetic():
                self._run_arithmetic(node)
            case syntax.Test():
                status = to_exit_status(conditions.evaluate_condition(self, node.condition, node.location))
                self.state.status = status
            case syntax.If():
                self._run_if(node)
            case syntax.Case():
                self._run_case(node)
            case syntax.For():
                loops.run_for(self, node)
            case syntax.While():
                loops.run_while(self, node)
            case syntax.Unparsed():
                self._run_unparsed(node)

    def _run_unparsed(self, node: syntax.Unparsed) -> None:
        """Mark every variable that an unparsable line could have assigned as unknown."""
        if node.opens_block:
            self.state.all_unknown_since = node.location
        visible = self.state.collect_visible_variables()
        for name, sign in set(_MENTIONED_NAME.findall(node.text)):
            if sign or name in visible:
                cause = make_unknown_fragment(f"${name}", node.location)
                store.mark_unknown(self.state, name, cause, may_be_array=True)
        self.state.status = UNKNOWN_STATUS

    def _run_arithmetic(self, node: syntax.Arithmetic) -> None:
        """Simulate `((...))`. If it assigns nothing, as in `((DEBUG))`, an unset variable counts as 0."""
        expression = expand_text(self, node.expression)
        is_test = not _ASSIGNMENT_SIGN.search(expression.known_part)
        value = evaluate_arithmetic(self, expression, node.location, unset_is_zero=is_test).known_value
        self.state.status = UNKNOWN_STATUS if value is None else to_exit_status(value != "0")

    def _run_redirected(self, node: syntax.Redirected) -> None:
        """Simulate a compound command with redirections. If a file may not open, the command may not run."""
        with streams.close_new_pipes_after(self), apply_redirections(self, node.redirections) as redirections:
            if redirections.may_fail:
                self.run_or_skip(functools.partial(self._run, node.command), node.location)
                self.state.status = UNKNOWN_STATUS
                if not self.context.in_condition:
                    self._handle_failure(UNKNOWN_STATUS, node.location)
            else:
                self._run(node.command)

    def _run_in_background(self, chain: syntax.Chain) -> None:
        """Simulate commands before `&`, which run in a subshell."""

        def run() -> None:
            if streams.is_pipe(self.state.descriptors[0]):
                streams.mark_input_unknown(self.state, chain.location)
            self.state.descriptors[0] = EXTERNAL_TARGET
            self._run_chain(chain)

        # The next command may start before or after these commands have written their files.
        self.run_or_skip(functools.partial(self.run_in_subshell, run, chain.location), chain.location)
        self.state.status = 0

    def _run_chain(self, chain: syntax.Chain) -> None:
        """Simulate pipelines that are joined by `&&` and `||`.

        Paths are kept in two lists by their last status. `&&` continues from those that succeeded, and `||` from those
        that failed. A path with an unknown status goes into both. All paths are merged at the end.
        """
        succeeded: list[State] = []
        failed: list[State] = []
        for pipeline in chain.pipelines:
            if pipeline.operator:
                arriving = succeeded if pipeline.operator == "&&" else failed
                if not arriving:
                    continue
                self.merge_paths(arriving, pipeline.location)
                arriving.clear()
            is_last = pipeline is chain.pipelines[-1]
            final_state = self.run_path(self.state, functools.partial(self._run_pipeline, pipeline, is_last=is_last))
            if final_state is None:
                continue
            if final_state.status is UNKNOWN_STATUS and not is_last:
                succeeded.append(replace(self.snapshot(pipeline.location), status=0))
            if final_state.status == 0:
                succeeded.append(final_state)
            else:
                failed.append(final_state)
        self.merge_paths(succeeded + failed, chain.location)

    def _run_pipeline(self, pipeline: syntax.Pipeline, *, is_last: bool) -> None:
        """Simulate a pipeline, and set the exit status and PIPESTATUS.

        A failure triggers `set -e` and the ERR trap, unless the pipeline is negated, is part of a condition, or is
        followed by `&&` or `||` (`is_last` is False).
        """
        is_tested = self.context.in_condition or pipeline.is_negated or not is_last
        with self.using_context(replace(self.context, in_condition=is_tested)):
            if len(pipeline.commands) == 1:
                self._run(pipeline.commands[0])
                statuses = [self.state.status]
            else:
                statuses = self._run_stages(pipeline)

        if pipeline.is_timed:
            streams.write_error(self, pipeline.location)
        is_compound = len(pipeline.commands) == 1 and _is_compound(pipeline.commands[0])
        if self.analysis.mentions_pipe_status and not is_compound:
            self._store_pipe_statuses(statuses, pipeline.location)

        status = UNKNOWN_STATUS if self.state.all_unknown_since else self._compute_pipeline_status(statuses)
        if pipeline.is_negated and status is not UNKNOWN_STATUS:
            status = to_exit_status(status != 0)
        self.state.status = status
        if status != 0 and not is_tested and not is_compound:
            self._handle_failure(status, pipeline.location)

    def _compute_pipeline_status(self, statuses: list[Status]) -> Status:
        """Return the last command's status, or under `pipefail` that of the last which failed."""
        failures = [status for status in statuses if status != 0]
        last_failure = failures[-1] if failures else 0

        pipefail = self.state.is_option_on("pipefail")
        if pipefail is None and last_failure != statuses[-1]:
            return UNKNOWN_STATUS
        return last_failure if pipefail else statuses[-1]

    def _store_pipe_statuses(self, statuses: list[Status], location: SourceLocation) -> None:
        unknown = make_unknown_text("$PIPESTATUS", location, cannot_be_code=True)
        words = [unknown if status is UNKNOWN_STATUS else SymbolicText.known(status, location) for status in statuses]
        self.state.scopes[0]["PIPESTATUS"] = Variable.from_words(words)

    def _handle_failure(self, status: Status, location: SourceLocation) -> None:
        """Apply the ERR trap and `set -e` after a command whose `status` is non-zero or unknown.

        If the status is unknown under `set -e`, one path exits, and the current path continues with the status 0.
        """
        if "ERR" in self.state.traps:
            # Inside a function, the trap runs only under `set -E`.
            if status is UNKNOWN_STATUS or self.context.function_scope is not None:
                self.run_or_skip(functools.partial(self.run_trap, "ERR", location), location)
            else:
                self.run_trap("ERR", location)

        errexit = self.state.is_option_on("errexit")
        if errexit and status is not UNKNOWN_STATUS:
            self.jump(EXIT, status, location)
        elif errexit is not False:
            self.record_possible_jump(EXIT, status, location)
            if errexit:
                self.state.status = 0

    def _run_stages(self, pipeline: syntax.Pipeline) -> list[Status]:
        """Simulate each command of a pipeline on the previous command's output, and return their exit statuses.

        Every command runs in a subshell, except the last one under `shopt -s lastpipe`.
        """
        location = pipeline.location
        statuses = []
        source = self.state.descriptors[0]
        with streams.close_new_pipes_after(self):
            with self.using_context(replace(self.context, piped_into=_get_command_name(pipeline.commands[-1]))):
                for command in pipeline.commands[:-1]:
                    output = streams.capture_output(self, functools.partial(self._run_stage, command, source), location)
                    statuses.append(self.state.status)
                    source = self.allocate_pipe()
                    self.state.virtual_files[source] = File(output)
            last = functools.partial(self._run_stage, pipeline.commands[-1], source)
            in_this_shell = self.state.is_option_on("lastpipe")
            # `lastpipe` has no effect while job control is active.
            if in_this_shell and self.state.option_may_be_on("monitor"):
                in_this_shell = None
            self.branch(in_this_shell, last, functools.partial(self.run_in_subshell, last, location), location)
        return [*statuses, self.state.status]

    def _run_stage(self, command: Node, source: str) -> None:
        """Simulate a command whose standard input is the pipe `source`."""
        outer = self.state.descriptors[0]
        self.state.descriptors[0] = source
        with self.cleanup_on_every_path(lambda state: state.descriptors.update({0: outer})):
            self._run(command)

    def _run_if(self, node: syntax.If) -> None:
        """Simulate every branch of an `if` that may run, and merge the results.

        The parser nests each `elif` in the `otherwise` of the previous branch. A loop walks that chain, so that a long
        one does not exhaust Python's stack.
        """
        final_states: list[State | None] = []
        arm = node
        while True:
            with self.using_context(replace(self.context, in_condition=True)):
                tested = self.run_path(self.state, functools.partial(self.run, arm.condition))
            if tested is None:
                break
            status = tested.status
            if status in (0, UNKNOWN_STATUS):
                start = tested if status == 0 else self.snapshot(arm.location)
                final_states.append(self.run_path(start, functools.partial(self.run, arm.body)))
            if status == 0:
                break
            self.state = tested
            if not arm.otherwise:
                tested.status = 0
            if not arm.otherwise or not isinstance(arm.otherwise[0], syntax.If):
                final_states.append(self.run_path(tested, functools.partial(self.run, arm.otherwise)))
                break
            arm = arm.otherwise[0]
        self.merge_paths(final_states, node.location)

    def _run_case(self, node: syntax.Case) -> None:
        """Simulate every arm of a `case` that may match, and merge the results.

        After an arm's body, `;;` leaves the `case`, `;&` falls into the next body, and `;;&` goes on testing patterns.
        """
        subject = expand_text(self, node.subject)
        final_states: list[State | None] = []
        # `testing` has the paths that still compare patterns, and `falling` those that enter the next arm by `;&`.
        testing: list[State | None] = [self.state]
        falling: list[State | None] = []
        for arm in node.arms:
            entering = falling
            falling = []
            if any(testing):
                self.merge_paths(testing, node.location)
                is_match = self._matches_any(subject, arm.patterns, node.location)
                testing = [] if is_match else [self.state]
                if is_match is not False:
                    entering.append(self.state if is_match else self.snapshot(node.location))
            if any(entering):
                self.merge_paths(entering, node.location)
                if not arm.body:
                    self.state.status = 0
                final_state = self.run_path(self.state, functools.partial(self.run, arm.body))
                if arm.terminator == ";&":
                    falling.append(final_state)
                elif arm.terminator == ";;&":
                    testing.append(final_state)
                else:
                    final_states.append(final_state)

        # A path on which no arm ran has the status 0. After `;;&`, an arm may have run.
        has_run = any(arm.terminator == ";;&" for arm in node.arms)
        for state in filter(None, testing):
            state.status = UNKNOWN_STATUS if has_run else 0
        self.merge_paths([*final_states, *falling, *testing], node.location)

    def _matches_any(self, subject: SymbolicText, patterns: list[syntax.Word], location: SourceLocation) -> bool | None:
        """Whether `subject` matches any of an arm's patterns, or None if that is unknown."""
        results = []
        for pattern in patterns:
            results.append(conditions.matches_pattern(self, subject, pattern, location))
            if results[-1]:
                break
        return logical_or(results)


def _is_compound(command: Node) -> bool:
    """Whether this is a block such as `if` or `{ ... }`, whose inner commands have already been checked by `set -e`."""
    if isinstance(command, syntax.Redirected):
        return _is_compound(command.command)
    if isinstance(command, syntax.Group):
        return not command.is_subshell
    return not isinstance(command, syntax.Simple | syntax.Test | syntax.Arithmetic)


def _get_command_name(command: Node) -> str | None:
    """Return the name of a simple command, if it is written without quotes or expansions."""
    if isinstance(command, syntax.Simple) and command.words and isinstance(command.words[0], list):
        return syntax.get_unquoted_text(command.words[0])
    return None

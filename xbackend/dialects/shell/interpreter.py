"""Following lists, pipelines, conditions and groups as bash would."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace

from xbackend.dialects.shell import conditions, loops, store, streams, syntax
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.commands import run_simple
from xbackend.dialects.shell.expansion import expand_text
from xbackend.dialects.shell.parser import Parser
from xbackend.dialects.shell.redirections import redirected
from xbackend.dialects.shell.scanner import Unparsable
from xbackend.dialects.shell.shell import END_OF_LINE, EXIT, Shell
from xbackend.dialects.shell.state import OUTSIDE, File, State, Status, exit_status
from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.values import Fragment, Text, unknown_text
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import Place

#: In arithmetic, what is no comparison.
_ASSIGNS = re.compile("(?<![=!<>])=(?!=)")


class Interpreter(Shell):
    def run_code(self, code: str, start: Place) -> None:
        with self.using_context(self.nested_context(start)):
            parser = Parser(code, start, self.reading.budget)
            lines = [line for line in parser.lines() if line]
            self.reading.script.findings += parser.findings
            if not lines:
                self.state.status = 0
            for line in lines:
                self.run_to_target(END_OF_LINE, functools.partial(self.run, line), start)

    def expand_code(self, code: str, place: Place) -> Text:
        if not re.search("[$`'\"\\\\]", code):
            return Text.known(code, place)
        try:
            return expand_text(self, Parser(code, place, self.reading.budget).word(""))
        except Unparsable:
            return unknown_text(code, place)

    def run(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._run(node)

    def _run(self, node: Node) -> None:
        match node:
            case syntax.Simple():
                run_simple(self, node)
            case syntax.Chain(in_background=False):
                self._chain(node)
            case syntax.Chain():
                self._background(node)
            case syntax.Redirected():
                self._redirected(node)
            case syntax.Function():
                self.state.functions[node.name] = (node.body,)
                self.state.status = 0
            case syntax.Group(is_subshell=True):
                self.subshell(functools.partial(self.run, node.body), node.place)
            case syntax.Group():
                self.run(node.body)
            case syntax.Arithmetic():
                self._arithmetic(node)
            case syntax.Test():
                status = exit_status(conditions.double_bracket(self, node.condition, node.place))
                self.state.status = status
            case syntax.If():
                self._if(node)
            case syntax.Case():
                self._case(node)
            case syntax.For():
                loops.run_for(self, node)
            case syntax.While():
                loops.run_while(self, node)
            case syntax.Unparsed():
                self._unparsed(node)

    def _unparsed(self, node: syntax.Unparsed) -> None:
        if node.opens_block:
            self.state.unmodelled_at = node.place
        visible = self.state.visible_variables()
        for name, sign in set(re.findall(r"(?<![\w${])([A-Za-z_]\w*)(\+?=|\[)?", node.text, re.ASCII)):
            if sign or name in visible:
                store.forget(self.state, name, Fragment(f"${name}", node.place, "output"), may_be_array=True)
        self.state.status = None

    def _arithmetic(self, node: syntax.Arithmetic) -> None:
        expression = expand_text(self, node.expression)
        is_test = not _ASSIGNS.search(expression.known_part)
        value = evaluate_arithmetic(self, expression, node.place, unset_is_zero=is_test).exact
        self.state.status = None if value is None else exit_status(value != "0")

    def _redirected(self, node: syntax.Redirected) -> None:
        with streams.temporary_pipes(self), redirected(self, node.redirections) as redirections:
            if redirections.may_fail:
                self.run_or_skip(functools.partial(self._run, node.command), node.place)
                self.state.status = None
                if not self.context.in_condition:
                    self._after_failure(None, node.place)
            else:
                self._run(node.command)

    def _background(self, chain: syntax.Chain) -> None:
        def run() -> None:
            if streams.is_pipe(self.state.descriptors[0]):
                streams.may_read(self.state, chain.place)
            self.state.descriptors[0] = OUTSIDE
            self._chain(chain)

        # What it writes may not be there yet for the next command.
        self.run_or_skip(functools.partial(self.subshell, run, chain.place), chain.place)
        self.state.status = 0

    def _chain(self, chain: syntax.Chain) -> None:
        """The paths that succeeded and those that failed are kept apart up to the chain's end."""
        succeeded: list[State] = []
        failed: list[State] = []
        for pipeline in chain.pipelines:
            if pipeline.joint:
                arriving = succeeded if pipeline.joint == "&&" else failed
                if not arriving:
                    continue
                self.merge_paths(arriving, pipeline.place)
                arriving.clear()
            is_last = pipeline is chain.pipelines[-1]
            end = self.run_path(self.state, functools.partial(self._pipeline, pipeline, is_last))
            if end is None:
                continue
            if end.status is None and not is_last:
                succeeded.append(replace(self.snapshot(pipeline.place), status=0))
            (succeeded if end.status == 0 else failed).append(end)
        self.merge_paths(succeeded + failed, chain.place)

    def _pipeline(self, pipeline: syntax.Pipeline, is_last: bool) -> None:
        may_fail = self.context.in_condition or pipeline.is_negated or not is_last
        with self.using_context(replace(self.context, in_condition=True) if may_fail else self.context):
            if len(pipeline.commands) == 1:
                self._run(pipeline.commands[0])
                statuses = [self.state.status]
            else:
                statuses = self._stages(pipeline)
        if pipeline.is_timed:
            streams.write_error(self, pipeline.place)
        is_compound = len(pipeline.commands) == 1 and _is_compound(pipeline.commands[0])
        if self.reading.mentions_pipe_status and not is_compound:
            self._keep_statuses(statuses, pipeline.place)
        status = None if self.state.unmodelled_at else self._status_of_all(statuses)
        if pipeline.is_negated and status is not None:
            status = exit_status(status != 0)
        self.state.status = status
        if status != 0 and not may_fail and not is_compound:
            self._after_failure(status, pipeline.place)

    def _status_of_all(self, statuses: list[Status]) -> Status:
        last_failure = next((status for status in reversed(statuses) if status != 0), 0)
        pipefail = self.state.option("pipefail")
        if pipefail is None and last_failure != statuses[-1]:
            return None
        return last_failure if pipefail else statuses[-1]

    def _keep_statuses(self, statuses: list[Status], place: Place) -> None:
        unknown = unknown_text("$PIPESTATUS", place, is_inert=True)
        words = [unknown if status is None else Text.known(status, place) for status in statuses]
        self.state.scopes[0]["PIPESTATUS"] = Variable.array(words)

    def _after_failure(self, status: Status, place: Place) -> None:
        """`trap ... ERR` and `set -e`, after a command that failed or may have."""
        if "ERR" in self.state.traps:
            runs = True if status is not None and self.context.function_scope is None else None
            self.branch(runs, functools.partial(self.run_trap, "ERR", place), lambda: None, place)
        errexit = self.state.option("errexit")
        if errexit and status is not None:
            self.jump(EXIT, status, place)
        elif errexit is not False:
            self.may_jump(EXIT, status, place)
            if errexit:
                self.state.status = 0

    def _stages(self, pipeline: syntax.Pipeline) -> list[Status]:
        """Each in a subshell, one after the other, with the output of the one before."""
        place = pipeline.place
        statuses = []
        source = self.state.descriptors[0]
        with streams.temporary_pipes(self):
            with self.using_context(replace(self.context, piped_into=_name_of(pipeline.commands[-1]))):
                for command in pipeline.commands[:-1]:
                    output = streams.capture_output(self, functools.partial(self._stage, command, source), place)
                    statuses.append(self.state.status)
                    source = self.new_pipe()
                    self.state.files[source] = File(output)
            last = functools.partial(self._stage, pipeline.commands[-1], source)
            in_this_shell = self.state.option("lastpipe")
            if in_this_shell and self.state.option("monitor") is not False:
                in_this_shell = None
            self.branch(in_this_shell, last, functools.partial(self.subshell, last, place), place)
        return [*statuses, self.state.status]

    def _stage(self, command: Node, source: str) -> None:
        outer = self.state.descriptors[0]
        self.state.descriptors[0] = source
        with self.on_leaving(lambda state: state.descriptors.update({0: outer})):
            self._run(command)

    def _if(self, node: syntax.If) -> None:
        """Arm after arm, so that a long row of `elif` does not nest."""
        ends: list[State | None] = []
        arm = node
        while True:
            with self.using_context(replace(self.context, in_condition=True)):
                tested = self.run_path(self.state, functools.partial(self.run, arm.condition))
            if tested is None:
                break
            status = tested.status
            if status in (0, None):
                start = tested if status == 0 else self.snapshot(arm.place)
                ends.append(self.run_path(start, functools.partial(self.run, arm.body)))
            if status == 0:
                break
            self.state = tested
            if not arm.otherwise:
                tested.status = 0
            if not arm.otherwise or not isinstance(arm.otherwise[0], syntax.If):
                ends.append(self.run_path(tested, functools.partial(self.run, arm.otherwise)))
                break
            arm = arm.otherwise[0]
        self.merge_paths(ends, node.place)

    def _case(self, node: syntax.Case) -> None:
        subject = expand_text(self, node.subject)
        ends: list[State | None] = []
        #: The paths that have matched no arm yet, and those that fall into the next with `;&`.
        testing: list[State | None] = [self.state]
        falling: list[State | None] = []
        for arm in node.arms:
            entering = falling
            falling = []
            if any(testing):
                self.merge_paths(testing, node.place)
                is_match = self._matches_any(subject, arm.patterns, node.place)
                testing = [] if is_match else [self.state]
                if is_match is not False:
                    entering.append(self.state if is_match else self.snapshot(node.place))
            if any(entering):
                self.merge_paths(entering, node.place)
                if not arm.body:
                    self.state.status = 0
                end = self.run_path(self.state, functools.partial(self.run, arm.body))
                {";;": ends, ";&": falling, ";;&": testing}[arm.ending].append(end)
        has_run = any(arm.ending == ";;&" for arm in node.arms)
        for state in filter(None, testing):
            state.status = None if has_run else 0
        self.merge_paths([*ends, *falling, *testing], node.place)

    def _matches_any(self, subject: Text, patterns: list[syntax.Word], place: Place) -> bool | None:
        results = []
        for pattern in patterns:
            results.append(conditions.matches(self, subject, pattern, place))
            if results[-1]:
                break
        return conditions.any_holds(results)


def _is_compound(command: Node) -> bool:
    """Whether its status is that of a command inside it, to which `set -e` has applied already."""
    if isinstance(command, syntax.Redirected):
        return _is_compound(command.command)
    if isinstance(command, syntax.Group):
        return not command.is_subshell
    return not isinstance(command, syntax.Simple | syntax.Test | syntax.Arithmetic)


def _name_of(command: Node) -> str | None:
    if isinstance(command, syntax.Simple) and command.words and isinstance(command.words[0], list):
        return syntax.unquoted_text(command.words[0])
    return None

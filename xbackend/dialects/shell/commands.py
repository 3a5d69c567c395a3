"""Simulates a simple command, such as `A=1 python train.py > log`. The interpreter calls `run_simple`.

The words are expanded first, then the redirections and the assignments are applied. The command's name is then looked
up as a function, a builtin or a program, in that order. A program is recorded, and never executed.
"""

import functools
from dataclasses import replace

from xbackend.dialects.shell import programs, recording, store, streams, syntax, unreadable
from xbackend.dialects.shell.assignment import ArrayItem, ExpandedAssignment, try_assign
from xbackend.dialects.shell.braces import expand_braces
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.children import read_child_shell
from xbackend.dialects.shell.expansion import expand_fields, expand_text
from xbackend.dialects.shell.redirections import Redirections, apply_redirections
from xbackend.dialects.shell.shell import END_OF_LINE, EXIT, RETURN, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, File, State
from xbackend.dialects.shell.values import SymbolicText, make_unknown_fragment, make_unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import SourceLocation

#: The builtins that run the command which follows them.
_PREFIX_BUILTINS = ("builtin", "command", "exec")


def run_simple(shell: Shell, node: syntax.Simple) -> None:
    """Simulate a simple command: assignments alone, `exec` with redirections alone, or a command with its words."""
    location = node.location
    shell.charge_budget(1, location)
    substitutions_before = shell.substitution_count
    with streams.close_new_pipes_after(shell):
        call = _expand_words(shell, node)
        # `set -x` and `set -v` print each command to the standard error.
        if shell.state.option_may_be_on("xtrace") or shell.state.option_may_be_on("verbose"):
            streams.write_error(shell, location)
        if not call.words:
            _assign_all(shell, node)
            # Assignments alone have the status of their last command substitution, if they have one.
            status = shell.state.status if shell.substitution_count > substitutions_before else 0
            with apply_redirections(shell, node.redirections) as redirections:
                shell.state.status = UNKNOWN_STATUS if redirections.may_fail else status
        elif len(call.words) == 1 and call.words[0].known_value == "exec":
            redirections = Redirections(shell)
            redirections.apply(node.redirections)
            shell.state.status = UNKNOWN_STATUS if redirections.may_fail else 0
        else:
            with apply_redirections(shell, node.redirections) as redirections:
                _run_redirected(shell, node, call, may_fail=redirections.may_fail)


def _expand_words(shell: Shell, node: syntax.Simple) -> Call:
    """Expand a command's words. Glob patterns after a `.py` file are matched against this machine's files."""
    expanded: list[SymbolicText | ExpandedAssignment] = []
    is_launch = False
    for word in node.words:
        if isinstance(word, syntax.Assignment):
            expanded += _expand_declared_assignment(shell, word)
            continue
        fields = expand_fields(shell, word, lists_files=is_launch)
        is_launch = is_launch or any(str(field).endswith(".py") for field in fields)
        expanded += fields

    # In `$UNSET python x.py`, the command's name is `python`.
    while expanded and isinstance(expanded[0], SymbolicText) and expanded[0].expands_to_nothing:
        del expanded[0]
    words = [word for word in expanded if isinstance(word, SymbolicText)]
    return Call(words, node.location, declared=tuple(expanded[1:]))


def _expand_declared_assignment(shell: Shell, node: syntax.Assignment) -> list[ExpandedAssignment]:
    """Expand an assignment that is an argument of `export` or `declare`.

    bash applies brace expansion there, so `export A={1,2}` assigns twice. The values are then treated as unknown.
    """
    expanded_assignment = _expand_assignment(shell, node)
    count = len(expand_braces(node.value, shell.analysis.budget))
    if count == 1:
        return [expanded_assignment]
    unknown_value = make_unknown_text(str(expanded_assignment.value), node.location)
    return [replace(expanded_assignment, value=unknown_value)] * count


def _expand_assignment(shell: Shell, node: syntax.Assignment) -> ExpandedAssignment:
    """Expand an assignment's value or its list of elements, and its subscript."""
    value: SymbolicText | list[ArrayItem]
    if node.elements is None:
        value = expand_text(shell, node.value, is_assignment=True)
    else:
        value = []
        for element in node.elements:
            if element.key is None:
                value += [ArrayItem(field) for field in expand_fields(shell, element.value)]
            else:
                element_value = expand_text(shell, element.value)
                value.append(ArrayItem(element_value, key=expand_text(shell, element.key), appends=element.appends))
    subscript = None if node.index is None else expand_text(shell, node.index)
    return ExpandedAssignment(node.name, node.location, value, subscript, node.appends)


def _assign_all(shell: Shell, node: syntax.Simple) -> None:
    """Perform the assignments of a command that has no words. A read-only target may abort the rest of the line."""
    for assignment in node.assignments:
        if not try_assign(shell, _expand_assignment(shell, assignment)):
            shell.record_possible_jump(END_OF_LINE, UNKNOWN_STATUS, node.location)


def _run_redirected(shell: Shell, node: syntax.Simple, call: Call, *, may_fail: bool) -> None:
    """Run a command whose redirections have been applied.

    `may_fail` means that a file may not open, in which case bash skips the command. The status is then unknown.
    """

    def run() -> None:
        _run_with_assignments(shell, node, call)

    if not may_fail:
        run()
        return
    output = shell.state.descriptors[1]
    only_prints = call.name not in shell.state.functions and (call.name == "echo" or call.name not in BUILTINS)
    if only_prints and not streams.is_pipe(output):
        # If the file exists at all, it has this text. Keep the text, since a later launch may read the file.
        run()
        if output in shell.state.virtual_files:
            shell.state.virtual_files[output] = File(shell.state.virtual_files[output].text, is_stale=True)
    else:
        shell.run_or_skip(run, call.location)
    shell.state.status = UNKNOWN_STATUS


def _run_with_assignments(shell: Shell, node: syntax.Simple, call: Call) -> None:
    """Run `NAME=value command`. The variables are exported in a temporary scope that ends with the command."""
    if not node.assignments:
        _dispatch(shell, call)
        return
    level = len(shell.state.scopes)
    shell.state.scopes.append({})
    with shell.cleanup_on_every_path(functools.partial(_close_scope, level=level)):
        for assignment in node.assignments:
            expanded_assignment = _expand_assignment(shell, assignment)
            temporary = _make_temporary_variable(shell.state, assignment, node.location)
            shell.state.scopes[level][assignment.name] = temporary
            try_assign(shell, expanded_assignment, level)

        before = dict(shell.state.scopes[level])
        _dispatch(shell, call)
        changed = [name for name, variable in shell.state.scopes[level].items() if variable is not before.get(name)]

    if call.name in BUILTINS:
        # When some builtins assign a temporary variable, they also change the outer variable of that name.
        for name in changed:
            store.mark_unknown(shell.state, name, make_unknown_fragment(f"${name}", node.location))


def _make_temporary_variable(state: State, assignment: syntax.Assignment, location: SourceLocation) -> Variable:
    """Return the temporary variable for `NAME=value command`, before its value is assigned.

    Only plain strings are modelled. If an array or another attribute is involved, the variable is marked UNKNOWN.
    """
    hidden = store.get_variable(state, assignment.name, location)
    attributes = Attribute.EXPORTED | Attribute.TEMPORARY
    hides_plain_string = hidden.kind == "scalar" and not hidden.has(~attributes)
    assigns_array = assignment.elements is not None or assignment.index is not None
    if assigns_array or not hides_plain_string:
        attributes |= Attribute.UNKNOWN
    return Variable(hidden.elements, hidden.unindexed_tail, attributes=attributes)


def _close_scope(state: State, level: int) -> None:
    del state.scopes[level:]


def _dispatch(shell: Shell, call: Call) -> None:
    """Run the function, builtin or program that a command names.

    After a merge, a name may have several function bodies, or None for "not a function". Each one is simulated.
    """
    name = call.words[0].known_value or ""
    if name in shell.analysis.aliases and shell.state.option_may_be_on("expand_aliases"):
        shell.state.all_unknown_since = call.location
    actions = []
    for body in shell.state.functions.get(name, (None,)):
        if body is None:
            actions.append(functools.partial(_run_builtin_or_program, shell, call))
        else:
            actions.append(functools.partial(call_function, shell, body, call.arguments, call.location))
    shell.run_one_of(actions, call.location)


def call_function(shell: Shell, body: syntax.Node, arguments: list[SymbolicText], location: SourceLocation) -> None:
    """Simulate a function's body, with a scope and positional parameters of its own."""
    level = len(shell.state.scopes)
    outer_arguments = shell.state.arguments
    context = replace(
        shell.make_nested_context(location),
        function_scope=level,
        can_return=True,
        loop_depth=0,
        loop_depth_at_subshell=0,
    )

    def leave(state: State) -> None:
        _close_scope(state, level)
        state.arguments = outer_arguments

    shell.state.scopes.append({})
    shell.state.arguments = tuple(arguments)
    with shell.cleanup_on_every_path(leave), shell.using_context(context):
        shell.run_to_target(RETURN, lambda: shell.run([body]), location)


def _run_builtin_or_program(shell: Shell, call: Call) -> None:
    name = call.words[0].known_value
    if name in _PREFIX_BUILTINS:
        _run_prefixed(shell, call)
    elif name in BUILTINS:
        BUILTINS[name].run(shell, call)
    else:
        _run_program(shell, call)


def _run_prefixed(shell: Shell, call: Call) -> None:
    """Run the command after `builtin`, `command` or `exec`, ignoring any function of the same name.

    `exec` then exits the shell. A query such as `command -v python` only has an unknown output and status.
    """
    words = [word for word in call.arguments if not word.expands_to_nothing]
    option = str(words[0]) if words and words[0].known_prefix.startswith("-") else ""
    if call.name == "exec":
        _run_program(shell, call if option or not words else Call(words, call.location))
        shell.jump(EXIT, shell.state.status, call.location)
        return

    names_no_builtin = bool(words) and words[0].known_value not in (None, *BUILTINS, *_PREFIX_BUILTINS)
    if option in ("--", "-p"):
        words = words[1:]
    elif option or (call.name == "builtin" and names_no_builtin):
        output = make_unknown_text(f"$({call.name} {option})", call.location, cannot_be_code=True)
        streams.write(shell, output, call.location)
        shell.state.status = UNKNOWN_STATUS
        return

    if words:
        _run_builtin_or_program(shell, Call(words, call.location))
    else:
        shell.state.status = 0


def _run_program(shell: Shell, call: Call) -> None:
    """Record a program that the script would run, and apply what it can do to the state."""
    recording.record_command(shell, call)
    if not read_child_shell(shell, call):
        programs.run_program(shell, call)
    if call.name in unreadable.SETUP_COMMANDS:
        unreadable.run_setup_code(shell, call.location)
    elif _may_be_shell_code(shell, call):
        unreadable.run_unknown_code(shell, call.location)


def _may_be_shell_code(shell: Shell, call: Call) -> bool:
    """Whether a command that looks like a program may really be a builtin or a function, and so change the shell.

    A path or a Python launch never is. A known name may be a function only if the reader has skipped some code, or if
    the script defines `command_not_found_handle`. An unknown name, as in `$CMD`, may be anything, unless it is a
    placeholder, cannot be code, or has a few possible values that are all known programs.
    """
    state = shell.state
    name = call.words[0]
    is_path = "/" in name.known_part and "=" not in name.known_part
    if is_path or recording.runs_python(call):
        return False

    unknown = name.unknown_part
    if unknown is None or name.known_value_with_tilde is not None:
        has_unseen_functions = bool(state.unreadable_code_at) or "command_not_found_handle" in state.functions
        return has_unseen_functions and not programs.is_known_program(call.name) and not call.name.startswith("-")
    if name.known_part:
        return True

    if unknown.choices:
        commands = [choice.partition(" ")[0] for choice in unknown.choices]
        return any(command in state.functions or not programs.is_known_program(command) for command in commands)

    # Output such as that of `$(which python)` is the name of a program.
    is_plain_output = unknown.unknown_reason in ("output", "undecodable") and unknown.cannot_be_code
    return not is_plain_output and unknown.unknown_reason != "placeholder"

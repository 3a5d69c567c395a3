"""Follows a simple command, such as `A=1 python train.py > log`. The interpreter calls `run_simple`.

The words are expanded first, then the redirections and the assignments are applied. The command's name is then looked
up as a function, a builtin or a program, in that order. A program is recorded, and never executed.

Terms from the rest of the shell reader:

- A `Text` is a string made of known and unknown `Fragment`s. `exact` is the string, or None if any part is unknown;
  `plain` is the string with `~` left as it is, or None if it is unknown; `known_prefix` is the text before the first
  unknown part; `known_part` is the text without its unknown parts; `unknown_part` is the first unknown fragment, or
  None; `expands_to_nothing` marks an unquoted unset variable, which bash drops.
- `Fragment(text, place, "output")` is a value that only running the script would reveal, displayed as `text`.
  `is_plain_data` marks an unknown value that cannot contain shell code, such as a date.
- A `Binding` is an expanded assignment. `assign` performs it, and returns False if the variable is read-only.
- A `Variable` has `elements` by key, and a `tail` of further words whose indices are unknown.
- To "forget" a variable is to make its value unknown.
- `state.files` has the simulated content of the pipes and of the files that the script has written. A "stale" file may
  have changed since.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
- `state.option(name)` is True, False, or None if it is unknown whether the shell option is on.
- `fork_jump` records that the script may jump here, for example exit, while the reader also continues. `run_or_skip`
  follows an action that may not happen, and keeps only what both outcomes agree on. `on_leaving` runs a clean-up on
  every path that leaves a block, including by `return` or `exit`.
- `spend_steps` counts estimated work against the reader's limit.
"""

import functools
from dataclasses import replace

from xbackend.dialects.shell import programs, recording, store, streams, syntax, unreadable
from xbackend.dialects.shell.assignment import Binding, Item, assign
from xbackend.dialects.shell.braces import expand_braces
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.children import read_child_shell
from xbackend.dialects.shell.expansion import expand_fields, expand_text
from xbackend.dialects.shell.redirections import Redirections, redirected
from xbackend.dialects.shell.shell import END_OF_LINE, EXIT, RETURN, Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, File, State
from xbackend.dialects.shell.values import Fragment, Text, unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Place

#: The builtins that run the command which follows them.
_PREFIXES = ("builtin", "command", "exec")


def run_simple(shell: Shell, node: syntax.Simple) -> None:
    """Follow a simple command: assignments alone, `exec` with redirections alone, or a command with its words."""
    place = node.place
    shell.spend_steps(1, place)
    substitutions = shell.substitution_count
    with streams.temporary_pipes(shell):
        call = _expand_words(shell, node)
        if shell.state.option("xtrace") is not False or shell.state.option("verbose") is not False:
            streams.write_error(shell, place)
        if not call.words:
            _assign_all(shell, node)
            # Assignments alone have the status of their last command substitution, if they have one.
            status = shell.state.status if shell.substitution_count > substitutions else 0
            with redirected(shell, node.redirections) as redirections:
                shell.state.status = UNKNOWN_STATUS if redirections.may_fail else status
        elif len(call.words) == 1 and call.words[0].exact == "exec":
            redirections = Redirections(shell)
            redirections.apply(node.redirections)
            shell.state.status = UNKNOWN_STATUS if redirections.may_fail else 0
        else:
            with redirected(shell, node.redirections) as redirections:
                _run_redirected(shell, node, call, may_fail=redirections.may_fail)


def _expand_words(shell: Shell, node: syntax.Simple) -> Call:
    """Expand a command's words. Glob patterns after a `.py` file are matched against this machine's files."""
    expanded: list[Text | Binding] = []
    is_launch = False
    for word in node.words:
        if isinstance(word, syntax.Assignment):
            expanded += _expand_declared_assignment(shell, word)
            continue
        fields = expand_fields(shell, word, lists_files=is_launch)
        is_launch = is_launch or any(str(field).endswith(".py") for field in fields)
        expanded += fields

    # In `$UNSET python x.py`, the command's name is `python`.
    while expanded and isinstance(expanded[0], Text) and expanded[0].expands_to_nothing:
        del expanded[0]
    words = [word for word in expanded if isinstance(word, Text)]
    return Call(words, node.place, declared=tuple(expanded[1:]))


def _expand_declared_assignment(shell: Shell, node: syntax.Assignment) -> list[Binding]:
    """Expand an assignment that is an argument of `export` or `declare`.

    bash applies brace expansion there, so `export A={1,2}` assigns twice. The values are then treated as unknown.
    """
    binding = _expand_assignment(shell, node)
    count = len(expand_braces(node.value, shell.reading.budget))
    if count == 1:
        return [binding]
    return [replace(binding, value=unknown_text(str(binding.value), node.place))] * count


def _expand_assignment(shell: Shell, node: syntax.Assignment) -> Binding:
    """Expand an assignment's value or its list of elements, and its subscript."""
    value: Text | list[Item]
    if node.elements is None:
        value = expand_text(shell, node.value, is_assignment=True)
    else:
        value = []
        for element in node.elements:
            if element.key is None:
                value += [Item(field) for field in expand_fields(shell, element.value)]
            else:
                value.append(Item(expand_text(shell, element.value), expand_text(shell, element.key), element.appends))
    subscript = None if node.index is None else expand_text(shell, node.index)
    return Binding(node.name, node.place, value, subscript, node.appends)


def _assign_all(shell: Shell, node: syntax.Simple) -> None:
    """Perform the assignments of a command that has no words. A read-only target may abort the rest of the line."""
    for assignment in node.assignments:
        if not assign(shell, _expand_assignment(shell, assignment)):
            shell.fork_jump(END_OF_LINE, UNKNOWN_STATUS, node.place)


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
        if output in shell.state.files:
            shell.state.files[output] = File(shell.state.files[output].text, is_stale=True)
    else:
        shell.run_or_skip(run, call.place)
    shell.state.status = UNKNOWN_STATUS


def _run_with_assignments(shell: Shell, node: syntax.Simple, call: Call) -> None:
    """Run `NAME=value command`. The variables are exported in a temporary scope that ends with the command."""
    if not node.assignments:
        _dispatch(shell, call)
        return
    level = len(shell.state.scopes)
    shell.state.scopes.append({})
    with shell.on_leaving(functools.partial(_close_scope, level=level)):
        for assignment in node.assignments:
            binding = _expand_assignment(shell, assignment)
            shell.state.scopes[level][binding.name] = _temporary_variable(shell.state, assignment, node.place)
            assign(shell, binding, level)

        before = dict(shell.state.scopes[level])
        _dispatch(shell, call)
        changed = [name for name, variable in shell.state.scopes[level].items() if variable is not before.get(name)]

    if call.name in BUILTINS:
        # When some builtins assign a temporary variable, they also change the outer variable of that name.
        for name in changed:
            store.forget(shell.state, name, Fragment(f"${name}", node.place, "output"))


def _temporary_variable(state: State, assignment: syntax.Assignment, place: Place) -> Variable:
    """Return the temporary variable for `NAME=value command`, before its value is assigned.

    Only plain strings are modelled. If an array or another attribute is involved, the variable is marked UNKNOWN.
    """
    hidden = store.find(state, assignment.name, place)
    attributes = Attribute.EXPORTED | Attribute.TEMPORARY
    hides_plain_string = hidden.kind == "scalar" and not hidden.has(~attributes)
    assigns_array = assignment.elements is not None or assignment.index is not None
    if assigns_array or not hides_plain_string:
        attributes |= Attribute.UNKNOWN
    return Variable(hidden.elements, hidden.tail, attributes=attributes)


def _close_scope(state: State, level: int) -> None:
    del state.scopes[level:]


def _dispatch(shell: Shell, call: Call) -> None:
    """Run the function, builtin or program that a command names.

    After a merge, a name may have several function bodies, or None for "not a function". Each possibility is followed.
    """
    name = call.words[0].exact or ""
    if name in shell.reading.aliases and shell.state.option("expand_aliases") is not False:
        shell.state.lost_track_at = call.place
    actions = []
    for body in shell.state.functions.get(name, (None,)):
        if body is None:
            actions.append(functools.partial(_run_builtin_or_program, shell, call))
        else:
            actions.append(functools.partial(call_function, shell, body, call.arguments, call.place))
    shell.run_one_of(actions, call.place)


def call_function(shell: Shell, body: syntax.Node, arguments: list[Text], place: Place) -> None:
    """Follow a function's body, with a scope and positional parameters of its own."""
    level = len(shell.state.scopes)
    outer_arguments = shell.state.arguments
    context = replace(
        shell.nested_context(place), function_scope=level, can_return=True, loops=0, loops_outside_subshell=0
    )

    def leave(state: State) -> None:
        _close_scope(state, level)
        state.arguments = outer_arguments

    shell.state.scopes.append({})
    shell.state.arguments = tuple(arguments)
    with shell.on_leaving(leave), shell.using_context(context):
        shell.run_to_target(RETURN, lambda: shell.run([body]), place)


def _run_builtin_or_program(shell: Shell, call: Call) -> None:
    name = call.words[0].exact
    if name in _PREFIXES:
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
        _run_program(shell, call if option or not words else Call(words, call.place))
        shell.jump(EXIT, shell.state.status, call.place)
        return

    names_no_builtin = bool(words) and words[0].exact not in (None, *BUILTINS, *_PREFIXES)
    if option in ("--", "-p"):
        words = words[1:]
    elif option or (call.name == "builtin" and names_no_builtin):
        streams.write(shell, unknown_text(f"$({call.name} {option})", call.place, is_plain_data=True), call.place)
        shell.state.status = UNKNOWN_STATUS
        return

    if words:
        _run_builtin_or_program(shell, Call(words, call.place))
    else:
        shell.state.status = 0


def _run_program(shell: Shell, call: Call) -> None:
    """Record a program that the script would run, and apply what it can do to the state."""
    recording.record_command(shell, call)
    if not read_child_shell(shell, call):
        programs.run_program(shell, call)
    if call.name in unreadable.SETUP_COMMANDS:
        unreadable.set_up_machine(shell, call.place)
    elif _may_be_shell_code(shell, call):
        unreadable.run_unknown_code(shell, call.place)


def _may_be_shell_code(shell: Shell, call: Call) -> bool:
    """Whether a command that looks like a program may really be a builtin or a function, and so change the shell.

    A path or a Python launch never is. A known name may be a function only if the reader has skipped some code, or if
    the script defines `command_not_found_handle`. An unknown name, as in `$CMD`, may be anything, unless it is a
    placeholder, plain data, or one of a few values that are all known programs.
    """
    state = shell.state
    name = call.words[0]
    is_path = "/" in name.known_part and "=" not in name.known_part
    if is_path or recording.runs_python(call):
        return False

    unknown = name.unknown_part
    if unknown is None or name.plain is not None:
        has_unseen_functions = bool(state.unreadable_code_at) or "command_not_found_handle" in state.functions
        return has_unseen_functions and not programs.is_known_program(call.name) and not call.name.startswith("-")
    if name.known_part:
        return True

    if unknown.choices:
        commands = [choice.partition(" ")[0] for choice in unknown.choices]
        return any(command in state.functions or not programs.is_known_program(command) for command in commands)

    # The output of `$(which python)` and its like names a program.
    is_plain_output = unknown.unknown in ("output", "undecodable") and unknown.is_plain_data
    return not is_plain_output and unknown.unknown != "placeholder"

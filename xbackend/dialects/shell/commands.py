"""A simple command: its words, redirections and assignments, and the function, builtin or program that it names."""

import functools
from dataclasses import replace

from xbackend.dialects.shell import programs, store, streams, syntax, unreadable
from xbackend.dialects.shell.assignment import Binding, Item, assign
from xbackend.dialects.shell.braces import expand_braces
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.children import read_child_shell
from xbackend.dialects.shell.expansion import expand_fields, expand_text
from xbackend.dialects.shell.redirections import Redirections, redirected
from xbackend.dialects.shell.shell import END_OF_LINE, EXIT, RETURN, Shell
from xbackend.dialects.shell.state import File, State
from xbackend.dialects.shell.values import Fragment, Text, unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Place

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
                shell.state.status = None if redirections.may_fail else status
        elif len(call.words) == 1 and call.words[0].exact == "exec":
            redirections = Redirections(shell)
            redirections.apply(node.redirections)
            shell.state.status = None if redirections.may_fail else 0
        else:
            with redirected(shell, node.redirections) as redirections:
                _run_redirected(shell, node, call, redirections.may_fail)


def _expand_words(shell: Shell, node: syntax.Simple) -> Call:
    """Expand a command's words. After a Python program's name, patterns become the files on this machine."""
    expanded: list[Text | Binding] = []
    is_launch = False
    for word in node.words:
        if isinstance(word, syntax.Assignment):
            expanded += _expand_declared_assignment(shell, word)
            continue
        fields = expand_fields(shell, word, lists_files=is_launch)
        is_launch = is_launch or any(str(field).endswith(".py") for field in fields)
        expanded += fields

    # A variable that is not set leaves no word for a command's name.
    while expanded and isinstance(expanded[0], Text) and expanded[0].expands_to_nothing:
        del expanded[0]
    words = [word for word in expanded if isinstance(word, Text)]
    return Call(words, node.place, declared=tuple(expanded[1:]))


def _expand_declared_assignment(shell: Shell, node: syntax.Assignment) -> list[Binding]:
    """Expand an argument of `export` or `declare`. Braces make several, whose values are unknown."""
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
    for assignment in node.assignments:
        if not assign(shell, _expand_assignment(shell, assignment)):
            shell.may_jump(END_OF_LINE, None, node.place)


def _run_redirected(shell: Shell, node: syntax.Simple, call: Call, may_fail: bool) -> None:
    """Run a command whose redirections are in place. If they `may_fail`, bash may not run it at all."""

    def run() -> None:
        _run_with_assignments(shell, node, call)

    if not may_fail:
        run()
        return
    output = shell.state.descriptors[1]
    only_prints = call.name not in shell.state.functions and (call.name == "echo" or call.name not in BUILTINS)
    if only_prints and not streams.is_pipe(output):
        # If the file is there at all it has this text, which is what a trainer that opens it needs.
        run()
        if output in shell.state.files:
            shell.state.files[output] = File(shell.state.files[output].text, is_stale=True)
    else:
        shell.run_or_skip(run, call.place)
    shell.state.status = None


def _run_with_assignments(shell: Shell, node: syntax.Simple, call: Call) -> None:
    """Run a command with the assignments before it, which hold and are exported for it alone."""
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
        for name in changed:  # Some builtins assign past such a variable, to the one that it hides.
            store.forget(shell.state, name, Fragment(f"${name}", node.place, "output"))


def _temporary_variable(state: State, assignment: syntax.Assignment, place: Place) -> Variable:
    """Return the variable for `NAME=value command`. Only plain strings are modelled there."""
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
    """Run the function, builtin or program that a command names. Where the paths so far differ in that, run each."""
    name = call.words[0].exact or ""
    if name in shell.reading.aliases and shell.state.option("expand_aliases") is not False:
        shell.state.unmodelled_at = call.place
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
    """Run the command after `builtin`, `command` or `exec`, all of which pass functions over."""
    words = [word for word in call.arguments if not word.expands_to_nothing]
    option = str(words[0]) if words and words[0].known_start.startswith("-") else ""
    if call.name == "exec":
        _run_program(shell, call if option or not words else Call(words, call.place))
        shell.jump(EXIT, shell.state.status, call.place)
        return

    if option in ("--", "-p"):
        words = words[1:]
    elif option or (call.name == "builtin" and words and words[0].exact not in (None, *BUILTINS, *_PREFIXES)):
        streams.write(shell, unknown_text(f"$({call.name} {option})", call.place, is_inert=True), call.place)
        shell.state.status = None
        return

    if words:
        _run_builtin_or_program(shell, Call(words, call.place))
    else:
        shell.state.status = 0


def _run_program(shell: Shell, call: Call) -> None:
    """Record a program that the script would run, and apply what it can do to the state."""
    programs.record_command(shell, call)
    if not read_child_shell(shell, call):
        programs.run_program(shell, call)
    if call.name in unreadable.SETUP_COMMANDS:
        unreadable.set_up_machine(shell, call.place)
    elif _may_be_shell_code(shell, call):
        unreadable.run_unknown_code(shell, call.place)


def _may_be_shell_code(shell: Shell, call: Call) -> bool:
    """Whether what looks like a program may be a builtin or a function, which can change the shell."""
    state = shell.state
    name = call.words[0]
    is_path = "/" in name.known_part and "=" not in name.known_part
    if is_path or programs.runs_python(call):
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
    is_inert_output = unknown.unknown in ("output", "undecodable") and unknown.is_inert
    return not is_inert_output and unknown.unknown != "placeholder"

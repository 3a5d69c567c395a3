"""A shell that the script starts, as in `bash other.sh` or `srun bash -c '...'`."""

import os
import re
from dataclasses import replace

from xbackend.dialects.shell import programs, store, streams, unreadable
from xbackend.dialects.shell.builtins import code
from xbackend.dialects.shell.builtins.table import BUILTINS
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Context, Shell
from xbackend.dialects.shell.state import DEFAULT_OPTIONS
from xbackend.dialects.shell.values import Text, unknown_text
from xbackend.dialects.shell.variables import Attribute, Variable

#: They start their command with another environment.
_ISOLATING = ("docker", "podman", "ssh", "su", "sudo", "pdsh")
_IGNORED_OPTIONS = ("--login", "--noprofile", "--norc", "--")


def read_child_shell(shell: Shell, call: Call) -> bool:
    """False if the command starts no shell."""
    names = [os.path.basename(str(word)) for word in call.words]
    start = next((index for index, name in enumerate(names) if name in ("bash", "sh")), None)
    if start is None or programs.is_utility(names[0]) or (start and start == len(names) - 1):
        return False
    wrapper = call.words[:start]
    # A wrapper may run the shell any number of times, and `sh` may be another shell than bash.
    is_exact = not wrapper and names[start] == "bash"

    def run() -> None:
        _start(shell, wrapper, call)
        context = Context(
            script_name=call.words[start],
            depth=shell.context.depth,
            in_subshell=True,
            in_substitution=shell.context.in_substitution,
            piped_into=shell.context.piped_into,
            wrapper=(*shell.context.wrapper, *wrapper),
        )
        with shell.using_context(context):
            _follow(shell, call.without_first(start))

    if is_exact:
        shell.subshell(run, call.place)
    else:
        shell.run_or_skip(lambda: shell.subshell(run, call.place), call.place)
        unreadable.print_unknown(shell, call.place)
    return True


def _start(shell: Shell, wrapper: list[Text], call: Call) -> None:
    """A new shell inherits only what is exported."""
    state = shell.state
    inherited = programs.exported_variables(state)
    inherited.pop("IFS", None)
    if "HOME" in state.visible_variables():  # Whether the login has exported it is unknown.
        inherited.setdefault("HOME", unknown_text("$HOME", call.place))
    texts = [str(word) for word in wrapper]
    clears = "env" in texts and any(text.startswith("-") for text in texts[texts.index("env") :])
    state.scopes = [{name: Variable({0: text}, attributes=Attribute.EXPORTED) for name, text in inherited.items()}]
    if clears or any(text in _ISOLATING for text in texts):
        store.forget_all(state, call.place)
    for word in wrapper:
        assigned = re.match(r"(\w+)=", word.known_start)
        if assigned:
            value = word.after(assigned.end()).as_one_word()
            state.scopes[0][assigned[1]] = Variable({0: value}, attributes=Attribute.EXPORTED)
    state.functions = {name: body for name, body in state.functions.items() if name in shell.reading.exported_functions}
    state.options = dict(DEFAULT_OPTIONS)
    state.folder_stack = ()
    state.option_offset = 0
    state.status = 0
    state.traps = {}


def _follow(shell: Shell, call: Call) -> None:
    words = [word for word in call.arguments if not word.expands_to_nothing]
    letters = ""
    while words and words[0].known_start.startswith("-"):
        option = str(words.pop(0))
        if option in _IGNORED_OPTIONS:
            continue
        letters += option
        settings = [Text.known(re.sub("[cils]", "", option), call.place)]
        if "o" in option and words:
            settings.append(words.pop(0))
        BUILTINS["set"].run(shell, Call([Text.known("set", call.place), *settings], call.place))
    if "c" in letters and words:
        shell.state.arguments = tuple(words[2:])
        with shell.using_context(replace(shell.context, script_name=words[1] if words[1:] else call.words[0])):
            code.run_text_as_file(shell, words[0], call.place)
    elif "s" in letters or not words:
        shell.state.arguments = tuple(words)
        code.run_text_as_file(shell, streams.read_all(shell.state, call.place), call.place)
    else:
        shell.state.arguments = tuple(words[1:])
        with shell.using_context(replace(shell.context, script_name=words[0])):
            if not code.run_file(shell, words[0], call.place):
                unreadable.run_unknown_code(shell, call.place)

"""Noting a program in place of running it, and making unknown what it could have changed."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.script import Command
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import DiskChanges, State
from xbackend.dialects.shell.tools import awk, calculators, matching, option_parser, paths, text
from xbackend.dialects.shell.tools.invocation import Invocation, Output
from xbackend.dialects.shell.values import Fragment, Text, Unknown, name_set
from xbackend.dialects.shell.variables import Attribute
from xbackend.job.findings import Finding

_MODELLED: dict[str, Callable[[Invocation], Output]] = {
    "awk": awk.awk,
    "basename": paths.basename,
    "bc": calculators.bc,
    "cat": text.cat,
    "cut": text.cut,
    "dirname": paths.dirname,
    "expr": calculators.expr,
    "getopt": option_parser.getopt_program,
    "grep": matching.grep,
    "head": text.head_or_tail,
    "mkdir": paths.mkdir,
    "paste": text.paste,
    "readlink": paths.realpath,
    "realpath": paths.realpath,
    "rev": text.rev,
    "sed": matching.sed,
    "seq": calculators.seq,
    "sort": text.sort,
    "tac": text.tac,
    "tail": text.head_or_tail,
    "tee": text.tee,
    "tr": text.tr,
    "uniq": text.uniq,
    "wc": text.wc,
    "xargs": text.xargs,
}
#: They print a date, a number or a name, and no shell code.
_INERT = name_set("date hostname id mktemp nproc seq uname uuidgen wc which whoami")
#: They change no file's text and read no input.
_ONLY_LOOKING = _INERT - {"wc"} | name_set(
    """basename chmod df dirname expr free ifconfig ls lscpu mkdir npu-smi nvidia-smi printenv ps readlink realpath
    scontrol sleep"""
)
#: They change the files that their arguments name, or that the last one names.
_WRITING_EACH = name_set("dd mv rm rmdir shred tee touch truncate unlink")
_WRITING_LAST = name_set("cp install ln rsync scp")
#: These utilities can write to files that no operand names, as `dd of=out` does.
_WRITING_UNNAMED = name_set("awk dd ln sed sort uniq")
_COMMON = name_set(
    """accelerate bash curl deepspeed docker env find git jq mpirun msrun nohup numactl perl pip pip3 pkill sbatch
    sh srun ssh sudo tar taskset timeout torchrun unzip uv wandb wget"""
)


def is_known_program(name: str) -> bool:
    """Whether it is surely a program, and no function of a file that could not be read."""
    is_listed = name in _COMMON or is_utility(name)
    return is_listed or "/" in name or bool(re.fullmatch(r"python[\d.]*", name))


def is_utility(name: str) -> bool:
    """Whether it is a program that does not start the command which its arguments name."""
    return name != "xargs" and any(name in names for names in (_MODELLED, _ONLY_LOOKING, _WRITING_EACH, _WRITING_LAST))


def runs_python(call: Call) -> bool:
    return any(str(word).endswith(".py") or word.exact == "-m" for word in call.arguments)


def exported_variables(state: State) -> dict[str, Text]:
    exported = {}
    # A local variable that is not set does not hide an exported one.
    variables = {name: variable for scope in state.scopes for name, variable in scope.items() if variable.words}
    for name, variable in variables.items():
        if variable.has(Attribute.EXPORTED) and variable.kind == "scalar":
            exported[name] = variable.words[0].as_one_word()
            if state.unmodelled_at:
                exported[name] = Text((Fragment(f"${name}", state.unmodelled_at, "output"),))
    return exported


def record_command(shell: Shell, call: Call) -> None:
    """Adds it to the script's commands."""
    if shell.context.in_substitution and not runs_python(call):
        return
    state = shell.state
    script = shell.reading.script
    shell.spend(state.size / 50 + len(state.files) / 2, call.place)
    keeps_status = state.option("pipefail") or shell.reading.mentions_pipe_status
    command = Command(
        words=[*shell.context.wrapper, *call.words],
        place=call.place,
        exported=exported_variables(state),
        folder=state.folder.path,
        hidden_by=None if keeps_status else shell.context.piped_into,
        written=_written_files(state),
    )
    script.commands.append(command)
    if runs_python(call) and state.folder.certainty == "unknown":
        message = f"the folder of this launch is known only when it runs. Its paths are taken from `{command.folder}`"
        script.findings.append(Finding("warning", message, call.place, "give the paths in full"))


def _written_files(state: State) -> dict[str, Text]:
    written: dict[str, Text] = {}
    for path, file in state.files.items():
        if not streams.is_pipe(path):
            from_home = os.path.join("~", os.path.relpath(path, os.path.expanduser("~")))
            written |= dict.fromkeys((path, os.path.relpath(path, state.absolute("")), from_home), file.text)
    return written


def run_program(shell: Shell, call: Call) -> None:
    name = re.sub("^(/usr)?/bin/", "", call.words[0].exact or "")
    cause = Fragment(f"$({' '.join(map(str, call.words[:8]))[:60]})", call.place, "output")
    input_path = shell.state.descriptors[0]
    input_before = shell.state.files.get(input_path)
    try:
        if name not in _MODELLED or shell.state.unmodelled_at:
            raise Unknown
        output = _MODELLED[name](Invocation(shell, call))
    except Unknown as unknown:
        if unknown.fragment and unknown.fragment.unknown != "output":
            cause = unknown.fragment.derived()
        if input_before:  # The model may have taken all the input, where the program takes only some.
            shell.state.files[input_path] = input_before
        _may_change_files(shell, name, call)
        output = Output(Text((replace(cause, is_inert=name in _INERT),)), status=None)
    printed = output.text if isinstance(output.text, Text) else Text.known(output.text, call.place)
    streams.write(shell, printed, call.place)
    if output.status is None:
        streams.write_error(shell, call.place)
    shell.state.status = output.status


def _may_change_files(shell: Shell, name: str, call: Call) -> None:
    state = shell.state
    if name in _ONLY_LOOKING:
        return
    streams.may_read(state, call.place)
    for word in call.arguments:
        if streams.is_pipe(str(word)):
            streams.may_change(state, word, Fragment("the input", call.place, "output"))
    operands = [word for word in call.arguments if not word.known_start.startswith("-")]
    edits_in_place = name in ("sed", "perl", "yq") and any(
        re.match("-[a-zA-Z]*i|--in-place", word.known_start) for word in call.arguments
    )
    targets = []
    if edits_in_place or name in _WRITING_EACH:
        targets = operands
    if name in (*_WRITING_LAST, "mv") and operands:
        has_target_option = any(re.match("-[a-zA-Z]*t|--t", word.known_start) for word in call.arguments)
        if has_target_option or any(source.plain is None for source in operands[:-1]):
            streams.may_change_any_file(state)
        targets = [*targets, *_copies(operands[:-1], operands[-1], call)]
    if name == "touch":
        targets = [target for target in targets if not _exists(state, target)]
    shell.spend(len(targets) * len(state.files) / 20, call.place)
    for target in targets:
        streams.may_change(state, target, Fragment(f"`{name}`", call.place, "output"))
    if name in ("rm", "rmdir", "mv"):
        state.made_folders = frozenset()
    if not is_utility(name) or name in _WRITING_UNNAMED:
        streams.may_change_any_file(state)
    if name == "ln":
        state.disk_changes = DiskChanges.NEW_LINKS


def _exists(state: State, name: Text) -> bool:
    path = streams.resolve_path(state, name) or ""
    return path in state.files or os.path.exists(path)


def _copies(sources: list[Text], destination: Text, call: Call) -> list[Text]:
    """The files that a copy makes: the destination itself, or files in it if it is a folder."""
    inside = [destination + Text.known(f"/{os.path.basename(str(source))}", call.place) for source in sources]
    is_folder = str(destination).endswith("/") or os.path.isdir(str(destination))
    return inside if is_folder else [destination, *inside]

"""Simulates the effects of an external program on the shell's state, without executing the program.

Utilities such as `tr` have a model in `tools` that computes their output. For any other program, the output, the exit
status and the files that it may have changed become unknown.
"""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import streams
from xbackend.dialects.shell.call import Call
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.state import UNKNOWN_STATUS, DiskChanges, State
from xbackend.dialects.shell.tools import awk, bc, cut, expr, matching, option_parser, paths, seq, text, tr
from xbackend.dialects.shell.tools.invocation import Invocation, Output
from xbackend.dialects.shell.values import CannotEvaluate, Fragment, SymbolicText, make_unknown_fragment, name_set

#: The model of each program whose output can be computed.
_MODELLED_PROGRAMS: dict[str, Callable[[Invocation], Output]] = {
    "awk": awk.simulate_awk,
    "basename": paths.simulate_basename,
    "bc": bc.simulate_bc,
    "cat": text.simulate_cat,
    "cut": cut.simulate_cut,
    "dirname": paths.simulate_dirname,
    "expr": expr.simulate_expr,
    "getopt": option_parser.simulate_getopt,
    "grep": matching.simulate_grep,
    "head": text.simulate_head_or_tail,
    "mkdir": paths.simulate_mkdir,
    "paste": text.simulate_paste,
    "readlink": paths.simulate_realpath,
    "realpath": paths.simulate_realpath,
    "rev": text.simulate_rev,
    "sed": matching.simulate_sed,
    "seq": seq.simulate_seq,
    "sort": text.simulate_sort,
    "tac": text.simulate_tac,
    "tail": text.simulate_head_or_tail,
    "tee": text.simulate_tee,
    "tr": tr.simulate_tr,
    "uniq": text.simulate_uniq,
    "wc": text.simulate_wc,
    "xargs": text.simulate_xargs,
}
#: These programs print a date, a number or a name, and no shell code.
_PROGRAMS_PRINTING_NO_CODE = name_set("date hostname id mktemp nproc seq uname uuidgen wc which whoami")
#: These programs change no file's text and read no input.
_READ_ONLY_PROGRAMS = _PROGRAMS_PRINTING_NO_CODE - {"wc"} | name_set(
    """basename chmod df dirname expr free ifconfig ls lscpu mkdir npu-smi nvidia-smi printenv ps readlink realpath
    scontrol sleep"""
)
#: These programs change every file that their operands name.
_WRITES_EVERY_OPERAND = name_set("dd mv rm rmdir shred tee touch truncate unlink")
#: These programs change only the file or folder that their last operand names.
_WRITES_LAST_OPERAND = name_set("cp install ln rsync scp")
_COPY_PROGRAMS = _WRITES_LAST_OPERAND | {"mv"}
#: These utilities can write to files that no operand names, as `dd of=out` does.
_WRITES_OTHER_FILES = name_set("awk dd ln sed sort uniq")
#: Other well-known programs. These names are assumed never to be shell functions.
_COMMON_PROGRAMS = name_set(
    """accelerate bash curl deepspeed docker env find git jq mpirun msrun nohup numactl perl pip pip3 pkill sbatch
    sh srun ssh sudo tar taskset timeout torchrun unzip uv wandb wget"""
)

#: How much of a command is quoted in a message, in words and in characters.
_MAX_SHOWN_WORDS = 8
_MAX_SHOWN_LENGTH = 60


def is_known_program(name: str) -> bool:
    """Whether `name` is certainly a program, rather than a function from a file that could not be read."""
    is_listed = name in _COMMON_PROGRAMS or is_utility(name)
    return is_listed or "/" in name or bool(re.fullmatch(r"python[\d.]*", name))


def is_utility(name: str) -> bool:
    """Whether `name` is a program that is known not to start another."""
    if name == "xargs":
        return False
    tables = (_MODELLED_PROGRAMS, _READ_ONLY_PROGRAMS, _WRITES_EVERY_OPERAND, _WRITES_LAST_OPERAND)
    return any(name in table for table in tables)


def run_program(shell: Shell, call: Call) -> None:
    """Simulate a program: write its output and set the exit status.

    If the program has no model, or its model cannot evaluate this call, both are unknown, and so are the files that it
    may change.
    """
    name = re.sub("^(/usr)?/bin/", "", call.words[0].known_value or "")
    try:
        output = _run_model(shell, name, call)
    except CannotEvaluate as error:
        _mark_changed_files_unknown(shell, name, call)
        output = _make_unknown_output(name, call, error.fragment)

    printed = output.text if isinstance(output.text, SymbolicText) else SymbolicText.known(output.text, call.location)
    streams.write(shell, printed, call.location)
    if output.status is UNKNOWN_STATUS:
        streams.write_error(shell, call.location)
    shell.state.status = output.status


def _run_model(shell: Shell, name: str, call: Call) -> Output:
    """Compute the output of the program `name`. If this raises CannotEvaluate, the standard input is left unread."""
    if name not in _MODELLED_PROGRAMS or shell.state.all_unknown_since:
        raise CannotEvaluate

    input_path = shell.state.descriptors[0]
    input_before = shell.state.virtual_files.get(input_path)
    try:
        return _MODELLED_PROGRAMS[name](Invocation(shell, call))
    except CannotEvaluate:
        # A model reads all of its input at once, but the real program may read only a part.
        if input_before:
            shell.state.virtual_files[input_path] = input_before
        raise


def _make_unknown_output(name: str, call: Call, unknown_input: Fragment | None) -> Output:
    """Return an unknown output, which messages display as `$(command)`.

    If `unknown_input` has a more specific reason, such as an unset variable, messages display that input instead.
    """
    if unknown_input and unknown_input.unknown_reason != "output":
        fragment = unknown_input.derive_unknown()
    else:
        command = " ".join(str(word) for word in call.words[:_MAX_SHOWN_WORDS])
        fragment = make_unknown_fragment(f"$({command[:_MAX_SHOWN_LENGTH]})", call.location)
    fragment = replace(fragment, cannot_be_code=name in _PROGRAMS_PRINTING_NO_CODE)
    return Output(SymbolicText((fragment,)), status=UNKNOWN_STATUS)


def _mark_changed_files_unknown(shell: Shell, name: str, call: Call) -> None:
    """Mark the input that the program `name` may have read, and the files that it may have written, as unknown."""
    state = shell.state
    if name in _READ_ONLY_PROGRAMS:
        return

    streams.mark_input_unknown(state, call.location)
    for word in call.arguments:
        if streams.is_pipe(str(word)):
            streams.mark_file_unknown(state, word, make_unknown_fragment("the input", call.location))

    targets = _list_changed_files(state, name, call)
    shell.charge_budget(len(targets) * len(state.virtual_files) / 20, call.location)
    for target in targets:
        streams.mark_file_unknown(state, target, make_unknown_fragment(f"`{name}`", call.location))

    if name in ("rm", "rmdir", "mv"):
        state.created_folders = frozenset()
    if not is_utility(name) or name in _WRITES_OTHER_FILES or _copies_unnamed_files(name, call):
        streams.mark_files_stale(state)
    if name == "ln":
        state.disk_changes = DiskChanges.NEW_LINKS


def _list_operands(call: Call) -> list[SymbolicText]:
    """Return the arguments that do not start with a dash."""
    return [word for word in call.arguments if not word.known_prefix.startswith("-")]


def _has_option(call: Call, pattern: str) -> bool:
    """Whether any argument starts with a match of the regular expression `pattern`."""
    return any(re.match(pattern, word.known_prefix) for word in call.arguments)


def _list_changed_files(state: State, name: str, call: Call) -> list[SymbolicText]:
    """Return the files that the program `name` changes and that its arguments name, such as `b` in `cp a b`."""
    operands = _list_operands(call)
    if name == "touch":
        return [operand for operand in operands if not _exists(state, operand)]

    targets = []
    edits_in_place = name in ("sed", "perl", "yq") and _has_option(call, "-[a-zA-Z]*i|--in-place")
    if edits_in_place or name in _WRITES_EVERY_OPERAND:
        targets += operands
    if name in _COPY_PROGRAMS and operands:
        targets += _list_copy_targets(operands[:-1], operands[-1], call)
    return targets


def _copies_unnamed_files(name: str, call: Call) -> bool:
    """Whether the command is like `cp -t out a` or `cp src/* out`, whose copies `_list_changed_files` cannot name."""
    if name not in _COPY_PROGRAMS:
        return False
    sources = _list_operands(call)[:-1]
    return _has_option(call, "-[a-zA-Z]*t|--t") or any(source.known_value_with_tilde is None for source in sources)


def _exists(state: State, name: SymbolicText) -> bool:
    """Whether the file `name` is on disk or has been written by the script."""
    path = streams.resolve_path(state, name) or ""
    return path in state.virtual_files or os.path.exists(path)


def _list_copy_targets(sources: list[SymbolicText], destination: SymbolicText, call: Call) -> list[SymbolicText]:
    """Return the files that a copy may create. For `cp src/a out`, that is `out/a`, and `out` unless it is a folder."""
    inside = [
        destination + SymbolicText.known(f"/{os.path.basename(str(source))}", call.location) for source in sources
    ]
    is_folder = str(destination).endswith("/") or os.path.isdir(str(destination))
    return inside if is_folder else [destination, *inside]

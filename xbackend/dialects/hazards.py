"""Find common mistakes in an imported training script, whatever its trainer.

`importer.py` calls these checks. `find_script_hazards` looks at the use of the shell, and yields `Finding`s: notes,
warnings or errors with a file and a line (`Place`). The `check_*` functions look at a finished `Draft`, which is the
imported job, and add their findings to it.

`Script` is the result of evaluating the script without running it. Its `commands` are the programs that it would run,
and a `Launch` is one of those that starts a trainer. `command.hidden_by` names a program such as `tee` that the command
is piped into, where that pipe hides the exit status.
"""

import json
import os
import re
from collections.abc import Iterator

from xbackend.data.media.caption_encoding import looks_garbled
from xbackend.dialects.command_line import is_flag
from xbackend.dialects.draft import Draft, unsettled_name
from xbackend.dialects.launches import Launch
from xbackend.dialects.shell.script import Command, Script
from xbackend.job.findings import Finding, Place

#: A parallel degree in a name such as `llama_tp4_pp2`.
_DEGREE_IN_NAME = re.compile(r"(?<![a-z])(dp|mp|tp|pp|cp)([0-9]{1,3})(?![0-9])")
_RECURSIVE_OPTION = re.compile("-[a-z]*[rR][a-z]*|--recursive")
#: A variable that is not written as `${NAME:?}`, which would stop the script where it is empty.
_UNGUARDED_VARIABLE = re.compile(r"\$\{?\w+\b(?!:\?)")
#: At most this many lines of one `rm` command are searched for variables.
_MAX_CONTINUED_LINES = 50


def find_script_hazards(script: Script, file: str, launches: list[Launch]) -> Iterator[Finding]:
    """Yield the mistakes in how the script `file` uses the shell."""
    lines = script.text.split("\n")
    for command in script.commands:
        yield from _check_stray_flag(command)
        yield from _check_recursive_delete(command, file, lines)

    for launch in launches:
        command = launch.command
        if command.hidden_by:
            message = f"`| {command.hidden_by}` hides a crash: the script goes on, and reports success"
            yield Finding("warning", message, command.place, fix="put `set -o pipefail` at the top")
        if command.place.file == file:
            yield from _check_backslashes(command.place, lines)

    yield from _check_unused_flags(script)

    stops_at_failure = re.search(r"^\s*set -\w*e", script.text, re.MULTILINE)
    if len(launches) > 1 and not stops_at_failure:
        message = f"the file has {len(launches)} jobs, and would start each even if the one before failed"
        yield Finding("note", message, launches[1].command.place, fix="choose one with --job N")


def _check_stray_flag(command: Command) -> Iterator[Finding]:
    """Find a flag that has become a command, because the line before it does not continue."""
    first_word = command.words[0]
    if is_flag(first_word):
        message = f"{first_word} starts a command of its own, so the trainer never gets it or what follows"
        yield Finding("error", message, first_word.place, fix="end the line before it with a backslash, and no comment")


def _check_recursive_delete(command: Command, file: str, lines: list[str]) -> Iterator[Finding]:
    """Find `rm -r` of a path that comes from a variable. `lines` are those of the script `file`."""
    words = [str(word) for word in command.words]
    if words[0] != "rm" or not any(_RECURSIVE_OPTION.fullmatch(word) for word in words):
        return

    if _UNGUARDED_VARIABLE.search(_source_text(command.place, file, lines)):
        message = (
            f"`{' '.join(words)}` deletes a path from a variable: if that is ever empty, it takes more. "
            "No run resumes after it"
        )
        yield Finding("warning", message, command.place, fix='remove it, or write "${NAME:?}". xbackend never runs it')


def _source_text(place: Place, file: str, lines: list[str]) -> str:
    """Return a command as it is written, without its comment. In the script `file`, its continuations are included."""
    source = place.source
    if place.file == file:
        first_index = (place.line or 1) - 1
        continued = []
        for line in lines[first_index : first_index + _MAX_CONTINUED_LINES]:
            continued.append(line)
            if not line.endswith("\\"):
                break
        source = " ".join(continued)
    return source.partition(" #")[0]


def _check_backslashes(start: Place, lines: list[str]) -> Iterator[Finding]:
    """Find fragile line continuations in the command at `start`: `--lr 1\\` without a space, or a final backslash."""
    first_number = start.line or 1
    last_number = min(first_number, len(lines))
    while last_number < len(lines) and lines[last_number - 1].endswith("\\"):
        last_number += 1
    if not lines[last_number - 1].strip():
        last_number -= 1

    for number in range(first_number, last_number):
        line = lines[number - 1]
        if re.search(r"\w\\$", line):
            message = "the backslash touches the word before it: only the next line's indent ends that word"
            yield Finding("note", message, Place(start.file, number, line), fix="put a space before it")

    last_line = lines[last_number - 1] if last_number else ""
    if last_line.endswith("\\"):
        message = "the command ends in a backslash: whatever is written on the next line will join it"
        yield Finding("note", message, Place(start.file, last_number, last_line), fix="remove the backslash")


def _check_unused_flags(script: Script) -> Iterator[Finding]:
    """Find variables that hold flags and are never expanded."""
    for name in script.never_used:
        text = script.variables[name]
        if re.match(r"\s*--[a-z]", str(text)):
            places = [fragment.place for fragment in text.fragments if fragment.text.strip()]
            message = f"the flags in {name} are never passed to the trainer"
            yield Finding("warning", message, places[0], fix=f"add ${name} to the launch")


def check_shared_token_files(drafts: list[Draft]) -> None:
    """Warn if two jobs of one script read the same tokenized data, but train models of different families."""
    first_readers: dict[str, Draft] = {}
    for draft in drafts:
        if "data.path" not in draft.values or "data.seq_len" not in draft.values:
            continue
        first = first_readers.setdefault(f"{draft.root}/{draft.get('data.path')}", draft)
        if first.get("model.family") != draft.get("model.family"):
            message = f"the job at {first.place} reads the same token files, with another model's vocabulary"
            draft.warn(message, draft.values["data.path"].place, fix="give each job its own")


def check_garbled_text(draft: Draft) -> None:
    """Record an error for each value that looks wrongly decoded. Short GBK text is often valid as UTF-8 too."""
    for key, job_value in draft.values.items():
        text = json.dumps(job_value.value, ensure_ascii=False, default=str)
        if draft.user_sets(key) or not looks_garbled(text):
            continue
        name = unsettled_name(f"garbled.{key}")
        message = f"{key} looks garbled, as if its file were not in {draft.context.encoding.upper()}"
        fix = f"--set data.encoding=gbk, or the file's own. If the text is right, --set unsettled.{name}=false"
        draft.mark_unsettled(name, message, job_value.place, fix=fix)


def check_degrees_in_name(draft: Draft) -> None:
    """Warn where the output folder's name, such as `llama_tp4_pp2`, states other degrees than the job has."""
    tp = draft.get("parallel.tp")
    pp = draft.get("parallel.pp")
    cp = draft.get("parallel.cp")
    if None in (tp, pp, cp) or not draft.world_size:
        return

    devices = draft.world_size.value
    dp = devices // (tp * pp * cp)
    degrees = {"dp": dp, "tp": tp, "mp": tp, "pp": pp, "cp": cp}

    folder = str(draft.get("output.dir", ""))
    name = os.path.basename(folder.rstrip("/"))
    named_degrees = _DEGREE_IN_NAME.findall(name.lower())
    if len(named_degrees) > 1 and any(degrees[axis] != int(degree) for axis, degree in named_degrees):
        message = f"the task is named {name}, but runs as dp {dp}, tp {tp}, pp {pp} on {devices} devices"
        draft.warn(message, draft.values["output.dir"].place, fix="rename it")


def check_unused_network(draft: Draft) -> None:
    """Warn where a script configures RDMA for a job of one process."""
    rdma_keys = [key for key in draft.values if key.startswith("backend.rdma_")]
    if rdma_keys and draft.world_size and draft.world_size.value == 1:
        message = "the script sets up a network between nodes, but starts a single process"
        draft.warn(message, draft.values[rdma_keys[0]].place, fix="use --devices N, or a launcher")

"""Mistakes of a script as a script, whatever its trainer."""

import json
import os
import re
from collections.abc import Iterator

from xbackend.data.media.caption_encoding import looks_garbled
from xbackend.dialects.draft import Draft, settling_name
from xbackend.dialects.launchers import Launch
from xbackend.dialects.settings import is_flag
from xbackend.dialects.shell.script import Script
from xbackend.job.findings import Finding, Place

_DEGREES = re.compile(r"(?<![a-z])(dp|mp|tp|pp|cp)([0-9]{1,3})(?![0-9])")


def script_hazards(script: Script, file: str, launches: list[Launch]) -> Iterator[Finding]:
    lines = script.text.split("\n")
    for command in script.commands:
        first, texts = command.words[0], list(map(str, command.words))
        if is_flag(first):
            message = f"{first} starts a command of its own, so the trainer never gets it or what follows"
            yield Finding(
                "error", message, first.pieces[0].place, "end the line before it with a backslash, and no comment"
            )
        is_recursive = texts[0] == "rm" and any(re.fullmatch("-[a-z]*[rR][a-z]*|--recursive", text) for text in texts)
        if is_recursive and re.search(r"\$\{?\w+\b(?!:\?)", _whole_line(command.place, file, lines)):
            message = (
                f"`{' '.join(texts)}` deletes a path from a variable: if that is ever empty, it takes more. "
                "No run resumes after it"
            )
            yield Finding("warning", message, command.place, 'remove it, or write "${NAME:?}". xbackend never runs it')
    for launch in launches:
        if launch.command.hidden_by:
            message = f"`| {launch.command.hidden_by}` hides a crash: the script goes on, and reports success"
            yield Finding("warning", message, launch.command.place, "put `set -o pipefail` at the top")
        end = next(
            (n for n in range(launch.command.place.line or 1, len(lines)) if not lines[n - 1].endswith("\\")),
            len(lines),
        )
        last = end - (not lines[end - 1].strip()) if launch.command.place.file == file else 0
        for number in range(launch.command.place.line or 1, last):
            if re.search(r"\w\\$", line := lines[number - 1]):
                message = "the backslash touches the word before it: only the next line's indent ends that word"
                yield Finding("note", message, Place(file, number, line), "put a space before it")
        if last and lines[last - 1].endswith("\\"):
            message = "the command ends in a backslash: whatever is written on the next line will join it"
            yield Finding("note", message, Place(file, last, lines[last - 1]), "remove the backslash")
    for name in script.never_used:
        if (text := script.variables[name]).pieces and re.match(r"\s*--[a-z]", str(text)):
            place = next(piece.place for piece in text.pieces if piece.text.strip())
            yield Finding(
                "warning", f"the flags in {name} are never passed to the trainer", place, f"add ${name} to the launch"
            )
    if len(launches) > 1 and not re.search(r"^\s*set -\w*e", script.text, re.M):
        yield Finding(
            "note",
            f"the file has {len(launches)} jobs, and would start each even if the one before failed",
            launches[1].command.place,
            "choose one with --job N",
        )


def _whole_line(place: Place, file: str, lines: list[str]) -> str:
    """With its continuations, and without its comment."""
    rest = lines[(place.line or 1) - 1 :][:50] if place.file == file else [place.source]
    length = next((count for count, line in enumerate(rest, 1) if not line.endswith("\\")), len(rest))
    return " ".join(rest[:length]).partition(" #")[0]


def check_shared_data(drafts: list[Draft]) -> None:
    readers: dict[str, Draft] = {}
    for draft in (draft for draft in drafts if "data.path" in draft.values and "data.seq_len" in draft.values):
        first = readers.setdefault(f"{draft.root}/{draft.get('data.path')}", draft)
        if first.get("model.family") != draft.get("model.family"):
            message = f"the job at {first.place} reads the same token files, with another model's vocabulary"
            draft.say("warning", message, draft.values["data.path"], "give each job its own")


def check_garbled(draft: Draft) -> None:
    """A short text in GBK is often valid UTF-8, so its file decodes, but to other letters."""
    for key, known in draft.values.items():
        if key not in draft.given.keys and looks_garbled(json.dumps(known.value, ensure_ascii=False, default=str)):
            message = f"{key} looks garbled, as if its file were not in {draft.given.encoding.upper()}"
            name = settling_name(f"garbled.{key}")
            fix = f"--set data.encoding=gbk, or the file's own. If the text is right, --set unsettled.{name}=false"
            draft.unsettle(name, message, known.origin.place, fix)


def check_name(draft: Draft) -> None:
    """A task's name often states its degrees."""
    degrees = {key: draft.get(f"parallel.{key}") for key in ("tp", "pp", "cp")}
    if None in degrees.values() or not draft.world:
        return
    degrees |= {"mp": degrees["tp"], "dp": draft.world.value // (degrees["tp"] * degrees["pp"] * degrees["cp"])}
    name = os.path.basename(str(draft.get("output.dir", "")).rstrip("/"))
    claimed = _DEGREES.findall(name.lower())
    if len(claimed) > 1 and any(degrees[key] != int(count) for key, count in claimed):
        real = ", ".join(f"{key} {degrees[key]}" for key in ("dp", "tp", "pp"))
        draft.say(
            "warning",
            f"the task is named {name}, but runs as {real} on {draft.world.value} devices",
            draft.values["output.dir"],
            "rename it",
        )


def check_network(draft: Draft) -> None:
    stated = [key for key in draft.values if key.startswith("backend.rdma_")]
    if stated and draft.world and draft.world.value == 1:
        message = "the script sets up a network between nodes, but starts a single process"
        draft.say("warning", message, draft.values[stated[0]], "use --devices N, or a launcher")

"""From a script or a config to its jobs."""

import contextlib
import os
import shlex
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.dialects import cogvideo, diffusion_pipe, hazards, megatron, opensora, paddle, values
from xbackend.dialects.batch import derive_batch
from xbackend.dialects.deepspeed import read_deepspeed
from xbackend.dialects.draft import Draft, Known, Origin
from xbackend.dialects.launchers import Launch, launch_of, read_launcher, slurm_header
from xbackend.dialects.settings import Settings, Table, flags_of, plain
from xbackend.dialects.shell.reader import Script, read_script, read_source
from xbackend.dialects.shell.values import Text
from xbackend.dialects.side_files import open_side_file, read_keys
from xbackend.dialects.values import Value
from xbackend.dialects.variables import read_variables
from xbackend.errors import InputError
from xbackend.findings import Finding, Place

#: The first that recognises a launch's flags reads it.
_DIALECTS: dict[str, Any] = {"megatron": megatron, "paddlenlp": paddle, "opensora": opensora, "cogvideo": cogvideo}
_PIPE_FLAGS = Table(no_effect={"a run resumes by itself, and its cache notices changes": "*"})
_LAUNCHER_FLAGS = (
    "config-file",
    "deepspeed-config-file",
    "nnodes",
    "nproc-per-node",
    "num-processes",
    "local-worker-num",
    "worker-num",
)
_MOST_JOBS = 100


@dataclass(frozen=True)
class Imported:
    drafts: list[Draft]
    #: Of the file as a whole.
    findings: list[Finding]


def is_foreign(path: Path) -> bool:
    """Whether it is for `import_file`, and not a job file of our own."""
    if path.suffix in (".sh", ".bash", ".slurm", ".sbatch", ".json"):
        return True
    with contextlib.suppress(InputError):
        text = read_source(path)
        if path.suffix != ".toml" and (text.startswith("#!") or " --" in text):
            return True
        return diffusion_pipe.recognises(Settings(read_keys(path.with_suffix(".toml"), text), Draft(Place(""), Path())))
    return False


def import_file(path: Path, arguments: Sequence[str] = (), flags: Mapping[str, str] | None = None) -> Imported:
    """`flags` take the place of the file's own."""
    replaced = {plain(name): _typed_in(name, text) for name, text in (flags or {}).items()}
    if path.suffix in (".toml", ".json"):
        draft = Draft(Place(str(path), 1), Path.cwd())
        _read_config(Settings(read_keys(path), draft, replaced), draft, path.suffix)
        return Imported([_finished(draft)], [])
    for past_exits in (False, True):
        script = read_script(path, arguments, past_exits)
        if "XB_JOB" in script.variables:
            return Imported([_rendered(script, path)], [])
        if pairs := _read_launches(script, path, replaced):
            findings = [*script.findings, *hazards.script_hazards(script, str(path), [launch for launch, _ in pairs])]
            if past_exits:
                message = "as it is called, the script exits before its launch. It was read as if it did not"
                findings.append(Finding("warning", message, Place(str(path)), "give its arguments after --"))
            return Imported([draft for _, draft in pairs], findings)
    unparsed = "".join(f"\n{finding.place}: {finding.message}" for finding in script.findings[:3])
    raise InputError(
        f"{path} launches no trainer that can be read: {', '.join(_DIALECTS)} or diffusion-pipe. If the script takes "
        f"arguments, give them after --.{unparsed}"
    )


def _typed_in(name: str, text: str) -> Value:
    place = Place(f"--set flags.{name}")
    return Value.of_words(f"--{name}", [Text.of(text, place)], place)


def _read_launches(script: Script, path: Path, replaced: Mapping[str, Value]) -> list[tuple[Launch, Draft]]:
    launches = {shlex.join(map(str, command.words)): launch_of(command) for command in script.commands}
    slurm, pairs = slurm_header(script.text, str(path)), []
    for launch in filter(None, launches.values()):
        if draft := _read_launch(launch, slurm, replaced):
            pairs.append((launch, _finished(draft)))
        if len(pairs) > _MOST_JOBS:
            raise InputError(
                f"{path} launches more than {_MOST_JOBS} jobs. Move the one that you want to a script of its own."
            )
    return pairs


def _read_launch(launch: Launch, slurm: Mapping[str, Known], replaced: Mapping[str, Value]) -> Draft | None:
    folder = Path(os.path.abspath(os.path.expanduser(launch.command.folder)))
    draft, arguments = Draft(launch.command.place, folder if os.path.isdir(folder) else Path.cwd()), launch.arguments
    file = None
    if arguments and str(arguments[0]).endswith(".json") and launch.launcher == "paddle":
        file, arguments = Known(str(arguments[0]), Origin("stated", "arguments", draft.place)), arguments[1:]
    own = {name: value for name, value in replaced.items() if name not in _LAUNCHER_FLAGS}
    flags = Settings(flags_of(arguments, draft), draft, own)
    name = next((name for name, dialect in _DIALECTS.items() if dialect.recognises(flags, launch.program)), None)
    is_pipe = flags.has("deepspeed") and flags.peek("config").endswith(".toml")
    if not (name or is_pipe or launch.launcher != "python"):
        return None
    read_variables(launch.command.exported, draft)
    read_launcher(launch, draft, slurm, {n: value for n, value in replaced.items() if n in _LAUNCHER_FLAGS})
    if is_pipe or file:
        named = flags.take("config" if is_pipe else "arguments", values.path) or file
        if keys := open_side_file(draft, named, "the whole job is", "model.source"):
            _read_config(keys, draft, ".toml" if is_pipe else ".json")
        flags.finish(_PIPE_FLAGS if is_pipe else Table())
    elif name:
        draft.dialect = name
        if flags.peek("deepspeed-config"):
            read_deepspeed(flags.take("deepspeed-config", values.path, key=""), draft)
        _DIALECTS[name].read(flags, draft, launch.program)
    else:
        draft.unsettle(
            "model.family", f"{launch.program} is no trainer that can be read", draft.place, "write a job file"
        )
        flags.finish(Table(no_effect={"its trainer is unknown": "*"}))
    return draft


def _read_config(keys: Settings, draft: Draft, ending: str) -> None:
    if ending == ".toml":
        draft.dialect = "diffusion-pipe"
        diffusion_pipe.read(keys, draft)
    elif paddle.recognises(keys, ""):
        draft.dialect = "paddlenlp"
        paddle.read(keys, draft, "")
    else:
        raise InputError(
            f"{draft.place.file}: the JSON is not PaddleNLP's arguments. For a side file, name its script."
        )


def _finished(draft: Draft) -> Draft:
    derive_batch(draft)
    hazards.check_name(draft)
    hazards.check_network(draft)
    return draft


def own_job(text: str, path: Path, root: Path) -> Draft:
    """A job file of ours."""
    draft = Draft(Place(str(path), 1), root, "xbackend")
    try:
        tables = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: its job is not valid TOML: {error}.") from None
    for name, table in tables.items():
        pairs = table.items() if isinstance(table, dict) and table else [("", table)]
        for key, value in pairs:
            draft.values[f"{name}.{key}".rstrip(".")] = Known(value, Origin("stated", key or name, Place(str(path))))
    return draft


def _rendered(script: Script, path: Path) -> Draft:
    root, output = (script.variables.get(name, Text()).plain for name in ("XB_ROOT", "XB_OUTPUT"))
    draft = own_job(str(script.variables["XB_JOB"]), path, Path(root) if root and os.path.isdir(root) else Path.cwd())
    draft.put("output.dir", Known(output or None, Origin("stated", "XB_OUTPUT", Place(str(path)))))
    return draft

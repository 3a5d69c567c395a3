"""From a script or a config to its jobs."""

import contextlib
import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xbackend.dialects import cogvideo, diffusion_pipe, hazards, megatron, opensora, paddle, slurm, unknown, values
from xbackend.dialects.batch import derive_batch
from xbackend.dialects.deepspeed import read_deepspeed
from xbackend.dialects.draft import Draft, Known, Origin, Surroundings
from xbackend.dialects.launchers import Launch, launch_of, read_launcher
from xbackend.dialects.settings import Settings, Table, flags_of, plain, require_decoded
from xbackend.dialects.shell.reader import Effort, read_script
from xbackend.dialects.shell.script import Command, Script
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.values import Text
from xbackend.dialects.side_files import open_side_file, read_keys
from xbackend.dialects.values import Value
from xbackend.dialects.variables import read_variables
from xbackend.errors import InputError
from xbackend.files.documents import parse_toml
from xbackend.job.findings import Finding, Place
from xbackend.secrets import masked

#: The first that recognises a launch's flags reads it.
_DIALECTS: dict[str, Any] = {"megatron": megatron, "paddlenlp": paddle, "opensora": opensora, "cogvideo": cogvideo}
_PIPE_FLAGS = Table(
    no_effect={
        "a run resumes by itself, and its cache sees changes": "resume-from-checkpoint *regenerate-cache trust-cache",
        "`xb train` starts its own workers": "deepspeed local-rank master-port i-know-what-i-am-doing",
    },
    unsupported={"`xb prepare` encodes without training": "cache-only"},
)
_RATE = re.compile(r"--(lr|learning.rate)\b|\.(json|toml)\b")
_EFFORTS = {
    Effort.PAST_EXITS: "as it is called, the script exits before its launch. It was read as if it did not",
    Effort.EVERY_FUNCTION: "as it is called, the script launches nothing. Each of its functions was read as if called",
}
_MOST_JOBS = 100
_SIDE_FILE_ENDINGS = (".json", ".toml", ".yaml", ".yml")


@dataclass(frozen=True)
class Imported:
    drafts: list[Draft]
    #: Of the file as a whole.
    findings: list[Finding]


def is_foreign(path: Path) -> bool:
    """Whether it is for `import_file`, and not a job file of our own."""
    if path.suffix.lower() in (".sh", ".bash", ".slurm", ".sbatch", ".json"):
        return True
    with contextlib.suppress(InputError):
        text = read_source(path, is_script=True)
        if path.suffix.lower() == ".toml" and re.search(
            r"^(micro_batch_size_per_gpu|output_dir|dataset) *=", text, re.M
        ):
            return True  # Even if it does not parse.
        if path.suffix.lower() != ".toml" and (text.startswith("#!") or " --" in text):
            return True
        return diffusion_pipe.recognises(Settings(read_keys(path.with_suffix(".toml"), text), Draft(Place(""), Path())))
    return False


def import_file(
    path: Path,
    arguments: Sequence[str] = (),
    flags: Mapping[str, str] | None = None,
    keys: Iterable[str] = (),
    encoding: str = "utf-8",
) -> Imported:
    """`flags` take the place of the file's own. `keys` are those of the job that the user goes on to set."""
    own_flags = {plain(name): _typed_in(name, text) for name, text in (flags or {}).items()}
    given = Surroundings(own_flags, frozenset(keys), encoding=encoding)
    if path.suffix.lower() in (".toml", ".json"):
        draft = Draft(Place(str(path), 1), Path.cwd(), given=given)
        stated = read_keys(path, read_source(path, encoding))
        _read_config(Settings(stated, draft, is_trainers=True), draft, path.suffix.lower())
        return Imported([_finished(draft)], [])
    text = read_source(path, encoding, is_script=True)
    if re.search("^export XB_JOB$", text, re.M):
        encoding = "utf-8"  # As `xb render` writes, whatever the encoding of the job's data.
    if re.search("^kind: TrainJob", text, re.M):
        raise InputError(f"{path} is a Kubernetes manifest. Name the job file that it was rendered from.")
    allocation = slurm.header(text, str(path))
    for effort in Effort:
        script = read_script(path, arguments, effort, slurm.variables_of(allocation), encoding)
        if "XB_JOB" in script.variables:
            if flags:
                raise InputError(f"{path} was rendered from a job, which has no flags. Use --set KEY=VALUE.")
            return Imported([_rendered(script, path)], [])
        given = replace(given, is_incomplete=script.is_incomplete)
        if pairs := _read_launches(script, path, allocation, given):
            findings = [*script.findings, *hazards.script_hazards(script, str(path), [launch for launch, _ in pairs])]
            if effort != Effort.AS_CALLED:
                findings.append(Finding("warning", _EFFORTS[effort], Place(str(path)), "give its arguments after --"))
            return Imported([draft for _, draft in pairs], findings)
    unparsed = "".join(f"\n{finding.place}: {finding.message}" for finding in script.findings[:3])
    raise InputError(
        f"{path} launches no trainer that can be read: {', '.join(_DIALECTS)} or diffusion-pipe. If the script takes "
        f"arguments, give them after --.{unparsed}"
    )


def _typed_in(name: str, text: str) -> Value:
    place = Place(f"--set flags.{name}")
    return Value.of_words(f"--{name}", [Text.of(text, place)], place)


def _read_launches(
    script: Script, path: Path, allocation: slurm.Allocation, given: Surroundings
) -> list[tuple[Launch, Draft]]:
    launches = {_identity(command): launch_of(command) for command in script.commands}
    pairs = []
    for launch in filter(None, launches.values()):
        if draft := _read_launch(launch, allocation, given):
            pairs.append((launch, _finished(draft)))
        if len(pairs) > _MOST_JOBS:
            raise InputError(
                f"{path} launches more than {_MOST_JOBS} jobs. Move the one that you want to a script of its own."
            )
    for command in script.commands if not pairs else ():
        if str(command.words[-1]).endswith("run_benchmark.sh") and "device_num" in command.exported:
            draft = Draft(command.place, Path.cwd(), "paddlenlp", given)
            unknown.read_benchmark(command.exported, draft, str(command.words[-1]))
            pairs.append((Launch(command, "paddle", (), (), "", ()), _finished(draft)))
    # Beside a trainer, a launch with no learning rate is a helper, such as one that converts weights.
    trainers = [pair for pair in pairs if _RATE.search(" ".join(map(str, pair[0].arguments)))]
    for launch, _ in pairs if trainers else ():
        if all(launch is not trainer for trainer, _ in trainers):
            script.findings.append(
                Finding("note", f"{launch.program} trains nothing: it is not run", launch.command.place)
            )
    hazards.check_shared_data([draft for _, draft in pairs])
    return trainers or pairs


def _identity(command: Command) -> tuple[str, ...]:
    """Two launches are one job if they have the same words, folder and side files from the script."""
    side_files = [str(text) for name, text in command.written.items() if name.lower().endswith(_SIDE_FILE_ENDINGS)]
    return (*map(str, command.words), command.folder, *side_files)


def _read_launch(launch: Launch, allocation: slurm.Allocation, given: Surroundings) -> Draft | None:
    given = replace(given, written=launch.command.written)
    folder = Path(os.path.abspath(os.path.expanduser(launch.command.folder)))
    draft = Draft(launch.command.place, folder if os.path.isdir(folder) else Path.cwd(), given=given)
    arguments, file = launch.arguments, None
    if arguments and str(arguments[0]).endswith(".json") and (launch.launcher == "paddle" or "run_" in launch.program):
        file, arguments = Known(str(arguments[0]), Origin("stated", "arguments", draft.place)), arguments[1:]
    elif arguments and str(arguments[0]).endswith((".yaml", ".yml")):
        draft.say("warning", f"{arguments[0]} is the config of a trainer that cannot be read, so its keys are unknown")
        arguments = arguments[1:]
    stated = flags_of(arguments, draft)
    flags = Settings(stated, draft, is_trainers=True)
    name = next((name for name, dialect in _DIALECTS.items() if dialect.recognises(flags, launch.program)), None)
    is_pipe = flags.has("deepspeed") and flags.peek("config").lower().endswith(".toml")
    if not (name or is_pipe or file or launch.launcher != "python" or unknown.recognises(flags, launch.program)):
        return None
    read_variables(launch.command.exported, draft)
    read_launcher(launch, draft, allocation)
    if is_pipe or file:
        draft.dialect = "diffusion-pipe" if is_pipe else "paddlenlp"
        named = flags.take("config" if is_pipe else "arguments", values.path) or file
        draft.claimed |= {"config", "arguments"}
        if not is_pipe:
            # Flags after the file replace its keys.
            draft.given = replace(given, flags={plain(value.name): value for value in stated} | dict(given.flags))
        if keys := open_side_file(draft, named, "the whole job is", "model.source", is_trainers=True):
            _read_config(keys, draft, ".toml" if is_pipe else ".json")
        elif not is_pipe:
            unknown.read_sizes(flags, draft)
        draft.claimed |= given.flags.keys()
        if is_pipe:
            flags.finish(_PIPE_FLAGS)
    elif name:
        draft.dialect = name
        read_deepspeed(flags.take("deepspeed-config", values.path, key=""), draft)
        _DIALECTS[name].read(flags, draft, launch.program)
    else:
        unknown.read(flags, draft, launch.program)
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
    for key, known in draft.fallbacks.items():
        if not draft.is_stated(key):
            draft.put(key, known)
    derive_batch(draft)
    hazards.check_garbled(draft)
    hazards.check_name(draft)
    hazards.check_network(draft)
    return draft


def own_job(text: str, path: Path, root: Path) -> Draft:
    """A job file of ours."""
    draft = Draft(Place(str(path), 1), root, "xbackend")
    try:
        tables = parse_toml(text, path)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: its job is not valid TOML: {masked(str(error))}.") from None
    for name, table in tables.items():
        pairs = table.items() if isinstance(table, dict) and table else [("", table)]
        for key, value in pairs:
            draft.values[f"{name}.{key}".rstrip(".")] = Known(value, Origin("stated", key or name, Place(str(path))))
    return draft


def _rendered(script: Script, path: Path) -> Draft:
    root, output = (script.variables.get(name, Text()).plain for name in ("XB_ROOT", "XB_OUTPUT"))
    for name in ("XB_JOB", "XB_ROOT", "XB_OUTPUT"):
        require_decoded(script.variables.get(name, Text()).gap, "utf-8")
    draft = own_job(str(script.variables["XB_JOB"]), path, Path(root) if root and os.path.isdir(root) else Path.cwd())
    draft.put("output.dir", Known(output or None, Origin("stated", "XB_OUTPUT", Place(str(path)))))
    return draft

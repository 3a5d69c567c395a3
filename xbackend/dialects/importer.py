"""Import another trainer's shell script or config file, as a `JobDraft` for each training job in it.

A script is never run. `read_script` evaluates it to list the commands that it would run, and each command that starts
a trainer becomes a job.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.dialects import diffusion_pipe, job_checks, rendered, script_checks, slurm, trainers, unknown_trainer
from xbackend.dialects.batch import derive_batch
from xbackend.dialects.config_parser import parse_config
from xbackend.dialects.draft import ImportContext, JobDraft
from xbackend.dialects.launch_command import LaunchCommand, parse_launch
from xbackend.dialects.settings import Settings, normalize_name
from xbackend.dialects.shell.reader import Effort, read_script
from xbackend.dialects.shell.script import Command, Script
from xbackend.dialects.shell.source import read_source
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.values import Setting
from xbackend.errors import InputError
from xbackend.job.findings import Finding, SourceLocation

_CONFIG_READERS = {".toml": trainers.read_diffusion_pipe_config, ".json": trainers.read_paddle_config}
#: A file with one of these extensions is never an xbackend job file.
_FOREIGN_SUFFIXES = (".sh", ".bash", ".slurm", ".sbatch", ".json")
_SIDE_FILE_SUFFIXES = (".json", ".toml", ".yaml", ".yml")
#: Top-level keys of diffusion-pipe's TOML, which no job file has.
_DIFFUSION_PIPE_KEY = re.compile(r"^(micro_batch_size_per_gpu|output_dir|dataset) *=", re.MULTILINE)
#: Matches `--lr`, `--learning_rate`, or a file name such as `args.json`.
_LEARNING_RATE_OR_CONFIG = re.compile(r"--(lr|learning.rate)\b|\.(json|toml)\b")
_EFFORT_WARNINGS = {
    Effort.PAST_EXITS: "as it is called, the script exits before its launch. It was read as if it did not",
    Effort.EVERY_FUNCTION: "as it is called, the script launches nothing. Each of its functions was read as if called",
}
#: A script that launches more jobs than this, as a large sweep does, is refused.
_MAX_JOBS = 100
_MAX_FINDINGS_IN_ERROR = 3


@dataclass(frozen=True)
class ImportResult:
    """The jobs of one file, and the findings about the file as a whole."""

    drafts: list[JobDraft]
    findings: list[Finding]


@dataclass(frozen=True)
class _LaunchedJob:
    launch: LaunchCommand
    draft: JobDraft


def is_other_trainers_file(path: Path) -> bool:
    """Return whether a file is another trainer's script or config, as opposed to an xbackend job file.

    Shell and JSON files are recognized by their extension, other scripts by a `#!` line or a flag, and diffusion-pipe's
    TOML by its keys. A file that cannot be read gives False.
    """
    suffix = path.suffix.lower()
    if suffix in _FOREIGN_SUFFIXES:
        return True

    try:
        text = read_source(path, is_script=True)
        # The text is searched before it is parsed, so that a config with a syntax error is recognised too.
        if suffix == ".toml" and _DIFFUSION_PIPE_KEY.search(text):
            return True
        looks_like_script = text.startswith("#!") or " --" in text
        if suffix != ".toml" and looks_like_script:
            return True
        keys = parse_config(path.with_suffix(".toml"), text)
    except InputError:
        return False
    return diffusion_pipe.matches_config(Settings(keys, JobDraft(SourceLocation(""), Path())))


def import_file(
    path: Path,
    arguments: Sequence[str],
    *,
    user_flags: Mapping[str, str],
    user_keys: Iterable[str],
    encoding: str,
) -> ImportResult:
    """Import a script or a config file. Raises InputError if it contains no job.

    Args:
        path: The file. A `.toml` or `.json` file is a config, and any other is a shell script.
        arguments: The script's positional arguments.
        user_flags: The user's `--set flags.NAME=VALUE`, which replace or add to the file's own flags.
        user_keys: The job keys that the user sets after the import, so that their absence needs no warning.
        encoding: The encoding of the file and of its side files.
    """
    settings = {normalize_name(name): _build_user_setting(name, text) for name, text in user_flags.items()}
    context = ImportContext(user_flags=settings, user_keys=frozenset(user_keys), encoding=encoding)
    if path.suffix.lower() in _CONFIG_READERS:
        return _import_config(path, context)
    return _import_script(path, arguments, context)


def _build_user_setting(name: str, text: str) -> Setting:
    """Return `--set flags.NAME=TEXT` as if the script had passed `--NAME TEXT`."""
    location = SourceLocation(f"--set flags.{name}")
    return Setting.from_words(f"--{name}", [SymbolicText.known(text, location)], location)


def _import_config(path: Path, context: ImportContext) -> ImportResult:
    """Import diffusion-pipe's TOML or PaddleNLP's JSON, each of which describes one job."""
    draft = JobDraft(SourceLocation(str(path), 1), Path.cwd(), context=context)
    keys = parse_config(path, read_source(path, context.encoding))

    read_config = _CONFIG_READERS[path.suffix.lower()]
    read_config(Settings(keys, draft, is_trainer=True), draft)
    _complete_draft(draft)
    return ImportResult([draft], findings=[])


def _import_script(path: Path, arguments: Sequence[str], context: ImportContext) -> ImportResult:
    """Import the jobs that a shell script launches.

    A script that lacks its arguments often launches nothing. It is therefore evaluated up to three times, once for each
    `Effort`, until a job is found: as called, then ignoring `exit`, and then calling every function.
    """
    text = read_source(path, context.encoding, is_script=True)
    if re.search("^kind: TrainJob", text, re.MULTILINE):
        raise InputError(f"{path} is a Kubernetes manifest. Name the job file that it was rendered from.")

    # `xb render` writes UTF-8, whatever the encoding of the job's data.
    encoding = "utf-8" if rendered.is_rendered(text) else context.encoding
    allocation = slurm.parse_header(text, str(path))
    variables = slurm.build_sbatch_variables(allocation)

    for effort in Effort:
        script = read_script(path, arguments, effort=effort, variables=variables, encoding=encoding)
        if rendered.JOB_VARIABLE in script.variables:
            if context.user_flags:
                raise InputError(f"{path} was rendered from a job, which has no flags. Use --set KEY=VALUE.")
            return ImportResult([rendered.read_rendered_job(script, path)], findings=[])

        context = replace(context, has_missing_source=script.has_missing_source)
        jobs = _read_jobs(script, path, allocation=allocation, context=context)
        if jobs:
            return _build_result(script, path, jobs=jobs, effort=effort)
    raise _build_no_trainer_error(script, path)


def _build_result(script: Script, path: Path, *, jobs: list[_LaunchedJob], effort: Effort) -> ImportResult:
    """Return the script's training jobs, and the findings about the script as a whole.

    A launch that does not train, such as a conversion of weights, is left out with a note. If no launch looks like
    training, all are kept.
    """
    findings = list(script.findings)
    has_training_job = any(_looks_like_training(job.launch) for job in jobs)

    kept_jobs = []
    for job in jobs:
        if has_training_job and not _looks_like_training(job.launch):
            message = f"{job.launch.program} trains nothing: it is not run"
            findings.append(Finding("note", message, job.launch.command.location))
        else:
            kept_jobs.append(job)

    training_commands = [job.launch.command for job in kept_jobs]
    findings += script_checks.check_script(script, str(path), training_commands)
    if effort in _EFFORT_WARNINGS:
        warning = Finding(
            "warning", _EFFORT_WARNINGS[effort], SourceLocation(str(path)), fix="give its arguments after --"
        )
        findings.append(warning)
    return ImportResult([job.draft for job in kept_jobs], findings)


def _looks_like_training(launch: LaunchCommand) -> bool:
    """Return whether the launch's arguments have a learning rate, or a config file that may contain one."""
    arguments = " ".join(str(word) for word in launch.arguments)
    return _LEARNING_RATE_OR_CONFIG.search(arguments) is not None


def _build_no_trainer_error(script: Script, path: Path) -> InputError:
    dialects = ", ".join(dialect.name for dialect in trainers.DIALECTS)
    message = (
        f"{path} launches no trainer that can be read: {dialects} or diffusion-pipe. "
        "If the script takes arguments, give them after --."
    )
    for finding in script.findings[:_MAX_FINDINGS_IN_ERROR]:
        message += f"\n{finding.location}: {finding.message}"
    return InputError(message)


def _read_jobs(
    script: Script, path: Path, *, allocation: slurm.Allocation, context: ImportContext
) -> list[_LaunchedJob]:
    """Return a job for each distinct launch of a trainer among the script's commands."""
    distinct_commands = {_build_deduplication_key(command): command for command in script.commands}
    jobs = []
    for command in distinct_commands.values():
        launch = parse_launch(command)
        if launch is None:
            continue
        draft = trainers.read_launch(launch, allocation, context)
        if draft is None:
            continue

        _complete_draft(draft)
        jobs.append(_LaunchedJob(launch, draft))
        if len(jobs) > _MAX_JOBS:
            raise InputError(
                f"{path} launches more than {_MAX_JOBS} jobs. Move the one that you want to a script of its own."
            )

    if not jobs:
        jobs = _read_paddle_benchmarks(script, context)
    job_checks.check_shared_token_files([job.draft for job in jobs])
    return jobs


def _build_deduplication_key(command: Command) -> tuple[str, ...]:
    """Return a key that is equal for commands with the same words, folder and script-written config files."""
    words = [str(word) for word in command.words]
    side_files = [
        str(text) for name, text in command.written_files.items() if name.lower().endswith(_SIDE_FILE_SUFFIXES)
    ]
    return (*words, command.folder, *side_files)


def _read_paddle_benchmarks(script: Script, context: ImportContext) -> list[_LaunchedJob]:
    """Return a job for each call of PaddleNLP's `run_benchmark.sh`, which takes its sizes from variables."""
    jobs = []
    for command in script.commands:
        program = str(command.words[-1])
        if program.endswith("run_benchmark.sh") and "device_num" in command.exported:
            draft = JobDraft(command.location, Path.cwd(), dialect="paddlenlp", context=context)
            unknown_trainer.read_benchmark(command.exported, draft, program)
            _complete_draft(draft)
            jobs.append(_LaunchedJob(LaunchCommand(command, launcher="paddle"), draft))
    return jobs


def _complete_draft(draft: JobDraft) -> None:
    """Apply the launcher's fallback values, derive the batch sizes, and run the checks that need the whole job."""
    for key, fallback in draft.fallbacks.items():
        if not draft.has_explicit_value(key):
            draft.put(key, fallback)
    derive_batch(draft)
    job_checks.check_job(draft)

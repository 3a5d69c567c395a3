"""Recognize the trainer that a launch command or a config file is for, and run that trainer's importer."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.dialects import cogvideo, diffusion_pipe, megatron, opensora, paddle, slurm, unknown_trainer
from xbackend.dialects.command_line import parse_flags
from xbackend.dialects.deepspeed import read_deepspeed_config
from xbackend.dialects.draft import ImportContext, JobDraft, SourcedValue, stated_value
from xbackend.dialects.environment import read_environment
from xbackend.dialects.launch_command import LaunchCommand
from xbackend.dialects.launchers import read_launcher
from xbackend.dialects.settings import Settings, normalize_name
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import Setting, as_path
from xbackend.errors import InputError


@dataclass(frozen=True)
class Dialect:
    """A trainer that is configured by flags. Both functions also take the name of the launched program."""

    name: str
    matches_flags: Callable[[Settings, str], bool]
    import_job: Callable[[Settings, JobDraft, str], None]


#: The first dialect that recognises a launch's flags reads them.
DIALECTS = (
    Dialect("megatron", megatron.matches_flags, megatron.import_job),
    Dialect("paddlenlp", paddle.matches_flags, paddle.import_job),
    Dialect("opensora", opensora.matches_flags, opensora.import_job),
    Dialect("cogvideo", cogvideo.matches_flags, cogvideo.import_job),
)
#: These flags name a config file that describes the whole job.
_CONFIG_FLAGS = ("config", "arguments")


def read_launch(launch: LaunchCommand, allocation: slurm.Allocation, context: ImportContext) -> JobDraft | None:
    """Return the job that a launch starts, or None for a plain Python program that does not look like a trainer.

    The environment and the launcher are read first, because the dialects need the device count. The arguments then go
    to the first of these that applies: diffusion-pipe's TOML, PaddleNLP's JSON, one of `DIALECTS`, or the generic
    reader for unknown trainers. `allocation` is what the script's `#SBATCH` lines request.
    """
    draft = _create_draft(launch, context)

    paddle_json = _find_paddle_json(launch, draft)
    arguments = launch.arguments
    if paddle_json:
        arguments = arguments[1:]
    elif arguments and str(arguments[0]).endswith((".yaml", ".yml")):
        draft.warn(f"{arguments[0]} is the config of a trainer that cannot be read, so its keys are unknown")
        arguments = arguments[1:]

    settings = parse_flags(arguments, draft)
    flags = Settings(settings, draft, is_trainer=True)
    dialect = _find_dialect(flags, launch.program)
    is_diffusion_pipe = diffusion_pipe.matches_launch(flags)
    is_recognised = dialect or is_diffusion_pipe or paddle_json or unknown_trainer.matches_flags(flags)
    if launch.launcher == "python" and not is_recognised:
        return None

    read_environment(launch.command.exported, draft)
    read_launcher(launch, draft, allocation)

    if is_diffusion_pipe:
        _read_diffusion_pipe_launch(flags, draft)
    elif paddle_json:
        _read_paddle_launch(flags, draft, json_name=paddle_json, overriding=settings)
    elif dialect:
        draft.dialect = dialect.name
        read_deepspeed_config(flags.read("deepspeed-config", as_path, optional=True), draft)
        dialect.import_job(flags, draft, launch.program)
    else:
        unknown_trainer.import_job(flags, draft, launch.program)
    return draft


def _create_draft(launch: LaunchCommand, context: ImportContext) -> JobDraft:
    """Return a new draft. Its paths are relative to the launch's folder if that exists, or else the working folder."""
    command = launch.command
    root = Path(os.path.abspath(os.path.expanduser(command.folder)))
    if not os.path.isdir(root):
        root = Path.cwd()
    return JobDraft(command.location, root, context=replace(context, written_files=command.written_files))


def _find_paddle_json(launch: LaunchCommand, draft: JobDraft) -> SourcedValue | None:
    """Return the file name in a PaddleNLP launch such as `run_pretrain.py arguments.json`, or None for any other."""
    may_be_paddle = launch.launcher == "paddle" or "run_" in launch.program
    if not may_be_paddle or not launch.arguments:
        return None
    first_argument = str(launch.arguments[0])
    if not first_argument.endswith(".json"):
        return None
    return stated_value(first_argument, "arguments", draft.location)


def _find_dialect(flags: Settings, program: str) -> Dialect | None:
    for dialect in DIALECTS:
        if dialect.matches_flags(flags, program):
            return dialect
    return None


def _read_diffusion_pipe_launch(flags: Settings, draft: JobDraft) -> None:
    """Read `train.py --deepspeed --config job.toml`."""
    draft.dialect = "diffusion-pipe"
    config = _open_job_config(draft, flags.read("config", as_path))
    if config:
        read_diffusion_pipe_config(config, draft)

    # The config has accounted for the user's flags, so they are not refused as unknown flags of the command.
    draft.claimed_user_flags.update(draft.context.user_flags)
    flags.report_unread(diffusion_pipe.UNMAPPED_LAUNCH_FLAGS)


def _read_paddle_launch(
    flags: Settings, draft: JobDraft, *, json_name: SourcedValue, overriding: list[Setting]
) -> None:
    """Read `run_pretrain.py arguments.json --flag value`, where the `overriding` flags replace the file's keys."""
    draft.dialect = "paddlenlp"
    json_name = flags.read("arguments", as_path) or json_name

    script_flags = {normalize_name(setting.name): setting for setting in overriding}
    draft.context = replace(draft.context, user_flags={**script_flags, **draft.context.user_flags})

    config = _open_job_config(draft, json_name)
    if config:
        read_paddle_config(config, draft)
    else:
        unknown_trainer.read_sizes(flags, draft)


def _open_job_config(draft: JobDraft, name: SourcedValue | None) -> Settings | None:
    """Open the config file that describes a whole job. If it cannot be read, record an error and return None."""
    draft.claimed_user_flags.update(_CONFIG_FLAGS)
    return open_side_file(draft, name, if_missing="the whole job is unknown", key="model.source", is_trainer=True)


def read_diffusion_pipe_config(config: Settings, draft: JobDraft) -> None:
    draft.dialect = "diffusion-pipe"
    diffusion_pipe.import_job(config, draft)


def read_paddle_config(config: Settings, draft: JobDraft) -> None:
    """Read PaddleNLP's JSON of arguments. Raises InputError for any other JSON."""
    if not paddle.matches_flags(config, program=""):
        raise InputError(
            f"{draft.location.file}: the JSON is not PaddleNLP's arguments. For a side file, name its script."
        )
    draft.dialect = "paddlenlp"
    paddle.import_job(config, draft, program="")

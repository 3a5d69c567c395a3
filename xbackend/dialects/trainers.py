"""Choose the dialect for a launch command or a config file, and run it. `importer.py` calls this module.

A dialect is the importer for one trainer, such as Megatron-LM. It translates the trainer's flags (`Settings`) into a
`Draft`, which is the xbackend job under construction. A `Launch` is a command, split into its launcher, its program and
the program's arguments. An `ImportContext` has the user's options, such as `--set flags.NAME=VALUE`.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.dialects import cogvideo, diffusion_pipe, megatron, opensora, paddle, slurm, unknown_trainer
from xbackend.dialects.command_line import parse_flags
from xbackend.dialects.deepspeed import read_deepspeed_config
from xbackend.dialects.draft import Draft, ImportContext, JobValue, stated
from xbackend.dialects.environment import read_environment
from xbackend.dialects.launchers import read_launcher
from xbackend.dialects.launches import Launch
from xbackend.dialects.settings import Settings, normalize_name
from xbackend.dialects.side_files import open_side_file
from xbackend.dialects.values import Setting, as_path
from xbackend.errors import InputError


@dataclass(frozen=True)
class Dialect:
    """A trainer that is configured by flags. Both functions also take the name of the launched program."""

    name: str
    recognises: Callable[[Settings, str], bool]
    read: Callable[[Settings, Draft, str], None]


#: The first dialect that recognises a launch's flags reads them.
DIALECTS = (
    Dialect("megatron", megatron.recognises, megatron.read),
    Dialect("paddlenlp", paddle.recognises, paddle.read),
    Dialect("opensora", opensora.recognises, opensora.read),
    Dialect("cogvideo", cogvideo.recognises, cogvideo.read),
)
#: The flags that name the file which holds a whole job.
_CONFIG_FLAGS = ("config", "arguments")


def read_launch(launch: Launch, allocation: slurm.Allocation, context: ImportContext) -> Draft | None:
    """Return the job that a launch starts, or None for a plain Python program that does not look like a trainer.

    The environment and the launcher are read first, because the dialects need the device count. The arguments then go
    to the first of these that applies: diffusion-pipe's TOML, PaddleNLP's JSON, one of `DIALECTS`, or the generic
    reader for unknown trainers. `allocation` is what the script's `#SBATCH` lines request.
    """
    draft = _empty_draft(launch, context)

    arguments = launch.arguments
    first_argument = str(arguments[0]) if arguments else ""
    paddle_json = None
    may_be_paddle = launch.launcher == "paddle" or "run_" in launch.program  # As in PaddleNLP's `run_pretrain.py`.
    if first_argument.endswith(".json") and may_be_paddle:
        paddle_json = stated(first_argument, "arguments", draft.place)
        arguments = arguments[1:]
    elif first_argument.endswith((".yaml", ".yml")):
        draft.warn(f"{first_argument} is the config of a trainer that cannot be read, so its keys are unknown")
        arguments = arguments[1:]

    settings = parse_flags(arguments, draft)
    flags = Settings(settings, draft, is_trainer=True)
    dialect = _find_dialect(flags, launch.program)
    is_diffusion_pipe = diffusion_pipe.recognises_launch(flags)
    is_recognised = dialect or is_diffusion_pipe or paddle_json or unknown_trainer.recognises(flags)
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
        dialect.read(flags, draft, launch.program)
    else:
        unknown_trainer.read(flags, draft, launch.program)
    return draft


def _empty_draft(launch: Launch, context: ImportContext) -> Draft:
    """Return a new draft. Its paths are relative to the launch's folder if that exists, or else the working folder."""
    command = launch.command
    root = Path(os.path.abspath(os.path.expanduser(command.folder)))
    if not os.path.isdir(root):
        root = Path.cwd()
    return Draft(command.place, root, context=replace(context, written_files=command.written))


def _find_dialect(flags: Settings, program: str) -> Dialect | None:
    for dialect in DIALECTS:
        if dialect.recognises(flags, program):
            return dialect
    return None


def _read_diffusion_pipe_launch(flags: Settings, draft: Draft) -> None:
    """Read `train.py --deepspeed --config job.toml`."""
    draft.dialect = "diffusion-pipe"
    config = _open_job_config(draft, flags.read("config", as_path))
    if config:
        read_diffusion_pipe_config(config, draft)

    # The config has accounted for the user's flags, so they are not refused as unknown flags of the command.
    draft.claimed_user_flags.update(draft.context.user_flags)
    flags.account_for_unread(diffusion_pipe.UNMAPPED_LAUNCH_FLAGS)


def _read_paddle_launch(flags: Settings, draft: Draft, *, json_name: JobValue, overriding: list[Setting]) -> None:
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


def _open_job_config(draft: Draft, name: JobValue | None) -> Settings | None:
    """Open the config file that describes a whole job. If it cannot be read, record an error and return None."""
    draft.claimed_user_flags.update(_CONFIG_FLAGS)
    return open_side_file(draft, name, if_missing="the whole job is unknown", key="model.source", is_trainer=True)


def read_diffusion_pipe_config(config: Settings, draft: Draft) -> None:
    draft.dialect = "diffusion-pipe"
    diffusion_pipe.read(config, draft)


def read_paddle_config(config: Settings, draft: Draft) -> None:
    """Read PaddleNLP's JSON of arguments. Raises InputError for any other JSON."""
    if not paddle.recognises(config, program=""):
        raise InputError(
            f"{draft.place.file}: the JSON is not PaddleNLP's arguments. For a side file, name its script."
        )
    draft.dialect = "paddlenlp"
    paddle.read(config, draft, program="")

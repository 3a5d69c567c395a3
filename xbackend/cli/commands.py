"""The `xb` command, and its exit statuses: 0 success, 1 a failed run, 2 bad input, 75 stopped and saved."""

import io
import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from xbackend.cli.chat import chat
from xbackend.cli.check import check
from xbackend.cli.compare import compare
from xbackend.cli.doctor import doctor
from xbackend.cli.evaluate import evaluate
from xbackend.cli.export import export
from xbackend.cli.importing import import_job
from xbackend.cli.init import init
from xbackend.cli.plan import plan
from xbackend.cli.prepare import prepare
from xbackend.cli.render import render
from xbackend.cli.report import report
from xbackend.cli.sample import sample
from xbackend.cli.schema import schema
from xbackend.cli.train import train
from xbackend.cli.verify import verify
from xbackend.errors import InputError, Interrupted, RunError
from xbackend.faults.status_file import append_to_status_file
from xbackend.launch.lifeline import end_with_launcher
from xbackend.launch.threads import drop_torchruns_thread_limit
from xbackend.libraries.extensions import hide_extensions
from xbackend.messages import error
from xbackend.ranks import is_msrun_scheduler

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (init, train, render, check, plan, prepare, verify, compare, export, sample, chat, report, doctor):
    app.command()(command)
app.command()(schema)
app.command("eval")(evaluate)
app.command("import")(import_job)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"xbackend {version('xbackend')}")
        raise typer.Exit


@app.callback()
def _xb(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Describe a training job once, and run it the same on CUDA, Ascend or CPU, in any parallel layout."""


def run(arguments: list[str] | None) -> None:
    """Run the command, and turn its errors into a message and an exit status. With None, use `sys.argv`."""
    if is_msrun_scheduler():  # msrun starts the command once more as its scheduler, which must do nothing.
        return
    if arguments is None:
        end_with_launcher()
    _configure_process()
    try:
        _dispatch(arguments)
    except InputError as problem:
        error(str(problem))
        # Launchers do not pass on their workers' exit status, so report it directly to a script from `xb render`.
        append_to_status_file("exit 2")
        sys.exit(2)
    except RunError as problem:
        error(str(problem))
        sys.exit(1)
    except Interrupted as interruption:
        error(str(interruption))
        sys.exit(interruption.status)


def _configure_process() -> None:
    """Set up the environment and the standard streams, before any command imports torch or transformers."""
    hide_extensions()
    drop_torchruns_thread_limit()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file name may not be encodable in the locale.
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _dispatch(arguments: list[str] | None) -> None:
    """Run the typer app. Do not rename this: `cli.interrupts` looks for it on the stack to handle Ctrl-C."""
    app(arguments, prog_name="xb")

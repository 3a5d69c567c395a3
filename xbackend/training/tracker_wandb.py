"""The worker's side of logging to Weights & Biases: it starts a relay process, and feeds it lines of JSON.

Importing wandb 0.32 patches the standard streams, and a W&B run hooks the exit and may signal the main thread. With
the library in a process of its own, none of that reaches a worker. And when the worker is killed, the relay still
closes the W&B run.
"""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator

from xbackend.job.schema import Job
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.metrics import Metrics, Recorder
from xbackend.rundir.redaction import collect_secrets, redact_job
from xbackend.training import wandb_relay

#: W&B's settings where the user's environment has none.
_DEFAULT_VARIABLES = {
    "WANDB_PROJECT": "xbackend",
    "WANDB_RESUME": "allow",
    "WANDB_INIT_TIMEOUT": "30",
    "WANDB_ERROR_REPORTING": "false",
    # These features are off because they would describe the relay's process, or only the first machine.
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_GIT": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_SAVE_REQUIREMENTS": "false",
}


@contextlib.contextmanager
def open_wandb(job: Job, folder: RunFolder, first_step: int = 1) -> Iterator[Recorder]:
    """Start the relay, and yield a recorder that sends it the updates from `first_step` on.

    Leaving the block waits for the relay to close the W&B run, which counts as failed if the block has raised.
    """
    folder.wandb.mkdir(exist_ok=True)
    variables = _build_relay_environment(folder)
    _write_config(job, folder)

    relay = subprocess.Popen(
        _build_relay_command(folder, first_step),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=variables,
        text=True,
        start_new_session=True,  # Without a terminal, nothing can prompt for a login.
    )
    assert relay.stdin is not None
    pipe = relay.stdin

    def record(metrics: Metrics) -> None:
        print(json.dumps(metrics), file=pipe, flush=True)

    try:
        # A relay that has closed the pipe has either given its own warning, or has a status that is reported below.
        with contextlib.suppress(BrokenPipeError), pipe:
            yield record
            pipe.write(wandb_relay.FINISHED_LINE)
    finally:
        status = relay.wait()
    if status:
        raise ChildProcessError(f"its process ended with status {status}")


def _build_relay_environment(folder: RunFolder) -> dict[str, str]:
    """Return the relay's environment. The user's W&B settings win over ours, except that a rehearsal stays offline."""
    path = folder.path.absolute()
    run_variables = {
        "WANDB_DIR": str(path),
        "WANDB_NAME": os.fsencode(path.name).decode(errors="replace"),
    }

    variables = _DEFAULT_VARIABLES | run_variables
    for name, value in os.environ.items():
        is_empty_setting = "WANDB_" in name and not value
        if not is_empty_setting:
            variables[name] = value

    if folder.is_rehearsal:
        variables.update(run_variables, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
        variables.pop("WANDB_RUN_ID", None)  # Otherwise syncing the rehearsal would add to the real run.
    return variables


def _write_config(job: Job, folder: RunFolder) -> None:
    """Write the job, without its secrets, to the file that the relay gives W&B as the run's config."""
    tables = job.without_secrets().model_dump(mode="json", exclude_none=True)
    config = redact_job(tables, collect_secrets(job.env))
    (folder.wandb / wandb_relay.CONFIG_FILE).write_text(json.dumps(config), encoding="ascii")


def _build_relay_command(folder: RunFolder, first_step: int) -> list[str]:
    return [
        sys.executable,
        "-P",  # This keeps a folder named wandb, in the working directory, from being imported.
        "-m",
        wandb_relay.__name__,
        str(folder.wandb.absolute()),
        str(folder.metrics.absolute()),
        str(folder.earlier.absolute()),
        str(first_step),
    ]

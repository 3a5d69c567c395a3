"""`xb eval`: print the validation loss of a run's checkpoint, or of the model that a job starts from."""

import json
from pathlib import Path

from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Devices,
    Emulate,
    JobArgument,
    JobNumber,
    Json,
    Output,
    Overrides,
    Platform,
    ScriptArguments,
    Step,
)
from xbackend.errors import InputError
from xbackend.messages import redirected_output
from xbackend.rundir.folder import RunFolder
from xbackend.rundir.metrics import with_none_for_non_finite


def evaluate(
    job: JobArgument = None,
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Platform = None,
    devices: Devices = None,
    output: Output = None,
    overrides: Overrides = None,
    emulate: Emulate = False,
    step: Step = None,
    as_json: Json = False,
) -> None:
    """Print the validation loss of the run's newest checkpoint, or else of the starting model."""
    from xbackend.launch import evaluate as launch

    if job and RunFolder(Path(job)).job.is_file():
        raise InputError(f"{job} is a run's folder, and not a job. Name the job, or {RunFolder(Path(job)).job}.")

    source = JobSource(
        job=job,
        arguments=arguments,
        number=number,
        overrides=overrides,
        devices=devices,
        platform=platform,
        output=output,
    )
    options = source.make_launch_options(emulate=emulate, rehearse=False)
    # Libraries print too, and standard output is for the metrics alone.
    with redirected_output():
        metrics = launch.evaluate(source.load(), options, step=step)

    if metrics is None:
        return
    if as_json:
        print(json.dumps(with_none_for_non_finite(metrics)))
        return
    for name, value in metrics.items():
        print(f"{name} {value:.6g}")

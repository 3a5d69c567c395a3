"""`xb check`"""

import dataclasses
import json
from typing import Annotated

import typer

from xbackend.cli.options import Devices, JobArgument, Overrides, load_job
from xbackend.errors import InputError


def check(
    job: JobArgument = None,
    devices: Devices = None,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Find mistakes in a job and its data, and show what the data will become. It needs no accelerator."""
    from xbackend.launch.check import Report, check_job

    report, status = Report(overridden=[text.partition("=")[0].strip() for text in overrides or ()]), 0
    try:
        file = load_job(job, overrides, devices)
    except InputError as error:
        if not as_json:
            raise
        report.add("error", str(error))
        status = 2
    else:
        check_job(file, report)
    if as_json:
        print(
            json.dumps(
                {"findings": list(map(dataclasses.asdict, report.findings)), "buckets": report.buckets}, indent=2
            )
        )
    else:
        print("\n".join(report.lines()))
    raise typer.Exit(status or int(report.count("error") > 0))

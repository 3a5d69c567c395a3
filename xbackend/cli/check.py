"""`xb check`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.options import (
    Arguments,
    Devices,
    JobArgument,
    Json,
    Number,
    Overrides,
    for_platform,
    is_imported,
    load_job,
)
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.findings import Finding, in_order
from xbackend.job.review import CheckReport, review_platform, unsettled
from xbackend.spec.registry import backend_spec

Destination = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Also say what a move there changes.", autocompletion=completion.platforms),
]
Show = Annotated[
    int,
    typer.Option(metavar="N", min=0, max=1000, help="Print N samples, or for images and videos write a contact sheet."),
]


def check(
    job: JobArgument = None,
    arguments: Arguments = None,
    number: Number = None,
    platform: Destination = None,
    devices: Devices = None,
    overrides: Overrides = None,
    show: Show = 0,
    as_json: Json = False,
) -> None:
    """Find mistakes in a job or a script, and its data. It needs no accelerator."""
    from xbackend.launch.check import check_job

    report = CheckReport(show=show)
    status = 0
    spec = backend_spec(platform) if platform else None
    overrides = for_platform(overrides, platform)
    files: list[tuple[JobFile, dict[str, Finding]]] = []
    try:
        if is_imported(job):
            from xbackend.dialects import opening

            imported = opening.import_with(Path(str(job)), arguments or (), overrides or (), devices)
            report.findings += imported.findings
            for draft in opening.chosen(imported, number):
                report.findings += draft.findings
                options = {"cluster.devices_per_node": devices} if devices else {}
                files.append((opening.job_file(draft, overrides or (), options), draft.unsettled))
        else:
            files.append((load_job(job, overrides, devices, None, arguments, number), {}))
    except InputError as error:
        if not as_json:
            raise
        report.add("error", str(error))
        status = 2
    for file, found in files:
        report.findings += unsettled(file, found)
        # A laptop's CPU is rarely where the job will run.
        check_job(file, report, spec or (present if (present := backend_spec(None)).is_accelerator else None))
        if spec:
            review_platform(file.job, spec, report)
    if as_json:
        findings = [finding.as_json() for finding in in_order(report.findings)]
        result = {
            "findings": findings,
            "buckets": report.buckets,
            "media": report.media,
            "corpora": report.corpora,
            "samples": report.samples,
        }
        print(json.dumps(result, indent=2))
    else:
        print("\n".join(report.lines()))
    raise typer.Exit(status or int(report.count("error") > 0))

"""`xb check`: find the mistakes in a job and its data."""

import json
import sys
from typing import Annotated

import typer

from xbackend.cli import completion
from xbackend.cli.loading import JobSource
from xbackend.cli.options import (
    Devices,
    JobArgument,
    JobNumber,
    Json,
    Overrides,
    ScriptArguments,
)
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.findings import sort_findings
from xbackend.job.review import CheckReport, review_platform, unsettled_errors
from xbackend.spec.backend import BackendSpec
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
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    platform: Destination = None,
    devices: Devices = None,
    overrides: Overrides = None,
    show: Show = 0,
    as_json: Json = False,
) -> None:
    """Find mistakes in a job or a script, and its data. It needs no accelerator."""
    from xbackend.launch.check import check_job

    destination = backend_spec(platform) if platform else None
    source = JobSource(
        job=job, arguments=arguments, number=number, overrides=overrides, devices=devices, platform=platform
    )
    report = CheckReport(samples_to_show=show)
    try:
        files = _load_all_jobs(source, report)
    except InputError as error:
        if not as_json:
            raise
        # A program that asks for JSON gets JSON, even for a file that does not load.
        report.add("error", str(error))
        print(_format_json(report))
        raise typer.Exit(2) from None

    for file in files:
        check_job(file, report, destination or _detect_local_accelerator())
        if destination:
            review_platform(file.job, destination, report)

    if as_json:
        print(_format_json(report))
    else:
        print(_escape_unprintable("\n".join(report.lines())))
    raise typer.Exit(1 if report.count("error") else 0)


def _load_all_jobs(source: JobSource, report: CheckReport) -> list[JobFile]:
    """Return the jobs to check, and add the findings from loading them to `report`.

    A job file has one job. Another trainer's script has one per training command. Each setting that the import could
    not translate is reported as an error.
    """
    if not source.needs_import:
        file = source.load()
        report.findings += unsettled_errors(file, {})
        return [file]

    imported = source.import_jobs()
    report.findings += imported.findings
    files = []
    for draft in imported.drafts:
        report.findings += draft.findings
        file = source.load_draft(draft)
        report.findings += unsettled_errors(file, draft.unsettled)
        files.append(file)
    return files


def _detect_local_accelerator() -> BackendSpec | None:
    """Return this machine's platform, unless that is the CPU: a laptop is rarely where the job will run."""
    detected = backend_spec(None)
    if detected.is_accelerator:
        return detected
    return None


def _escape_unprintable(text: str) -> str:
    """Escape the characters of a sample that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _format_json(report: CheckReport) -> str:
    """Return the report as the text that `--json` prints."""
    result = {
        "findings": [finding.as_json() for finding in sort_findings(report.findings)],
        "buckets": report.buckets,
        "media": report.media,
        "corpora": report.corpora,
        "samples": report.samples,
    }
    return json.dumps(result, indent=2)

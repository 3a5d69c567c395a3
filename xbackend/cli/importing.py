"""`xb import`: print another trainer's script or config as a job file."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli.loading import ImportedJobs, JobSource
from xbackend.cli.options import Devices, JobNumber, Json, Overrides, ScriptArguments
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.findings import sort_findings
from xbackend.job.model import resolve_model_offline
from xbackend.job.review import CheckReport, review_layout, unsettled_errors
from xbackend.messages import note
from xbackend.spec.family import ModelSizes


def import_job(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Another trainer's script or config.")],
    arguments: ScriptArguments = None,
    number: JobNumber = None,
    devices: Devices = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Print another trainer's script or config as a job file. Nothing in it is run."""
    from xbackend.dialects import result

    source = JobSource(job=str(file), arguments=arguments, number=number, overrides=overrides, devices=devices)
    if file.is_file() and not source.needs_import:
        raise InputError(
            f"{file} is neither a script nor a config of diffusion-pipe or PaddleNLP. A job file needs no import."
        )

    imported = source.import_jobs()
    report = _review_drafts(source, imported)
    if as_json:
        jobs = [result.format_json(draft) for draft in imported.drafts]
        findings = [finding.as_json() for finding in sort_findings(report.findings)]
        print(json.dumps({"jobs": jobs, "findings": findings}, indent=2, default=str))
        return

    if len(imported.drafts) > 1:
        note(f"{file} has {len(imported.drafts)} jobs: this is the first. Choose another with --job N")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A job file is UTF-8 in any locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    print("\n".join(result.format_toml(imported.drafts[0])))
    note(
        f"{report.count('error')} error(s) and {report.count('warning')} warning(s). "
        f"`xb check {file}` shows them, and checks the data too"
    )


def _review_drafts(source: JobSource, imported: ImportedJobs) -> CheckReport:
    """Apply `--set` and `--devices` to each imported draft, and return the findings about all of them.

    A draft is the job of one training command. Each setting that could not be translated is reported as an error.
    """
    from xbackend.dialects import opening

    report = CheckReport(findings=list(imported.findings))
    for draft in imported.drafts:
        job_file = source.apply_options(draft)
        # The printed job must show the values that `--set` and `--devices` gave it.
        opening.copy_options_to_draft(draft, job_file)
        report.findings += draft.findings
        report.findings += unsettled_errors(job_file, draft.unsettled)

        sizes = None
        if "model.family" not in draft.unsettled:
            sizes = _find_model_sizes(job_file, report)
        report.file = job_file
        review_layout(job_file, sizes, report)
    return report


def _find_model_sizes(file: JobFile, report: CheckReport) -> ModelSizes | None:
    """Return the sizes of the job's model, if the job names one whose config is on this machine."""
    if not file.job.model.source and not file.job.model.config:
        return None
    with report.step():
        model = resolve_model_offline(file)
        if model:
            return model.sizes
    return None

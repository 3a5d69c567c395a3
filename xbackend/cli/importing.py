"""`xb import`"""

import io
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli.options import Arguments, Devices, Json, Number, Overrides
from xbackend.errors import InputError
from xbackend.job.findings import in_order
from xbackend.job.model import resolve_model_offline
from xbackend.job.review import CheckReport, review_layout, unsettled
from xbackend.messages import note


def import_job(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Another trainer's script or config.")],
    arguments: Arguments = None,
    number: Number = None,
    devices: Devices = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Print another trainer's script or config as a job file. Nothing in it is run."""
    from xbackend.dialects import opening, result
    from xbackend.dialects.importer import is_foreign

    if file.is_file() and not is_foreign(file):
        raise InputError(
            f"{file} is no script, and no config of diffusion-pipe or PaddleNLP. A job file needs no import."
        )
    imported = opening.import_with(file, arguments or (), overrides or (), devices)
    drafts, report = opening.chosen(imported, number), CheckReport(list(imported.findings))
    for draft in drafts:
        opened = opening.job_file(draft, overrides or (), {"cluster.devices_per_node": devices} if devices else {})
        opening.adopt(draft, opened)
        report.findings += [*draft.findings, *unsettled(opened, draft.unsettled)]
        sizes = None
        if "model.family" not in draft.unsettled and (opened.job.model.source or opened.job.model.config):
            with report.step():
                sizes = model.sizes if (model := resolve_model_offline(opened)) else None
        review_layout(opened, sizes, report)
    if as_json:
        findings = [finding.as_json() for finding in in_order(report.findings)]
        print(json.dumps({"jobs": list(map(result.as_json, drafts)), "findings": findings}, indent=2, default=str))
        return
    if len(drafts) > 1:
        note(f"{file} has {len(drafts)} jobs: this is the first. Choose another with --job N")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # A job file is UTF-8 in any locale.
    print("\n".join(result.as_toml(drafts[0])))
    note(
        f"{report.count('error')} error(s) and {report.count('warning')} warning(s). "
        f"`xb check {file}` shows them, and checks the data too"
    )

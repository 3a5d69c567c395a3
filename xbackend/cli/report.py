"""`xb report`: write an HTML page about runs."""

from pathlib import Path
from typing import Annotated

import typer

Runs = Annotated[
    list[Path],
    typer.Argument(metavar="RUN...", help="A run's folder, or a metrics file. The others are compared with the first."),
]
OutputFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Default: standard output, or report.html if that is a terminal."),
]
SampleMegabytes = Annotated[int, typer.Option(metavar="N", min=0, help="How much of the page the samples may take.")]


def report(runs: Runs, output: OutputFile = None, samples_mb: SampleMegabytes = 20) -> None:
    """Write one HTML page of the runs' curves, layouts, samples and restarts."""
    from xbackend.report.output import choose_destination, write_page
    from xbackend.report.page import render_page
    from xbackend.report.runs import read_runs

    target = choose_destination(output)
    write_page(render_page(read_runs(runs), samples_mb * 10**6), target)

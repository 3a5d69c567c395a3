"""`xb compare`: compare two runs' metrics, or two traces."""

from pathlib import Path
from typing import Annotated

import typer

from xbackend.cli.options import require_positive
from xbackend.errors import InputError

RunOrTrace = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, a metrics file or a recorded trace.")]
Tolerance = Annotated[
    float | None,
    typer.Option(
        metavar="X", callback=require_positive, help="For the loss, relative. Default: 0.001 in fp32, else 0.02."
    ),
]


def compare(first: RunOrTrace, second: RunOrTrace, tolerance: Tolerance = None) -> None:
    """Compare two runs' metrics, or two traces."""
    from xbackend.verify.curve_comparison import compare_curves
    from xbackend.verify.curves import read_curves
    from xbackend.verify.trace import is_trace, read_trace
    from xbackend.verify.verdict import compare_traces

    if not is_trace(first) and not is_trace(second):
        verdict = compare_curves(read_curves(first), read_curves(second), tolerance)
    elif tolerance:
        raise InputError("--tolerance is for metrics. Traces are compared with the tolerances of their precision.")
    else:
        verdict = compare_traces(read_trace(second), read_trace(first))
    print("\n".join(verdict.lines))
    raise typer.Exit(0 if verdict.passed else 1)

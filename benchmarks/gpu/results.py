"""Writes the results file: the machine, a table of the checks, and what each one printed."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks.gpu.runner import Outcome
from xbackend.files.atomic import atomic_write

_LAST_LINES = 200


def write_results(path: Path, machine: str, outcomes: Iterable[Outcome]) -> None:
    """Write the results as Markdown. The write is atomic, so an interrupted run leaves a complete file."""
    table = ["| Check | Outcome | Seconds |", "|---|---|---|"]
    sections = []
    for outcome in outcomes:
        table.append(f"| {outcome.check.name} | {outcome.status} | {outcome.seconds:.0f} |")
        if outcome.output:
            printed = [f"    {line}" for line in outcome.output.splitlines()[-_LAST_LINES:]]
            sections += ["", f"## {outcome.check.name}: {outcome.status}", "", *printed]

    lines = ["# ci/gpu", "", machine, "", *table, *sections, ""]
    with atomic_write(path) as unfinished:
        unfinished.write_text("\n".join(lines), encoding="utf-8")

"""`xb doctor`: check this machine."""

import json
from collections import Counter
from dataclasses import asdict

import typer

from xbackend.cli.options import Devices, Emulate, Json, Platform
from xbackend.ranks import launcher_rank_info
from xbackend.spec.diagnosis import Diagnosis
from xbackend.spec.registry import backend_spec

#: The column at which a row's text starts, after the status and the subject.
_TEXT_COLUMN = 28


def doctor(platform: Platform = None, devices: Devices = None, emulate: Emulate = False, as_json: Json = False) -> None:
    """Check this machine: its libraries, variables, devices, collectives and fused kernels, then a toy training."""
    from xbackend.doctor.run import diagnose

    spec = backend_spec(platform, emulate)
    # Under a launcher every worker takes part in the checks, and one on each machine prints them.
    rank_info = launcher_rank_info()
    should_print = rank_info is None or rank_info.local_rank == 0

    diagnoses = []
    for diagnosis in diagnose(spec, emulate, devices):
        diagnoses.append(diagnosis)
        if should_print and not as_json:
            print(_format_row(diagnosis), flush=True)

    counts = Counter(diagnosis.status for diagnosis in diagnoses)
    if should_print and as_json:
        checks = [asdict(diagnosis) for diagnosis in diagnoses]
        print(json.dumps({"platform": spec.name, "checks": checks}, indent=2))
    elif should_print:
        print(f"{spec.name}: {counts['error']} error(s), {counts['warning']} warning(s), {counts['unknown']} unknown")
    raise typer.Exit(1 if counts["error"] else 0)


def _format_row(diagnosis: Diagnosis) -> str:
    """Return the status, the subject and the text in columns. Further lines of the text stay in its column."""
    heading = f"{diagnosis.status:8}{diagnosis.subject:19} "
    return heading + diagnosis.text.replace("\n", "\n" + " " * _TEXT_COLUMN)

"""`xb doctor`"""

import json
from dataclasses import asdict

import typer

from xbackend.cli.options import Devices, Emulate, Json, Platform
from xbackend.ranks import launcher_rank_info
from xbackend.spec.registry import backend_spec


def doctor(platform: Platform = None, devices: Devices = None, emulate: Emulate = False, as_json: Json = False) -> None:
    """Check this machine: its libraries, variables, devices, collectives and fused kernels, then a toy training."""
    from xbackend.doctor.run import diagnose

    spec, rank_info, found = backend_spec(platform, emulate), launcher_rank_info(), []
    speaks = rank_info is None or rank_info.local_rank == 0
    for diagnosis in diagnose(spec, emulate, devices):
        found.append(diagnosis)
        if speaks and not as_json:
            text = diagnosis.text.replace("\n", "\n" + " " * 28)
            print(f"{diagnosis.status:8}{diagnosis.subject:19} {text}", flush=True)
    counts = {status: sum(d.status == status for d in found) for status in ("error", "warning", "unknown")}
    if speaks and as_json:
        print(json.dumps({"platform": spec.name, "checks": list(map(asdict, found))}, indent=2))
    elif speaks:
        print("{}: {error} error(s), {warning} warning(s), {unknown} unknown".format(spec.name, **counts))
    raise typer.Exit(int(counts["error"] > 0))

"""`xb plan --calibrate`: measure this machine's devices, and write them down as hardware."""

from pathlib import Path
from typing import Any

import tomlkit

from xbackend.errors import InputError
from xbackend.hardware.table import present_hardware
from xbackend.job.file import inline
from xbackend.launch.environment import apply_environment
from xbackend.launch.machine import available_devices, prepare_workers
from xbackend.launch.workers import run_workers
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.intents import Intents

_WORKER = "xbackend.planner.calibration:measure"


def write_calibration(path: Path, spec: BackendSpec, devices: int | None) -> None:
    if path.suffix != ".toml" or path.exists() or not path.parent.is_dir():
        raise InputError(f"--calibrate {path}: name a new file that ends in .toml, in a folder that exists.")
    apply_environment(spec, Request(Intents()))
    prepare_workers(spec, emulate=False, objects=[_WORKER])
    ranks = devices or available_devices(spec, Intents(), False, None) or 2
    row = run_workers(ranks, _WORKER, spec.name, timeout=600)[0]
    if known := present_hardware(spec):
        row = {"like": known.name, "matches": known.matches} | row
    text = tomlkit.dumps({path.stem: {key: inline(_rounded(value)) for key, value in row.items()}})
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. It was to hold:\n{text}") from None
    print(f"{text}\nWrote {path}. Use it with --hardware {path}.")


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(inner) for key, inner in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value

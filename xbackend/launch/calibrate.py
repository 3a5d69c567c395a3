"""`xb plan --calibrate`: benchmark this machine's devices, and write a hardware file that the planner can use."""

from pathlib import Path

import tomlkit

from xbackend.errors import InputError
from xbackend.hardware.table import detect_hardware
from xbackend.job.toml_writing import to_inline_toml
from xbackend.launch.environment import apply_environment
from xbackend.launch.machine import available_devices, preload_worker_modules
from xbackend.launch.workers import run_workers
from xbackend.spec.backend import BackendSpec, Request
from xbackend.spec.intents import Intents

_WORKER = "xbackend.planner.calibration:measure"
_TIMEOUT_SECONDS = 600
#: The number of ranks to benchmark on a machine without accelerators. Measuring communication takes at least two.
_RANKS_ON_A_CPU = 2


def write_calibration(path: Path, spec: BackendSpec, devices: int | None) -> None:
    """Benchmark the platform `spec` on `devices` devices (default: all), and write the results to a new TOML file.

    The file has one table, which is named after the file. For example, `lab.toml` describes the hardware `lab`.
    """
    if path.suffix != ".toml" or path.exists() or not path.parent.is_dir():
        raise InputError(f"--calibrate {path}: name a new file that ends in .toml, in a folder that exists.")

    apply_environment(spec, Request(Intents()))
    preload_worker_modules(spec, emulate=False, objects=[_WORKER])
    ranks = devices or available_devices(spec, Intents(), emulate=False, rank_info=None) or _RANKS_ON_A_CPU
    row = run_workers(ranks, _WORKER, spec.name, timeout=_TIMEOUT_SECONDS)[0]

    # If the device is in the built-in table, `like` makes the new row inherit the values that were not measured.
    known = detect_hardware(spec)
    if known:
        row = {"like": known.name, "matches": known.matches} | row

    text = tomlkit.dumps({path.stem: {key: to_inline_toml(_round_floats(value)) for key, value in row.items()}})
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. These are the results:\n{text}") from None
    print(f"{text}\nWrote {path}. Use it with --hardware {path}.")


def _round_floats(value: object) -> object:
    """Round a float, or each float in a nested table, to three significant digits."""
    if isinstance(value, dict):
        return {key: _round_floats(inner) for key, inner in value.items()}
    if isinstance(value, float):
        return float(f"{value:.3g}")
    return value

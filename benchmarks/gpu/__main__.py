"""Run the checks for a machine with a GPU. The run goes on past a failure, and keeps one results file up to date."""

import argparse
import platform
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.gpu.parts import make_checks_by_part
from benchmarks.gpu.results import write_results
from benchmarks.gpu.runner import Check, Outcome, kill_descendants, run_checks

_LIST_GPUS_PROGRAM = "import torch; [print(torch.cuda.get_device_name(n)) for n in range(torch.cuda.device_count())]"
_MAX_DEVICES = 2
_INTERRUPTED_STATUS = 130


def _read_options() -> argparse.Namespace:
    parts = make_checks_by_part(devices=1, tiny=False)
    parser = argparse.ArgumentParser(prog="ci/gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}. Default: all")
    parser.add_argument("--results", type=Path, metavar="FILE", help="default: a new file in runs/gpu")
    parser.add_argument("--tiny", action="store_true", help="measure at toy size, only to show that it runs")
    options = parser.parse_intermixed_args()
    for part in options.parts:
        if part not in parts:
            parser.error(f"there is no part {part!r}. Choose from: {', '.join(parts)}")
    if options.results and options.results.is_dir():
        parser.error(f"--results names a file, but {options.results} is a folder")
    return options


def _gpu_names() -> list[str]:
    """Return each GPU's name. Another process asks for them, so that this one takes no memory on the GPUs."""
    result = subprocess.run([sys.executable, "-c", _LIST_GPUS_PROGRAM], capture_output=True, text=True)
    if result.returncode or not result.stdout:
        sys.exit(f"{result.stderr}ci/gpu needs a CUDA GPU, and the torch of {sys.executable} finds none.")
    return result.stdout.splitlines()


def _run_and_record(checks: list[Check], path: Path, machine: str) -> list[Outcome]:
    """Run the checks. As each one ends, print its status and write the results file at `path` anew."""
    outcomes = {check.name: Outcome(check) for check in checks}
    write_results(path, machine, outcomes.values())
    for outcome in run_checks(checks):
        outcomes[outcome.check.name] = outcome
        write_results(path, machine, outcomes.values())
        print(f"{outcome.status:9} {outcome.seconds:4.0f} s  {outcome.check.name}", flush=True)
    return list(outcomes.values())


def main() -> None:
    options = _read_options()
    gpus = _gpu_names()[:_MAX_DEVICES]
    parts = make_checks_by_part(devices=len(gpus), tiny=options.tiny)
    checks = []
    for part in dict.fromkeys(options.parts or parts):
        checks += parts[part]

    path = options.results or Path("runs/gpu", time.strftime("results-%Y%m%d-%H%M%S.md"))
    machine = f"{len(gpus)} x {gpus[0]}, torch {metadata.version('torch')}, Python {platform.python_version()}."
    if options.tiny:
        machine += " At toy size, so memory and speed mean nothing."
    print(f"{machine} Results go to {path.absolute()}", flush=True)

    # SIGTERM then raises KeyboardInterrupt too, so that the checks' processes are ended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        outcomes = _run_and_record(checks, path, machine)
    except KeyboardInterrupt:
        print(f"Stopped. {path} has the checks that had ended.")
        sys.exit(_INTERRUPTED_STATUS)
    except OSError as error:
        sys.exit(f"ci/gpu: {error}")
    finally:
        kill_descendants(psutil.Process())

    counts = Counter(outcome.status for outcome in outcomes)
    print(", ".join(f"{count} {status}" for status, count in counts.items()))
    if counts["failed"] or counts["timed out"]:
        sys.exit(1)


if __name__ == "__main__":
    main()

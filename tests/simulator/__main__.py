"""Runs a command on a machine with simulated devices: python -m tests.simulator cuda xb train --platform cuda"""

import argparse
import os
import re
import sys

from tests.simulator.build import Unavailable
from tests.simulator.machine import DEVICE_TYPES, device_variables


def parse_arguments():
    """Return the command line's options. Bad ones end the process with a usage message."""
    parser = argparse.ArgumentParser(prog="python -m tests.simulator", description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("platform", choices=DEVICE_TYPES)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()

    if not options.command:
        parser.error("give the command to run")
    if options.command[0].startswith("-"):
        parser.error(f"{options.command[0]} is no command. Options go before the platform")
    if options.devices < 0:
        parser.error("--devices must not be negative")
    if not re.fullmatch(r"\d+\.\d+", os.environ.get("SIMULATED_CAPABILITY", "9.0")):
        parser.error("SIMULATED_CAPABILITY must be like 8.0")
    return options


def main():
    """Replace this process with the given command, in an environment that has the simulated devices."""
    options = parse_arguments()
    try:
        variables = device_variables(options.platform, options.devices)
    except Unavailable as reason:
        sys.exit(str(reason))

    if os.environ.get("PYTHONPATH"):
        variables["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    variables["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

    try:
        os.execvpe(options.command[0], options.command, os.environ | variables)
    except OSError as error:
        sys.exit(f"cannot run {options.command[0]}: {error.strerror}")


main()

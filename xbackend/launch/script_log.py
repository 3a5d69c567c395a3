"""`python -m xbackend.launch.script_log [NAME...]`: the filter in front of a rendered script's log.

Launchers and libraries print what they like, and the log lies in the run's folder, which holds no value of `[env]`
but those of the platforms' own variables, which the arguments name. Every script waits for it, so it imports little.
"""

import contextlib
import os
import sys
import tomllib

from xbackend.secrets import HIDDEN, long_enough, secret_values

_CHUNK_BYTES = 1 << 16
#: Output without a line's end is passed on at this length.
_LONGEST_LINE_BYTES = 1 << 20


def hidden_values(recorded_names: list[str]) -> list[str]:
    """The shell's secrets, the script's `[env]` but for `recorded_names`, and each `--set env.NAME=VALUE`."""
    values = secret_values(os.environ)
    with contextlib.suppress(tomllib.TOMLDecodeError):  # The workers report it.
        variables = tomllib.loads(os.environ["XB_JOB"]).get("env", {})
        values += [str(value) for name, value in variables.items() if name not in recorded_names]
    for name, assignment in os.environ.items():
        if name.startswith("XB_JOB_SET"):
            values.append(assignment.partition("=")[2].strip("\"' "))
    return values


def copy_masked(values: list[str]) -> None:
    """From standard input to standard output, by whole lines, so that no value is cut in two."""
    lines = long_enough(line for value in values for line in value.splitlines())
    sought = sorted(set(map(os.fsencode, lines)), key=len, reverse=True)
    pending = b""
    while True:
        chunk = os.read(sys.stdin.fileno(), _CHUNK_BYTES)
        pending += chunk
        end = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        if not chunk or len(pending) > _LONGEST_LINE_BYTES:
            end = len(pending)
        text = pending[:end]
        pending = pending[end:]
        for value in sought:
            text = text.replace(value, HIDDEN.encode())
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()
        if not chunk:
            return


if __name__ == "__main__":
    copy_masked(hidden_values(sys.argv[1:]))

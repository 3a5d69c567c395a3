"""`python -m xbackend.launch.script_log [NAME...]`: a stdin-to-stdout filter that masks secrets in a log.

A script that `xb render` wrote pipes its output through this filter. Launchers and libraries may print any variable,
but the log is stored in the run's folder, which must not contain values of the job's `[env]`. The exceptions are
platform settings such as `NCCL_DEBUG`, whose names are the arguments. The script exports the job's TOML in `XB_JOB`.

Every script waits for this module to start, so it imports little.
"""

import contextlib
import os
import sys
import tomllib

from xbackend.secrets import HIDDEN, drop_short_values, list_secret_values

_CHUNK_BYTES = 1 << 16
#: Output that has no line break is passed on once it is this long.
_MAX_LINE_BYTES = 1 << 20


def find_values_to_hide(recorded_names: list[str]) -> list[str]:
    """Return the shell's secrets, and the values of the job's `[env]` and of `--set env.NAME=VALUE`.

    The variables of `[env]` that are in `recorded_names` are left out.
    """
    values = list_secret_values(os.environ)

    with contextlib.suppress(tomllib.TOMLDecodeError):  # The workers report a job that is not valid TOML.
        job = tomllib.loads(os.environ["XB_JOB"])
        for name, value in job.get("env", {}).items():
            if name not in recorded_names:
                values.append(str(value))

    # The script keeps each `--set env.NAME=VALUE` off the command line, in a variable of its own.
    for name, assignment in os.environ.items():
        if name.startswith("XB_JOB_SET"):
            _, _, value = assignment.partition("=")
            values.append(value.strip("\"' "))
    return values


def copy_masked(values: list[str]) -> None:
    """Copy standard input to standard output with `values` masked, in whole lines so that no value is cut in two."""
    patterns = _byte_patterns(values)
    pending = b""
    while True:
        chunk = os.read(sys.stdin.fileno(), _CHUNK_BYTES)
        is_at_end = not chunk
        pending += chunk

        if is_at_end or len(pending) > _MAX_LINE_BYTES:
            ready_bytes = len(pending)
        else:
            ready_bytes = max(pending.rfind(b"\n"), pending.rfind(b"\r")) + 1
        output = pending[:ready_bytes]
        pending = pending[ready_bytes:]

        for pattern in patterns:
            output = output.replace(pattern, HIDDEN.encode())
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

        if is_at_end:
            return


def _byte_patterns(values: list[str]) -> list[bytes]:
    """Return each line of the values that is long enough to mask. The longest is first, as it may contain another."""
    lines = []
    for value in values:
        lines += value.splitlines()
    patterns = {os.fsencode(line) for line in drop_short_values(lines)}
    return sorted(patterns, key=len, reverse=True)


if __name__ == "__main__":
    copy_masked(find_values_to_hide(recorded_names=sys.argv[1:]))

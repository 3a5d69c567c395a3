"""Messages for the user. They go to standard error, which leaves standard output to results."""

import os
import sys


def note(text: str) -> None:
    """Say something once per machine: of the workers that a launcher started there, only the first speaks."""
    local_rank = os.environ.get("LOCAL_RANK") or (os.environ.get("DEVICE_ID") if "MS_ROLE" in os.environ else None)
    if local_rank in (None, "0"):
        print(f"xb: {text}", file=sys.stderr, flush=True)


def error(text: str) -> None:
    print(f"xb: error: {text}", file=sys.stderr, flush=True)

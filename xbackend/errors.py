"""The errors that a user sees as one message, without a traceback, and the suggestions that end such messages."""

import difflib
from collections.abc import Iterable

#: A shell reports a command that a signal ended with this status plus the signal's number.
_SIGNAL_STATUS_BASE = 128


class InputError(Exception):
    """A job, option or file is wrong. The message names the location, the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that had started could not finish. Exit status 1."""


class RankError(RunError):
    """A rank died, stalled or raised an unexpected exception. A restart may help."""


class OutOfMemory(RunError):
    """A rank ran out of memory. A restart would not help, but the planner may find a layout that fits."""


class Interrupted(BaseException):
    """A signal ended the command. The exit status is 128 plus the signal's number, as in a shell."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.status = _SIGNAL_STATUS_BASE + number


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the option in `known` that is nearest to `word`, or all of them if none is near."""
    options = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    if nearest:
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(options)}."


def suggest_negative_exponent(number: float) -> str:
    """Suggest that an exponent lacks its minus sign: 1e4 gives "Did you mean 1e-4?". Below 10, return ""."""
    if number < 10:
        return ""
    mantissa, _, exponent = f"{number:e}".partition("e")
    return f"Did you mean {float(mantissa):g}e-{int(exponent)}?"

"""The errors that a user sees as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A job, option or file is wrong. The message names the place, the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that had started could not finish. Exit status 1."""


class RankError(RunError):
    """A rank died, stalled or met something unforeseen. A restart may help."""


class OutOfMemory(RunError):
    """A restart would not help, but the planner may."""


class Interrupted(BaseException):
    """A signal ended the command. The exit status is 128 and the signal's number, as a shell would give it."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.status = 128 + number


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them when none is near."""
    options = sorted(known)
    near = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(options)}."


def suggest_negative_exponent(number: float) -> str:
    """Return "Did you mean 1e-4?" for 1e4, or nothing for a number that cannot have lost its exponent's minus sign."""
    if number < 10:
        return ""
    mantissa, _, exponent = f"{number:e}".partition("e")
    return f"Did you mean {float(mantissa):g}e-{int(exponent)}?"

"""The errors that a user sees as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """A job, option or file is wrong. The message names the place, the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run that had started could not finish. Exit status 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of `known`, or all of them when none is near."""
    options = sorted(known)
    near = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean {near[0]}?" if near else f"Choose from: {', '.join(options)}."

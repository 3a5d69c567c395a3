"""The sizes beyond which the reader refuses a script. docs/shell-reader.md states each limit."""

from xbackend.errors import InputError
from xbackend.job.findings import Place

MAX_BYTES = 1_000_000
MAX_NESTING = 40
MAX_ROUNDS = 1000
MAX_CHARACTERS = 200_000
MAX_STEPS = 100_000
MAX_BRACES = 8
MAX_UNPARSED_LINES = 50
#: What a longer pattern or regular expression matches is unknown.
MAX_PATTERN_LENGTH = 2000


def limit_error(place: Place, what: str) -> InputError:
    """Return the error for a script that has `what`, such as a loop of too many rounds."""
    return InputError(f"{place}: the script is beyond what can be read: {what}. Move the launch to a simpler one.")


class Budget:
    """Counts the work of reading one script, in steps. A step takes about as long as a command or a word."""

    def __init__(self) -> None:
        self._spent = 0.0

    def spend(self, steps: float, place: Place) -> None:
        """Count some steps. Raises InputError once there have been too many."""
        self._spent += steps
        if self._spent > MAX_STEPS:
            raise limit_error(place, f"more than {MAX_STEPS:,} commands and expansions")


def check_length(characters: int, place: Place) -> None:
    """Raise InputError if a word or an output of this length is too long."""
    if characters > MAX_CHARACTERS:
        raise limit_error(place, f"a word or an output has more than {MAX_CHARACTERS:,} characters")

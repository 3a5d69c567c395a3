"""What the reader refuses beyond. docs/shell-reader.md states each limit."""

from xbackend.errors import InputError
from xbackend.job.findings import Place

MOST_BYTES = 1_000_000
MOST_NESTING = 40
MOST_ROUNDS = 1000
MOST_CHARACTERS = 200_000
MOST_STEPS = 100_000
MOST_BRACES = 8
MOST_UNPARSED_LINES = 50
#: What a longer pattern or regular expression matches is unknown.
LONGEST_PATTERN = 2000


def beyond(place: Place, what: str) -> InputError:
    return InputError(f"{place}: the script is beyond what can be read: {what}. Move the launch to a simpler one.")


class Budget:
    """The steps that reading one script may take. A step is about a command or a word."""

    def __init__(self) -> None:
        self._spent = 0.0

    def spend(self, steps: float, place: Place) -> None:
        self._spent += steps
        if self._spent > MOST_STEPS:
            raise beyond(place, f"more than {MOST_STEPS:,} commands and expansions")


def check_length(characters: int, place: Place) -> None:
    if characters > MOST_CHARACTERS:
        raise beyond(place, f"a word or an output has more than {MOST_CHARACTERS:,} characters")

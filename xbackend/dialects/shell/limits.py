"""Size limits that keep a huge or endless script from exhausting the shell reader's time or memory.

Exceeding a limit raises InputError, unless its comment says otherwise. docs/shell-reader.md lists the limits for users.
"""

from xbackend.errors import InputError
from xbackend.job.findings import SourceLocation

#: The largest size of a script, or of a file that it refers to.
MAX_SCRIPT_BYTES = 1_000_000
#: The deepest nesting of blocks, quotes, substitutions, function calls and sourced files. A pattern or an arithmetic
#: expression that nests more deeply has an unknown result.
MAX_NESTING = 40
#: The most iterations of one loop.
MAX_ITERATIONS = 1000
#: The most characters in one expanded word, in a command's output, or in a file that the script writes.
MAX_TEXT_LENGTH = 200_000
#: The most work for one script, in the steps that `Budget` counts.
MAX_STEPS = 100_000
#: The most brace expansions in one word. `{a,b}{1..3}` has two.
MAX_BRACE_EXPANSIONS = 8
#: The most lines that may fail to parse before the file is rejected as not being bash.
MAX_UNPARSED_LINES = 50
#: The most characters in a glob pattern or a regular expression. A longer one has an unknown result.
MAX_PATTERN_LENGTH = 2000
#: The most file names that one glob pattern may match. A pattern with more matches has an unknown result.
MAX_GLOB_MATCHES = 1000


def make_limit_error(location: SourceLocation, what: str) -> InputError:
    """Return the error for an exceeded limit. `what` describes the excess, as in "more than 40 levels of nesting"."""
    return InputError(f"{location}: the script is too complex to read: {what}. Move the launch to a simpler script.")


class Budget:
    """Counts the work of reading one script. One step is about the time to process one command or one word."""

    def __init__(self) -> None:
        self._spent = 0.0

    def spend(self, steps: float, location: SourceLocation) -> None:
        """Add `steps` to the total. Raises InputError, pointing at `location`, once the total exceeds MAX_STEPS."""
        self._spent += steps
        if self._spent > MAX_STEPS:
            raise make_limit_error(location, f"more than {MAX_STEPS:,} commands and expansions")


def check_length(characters: int, location: SourceLocation) -> None:
    """Raise InputError if a word or an output with this many characters exceeds MAX_TEXT_LENGTH."""
    if characters > MAX_TEXT_LENGTH:
        raise make_limit_error(location, f"a word or an output has more than {MAX_TEXT_LENGTH:,} characters")

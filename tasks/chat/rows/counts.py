"""Counts what became of the rows of one file. The field names are keys in the output of `xb check --json`."""

from dataclasses import dataclass, field
from typing import Any

from xbackend.data.tokenizing import FileCounts

#: The names of what can happen to a row, which are keys of `RowCounts.events`.
CUT = "cut"
DROPPED = "dropped"
EMPTY_ANSWER = "empty_answer"
NO_LABELS = "no_labels"
SAME_ANSWERS = "same_answers"
LOST_REASONING = "lost_reasoning"
EMPTY_QUESTION = "empty_question"
TURNS_AS_TEXT = "turns_as_text"
#: This is followed by a special token of the template that a message's own text has.
SPECIAL_TOKEN_PREFIX = "special_token: "
#: This is followed by what the template leaves out, such as "a system turn".
OMITTED_PREFIX = "omitted: "

#: An event keeps this many lines of each file, so that memory does not grow with the rows.
_MAX_LINES = 1000


@dataclass
class EventCount:
    """The rows of one file to which one thing has happened."""

    rows: int = 0
    #: The lines of the first of them.
    lines: list[int] = field(default_factory=list)


@dataclass
class RowCounts(FileCounts):
    """`documents` and `tokens` count the rows that are kept, and their tokens after truncation."""

    #: All the rows of the file, including those that are left out.
    rows: int = 0
    labels: int = 0
    #: The `data.seq_len` at which no row would be cut.
    longest: int = 0
    highest_token: int = 0
    turns_without_reasoning: int = 0
    events: dict[str, EventCount] = field(default_factory=dict)
    #: The columns, and the keys of turns, that have values and are not read.
    unread: list[str] = field(default_factory=list)
    #: The parts of a row, such as "system", for which the file has a column.
    parts: list[str] = field(default_factory=list)

    def record_event(self, name: str, line: int) -> None:
        event = self.events.setdefault(name, EventCount())
        event.rows += 1
        if len(event.lines) < _MAX_LINES:
            event.lines.append(line)


def parse_row_counts(record: dict[str, Any]) -> RowCounts:
    """Return the counts that `dataclasses.asdict` made `record` from."""
    events = {name: EventCount(**event) for name, event in record["events"].items()}
    return RowCounts(**{**record, "events": events})

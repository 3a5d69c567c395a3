"""Parsing a metrics file, which has one JSON object per line, into one column per metric."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from xbackend.errors import InputError
from xbackend.files.text import decode, make_decode_error

#: The metrics that `xb compare` compares, with their names in its report. Each must be a number or null.
COMPARED_METRICS = {
    "loss": "loss",
    "eval_loss": "validation loss",
    "test_loss": "test loss",
    "grad_norm": "gradient norm",
}
#: Steps are stored as floats, which hold every integer below this limit exactly.
_STEP_LIMIT = 2**53
_NOT_A_RECORD = 'expected an object like {"step": 1, "loss": 2.5}'


@dataclass(frozen=True)
class Column:
    """Every value that was logged for one metric, in no particular order. The three arrays have the same length."""

    steps: NDArray[np.float64]
    line_numbers: NDArray[np.float64]
    #: A null is NaN.
    values: NDArray[np.float64]


class MetricsLog:
    """The numbers in a metrics file.

    A log can have a million lines, so they are kept in flat arrays of floats: one array for each set of keys that
    occurs. A line adds one row to its array, which consists of the line's values and then its line number.
    """

    def __init__(self, *, forgiving: bool) -> None:
        """If `forgiving`, damaged lines are recorded and skipped. Otherwise reading stops at the first one."""
        self._forgiving = forgiving
        self._rows_by_keys: defaultdict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
        #: The numbers of the lines that could not be read, and what is wrong with the first of them.
        self.damaged_lines: list[int] = []
        self.first_problem: str | None = None
        #: The numbers of the lines whose gradient norm is null, which is how a skipped update is logged.
        self.skipped_update_lines: list[int] = []

    @property
    def has_rows(self) -> bool:
        return bool(self._rows_by_keys)

    def read(self, file: Path) -> None:
        """Add the lines of `file` to the log."""
        with file.open("rb") as raw_lines:
            for line_number, line in enumerate(self._decode_lines(raw_lines, file), start=1):
                problem = self._add_line(line, line_number)
                if problem is None:
                    continue

                if not self.damaged_lines:
                    self.first_problem = problem
                self.damaged_lines.append(line_number)
                if not self._forgiving:
                    return

    def _decode_lines(self, raw_lines: Iterable[bytes], file: Path) -> Iterator[str]:
        """Decode each line by itself, since a crash can leave garbage in one of them."""
        for line_number, raw_line in enumerate(raw_lines, start=1):
            try:
                yield decode(raw_line, file)
            except InputError:
                if not self._forgiving:
                    raise make_decode_error(f"{file}:{line_number}", "utf-8", has_key=False) from None
                # This is not a record, so the line is counted as damaged.
                yield "null\n"

    def _add_line(self, line: str, line_number: int) -> str | None:
        """Store the line's numbers as a row. Returns what is wrong with the line, or None if nothing is."""
        try:
            record = from_json(line)
        except ValueError:
            if not line.strip() or self._is_unfinished_last_line(line):
                return None
            return _NOT_A_RECORD

        if not isinstance(record, dict):
            return _NOT_A_RECORD
        step = record.get("step")
        # `isinstance` would let a boolean through.
        if type(step) is not int or abs(step) >= _STEP_LIMIT:
            return _NOT_A_RECORD

        try:
            row = array("d", [*record.values(), line_number])
        except (TypeError, OverflowError):
            return self._add_mixed_record(record, line_number)
        self._rows_by_keys[tuple(record)].extend(row)
        return None

    def _is_unfinished_last_line(self, line: str) -> bool:
        """Return whether an unparsable line is one that a running or killed job has not finished writing."""
        if line.endswith("\n"):
            return False
        if self.has_rows:
            return True
        return self._forgiving and line.startswith("{")

    def _add_mixed_record(self, record: dict[str, object], line_number: int) -> str | None:
        """Store the numbers of a record that also has nulls, text or huge integers. Returns a problem, or None."""
        numbers = {}
        for key, value in record.items():
            number = _to_float(value)
            if number is not None:
                numbers[key] = number

        for key in COMPARED_METRICS:
            if key in record and key not in numbers:
                return f"{key} is {record[key]!r}, but must be a number"

        if "grad_norm" in record and record["grad_norm"] is None:
            self.skipped_update_lines.append(line_number)
        self._rows_by_keys[tuple(numbers)].extend([*numbers.values(), line_number])
        return None

    def columns(self) -> Iterator[tuple[str, Column]]:
        """Yield each metric's name with its column. `step` counts as a metric too."""
        parts_by_metric: defaultdict[str, list[Column]] = defaultdict(list)
        for keys, flat_rows in self._rows_by_keys.items():
            table = np.frombuffer(flat_rows).reshape(-1, len(keys) + 1)
            steps = table[:, keys.index("step")]
            line_numbers = table[:, -1]
            for index, metric in enumerate(keys):
                parts_by_metric[metric].append(Column(steps, line_numbers, table[:, index]))

        for metric, parts in parts_by_metric.items():
            column = Column(
                steps=np.concatenate([part.steps for part in parts]),
                line_numbers=np.concatenate([part.line_numbers for part in parts]),
                values=np.concatenate([part.values for part in parts]),
            )
            yield metric, column


def _to_float(value: object) -> float | None:
    """Return a JSON value as a float: NaN for null, infinity for a huge integer, and None if it is not a number."""
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        return None

    try:
        return float(value)
    except OverflowError:
        return math.inf

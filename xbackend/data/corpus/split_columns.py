"""Rejects data files in which a column assigns some rows to training and others to validation or test.

A file is always used whole, for one split, so such a file would leak held-out rows into training. Three kinds of
column are recognized:

- A column named like `split`, `subset` or `fold`, whose values mention splits: `train`, `dev_matched`.
- A boolean flag column, such as `is_train` or `in_val`.
- A column of any other name, if each of its values is exactly the name of a split, or a word such as `not_set`.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_flags import parse_flag_column, split_by_flag
from xbackend.data.split_names import TRAIN, rules_out_split_column, split_mentioned_in, split_of_cell
from xbackend.errors import InputError
from xbackend.messages import note

#: Matches column names such as `split`, `dataset_split`, `subset` and `fold_name`.
_SPLIT_NAME_COLUMN = re.compile(r"(data(set)?[-_ ]?)?(split|set|subset|partition|fold|usage)([-_ ]?(name|type))?", re.I)
#: Matches `is_test` and `is_eval`. In a corpus of code these may mark unit tests, so they only cause a warning.
_AMBIGUOUS_FLAG_COLUMN = re.compile(r"(.*\.)?is[-_ ]?(test|testing|eval)", re.I)


@dataclass(frozen=True)
class ColumnValue:
    """One cell of a table or one field of a JSON record, converted to text."""

    #: A nested column has dots in its name, as in `meta.split`.
    column: str
    #: The value is never empty, since the readers skip empty cells.
    value: str

    @property
    def rules_out_column(self) -> bool:
        """Whether this value proves that its column does not assign splits, so that readers can skip the rest of it.

        For example, `sports` rules out a column `topic`. No value rules out a column that is named like `split`.
        """
        return not is_split_column(self.column) and rules_out_split_column(self.value)


@functools.lru_cache
def is_split_column(name: str) -> bool:
    """Whether the name is that of a split column or a flag column, such as `Split`, `meta.subset` or `is_train`."""
    own_name = name.rpartition(".")[2]
    return bool(_SPLIT_NAME_COLUMN.fullmatch(own_name) or parse_flag_column(own_name))


def require_one_split(values_by_file: Mapping[Path, Iterable[ColumnValue]]) -> None:
    """Raise InputError if a column contains both training and held-out rows.

    Columns of the same name are checked across all the files together. A column such as `is_test` only causes a
    warning.

    Args:
        values_by_file: The non-empty values in each file. The files must all have been assigned to the same split.
            Repeated values may be omitted, and so may those that follow a value that rules out its column.
    """
    for column, path in _find_mixed_columns(values_by_file).items():
        if _AMBIGUOUS_FLAG_COLUMN.fullmatch(column):
            note(
                f"{path}: the column {column!r} is true in some rows, which are trained on too. If it marks held-out "
                "rows, write files that are named for each split"
            )
        else:
            raise InputError(
                f"{path}: the column {column!r} contains both training and held-out rows. Write files that are "
                "named for each split, or set data.named_splits = false to train on every row."
            )


def _find_mixed_columns(values_by_file: Mapping[Path, Iterable[ColumnValue]]) -> dict[str, Path]:
    """Return the columns with both training and held-out rows, each with the first file that has a held-out row.

    A column `split` with the values `train`, `test` and `extra` is returned. A column `vehicle` with `train`, `test`
    and `bus` is not, since `bus` rules it out.
    """
    first_held_out_file: dict[str, Path] = {}
    columns_with_training_rows = set()
    ruled_out = set()
    for path, cells in values_by_file.items():
        for cell in cells:
            split = _parse_split(cell)
            if split == TRAIN:
                columns_with_training_rows.add(cell.column)
            elif split is not None:
                first_held_out_file.setdefault(cell.column, path)
            elif cell.rules_out_column:
                ruled_out.add(cell.column)

    candidates = columns_with_training_rows - ruled_out
    return {column: path for column, path in first_held_out_file.items() if column in candidates}


@functools.lru_cache
def _parse_split(cell: ColumnValue) -> str | None:
    """Return the split that a cell assigns its row to, or None. Rows that a flag holds out count as test rows."""
    if not is_split_column(cell.column):
        return split_of_cell(cell.value)

    if parse_flag_column(cell.column):
        return split_by_flag(cell.column, cell.value)
    return split_mentioned_in(cell.value)

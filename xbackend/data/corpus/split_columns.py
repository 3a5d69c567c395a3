"""Columns that give the rows of a file to different splits: `split`, `is_train`, or any whose values all name one."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_flags import flagged_split, split_by_flag
from xbackend.data.split_names import TRAIN, is_column_of_splits, split_mentioned_in, split_of_cell
from xbackend.errors import InputError
from xbackend.messages import note

#: The values of such a column are the names of splits.
_NAMING_COLUMN = re.compile(r"(data(set)?[-_ ]?)?(split|set|subset|partition|fold|usage)([-_ ]?(name|type))?", re.I)
#: In a corpus of code, such a flag marks unit tests or evaluation scripts.
_DOUBTFUL_FLAG_COLUMN = re.compile(r"(.*\.)?is[-_ ]?(test|testing|eval)", re.I)


@dataclass(frozen=True)
class Label:
    """A value in a column of a file, as text."""

    #: A nested column has dots in its name, as in `meta.split`.
    column: str
    #: The value is never empty, since empty cells give no label.
    value: str

    @property
    def rules_out_column(self) -> bool:
        """Whether this value shows that its column gives no splits, so that the rest of it need not be read."""
        return not is_split_column(self.column) and split_of_cell(self.value) is None


@functools.lru_cache
def is_split_column(name: str) -> bool:
    """Whether a column of this name, at any depth and in any case, may say which split a row belongs to."""
    own_name = name.rpartition(".")[2]
    return bool(_NAMING_COLUMN.fullmatch(own_name) or flagged_split(own_name))


def require_one_split(labels_by_file: Mapping[Path, Iterable[Label]]) -> None:
    """Raise InputError if one column has both training and held-out labels, since the files are used whole.

    A column whose name does not speak of splits counts only if all of its values do.
    """
    # One value is kept for each split that a column has, and one for all that name no split.
    examples_by_column: dict[str, dict[str | None, str]] = defaultdict(dict)
    first_file_holding_out: dict[str, Path] = {}
    for path, labels in labels_by_file.items():
        for label in labels:
            split = _split_of(label)
            examples_by_column[label.column].setdefault(split, label.value)
            if split not in (None, TRAIN):
                first_file_holding_out.setdefault(label.column, path)

    for column, path in first_file_holding_out.items():
        examples = examples_by_column[column]
        is_mixed = TRAIN in examples if is_split_column(column) else is_column_of_splits(examples.values())
        if is_mixed and _DOUBTFUL_FLAG_COLUMN.fullmatch(column):
            note(
                f"{path}: the column {column!r} is true in some rows, which are trained on too. If it marks held-out "
                "rows, write files that are named for each split"
            )
        elif is_mixed:
            raise InputError(
                f"{path}: the column {column!r} holds rows out, and gives others to training. Write files that are "
                "named for each split, or set data.named_splits = false to train on every row."
            )


@functools.lru_cache
def _split_of(label: Label) -> str | None:
    """Return the split that a label stands for, if any. A flag that holds a row out counts as the test split."""
    if not is_split_column(label.column):
        return split_of_cell(label.value)

    if flagged_split(label.column):
        return split_by_flag(label.column, label.value)
    return split_mentioned_in(label.value)

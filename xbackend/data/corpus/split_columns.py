"""Columns such as `split` or `is_train`, which give the rows of a file to different splits."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.split_names import TEST, TRAIN, split_named
from xbackend.errors import InputError

#: The values of such a column are the names of splits.
_NAMING_COLUMN = re.compile(r"(data(set)?[-_ ]?)?(split|set|subset|partition|fold|usage)([-_ ]?(name|type))?", re.I)
#: The values of such a column are true or false. `is_valid` is missing because it usually means "well formed".
_FLAG_COLUMN = re.compile(r"is[-_ ]?(?P<split>train|training|test|val|validation|eval|h[eo]ld[-_ ]?out)", re.I)
_FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


@dataclass(frozen=True)
class Label:
    """A value in a column of a file, as text."""

    #: A nested column has dots in its name, as in `meta.split`.
    column: str
    value: str


@functools.lru_cache
def is_split_column(name: str) -> bool:
    """Whether a column of this name, at any depth and in any case, may say which split a row belongs to."""
    own_name = name.rpartition(".")[2]
    return bool(_NAMING_COLUMN.fullmatch(own_name) or _FLAG_COLUMN.fullmatch(own_name))


def require_one_split(labels_by_file: Mapping[Path, Iterable[Label]]) -> None:
    """Raise InputError if one column has both training and held-out labels, since the files are used whole."""
    training_columns = set()
    first_file_holding_out: dict[str, Path] = {}
    for path, labels in labels_by_file.items():
        for label in labels:
            split = _split_of(label)
            if split == TRAIN:
                training_columns.add(label.column)
            elif split is not None:
                first_file_holding_out.setdefault(label.column, path)

            if label.column in training_columns and label.column in first_file_holding_out:
                raise InputError(
                    f"{first_file_holding_out[label.column]}: the column {label.column!r} holds rows out, and gives "
                    "others to training. Write files that are named for each split, or set data.named_splits = false "
                    "to train on every row."
                )


@functools.lru_cache
def _split_of(label: Label) -> str | None:
    """Return the split that a label stands for, if any. A flag that holds a row out counts as the test split."""
    flag = _FLAG_COLUMN.fullmatch(label.column.rpartition(".")[2])
    if flag is None:
        return split_named(label.value)

    is_set = _FLAG_VALUES.get(label.value.lower())
    if is_set is None:
        return None
    flags_training = split_named(flag["split"].lower()) == TRAIN
    return TRAIN if is_set == flags_training else TEST

"""Reading columns of truth values, such as `is_train`, that give rows to a split."""

import functools
import re

from xbackend.data.split_names import TEST, TRAIN, split_named_exactly

#: `is_valid` is missing because it usually means "well formed", and a bare `train` because it may be a class.
_FLAG_COLUMN = re.compile(
    r"(?:is|in|for)[-_ ]?(?P<split>train|training|test|testing|val|validation|eval|h[eo]ld[-_ ]?out)"
    r"(?:[-_ ]?(?:set|split|image|img))?",
    re.IGNORECASE,
)
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


@functools.lru_cache(maxsize=1024)
def flagged_split(column: str) -> str | None:
    """Return the split that a column such as `is_train` or `meta.is_val` flags, or None for any other column."""
    flag = _FLAG_COLUMN.fullmatch(column.rpartition(".")[2])
    if flag is None:
        return None
    return split_named_exactly(flag["split"].lower())


def split_by_flag(column: str, value: object) -> str | None:
    """Return TRAIN, or TEST for a row that the flag holds out. Return None if the column or the value is no flag."""
    split = flagged_split(column)
    if split is None:
        return None

    is_set = read_truth_value(value)
    if is_set is None:
        return None
    flags_training = split == TRAIN
    return TRAIN if is_set == flags_training else TEST


def read_truth_value(value: object) -> bool | None:
    """Return what a word such as `yes`, or 0 or 1 in any spelling, stands for, and None for any other value."""
    text = str(value).lower()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _TRUTH_WORDS.get(text)
    return bool(number) if number in (0, 1) else None

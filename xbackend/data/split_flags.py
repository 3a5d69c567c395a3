"""Interprets boolean columns, such as `is_train` or `in_val`, that assign the rows of a table to splits.

The text corpus reader and the media reader share these rules.
"""

import functools
import re

from xbackend.data.split_names import TEST, TRAIN, split_named_exactly

#: Matches `is_train`, `in_val_set` and `forTest`. It does not match `is_valid`, which usually means "well formed", or a
#: bare `train`, which may be a class label.
_FLAG_COLUMN = re.compile(
    r"(?:is|in|for)[-_ ]?(?P<split>train|training|test|testing|val|validation|eval|h[eo]ld[-_ ]?out)"
    r"(?:[-_ ]?(?:set|split|image|img))?",
    re.IGNORECASE,
)
_TRUTH_WORDS = {"true": True, "yes": True, "false": False, "no": False}


@functools.lru_cache(maxsize=1024)
def parse_flag_column(column: str) -> str | None:
    """Return the split that a column such as `is_train` or `meta.is_val` flags, or None for any other column."""
    flag = _FLAG_COLUMN.fullmatch(column.rpartition(".")[2])
    if flag is None:
        return None
    return split_named_exactly(flag["split"].lower())


def split_by_flag(column: str, value: object) -> str | None:
    """Return TRAIN or TEST for a row with `value` in the flag column `column`.

    `is_train=1` and `is_val=0` give TRAIN. `is_train=0` and `is_val=1` give TEST, which stands for any held-out split.
    The result is None if the column is not a flag, or the value is not a boolean.
    """
    split = parse_flag_column(column)
    if split is None:
        return None

    is_set = parse_boolean(value)
    if is_set is None:
        return None
    flags_training = split == TRAIN
    return TRAIN if is_set == flags_training else TEST


def parse_boolean(value: object) -> bool | None:
    """Parse `true`, `false`, `yes`, `no`, or a number equal to 0 or 1, such as `1.0`. Anything else gives None."""
    text = str(value).lower()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _TRUTH_WORDS.get(text)
    return bool(number) if number in (0, 1) else None

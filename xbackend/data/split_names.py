"""Recognizes the names of data splits in file names, folder names and table cells.

Examples are `test`, `valData`, `c4-train.00001`, `split=dev` and `测试集`. The text corpus reader and the media reader
share these rules.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

TRAIN = "training"
VALIDATION = "validation"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)

#: These include the split keywords of the `datasets` library, copied because that library is slow to import.
_TRAIN_WORDS = ("train", "training", "trn", "训练", "訓練", "学習", "훈련", "학습")
_VALIDATION_WORDS = (
    *("validation", "valid", "dev", "val", "heldout", "holdout", "testa", "newsdev", "minival"),
    *("验证", "驗證", "検証", "开发", "開發", "검증"),
)
_TEST_WORDS = (
    *("test", "testing", "eval", "evaluation", "tst", "testb", "newstest"),
    *("测试", "測試", "评估", "评测", "評估", "テスト", "評価", "테스트", "평가"),
)
_SPLIT_BY_WORD = {
    **dict.fromkeys(_TRAIN_WORDS, TRAIN),
    **dict.fromkeys(_VALIDATION_WORDS, VALIDATION),
    **dict.fromkeys(_TEST_WORDS, TEST),
}
#: These words add nothing to the name of a split, as in `test_set`, `test copy` or `valid-00001-of-00002`.
_FILLERS = (
    *("dataset", "data", "set", "split", "part", "shard", "of", "copy"),
    *("数据", "數據", "資料", "语料", "集", "副本", "用", "データ", "セット", "데이터", "셋"),
)

#: Longer words come first, so that `training` is not read as `train` followed by `ing`.
_KNOWN_WORDS = sorted([*_SPLIT_BY_WORD, *_FILLERS], key=len, reverse=True)
_KNOWN_WORD = re.compile("|".join(_KNOWN_WORDS))
_ONLY_KNOWN_WORDS = re.compile(f"(?:{_KNOWN_WORD.pattern})++")
#: Matches the known words of Chinese, Japanese and Korean, which need not be surrounded by spaces.
_UNSPACED_WORD = re.compile("|".join(word for word in _KNOWN_WORDS if not word.isascii()))
_CAMEL_CASE_BOUNDARY = re.compile("(?<=[a-z])(?=[A-Z])")
_HELD_OUT_AS_TWO_WORDS = re.compile(r"(h[eo]ld)[-_ ]out")
_LETTERS = re.compile(r"[^\W\d_]+")
#: A table cell with more characters than this is never treated as the name of a split.
_LONGEST_SPLIT_NAME = 24
#: Matches the values that mark a row as belonging to no split, such as Reuters-21578's `NOT-USED`.
_UNASSIGNED = re.compile(r"not[-_ ]?(used|set|assigned)|un(used|set|assigned|known)|none|null|nan|n/a", re.IGNORECASE)


@dataclass(frozen=True)
class ParsedName:
    """The words of a file or folder name, grouped by their role."""

    #: The split that the name mentions, or None if it mentions none, or mixes training with another (`trainval`).
    split: str | None
    #: The words that name a split.
    split_words: tuple[str, ...]
    #: The words that neither name a split nor are fillers, such as `wiki` in `wiki_test_set`.
    other_words: tuple[str, ...]
    #: Whether the name contains any letters. It is False for `2019`.
    has_words: bool


def parse_split_name(name: str) -> ParsedName:
    """Split a name into words, and find the split that it mentions. Validation together with test counts as test."""
    words = _split_into_words(name)
    split_words = tuple(word for word in words if word in _SPLIT_BY_WORD)
    other_words = tuple(word for word in words if word not in _SPLIT_BY_WORD and word not in _FILLERS)

    splits = {_SPLIT_BY_WORD[word] for word in split_words}
    split = None
    if len(splits) == 1:
        split = splits.pop()
    elif splits == {VALIDATION, TEST}:
        split = TEST
    return ParsedName(split, split_words, other_words, has_words=bool(words))


def split_mentioned_in(name: str) -> str | None:
    """Return the split that a name mentions among any other words, or None. `game-dev` mentions validation."""
    return parse_split_name(name).split


def split_named_exactly(name: str) -> str | None:
    """Return the split that a name consists of, or None. `dev_set` gives validation, and `game-dev` gives None."""
    parsed = parse_split_name(name)
    if parsed.other_words:
        return None
    return parsed.split


def split_of_cell(value: object) -> str | None:
    """Like `split_named_exactly`, for a table cell of any type. Long strings and non-strings give None."""
    if not isinstance(value, str) or len(value) > _LONGEST_SPLIT_NAME:
        return None
    return _cached_split_named_exactly(value)


_cached_split_named_exactly = functools.lru_cache(maxsize=1024)(split_named_exactly)


def is_unassigned(value: object) -> bool:
    """Whether a cell, such as `not_set`, marks its row as belonging to no split."""
    return isinstance(value, str) and _UNASSIGNED.fullmatch(value) is not None


def rules_out_split_column(value: object) -> bool:
    """Whether a non-empty cell proves that its column does not assign splits.

    `sports` does. The name of a split does not, and neither does a word for an unassigned row, such as `not_set`.
    """
    return split_of_cell(value) is None and not is_unassigned(value)


def is_column_of_splits(values: Iterable[object]) -> bool:
    """Whether a column assigns rows to splits, whatever the column is called.

    That is so if every value names a split, and both training and held-out ones occur. Empty cells do not count.
    """
    splits = set()
    for value in values:
        if value is None or value == "":
            continue
        split = split_of_cell(value)
        if split is None:
            return False
        splits.add(split)
    return TRAIN in splits and len(splits) > 1


def _split_into_words(name: str) -> list[str]:
    """Return the name's words in lower case, without digits and punctuation: `valData2` gives `["val", "data"]`."""
    spaced = _CAMEL_CASE_BOUNDARY.sub(" ", name).lower()
    spaced = _HELD_OUT_AS_TWO_WORDS.sub(r"\1out", spaced)
    spaced = _UNSPACED_WORD.sub(r" \g<0> ", spaced)

    words = []
    for letters in _LETTERS.findall(spaced):
        # `trainset` is two words, and `latest` is one.
        if _ONLY_KNOWN_WORDS.fullmatch(letters):
            words += _KNOWN_WORD.findall(letters)
        else:
            words.append(letters)
    return words

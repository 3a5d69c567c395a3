"""What a name says of a split: `test`, `valData`, `c4-train.00001`, `split=dev` or `测试集`."""

import re
from dataclasses import dataclass

TRAIN = "training"
VALIDATION = "validation"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)

#: Those of the `datasets` library are among them. They stand here since plain text needs no such library.
_WORDS_OF_SPLIT = {
    TRAIN: "train training trn 训练 訓練 学習 훈련 학습",
    VALIDATION: "validation valid dev val heldout holdout testa newsdev minival 验证 驗證 検証 开发 開發 검증",
    TEST: "test testing eval evaluation tst testb newstest 测试 測試 评估 评测 評估 テスト 評価 테스트 평가",
}
_SPLIT_OF_WORD = {word: split for split, words in _WORDS_OF_SPLIT.items() for word in words.split()}
#: These leave the name of a split as plain as it was, as in `test_set`, `test copy` or `valid-00001-of-00002`.
_FILLERS = (
    *("dataset", "data", "set", "split", "part", "shard", "of", "copy"),
    *("数据", "數據", "資料", "语料", "集", "副本", "用", "データ", "セット", "데이터", "셋"),
)
_KNOWN = sorted([*_SPLIT_OF_WORD, *_FILLERS], key=len, reverse=True)
_KNOWN_WORD = re.compile("|".join(_KNOWN))
_KNOWN_WORDS_ONLY = re.compile(f"(?:{_KNOWN_WORD.pattern})++")
#: Chinese and Japanese put nothing between words.
_UNSPACED_WORD = re.compile("|".join(word for word in _KNOWN if not word.isascii()))
_CAMEL_HUMP = re.compile("(?<=[a-z])(?=[A-Z])")
_HELD_OUT = re.compile(r"(h[eo]ld)[-_ ]out")
_LETTERS = re.compile(r"[^\W\d_]+")


@dataclass(frozen=True)
class Name:
    #: None if it speaks of no split, or of training and another.
    split: str | None
    split_words: tuple[str, ...]
    #: Those that are neither of a split nor fillers.
    other_words: tuple[str, ...]
    #: A number alone has none.
    has_words: bool


def read_name(name: str) -> Name:
    words = _words(name)
    split_words = tuple(word for word in words if word in _SPLIT_OF_WORD)
    other_words = tuple(word for word in words if word not in _SPLIT_OF_WORD and word not in _FILLERS)
    splits = {_SPLIT_OF_WORD[word] for word in split_words}
    if splits == {VALIDATION, TEST}:
        splits = {TEST}
    split = splits.pop() if len(splits) == 1 else None
    return Name(split, split_words, other_words, has_words=bool(words))


def split_named(name: str) -> str | None:
    """The split that a name speaks of, whatever else it says: `game-dev` speaks of validation."""
    return read_name(name).split


def plain_split(name: str) -> str | None:
    """The split that a name speaks of, if it says nothing else."""
    read = read_name(name)
    return None if read.other_words else read.split


def _words(name: str) -> list[str]:
    spaced = _CAMEL_HUMP.sub(" ", name).lower()
    spaced = _HELD_OUT.sub(r"\1out", spaced)
    spaced = _UNSPACED_WORD.sub(r" \g<0> ", spaced)
    words = []
    for word in _LETTERS.findall(spaced):
        # `trainset` is two words, and `latest` is one.
        words += _KNOWN_WORD.findall(word) if _KNOWN_WORDS_ONLY.fullmatch(word) else [word]
    return words

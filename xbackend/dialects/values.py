"""A value as another trainer's script or config states it, and its conversion to a type."""

import math
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xbackend.dialects.shell.values import Piece, Text
from xbackend.files.documents import parse_toml
from xbackend.job.findings import Place

_PLACEHOLDER = re.compile(r"(?<![a-z])your(?![a-z])|path[/_ ]to[/_ ]|x{3}|<.*>|^/path/|\{[\w -]+\}|^specify", re.I)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_PRECISIONS = {"no": "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}
_PRECISIONS |= {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Value:
    #: The flag or key.
    name: str
    #: A flag's words, or what a config's parser made.
    content: Any
    place: Place
    #: The part that the script alone does not tell.
    gap: Piece | None = None
    #: It is text, to be read as whatever type is wanted.
    is_typed_in: bool = False
    #: Where its text was written, if that is in a variable.
    written: Place | None = None

    @classmethod
    def of_words(cls, name: str, words: Sequence[Text], place: Place) -> "Value":
        gaps = [word.gap for word in words if word.gap]
        undecoded = [gap for gap in gaps if gap.unknown == "undecodable"]
        gap = next(iter(undecoded or gaps), None)
        written = next((piece.place for word in words for piece in word.pieces if piece.text), place)
        return cls(name, [str(word) for word in words], place, gap, True, written)

    def __str__(self) -> str:
        return " ".join((self.name, *self.content)) if self.is_typed_in else f"{self.name} = {self.content!r}"


#: Each raises ValueError, with what it takes.
Kind = Callable[[Value], Any]


def text(value: Value) -> str:
    if not value.is_typed_in and not isinstance(value.content, str):
        raise ValueError("text")
    return " ".join(value.content) if value.is_typed_in else str(value.content)


def path(value: Value) -> str:
    if not (found := text(value)):
        raise ValueError("a path")
    return found


def lower(value: Value) -> str:
    return text(value).lower()


def is_placeholder(written: str) -> bool:
    return bool(_PLACEHOLDER.search(written[:500]))


def stray_words(value: Value, kind: Kind) -> list[str]:
    """Those after a flag that a `kind` of one word does not read."""
    if not value.is_typed_in or kind not in (number, whole, count, switch):
        return []
    return list(value.content[kind is not switch or " ".join(value.content[:1]).lower() in _TRUTH :])


def number(value: Value) -> float:
    content = (value.content or [""])[0] if value.is_typed_in else value.content
    if isinstance(content, str) and not value.is_typed_in:
        raise ValueError("a number, without quotes")
    try:
        if isinstance(content, bool) or not math.isfinite(result := float(content)):
            raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a number") from None
    return result


def whole(value: Value) -> int:
    if not (result := number(value)).is_integer() or abs(result) > 2**53:
        raise ValueError("a whole number")
    return int(result)


def count(value: Value) -> int:
    if (result := whole(value)) < 1:
        raise ValueError("a whole number from 1 up")
    return result


def switch(value: Value) -> bool:
    """A flag that stands alone is on. A word after it that is no truth value is not its own."""
    if value.is_typed_in:
        return _TRUTH.get(value.content[0].lower(), True) if value.content else True
    if value.content not in (True, False):
        raise ValueError("true or false")
    return bool(value.content)


def words(value: Value) -> list[str]:
    return re.findall(r"[^\s,]+", text(value))


def numbers(value: Value) -> list[float]:
    items = [[word] for word in words(value)] if value.is_typed_in else value.content
    if not isinstance(items, list):
        raise ValueError("a list of numbers")
    return [number(Value(value.name, item, value.place, is_typed_in=value.is_typed_in)) for item in items]


def as_it_is(value: Value) -> Any:
    try:
        return parse_toml(f"value = {text(value)}", value.name)["value"] if value.is_typed_in else value.content
    except tomllib.TOMLDecodeError:
        return text(value)


def shares(value: Value) -> list[float]:
    """As Megatron and Paddle read `--split`: whatever is no number separates."""
    written = " ".join(value.content) if value.is_typed_in else str(value.content)
    if not (found := re.findall(r"[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+", written)):
        raise ValueError("a list of numbers")
    return list(map(float, found))


def is_off(value: Value) -> bool:
    content = " ".join(value.content) or (not value.content) if value.is_typed_in else value.content
    return str(content).lower() in ("false", "no", "off", "0", "0.0", "none", "", "[]", "{}", "-1")


def precision(value: Value) -> str:
    if (name := "no" if value.content is False else lower(value)) not in _PRECISIONS:
        raise ValueError("no, fp16 or bf16")
    return _PRECISIONS[name]


def blend(written: str) -> object:
    """Paths, each perhaps after its weight."""
    parts = written.split()
    if len(parts) % 2 or not all(re.fullmatch(r"[0-9]+\.?[0-9]*", part) for part in parts[::2]):
        return written if len(parts) == 1 else parts
    return [{"path": name, "weight": float(weight)} for weight, name in zip(parts[::2], parts[1::2], strict=True)]

"""`Setting`, one flag or config key of another trainer, and the converters that give its value a type.

A command line's values are untyped words, whereas a config's values are typed by its parser. Each `as_*` converter
takes both: `as_float` gives 0.1 for `--dropout 0.1` and for `dropout = 0.1`. A converter raises ValueError with a
description of what it accepts, which completes the message "`--flag x` must be ...".
"""

import math
import re
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from xbackend.dialects.shell.values import Fragment, SymbolicText
from xbackend.files.documents import parse_toml
from xbackend.job.findings import SourceLocation

#: What a JSON, TOML or YAML parser gives, and what a job's key holds.
ConfigValue = Any

_PLACEHOLDER = re.compile(
    r"""
      (?<![a-z])your(?![a-z])  # /your/data, YOUR_PATH
    | path[/_ ]to[/_ ]         # /path/to/data
    | x{3}                     # /home/xxx
    | <.*>                     # <data folder>
    | ^/path/                  # /path/data
    | \{[\w -]+\}              # {data folder}
    | ^specify                 # Specify the path
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PLACEHOLDER_SEARCH_LENGTH = 500
_LARGEST_EXACT_FLOAT = 2**53
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_OFF_VALUES = ("false", "no", "off", "0", "0.0", "none", "", "[]", "{}", "-1")
_PRECISIONS = {
    "no": "fp32",
    "fp32": "fp32",
    "float32": "fp32",
    "fp16": "fp16",
    "float16": "fp16",
    "bf16": "bf16",
    "bfloat16": "bf16",
}


@dataclass(frozen=True)
class Setting:
    """A command-line flag with its words, or a config's key with its value."""

    name: str
    #: A list of words if `is_command_line`, and otherwise the value that the config's parser made.
    content: ConfigValue
    location: SourceLocation
    #: The first fragment of the words whose value is unknown, or None if the whole value is known.
    unknown_part: Fragment | None = None
    #: True for a command-line flag, whose words have no type yet. False for a config's key.
    is_command_line: bool = False
    #: Where the words were written. That differs from `location` when they come from a variable.
    value_location: SourceLocation | None = None

    @classmethod
    def from_words(cls, name: str, words: Sequence[SymbolicText], location: SourceLocation) -> "Setting":
        """Make the setting of a flag at `location`, which `words` follow."""
        all_words = sum(words, SymbolicText())
        places = [fragment.location for fragment in all_words.fragments if fragment.text]
        return cls(
            name,
            content=[str(word) for word in words],
            location=location,
            unknown_part=all_words.unknown_part,
            is_command_line=True,
            value_location=places[0] if places else location,
        )

    @property
    def raw_text(self) -> str:
        """The content as text, whatever its type."""
        if self.is_command_line:
            return " ".join(self.content)
        return str(self.content)

    def __str__(self) -> str:
        if self.is_command_line:
            return " ".join([self.name, *self.content])
        return f"{self.name} = {self.content!r}"


Converter = Callable[[Setting], ConfigValue]


def as_text(setting: Setting) -> str:
    """Read a flag's words joined by spaces, or a config's string."""
    if not setting.is_command_line and not isinstance(setting.content, str):
        raise ValueError("text")
    return setting.raw_text


def as_lowercase(setting: Setting) -> str:
    return as_text(setting).lower()


def as_path(setting: Setting) -> str:
    path = as_text(setting)
    if not path:
        raise ValueError("a path")
    return path


def as_words(setting: Setting) -> list[str]:
    """Split the text at spaces and commas."""
    return re.findall(r"[^\s,]+", as_text(setting))


def as_float(setting: Setting) -> float:
    """Read a finite number. Of a flag's words, only the first is read."""
    content = setting.content
    if setting.is_command_line:
        content = content[0] if content else ""
    elif isinstance(content, str):
        raise ValueError("a number, without quotes")

    try:
        number = float(content)
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a number") from None
    if isinstance(content, bool) or not math.isfinite(number):
        raise ValueError("a number")
    return number


def as_int(setting: Setting) -> int:
    """Read a whole number, which may be written like `1e4`."""
    number = as_float(setting)
    if not number.is_integer() or abs(number) > _LARGEST_EXACT_FLOAT:
        raise ValueError("a whole number")
    return int(number)


def as_positive_int(setting: Setting) -> int:
    """Read a whole number that is at least 1."""
    count = as_int(setting)
    if count < 1:
        raise ValueError("a whole number from 1 up")
    return count


def as_floats(setting: Setting) -> list[float]:
    """Read a config's list of numbers, or a flag's numbers between spaces or commas."""
    if setting.is_command_line:
        items = [Setting(setting.name, [word], setting.location, is_command_line=True) for word in as_words(setting)]
    elif isinstance(setting.content, list):
        items = [Setting(setting.name, item, setting.location) for item in setting.content]
    else:
        raise ValueError("a list of numbers")
    return [as_float(item) for item in items]


def as_ints(setting: Setting) -> list[int]:
    """Read a list of numbers, and cut off their fractions."""
    return [int(number) for number in as_floats(setting)]


def as_bool(setting: Setting) -> bool:
    """Read a switch. A flag is on unless the word after it turns it off."""
    if setting.is_command_line:
        first_word = setting.content[0] if setting.content else ""
        return _BOOLEANS.get(first_word.lower(), True)
    if setting.content not in (True, False):
        raise ValueError("true or false")
    return bool(setting.content)


def as_any(setting: Setting) -> ConfigValue:
    """Keep a config's value as it is. Read a flag's words as a TOML value, or else as text."""
    if not setting.is_command_line:
        return setting.content
    try:
        return parse_toml(f"value = {setting.raw_text}", setting.name)["value"]
    except tomllib.TOMLDecodeError:
        return setting.raw_text


def as_split(setting: Setting) -> list[float]:
    """Read `--split` as Megatron and Paddle do, ignoring all but the numbers: "'949,50,1'" gives [949, 50, 1]."""
    shares = re.findall(r"[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+", setting.raw_text)
    if not shares:
        raise ValueError("a list of numbers")
    return [float(share) for share in shares]


def as_precision(setting: Setting) -> str:
    """Read the name of a floating-point type as `fp32`, `fp16` or `bf16`."""
    name = as_yaml_word(setting)
    if name not in _PRECISIONS:
        raise ValueError("no, fp16 or bf16")
    return _PRECISIONS[name]


def as_yaml_word(setting: Setting) -> str:
    """Read a lowercase word that may be `no`, which YAML's parser has turned into false."""
    if setting.content is False:
        return "no"
    return as_lowercase(setting)


def find_extra_words(setting: Setting, convert: Converter) -> list[str]:
    """Return the extra words after a flag whose converter takes at most one: ["b"] for `--lr 1e-4 b`."""
    if not setting.is_command_line or convert not in (as_float, as_int, as_positive_int, as_bool):
        return []
    words = list(setting.content)
    if convert is as_bool and words and words[0].lower() not in _BOOLEANS:
        return words
    return words[1:]


def is_off(setting: Setting) -> bool:
    """Whether the setting has a value that usually turns a feature off. A flag without a value is on."""
    if setting.is_command_line and not setting.content:
        return False
    return setting.raw_text.lower() in _OFF_VALUES


def is_placeholder(path: str) -> bool:
    """Whether the path is one that the script's user is meant to replace, such as `/path/to/your/data`."""
    return bool(_PLACEHOLDER.search(path[:_PLACEHOLDER_SEARCH_LENGTH]))


def parse_blend(text: str) -> ConfigValue:
    """Turn Megatron's `--data-path` into a value for the job's `data.path`.

    "a" stays a string, "a b" gives ["a", "b"], and "0.3 a 0.7 b" gives a list of `{"path": ..., "weight": ...}`.
    """
    parts = text.split()
    if len(parts) == 1:
        return text

    weights = parts[::2]
    paths = parts[1::2]
    are_weights = all(re.fullmatch(r"[0-9]+\.?[0-9]*", weight) for weight in weights)
    if len(weights) != len(paths) or not are_weights:
        return parts
    return [{"path": path, "weight": float(weight)} for weight, path in zip(weights, paths, strict=True)]

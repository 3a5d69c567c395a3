"""Simulates `tr` on ASCII text, as in `tr ',' ' '`, `tr -d '[:space:]'` and `tr a-z A-Z`."""

import itertools
import re

from xbackend.dialects.shell import escapes
from xbackend.dialects.shell.patterns import POSIX_CLASSES
from xbackend.dialects.shell.tools.invocation import Invocation, Output
from xbackend.dialects.shell.values import CannotEvaluate, require_ascii

_ASCII = "".join(chr(code) for code in range(128))
#: Matches one member of a set: `[:digit:]`, `a`, `\n` or `a-z`. The groups are a class's name, or else a character and
#: the optional end of its range.
_SET_MEMBER = re.compile(r"\[:(\w+):\]|(\\[0-7]{1,3}|\\.|.)(?:-(\\[0-7]{1,3}|\\.|.))?", re.DOTALL)
_MAX_SET_LENGTH = 200
#: Matches an equivalence class (`[=a=]`), a repeat (`[a*3]`), a rare escape (`\a`) or a trailing backslash.
_UNMODELLED_IN_SET = re.compile(r"\[=|\[.+\*|\\[^nrt\\0-7]|\\$")


def simulate_tr(invocation: Invocation) -> Output:
    """Translate, delete (`-d`) or squeeze (`-s`) ASCII characters. `-c` takes the complement of the first set."""
    options = invocation.parse_options("cds")
    deletes = "d" in options
    squeezes = "s" in options
    sets = [_expand_set(operand) for operand in options.operands]
    text = require_ascii(invocation.read_input([]))
    if sets and "c" in options:
        sets[0] = "".join(character for character in _ASCII if character not in sets[0])

    if deletes:
        needed_sets = 2 if squeezes else 1
        if len(sets) != needed_sets:
            raise CannotEvaluate
        text = text.translate(str.maketrans("", "", sets[0]))
    elif len(sets) == 2 and sets[1]:
        # A class in the second set is allowed only for changing case.
        if "[:" in options.operands[1] and not set(options.operands) <= {"[:upper:]", "[:lower:]"}:
            raise CannotEvaluate
        text = _translate(text, old=sets[0], new=sets[1])
    elif not squeezes or len(sets) != 1:
        raise CannotEvaluate

    if squeezes:
        text = _squeeze(text, sets[-1])
    return Output(text)


def _translate(text: str, *, old: str, new: str) -> str:
    """Replace each character of `old` with that of `new`, whose last character is repeated as far as needed."""
    padded = new.ljust(len(old), new[-1])
    return text.translate(str.maketrans(old, padded[: len(old)]))


def _squeeze(text: str, characters: str) -> str:
    """Shorten each run of one of `characters` to a single one."""
    kept: list[str] = []
    for character, run in itertools.groupby(text):
        if character in characters:
            kept.append(character)
        else:
            kept.extend(run)
    return "".join(kept)


def _expand_set(written: str) -> str:
    """Return the characters of one of tr's sets, with its ranges, classes and escapes spelt out."""
    without_literal_backslashes = require_ascii(written).replace("\\\\", "")
    if len(written) > _MAX_SET_LENGTH or _UNMODELLED_IN_SET.search(without_literal_backslashes):
        raise CannotEvaluate

    characters = ""
    for class_name, first, last in _SET_MEMBER.findall(written):
        if class_name and class_name not in POSIX_CLASSES:
            raise CannotEvaluate
        if class_name:
            characters += "".join(sorted(POSIX_CLASSES[class_name]))
            continue

        low = ord(escapes.unescape(first, escapes.IN_FORMAT))
        high = ord(escapes.unescape(last or first, escapes.IN_FORMAT))
        if low > high:
            raise CannotEvaluate
        characters += _ASCII[low : high + 1]
    return characters

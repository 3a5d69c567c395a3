"""The few commands whose results follow from their arguments alone. Each gives None where it cannot tell."""

import os
import re
from collections.abc import Iterator, Sequence

KNOWN = re.compile(r"\s*(echo|expr|printf|cd|pwd|dirname|realpath|readlink)\b")


def path_named(steps: Sequence[Sequence[str]], folder: str) -> str | None:
    """By the last of these commands, of which the others are `cd`."""
    for words in steps[:-1]:
        if words[0] != "cd" or len(words) != 2:
            return None
        folder = os.path.join(folder, words[1])
    match steps[-1]:
        case ["pwd"]:
            return os.path.abspath(folder)
        case ["dirname", path]:
            return os.path.dirname(path.rstrip("/") or path) or os.curdir
        case ["realpath", path] | ["readlink", "-f", path]:
            return os.path.abspath(os.path.join(folder, path))
    return None


def printed(words: Sequence[str]) -> str | None:
    """By `echo` or `printf`, without the last line break."""
    name, *rest = words
    if name == "echo" and not (rest and rest[0].startswith("-") and not rest[0].startswith("--")):
        return " ".join(rest)
    if name == "printf" and len(rest) == 2 and rest[0] in ("%s", "%s\\n"):
        return rest[1]
    return None


def calculated(words: Sequence[str], piped_into: Sequence[str]) -> str | None:
    """What `expr` or `echo | bc` works out, where bash's own arithmetic gives the same."""
    expression = " ".join(words[1:])
    is_known = (words[0], *piped_into) in (("expr",), ("echo", "bc"))
    is_plain = re.fullmatch(r"[\d\s()*/+-]+", expression) and not re.search(r"\b0\d|\*\*|--|\+\+", expression)
    return expression if is_known and is_plain else None


def options(letters: str, arguments: Sequence[str]) -> Iterator[tuple[str, str, int]]:
    """What `getopts` finds call after call: the letter, its value, and the number of the next argument."""
    index = 0
    while index < len(arguments) and re.fullmatch("-.+", word := arguments[index]) and word != "--":
        index += 1
        for at, letter in enumerate(word[1:], 2):
            if f"{letter}:" not in letters:
                yield letter if letter in letters else "?", "", index + 1
                continue
            value = word[at:] or "".join(arguments[index : (index := index + 1)])
            yield letter, value, index + 1
            break

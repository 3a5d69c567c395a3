"""`test`, `[` and `[[`. A condition that depends on files or on an unknown value is None."""

import fnmatch
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = (*_NUMERIC, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef")


@dataclass(frozen=True)
class Operand:
    text: str | None
    #: As the right side of `==` in `[[`.
    pattern: str | None = None


def holds(operands: Sequence[Operand], is_set: Callable[[str], bool], depth: int = 0) -> bool | None:
    texts = [operand.text for operand in operands]
    if len(texts) == 3 and texts[1] in _BINARY:
        return _compared(operands[0].text, str(texts[1]), operands[2])
    if depth > 20:
        return None
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        level = 0
        for index, text in enumerate(texts):
            level += (text == "(") - (text == ")")
            if text in joints and level == 0 and 0 < index < len(texts) - 1:
                sides = [holds(side, is_set, depth + 1) for side in (operands[:index], operands[index + 1 :])]
                return decisive if decisive in sides else None if None in sides else not decisive
    if len(texts) > 1 and texts[0] == "!":
        return None if (inner := holds(operands[1:], is_set, depth + 1)) is None else not inner
    if len(texts) > 2 and (texts[0], texts[-1]) == ("(", ")"):
        return holds(operands[1:-1], is_set, depth + 1)
    if None in texts:
        return None
    if len(texts) == 2 and texts[0] in ("-z", "-n", "-v"):
        return is_set(str(texts[1])) if texts[0] == "-v" else bool(texts[1]) == (texts[0] == "-n")
    if len(texts) == 2 and texts[1] and re.fullmatch("-[a-zA-Z]", str(texts[0])):
        return None
    return len(texts) == 1 and bool(texts[0])


def _compared(left: str | None, sign: str, operand: Operand) -> bool | None:
    if left is None or (right := operand.text) is None:
        return None
    if sign in _NUMERIC:
        are_numbers = all(re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text) for text in (left, right))
        return _NUMERIC[sign](int(left), int(right)) if are_numbers else None if left and right else False
    if sign in ("=", "==", "!="):
        return (left == right if operand.pattern is None else fnmatch.fnmatchcase(left, operand.pattern)) != (
            sign == "!="
        )
    if sign in "<>":
        return left < right if sign == "<" else left > right
    # Only an expression that cannot take long to match.
    is_simple = re.fullmatch(r"\^?(\(?[\w.|/-]*\)?|\[[\w-]+\][+*]?)\$?", right[:200]) and len(left + right) < 200
    try:
        return bool(re.search(right, left)) if sign == "=~" and is_simple else None
    except re.error:
        return None

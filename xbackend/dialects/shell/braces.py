"""Brace expansion: `a{b,c}` and `{1..8..2}`."""

import re
from collections.abc import Iterator
from dataclasses import replace

from xbackend.dialects.shell.limits import MAX_BRACES, Budget, limit_error
from xbackend.dialects.shell.syntax import Literal, Opaque, Parameter, Part, Word, unquoted_text

_SEQUENCE = re.compile(r"(?:([-+]?[0-9]+)\.\.([-+]?[0-9]+)|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.([-+]?[0-9]+))?")


def expand_braces(word: Word, budget: Budget) -> list[Word]:
    if not any(_is_bare(part) and "{" in _text(part) for part in word):
        return [word]
    parts: Word = []
    for part in word:
        if isinstance(part, Literal) and not part.quoted:
            parts += [replace(part, text=text) for text in re.split("([{,}])", part.text) if text]
        else:
            parts.append(part)
    return [_rejoined(made) for made in _expanded(parts, budget, depth=0)]


def _is_bare(part: Part) -> bool:
    return isinstance(part, Literal) and not part.quoted


def _text(part: Part) -> str:
    return part.text if isinstance(part, Literal) and not part.quoted else ""


def _expanded(parts: Word, budget: Budget, depth: int) -> Iterator[Word]:
    for start, part in enumerate(parts):
        if _text(part) != "{":
            continue
        budget.spend(len(parts) / 20, part.place)
        items, end = _items(parts, start)
        alternatives = iter(items) if len(items) > 1 else _sequence(items, part)
        if alternatives is None and items and _has_stray_closing(parts[end + 1 :]):
            # bash goes on to the later brace, and expands `{a}b,c}` into `a}b` and `c`.
            yield [Opaque("{...}", part.place, quoted=False)]
            return
        if alternatives is None:
            continue
        if depth == MAX_BRACES:
            raise limit_error(part.place, f"more than {MAX_BRACES} brace expansions in a word")
        for alternative in alternatives:
            budget.spend(0.5, part.place)
            for middle in _expanded(alternative, budget, depth + 1):
                for rest in _expanded(parts[end + 1 :], budget, depth + 1):
                    yield [*parts[:start], *middle, *rest]
        return
    yield parts


def _has_stray_closing(parts: Word) -> bool:
    """Whether the parts hold a comma, and close more braces than they open."""
    texts = [_text(part) for part in parts]
    return "," in texts and texts.count("}") > texts.count("{")


def _items(parts: Word, start: int) -> tuple[list[Word], int]:
    """What the commas separate in the braces that open at `start`, and where those close. Nothing if they do not."""
    items: list[Word] = [[]]
    level = 0
    for index in range(start + 1, len(parts)):
        text = _text(parts[index])
        if level == 0 and text == "}":
            return items, index
        if level == 0 and text == ",":
            items.append([])
            continue
        level += {"{": 1, "}": -1}.get(text, 0)
        items[-1].append(parts[index])
    return [], start


def _sequence(items: list[Word], brace: Part) -> Iterator[Word] | None:
    written = unquoted_text(items[0]) if items else None
    found = _SEQUENCE.fullmatch(written or "")
    if not found:
        return None
    is_mixed_case = bool(found[3]) and found[3].islower() != found[4].islower()
    if len(found[0]) > 20 or "+" in found[0] or is_mixed_case:
        unknown: Word = [Opaque(f"{{{written}}}", brace.place, quoted=False)]
        return iter([unknown])
    first = ord(found[3]) if found[3] else int(found[1])
    last = ord(found[4]) if found[4] else int(found[2])
    direction = 1 if first <= last else -1
    numbers = range(first, last + direction, direction * (abs(int(found[5] or 1)) or 1))
    if found[3]:
        return ([Literal(chr(number), brace.place, quoted=False)] for number in numbers)
    is_padded = any(re.match("-?0.", bound) for bound in (found[1], found[2]))
    width = max(len(found[1]), len(found[2])) if is_padded else 1
    return ([Literal(f"{number:0{width}}", brace.place, quoted=False)] for number in numbers)


def _rejoined(parts: Word) -> Word:
    """bash expands braces before it looks for variables, so `$a{1,2}` is `$a1 $a2`."""
    word: Word = []
    for part in parts:
        last = word[-1] if word else None
        ending = re.match(r"\w+", _text(part), re.ASCII)
        if isinstance(last, Parameter) and ending and last.name.isidentifier() and not (last.is_braced or last.quoted):
            word[-1] = replace(last, name=last.name + ending[0])
            part = Literal(_text(part)[ending.end() :], part.place, quoted=False)
            if not part.text:
                continue
        word.append(part)
    return word

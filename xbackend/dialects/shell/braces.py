"""Brace expansion: `a{b,c}` becomes `ab ac`, and `{1..5..2}` becomes `1 3 5`.

This runs before any other expansion, on a parsed `Word`, which is a list of parts. Only braces in unquoted `Literal`
parts count. A form that is not modelled gives an `Opaque` part, whose value is unknown. `budget` counts the work
against the reader's limit.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from xbackend.dialects.shell.limits import MAX_BRACE_EXPANSIONS, Budget, make_limit_error
from xbackend.dialects.shell.syntax import Literal, Opaque, Parameter, Part, Word, get_unquoted_text
from xbackend.job.findings import SourceLocation

#: Matches `1..9` or `a..z` with an optional `..step`. The groups are two numbers, two letters and the step.
_SEQUENCE = re.compile(r"(?:([-+]?[0-9]+)\.\.([-+]?[0-9]+)|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.([-+]?[0-9]+))?")

#: Matches a bound with a leading zero, such as `01`, which pads all numbers to the same width.
_ZERO_PADDED = re.compile("-?0.")
#: The most characters between a sequence's braces. Longer numbers may overflow in bash.
_MAX_SEQUENCE_LENGTH = 20


@dataclass(frozen=True)
class _Braces:
    """One matched pair of braces."""

    #: The comma-separated alternatives between the braces.
    items: list[Word]
    #: The parts after the closing brace.
    rest: Word


def expand_braces(word: Word, budget: Budget) -> list[Word]:
    """Return the words that the unquoted braces in `word` make of it."""
    if not any("{" in _get_unquoted_literal(part) for part in word):
        return [word]

    # Each brace and comma becomes a part of its own.
    parts: Word = []
    for part in word:
        if isinstance(part, Literal) and not part.quoted:
            texts = re.split("([{,}])", part.text)
            parts += [replace(part, text=text) for text in texts if text]
        else:
            parts.append(part)
    return [_extend_variable_names(expanded) for expanded in _expand(parts, budget, depth=0)]


def _get_unquoted_literal(part: Part) -> str:
    """Return the part's text if it is an unquoted literal, and otherwise an empty string."""
    if isinstance(part, Literal) and not part.quoted:
        return part.text
    return ""


def _expand(parts: Word, budget: Budget, depth: int) -> Iterator[Word]:
    """Expand the first pair of braces that contains a list or a sequence, and then those inside and after it."""
    for start, part in enumerate(parts):
        if _get_unquoted_literal(part) != "{":
            continue
        budget.spend(len(parts) / 20, part.location)
        braces = _parse_braces(parts, start)
        if braces is None:
            continue

        alternatives: Iterable[Word] | None = braces.items
        if len(braces.items) == 1:
            alternatives = _expand_sequence(braces.items[0], part.location)
        if alternatives is None and _has_stray_closing(braces.rest):
            # bash goes on to the later brace, and expands `{a}b,c}` into `a}b` and `c`.
            yield [Opaque("{...}", part.location, quoted=False)]
            return
        if alternatives is None:
            continue

        if depth == MAX_BRACE_EXPANSIONS:
            raise make_limit_error(part.location, f"more than {MAX_BRACE_EXPANSIONS} brace expansions in a word")
        for alternative in alternatives:
            budget.spend(0.5, part.location)
            for middle in _expand(alternative, budget, depth + 1):
                for rest in _expand(braces.rest, budget, depth + 1):
                    yield [*parts[:start], *middle, *rest]
        return
    yield parts


def _has_stray_closing(parts: Word) -> bool:
    """Whether the parts contain a comma, and close more braces than they open."""
    texts = [_get_unquoted_literal(part) for part in parts]
    return "," in texts and texts.count("}") > texts.count("{")


def _parse_braces(parts: Word, start: int) -> _Braces | None:
    """Parse the braces that open at `parts[start]`. Return None if they never close."""
    items: list[Word] = [[]]
    level = 0
    for index in range(start + 1, len(parts)):
        text = _get_unquoted_literal(parts[index])
        if level == 0 and text == "}":
            return _Braces(items, rest=parts[index + 1 :])
        if level == 0 and text == ",":
            items.append([])
            continue

        if text == "{":
            level += 1
        elif text == "}":
            level -= 1
        items[-1].append(parts[index])
    return None


def _expand_sequence(inside: Word, location: SourceLocation) -> Iterable[Word] | None:
    """Return the words of `first..last..step`, or None if `inside` is no such sequence."""
    written = get_unquoted_text(inside) or ""
    sequence = _SEQUENCE.fullmatch(written)
    if not sequence:
        return None
    first_number, last_number, first_letter, last_letter, step = sequence.groups()

    is_mixed_case = first_letter and first_letter.islower() != last_letter.islower()
    if len(written) > _MAX_SEQUENCE_LENGTH or "+" in written or is_mixed_case:
        unknown: Word = [Opaque(f"{{{written}}}", location, quoted=False)]
        return [unknown]

    stride = abs(int(step or 1)) or 1
    if first_letter:
        codes = _make_inclusive_range(ord(first_letter), ord(last_letter), stride)
        return ([Literal(chr(code), location, quoted=False)] for code in codes)

    width = 1
    if _ZERO_PADDED.match(first_number) or _ZERO_PADDED.match(last_number):
        width = max(len(first_number), len(last_number))
    numbers = _make_inclusive_range(int(first_number), int(last_number), stride)
    return ([Literal(f"{number:0{width}}", location, quoted=False)] for number in numbers)


def _make_inclusive_range(first: int, last: int, stride: int) -> range:
    if first <= last:
        return range(first, last + 1, stride)
    return range(first, last - 1, -stride)


def _extend_variable_names(parts: Word) -> Word:
    """Add letters to the name of a variable before them. bash expands braces first, so `$a{1,2}` is `$a1 $a2`."""
    word: Word = []
    for part in parts:
        previous = word[-1] if word else None
        letters = re.match(r"\w+", _get_unquoted_literal(part), re.ASCII)
        if not (letters and isinstance(previous, Parameter) and _has_open_name(previous)):
            word.append(part)
            continue

        word[-1] = replace(previous, name=previous.name + letters[0])
        remainder = _get_unquoted_literal(part)[letters.end() :]
        if remainder:
            word.append(Literal(remainder, part.location, quoted=False))
    return word


def _has_open_name(parameter: Parameter) -> bool:
    """Whether following letters would extend the parameter's name, as they do for `$a` but not for `${a}`."""
    return parameter.name.isidentifier() and not parameter.is_braced and not parameter.quoted

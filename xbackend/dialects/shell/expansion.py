"""A script's variables, and its words expanded with them."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from xbackend.dialects.shell import arithmetic, commands
from xbackend.dialects.shell.parser import Parser
from xbackend.dialects.shell.syntax import Arithmetic, Chain, Literal, Node, Opaque, Parameter, Simple, Word, bare
from xbackend.dialects.shell.values import MOST_CHARACTERS, MOST_NESTING, MOST_WORK, Piece, Text, Variable, beyond
from xbackend.findings import Place

#: A piece with whether it is split into fields. None parts the elements of an array.
_Chunk = tuple[Piece, bool] | None
_BRACES = re.compile(r"\{(-?\d{1,4})\.\.(-?\d{1,4})\}|\{([^{}]*,[^{}]*)\}")
#: Patterns are tried on every part of a text, so only on a short one.
_LONGEST_MATCHED = 400


class _Unknown(Exception):
    def __init__(self, piece: Piece) -> None:
        self.piece = piece


class Expander:
    def __init__(self, arguments: list[Text]) -> None:
        """`arguments` start with the script's name."""
        self.arguments, self.variables = arguments, dict[str, Variable]()
        self.keyed, self.used = set[str](), set[str]()
        #: Where `cd` has led, from the working folder.
        self.folder = os.curdir
        self._work = 0

    def spend(self, work: int, place: Place) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise beyond(place, f"more than {MOST_WORK:,} commands and expansions")

    def output(self, part: Opaque) -> Text | None:
        """Of a command that only prints, calculates or names a folder."""
        code = part.text.removeprefix("$")[1:-1]
        if part.is_placeholder or len(code) > _LONGEST_MATCHED or not commands.KNOWN.match(code):
            return None
        self.spend(len(code) // 4, part.place)
        chains = Parser(code, part.place.file, part.place.line or 1).parse()
        pipelines = [link[2] for chain in chains if isinstance(chain, Chain) for link in chain.links]
        stages = [self._known_words(command) for pipeline in pipelines for command in pipeline]
        if not (stages and all(stages)):
            return None
        if len(stages) == len(pipelines) and (path := commands.path_named(stages, self.folder)):
            return Text.of(path, part.place)
        if len(pipelines) > 1 or len(stages) > 2:
            return None
        if expression := commands.calculated(stages[0], stages[1] if stages[1:] else ()):
            return self.number(Text.of(expression, part.place), part.place)
        text = None if stages[1:] else commands.printed(stages[0])
        return None if text is None else Text.of(text, part.place)

    def _known_words(self, command: Node) -> list[str]:
        if not isinstance(command, Simple) or command.output or command.assignments:
            return []
        words = [text for word in command.words if isinstance(word, list) for text in self.fields(word)]
        return [] if _first_gap(words) else list(map(str, words))

    def fields(self, word: Word) -> list[Text]:
        """After brace expansion and word splitting. Names of files are not expanded."""
        if (text := bare(word)) and (braces := _BRACES.search(text)):
            first, last, place = int(braces[1] or 0), int(braces[2] or 0), word[0].place
            step = 1 if first <= last else -1
            items = braces[3].split(",") if braces[3] else map(str, range(first, last + step, step))
            if len(_BRACES.findall(text)) > 8:
                raise beyond(place, "more than 8 brace expansions in a word")
            before, after = text[: braces.start()], text[braces.end() :]
            return [made for item in items for made in self.fields([Literal(before + item + after, place, False)])]
        fields: list[list[Piece]] = [[]]
        for chunk in self._chunks(word):
            if chunk is None:
                fields.append([])
            elif chunk[0].unknown or not chunk[1]:
                fields[-1].append(chunk[0])
            else:
                for index, part in enumerate(re.split(r"[ \t\n]+", chunk[0].text)):
                    fields += [[]] * bool(index)
                    fields[-1] = fields[-1] + [replace(chunk[0], text=part)] * bool(part)
        return [Text(tuple(pieces)) for pieces in fields if pieces]

    def text(self, word: Word) -> Text:
        """Without splitting, as in an assignment."""
        return Text(tuple(chunk[0] if chunk else Piece(" ", word[0].place) for chunk in self._chunks(word)))

    def pattern(self, word: Word) -> str | None:
        """For `fnmatch`. What is quoted matches only itself."""
        texts = [(self.text([part]).plain, part.quoted) for part in word]
        if any(text is None for text, _ in texts):
            return None
        return "".join(glob.escape(str(text)) if quoted else str(text) for text, quoted in texts)

    def number(self, expression: Text, place: Place, depth: int = 0) -> Text:
        def known(text: Text) -> str:
            if text.gap:
                raise _Unknown(text.gap)
            return str(text)

        def read(name: str) -> int:
            self.used.add(name)
            value = self.variables.get(name, {}).get("0", Text((Piece(f"${name}", place, "unset"),)))
            return int(known(self.number(value, place, depth + 1)))

        def write(name: str, value: int) -> None:
            self.variables[name] = {"0": Text.of(value, place)}

        self.spend(1 + len(str(expression)) // 4, place)
        try:
            if depth > MOST_NESTING // 8:
                raise ValueError
            return Text.of(arithmetic.evaluate(known(expression), read, write), place)
        except _Unknown as unknown:
            gap = unknown.piece
        except (ValueError, ZeroDivisionError):
            gap = Piece(f"$(({str(expression).strip()[:60]}))", place, "output")
        for name in re.findall(r"(\w+)\s*(?:[-+*/%]?=(?!=)|\+\+|--)", str(expression)):
            self.variables[name] = {"0": Text((gap,))}
        return Text((gap,))

    def key(self, name: str, index: Word, place: Place) -> str:
        """Of an element. One that is unknown matches none."""
        if name in self.keyed:
            return str(self.text(index))
        number = self.number(self.text(index), place)
        if not number.gap and int(str(number)) < 0:
            return str(len(self.variables.get(name, ())) + int(str(number)))
        return str(number)

    def _chunks(self, word: Word) -> list[_Chunk]:
        chunks: list[_Chunk] = []
        size = 0
        for part in word:
            if isinstance(part, Literal):
                new: list[_Chunk] = [
                    (Piece(part.text, part.place, "undecodable" if "\ufffd" in part.text else None), False)
                ]
            elif isinstance(part, Opaque) and (output := self.output(part)) is not None:
                new = [(piece, not part.quoted) for piece in output.pieces]
            elif isinstance(part, Opaque):
                new = [(Piece(part.text, part.place, "placeholder" if part.is_placeholder else "output"), False)]
            elif isinstance(part, Arithmetic):
                new = [(piece, False) for piece in self.number(self.text(part.expression), part.place).pieces]
            else:
                new = list(self._parameter(part))
            chunks += new
            size += (added := sum(len(chunk[0].text) for chunk in new if chunk))
            self.spend(len(new) // 8 + added // 200 + 1, part.place)
            if size > MOST_CHARACTERS:
                raise beyond(part.place, f"a word expands to more than {MOST_CHARACTERS:,} characters")
        return chunks

    def _lookup(self, part: Parameter) -> tuple[list[Text], str]:
        """Its values, and `@` or `*` if it stands for all elements."""
        name, place = part.name, part.place
        self.used.add(name)
        if name in ("@", "*"):
            return self.arguments[1:], name
        if name.isdigit():
            return self.arguments[int(name[:6]) :][:1], ""
        if name in ("#", "?"):
            return [Text.of((len(self.arguments) - 1) * (name == "#"), place)], ""
        if name in ("$", "!", "-", "RANDOM", "SECONDS", "HOSTNAME"):
            return [Text((Piece(f"${name}", place, "output"),))], ""
        elements = self.variables.get(name, {})
        if name in ("HOME", "PWD") and name not in self.variables:
            elements = {"0": Text.of("~" if name == "HOME" else os.curdir, place)}
        written = "".join(getattr(inner, "text", "?") for inner in part.index or ())
        if written in ("@", "*"):
            return [Text.of(key, place) for key in elements] if part.prefix == "!" else list(elements.values()), written
        key = self.key(name, part.index, place) if part.index else "0"
        if part.prefix == "!" and key in elements:
            return self._lookup(Parameter(str(elements[key]), place, part.quoted))
        return [elements[key]] if key in elements else [], ""

    def _parameter(self, part: Parameter) -> Iterator[_Chunk]:
        (values, spread), operator, place = self._lookup(part), part.operator, part.place
        unset = Text((Piece(f"${part.name}", place, "unset"),))
        if operator[-1:] in ("-", "=", "+"):
            is_missing = not values or (operator[0] == ":" and all(value.plain == "" for value in values))
            if is_missing != (operator[-1] == "+"):
                if operator[-1] == "=":
                    self.variables[part.name] = {"0": self.text(part.operands[0])}
                yield from self._operand(part)
                return
            values = [Text()] if operator[-1] == "+" else values
        elif part.prefix == "#":
            gap = None if spread else (values or [unset])[0].gap
            values = [Text((gap,)) if gap and gap.unknown != "unset" else Text.of(_length(values, spread), place)]
            spread = ""
        elif not values and not spread:
            values = [unset]
        elif operator == ":":
            values = self._slice(self.arguments if part.name in "@*" else values, bool(spread), part)
        elif operator and operator[-1] != "?":
            values = [self._edited(value, part) for value in values]
        if part.quoted and not (spread == "@" and not values):
            yield Piece("", place), False
        for index, value in enumerate(values):
            if index:
                yield (Piece(" ", place), False) if spread == "*" and part.quoted else None
                yield from [(Piece("", place), False)] * part.quoted
            yield from ((piece, not part.quoted) for piece in value.pieces)

    def _operand(self, part: Parameter) -> Iterator[_Chunk]:
        yield from [(Piece("", part.place), False)] * part.quoted
        for inner in part.operands[0]:
            yield from (chunk and (chunk[0], not (inner.quoted or part.quoted)) for chunk in self._chunks([inner]))

    def _slice(self, values: list[Text], of_elements: bool, part: Parameter) -> list[Text]:
        numbers = [self.number(self.text(operand), part.place) for operand in part.operands]
        if gap := _first_gap([*numbers, *values * (not of_elements)]):
            return [Text((gap,))]
        start, length = int(str(numbers[0])), int(str(numbers[1])) if numbers[1:] else None
        if of_elements:
            return values[start:][:length]
        return [Text.of(str(values[0])[start:][:length] if -start <= len(str(values[0])) else "", part.place)]

    def _edited(self, value: Text, part: Parameter) -> Text:
        operator, text, pattern = part.operator, str(value), self.pattern(part.operands[0])
        new = self.text(part.operands[1]) if part.operands[1:] else Text()
        is_literal = operator in ("/", "//") and pattern and not glob.has_magic(pattern)
        if (
            value.gap
            or new.gap
            or pattern is None
            or operator == "@"
            or (len(text) > _LONGEST_MATCHED and not is_literal)
        ):
            return Text((value.gap or new.gap or Piece(f"${{{part.name}{operator}...}}", part.place, "output"),))
        self.spend(len(text) * (1 + len(str(new)) // 100), part.place)
        if operator[0] in "^,":
            count, change = len(text) if operator[1:] else 1, str.upper if operator[0] == "^" else str.lower
            return Text.of(change(text[:count]) + text[count:], part.place)
        if is_literal:
            return Text.of(text.replace(pattern, str(new), -1 if operator == "//" else 1), part.place)
        return Text.of(_without(text, pattern, operator, str(new)), part.place)


def _length(values: list[Text], spread: str) -> int:
    return len(values) if spread else len((values[0].plain or "") if values else "")


def _first_gap(texts: Iterable[Text]) -> Piece | None:
    return next(filter(None, (text.gap for text in texts)), None)


def _without(text: str, pattern: str, operator: str, new: str) -> str:
    """With the part that the pattern matches removed, or replaced by `new`."""
    cuts = range(len(text) + 1)
    if operator in ("#", "##", "/#"):
        stops = (stop for stop in cuts[:: 1 if operator == "#" else -1] if fnmatch.fnmatchcase(text[:stop], pattern))
        return next((new + text[stop:] for stop in stops), text)
    if operator in ("%", "%%", "/%"):
        starts = (at for at in cuts[:: -1 if operator == "%" else 1] if fnmatch.fnmatchcase(text[at:], pattern))
        return next((text[:start] + new for start in starts), text)
    result, start = "", 0
    while start < len(text):
        stop = next((stop for stop in cuts[:start:-1] if fnmatch.fnmatchcase(text[start:stop], pattern)), None)
        result, start = (result + new, stop) if stop else (result + text[start], start + 1)
        if stop and operator == "/":
            break
    return result + text[start:]

"""Reading JSON Lines and JSON arrays as a stream.

The standard library parses every value. It needs no pyarrow, which would refuse records whose other keys change type,
and it is fed a window of the file at a time, since the libraries hold a whole array or a whole record in memory.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from xbackend.data.corpus.passages import Passage, passages_of
from xbackend.data.corpus.plain_text import read_lines
from xbackend.data.corpus.split_columns import Label
from xbackend.errors import InputError, suggest

#: A value that fits this window is parsed in one call, and a longer one member by member.
_WINDOW_CHARACTERS = 1 << 20
#: Files that were joined with cat have a U+FEFF, the zero-width space, between their records.
_SPACE = re.compile(r"[\s\ufeff]*")
#: A stretch of a string that is shorter than the window, and cuts no escape or surrogate pair in two.
_STRETCH = re.compile(r'(?:[^"\\]{1,256}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\[^u]){1,1024}')
_DECODER = json.JSONDecoder()
_TOO_LONG = object()
#: A larger file is taken for data, whatever it holds.
_DESCRIPTION_CHARACTERS = 1 << 24
#: A file has no labels if this many records at its start have none.
_RECORDS_SEARCHED_FOR_LABELS = 16


def json_passages(path: Path, text_key: str, encoding: str) -> Iterator[Passage]:
    """The file is a sequence of objects, or one array of objects or of strings."""
    window = _Window(path, encoding)
    try:
        if window.peek() == "[":
            for _ in window.members("]"):
                if window.peek() == '"':
                    yield from passages_of(window.string())
                else:
                    yield from _record(window, text_key)
            if window.peek():
                raise window.error(_expected_objects(text_key))
        while window.peek():
            yield from _record(window, text_key)
    except RecursionError:
        raise window.error("this JSON is nested too deeply to be read.") from None


def json_labels(path: Path, encoding: str, is_wanted: Callable[[str], bool]) -> Iterator[Label]:
    """Yield each record's values under the keys, nested ones too, whose dotted names `is_wanted` accepts."""
    window = _Window(path, encoding)
    is_array = window.peek() == "["
    places = window.members("]") if is_array else iter(window.peek, "")

    has_labels = False
    with contextlib.suppress(RecursionError):  # Reading the file's text reports this.
        for number, _ in enumerate(places):
            if number == _RECORDS_SEARCHED_FOR_LABELS and not has_labels:
                return
            for label in _labels_in(_short_members(window), is_wanted):
                has_labels = True
                yield label


def _short_members(window: "_Window") -> dict[str, object]:
    """Take the next value, and return those of its members that fit the window. Only an object has any."""
    if window.peek() != "{":
        window.skip()
        return {}
    record = window.value()
    if isinstance(record, dict):
        return record

    members = {}
    for _ in window.members("}"):
        key = window.key()
        value = window.value()
        if value is _TOO_LONG:
            window.skip()
        else:
            members[key] = value
    return members


def _labels_in(record: dict[str, object], is_wanted: Callable[[str], bool], parents: str = "") -> Iterator[Label]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _labels_in(value, is_wanted, f"{parents}{key}.")
        elif is_wanted(parents + key):
            yield Label(parents + key, str(value))


def is_description(path: Path, text_key: str, encoding: str) -> bool:
    """Whether the file is one JSON value that holds no records, as a data set's statistics or list of files is."""
    text = ""
    for chunk in read_lines(path, encoding):
        text += chunk
        if len(text) > _DESCRIPTION_CHARACTERS:
            return False
    try:
        value = json.loads(text)
        if isinstance(value, list):
            return not any(_may_be_a_document(item) for item in value)
        return not _holds_text(value, text_key)
    except (ValueError, RecursionError):
        return False


def _may_be_a_document(item: object) -> bool:
    """Numbers, and names of files or labels, are none."""
    if isinstance(item, str):
        return " " in item or not item.isascii()
    return isinstance(item, dict)


def _holds_text(value: object, text_key: str) -> bool:
    """At any depth. A schema's `"text": {"dtype": "string"}` is none, and pandas' `"text": {"0": "..."}` is."""
    if isinstance(value, list):
        return any(_holds_text(item, text_key) for item in value)
    if not isinstance(value, dict):
        return False
    text = value.get(text_key)
    if isinstance(text, str | list) or (isinstance(text, dict) and any(key.isdigit() for key in text)):
        return True
    return _holds_text(list(value.values()), text_key)


def _record(window: "_Window", text_key: str) -> Iterator[Passage]:
    if window.peek() != "{":
        window.skip()  # What is no JSON at all has a message of its own.
        raise window.error(_expected_objects(text_key))
    record = window.value()
    if not isinstance(record, dict):
        yield from _long_record(window, text_key)
    elif text_key not in record:
        raise window.error(_no_key(text_key, list(record)))
    elif _is_missing(record[text_key]):
        yield Passage("")
    elif not isinstance(record[text_key], str):
        raise window.error(f"{text_key!r} is {json.dumps(record[text_key])[:40]}, but must be text.")
    else:
        yield from passages_of([_whole_characters(record[text_key])])


def _is_missing(value: object) -> bool:
    """Python's json module writes pandas' missing values as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _long_record(window: "_Window", text_key: str) -> Iterator[Passage]:
    keys = []
    for _ in window.members("}"):
        key = window.key()
        if key != text_key:
            window.skip()
        elif window.peek() in ("n", "N") and key not in keys:
            window.skip()  # Only null and NaN begin so.
            yield Passage("")
        elif window.peek() != '"' or key in keys:
            raise window.error(f"{text_key!r} must be text, and stand once in its record.")
        else:
            yield from passages_of(window.string())
        keys.append(key)
    if text_key not in keys:
        raise window.error(_no_key(text_key, keys))


def _expected_objects(text_key: str) -> str:
    return f'expected one object per line, like {{"{text_key}": "..."}}, or one array of such objects.'


def _no_key(text_key: str, keys: list[str]) -> str:
    return f"no key {text_key!r}. Set data.text_key. {suggest(text_key, keys[:50])}"


def _whole_characters(text: str) -> str:
    """JSON can escape half of a surrogate pair, which no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Window:
    """A place in a file of JSON, with the text that lies just ahead of it."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path = path
        self._chunks = read_lines(path, encoding)
        self._text = ""
        self._position = 0
        self._lines_before = 0
        self._reaches_the_end = False

    def error(self, problem: str) -> InputError:
        line = self._lines_before + self._text.count("\n", 0, self._position) + 1
        return InputError(f"{self._path}:{line}: {problem}")

    def peek(self) -> str:
        """Passes over white space, and gives the next character. At the end of the file there is none."""
        while True:
            self._fill()
            space = _SPACE.match(self._text, self._position)
            if space is None or space.end() == self._position:
                return self._text[self._position : self._position + 1]
            self._position = space.end()

    def value(self) -> object:
        """Takes the next value, or takes nothing and gives `_TOO_LONG`."""
        self.peek()
        try:
            value, self._position = _DECODER.raw_decode(self._text, self._position)
        except ValueError as error:
            if self._reaches_the_end or self.peek() not in '{["':
                raise self._not_json(getattr(error, "msg", str(error))) from None
            return _TOO_LONG  # Or it is malformed, which taking it apart will show.
        return value

    def skip(self) -> None:
        """Takes the next value, of any length."""
        opening = self.peek()
        if self.value() is not _TOO_LONG:
            return
        if opening == '"':
            for _ in self.string():
                pass
        elif opening == "[":
            for _ in self.members("]"):
                self.skip()
        else:
            for _ in self.members("}"):
                self.key()
                self.skip()

    def members(self, closing: str) -> Iterator[None]:
        """Enters an array or object, and stops before each member, which the caller takes."""
        self._position += 1
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._position += 1
                yield
        self._take(closing)

    def key(self) -> str:
        key = self.value()
        if not isinstance(key, str):
            raise self._not_json("Expecting a key in double quotes")
        self._take(":")
        return key

    def string(self) -> Iterator[str]:
        """Takes the next string, a stretch at a time."""
        self._take('"')
        while True:
            self._fill()
            stretch = _STRETCH.match(self._text, self._position)
            if stretch is None:
                break
            try:
                text = json.loads(f'"{stretch[0]}"')
            except json.JSONDecodeError as error:
                raise self._not_json(error.msg) from None
            self._position = stretch.end()
            yield _whole_characters(text)
        self._take('"')

    def _take(self, character: str) -> None:
        if self.peek() != character:
            raise self._not_json(f"Expecting {character!r}")
        self._position += 1

    def _not_json(self, cause: str) -> InputError:
        return self.error(f"not JSON ({cause.removesuffix(' at')}). Mend this record, or copy the file again.")

    def _fill(self) -> None:
        if self._reaches_the_end or len(self._text) - self._position >= _WINDOW_CHARACTERS:
            return
        self._lines_before += self._text.count("\n", 0, self._position)
        self._text = self._text[self._position :]
        self._position = 0
        for chunk in self._chunks:
            self._text += chunk
            if len(self._text) >= 2 * _WINDOW_CHARACTERS:
                return
        self._reaches_the_end = True

"""A streaming JSON parser that keeps only a window of the file in memory, and parses each value with `json`.

Existing readers do not fit: pyarrow rejects records whose other keys change type, and `json.load` holds a whole array
or a whole record in memory.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from xbackend.data.corpus.plain_text import read_text_with_line_feeds
from xbackend.errors import InputError

#: `JsonStream.read_value` returns this for a value that does not fit the window.
TOO_LONG = object()

#: A value that fits this window is parsed in one call, and a longer one member by member.
_WINDOW_CHARACTERS = 1 << 20
_MAX_QUOTED_KEY = 40
_COMMENT_OR_TRAILING_COMMA = re.compile(r"^(#|//|/\*|[\]}])|,\s*[\]}]")
#: Files that were joined with cat have a U+FEFF, the byte-order mark, between their records.
_WHITE_SPACE = re.compile(r"[\s\ufeff]*")
#: Matches a piece of a string that is shorter than the window, and never ends inside an escape. The alternatives are:
#: ordinary characters, an escaped surrogate pair, any other `\uXXXX`, and a one-character escape such as `\n`.
_STRING_STRETCH = re.compile(r'(?:[^"\\]{1,256}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\w{4}|\\[^u]){1,1024}')


class RepeatedKeyError(Exception):
    """A JSON object has a key twice. The message says which, and what to do."""

    def __init__(self, key: str) -> None:
        super().__init__(
            f"an object has the key {key[:_MAX_QUOTED_KEY]!r} twice, so one value would be lost. "
            "Remove one, or separate the two objects."
        )


def make_object_with_unique_keys(members: list[tuple[str, object]]) -> dict[str, object]:
    """An `object_pairs_hook` for the json module, which raises RepeatedKeyError."""
    result = dict(members)
    if len(result) < len(members):
        key_counts = Counter(key for key, _ in members)
        raise RepeatedKeyError(key_counts.most_common(1)[0][0])
    return result


class JsonStream:
    """A forward-only cursor in a JSON file. Reading a value consumes it. Malformed JSON raises InputError.

    With `unique_keys`, so does an object that has a key twice. Otherwise the last value counts.
    """

    def __init__(self, path: Path, encoding: str, *, unique_keys: bool = False) -> None:
        self._unique_keys = unique_keys
        self._decoder = json.JSONDecoder(object_pairs_hook=make_object_with_unique_keys if unique_keys else None)
        self._path = path
        self._chunks = read_text_with_line_feeds(path, encoding)
        self._window = ""
        self._position = 0
        self._window_reaches_end = False
        #: A position in the window up to which the lines have been counted, and the line there.
        self._counted_position = 0
        self._counted_line = 1

    @property
    def line(self) -> int:
        """The line of the cursor, from 1. Reading it at every record takes linear time in all."""
        self._counted_line += self._window.count("\n", self._counted_position, self._position)
        self._counted_position = self._position
        return self._counted_line

    def error(self, problem: str) -> InputError:
        """Return an error that states `problem` after the file's name and the current line."""
        return InputError(f"{self._path}:{self.line}: {problem}")

    def peek(self) -> str:
        """Skip white space and return the next character, or the empty string at the end of the file."""
        while True:
            self._refill()
            space = _WHITE_SPACE.match(self._window, self._position)
            if space is None or space.end() == self._position:
                return self._window[self._position : self._position + 1]
            self._position = space.end()

    def read_value(self) -> object:
        """Consume and return the next value. If it does not fit the window, consume nothing and return `TOO_LONG`."""
        self.peek()
        try:
            value, self._position = self._decoder.raw_decode(self._window, self._position)
        except RepeatedKeyError as repeated:
            raise self.error(str(repeated)) from None
        except ValueError as error:
            if self._window_reaches_end or self.peek() not in '{["':
                raise self._syntax_error(getattr(error, "msg", str(error))) from None
            return TOO_LONG  # The value may also be malformed, which reading it member by member will show.
        return value

    def read_whole_value(self) -> object:
        """Consume and return the next value, whatever its length."""
        opening = self.peek()
        value = self.read_value()
        if value is not TOO_LONG:
            return value
        if opening == '"':
            return "".join(self.read_string())
        if opening == "[":
            return [self.read_whole_value() for _ in self.visit_members(closing="]")]

        members = {}
        for _ in self.visit_members(closing="}"):
            key = self.read_key()
            if self._unique_keys and key in members:
                raise self.error(str(RepeatedKeyError(key)))
            members[key] = self.read_whole_value()
        return members

    def skip_value(self) -> None:
        """Consume the next value, whatever its length."""
        opening = self.peek()
        if self.read_value() is not TOO_LONG:
            return
        if opening == '"':
            for _ in self.read_string():
                pass
        elif opening == "[":
            for _ in self.visit_members(closing="]"):
                self.skip_value()
        else:
            for _ in self.visit_members(closing="}"):
                self.read_key()
                self.skip_value()

    def read_short_members(self) -> dict[str, object]:
        """Consume the next value, and return it if it is an object, or else `{}`.

        A member whose value does not fit the window is returned as None.
        """
        if self.peek() != "{":
            self.skip_value()
            return {}
        record = self.read_value()
        if isinstance(record, dict):
            return record

        members = {}
        for _ in self.visit_members(closing="}"):
            key = self.read_key()
            members[key] = self.read_short_value()
        return members

    def read_short_value(self) -> object:
        """Consume and return the next value, or None if it does not fit the window."""
        value = self.read_value()
        if value is TOO_LONG:
            self.skip_value()
            return None
        return value

    def visit_members(self, closing: str) -> Iterator[None]:
        """Enter the next array or object, and pause before each member, which the caller must consume.

        The cursor must be at the opening bracket, where `peek` leaves it. `closing` is `]` or `}`. For example:

            for _ in stream.visit_members(closing="}"):
                key = stream.read_key()
                stream.skip_value()
        """
        self._position += 1
        if self.peek() != closing:
            yield
            while self.peek() == ",":
                self._position += 1
                yield
        self._expect(closing)

    def advance_to_member(self, key: str) -> None:
        """Enter the next object, and stop before the value of `key`, which the object must have."""
        self.peek()
        for _ in self.visit_members(closing="}"):
            if self.read_key() == key:
                self.peek()
                return
            self.skip_value()

    def read_key(self) -> str:
        """Consume an object's next key and the colon after it, and return the key."""
        key = self.read_value()
        if not isinstance(key, str):
            raise self._syntax_error("Expecting a key in double quotes")
        self._expect(":")
        return key

    def read_string(self) -> Iterator[str]:
        """Consume the next string, whatever its length, and yield its text in pieces."""
        self._expect('"')
        while True:
            self._refill()
            stretch = _STRING_STRETCH.match(self._window, self._position)
            if stretch is None:
                break
            try:
                text = json.loads(f'"{stretch[0]}"')
            except json.JSONDecodeError as error:
                raise self._syntax_error(error.msg) from None
            self._position = stretch.end()
            yield replace_lone_surrogates(text)
        self._expect('"')

    def _expect(self, character: str) -> None:
        if self.peek() != character:
            raise self._syntax_error(f"Expecting {character!r}")
        self._position += 1

    def _syntax_error(self, cause: str) -> InputError:
        problem = f"not JSON ({cause.removesuffix(' at')}). Fix this record, or copy the file again."
        if _COMMENT_OR_TRAILING_COMMA.search(self._window[self._position :].partition("\n")[0]):
            problem += " JSON has no comments, and no comma before a closing bracket."
        return self.error(problem)

    def _refill(self) -> None:
        """Drop the text that has been consumed and read on, once less than a full window lies ahead."""
        characters_ahead = len(self._window) - self._position
        if self._window_reaches_end or characters_ahead >= _WINDOW_CHARACTERS:
            return

        self._counted_line = self.line
        self._counted_position = 0
        self._window = self._window[self._position :]
        self._position = 0
        for chunk in self._chunks:
            self._window += chunk
            if len(self._window) >= 2 * _WINDOW_CHARACTERS:
                return
        self._window_reaches_end = True


def is_missing_value(value: object) -> bool:
    """Whether the value is null, or the NaN that Python's json module writes for pandas' missing values."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def replace_lone_surrogates(text: str) -> str:
    """Replace each unpaired surrogate with U+FFFD. JSON can contain one as an escape, but tokenizers reject it."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

"""Shell text that remembers where it was written, and which parts of it cannot be known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from xbackend.job.findings import Place

#: Why a piece is unknown. `output` is whatever only running the script would tell, and `branch` is a value that
#: differs between the paths of an undecided condition. `fraction` and `invalid` are arithmetic that bash rejects.
Reason = Literal["unset", "output", "placeholder", "branch", "undecodable", "fraction", "invalid"]
WHITE_SPACE = " \t\n"


@dataclass(frozen=True)
class Piece:
    #: For an unknown piece, how it was written.
    text: str
    place: Place
    unknown: Reason | None = None
    #: The flags that an unknown piece may stand for.
    flags: tuple[str, ...] = ()
    #: The texts that an unknown piece may stand for, if all of them can be listed.
    choices: tuple[str, ...] = ()
    #: It is a variable that is not set. bash puts nothing there, and the piece is kept so that it can be reported.
    is_empty: bool = False
    #: It is unknown and was not quoted, so it may stand for any number of words.
    splits: bool = False
    #: It is unknown, but holds no shell code: a date, a number or a host's name.
    is_inert: bool = False
    #: It is `~`, which a job keeps as it is. The folder that it stands for is unknown.
    is_home: bool = False

    @property
    def is_exact(self) -> bool:
        return self.is_empty or not (self.unknown or self.is_home)

    def derived(self) -> "Piece":
        """What is computed from this piece: unknown for the same reason."""
        return Piece(self.text, self.place, self.unknown or "output", flags=self.flags)


class Unknown(Exception):
    """The result depends on `piece`, or without one, on something that is not modelled."""

    def __init__(self, piece: Piece | None = None) -> None:
        self.piece = piece

    def as_piece(self, written: str, place: Place) -> Piece:
        if self.piece:
            return self.piece.derived()
        return Piece(written, place, "output")


@dataclass(frozen=True)
class Text:
    pieces: tuple[Piece, ...] = ()

    @classmethod
    def of(cls, text: object, place: Place) -> "Text":
        return cls((Piece(str(text), place),))

    def __str__(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.pieces + other.pieces)

    @property
    def gap(self) -> Piece | None:
        """Its first unknown piece. One that did not decode comes before the others, since that is an error."""
        gaps = [piece for piece in self.pieces if piece.unknown]
        return min(gaps, key=lambda piece: piece.unknown != "undecodable", default=None)

    @property
    def plain(self) -> str | None:
        """What bash makes of it in an empty environment, if that is known. The home folder is written `~`."""
        if any(piece.unknown and not piece.is_empty for piece in self.pieces):
            return None
        return self.known_part

    @property
    def exact(self) -> str | None:
        """Like `plain`, but fit to compute with: the home folder counts as unknown."""
        if all(piece.is_exact for piece in self.pieces):
            return self.known_part
        return None

    @property
    def known_part(self) -> str:
        return "".join(piece.text for piece in self.pieces if not piece.unknown)

    @property
    def known_start(self) -> str:
        """The characters before its first unknown piece."""
        start = ""
        for piece in self.pieces:
            if piece.unknown or piece.is_home:
                break
            start += piece.text
        return start

    @property
    def below_home(self) -> str | None:
        """The path after the home folder, from its slash, if the text is such a path."""
        pieces = [piece for piece in self.pieces if piece.text]
        if not pieces or not pieces[0].is_home:
            return None
        rest = Text(tuple(pieces[1:])).exact
        return rest if rest and rest.startswith("/") else None

    @property
    def is_blank(self) -> bool | None:
        """Whether the text has no characters, or None if that is unknown."""
        if self.exact is not None:
            return not self.exact
        # White space beside an unknown piece is not there if that piece is empty: `$(echo; true)` strips it.
        if self.known_part.strip(WHITE_SPACE):
            return False
        return None

    @property
    def vanishes(self) -> bool:
        """As a word: it is only unquoted variables that are not set, so bash drops it."""
        return bool(self.pieces) and all(piece.is_empty and piece.splits for piece in self.pieces)

    @property
    def is_uncounted(self) -> bool:
        """As a word: it may stand for any number of words."""
        return any(piece.splits and not piece.is_empty for piece in self.pieces)

    def require(self) -> str:
        """Its exact text. Raises Unknown if it has none."""
        inexact = Text(tuple(piece for piece in self.pieces if not piece.is_exact))
        if inexact.pieces:
            raise Unknown(inexact.gap)
        return self.known_part

    def after(self, count: int) -> "Text":
        """Without its first `count` characters."""
        kept = []
        for piece in self.pieces:
            if count <= 0:
                kept.append(piece)
            elif count < len(piece.text):
                kept.append(replace(piece, text=piece.text[count:]))
            count -= len(piece.text)
        return Text(tuple(kept))

    def strip_start(self, characters: str) -> "Text":
        """Remove `characters` from the start, also after variables that are not set, up to any other unknown piece."""
        return Text(_stripped(self.pieces, lambda text: text.lstrip(characters)))

    def strip_end(self, characters: str) -> "Text":
        """Remove `characters` from the end, as `strip_start` does from the start."""
        backwards = _stripped(self.pieces[::-1], lambda text: text.rstrip(characters))
        return Text(backwards[::-1])

    def as_one_word(self) -> "Text":
        return Text(tuple(replace(piece, splits=False) if piece.splits else piece for piece in self.pieces))


def _stripped(pieces: tuple[Piece, ...], strip: Callable[[str], str]) -> tuple[Piece, ...]:
    """Apply `strip` to the first pieces, until one of them keeps some text or is unknown."""
    unset: list[Piece] = []
    for index, piece in enumerate(pieces):
        if piece.is_empty:
            unset.append(piece)
        elif piece.unknown:
            return (*unset, *pieces[index:])
        elif strip(piece.text):
            shortened = replace(piece, text=strip(piece.text))
            return (*unset, shortened, *pieces[index + 1 :])
    return tuple(unset)


def unknown_text(written: str, place: Place, *, is_inert: bool = False) -> Text:
    """What only running the script would tell."""
    return Text((Piece(written, place, "output", is_inert=is_inert),))


def from_home(rest: str, place: Place) -> Text:
    return Text((Piece("~", place, is_home=True), Piece(rest, place)))


def unset_text(name: str, place: Place) -> Text:
    return Text((Piece(f"${name}", place, "unset", is_empty=True),))


def any_words(piece: Piece) -> Text:
    """A word that stands for a list of which nothing is known, not even its length."""
    return Text((replace(piece, splits=True, is_empty=False),))


def joined(words: Iterable[Text], separator: str, place: Place) -> Text:
    pieces: list[Piece] = []
    is_first = True
    for word in words:
        if not word.vanishes:
            if not is_first:
                pieces.append(Piece(separator, place))
            is_first = False
        pieces += word.as_one_word().pieces
    return Text(tuple(pieces))


def counted(words: Iterable[Text]) -> list[Text]:
    """The words that bash has. Raises Unknown if their number is unknown."""
    kept = [word for word in words if not word.vanishes]
    for word in kept:
        if word.is_uncounted:
            raise Unknown(word.gap)
    return kept


def leading(words: Iterable[Text]) -> list[Text]:
    """The first words, as far as their positions are known."""
    kept = []
    for word in words:
        if word.is_uncounted:
            break
        if not word.vanishes:
            kept.append(word)
    return kept


def require_ascii(text: str) -> str:
    """Beyond ASCII, what a character or a letter is depends on the machine's locale."""
    if not text.isascii():
        raise Unknown
    return text


def names(listing: str) -> frozenset[str]:
    """Of a table that is written as words."""
    return frozenset(listing.split())

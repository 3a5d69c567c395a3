"""Shell text that remembers where it was written, and which parts of it cannot be known."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from xbackend.job.findings import Place

#: Why a fragment is unknown. `output` is whatever only running the script would tell, and `branch` is a value that
#: differs between the paths of an undecided condition. `fraction` and `invalid` are arithmetic that bash rejects.
Reason = Literal["unset", "output", "placeholder", "branch", "undecodable", "fraction", "invalid"]
WHITE_SPACE = " \t\n"


@dataclass(frozen=True)
class Fragment:
    """A stretch of shell text that is either wholly known or wholly unknown."""

    #: For an unknown fragment, how it was written.
    text: str
    place: Place
    #: Why the fragment is unknown, or None if it is known.
    unknown: Reason | None = None
    #: The flags that an unknown fragment may stand for.
    flags: tuple[str, ...] = ()
    #: The texts that an unknown fragment may stand for, if all of them can be listed.
    choices: tuple[str, ...] = ()
    #: For a variable that is not set, bash puts nothing. The fragment is kept so that it can be reported.
    is_unset: bool = False
    #: An unknown fragment that was not quoted may stand for any number of words.
    splits: bool = False
    #: An inert fragment is unknown but holds no shell code, like a date, a number or a host's name.
    is_inert: bool = False
    #: The fragment is `~`. A job keeps that as it is, but the folder that it stands for is unknown.
    is_home: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether bash's text for the fragment is known, character for character."""
        return self.is_unset or not (self.unknown or self.is_home)

    def derived(self) -> "Fragment":
        """Return the fragment for a value that is computed from this one, and is unknown for the same reason."""
        return Fragment(self.text, self.place, self.unknown or "output", flags=self.flags)


class Unknown(Exception):
    """A result depends on the unknown `fragment`, or without one, on something that is not modelled."""

    def __init__(self, fragment: Fragment | None = None) -> None:
        self.fragment = fragment

    def as_fragment(self, written: str, place: Place) -> Fragment:
        """Return a fragment to stand for the result. Where no cause is known, it is shown as `written`."""
        if self.fragment:
            return self.fragment.derived()
        return Fragment(written, place, "output")


@dataclass(frozen=True)
class Text:
    """A word or a variable's value, as a row of fragments. `str` shows the unknown ones as they were written."""

    fragments: tuple[Fragment, ...] = ()

    @classmethod
    def known(cls, text: object, place: Place) -> "Text":
        """Return `str(text)` as known text."""
        return cls((Fragment(str(text), place),))

    def __str__(self) -> str:
        return "".join(fragment.text for fragment in self.fragments)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.fragments + other.fragments)

    @property
    def place(self) -> Place:
        """Where the text begins. The text must have a fragment."""
        return self.fragments[0].place

    @property
    def unknown_part(self) -> Fragment | None:
        """The first unknown fragment. Bytes that did not decode come before the others, since they are an error."""
        unknown = [fragment for fragment in self.fragments if fragment.unknown]
        for fragment in unknown:
            if fragment.unknown == "undecodable":
                return fragment
        return unknown[0] if unknown else None

    @property
    def plain(self) -> str | None:
        """The text that bash gives in an empty environment, with `~` for the home folder. None if it is unknown."""
        if any(fragment.unknown and not fragment.is_unset for fragment in self.fragments):
            return None
        return self.known_part

    @property
    def exact(self) -> str | None:
        """The text to compute with. Unlike `plain`, it is None if it holds the home folder."""
        if all(fragment.is_exact for fragment in self.fragments):
            return self.known_part
        return None

    @property
    def known_part(self) -> str:
        """The text without its unknown fragments."""
        return "".join(fragment.text for fragment in self.fragments if not fragment.unknown)

    @property
    def known_start(self) -> str:
        """The characters before the first unknown fragment."""
        start = ""
        for fragment in self.fragments:
            if fragment.unknown or fragment.is_home:
                break
            start += fragment.text
        return start

    @property
    def below_home(self) -> str | None:
        """For a known path below the home folder, the part from the slash after `~`. Otherwise None."""
        fragments = [fragment for fragment in self.fragments if fragment.text]
        if not fragments or not fragments[0].is_home:
            return None
        rest = Text(tuple(fragments[1:])).exact
        return rest if rest and rest.startswith("/") else None

    @property
    def is_blank(self) -> bool | None:
        """Whether the text has no characters, or None if that is unknown."""
        if self.exact is not None:
            return not self.exact
        # White space beside an unknown fragment is not there if that fragment is empty: `$(echo; true)` strips it.
        if self.known_part.strip(WHITE_SPACE):
            return False
        return None

    @property
    def expands_to_nothing(self) -> bool:
        """Whether this word is only unquoted variables that are not set, so that bash drops it."""
        return bool(self.fragments) and all(fragment.is_unset and fragment.splits for fragment in self.fragments)

    @property
    def has_unknown_count(self) -> bool:
        """Whether this word may stand for any number of words."""
        return any(fragment.splits and not fragment.is_unset for fragment in self.fragments)

    def require_exact(self) -> str:
        """Return the exact text. Raises Unknown if a part of it is unknown."""
        inexact = Text(tuple(fragment for fragment in self.fragments if not fragment.is_exact))
        if inexact.fragments:
            raise Unknown(inexact.unknown_part)
        return self.known_part

    def after(self, count: int) -> "Text":
        """Return the text without its first `count` characters."""
        kept = []
        for fragment in self.fragments:
            if count <= 0:
                kept.append(fragment)
            elif count < len(fragment.text):
                kept.append(replace(fragment, text=fragment.text[count:]))
            count -= len(fragment.text)
        return Text(tuple(kept))

    def strip_start(self, characters: str) -> "Text":
        """Remove `characters` from the start, passing over variables that are not set."""
        return Text(_stripped(self.fragments, lambda text: text.lstrip(characters)))

    def strip_end(self, characters: str) -> "Text":
        """Remove `characters` from the end, as `strip_start` does from the start."""
        backwards = _stripped(self.fragments[::-1], lambda text: text.rstrip(characters))
        return Text(backwards[::-1])

    def as_one_word(self) -> "Text":
        """Return the text as if it were quoted, so that its unknown fragments do not split."""
        fragments = []
        for fragment in self.fragments:
            if fragment.splits:
                fragment = replace(fragment, splits=False)
            fragments.append(fragment)
        return Text(tuple(fragments))


def _stripped(fragments: tuple[Fragment, ...], strip: Callable[[str], str]) -> tuple[Fragment, ...]:
    """Apply `strip` to the first fragments, until one of them keeps some text or is unknown."""
    unset: list[Fragment] = []
    for index, fragment in enumerate(fragments):
        if fragment.is_unset:
            unset.append(fragment)
        elif fragment.unknown:
            return (*unset, *fragments[index:])
        elif strip(fragment.text):
            shortened = replace(fragment, text=strip(fragment.text))
            return (*unset, shortened, *fragments[index + 1 :])
    return tuple(unset)


def unknown_text(written: str, place: Place, *, is_inert: bool = False) -> Text:
    """Return text that only running the script would tell. Messages show it as `written`."""
    return Text((Fragment(written, place, "output", is_inert=is_inert),))


def from_home(rest: str, place: Place) -> Text:
    """Return the home folder, followed by `rest`."""
    return Text((Fragment("~", place, is_home=True), Fragment(rest, place)))


def unset_text(name: str, place: Place) -> Text:
    """Return the value of a variable that is not set."""
    return Text((Fragment(f"${name}", place, "unset", is_unset=True),))


def unknown_words(fragment: Fragment) -> Text:
    """Return a word that stands for a list of which nothing is known, not even its length."""
    return Text((replace(fragment, splits=True, is_unset=False),))


def join_words(words: Iterable[Text], separator: str, place: Place) -> Text:
    """Join words into one, with `separator` between those that bash keeps."""
    fragments: list[Fragment] = []
    is_first = True
    for word in words:
        if not word.expands_to_nothing:
            if not is_first:
                fragments.append(Fragment(separator, place))
            is_first = False
        fragments += word.as_one_word().fragments
    return Text(tuple(fragments))


def require_known_count(words: Iterable[Text]) -> list[Text]:
    """Return the words that bash keeps. Raises Unknown if their number is unknown."""
    kept = [word for word in words if not word.expands_to_nothing]
    for word in kept:
        if word.has_unknown_count:
            raise Unknown(word.unknown_part)
    return kept


def words_at_known_positions(words: Iterable[Text]) -> list[Text]:
    """Return the words that bash keeps, up to the first that stands for an unknown number."""
    kept = []
    for word in words:
        if word.has_unknown_count:
            break
        if not word.expands_to_nothing:
            kept.append(word)
    return kept


def require_ascii(text: str) -> str:
    """Return the text, or raise Unknown beyond ASCII, where the locale decides what a character is."""
    if not text.isascii():
        raise Unknown
    return text


def name_set(listing: str) -> frozenset[str]:
    """Return the names in a table that is written as words between spaces."""
    return frozenset(listing.split())

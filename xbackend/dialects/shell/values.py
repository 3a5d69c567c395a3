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
    #: For an unknown fragment, how it was written.
    text: str
    place: Place
    unknown: Reason | None = None
    #: The flags that an unknown fragment may stand for.
    flags: tuple[str, ...] = ()
    #: The texts that an unknown fragment may stand for, if all of them can be listed.
    choices: tuple[str, ...] = ()
    #: It is a variable that is not set. bash puts nothing there, and the fragment is kept so that it can be reported.
    is_unset: bool = False
    #: It is unknown and was not quoted, so it may stand for any number of words.
    splits: bool = False
    #: It is unknown, but holds no shell code: a date, a number or a host's name.
    is_inert: bool = False
    #: It is `~`, which a job keeps as it is. The folder that it stands for is unknown.
    is_home: bool = False

    @property
    def is_exact(self) -> bool:
        return self.is_unset or not (self.unknown or self.is_home)

    def derived(self) -> "Fragment":
        """What is computed from this fragment: unknown for the same reason."""
        return Fragment(self.text, self.place, self.unknown or "output", flags=self.flags)


class Unknown(Exception):
    """The result depends on `fragment`, or without one, on something that is not modelled."""

    def __init__(self, fragment: Fragment | None = None) -> None:
        self.fragment = fragment

    def as_fragment(self, written: str, place: Place) -> Fragment:
        if self.fragment:
            return self.fragment.derived()
        return Fragment(written, place, "output")


@dataclass(frozen=True)
class Text:
    fragments: tuple[Fragment, ...] = ()

    @classmethod
    def known(cls, text: object, place: Place) -> "Text":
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
        """Its first unknown fragment. One that did not decode comes before the others, since that is an error."""
        unknown_parts = [fragment for fragment in self.fragments if fragment.unknown]
        return min(unknown_parts, key=lambda fragment: fragment.unknown != "undecodable", default=None)

    @property
    def plain(self) -> str | None:
        """What bash makes of it in an empty environment, if that is known. The home folder is written `~`."""
        if any(fragment.unknown and not fragment.is_unset for fragment in self.fragments):
            return None
        return self.known_part

    @property
    def exact(self) -> str | None:
        """Like `plain`, but fit to compute with: the home folder counts as unknown."""
        if all(fragment.is_exact for fragment in self.fragments):
            return self.known_part
        return None

    @property
    def known_part(self) -> str:
        return "".join(fragment.text for fragment in self.fragments if not fragment.unknown)

    @property
    def known_start(self) -> str:
        """The characters before its first unknown fragment."""
        start = ""
        for fragment in self.fragments:
            if fragment.unknown or fragment.is_home:
                break
            start += fragment.text
        return start

    @property
    def below_home(self) -> str | None:
        """The path after the home folder, from its slash, if the text is such a path."""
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
        """As a word: it is only unquoted variables that are not set, so bash drops it."""
        return bool(self.fragments) and all(fragment.is_unset and fragment.splits for fragment in self.fragments)

    @property
    def has_unknown_count(self) -> bool:
        """As a word: it may stand for any number of words."""
        return any(fragment.splits and not fragment.is_unset for fragment in self.fragments)

    def require_exact(self) -> str:
        """Its exact text. Raises Unknown if it has none."""
        inexact = Text(tuple(fragment for fragment in self.fragments if not fragment.is_exact))
        if inexact.fragments:
            raise Unknown(inexact.unknown_part)
        return self.known_part

    def after(self, count: int) -> "Text":
        """Without its first `count` characters."""
        kept = []
        for fragment in self.fragments:
            if count <= 0:
                kept.append(fragment)
            elif count < len(fragment.text):
                kept.append(replace(fragment, text=fragment.text[count:]))
            count -= len(fragment.text)
        return Text(tuple(kept))

    def strip_start(self, characters: str) -> "Text":
        """Remove `characters` from the start, also after variables that are not set, up to any other unknown fragment."""
        return Text(_stripped(self.fragments, lambda text: text.lstrip(characters)))

    def strip_end(self, characters: str) -> "Text":
        """Remove `characters` from the end, as `strip_start` does from the start."""
        backwards = _stripped(self.fragments[::-1], lambda text: text.rstrip(characters))
        return Text(backwards[::-1])

    def as_one_word(self) -> "Text":
        return Text(
            tuple(replace(fragment, splits=False) if fragment.splits else fragment for fragment in self.fragments)
        )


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
    """What only running the script would tell."""
    return Text((Fragment(written, place, "output", is_inert=is_inert),))


def from_home(rest: str, place: Place) -> Text:
    return Text((Fragment("~", place, is_home=True), Fragment(rest, place)))


def unset_text(name: str, place: Place) -> Text:
    return Text((Fragment(f"${name}", place, "unset", is_unset=True),))


def unknown_words(fragment: Fragment) -> Text:
    """A word that stands for a list of which nothing is known, not even its length."""
    return Text((replace(fragment, splits=True, is_unset=False),))


def join_words(words: Iterable[Text], separator: str, place: Place) -> Text:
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
    """The words that bash has. Raises Unknown if their number is unknown."""
    kept = [word for word in words if not word.expands_to_nothing]
    for word in kept:
        if word.has_unknown_count:
            raise Unknown(word.unknown_part)
    return kept


def words_at_known_positions(words: Iterable[Text]) -> list[Text]:
    """The first words, as far as their positions are known."""
    kept = []
    for word in words:
        if word.has_unknown_count:
            break
        if not word.expands_to_nothing:
            kept.append(word)
    return kept


def require_ascii(text: str) -> str:
    """Beyond ASCII, what a character or a letter is depends on the machine's locale."""
    if not text.isascii():
        raise Unknown
    return text


def name_set(listing: str) -> frozenset[str]:
    """Of a table that is written as words."""
    return frozenset(listing.split())

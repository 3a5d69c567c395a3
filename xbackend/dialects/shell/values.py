"""The shell reader's string type, `SymbolicText`, in which some parts may be unknown.

The reader executes nothing, so it cannot know a value such as `run-$(date +%F)` in full. It stores that value as two
`Fragment`s: the known `run-`, and an unknown one that is displayed as `$(date +%F)`. Each fragment also records the
file and line where it was written, so that messages can point there.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from xbackend.job.findings import SourceLocation

#: Why a fragment is unknown.
Reason = Literal[
    "unset",  # The variable is not set.
    "output",  # Only running the script would reveal the value, as with a program's output.
    "placeholder",  # The script has a blank to fill in, such as `<your path>`.
    "branch",  # The value depends on a condition whose result is unknown.
    "undecodable",  # The bytes are not valid in the file's encoding.
    "fraction",  # bash rejects the arithmetic because it has a fraction.
    "invalid",  # bash rejects the arithmetic for another reason.
]
WHITE_SPACE = " \t\n"


@dataclass(frozen=True)
class Fragment:
    """A stretch of shell text that is either wholly known or wholly unknown."""

    #: The characters of a known fragment. For an unknown one, the source text to display, such as `$(date)`.
    text: str
    location: SourceLocation
    #: Why the fragment is unknown, or None if it is known.
    unknown_reason: Reason | None = None
    #: Command-line flags, such as `--fp16`, that an unknown fragment may contain.
    flags: tuple[str, ...] = ()
    #: Every value that an unknown fragment may have. Empty if the values cannot be listed.
    choices: tuple[str, ...] = ()
    #: True for an unset variable. bash expands it to nothing, but the reader keeps it in order to report it.
    is_unset: bool = False
    #: True for an unknown fragment outside quotes, which word splitting may turn into any number of words.
    may_split: bool = False
    #: True for an unknown fragment that cannot contain shell code, such as a date, a number or a host name.
    cannot_be_code: bool = False
    #: True for the home folder. It is displayed as `~`, but its real path on the target machine is unknown.
    is_home_folder: bool = False

    @property
    def has_known_value(self) -> bool:
        """Whether bash's text for the fragment is known, character for character."""
        return self.is_unset or not (self.unknown_reason or self.is_home_folder)

    def derive_unknown(self) -> "Fragment":
        """Return an unknown fragment for a result that is computed from this one, such as `$((N + 1))` from `$N`.

        The result keeps the display text, the location, the reason and the flags. The other fields are reset.
        """
        return Fragment(self.text, self.location, self.unknown_reason or "output", flags=self.flags)


class CannotEvaluate(Exception):
    """Raised when the reader cannot compute a result. A caller catches it and records the result as unknown.

    `fragment` is the unknown input that caused the failure. It is None if the cause is an unsupported feature.
    """

    def __init__(self, fragment: Fragment | None = None) -> None:
        self.fragment = fragment

    def to_fragment(self, written: str, location: SourceLocation) -> Fragment:
        """Return an unknown fragment for the result. Without an unknown input, it is displayed as `written`."""
        if self.fragment:
            return self.fragment.derive_unknown()
        return make_unknown_fragment(written, location)


@dataclass(frozen=True)
class SymbolicText:
    """A word or a variable's value, as a sequence of known and unknown fragments.

    The string views differ in how they treat what is not known:

        text          known_prefix   known_part   known_value   known_value_with_tilde
        a$(date)b     "a"            "ab"         None          None
        a${UNSET}b    "a"            "ab"         "ab"          "ab"
        ~/data        ""             "~/data"     None          "~/data"

    `str(text)` is for messages, and shows each unknown fragment as it was written.
    """

    fragments: tuple[Fragment, ...] = ()

    @classmethod
    def known(cls, text: object, location: SourceLocation) -> "SymbolicText":
        """Return `str(text)` as known text."""
        return cls((Fragment(str(text), location),))

    def __str__(self) -> str:
        return "".join(fragment.text for fragment in self.fragments)

    def __add__(self, other: "SymbolicText") -> "SymbolicText":
        return SymbolicText(self.fragments + other.fragments)

    @property
    def location(self) -> SourceLocation:
        """Where the text begins. The text must have a fragment."""
        return self.fragments[0].location

    @property
    def unknown_part(self) -> Fragment | None:
        """The first unknown fragment, or None. An undecodable fragment takes priority, since it is an error."""
        unknown = [fragment for fragment in self.fragments if fragment.unknown_reason]
        for fragment in unknown:
            if fragment.unknown_reason == "undecodable":
                return fragment
        return unknown[0] if unknown else None

    @property
    def known_value_with_tilde(self) -> str | None:
        """The text that bash gives in an empty environment, with `~` for the home folder. None if it is unknown."""
        if any(fragment.unknown_reason and not fragment.is_unset for fragment in self.fragments):
            return None
        return self.known_part

    @property
    def known_value(self) -> str | None:
        """The string that bash computes, or None if the text contains an unknown value or the home folder."""
        if all(fragment.has_known_value for fragment in self.fragments):
            return self.known_part
        return None

    @property
    def known_part(self) -> str:
        """The text without its unknown fragments."""
        return "".join(fragment.text for fragment in self.fragments if not fragment.unknown_reason)

    @property
    def known_prefix(self) -> str:
        """The characters before the first fragment that is unknown, unset or the home folder."""
        start = ""
        for fragment in self.fragments:
            if fragment.unknown_reason or fragment.is_home_folder:
                break
            start += fragment.text
        return start

    @property
    def path_below_home(self) -> str | None:
        """For a known path in the home folder, the part after `~`, such as `/data` for `~/data`. Otherwise None."""
        fragments = [fragment for fragment in self.fragments if fragment.text]
        if not fragments or not fragments[0].is_home_folder:
            return None
        rest = SymbolicText(tuple(fragments[1:])).known_value
        return rest if rest and rest.startswith("/") else None

    @property
    def is_empty(self) -> bool | None:
        """Whether the text has no characters, or None if that is unknown."""
        if self.known_value is not None:
            return not self.known_value
        # Known white space proves nothing: if the unknown part after it is empty, `$(...)` strips trailing newlines.
        if self.known_part.strip(WHITE_SPACE):
            return False
        return None

    @property
    def expands_to_nothing(self) -> bool:
        """Whether this word is only unquoted variables that are not set, so that bash drops it."""
        return bool(self.fragments) and all(fragment.is_unset and fragment.may_split for fragment in self.fragments)

    @property
    def has_unknown_word_count(self) -> bool:
        """Whether this word may split into an unknown number of words, as an unquoted `$(ls)` does."""
        return any(fragment.may_split and not fragment.is_unset for fragment in self.fragments)

    def require_known(self) -> str:
        """Return `known_value`. Raises CannotEvaluate if a part of it is unknown."""
        inexact = SymbolicText(tuple(fragment for fragment in self.fragments if not fragment.has_known_value))
        if inexact.fragments:
            raise CannotEvaluate(inexact.unknown_part)
        return self.known_part

    def drop_prefix(self, count: int) -> "SymbolicText":
        """Return the text without its first `count` characters."""
        kept = []
        for fragment in self.fragments:
            if count <= 0:
                kept.append(fragment)
            elif count < len(fragment.text):
                kept.append(replace(fragment, text=fragment.text[count:]))
            count -= len(fragment.text)
        return SymbolicText(tuple(kept))

    def strip_start(self, characters: str) -> "SymbolicText":
        """Remove `characters` from the start, passing over variables that are not set."""
        return SymbolicText(_strip_leading_fragments(self.fragments, lambda text: text.lstrip(characters)))

    def strip_end(self, characters: str) -> "SymbolicText":
        """Remove `characters` from the end, as `strip_start` does from the start."""
        backwards = _strip_leading_fragments(self.fragments[::-1], lambda text: text.rstrip(characters))
        return SymbolicText(backwards[::-1])

    def as_one_word(self) -> "SymbolicText":
        """Return the text as if it were quoted, so that its unknown fragments do not split."""
        fragments = []
        for fragment in self.fragments:
            if fragment.may_split:
                fragment = replace(fragment, may_split=False)
            fragments.append(fragment)
        return SymbolicText(tuple(fragments))


def _strip_leading_fragments(fragments: tuple[Fragment, ...], strip: Callable[[str], str]) -> tuple[Fragment, ...]:
    """Apply `strip` to the first fragments, until one of them keeps some text or is unknown."""
    unset: list[Fragment] = []
    for index, fragment in enumerate(fragments):
        if fragment.is_unset:
            unset.append(fragment)
        elif fragment.unknown_reason:
            return (*unset, *fragments[index:])
        elif strip(fragment.text):
            shortened = replace(fragment, text=strip(fragment.text))
            return (*unset, shortened, *fragments[index + 1 :])
    return tuple(unset)


def make_unknown_fragment(written: str, location: SourceLocation, *, cannot_be_code: bool = False) -> Fragment:
    """Return a fragment that only running the script would reveal. Messages display it as `written`."""
    return Fragment(written, location, "output", cannot_be_code=cannot_be_code)


def make_unknown_text(written: str, location: SourceLocation, *, cannot_be_code: bool = False) -> SymbolicText:
    """Return a value that only running the script would reveal. Messages display it as `written`."""
    return SymbolicText((make_unknown_fragment(written, location, cannot_be_code=cannot_be_code),))


def make_home_path(rest: str, location: SourceLocation) -> SymbolicText:
    """Return the home folder, followed by `rest`."""
    return SymbolicText((Fragment("~", location, is_home_folder=True), Fragment(rest, location)))


def make_unset_text(name: str, location: SourceLocation) -> SymbolicText:
    """Return the value of a variable that is not set."""
    return SymbolicText((Fragment(f"${name}", location, "unset", is_unset=True),))


def make_unknown_words(fragment: Fragment) -> SymbolicText:
    """Return one word that represents a list of unknown length and content. `fragment` gives the cause."""
    return SymbolicText((replace(fragment, may_split=True, is_unset=False),))


def join_words(words: Iterable[SymbolicText], separator: str, location: SourceLocation) -> SymbolicText:
    """Join words with `separator`. An unquoted unset variable gets no separator, since bash drops that word."""
    fragments: list[Fragment] = []
    is_first = True
    for word in words:
        if not word.expands_to_nothing:
            if not is_first:
                fragments.append(Fragment(separator, location))
            is_first = False
        fragments += word.as_one_word().fragments
    return SymbolicText(tuple(fragments))


def require_known_word_count(words: Iterable[SymbolicText]) -> list[SymbolicText]:
    """Return the words without unquoted unset variables.

    Raises CannotEvaluate if a word may split into several or none.
    """
    kept = [word for word in words if not word.expands_to_nothing]
    for word in kept:
        if word.has_unknown_word_count:
            raise CannotEvaluate(word.unknown_part)
    return kept


def take_words_at_known_positions(words: Iterable[SymbolicText]) -> list[SymbolicText]:
    """Return the leading words whose positions are certain. For `a $UNSET b $(ls) c`, those are `a` and `b`."""
    kept = []
    for word in words:
        if word.has_unknown_word_count:
            break
        if not word.expands_to_nothing:
            kept.append(word)
    return kept


def require_ascii(text: str) -> str:
    """Return `text` if it is ASCII. Otherwise raise CannotEvaluate, since bash's result would depend on the locale."""
    if not text.isascii():
        raise CannotEvaluate
    return text


def name_set(listing: str) -> frozenset[str]:
    """Return the set of the whitespace-separated names in `listing`."""
    return frozenset(listing.split())

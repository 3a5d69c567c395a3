"""`ValueMerger`, which combines the values that one shell variable has at the end of two branches.

After `if nvidia-smi; then N=8; else N=1; fi`, the merged `N` is an unknown fragment whose `choices` are `1` and `8`.
An unknown fragment also lists the command-line `flags` that it may contain, so that the importer can tell which
settings depend on the condition.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xbackend.dialects.shell.equivalence import (
    UNKNOWN_MARKER,
    are_equivalent_texts,
    are_equivalent_words,
    to_canonical_form,
)
from xbackend.dialects.shell.values import Fragment, SymbolicText, make_unknown_words
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import SourceLocation

#: Matches a long command-line flag, such as `--use-flash-attn`.
_FLAG = re.compile(r"(?<!\S)--[a-zA-Z][\w-]*")
#: Matches a character that could be shell syntax if the text were passed to `eval`.
_SHELL_SYNTAX = re.compile(r"[^\w \t=.,:/+@%-]")
#: The most possible values that are listed for one unknown fragment.
_MAX_CHOICES = 16


@dataclass(frozen=True)
class ValueMerger:
    """Keeps what two values share, and makes the rest unknown. In every method, `name` is the variable's name."""

    #: Where the two branches join.
    location: SourceLocation
    #: If True, a value that differs keeps neither its choices nor its shared flags. Loops need this widening, so that
    #: repeated merging reaches a fixed point.
    widen: bool

    def merge_variable(self, name: str, left: Variable, right: Variable) -> Variable:
        """Merge two versions of a variable, keeping as much as possible.

        - If the attributes differ, the whole value is unknown.
        - If the keys are the same, the elements are merged one by one.
        - Indexed arrays of different lengths keep their common leading elements, unless their indices have gaps.
        """
        attributes = left.attributes | right.attributes
        differing_attributes = left.attributes ^ right.attributes
        unknown = self.make_unknown(name, left.words + right.words)

        differs_in_association = (left.kind == "associative") != (right.kind == "associative")
        if differing_attributes & ~Attribute.EXPORTED or differs_in_association:
            # These attributes change how assignments work, so the result of any later assignment is unknown too.
            unknown_attributes = (attributes | Attribute.UNKNOWN) & ~Attribute.READONLY
            return Variable(attributes=unknown_attributes).with_unknown_value(unknown)

        merged = replace(left, attributes=attributes, kind=left.kind if left.kind == right.kind else "indexed")
        if differing_attributes:
            return merged.with_unknown_value(unknown)

        if left.elements.keys() == right.elements.keys():
            merge_element = self._merge_scalar if merged.kind == "scalar" else self.merge_text
            elements = {key: merge_element(name, text, right.elements[key]) for key, text in left.elements.items()}
            return replace(
                merged,
                elements=elements,
                unindexed_tail=self.merge_words(name, left.unindexed_tail, right.unindexed_tail),
            )

        has_gaps = any(variable.next_index != len(variable.elements) for variable in (left, right))
        if merged.kind != "indexed" or has_gaps:
            return merged.with_unknown_value(unknown)
        array = Variable.from_words(self.merge_words(name, left.words, right.words))
        return replace(array, attributes=attributes)

    def merge_words(
        self, name: str, left: Sequence[SymbolicText], right: Sequence[SymbolicText]
    ) -> tuple[SymbolicText, ...]:
        """Return the words that both lists begin with, and one unknown word for the rest."""
        if left is right or are_equivalent_words(left, right):
            return tuple(left)

        shared: list[SymbolicText] = []
        for left_word, right_word in zip(left, right, strict=False):
            if not are_equivalent_texts(left_word, right_word):
                break
            if self.widen and left_word.has_unknown_word_count:
                break
            shared.append(left_word)

        rest = [*left[len(shared) :], *right[len(shared) :]]
        return (*shared, make_unknown_words(self.make_unknown(name, rest)))

    def merge_text(self, name: str, left: SymbolicText, right: SymbolicText) -> SymbolicText:
        """Return the text if both branches have it. Otherwise it is unknown, with its choices if they are few."""
        if are_equivalent_texts(left, right):
            return left

        fragment = self.make_unknown(name, [left, right])
        left_choices = _list_choices(left)
        right_choices = _list_choices(right)
        choices = sorted({*left_choices, *right_choices})
        if left_choices and right_choices and len(choices) <= _MAX_CHOICES and not self.widen:
            fragment = replace(fragment, choices=tuple(choices))
        return SymbolicText((fragment,))

    def make_unknown(self, name: str, candidates: Sequence[SymbolicText]) -> Fragment:
        """Return the unknown fragment for a variable whose value is one of `candidates`.

        The fragment lists every flag in the candidates. Its reason is `branch`, unless a candidate has undecodable
        bytes or invalid arithmetic, which are more useful to report.
        """
        flags: set[str] = set()
        for text in candidates:
            flags.update(_FLAG.findall(text.known_part))
            for fragment in text.fragments:
                flags.update(fragment.flags)

        cannot_be_code = bool(candidates) and all(_cannot_run_code(text) for text in candidates)
        merged = Fragment(
            f"${name}", self.location, "branch", flags=tuple(sorted(flags)), cannot_be_code=cannot_be_code
        )

        causes = [text.unknown_part for text in candidates if text.unknown_part]
        for cause in causes:
            if cause.unknown_reason == "undecodable":
                return replace(merged, location=cause.location, unknown_reason="undecodable")
        for cause in causes:
            # An arithmetic error creates the second branch by itself, so there is no condition to report.
            if cause.unknown_reason in ("fraction", "invalid"):
                return replace(merged, text=cause.text, location=cause.location, unknown_reason=cause.unknown_reason)
        return merged

    def _merge_scalar(self, name: str, left: SymbolicText, right: SymbolicText) -> SymbolicText:
        """Merge two strings. If one only adds flags around the flags of the other, the shared flags stay known.

        For example, `--lr 1` and `--lr 1 --fp16` merge into `--lr 1` and an unknown fragment that may be `--fp16`.
        """
        if are_equivalent_texts(left, right) or self.widen:
            return self.merge_text(name, left, right)

        shorter, longer = sorted((left, right), key=lambda text: len(to_canonical_form(text)))
        additions = _find_added_flags(shorter, longer)
        if additions is None:
            return self.merge_text(name, left, right)

        space = SymbolicText.known(" ", self.location)
        unknown = self.make_unknown(name, [longer])
        merged = shorter + space
        if additions.before:
            unknown_before = replace(unknown, flags=_list_flags(additions.before))
            merged = SymbolicText((unknown_before,)) + space + merged
        # If the strings differ only in white space, the result still gets one unknown fragment.
        if additions.after or not additions.before:
            unknown_after = replace(unknown, flags=_list_flags(additions.after))
            merged += SymbolicText((unknown_after,)) + space
        return merged


@dataclass(frozen=True)
class _Additions:
    """The text that a longer string has on each side of a shorter one, in canonical form and stripped."""

    before: str
    after: str


def _find_added_flags(shorter: SymbolicText, longer: SymbolicText) -> _Additions | None:
    """Return the flags that `longer` adds around the flags in `shorter`, or None if they differ in any other way."""
    shared = to_canonical_form(shorter).strip()
    # The spaces make the search match whole words only.
    before, found, after = f" {to_canonical_form(longer)} ".partition(f" {shared} ")
    if not found or not shared.startswith("--"):
        return None

    additions = _Additions(before.strip(), after.strip())
    for added in (additions.before, additions.after):
        if added and not added.startswith(("-", UNKNOWN_MARKER)):
            return None
    return additions


def _list_flags(canonical_form: str) -> tuple[str, ...]:
    """Return the distinct flags in a canonical form, including the quoted ones that describe its unknown fragments."""
    without_quotes = canonical_form.replace("'", " ")
    return tuple(dict.fromkeys(_FLAG.findall(without_quotes)))


def _list_choices(text: SymbolicText) -> tuple[str, ...]:
    """Return every string that a text may be, or an empty tuple if they cannot be listed."""
    if text.known_value_with_tilde is not None:
        return (text.known_value_with_tilde,)
    fragments = [fragment for fragment in text.fragments if fragment.text]
    return fragments[0].choices if len(fragments) == 1 else ()


def _cannot_run_code(text: SymbolicText) -> bool:
    """Whether `eval` of the text certainly runs no further code."""
    for fragment in text.fragments:
        if fragment.unknown_reason and not (fragment.cannot_be_code or fragment.is_unset):
            return False
    return not _SHELL_SYNTAX.search(text.known_part)

"""Merges the states of two execution paths, after a condition whose result the shell reader cannot know.

After `if nvidia-smi; then N=8; else N=1; fi`, the merged `N` is an unknown fragment whose `choices` are `1` and `8`.
Anything that is equal on both paths stays known. `ours` and `theirs` are the two paths throughout. An unknown fragment
also lists the command-line `flags` that it may contain, so that the importer can tell which settings are in doubt.

Terms from the rest of the shell reader:

- A `Text` is a string made of known and unknown `Fragment`s. `plain` is the string with `~` left as it is, or None if
  it is unknown; `known_part` is the text without its unknown parts; `unknown_part` is the first unknown fragment, or
  None; `has_unknown_count` marks a word that may split into any number of words, such as `$(ls)`.
- `is_plain_data` marks an unknown value that cannot contain shell code, such as a date. `is_home` marks `~`, whose real
  path is unknown. `splits` marks an unknown fragment that may become any number of words.
- A `Variable` has `elements` by key, and a `tail` of further words whose indices are unknown.
- `state.lost_track_at` is set where the script changes bash's rules in a way that is not modelled. Every later
  expansion is unknown.
- `state.option(name)` is True, False, or None if it is unknown whether the shell option is on.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xbackend.dialects.shell.state import ANYWHERE, UNKNOWN_STATUS, File, State
from xbackend.dialects.shell.store import initial_variable
from xbackend.dialects.shell.values import Fragment, Text, unknown_words
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Place

#: Matches a long command-line flag, such as `--use-flash-attn`.
_FLAG = re.compile(r"(?<!\S)--[a-zA-Z][\w-]*")
#: Matches a character that could be shell syntax if the text were passed to `eval`.
_SHELL_SYNTAX = re.compile(r"[^\w \t=.,:/+@%-]")
#: The most possible values that are listed for one unknown fragment.
_MAX_CHOICES = 16


def merge(ours: State, theirs: State, place: Place, *, coarsely: bool = False) -> State:
    """Return a new state in which only what both paths agree on is known. `place` is where the paths meet.

    With `coarsely`, a value that differs keeps neither its list of choices nor its shared flags. Loops use this, so
    that repeated merging reaches a fixed point.
    """
    merger = _Merger(place, coarsely)
    merged = ours.copy()
    merger.merge_variables(merged, ours, theirs)
    merged.arguments = merger.merge_words("@", ours.arguments, theirs.arguments)
    if ours.status != theirs.status:
        merged.status = UNKNOWN_STATUS

    for name in ours.options | theirs.options:
        if ours.option(name) != theirs.option(name):
            merged.options[name] = None
    for name in ours.functions | theirs.functions:
        bodies = ours.functions.get(name, (None,)) + theirs.functions.get(name, (None,))
        distinct_bodies = {id(body): body for body in bodies}
        merged.functions[name] = tuple(distinct_bodies.values())
    for signal in ours.traps | theirs.traps:
        actions = ours.traps.get(signal, (Text(),)) + theirs.traps.get(signal, (Text(),))
        merged.traps[signal] = tuple(dict.fromkeys(actions))

    if ours.folder != theirs.folder:
        merged.folder = replace(ours.folder, certainty="unknown")
    if ours.folder_stack != theirs.folder_stack:
        merged.folder_stack = None

    merged.created_folders = ours.created_folders & theirs.created_folders
    merged.disk_changes = max(ours.disk_changes, theirs.disk_changes)
    merged.source_names = merger.merge_source_names(ours.source_names, theirs.source_names)
    for path in ours.files | theirs.files:
        merged.files[path] = merger.merge_file(path, ours.files.get(path), theirs.files.get(path))

    for number in ours.descriptors | theirs.descriptors:
        if ours.descriptors.get(number) != theirs.descriptors.get(number):
            merged.descriptors[number] = ANYWHERE

    merged.unreadable_code_at = ours.unreadable_code_at or theirs.unreadable_code_at
    merged.lost_track_at = ours.lost_track_at or theirs.lost_track_at
    return merged


def _signature(text: Text) -> str:
    """Return a string that is equal for texts with the same known characters and the same kinds of unknown parts.

    Each unknown fragment is described between two NULs.
    """
    signature = ""
    for fragment in text.fragments:
        if fragment.unknown or fragment.is_home:
            kind = (fragment.is_unset, fragment.splits, fragment.is_plain_data, fragment.is_home)
            signature += f"\0{(*kind, fragment.flags, fragment.choices)}\0"
        else:
            signature += fragment.text
    return signature


def _agree(ours: Text, theirs: Text) -> bool:
    """Whether two texts are equal, apart from where they were written and how their unknown parts are displayed."""
    return ours is theirs or _signature(ours) == _signature(theirs)


def _all_agree(ours: Sequence[Text], theirs: Sequence[Text]) -> bool:
    return len(ours) == len(theirs) and all(map(_agree, ours, theirs))


def _choices(text: Text) -> tuple[str, ...]:
    """Return every string that a text may be, or an empty tuple if they cannot be listed."""
    if text.plain is not None:
        return (text.plain,)
    fragments = [fragment for fragment in text.fragments if fragment.text]
    return fragments[0].choices if len(fragments) == 1 else ()


def _is_plain_data(text: Text) -> bool:
    """Whether `eval` of the text certainly runs no further code."""
    for fragment in text.fragments:
        if fragment.unknown and not (fragment.is_plain_data or fragment.is_unset):
            return False
    return not _SHELL_SYNTAX.search(text.known_part)


class _Merger:
    """Merges the values of two paths that meet at `place`. A value that differs becomes an unknown fragment."""

    def __init__(self, place: Place, coarsely: bool) -> None:
        self._place = place
        self._coarsely = coarsely

    def merge_variables(self, merged: State, ours: State, theirs: State) -> None:
        """Store the merged variables of every scope in `merged`, which starts as a copy of `ours`."""
        for level, scope in enumerate(merged.scopes):
            for name in ours.scopes[level] | theirs.scopes[level]:
                our_variable = ours.scopes[level].get(name)
                their_variable = theirs.scopes[level].get(name)
                if our_variable is their_variable:
                    continue

                if level == 0:
                    our_variable = our_variable or initial_variable(ours, name)
                    their_variable = their_variable or initial_variable(theirs, name)
                elif our_variable is None or their_variable is None:
                    # The variable is local on one path only, so an assignment may reach the one that it would hide.
                    self._forget_below(merged, name, level)
                    unknown = Variable().with_unknown_value(self._unknown_for(name, []))
                    our_variable = our_variable or unknown
                    their_variable = their_variable or unknown
                scope[name] = self._merge_variable(name, our_variable, their_variable)

        if ours.option_offset != theirs.option_offset:
            self._forget_below(merged, "OPTIND", len(merged.scopes))

    def _forget_below(self, merged: State, name: str, level: int) -> None:
        """Make unknown the innermost variable of this name in the scopes below `level`."""
        holding_scopes = [scope for scope in merged.scopes[:level] if name in scope]
        scope = holding_scopes[-1] if holding_scopes else merged.scopes[0]
        scope[name] = scope.get(name, Variable()).with_unknown_value(self._unknown_for(name, []))

    def _unknown_for(self, name: str, texts: Sequence[Text]) -> Fragment:
        """Return the unknown fragment for the variable `name`, whose value is one of `texts`.

        The fragment lists every flag in the texts. Its reason is `branch`, unless a text has undecodable bytes or
        invalid arithmetic, which are more useful to report.
        """
        flags: set[str] = set()
        for text in texts:
            flags.update(_FLAG.findall(text.known_part))
            for fragment in text.fragments:
                flags.update(fragment.flags)

        is_plain_data = bool(texts) and all(_is_plain_data(text) for text in texts)
        merged = Fragment(f"${name}", self._place, "branch", flags=tuple(sorted(flags)), is_plain_data=is_plain_data)

        causes = [text.unknown_part for text in texts if text.unknown_part]
        for cause in causes:
            if cause.unknown == "undecodable":
                return replace(merged, place=cause.place, unknown="undecodable")
        for cause in causes:
            # An error in arithmetic opens the second path itself, so no condition is to blame.
            if cause.unknown in ("fraction", "invalid"):
                return replace(merged, text=cause.text, place=cause.place, unknown=cause.unknown)
        return merged

    def _merge_text(self, name: str, ours: Text, theirs: Text) -> Text:
        """Return the text if both paths have it. Otherwise it is unknown, with its choices if they are few."""
        if _agree(ours, theirs):
            return ours

        fragment = self._unknown_for(name, [ours, theirs])
        our_choices = _choices(ours)
        their_choices = _choices(theirs)
        choices = sorted({*our_choices, *their_choices})
        if our_choices and their_choices and len(choices) <= _MAX_CHOICES and not self._coarsely:
            fragment = replace(fragment, choices=tuple(choices))
        return Text((fragment,))

    def _merge_variable(self, name: str, ours: Variable, theirs: Variable) -> Variable:
        """Merge two versions of a variable, keeping as much as possible.

        - If the attributes differ, the whole value is unknown.
        - If the keys are the same, the elements are merged one by one.
        - Indexed arrays of different lengths keep their common leading elements, unless their indices have gaps.
        """
        attributes = ours.attributes | theirs.attributes
        differing_attributes = ours.attributes ^ theirs.attributes
        kinds = {ours.kind, theirs.kind}
        cause = self._unknown_for(name, ours.words + theirs.words)

        is_associative_on_one_path = "associative" in kinds and len(kinds) > 1
        if differing_attributes & ~Attribute.EXPORTED or is_associative_on_one_path:
            # Even what a later assignment stores is unknown.
            unknown_attributes = (attributes | Attribute.UNKNOWN) & ~Attribute.READONLY
            return Variable(attributes=unknown_attributes).with_unknown_value(cause)

        merged = replace(ours, attributes=attributes, kind=ours.kind if len(kinds) == 1 else "indexed")
        if differing_attributes:
            return merged.with_unknown_value(cause)

        if ours.elements.keys() == theirs.elements.keys():
            merge_element = self._merge_scalar if merged.kind == "scalar" else self._merge_text
            elements = {key: merge_element(name, text, theirs.elements[key]) for key, text in ours.elements.items()}
            return replace(merged, elements=elements, tail=self.merge_words(name, ours.tail, theirs.tail))

        has_holes = any(variable.next_index != len(variable.elements) for variable in (ours, theirs))
        if merged.kind != "indexed" or has_holes:
            return merged.with_unknown_value(cause)
        array = Variable.array(self.merge_words(name, ours.words, theirs.words))
        return replace(array, attributes=attributes)

    def merge_words(self, name: str, ours: Sequence[Text], theirs: Sequence[Text]) -> tuple[Text, ...]:
        """Return the words that both lists begin with, and one unknown word for the rest."""
        if ours is theirs or _all_agree(ours, theirs):
            return tuple(ours)

        shared: list[Text] = []
        for our_word, their_word in zip(ours, theirs, strict=False):
            if not _agree(our_word, their_word) or (self._coarsely and our_word.has_unknown_count):
                break
            shared.append(our_word)

        rest = [*ours[len(shared) :], *theirs[len(shared) :]]
        return (*shared, unknown_words(self._unknown_for(name, rest)))

    def _merge_scalar(self, name: str, ours: Text, theirs: Text) -> Text:
        """Merge two strings. If one only adds flags around the flags of the other, the shared flags stay known.

        For example, `--lr 1` and `--lr 1 --fp16` merge into `--lr 1` followed by an unknown fragment that may be
        `--fp16`.
        """
        if _agree(ours, theirs) or self._coarsely:
            return self._merge_text(name, ours, theirs)

        shorter, longer = sorted((ours, theirs), key=lambda text: len(_signature(text)))
        shared = _signature(shorter).strip()
        before, found, after = f" {_signature(longer)} ".partition(f" {shared} ")
        shares_flags = bool(found) and shared.startswith("--")
        adds_only_flags = _may_be_flags(before) and _may_be_flags(after)
        if not (shares_flags and adds_only_flags):
            return self._merge_text(name, ours, theirs)

        space = Text.known(" ", self._place)
        added = self._unknown_for(name, [longer])
        merged = shorter + space
        if before.strip():
            added_before = replace(added, flags=_flags_in(before))
            merged = Text((added_before,)) + space + merged
        if after.strip() or not before.strip():
            added_after = replace(added, flags=_flags_in(after))
            merged += Text((added_after,)) + space
        return merged

    def merge_source_names(self, ours: Mapping[str, Text], theirs: Mapping[str, Text]) -> dict[str, Text]:
        """Merge the names under which files were sourced."""
        merged = {**ours, **theirs}
        for file in ours.keys() & theirs.keys():
            merged[file] = self._merge_text("BASH_SOURCE", ours[file], theirs[file])
        return merged

    def merge_file(self, path: str, ours: File | None, theirs: File | None) -> File:
        """Merge a file that the script has written on either path, or on both."""
        if ours and theirs and _agree(ours.text, theirs.text):
            return File(ours.text, is_stale=ours.is_stale or theirs.is_stale)

        texts = [file.text for file in (ours, theirs) if file]
        unknown = replace(self._unknown_for("", texts), text=path)
        return File(Text((unknown,)), is_stale=True)


def _may_be_flags(signature: str) -> bool:
    """Whether a signature is blank, or starts with a flag or with an unknown fragment."""
    return signature.strip()[:1] in ("", "-", "\0")


def _flags_in(signature: str) -> tuple[str, ...]:
    """Return the flags that are written in a signature, and those that its unknown fragments may stand for."""
    without_quotes = signature.replace("'", " ")
    return tuple(dict.fromkeys(_FLAG.findall(without_quotes)))


def states_agree(ours: State, theirs: State) -> bool:
    """Whether two states are equivalent. Loops use this to detect that an iteration has changed nothing."""
    if len(ours.scopes) != len(theirs.scopes) or ours.files.keys() != theirs.files.keys():
        return False

    for our_scope, their_scope in zip(ours.scopes, theirs.scopes, strict=True):
        if our_scope.keys() != their_scope.keys():
            return False
        if not all(_variables_agree(our_scope[name], their_scope[name]) for name in our_scope):
            return False

    for path, our_file in ours.files.items():
        their_file = theirs.files[path]
        if our_file.is_stale != their_file.is_stale or not _agree(our_file.text, their_file.text):
            return False

    # The remaining fields are compared as they are.
    remainder = replace(theirs, scopes=ours.scopes, files=ours.files, arguments=ours.arguments)
    return _all_agree(ours.arguments, theirs.arguments) and remainder == ours


def _variables_agree(ours: Variable, theirs: Variable) -> bool:
    if ours is theirs:
        return True
    if ours.kind != theirs.kind or ours.attributes != theirs.attributes:
        return False
    return ours.elements.keys() == theirs.elements.keys() and _all_agree(ours.words, theirs.words)

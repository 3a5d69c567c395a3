"""What is still known where two paths through a script meet, after a condition that only running it would decide."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xbackend.dialects.shell.state import ANYWHERE, File, State
from xbackend.dialects.shell.store import initial_variable
from xbackend.dialects.shell.values import Fragment, Text, unknown_words
from xbackend.dialects.shell.variables import Attribute, Variable
from xbackend.job.findings import Place

_FLAG = re.compile(r"(?<!\S)--[a-zA-Z][\w-]*")
_SHELL_SYNTAX = re.compile(r"[^\w \t=.,:/+@%-]")
_MAX_CHOICES = 16


def merge(ours: State, theirs: State, place: Place, *, coarsely: bool = False) -> State:
    """`coarsely` keeps no part of a value that differs, so that merging the rounds of a loop comes to an end."""
    merger = _Merger(place, coarsely)
    merged = ours.copy()
    merger.merge_variables(merged, ours, theirs)
    merged.arguments = merger.words("@", ours.arguments, theirs.arguments)
    if ours.status != theirs.status:
        merged.status = None
    for name in ours.options | theirs.options:
        if ours.option(name) != theirs.option(name):
            merged.options[name] = None
    for name in ours.functions | theirs.functions:
        bodies = ours.functions.get(name, (None,)) + theirs.functions.get(name, (None,))
        merged.functions[name] = tuple({id(body): body for body in bodies}.values())
    for signal in ours.traps | theirs.traps:
        actions = ours.traps.get(signal, (Text(),)) + theirs.traps.get(signal, (Text(),))
        merged.traps[signal] = tuple(dict.fromkeys(actions))
    if ours.folder != theirs.folder:
        merged.folder = replace(ours.folder, certainty="unknown")
    if ours.folder_stack != theirs.folder_stack:
        merged.folder_stack = None
    merged.made_folders = ours.made_folders & theirs.made_folders
    merged.disk_changes = max(ours.disk_changes, theirs.disk_changes)
    merged.source_names = merger.source_names(ours.source_names, theirs.source_names)
    for path in ours.files | theirs.files:
        merged.files[path] = merger.file(path, ours.files.get(path), theirs.files.get(path))
    for number in ours.descriptors | theirs.descriptors:
        if ours.descriptors.get(number) != theirs.descriptors.get(number):
            merged.descriptors[number] = ANYWHERE
    merged.unreadable_code_at = ours.unreadable_code_at or theirs.unreadable_code_at
    merged.unmodelled_at = ours.unmodelled_at or theirs.unmodelled_at
    return merged


def _outline(text: Text) -> str:
    """Equal for two texts that have the same known characters, with unknown fragments in the same places."""
    outline = ""
    for fragment in text.fragments:
        if fragment.unknown or fragment.is_home:
            outline += f"\0{fragment.is_unset, fragment.splits, fragment.is_inert, fragment.is_home, fragment.flags, fragment.choices}\0"
        else:
            outline += fragment.text
    return outline


def _agree(ours: Text, theirs: Text) -> bool:
    return ours is theirs or _outline(ours) == _outline(theirs)


def _all_agree(ours: Sequence[Text], theirs: Sequence[Text]) -> bool:
    return len(ours) == len(theirs) and all(map(_agree, ours, theirs))


def _choices(text: Text) -> tuple[str, ...]:
    if text.plain is not None:
        return (text.plain,)
    fragments = [fragment for fragment in text.fragments if fragment.text]
    return fragments[0].choices if len(fragments) == 1 else ()


def _is_inert(text: Text) -> bool:
    has_inert_unknown_parts = all(
        fragment.is_inert or fragment.is_unset for fragment in text.fragments if fragment.unknown
    )
    return has_inert_unknown_parts and not _SHELL_SYNTAX.search(text.known_part)


class _Merger:
    def __init__(self, place: Place, coarsely: bool) -> None:
        self._place = place
        self._coarsely = coarsely

    def merge_variables(self, merged: State, ours: State, theirs: State) -> None:
        for level, scope in enumerate(merged.scopes):
            for name in ours.scopes[level] | theirs.scopes[level]:
                first = ours.scopes[level].get(name)
                second = theirs.scopes[level].get(name)
                if first is second:
                    continue
                if level and not (first and second):
                    self._forget_hidden(merged, name, level)
                    first = first or Variable().forgotten(self._disputed(name, []))
                    second = second or Variable().forgotten(self._disputed(name, []))
                scope[name] = self._variable(
                    name, first or initial_variable(ours, name), second or initial_variable(theirs, name)
                )
        if ours.option_offset != theirs.option_offset:
            self._forget_hidden(merged, "OPTIND", len(merged.scopes))

    def _forget_hidden(self, merged: State, name: str, level: int) -> None:
        """A variable is local on one path only, so an assignment may reach the one that it would hide."""
        holder = next((scope for scope in reversed(merged.scopes[:level]) if name in scope), merged.scopes[0])
        holder[name] = holder.get(name, Variable()).forgotten(self._disputed(name, []))

    def _disputed(self, name: str, texts: Sequence[Text]) -> Fragment:
        flags = _FLAG.findall(" ".join(text.known_part for text in texts))
        flags += [flag for text in texts for fragment in text.fragments for flag in fragment.flags]
        is_inert = bool(texts) and all(map(_is_inert, texts))
        fragment = Fragment(f"${name}", self._place, "branch", flags=tuple(sorted(set(flags))), is_inert=is_inert)
        for text in texts:
            if text.unknown_part and text.unknown_part.unknown == "undecodable":
                return replace(fragment, place=text.unknown_part.place, unknown="undecodable")
        for text in texts:
            # An error in arithmetic opens the second path itself, so no condition is to blame.
            if text.unknown_part and text.unknown_part.unknown in ("fraction", "invalid"):
                return replace(
                    fragment,
                    text=text.unknown_part.text,
                    place=text.unknown_part.place,
                    unknown=text.unknown_part.unknown,
                )
        return fragment

    def _one_of(self, name: str, ours: Text, theirs: Text) -> Text:
        if _agree(ours, theirs):
            return ours
        fragment = self._disputed(name, [ours, theirs])
        choices = sorted({*_choices(ours), *_choices(theirs)})
        if _choices(ours) and _choices(theirs) and len(choices) <= _MAX_CHOICES and not self._coarsely:
            fragment = replace(fragment, choices=tuple(choices))
        return Text((fragment,))

    def _variable(self, name: str, ours: Variable, theirs: Variable) -> Variable:
        attributes = ours.attributes | theirs.attributes
        differing = ours.attributes ^ theirs.attributes
        kinds = {ours.kind, theirs.kind}
        everything = self._disputed(name, ours.words + theirs.words)
        if differing & ~Attribute.EXPORTED or ("associative" in kinds and len(kinds) > 1):
            return Variable(attributes=(attributes | Attribute.UNKNOWN) & ~Attribute.READONLY).forgotten(everything)
        merged = replace(ours, attributes=attributes, kind=ours.kind if len(kinds) == 1 else "indexed")
        if differing:
            return merged.forgotten(everything)
        if ours.elements.keys() == theirs.elements.keys():
            combine = self._scalar if merged.kind == "scalar" else self._one_of
            elements = {key: combine(name, text, theirs.elements[key]) for key, text in ours.elements.items()}
            return replace(merged, elements=elements, tail=self.words(name, ours.tail, theirs.tail))
        is_list = all(variable.next_index == len(variable.elements) for variable in (ours, theirs))
        if merged.kind != "indexed" or not is_list:
            return merged.forgotten(everything)
        return replace(Variable.array(self.words(name, ours.words, theirs.words)), attributes=attributes)

    def words(self, name: str, ours: Sequence[Text], theirs: Sequence[Text]) -> tuple[Text, ...]:
        """The words that both lists begin with, and one unknown for the rest."""
        if ours is theirs or _all_agree(ours, theirs):
            return tuple(ours)
        shared = 0
        while shared < min(len(ours), len(theirs)) and _agree(ours[shared], theirs[shared]):
            if self._coarsely and ours[shared].has_unknown_count:
                break
            shared += 1
        return (*ours[:shared], unknown_words(self._disputed(name, [*ours[shared:], *theirs[shared:]])))

    def _scalar(self, name: str, ours: Text, theirs: Text) -> Text:
        """Where one path adds flags before or after those of the other, the flags that both have stay known."""
        if _agree(ours, theirs) or self._coarsely:
            return self._one_of(name, ours, theirs)
        shorter, longer = sorted((ours, theirs), key=lambda text: len(_outline(text)))
        shared = _outline(shorter).strip()
        before, found, after = f" {_outline(longer)} ".partition(f" {shared} ")
        adds_only_flags = before.strip()[:1] in "-\0" and after.strip()[:1] in "-\0"
        if not (found and shared.startswith("--") and adds_only_flags):
            return self._one_of(name, ours, theirs)
        space = Text.known(" ", self._place)
        disputed = self._disputed(name, [longer])
        merged = shorter + space
        if before.strip():
            merged = Text((replace(disputed, flags=_flags_in(before)),)) + space + merged
        if after.strip() or not before.strip():
            merged += Text((replace(disputed, flags=_flags_in(after)),)) + space
        return merged

    def source_names(self, ours: Mapping[str, Text], theirs: Mapping[str, Text]) -> dict[str, Text]:
        """Merge the names under which files were sourced."""
        merged = {**ours, **theirs}
        for file in ours.keys() & theirs.keys():
            merged[file] = self._one_of("BASH_SOURCE", ours[file], theirs[file])
        return merged

    def file(self, path: str, ours: File | None, theirs: File | None) -> File:
        if ours and theirs and _agree(ours.text, theirs.text):
            return File(ours.text, is_stale=ours.is_stale or theirs.is_stale)
        texts = [file.text for file in (ours, theirs) if file]
        return File(Text((replace(self._disputed("", texts), text=path),)), is_stale=True)


def _flags_in(outline: str) -> tuple[str, ...]:
    """Both those that are written in it, and those that its unknown fragments may stand for."""
    return tuple(dict.fromkeys(_FLAG.findall(outline.replace("'", " "))))


def states_agree(ours: State, theirs: State) -> bool:
    """Whether going on from either would give the same."""
    if len(ours.scopes) != len(theirs.scopes) or ours.files.keys() != theirs.files.keys():
        return False
    for first, second in zip(ours.scopes, theirs.scopes, strict=True):
        if first.keys() != second.keys() or not all(_is_same_variable(first[name], second[name]) for name in first):
            return False
    for path, file in ours.files.items():
        if file.is_stale != theirs.files[path].is_stale or not _agree(file.text, theirs.files[path].text):
            return False
    rest = replace(theirs, scopes=ours.scopes, files=ours.files, arguments=ours.arguments)
    return _all_agree(ours.arguments, theirs.arguments) and rest == ours


def _is_same_variable(ours: Variable, theirs: Variable) -> bool:
    if ours is theirs:
        return True
    if ours.kind != theirs.kind or ours.attributes != theirs.attributes:
        return False
    return ours.elements.keys() == theirs.elements.keys() and _all_agree(ours.words, theirs.words)

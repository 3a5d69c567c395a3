"""Merges the simulated shell states of two branches, after a condition whose result the reader cannot know.

Whatever is the same on both branches stays known, and the rest becomes unknown. `ValueMerger` applies that rule to
strings and arrays, and this module applies it to each field of `State`.
"""

from collections.abc import Mapping
from dataclasses import replace

from xbackend.dialects.shell.equivalence import are_equivalent_texts
from xbackend.dialects.shell.state import UNKNOWN_STATUS, UNKNOWN_TARGET, File, State
from xbackend.dialects.shell.store import get_initial_variable
from xbackend.dialects.shell.syntax import Node
from xbackend.dialects.shell.value_merger import ValueMerger
from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.shell.variables import Variable
from xbackend.job.findings import SourceLocation


def merge_states(left: State, right: State, location: SourceLocation, *, widen: bool = False) -> State:
    """Return a new state in which only what both branches agree on is known. `location` is where they join.

    With `widen`, less is remembered about a value that differs, so that repeated merging in a loop converges.
    """
    merger = ValueMerger(location, widen=widen)
    return replace(
        left,
        scopes=_merge_scopes(merger, left, right),
        arguments=merger.merge_words("@", left.arguments, right.arguments),
        status=left.status if left.status == right.status else UNKNOWN_STATUS,
        options=_merge_options(left, right),
        functions=_merge_functions(left, right),
        traps=_merge_traps(left, right),
        folder=left.folder if left.folder == right.folder else replace(left.folder, certainty="unknown"),
        folder_stack=left.folder_stack if left.folder_stack == right.folder_stack else None,
        virtual_files=_merge_files(merger, left.virtual_files, right.virtual_files),
        created_folders=left.created_folders & right.created_folders,
        disk_changes=max(left.disk_changes, right.disk_changes),
        source_names=_merge_source_names(merger, left.source_names, right.source_names),
        descriptors=_merge_descriptors(left.descriptors, right.descriptors),
        unreadable_code_at=left.unreadable_code_at or right.unreadable_code_at,
        all_unknown_since=left.all_unknown_since or right.all_unknown_since,
    )


def _merge_scopes(merger: ValueMerger, left: State, right: State) -> list[dict[str, Variable]]:
    """Merge the variables of each scope. The scope at level 0 has the global variables."""
    scopes = [dict(scope) for scope in left.scopes]

    def mark_innermost_unknown(name: str, *, below_level: int) -> None:
        defining_scopes = [scope for scope in scopes[:below_level] if name in scope]
        scope = defining_scopes[-1] if defining_scopes else scopes[0]
        scope[name] = scope.get(name, Variable()).with_unknown_value(merger.make_unknown(name, []))

    for level, scope in enumerate(scopes):
        for name in left.scopes[level] | right.scopes[level]:
            left_variable = left.scopes[level].get(name)
            right_variable = right.scopes[level].get(name)
            if left_variable is right_variable:
                continue

            if level == 0:
                left_variable = left_variable or get_initial_variable(left, name)
                right_variable = right_variable or get_initial_variable(right, name)
            elif left_variable is None or right_variable is None:
                # The variable is local on one branch only. On the other, assignments reach the outer variable.
                mark_innermost_unknown(name, below_level=level)
                unknown = Variable().with_unknown_value(merger.make_unknown(name, []))
                left_variable = left_variable or unknown
                right_variable = right_variable or unknown
            scope[name] = merger.merge_variable(name, left_variable, right_variable)

    if left.getopts_offset != right.getopts_offset:
        mark_innermost_unknown("OPTIND", below_level=len(scopes))
    return scopes


def _merge_options(left: State, right: State) -> dict[str, bool | None]:
    """Merge the shell options. One that is on in only one branch becomes None, which means unknown."""
    options = dict(left.options)
    for name in left.options | right.options:
        if left.is_option_on(name) != right.is_option_on(name):
            options[name] = None
    return options


def _merge_functions(left: State, right: State) -> dict[str, tuple[Node | None, ...]]:
    """Return every body that each function may have. None stands for a branch that does not define the function."""
    functions = {}
    for name in left.functions | right.functions:
        bodies = left.functions.get(name, (None,)) + right.functions.get(name, (None,))
        distinct_bodies = {id(body): body for body in bodies}  # Syntax nodes are not hashable.
        functions[name] = tuple(distinct_bodies.values())
    return functions


def _merge_traps(left: State, right: State) -> dict[str, tuple[SymbolicText, ...]]:
    """Return all the code that each signal may run. Empty code stands for a branch that sets no trap."""
    traps = {}
    for signal in left.traps | right.traps:
        handlers = left.traps.get(signal, (SymbolicText(),)) + right.traps.get(signal, (SymbolicText(),))
        traps[signal] = tuple(dict.fromkeys(handlers))
    return traps


def _merge_files(merger: ValueMerger, left: dict[str, File], right: dict[str, File]) -> dict[str, File]:
    """Merge the files that the script has written. A file's text is known only if both branches wrote the same."""
    files = {}
    for path in left | right:
        versions = [branch[path] for branch in (left, right) if path in branch]
        texts = [version.text for version in versions]
        if len(texts) == 2 and are_equivalent_texts(texts[0], texts[1]):
            files[path] = File(texts[0], is_stale=any(version.is_stale for version in versions))
        else:
            # Messages display the file's path, and not a variable's name.
            unknown = replace(merger.make_unknown(path, texts), text=path)
            files[path] = File(SymbolicText((unknown,)), is_stale=True)
    return files


def _merge_source_names(
    merger: ValueMerger, left: Mapping[str, SymbolicText], right: Mapping[str, SymbolicText]
) -> dict[str, SymbolicText]:
    """Merge the value that `$BASH_SOURCE` has in each sourced file."""
    names = {**left, **right}
    for file in left.keys() & right.keys():
        names[file] = merger.merge_text("BASH_SOURCE", left[file], right[file])
    return names


def _merge_descriptors(left: dict[int, str], right: dict[int, str]) -> dict[int, str]:
    """Merge the targets of the file descriptors."""
    descriptors = dict(left)
    for number in left | right:
        if left.get(number) != right.get(number):
            descriptors[number] = UNKNOWN_TARGET
    return descriptors

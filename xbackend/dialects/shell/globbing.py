"""Pathname expansion: turns a glob pattern such as `data/*.jsonl` into file names.

The input is a field, one word after splitting, as a list of `Chunk`s. Only its unquoted chunks can be wildcards.
"""

import fnmatch
import glob
import itertools
import os
import re

from xbackend.dialects.shell import patterns
from xbackend.dialects.shell.limits import MAX_GLOB_MATCHES, MAX_PATTERN_LENGTH
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.splitting import Chunk, Quoting, chunks_to_text
from xbackend.dialects.shell.state import State
from xbackend.dialects.shell.values import SymbolicText, make_unknown_fragment, make_unknown_words
from xbackend.job.findings import SourceLocation

#: A flag, an assignment or a URL is taken to match no file.
_MATCHES_NO_FILE = re.compile(r"-|\w+://|\w+(?:\[\w+\])?[*+]?=")
#: Matches syntax that is certainly meant as a pattern. Other brackets may be a literal list, as in `[1,2]`.
_WILDCARD = re.compile(r"[*?]|[+@!]\(|\[\w-\w\]")
#: Character classes and `[^...]`, which Python's `glob` does not support.
_BASH_ONLY_BRACKET = re.compile(r"\[[:^]")
#: With these options, a pattern that matches nothing does not stay as it is.
_NO_MATCH_OPTIONS = ("nullglob", "failglob")
#: These options change which files match.
_MATCHING_OPTIONS = ("dotglob", "nocaseglob", "globstar", "extglob", "noglob")


def expand_file_names(shell: Shell, field: list[Chunk], *, lists_files: bool) -> list[SymbolicText]:
    """Return the words that a field expands to. A field that is not a pattern is returned unchanged.

    The script may run on a machine with other files, so a pattern normally gives an unknown list of words. With
    `lists_files`, it gives the matching files on this machine. As in bash, a pattern without a match stays as written.
    """
    text = chunks_to_text(field)
    unquoted = _join_unquoted_text(field)
    has_wildcard = bool(_WILDCARD.search(unquoted))
    has_brackets = "[" in unquoted and "]" in unquoted
    if not (has_wildcard or has_brackets) or shell.state.is_option_on("noglob"):
        return [text]

    unknown_names = [make_unknown_words(make_unknown_fragment(str(text), text.location))]
    if _may_be_on(shell.state, _NO_MATCH_OPTIONS):
        return unknown_names
    if _MATCHES_NO_FILE.match(text.known_prefix):
        return [text]
    if has_wildcard and (text.known_value is None or not lists_files):
        return unknown_names
    if text.known_value is None:
        return [text]

    names = _list_matches(shell, field, text.location)
    if names == []:
        return [text]
    if names is None or not lists_files or _may_be_on(shell.state, _MATCHING_OPTIONS):
        return unknown_names
    return [SymbolicText.known(name, text.location) for name in names]


def _join_unquoted_text(field: list[Chunk]) -> str:
    characters = ""
    for chunk in field:
        if chunk.quoting is not Quoting.QUOTED and not chunk.fragment.unknown_reason:
            characters += chunk.fragment.text
    return characters


def _may_be_on(state: State, options: tuple[str, ...]) -> bool:
    return any(state.option_may_be_on(name) for name in options)


def _list_matches(shell: Shell, field: list[Chunk], location: SourceLocation) -> list[str] | None:
    """Return the sorted names on disk that match, or None if bash's result could differ from this list."""
    state = shell.state
    pattern = patterns.build_pattern(field, glob.escape)
    has_pattern_in_folder = glob.has_magic(os.path.dirname(pattern))
    if len(pattern) > MAX_PATTERN_LENGTH or has_pattern_in_folder or _BASH_ONLY_BRACKET.search(pattern):
        return None

    shell.charge_budget(20 + len(state.virtual_files) / 10, location)
    made_by_script = [*state.virtual_files, *state.created_folders]
    if fnmatch.filter(made_by_script, state.absolute_path(pattern)):
        return None

    matches = glob.iglob(pattern, root_dir=state.absolute_path(""))
    names = sorted(itertools.islice(matches, MAX_GLOB_MATCHES + 1))
    if len(names) > MAX_GLOB_MATCHES:
        return None
    return names

"""Expands a parsed word in bash's order: braces, `~`, variables, arithmetic and commands, then splitting and globs.

A `Word` is a list of parts from the parser. Each part expands to `Chunk`s, which are pieces of text that remember their
quoting. Word splitting then groups the chunks into fields, and each field becomes one or more arguments.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import patterns, store
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.braces import expand_braces
from xbackend.dialects.shell.globbing import expand_file_names
from xbackend.dialects.shell.limits import check_length
from xbackend.dialects.shell.parameters import ParameterExpansion
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.source import UNDECODABLE
from xbackend.dialects.shell.splitting import Chunk, Quoting, chunks_to_text, split_fields, text_to_chunks
from xbackend.dialects.shell.substitution import substitute_command, substitute_process
from xbackend.dialects.shell.syntax import Arithmetic, Literal, Opaque, Parameter, Part, Word, get_unquoted_text
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    Fragment,
    SymbolicText,
    make_unknown_fragment,
    make_unknown_text,
)
from xbackend.job.findings import SourceLocation

#: Matches the characters that stand for undecodable bytes, or for an unknown fragment in code for `eval`.
_MARKERS = re.compile(f"({UNDECODABLE}+|[\U00100000-\U0010ffff])")
#: Matches the `name=` or `name+=` at the start of a word.
_ASSIGNED_NAME = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)


def expand_fields(shell: Shell, word: Word, *, lists_files: bool = False) -> list[SymbolicText]:
    """Return the words that `word` becomes as a command's argument.

    A pattern such as `*.json` becomes unknown, unless `lists_files` asks for the matching files on this machine.
    """
    fields = []
    for alternative in _apply_brace_expansion(shell, word):
        for field in _expand_and_split(shell, alternative):
            fields += expand_file_names(shell, field, lists_files=lists_files)
    return fields


def expand_text(shell: Shell, word: Word, *, is_assignment: bool = False) -> SymbolicText:
    """Expand a word without splitting it, as in an assignment or between double quotes."""
    chunks = _expand_chunks(shell, word, will_split=False, is_assignment=is_assignment)
    return chunks_to_text(chunks).as_one_word()


def expand_pattern(shell: Shell, word: Word, escape: Callable[[str], str]) -> str:
    """Expand a word into a pattern, with `escape` applied to its quoted parts.

    Raises CannotEvaluate if a part is unknown.
    """
    chunks = _expand_chunks(shell, word, will_split=False)
    return patterns.build_pattern(chunks, escape)


def _apply_brace_expansion(shell: Shell, word: Word) -> list[Word]:
    """Return the words that brace expansion makes, without the empty ones."""
    is_enabled = shell.state.is_option_on("braceexpand")
    alternatives = [word]
    if is_enabled is not False:
        alternatives = expand_braces(word, shell.analysis.budget)
    if is_enabled is None and alternatives != [word]:
        alternatives = [[Opaque("{...}", word[0].location, quoted=False)]]
    return [alternative for alternative in alternatives if alternative]


def _expand_and_split(shell: Shell, word: Word) -> list[list[Chunk]]:
    """Expand a word, and split the result at the characters of IFS."""
    location = word[0].location
    chunks = _expand_chunks(shell, word, will_split=True)
    if _splits_irregularly(word, chunks):
        chunks = [Chunk(make_unknown_fragment("$@", location), Quoting.EXPANDED)]

    try:
        separators = store.get_ifs(shell.state, location)
    except CannotEvaluate:
        separators = None

    shell.charge_budget(_count_characters(chunks) / 40, location)
    return split_fields(chunks, separators)


def _splits_irregularly(word: Word, chunks: list[Chunk]) -> bool:
    """Whether the word combines `$@` with another parameter in a way that bash splits by special rules.

    Those rules are not modelled, so the caller makes the result unknown.
    """
    parameters = [part for part in word if isinstance(part, Parameter) and part.prefix != "#"]
    if len(parameters) < 2 or not any(_get_subscript_or_name(parameter) == "@" for parameter in parameters):
        return False

    # The first form is like "$@ ${*:2}".
    if any(_get_subscript_or_name(parameter) == "*" and parameter.operator for parameter in parameters):
        return True

    # The second is like "$empty$@", where that has no text.
    has_boundary = any(chunk.quoting is Quoting.BOUNDARY for chunk in chunks)
    return bool(chunks) and not has_boundary and chunks_to_text(chunks).known_value == ""


def _get_subscript_or_name(parameter: Parameter) -> str | None:
    """Return a parameter's subscript, or else its name, so that `${array[@]}` and `$@` both give `@`."""
    if parameter.index:
        return get_unquoted_text(parameter.index)
    return parameter.name


def _expand_chunks(shell: Shell, word: Word, *, will_split: bool, is_assignment: bool = False) -> list[Chunk]:
    """Expand each part of a word. The chunks remember their quoting, for the splitting that follows if `will_split`."""
    chunks: list[Chunk] = []
    total_length = 0
    for index, part in enumerate(word):
        if isinstance(part, Literal) and not part.quoted and "~" in part.text:
            positions = _list_tilde_positions(word, index, will_split=will_split, is_assignment=is_assignment)
            part_chunks = _expand_tildes(shell, part, positions, ends_word=index == len(word) - 1)
        else:
            part_chunks = _expand_part(shell, part, will_split=will_split)
        chunks += part_chunks

        part_length = _count_characters(part_chunks)
        total_length += part_length
        shell.charge_budget(1 + len(part_chunks) / 8 + part_length / 200, part.location)
        check_length(total_length, part.location)
    return chunks


def _count_characters(chunks: list[Chunk]) -> int:
    return sum(len(chunk.fragment.text) for chunk in chunks)


def _expand_part(shell: Shell, part: Part, *, will_split: bool) -> list[Chunk]:
    """Expand one part of a word: literal text, a parameter, arithmetic or a substitution."""
    if isinstance(part, Literal):
        return _expand_literal(shell, part)
    if isinstance(part, Parameter):
        expand_operand = functools.partial(_expand_chunks, shell)
        return ParameterExpansion(shell, part, expand_operand, will_split=will_split).expand()

    if isinstance(part, Opaque) and part.is_placeholder:
        text = SymbolicText((Fragment(part.text, part.location, "placeholder"),))
    elif isinstance(part, Opaque):
        text = make_unknown_text(part.text, part.location)
    elif isinstance(part, Arithmetic):
        text = evaluate_arithmetic(shell, expand_text(shell, part.expression), part.location)
    elif part.kind == "$":
        text = substitute_command(shell, part, functools.partial(expand_text, shell))
    else:
        text = substitute_process(shell, part)

    if shell.state.all_unknown_since:
        shown = text.unknown_part.text if text.unknown_part else "an expansion"
        text = make_unknown_text(shown, shell.state.all_unknown_since)
    return text_to_chunks(text, part.location, quoted=part.quoted)


def _expand_literal(shell: Shell, part: Literal) -> list[Chunk]:
    """Return literal text as chunks, with an unknown fragment in place of each marker character."""
    quoting = Quoting.QUOTED if part.quoted else Quoting.BARE
    if part.text.isascii():
        return [Chunk(Fragment(part.text, part.location), quoting)]

    chunks = []
    line = part.location.line or 1
    for text in _MARKERS.split(part.text):
        location = replace(part.location, line=line)
        line += text.count("\n")
        if text in shell.analysis.embedded:
            embedded_quoting = Quoting.QUOTED if part.quoted else Quoting.EXPANDED
            chunks.append(Chunk(shell.analysis.embedded[text], embedded_quoting))
        elif UNDECODABLE in text:
            chunks.append(Chunk(Fragment(text, location, "undecodable", cannot_be_code=True), quoting))
        elif text:
            chunks.append(Chunk(Fragment(text, location), quoting))
    return chunks


def _list_tilde_positions(word: Word, index: int, *, will_split: bool, is_assignment: bool) -> list[str]:
    """Return regular expressions for the positions in the word's part `index` at which bash expands a `~`.

    Those are the word's start and, in an assignment, the start of the value and what follows each colon. An argument
    that only looks like an assignment, as in `env CACHE=~/cache`, is treated as one.
    """
    assigned_name = None
    if will_split:
        assigned_name = _ASSIGNED_NAME.match(get_unquoted_text(word[:1]) or "")

    positions = []
    if index == 0:
        positions.append("^")
    if index == 0 and assigned_name:
        positions.append(f"(?<=^{re.escape(assigned_name[0])})")
    if is_assignment or assigned_name:
        positions.append("(?<=:)")
    return positions


def _expand_tildes(shell: Shell, part: Literal, positions: list[str], *, ends_word: bool) -> list[Chunk]:
    """Replace each `~` at one of the `positions`, up to a slash, a colon or the word's end."""
    if not positions:
        return _expand_literal(shell, part)

    start = "|".join(positions)
    end = "(?=[/:]|$)" if ends_word else "(?=[/:])"
    chunks = []
    for index, text in enumerate(re.split(rf"(?:{start})(~[\w+-]*){end}", part.text)):
        is_tilde_prefix = index % 2 == 1
        if is_tilde_prefix:
            home = _expand_tilde_prefix(shell, text, part.location)
            chunks += [Chunk(fragment, Quoting.QUOTED) for fragment in home.fragments]
        else:
            chunks += _expand_literal(shell, replace(part, text=text))
    return chunks


def _expand_tilde_prefix(shell: Shell, tilde_prefix: str, location: SourceLocation) -> SymbolicText:
    """Return `$HOME` for a plain `~`. Another user's folder, as in `~name`, is unknown."""
    home = store.get_variable(shell.state, "HOME", location).elements.get(0)
    if tilde_prefix != "~" or home is None:
        return make_unknown_text(tilde_prefix, location)
    return home

"""Expanding a word: its braces, `~`, variables, arithmetic and commands, then splitting and names of files."""

import fnmatch
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable
from dataclasses import replace

from xbackend.dialects.shell import patterns, store, streams
from xbackend.dialects.shell.arithmetic import evaluate_arithmetic
from xbackend.dialects.shell.braces import expand_braces
from xbackend.dialects.shell.limits import MAX_PATTERN_LENGTH, MAX_ROUNDS, check_length
from xbackend.dialects.shell.parameters import ParameterExpansion
from xbackend.dialects.shell.shell import Shell
from xbackend.dialects.shell.source import UNDECODABLE
from xbackend.dialects.shell.splitting import Chunk, Quoting, chunks_to_text, split
from xbackend.dialects.shell.state import File
from xbackend.dialects.shell.syntax import (
    Arithmetic,
    Chain,
    Literal,
    Opaque,
    Parameter,
    Part,
    Simple,
    Substitution,
    Word,
    unquoted_text,
)
from xbackend.dialects.shell.values import Fragment, Text, Unknown, unknown_text, unknown_words
from xbackend.job.findings import Place

#: For bytes that did not decode, and for the unknown fragments of code that is parsed again.
_STAND_INS = re.compile(f"({UNDECODABLE}+|[\U00100000-\U0010ffff])")
#: A flag, an assignment or a URL is taken to match no file.
_NO_FILE = re.compile(r"-|\w+://|\w+(?:\[\w+\])?[*+]?=")
_ASSIGNED_NAME = re.compile(r"[A-Za-z_]\w*\+?=", re.ASCII)
_WILDCARD = re.compile(r"[*?]|[+@!]\(|\[\w-\w\]")


def expand_fields(shell: Shell, word: Word, *, lists_files: bool = False) -> list[Text]:
    """The words that `word` becomes. A pattern is unknown, unless `lists_files` asks for the files that are here."""
    fields = []
    alternatives = [word]
    if shell.state.option("braceexpand") is not False:
        alternatives = expand_braces(word, shell.reading.budget)
    if alternatives != [word] and shell.state.option("braceexpand") is None:
        alternatives = [[Opaque("{...}", word[0].place, quoted=False)]]
    for alternative in filter(None, alternatives):
        place = alternative[0].place
        chunks = expand_chunks(shell, alternative, will_split=True)
        if _is_irregular(alternative, chunks):
            chunks = [Chunk(Fragment("$@", place, "output"), Quoting.EXPANDED)]
        try:
            separators = store.separators(shell.state, place)
        except Unknown:
            separators = None
        shell.spend(sum(len(chunk.fragment.text) for chunk in chunks) / 40, place)
        for field in split(chunks, separators):
            fields += _file_names(shell, field, lists_files)
    return fields


def _is_irregular(word: Word, chunks: list[Chunk]) -> bool:
    """Whether bash splits it by no general rule: `"$@ ${*:2}"`, and `"$empty$@"` where that has no text."""
    parameters = [part for part in word if isinstance(part, Parameter) and part.prefix != "#"]
    spreads = [unquoted_text(part.index) if part.index else part.name for part in parameters]
    if "@" not in spreads or len(parameters) < 2:
        return False
    if any(spread == "*" and part.operator for part, spread in zip(parameters, spreads, strict=True)):
        return True
    is_one_word = bool(chunks) and all(chunk.quoting is not Quoting.BOUNDARY for chunk in chunks)
    return is_one_word and chunks_to_text(chunks).exact == ""


def expand_text(shell: Shell, word: Word, *, is_assignment: bool = False) -> Text:
    """Without splitting, as in an assignment or between double quotes."""
    return chunks_to_text(expand_chunks(shell, word, will_split=False, is_assignment=is_assignment)).as_one_word()


def expand_pattern(shell: Shell, word: Word, escape: Callable[[str], str]) -> str:
    """With `escape` applied to what is quoted. Raises Unknown if a part is unknown."""
    return patterns.pattern_source(expand_chunks(shell, word, will_split=False), escape)


def expand_chunks(shell: Shell, word: Word, will_split: bool, is_assignment: bool = False) -> list[Chunk]:
    chunks: list[Chunk] = []
    size = 0
    # bash also expands `~` in an argument that looks like an assignment, as in `env CACHE=~/cache`.
    is_assignment_argument = will_split and bool(word) and bool(_ASSIGNED_NAME.match(unquoted_text(word[:1]) or ""))
    for index, part in enumerate(word):
        if isinstance(part, Literal) and not part.quoted and "~" in part.text:
            is_last = index == len(word) - 1
            starts = ["^"] if index == 0 else []
            if is_assignment or is_assignment_argument:
                starts.append("(?<=:)")
            if is_assignment_argument and index == 0:
                starts.append(f"(?<=^.{{{part.text.index('=')}}}=)")
            new = _with_home(shell, part, starts, is_last=is_last)
        else:
            new = _expand_part(shell, part, will_split)
        chunks += new
        added = sum(len(chunk.fragment.text) for chunk in new)
        size += added
        shell.spend(1 + len(new) / 8 + added / 200, part.place)
        check_length(size, part.place)
    return chunks


def _expand_part(shell: Shell, part: Part, will_split: bool) -> list[Chunk]:
    if isinstance(part, Literal):
        return _literal(shell, part)
    if isinstance(part, Opaque):
        text = Text((Fragment(part.text, part.place, "placeholder" if part.is_placeholder else "output"),))
    elif isinstance(part, Substitution):
        text = _output(shell, part) if part.kind == "$" else _pipe_name(shell, part)
    elif isinstance(part, Arithmetic):
        text = evaluate_arithmetic(shell, expand_text(shell, part.expression), part.place)
    else:
        return ParameterExpansion(shell, part, functools.partial(expand_chunks, shell), will_split).chunks()
    if shell.state.unmodelled_at:
        text = unknown_text(
            str(text.unknown_part.text if text.unknown_part else "an expansion"), shell.state.unmodelled_at
        )
    if part.quoted:
        return [Chunk(fragment, Quoting.QUOTED) for fragment in (Fragment("", part.place), *text.fragments)]
    return [Chunk(fragment, Quoting.EXPANDED) for fragment in text.fragments]


def _literal(shell: Shell, part: Literal) -> list[Chunk]:
    quoting = Quoting.QUOTED if part.quoted else Quoting.BARE
    if part.text.isascii():
        return [Chunk(Fragment(part.text, part.place), quoting)]
    chunks = []
    line = part.place.line or 1
    for text in filter(None, _STAND_INS.split(part.text)):
        fragment = Fragment(text, replace(part.place, line=line))
        line += text.count("\n")
        if text in shell.reading.embedded:
            embedded = shell.reading.embedded[text]
            chunks.append(Chunk(embedded, Quoting.QUOTED if part.quoted else Quoting.EXPANDED))
        elif UNDECODABLE in text:
            chunks.append(Chunk(replace(fragment, unknown="undecodable", is_inert=True), quoting))
        else:
            chunks.append(Chunk(fragment, quoting))
    return chunks


def _with_home(shell: Shell, part: Literal, starts: list[str], *, is_last: bool) -> list[Chunk]:
    """Tilde expansion, at the start of a word and after a colon in an assignment."""
    if not starts:
        return _literal(shell, part)
    ending = "(?=[/:]|$)" if is_last else "(?=[/:])"
    chunks = []
    for index, text in enumerate(re.split(rf"(?:{'|'.join(starts)})(~[\w+-]*){ending}", part.text)):
        if index % 2 == 0:
            chunks += _literal(shell, replace(part, text=text))
            continue
        home = store.find(shell.state, "HOME", part.place).elements.get(0)
        if text != "~" or home is None:
            home = unknown_text(text, part.place)
        chunks += [Chunk(fragment, Quoting.QUOTED) for fragment in home.fragments]
    return chunks


def _output(shell: Shell, part: Substitution) -> Text:
    def run() -> None:
        if shell.state.option("errexit") is not False and not shell.state.option("inherit_errexit"):
            shell.state.options["errexit"] = shell.state.option("inherit_errexit")
        if not part.body:
            shell.state.status = 0
        elif _only_input(part):
            _print_file(shell, part)
        else:
            shell.run(part.body)

    with shell.using_context(replace(shell.context, in_substitution=True)):
        output = streams.capture_output(shell, run, part.place).strip_end("\n")
    shell.substitution_count += 1
    fragments = []
    for fragment in output.fragments:
        if fragment.unknown in ("output", "branch") and len(output.fragments) == 1:
            fragment = replace(fragment, text=part.text, place=part.place)
        fragments.append(replace(fragment, text=fragment.text.replace("\0", "")))
    return Text(tuple(fragments))


def _only_input(part: Substitution) -> Word | None:
    """The file's name in `$(<file)`."""
    chain = part.body[0]
    if len(part.body) != 1 or not isinstance(chain, Chain) or len(chain.pipelines) != 1:
        return None
    match chain.pipelines[0].commands:
        case [Simple(assignments=[], words=[], redirections=[redirection])] if redirection.operator == "<":
            return redirection.target
    return None


def _print_file(shell: Shell, part: Substitution) -> None:
    name = expand_text(shell, _only_input(part) or [])
    text = streams.read_file(shell.state, name, part.place)
    streams.write(shell, text, part.place)
    shell.state.status = None if text.unknown_part else 0


def _pipe_name(shell: Shell, part: Substitution) -> Text:
    """Process substitution. The commands of `>(...)` run alongside, so what they read and when is unknown."""
    status = shell.state.status
    pipe = shell.new_pipe()

    def consume() -> None:
        shell.state.descriptors[0] = pipe
        shell.run(part.body)

    with shell.using_context(replace(shell.context, in_substitution=True)):
        if part.kind == "<":
            output = streams.capture_output(shell, lambda: shell.run(part.body), part.place)
            shell.state.files[pipe] = File(output)
        else:
            shell.run_or_skip(lambda: shell.subshell(consume, part.place), part.place)
    shell.state.status = status
    return Text.known(pipe, part.place)


def _file_names(shell: Shell, field: list[Chunk], lists_files: bool) -> list[Text]:
    text = chunks_to_text(field)
    active = "".join(c.fragment.text for c in field if c.quoting is not Quoting.QUOTED and not c.fragment.unknown)
    has_wildcard = bool(_WILDCARD.search(active))
    if not (has_wildcard or ("[" in active and "]" in active)) or shell.state.option("noglob"):
        return [text]
    place = text.fragments[0].place
    unknown = [unknown_words(Fragment(str(text), place, "output"))]
    changing = ("nullglob", "failglob", "dotglob", "nocaseglob", "globstar", "extglob")
    if any(shell.state.option(name) is not False for name in changing[:2]):
        return unknown
    if _NO_FILE.match(text.known_start):
        return [text]
    if text.exact is None or (has_wildcard and not lists_files):
        return unknown if has_wildcard else [text]
    names = _files_here(shell, field, place)
    if names == []:
        return [text]
    if names is None or not lists_files or any(shell.state.option(name) is not False for name in (*changing, "noglob")):
        return unknown
    return [Text.known(name, place) for name in names]


def _files_here(shell: Shell, field: list[Chunk], place: Place) -> list[str] | None:
    """None if they are not listed: only the last part of a path may be a pattern."""
    pattern = patterns.pattern_source(field, glob.escape)
    if len(pattern) > MAX_PATTERN_LENGTH or glob.has_magic(os.path.dirname(pattern)) or re.search(r"\[[:^]", pattern):
        return None
    shell.spend(20 + len(shell.state.files) / 10, place)
    made_by_script = [*shell.state.files, *shell.state.made_folders]
    if fnmatch.filter(made_by_script, shell.state.absolute(pattern)):
        return None
    names = sorted(itertools.islice(glob.iglob(pattern, root_dir=shell.state.absolute("")), MAX_ROUNDS + 1))
    return None if len(names) > MAX_ROUNDS else names

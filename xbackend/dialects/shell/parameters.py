"""Parameter expansion: `$name`, and every form of `${...}`, such as `${name:-default}` and `${array[@]:1}`.

The parser describes each as a `Parameter`, with the fields of `${prefix name[index] operator operands}`. The result is
a list of `Chunk`s, pieces of text that remember their quoting for the word splitting that follows. Where bash may
report an error, `shell.record_possible_error` records that the rest of the line may be skipped.
"""

import re
from dataclasses import dataclass, replace
from typing import Protocol

from xbackend.dialects.shell import edits, patterns, store
from xbackend.dialects.shell.arithmetic import evaluate_integer, evaluate_subscript
from xbackend.dialects.shell.assignment import ExpandedAssignment, try_assign
from xbackend.dialects.shell.shell import EXIT, Shell
from xbackend.dialects.shell.splitting import Chunk, Quoting, chunks_to_text, text_to_chunks
from xbackend.dialects.shell.state import UNKNOWN_STATUS
from xbackend.dialects.shell.syntax import Literal, Parameter, Word, get_unquoted_text
from xbackend.dialects.shell.values import (
    CannotEvaluate,
    Fragment,
    SymbolicText,
    join_words,
    make_unknown_fragment,
    make_unknown_text,
    make_unknown_words,
    make_unset_text,
    require_ascii,
    require_known_word_count,
)
from xbackend.dialects.shell.variables import Attribute, Variable

#: Matches what `${!name}` may refer to. The groups are a parameter's name and its optional subscript.
_REFERENCE = re.compile(r"([A-Za-z_]\w*|[0-9]+|[@*#?])(?:\[(.+)\])?", re.ASCII)
#: The operators that depend on whether the parameter is set. With a colon, an empty value counts as unset.
_DEFAULT_OPERATORS = ("-", ":-", "=", ":=", "+", ":+", "?", ":?")


@dataclass(frozen=True)
class _ParameterValue:
    """The words that a parameter stands for, before any operator is applied."""

    #: The list is empty if the parameter is not set.
    words: list[SymbolicText]
    #: `@` or `*` if the parameter expands to all elements of a list, and otherwise empty.
    list_selector: str = ""
    #: The array that the elements come from. None for a single value and for the positional parameters.
    array: Variable | None = None


def _parse_list_selector(subscript: Word | None) -> str:
    """Return `@` or `*` if the subscript selects all elements of an array, and otherwise an empty string."""
    text = get_unquoted_text(subscript or []) or ""
    return text if text in ("@", "*") else ""


class OperandExpander(Protocol):
    """Expands a word inside `${...}`, such as the default in `${name:-default}`."""

    def __call__(self, word: Word, *, will_split: bool) -> list[Chunk]: ...


class ParameterExpansion:
    """Expands one `$name` or `${...}`."""

    def __init__(self, shell: Shell, part: Parameter, expand: OperandExpander, *, will_split: bool) -> None:
        """Prepare to expand `part`. `will_split` says whether word splitting will be applied to the result."""
        self._shell = shell
        self._part = part
        self._location = part.location
        self._expand = expand
        self._will_split = will_split
        self._subscript: SymbolicText | None = None

    def expand(self) -> list[Chunk]:
        """Look the parameter up, apply its operator, and return the result with its quoting."""
        part = self._part
        value = self._read_value()
        self._shell.charge_budget(len(value.words) / 10, self._location)
        try:
            if part.operator in _DEFAULT_OPERATORS:
                return self._expand_with_default(value)
            if not value.words and not value.list_selector:
                self._apply_nounset()
            if part.prefix == "#":
                value = _ParameterValue([SymbolicText.known(self._compute_length(value), self._location)])
            elif part.operator == ":":
                value = self._slice(value)
            elif part.operator:
                value = self._edit(value)
            return self._to_chunks(value)
        except CannotEvaluate as error:
            return self._to_chunks(self._make_unknown_value(error, value.list_selector))

    def _expand_operand(self, word: Word) -> SymbolicText:
        return chunks_to_text(self._expand(word, will_split=False)).as_one_word()

    def _make_unknown_value(self, error: CannotEvaluate, list_selector: str) -> _ParameterValue:
        """Return the value of an expansion that could not be computed. An unknown length is still a single number."""
        fragment = error.to_fragment(f"${{{self._part.name}...}}", self._location)
        if self._part.prefix == "#":
            return _ParameterValue([SymbolicText((replace(fragment, flags=(), cannot_be_code=True),))])
        return _ParameterValue([make_unknown_words(fragment)], "@" if list_selector == "@" else "")

    def _read_value(self) -> _ParameterValue:
        """Return the value before the operator is applied. A failed lookup gives a list of unknown length."""
        part = self._part
        list_selector = _parse_list_selector(part.index)
        is_list = part.name == "@" or list_selector == "@"
        try:
            if part.prefix != "!":
                return self._look_up(part.name, part.index)
            if list_selector:
                return self._list_keys(list_selector)
            is_list = True  # The value may name a list, such as `array[@]`.
            return self._look_up_indirectly()
        except CannotEvaluate as error:
            fragment = error.fragment or error.to_fragment(f"${part.name}", self._location)
            is_own_value = part.prefix != "!" and not part.index and part.name.isidentifier()
            if not is_own_value:
                fragment = fragment.derive_unknown()
            return _ParameterValue([make_unknown_words(fragment)], "@" if is_list else "")

    def _look_up(self, name: str, index: Word | None) -> _ParameterValue:
        """Return the value of `name`, of one of its elements, or of all of them."""
        if not name.isidentifier():
            return self._look_up_special(name)
        self._shell.analysis.used_variables.add(name)
        list_selector = _parse_list_selector(index)
        if index is not None and not list_selector:
            self._subscript = self._expand_operand(index)

        state = self._shell.state  # Expanding the subscript may have replaced the state.
        name = store.resolve_nameref(state, name, self._location)
        self._shell.analysis.used_variables.add(name)
        if list_selector:
            array = store.get_variable(state, name, self._location)
            return _ParameterValue(self._hide_associative_order(array, array.words), list_selector, array)

        key = store.get_variable(state, name, self._location).first_key
        if index is not None and self._subscript is not None:
            key = evaluate_subscript(self._shell, name, self._subscript, self._location)
        variable = store.get_variable(self._shell.state, name, self._location)
        if variable.unindexed_tail:
            self._shell.charge_budget((len(variable.elements) + len(variable.unindexed_tail)) / 20, self._location)
        element = variable.get_element(key)
        return _ParameterValue([] if element is None else [element])

    def _hide_associative_order(self, array: Variable, words: list[SymbolicText]) -> list[SymbolicText]:
        """Return `words`, the array's keys or values. Those of an associative array have an unknown order."""
        if array.kind != "associative" or len(words) < 2:
            return words
        unknown = make_unknown_text(f"${{{self._part.name}[@]}}", self._location)
        return [make_unknown_words(unknown.fragments[0])] if array.unindexed_tail else [unknown] * len(words)

    def _look_up_special(self, name: str) -> _ParameterValue:
        """Return a positional parameter, or one such as `$@`, `$#` and `$?`."""
        state = self._shell.state
        if state.all_unknown_since:
            raise CannotEvaluate
        if name in ("@", "*"):
            return _ParameterValue(list(state.arguments), name)
        if name == "#":
            return _ParameterValue([SymbolicText.known(len(require_known_word_count(state.arguments)), self._location)])
        if name == "?" and state.status is not UNKNOWN_STATUS:
            return _ParameterValue([SymbolicText.known(state.status, self._location)])
        if not name.isdigit():
            raise CannotEvaluate(make_unknown_fragment(f"${name}", self._location, cannot_be_code=True))

        number = int(name[:18])  # int() rejects thousands of digits, and 18 are already out of range.
        if number == 0:
            return _ParameterValue([self._shell.context.script_name])
        self._shell.charge_budget(len(state.arguments) / 20, self._location)
        argument = Variable.from_words(state.arguments).get_element(number - 1)
        return _ParameterValue([] if argument is None else [argument])

    def _list_keys(self, list_selector: str) -> _ParameterValue:
        """Return `${!array[@]}`."""
        if self._part.operator:
            raise CannotEvaluate
        name = store.resolve_nameref(self._shell.state, self._part.name, self._location)
        array = store.get_variable(self._shell.state, name, self._location)
        keys = [SymbolicText.known(key, self._location) for key in sorted(array.require_all_elements())]
        return _ParameterValue(self._hide_associative_order(array, keys), list_selector)

    def _look_up_indirectly(self) -> _ParameterValue:
        """Return `${!name}`, the value of the variable that `name` names."""
        part = self._part
        if part.operator in ("*", "@", "=", ":="):
            if "=" in part.operator:
                store.mark_all_unknown(self._shell.state, self._location)
            raise CannotEvaluate

        variable = store.get_variable(self._shell.state, part.name, self._location)
        if variable.has(Attribute.NAMEREF):
            return _ParameterValue(variable.words)
        named = self._look_up(part.name, part.index).words
        reference = _REFERENCE.fullmatch(named[0].require_known()) if len(named) == 1 else None
        if not reference:
            self._shell.record_possible_error(self._location)
            raise CannotEvaluate

        index: Word | None = None
        if reference[2]:
            subscript = self._shell.expand_code(reference[2], self._location).require_known()
            index = [Literal(subscript, self._location, quoted=subscript not in ("@", "*"))]
        return self._look_up(reference[1], index)

    def _apply_nounset(self) -> None:
        """Record that `set -u` may end the script at this unset parameter."""
        # The variable may be set on the machine where the script runs, so the reader also continues.
        if self._shell.state.option_may_be_on("nounset"):
            self._shell.record_possible_jump(EXIT, UNKNOWN_STATUS, self._location)

    def _is_missing(self, value: _ParameterValue) -> bool | None:
        """Whether the parameter is unset or, for an operator with a colon, empty. None is unknown."""
        words = [word for word in value.words if not word.expands_to_nothing]
        if not words:
            return True
        if not self._part.operator.startswith(":"):
            return None if all(word.has_unknown_word_count for word in words) else False
        if any(word.is_empty is False for word in words):
            return False
        return words[0].is_empty if len(words) == 1 else None

    def _expand_with_default(self, value: _ParameterValue) -> list[Chunk]:
        """Apply one of _DEFAULT_OPERATORS. "Missing" means unset or, if the operator has a colon, empty.

        - `${name-word}` gives `word` if the parameter is missing, and `${name=word}` also assigns it.
        - `${name+word}` gives `word` unless the parameter is missing.
        - `${name?word}` exits if the parameter is missing. The reader continues as well, since the variable may be set
          where the script really runs.
        """
        part = self._part
        kind = part.operator[-1]
        is_missing = self._is_missing(value)
        if kind == "?":
            if is_missing is not False:
                self._shell.record_possible_jump(EXIT, UNKNOWN_STATUS, self._location)
            return self._to_chunks(value)
        if is_missing is None:
            return self._expand_undecided_default(value)
        if kind == "+" and is_missing:
            is_empty_list = value.list_selector and not value.words
            words = [] if is_empty_list else [SymbolicText()]
            return self._to_chunks(_ParameterValue(words, value.list_selector))
        if kind != "+" and not is_missing:
            return self._to_chunks(value)
        if kind == "=":
            self._assign_default()
            return self._to_chunks(self._read_value())

        chunks = [Chunk(Fragment("", self._location), Quoting.QUOTED)] if part.quoted else []
        for chunk in self._expand(part.operands[0], will_split=self._will_split):
            if chunk.quoting is Quoting.BARE:  # An unquoted default is split like a variable's value.
                chunk = replace(chunk, quoting=Quoting.EXPANDED)
            chunks.append(chunk)
        return chunks

    def _expand_undecided_default(self, value: _ParameterValue) -> list[Chunk]:
        """Handle a default when it is unknown whether the parameter is missing. Always raises CannotEvaluate.

        The operand's side effects may or may not happen. For `${name:+--flag}`, the exception lists the operand's
        flags.
        """
        operand = self._part.operands[0]
        if self._part.operator.endswith("="):
            self._shell.run_or_skip(self._assign_default, self._location)
        else:
            self._shell.run_or_skip(lambda: self._expand_operand(operand), self._location)
        unknown_part = join_words(value.words, " ", self._location).unknown_part
        if unknown_part and not self._part.operator.endswith("+"):
            raise CannotEvaluate(unknown_part)
        written = " ".join(inner.text for inner in operand if isinstance(inner, Literal))
        flags = tuple(re.findall(r"(?<!\S)--[a-zA-Z][\w-]*", written))
        raise CannotEvaluate(replace(unknown_part, flags=flags) if unknown_part else None)

    def _assign_default(self) -> None:
        """Carry out the assignment of `${name:=default}`."""
        if not self._part.name.isidentifier():
            self._shell.record_possible_error(self._location)
            return
        default = self._expand_operand(self._part.operands[0])
        if not try_assign(self._shell, ExpandedAssignment(self._part.name, self._location, default, self._subscript)):
            self._shell.record_possible_error(self._location)

    def _compute_length(self, value: _ParameterValue) -> int:
        """Return `${#name}` or `${#array[@]}`."""
        if self._part.operator:
            self._shell.record_possible_error(self._location)
            raise CannotEvaluate
        if value.list_selector:
            return len(require_known_word_count(value.words))
        return len(require_ascii(value.words[0].require_known())) if value.words else 0

    def _slice(self, value: _ParameterValue) -> _ParameterValue:
        """Return `${name:start:length}`, of a string's characters or of a list's elements."""
        if not value.words and not value.list_selector:
            return value
        if self._part.operands == [[]]:  # `${name:}` is an error.
            self._shell.record_possible_error(self._location)
            raise CannotEvaluate

        bounds = [
            evaluate_integer(self._shell, self._expand_operand(operand), self._location)
            for operand in self._part.operands
        ]
        start = bounds[0]
        length = bounds[1] if len(bounds) > 1 else None
        if not value.list_selector:
            substring = self._slice_string(value.words[0].require_known(), start, length)
            return _ParameterValue([SymbolicText.known(substring, self._location)])
        return self._slice_list(value, start, length)

    def _slice_list(self, value: _ParameterValue, start: int, length: int | None) -> _ParameterValue:
        """Return up to `length` elements from the index `start` on. For `$@`, the index 0 is the script's name."""
        if length is not None and length < 0:
            self._shell.record_possible_error(self._location)
            raise CannotEvaluate
        if value.array and value.array.kind != "indexed" and value.words:
            raise CannotEvaluate

        array = value.array or Variable.from_words([self._shell.context.script_name, *value.words])
        elements = {int(key): word for key, word in array.require_all_elements().items()}
        if start < 0:
            start += max(elements, default=-1) + 1
        words = [elements[index] for index in sorted(elements) if 0 <= start <= index]
        return _ParameterValue(words[:length], value.list_selector)

    def _slice_string(self, text: str, start: int, length: int | None) -> str:
        """Return `${text:start:length}`. A negative `start` or `length` counts from the end."""
        if abs(start) > len(require_ascii(text)):
            return ""
        rest = text[start:]
        if length is not None and -length > len(rest):
            self._shell.record_possible_error(self._location)
            raise CannotEvaluate
        return rest[:length]

    def _edit(self, value: _ParameterValue) -> _ParameterValue:
        """Apply an operator with a pattern, such as `#`, `%`, `/` or `^`, to each word."""
        part = self._part
        if not value.words:
            return value
        operands = [self._expand(operand, will_split=False) for operand in part.operands]
        source = patterns.build_pattern(operands[0], patterns.escape)
        replacement = ""
        if len(operands) > 1:
            replacement = chunks_to_text(operands[1]).require_known()
            # Since bash 5.2, an unquoted & stands for the match.
            unquoted = [chunk for chunk in operands[1] if chunk.quoting is not Quoting.QUOTED]
            if re.search(r"[&\\]", str(chunks_to_text(unquoted))):
                raise CannotEvaluate
        edit = edits.Edit(self._shell, part.operator, source, replacement, self._location)
        edited = [edit.apply(word) for word in require_known_word_count(value.words)]
        return _ParameterValue(edited, value.list_selector)

    def _to_chunks(self, value: _ParameterValue) -> list[Chunk]:
        """Convert a value to chunks.

        `"$@"` keeps each element as a separate word. Other lists are joined with the first character of IFS, or with a
        space for `$@` where no splitting follows. An unset parameter gives a fragment that records its name, for
        messages.
        """
        quoted = self._part.quoted
        words = value.words
        if not words and not value.list_selector:
            words = [make_unset_text(self._part.name, self._location)]

        if value.list_selector == "@" and quoted and self._will_split:
            return self._to_separate_words(words, Quoting.QUOTED)
        separator = " "
        if len(words) > 1 and (value.list_selector == "*" or self._will_split):
            separator = store.get_ifs(self._shell.state, self._location)[:1]

        if not separator and self._will_split and not quoted:
            return self._to_separate_words(words, Quoting.EXPANDED)
        if separator.strip() and (quoted or not self._will_split):
            words = require_known_word_count(words)  # How many separators there are depends on how many words.
        text = join_words(words, separator, self._location)
        return text_to_chunks(text, self._location, quoted=quoted)

    def _to_separate_words(self, words: list[SymbolicText], quoting: Quoting) -> list[Chunk]:
        """Return the words with boundaries between them, so that each stays a word of its own."""
        nothing = Fragment("", self._location)
        chunks: list[Chunk] = []
        for index, word in enumerate(words):
            if index:
                chunks.append(Chunk(nothing, Quoting.BOUNDARY))
            chunks += [Chunk(fragment, quoting) for fragment in word.fragments]
            if word.is_empty and not word.expands_to_nothing:
                chunks.append(Chunk(nothing, quoting))
        return chunks

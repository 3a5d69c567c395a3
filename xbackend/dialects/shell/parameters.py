"""Parameter expansion: `$name`, and all that can be written between `${` and `}`."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from xbackend.dialects.shell import edits, patterns, store
from xbackend.dialects.shell.arithmetic import element_key, evaluate_integer
from xbackend.dialects.shell.assignment import Binding, assign
from xbackend.dialects.shell.shell import EXIT, Shell
from xbackend.dialects.shell.splitting import Chunk, Quoting, chunks_to_text, expansion_chunks
from xbackend.dialects.shell.syntax import Literal, Parameter, Word, unquoted_text
from xbackend.dialects.shell.values import (
    Fragment,
    Text,
    Unknown,
    join_words,
    require_ascii,
    require_known_count,
    unknown_text,
    unknown_words,
    unset_text,
)
from xbackend.dialects.shell.variables import Attribute, Variable

_REFERENCE = re.compile(r"([A-Za-z_]\w*|[0-9]+|[@*#?])(?:\[(.+)\])?", re.ASCII)
_DEFAULTING = ("-", ":-", "=", ":=", "+", ":+", "?", ":?")


@dataclass(frozen=True)
class _ParameterValue:
    """The words that a parameter stands for, before any operator is applied."""

    #: The list is empty if the parameter is not set.
    words: list[Text]
    #: `@` or `*`, if the parameter stands for all elements.
    spread: str = ""
    #: The array that has those elements. The positional parameters have none.
    array: Variable | None = None


class ParameterExpansion:
    """Expands one `$name` or `${...}`."""

    def __init__(
        self, shell: Shell, part: Parameter, expand: Callable[[Word, bool], list[Chunk]], *, will_split: bool
    ) -> None:
        """`will_split` says whether the result goes on to be split. `expand` takes an operand and the same flag."""
        self._shell = shell
        self._part = part
        self._place = part.place
        self._expand = expand
        self._will_split = will_split
        self._subscript: Text | None = None

    def chunks(self) -> list[Chunk]:
        """Look the parameter up, apply its operator, and return the result with its quoting."""
        part = self._part
        value = self._read_value()
        self._shell.spend_steps(len(value.words) / 10, self._place)
        try:
            if part.operator in _DEFAULTING:
                return self._expand_with_default(value)
            if not value.words and not value.spread:
                self._may_exit_if_unset()
            if part.prefix == "#":
                value = _ParameterValue([Text.known(self._length(value), self._place)])
            elif part.operator == ":":
                value = self._slice(value)
            elif part.operator:
                value = self._edit(value)
            return self._as_chunks(value)
        except Unknown as unknown:
            return self._as_chunks(self._unknown_value(unknown, value.spread))

    def _expand_operand(self, word: Word) -> Text:
        return chunks_to_text(self._expand(word, False)).as_one_word()

    def _unknown_value(self, unknown: Unknown, spread: str) -> _ParameterValue:
        """Return the value of an expansion that could not be worked out. A length is one inert word."""
        fragment = unknown.as_fragment(f"${{{self._part.name}...}}", self._place)
        if self._part.prefix == "#":
            return _ParameterValue([Text((replace(fragment, flags=(), is_inert=True),))])
        return _ParameterValue([unknown_words(fragment)], "@" if spread == "@" else "")

    def _read_value(self) -> _ParameterValue:
        """Return the parameter's value. If even whether it is set is unknown, that is any number of words."""
        part = self._part
        is_list = part.name == "@" or unquoted_text(part.index or []) == "@"
        try:
            if part.prefix != "!":
                return self._look_up(part.name, part.index)
            if part.index and unquoted_text(part.index) in ("@", "*"):
                return self._list_keys(str(unquoted_text(part.index)))
            is_list = True  # The name that it holds may be that of a list.
            return self._look_up_indirectly()
        except Unknown as unknown:
            fragment = unknown.fragment or unknown.as_fragment(f"${part.name}", self._place)
            is_own_value = part.prefix != "!" and not part.index and part.name.isidentifier()
            return _ParameterValue(
                [unknown_words(fragment if is_own_value else fragment.derived())], "@" if is_list else ""
            )

    def _look_up(self, name: str, index: Word | None) -> _ParameterValue:
        """Return the value of `name`, of one of its elements, or of all of them."""
        state = self._shell.state
        if not name.isidentifier():
            return self._look_up_special(name)
        self._shell.reading.used_variables.add(name)
        if index is not None and unquoted_text(index) not in ("@", "*"):
            self._subscript = self._expand_operand(index)
            state = self._shell.state

        name = store.resolve(state, name, self._place)
        self._shell.reading.used_variables.add(name)
        if index is not None and unquoted_text(index) in ("@", "*"):
            array = store.find(state, name, self._place)
            return _ParameterValue(self._in_order(array, array.words), str(unquoted_text(index)), array)

        key = store.find(state, name, self._place).first_key
        if index is not None and self._subscript is not None:
            key = element_key(self._shell, name, self._subscript, self._place)
        variable = store.find(self._shell.state, name, self._place)
        if variable.tail:
            self._shell.spend_steps((len(variable.elements) + len(variable.tail)) / 20, self._place)
        element = variable.element(key)
        return _ParameterValue([] if element is None else [element])

    def _in_order(self, array: Variable, words: list[Text]) -> list[Text]:
        """Return an array's words. An associative array's order varies, so only their number is known."""
        if array.kind != "associative" or len(words) < 2:
            return words
        unknown = unknown_text(f"${{{self._part.name}[@]}}", self._place)
        return [unknown_words(unknown.fragments[0])] if array.tail else [unknown for _ in words]

    def _look_up_special(self, name: str) -> _ParameterValue:
        """Return a positional parameter, or one such as `$@`, `$#` and `$?`."""
        state = self._shell.state
        if state.unmodelled_at:
            raise Unknown
        if name in ("@", "*"):
            return _ParameterValue(list(state.arguments), name)
        if name == "#":
            return _ParameterValue([Text.known(len(require_known_count(state.arguments)), self._place)])
        if name == "?" and state.status is not None:
            return _ParameterValue([Text.known(state.status, self._place)])
        if not name.isdigit():
            raise Unknown(Fragment(f"${name}", self._place, "output", is_inert=True))

        number = int(name[:18])
        if number == 0:
            return _ParameterValue([self._shell.context.script_name])
        self._shell.spend_steps(len(state.arguments) / 20, self._place)
        argument = Variable.array(state.arguments).element(number - 1)
        return _ParameterValue([] if argument is None else [argument])

    def _list_keys(self, spread: str) -> _ParameterValue:
        """Return `${!array[@]}`."""
        if self._part.operator:
            raise Unknown
        name = store.resolve(self._shell.state, self._part.name, self._place)
        array = store.find(self._shell.state, name, self._place)
        keys = [Text.known(key, self._place) for key in sorted(array.all_elements())]
        return _ParameterValue(self._in_order(array, keys), spread)

    def _look_up_indirectly(self) -> _ParameterValue:
        """Return `${!name}`, the value of the variable that `name` names."""
        part = self._part
        if part.operator in ("*", "@", "=", ":="):
            if "=" in part.operator:
                store.forget_all(self._shell.state, self._place)
            raise Unknown

        variable = store.find(self._shell.state, part.name, self._place)
        if variable.has(Attribute.NAMEREF):
            return _ParameterValue(variable.words)
        named = self._look_up(part.name, part.index).words
        reference = _REFERENCE.fullmatch(named[0].require_exact()) if len(named) == 1 else None
        if not reference:
            self._shell.may_fail(self._place)
            raise Unknown

        index: Word | None = None
        if reference[2]:
            subscript = self._shell.expand_code(reference[2], self._place).require_exact()
            index = [Literal(subscript, self._place, quoted=subscript not in ("@", "*"))]
        return self._look_up(reference[1], index)

    def _may_exit_if_unset(self) -> None:
        """Apply `set -u`."""
        # The variable may well be set where the script runs, so the path goes on too.
        if self._shell.state.option("nounset") is not False:
            self._shell.may_jump(EXIT, None, self._place)

    def _is_missing(self, value: _ParameterValue) -> bool | None:
        """Whether the parameter is unset or, for an operator with a colon, empty. None is unknown."""
        words = [word for word in value.words if not word.expands_to_nothing]
        if not words:
            return True
        if not self._part.operator.startswith(":"):
            return None if all(word.has_unknown_count for word in words) else False
        if any(word.is_blank is False for word in words):
            return False
        return words[0].is_blank if len(words) == 1 else None

    def _expand_with_default(self, value: _ParameterValue) -> list[Chunk]:
        """Apply the operators `-`, `=`, `+` and `?`, with or without a colon."""
        part = self._part
        kind = part.operator[-1]
        is_missing = self._is_missing(value)
        if kind == "?":
            if is_missing is not False:
                self._shell.may_jump(EXIT, None, self._place)
            return self._as_chunks(value)
        if is_missing is None:
            return self._give_up_on_default(value)
        if kind == "+" and is_missing:
            is_empty_list = value.spread and not value.words
            words = [] if is_empty_list else [Text()]
            return self._as_chunks(_ParameterValue(words, value.spread))
        if kind != "+" and not is_missing:
            return self._as_chunks(value)
        if kind == "=":
            self._assign_default()
            return self._as_chunks(self._read_value())

        chunks = [Chunk(Fragment("", self._place), Quoting.QUOTED)] if part.quoted else []
        for chunk in self._expand(part.operands[0], self._will_split):
            if chunk.quoting is Quoting.BARE:  # An unquoted default is split like a variable's value.
                chunk = replace(chunk, quoting=Quoting.EXPANDED)
            chunks.append(chunk)
        return chunks

    def _give_up_on_default(self, value: _ParameterValue) -> list[Chunk]:
        """Follow the effects that the default may have, and raise Unknown with any flags in it."""
        operand = self._part.operands[0]
        if self._part.operator.endswith("="):
            self._shell.run_or_skip(self._assign_default, self._place)
        else:
            self._shell.run_or_skip(lambda: self._expand_operand(operand), self._place)
        unknown_part = join_words(value.words, " ", self._place).unknown_part
        if unknown_part and not self._part.operator.endswith("+"):
            raise Unknown(unknown_part)
        written = " ".join(inner.text for inner in operand if isinstance(inner, Literal))
        flags = tuple(re.findall(r"(?<!\S)--[a-zA-Z][\w-]*", written))
        raise Unknown(replace(unknown_part, flags=flags) if unknown_part else None)

    def _assign_default(self) -> None:
        """Carry out the assignment of `${name:=default}`."""
        if not self._part.name.isidentifier():
            self._shell.may_fail(self._place)
            return
        default = self._expand_operand(self._part.operands[0])
        if not assign(self._shell, Binding(self._part.name, self._place, default, self._subscript)):
            self._shell.may_fail(self._place)

    def _length(self, value: _ParameterValue) -> int:
        """Return `${#name}` or `${#array[@]}`."""
        if self._part.operator:
            self._shell.may_fail(self._place)
            raise Unknown
        if value.spread:
            return len(require_known_count(value.words))
        return len(require_ascii(value.words[0].require_exact())) if value.words else 0

    def _slice(self, value: _ParameterValue) -> _ParameterValue:
        """Return `${name:start:length}`, of a string's characters or of a list's elements."""
        if not value.words and not value.spread:
            return value
        if self._part.operands == [[]]:  # `${name:}` is an error.
            self._shell.may_fail(self._place)
            raise Unknown

        bounds = [
            evaluate_integer(self._shell, self._expand_operand(operand), self._place) for operand in self._part.operands
        ]
        start = bounds[0]
        length = bounds[1] if len(bounds) > 1 else None
        if not value.spread:
            return _ParameterValue(
                [Text.known(self._substring(value.words[0].require_exact(), start, length), self._place)]
            )
        if length is not None and length < 0:
            self._shell.may_fail(self._place)
            raise Unknown
        if value.array and value.array.kind != "indexed" and value.words:
            raise Unknown

        array = value.array or Variable.array([self._shell.context.script_name, *value.words])
        elements = {int(key): word for key, word in array.all_elements().items()}
        if start < 0:
            start += max(elements, default=-1) + 1
        words = [elements[index] for index in sorted(elements) if 0 <= start <= index]
        return _ParameterValue(words[:length], value.spread)

    def _substring(self, text: str, start: int, length: int | None) -> str:
        if abs(start) > len(require_ascii(text)):
            return ""
        rest = text[start:]
        if length is not None and -length > len(rest):
            self._shell.may_fail(self._place)
            raise Unknown
        return rest[:length]

    def _edit(self, value: _ParameterValue) -> _ParameterValue:
        """Apply an operator with a pattern, such as `#`, `%`, `/` or `^`, to each word."""
        part = self._part
        if not value.words:
            return value
        operands = [self._expand(operand, False) for operand in part.operands]
        source = patterns.pattern_source(operands[0], patterns.escape)
        replacement = ""
        if len(operands) > 1:
            replacement = chunks_to_text(operands[1]).require_exact()
            # Since bash 5.2, an unquoted & stands for the match.
            unquoted = [chunk for chunk in operands[1] if chunk.quoting is not Quoting.QUOTED]
            if re.search(r"[&\\]", str(chunks_to_text(unquoted))):
                raise Unknown
        edit = edits.Edit(self._shell, part.operator, source, replacement, self._place)
        return _ParameterValue([edit.apply(word) for word in require_known_count(value.words)], value.spread)

    def _as_chunks(self, value: _ParameterValue) -> list[Chunk]:
        """Return a value as chunks: one word for each element of `"$@"`, and otherwise joined."""
        quoted = self._part.quoted
        words = value.words
        if not words and not value.spread:
            words = [unset_text(self._part.name, self._place)]

        if value.spread == "@" and quoted and self._will_split:
            return self._as_separate_words(words, Quoting.QUOTED)
        separator = " "
        if len(words) > 1 and (value.spread == "*" or self._will_split):
            separator = store.separators(self._shell.state, self._place)[:1]

        if not separator and self._will_split and not quoted:
            return self._as_separate_words(words, Quoting.EXPANDED)
        if separator.strip() and (quoted or not self._will_split):
            words = require_known_count(words)  # How many separators there are depends on how many words.
        text = join_words(words, separator, self._place)
        return expansion_chunks(text, self._place, quoted=quoted)

    def _as_separate_words(self, words: list[Text], quoting: Quoting) -> list[Chunk]:
        """Return the words with boundaries between them, so that each stays a word of its own."""
        nothing = Fragment("", self._place)
        chunks: list[Chunk] = []
        for index, word in enumerate(words):
            if index:
                chunks.append(Chunk(nothing, Quoting.BOUNDARY))
            chunks += [Chunk(fragment, quoting) for fragment in word.fragments]
            if word.is_blank and not word.expands_to_nothing:
                chunks.append(Chunk(nothing, quoting))
        return chunks

"""Assignments, and the builtins that change a shell's variables, arguments, options or folder."""

import itertools
import os
import re
from collections.abc import Mapping

from xbackend.dialects.shell import commands
from xbackend.dialects.shell.expansion import Expander
from xbackend.dialects.shell.syntax import Assignment, Simple
from xbackend.dialects.shell.values import MOST_ROUNDS, Piece, Text, Variable
from xbackend.findings import Place

#: Whether a command succeeded. None is unknown.
Status = bool | None


class ShellState(Expander):
    def __init__(self, arguments: list[Text], pipefail: bool) -> None:
        super().__init__(arguments)
        self.exported = set[str]()
        #: Per running function, what its local variables hide.
        self._hidden: list[dict[str, Variable | None]] = []
        self._pipefail, self._options_read = pipefail, 0

    def _assign(self, node: Assignment) -> None:
        old = self.variables.get(node.name, {})
        if node.elements is None:
            key = self.key(node.name, node.index, node.place) if node.index else "0"
            value = self.text(node.value) if node.value else Text.of("", node.place)
            self.variables[node.name] = old | {key: old.get(key, Text()) + value if node.appends else value}
            return
        new = dict(old) if node.appends else {}
        self.spend(len(new) // 20, node.place)
        for word in node.elements:
            if node.name in self.keyed and (pair := re.match(r"\[(.*?)\]=", str(text := self.text(word)))):
                new[pair[1]] = text.after(pair.end())
            else:
                new |= {str(index): text for index, text in enumerate(self.fields(word), len(new))}
        self.variables[node.name] = new

    def _restore(self, values: Mapping[str, Variable | None]) -> None:
        self.variables = {name: value for name, value in (self.variables | dict(values)).items() if value is not None}

    def _declare(self, node: Simple, words: list[str]) -> None:
        assignments = node.assignments + [word for word in node.words if isinstance(word, Assignment)]
        options = "".join(word for word in words if word.startswith("-"))
        names = [assignment.name for assignment in assignments] + [word for word in words[1:] if word.isidentifier()]
        if words and words[0] in ("local", "declare") and self._hidden:
            self._hidden[-1] = {name: self.variables.get(name) for name in names} | self._hidden[-1]
        if words and (words[0] == "export" or "x" in options):
            self.exported |= {*names}
        self.keyed |= {*names} if "A" in options else set()
        for assignment in assignments:
            self._assign(assignment)

    def _next_option(self, letters: str, name: str, place: Place) -> Status:
        found = list(itertools.islice(commands.options(letters, list(map(str, self.arguments[1:]))), MOST_ROUNDS))
        self.spend(len(found) // 10, place)
        if self._options_read >= len(found):
            self.variables["OPTIND"], self._options_read = {"0": Text.of(found[-1][2] if found else 1, place)}, 0
            return False
        for key, value in zip((name, "OPTARG", "OPTIND"), found[self._options_read], strict=True):
            self.variables[key] = {"0": Text.of(value, place)}
        self._options_read += 1
        return True

    def _builtin(self, name: str, words: list[Text], node: Simple) -> Status:
        texts, place = list(map(str, words)), node.place
        names = [text for text in texts if text.isidentifier()]
        if name == "set" and "--" in texts:
            self.arguments = [self.arguments[0], *words[texts.index("--") + 1 :]]
        elif name == "set" and "pipefail" in texts:
            self._pipefail = "+o" not in texts
        elif name == "shift":
            count = int(texts[0]) if texts and re.fullmatch("[0-9]{1,4}", texts[0]) else 1
            if count >= len(self.arguments):
                return False
            self.arguments = [self.arguments[0], *self.arguments[1 + count :]]
        elif name == "unset":
            self._restore(dict.fromkeys(names))
            self.exported -= {*names}
        elif name == "let":
            for word in words:
                self.number(word, place)
        elif name == "cd" and words and not words[0].gap:
            self.folder = os.path.normpath(os.path.join(self.folder, texts[0]))
        elif name == "read":
            is_whole = node.given and "-d" in texts
            for target in names:
                unknown = Text((Piece(f"${target}", place, "output"),))
                self.variables[target] = {"0": self.text(node.given or []) if is_whole else unknown}
            return None
        return True

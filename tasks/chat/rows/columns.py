"""Says which columns make a row a conversation or a preference pair, and applies `data.columns`.

This module knows only the columns' names, so that the specs can recognize a file without reading its values.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from xbackend.errors import suggest

#: Each part that a row can have, which is also a key of `data.columns`, with the column names that stand for it.
_NAMES_BY_PART = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "question"),
    "completion": ("completion",),
    "instruction": ("instruction",),
    "input": ("input", "context"),
    "output": ("output", "response"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}

#: The parts that can hold what the user says, and those that can hold the answer. The first that a row has is used.
PROMPT_PARTS = ("instruction", "prompt", "input")
ANSWER_PARTS = ("output", "completion")
PAIR_PARTS = ("chosen", "rejected")


@dataclass(frozen=True)
class ColumnMap:
    """Finds the parts of a row among its columns. Names are compared without regard to case or surrounding space."""

    #: `data.columns`: the column of each part that does not have its usual name.
    stated: Mapping[str, str]

    def match(self, columns: Iterable[str]) -> dict[str, str]:
        """Return the column of each part that the row has, such as `{"output": "Response"}`."""
        column_by_name = {normalize_name(column): column for column in columns}
        matched = {}
        for part, stated_name in self.stated.items():
            if normalize_name(stated_name) in column_by_name:
                matched[part] = column_by_name[normalize_name(stated_name)]

        taken = set(matched.values())
        for part in self._list_unstated_parts():
            for name in _NAMES_BY_PART[part]:
                if name in column_by_name and column_by_name[name] not in taken:
                    matched.setdefault(part, column_by_name[name])
        return matched

    def is_conversation(self, columns: Collection[str]) -> bool:
        """Whether the columns have the turns of a conversation, or a prompt and its answer."""
        parts = self.match(columns)
        has_prompt = any(part in parts for part in PROMPT_PARTS)
        has_answer = any(part in parts for part in ANSWER_PARTS)
        return "messages" in parts or (has_prompt and has_answer)

    def is_pair(self, columns: Collection[str]) -> bool:
        """Whether the columns have a chosen and a rejected answer."""
        parts = self.match(columns)
        return all(part in parts for part in PAIR_PARTS)

    def is_row(self, columns: Collection[str]) -> bool:
        return self.is_pair(columns) or self.is_conversation(columns)

    def find_problems(self) -> Iterator[str]:
        """Yield an error message for each key of `data.columns` that is no part of a row."""
        for part, column in self.stated.items():
            if part in _NAMES_BY_PART:
                continue
            advice = suggest(part, _NAMES_BY_PART)
            if column in _NAMES_BY_PART:
                advice = f'The file\'s own name goes on the right: {{ {column} = "{part}" }}.'
            yield f"data.columns has the key {part!r}, which is no part of a row. {advice}"

    def _list_unstated_parts(self) -> list[str]:
        """Return the parts to look for under their usual names. A stated part rules out its alternatives."""
        ruled_out = set(self.stated)
        if "prompt" in self.stated:
            ruled_out.update(("instruction", "input", "messages"))
        if "instruction" in self.stated:
            ruled_out.update(("prompt", "messages"))
        if any(part in self.stated for part in ANSWER_PARTS):
            ruled_out.update(ANSWER_PARTS)
        return [part for part in _NAMES_BY_PART if part not in ruled_out]


def normalize_name(column: str) -> str:
    return column.strip().lower()

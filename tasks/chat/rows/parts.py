"""Reads the turns in the columns of one row, by the part that each column plays, such as the prompt or the history."""

import re
from collections.abc import Callable, Mapping, Sequence

from ..conversation import Message, Tool
from .columns import ANSWER_PARTS, PROMPT_PARTS
from .counts import TURNS_AS_TEXT
from .messages import Turn, holds_turns, make_turn, read_tools, read_turns
from .values import RowError, is_absent, quote, read_list, read_text

#: Matches the start of a turn in a transcript such as "\n\nHuman: Hi\n\nAssistant: Hello".
_TRANSCRIPT_HEADER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
#: A transcript that is a prompt ends with the header of the answer.
_ANSWER_HEADER = "\n\nAssistant:"


class RowParts:
    """The values of one row by their part, such as "system". It remembers which columns have been read."""

    def __init__(
        self, values: Mapping[str, object], column_by_part: Mapping[str, str], is_text_column: Callable[[str], bool]
    ) -> None:
        self._values = values
        self._column_by_part = column_by_part
        self._is_text_column = is_text_column
        self._read_columns: set[str] = set()
        #: What there is to warn of, as keys of `RowCounts.events`.
        self.events: set[str] = set()
        #: Whether `read_prompt` has found the prompt as a list of turns.
        self.prompt_holds_turns = False

    def has(self, part: str) -> bool:
        return part in self._column_by_part and not is_absent(self._values[self._column_by_part[part]])

    def list_unread_columns(self) -> list[str]:
        unread = [column for column in self._values if column not in self._read_columns]
        return [column for column in unread if not is_absent(self._values[column])]

    def find_answer_part(self) -> str | None:
        """Return the part that has the answer, or else one that is empty, or None if the row has no such column."""
        parts = [part for part in ANSWER_PARTS if part in self._column_by_part]
        filled_parts = [part for part in parts if self.has(part)]
        if filled_parts:
            return filled_parts[0]
        if parts and not self.has("messages"):
            return parts[0]
        return None

    def read_tools(self) -> list[Tool] | None:
        if not self.has("tools"):
            return None
        return read_tools(self._take("tools"), self._column_by_part["tools"])

    def read_prompt(self) -> list[Turn]:
        """Return the turns before the answer's column. For a row of `messages`, that is the whole conversation."""
        turns = self._read_history()
        if self.has("messages"):
            self.prompt_holds_turns = True
            turns += self._read_messages()
        else:
            turns += self._read_question()
        return self._with_system_turn(turns)

    def read_prompt_of_answers(self, answers: Sequence[list[Turn]]) -> list[Turn]:
        """Return the turns before the answers. Pairs often keep a copy of one answer at the end of `messages`."""
        turns = self.read_prompt()
        if not self.has("messages") or not turns or turns[-1].role != "assistant":
            return turns
        for answer in answers:
            if list_messages(turns[-len(answer) :]) == list_messages(answer):
                return turns[: -len(answer)]
        raise RowError(
            f"{self._column_by_part['messages']!r} ends with an answer of its own, so it is not the prompt of the "
            "row's answers. Remove that turn, or name the prompt's column with data.columns."
        )

    def read_answer(self, part: str) -> list[Turn]:
        """Return the turns in an answer's column. Text is one turn of the assistant, unless it is a transcript."""
        column = self._column_by_part[part]
        value = self._take(part)
        if self._holds_turns(part):
            return read_turns(value, column)
        text = read_text(value, repr(column))
        if self._has_transcript_as_prompt():
            # The answer may repeat the prompt, and the space after that belongs to the header "Assistant: ".
            text = text.removeprefix(self._take_text("prompt").rstrip(" ")).removeprefix(" ")
        has_prompt = any(self.has(prompt_part) for prompt_part in ("messages", *PROMPT_PARTS))
        if not has_prompt and _TRANSCRIPT_HEADER.match(text):
            return _split_transcript(text)
        return [make_turn("assistant", text)]

    def complete_implicit_prompt(self, shared: list[Turn]) -> list[Turn]:
        """Return the prompt of a pair whose answers both begin with the turns `shared`.

        Such a row may repeat its prompt, or a part of it, in a column. That copy must agree with `shared`.
        """
        stated = self._read_question()
        shared_texts = {turn.message["content"].strip() for turn in shared}
        stated_system = [turn for turn in stated if turn.role == "system"]
        if stated and len(stated_system) == len(stated) and shared[0].role != "system":
            shared = [*stated_system, *shared]
        elif any(turn.message["content"].strip() not in shared_texts for turn in stated):
            raise RowError(
                "the answer's column begins with a prompt of its own, which is not the row's prompt. "
                "Keep only the answer in it, or remove the prompt's column."
            )
        return self._with_system_turn(shared)

    def _take(self, part: str) -> object:
        column = self._column_by_part[part]
        self._read_columns.add(column)
        return self._values[column]

    def _holds_turns(self, part: str) -> bool:
        """Whether a column that may have either text or turns has turns in this row."""
        column = self._column_by_part[part]
        value = self._values[column]
        if not holds_turns(value):
            return False
        if isinstance(value, str) and self._is_text_column(column):
            self.events.add(TURNS_AS_TEXT)
            return False
        return True

    def _has_transcript_as_prompt(self) -> bool:
        """Whether the prompt is like "\\n\\nHuman: Hi\\n\\nAssistant:", and the row has no other."""
        if not self.has("prompt") or any(self.has(part) for part in ("messages", "instruction", "input")):
            return False
        prompt = self._values[self._column_by_part["prompt"]]
        if not isinstance(prompt, str):
            return False
        return bool(_TRANSCRIPT_HEADER.match(prompt)) and prompt.rstrip(" ").endswith(_ANSWER_HEADER)

    def _take_text(self, part: str) -> str:
        return read_text(self._take(part), repr(self._column_by_part[part]))

    def _read_messages(self) -> list[Turn]:
        value = self._take("messages")
        if isinstance(value, str) and _TRANSCRIPT_HEADER.match(value):
            return _split_transcript(read_text(value, "the transcript"))
        return read_turns(value, self._column_by_part["messages"])

    def _read_question(self) -> list[Turn]:
        """Return the turns in the prompt's column. An `input` follows the text on a line of its own."""
        part = next((part for part in PROMPT_PARTS if self.has(part)), None)
        if part is None:
            return []
        if self._holds_turns(part):
            self.prompt_holds_turns = True
            return read_turns(self._take(part), self._column_by_part[part])

        text = self._take_text(part)
        if part == "prompt" and self._has_transcript_as_prompt():
            self.prompt_holds_turns = True
            return _split_transcript(text.rstrip(" ").removesuffix(_ANSWER_HEADER))
        if part == "instruction" and self.has("prompt"):
            self._require_prompt_to_repeat(text)
        if part != "input" and self.has("input"):
            text += f"\n{self._take_text('input')}"
        return [make_turn("user", text)]

    def _require_prompt_to_repeat(self, instruction: str) -> None:
        """Raise RowError unless the prompt's column, which is not read beside an instruction, is a copy of that."""
        column = self._column_by_part["prompt"]
        prompt = self._values[column]
        if isinstance(prompt, str) and instruction.strip() in prompt:
            return
        instruction_column = self._column_by_part["instruction"]
        raise RowError(
            f"this row has both {instruction_column!r} and {column!r}. To read both, use data.columns = "
            f'{{ input = "{column}" }}. To read one, name it as in {{ prompt = "{column}" }}.'
        )

    def _read_history(self) -> list[Turn]:
        """Return the earlier turns of an Alpaca row, which are pairs of a question and an answer."""
        if not self.has("history"):
            return []
        column = self._column_by_part["history"]
        exchanges = read_list(self._take("history"), repr(column))
        if all(isinstance(exchange, dict) for exchange in exchanges):
            return read_turns(exchanges, column)

        turns = []
        for number, exchange in enumerate(exchanges, 1):
            name = f"entry {number} of {column!r}"
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise RowError(f'{name} is {quote(exchange)}, but must be like ["question", "answer"].')
            turns.append(make_turn("user", read_text(exchange[0], f"the question in {name}")))
            turns.append(make_turn("assistant", read_text(exchange[1], f"the answer in {name}")))
        return turns

    def _with_system_turn(self, turns: list[Turn]) -> list[Turn]:
        if not self.has("system"):
            return turns
        text = self._take_text("system")
        if not turns or turns[0].role != "system":
            return [make_turn("system", text), *turns]
        if turns[0].message["content"] != text:
            column = self._column_by_part["system"]
            raise RowError(f"this row has a system turn, and another text in the column {column!r}. Keep one.")
        return turns


def _split_transcript(text: str) -> list[Turn]:
    pieces = _TRANSCRIPT_HEADER.split(text)[1:]
    turns = []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        turns.append(make_turn("user" if speaker == "Human" else "assistant", content))
    return turns


def list_messages(turns: Sequence[Turn]) -> list[Message]:
    return [turn.message for turn in turns]

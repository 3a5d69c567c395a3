"""Converts a row of any supported form to a `Conversation` or a `Preference`.

The forms differ only in which parts they have, so one function reads them all. A conversation is made of `system`, then
`history`, then either `messages` or a prompt, and then the answer. Alpaca's prompt is `instruction` and `input`.
"""

import re
from collections.abc import Mapping, Sequence

from ..conversation import Conversation, Message, Preference, Tool
from .columns import ANSWER_PARTS, PAIR_PARTS, PROMPT_PARTS, ColumnMap, normalize_name
from .messages import MEDIA_KEYS, Turn, holds_turns, make_turn, read_tools, read_turns
from .values import RowError, is_absent, quote, read_list, read_text

#: Other trainers weigh, mask or render a row by these columns. Each has the values with which it changes nothing.
_NEUTRAL_VALUES_BY_COLUMN: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("weight", "sample_weight", "loss_weight", "loss_scale"), (1, "1", "1.0")),
    **dict.fromkeys(("loss_mask", "mask", "margin", "documents", "chat_template_kwargs"), ("{}", "[]")),
}
#: In unpaired preference data, false in one of these columns marks an answer that must not be learned.
_VERDICT_COLUMNS = ("label", "kto_tag")
#: Matches the start of a turn in a transcript such as "\n\nHuman: Hi\n\nAssistant: Hello".
_TRANSCRIPT_HEADER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_MAX_LISTED_COLUMNS = 12


class RowConverter:
    """Converts the rows of one file. Its methods raise RowError for a malformed row."""

    def __init__(self, columns: ColumnMap) -> None:
        self._columns = columns
        #: The columns, and the keys of turns, that have had a value and were not read.
        self.unread_names: dict[str, None] = {}
        #: The parts of `data.columns` that some row has had.
        self.found_parts: set[str] = set()

    def read_conversation(self, values: Mapping[str, object]) -> Conversation | None:
        """Return the row's conversation, or None if an answer that it would teach is empty."""
        row = self._open_row(values)
        if not self._columns.is_conversation(values):
            raise _no_conversation_error(values, is_pair=self._columns.is_pair(values))

        turns = row.read_prompt()
        prompt_length = 0
        ends_with_answer = row.has("messages") and bool(turns) and turns[-1].role == "assistant"
        answer_part = row.find_answer_part()
        # A column of a usual name may be a copy of the last turn. One that `data.columns` names is always the answer.
        if answer_part and (not ends_with_answer or answer_part in self._columns.stated):
            answer = row.read_answer(answer_part)
            repeated_length = _count_prompt_turns(answer, answer)
            if repeated_length:
                turns = row.complete_implicit_prompt(answer[:repeated_length])
            elif ends_with_answer:
                turns = row.read_prompt_of_answers([answer])
            # In the prompt-completion form, earlier answers are only context. Alpaca's history is learned.
            if row.prompt_holds_turns or repeated_length:
                prompt_length = len(turns)
            turns += answer[repeated_length:]

        _require_question_and_answer(turns, prompt_length)
        conversation = Conversation(
            _list_messages(turns),
            row.read_tools(),
            prompt_length=prompt_length,
            unlearned_turns=frozenset(index for index, turn in enumerate(turns) if not turn.is_learned),
        )
        self._record_unread_names(row, turns)
        if _has_empty_answer(turns[prompt_length:]):
            return None
        return conversation

    def read_preference(self, values: Mapping[str, object]) -> Preference | None:
        """Return the row's pair, or None if one of its answers is empty."""
        row = self._open_row(values)
        if not self._columns.is_pair(values):
            raise RowError(
                f"this row is no preference pair. It has {_format_columns(values)}, and needs 'chosen' and "
                '\'rejected\'. Name other columns with data.columns, as in { chosen = "good", rejected = "bad" }.'
            )

        chosen = row.read_answer("chosen")
        rejected = row.read_answer("rejected")
        shared_length = _count_prompt_turns(chosen, rejected)
        shared = chosen[:shared_length]
        prompt = row.complete_implicit_prompt(shared) if shared else row.read_prompt_of_answers([chosen, rejected])
        chosen = chosen[shared_length:]
        rejected = rejected[shared_length:]

        if not any(turn.role == "user" for turn in prompt):
            raise RowError(
                "this pair has no prompt. Give it a 'prompt', name that column with data.columns, or begin 'chosen' "
                "and 'rejected' with the same user turn."
            )
        for part, answer in zip(PAIR_PARTS, (chosen, rejected), strict=True):
            if not answer or answer[0].role != "assistant":
                raise RowError(f"{part!r} has no answer after the prompt. Both sides must continue the same prompt.")
            if not all(turn.is_learned for turn in answer):
                raise RowError(f"{part!r} has a turn with a weight of 0, but whole answers are compared. Remove it.")

        preference = Preference(
            prompt=_list_messages(prompt),
            chosen=_list_messages(chosen),
            rejected=_list_messages(rejected),
            tools=row.read_tools(),
        )
        self._record_unread_names(row, [*prompt, *chosen, *rejected])
        if _has_empty_answer([*chosen, *rejected]):
            return None
        return preference

    def _open_row(self, values: Mapping[str, object]) -> "_RowParts":
        column_by_part = self._columns.match(values)
        self.found_parts.update(column_by_part)
        for column, value in values.items():
            if column not in column_by_part.values() and not is_absent(value):
                _refuse_unsupported_column(column, value)
        return _RowParts(values, column_by_part)

    def _record_unread_names(self, row: "_RowParts", turns: Sequence[Turn]) -> None:
        self.unread_names.update(dict.fromkeys(row.list_unread_columns()))
        for turn in turns:
            self.unread_names.update(dict.fromkeys(turn.unread_keys))


class _RowParts:
    """The values of one row by their part, such as "system". It remembers which columns have been read."""

    def __init__(self, values: Mapping[str, object], column_by_part: Mapping[str, str]) -> None:
        self._values = values
        self._column_by_part = column_by_part
        self._read_columns: set[str] = set()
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
            if _list_messages(turns[-len(answer) :]) == _list_messages(answer):
                return turns[: -len(answer)]
        raise RowError(
            f"{self._column_by_part['messages']!r} ends with an answer of its own, so it is not the prompt of the "
            "row's answers. Remove that turn, or name the prompt's column with data.columns."
        )

    def read_answer(self, part: str) -> list[Turn]:
        """Return the turns in an answer's column. Text is one turn of the assistant, unless it is a transcript."""
        column = self._column_by_part[part]
        value = self._take(part)
        if holds_turns(value):
            return read_turns(value, column)
        text = read_text(value, repr(column))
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
        if holds_turns(self._take(part)):
            self.prompt_holds_turns = True
            return read_turns(self._take(part), self._column_by_part[part])

        text = self._take_text(part)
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


def _refuse_unsupported_column(column: str, value: object) -> None:
    """Raise RowError for a column that would change what another trainer learns from the row."""
    name = normalize_name(column)
    if name in MEDIA_KEYS and value != "[]":
        raise RowError(f"this row has {column!r}, but only text can be trained on. Leave out the rows that have media.")
    if name in _NEUTRAL_VALUES_BY_COLUMN and value not in _NEUTRAL_VALUES_BY_COLUMN[name]:
        raise RowError(
            f"this row has {column!r}, which would change what is learned, and is not supported. "
            "Remove the column to train on every row alike."
        )
    if name in _VERDICT_COLUMNS and str(value).lower() == "false":
        raise RowError(f"{column!r} is false, which marks a bad answer, but every answer is learned. Delete such rows.")


def _require_question_and_answer(turns: Sequence[Turn], prompt_length: int) -> None:
    if not any(turn.role == "user" for turn in turns):
        raise RowError("this row has no user turn or prompt. Add one, or delete the row.")
    if not any(turn.role == "assistant" for turn in turns[prompt_length:]):
        raise RowError("this row has no assistant turn, so there is nothing to learn. Add one, or delete the row.")


def _has_empty_answer(turns: Sequence[Turn]) -> bool:
    return any(turn.role == "assistant" and turn.is_learned and turn.is_empty for turn in turns)


def _count_prompt_turns(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> int:
    """Return how many turns at the start of both sides are their shared prompt. It is 0 if they begin with answers."""
    if not chosen or chosen[0].role == "assistant":
        return 0
    count = 0
    # The last turn of a side is an answer, even if both sides have the same.
    for first, second in zip(chosen[:-1], rejected[:-1], strict=False):
        if first.message != second.message:
            break
        count += 1
    return count


def _split_transcript(text: str) -> list[Turn]:
    pieces = _TRANSCRIPT_HEADER.split(text)[1:]
    turns = []
    for speaker, content in zip(pieces[::2], pieces[1::2], strict=True):
        turns.append(make_turn("user" if speaker == "Human" else "assistant", content))
    return turns


def _list_messages(turns: Sequence[Turn]) -> list[Message]:
    return [turn.message for turn in turns]


def _format_columns(values: Mapping[str, object]) -> str:
    names = [quote(column) for column in list(values)[:_MAX_LISTED_COLUMNS]]
    return ", ".join(names) or "no columns"


def _no_conversation_error(values: Mapping[str, object], *, is_pair: bool) -> RowError:
    if is_pair:
        return RowError(
            'this row is a preference pair. Use train.objective = "dpo", or learn only its better answer with '
            'data.columns = { completion = "chosen" }.'
        )
    return RowError(
        f"this row is no conversation. It has {_format_columns(values)}, and needs 'messages', 'conversations', "
        "'instruction' with 'output', or 'prompt' with 'completion'. Name other columns with data.columns, as in "
        '{ prompt = "question", completion = "answer" }.'
    )

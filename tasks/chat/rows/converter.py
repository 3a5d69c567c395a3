"""Converts a row of any supported form to a `Conversation` or a `Preference`.

The forms differ only in which parts they have, so one function reads them all. A conversation is made of `system`, then
`history`, then either `messages` or a prompt, and then the answer. Alpaca's prompt is `instruction` and `input`.
"""

from collections.abc import Callable, Mapping, Sequence

from ..conversation import Conversation, Preference
from .columns import PAIR_PARTS, ColumnMap, normalize_name
from .counts import EMPTY_QUESTION
from .messages import MEDIA_KEYS, Turn
from .parts import RowParts, list_messages
from .values import RowError, is_absent, quote

#: Other trainers weigh, mask or render a row by these columns. Each has the values with which it changes nothing.
_NEUTRAL_VALUES_BY_COLUMN: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("weight", "sample_weight", "loss_weight", "loss_scale"), (1, "1", "1.0")),
    **dict.fromkeys(("loss_mask", "mask", "margin", "documents", "chat_template_kwargs"), ("{}", "[]")),
}
#: In unpaired preference data, false in one of these columns marks an answer that must not be learned.
_VERDICT_COLUMNS = ("label", "kto_tag")
_MAX_LISTED_COLUMNS = 12


class RowConverter:
    """Converts the rows of one file. Its methods raise RowError for a malformed row.

    `is_text_column` says whether a column has ordinary text in most rows of the file. Text that looks like turns in
    JSON is then only text too, as it is in rows that teach a model to write JSON.
    """

    def __init__(self, columns: ColumnMap, is_text_column: Callable[[str], bool] = lambda column: False) -> None:
        self._columns = columns
        self._is_text_column = is_text_column
        #: What there is to warn of in the latest row, as keys of `RowCounts.events`.
        self.events: set[str] = set()
        #: The columns, and the keys of turns, that have had a value and were not read.
        self.unread_names: dict[str, None] = {}
        #: The parts of `data.columns` that some row has had.
        self.found_parts: set[str] = set()

    def read_conversation(self, values: Mapping[str, object]) -> Conversation | None:
        """Return the row's conversation, or None if an answer that it would teach is empty."""
        row = self._open_row(values)
        if not self._columns.is_conversation(values):
            problem = _explain_no_conversation(values, is_pair=self._columns.is_pair(values))
            raise RowError(problem + self._advise_on_header(values))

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
            list_messages(turns),
            row.read_tools(),
            prompt_length=prompt_length,
            unlearned_turns=frozenset(index for index, turn in enumerate(turns) if not turn.is_learned),
        )
        self._record_findings(row, turns)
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
                + self._advise_on_header(values)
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
            prompt=list_messages(prompt),
            chosen=list_messages(chosen),
            rejected=list_messages(rejected),
            tools=row.read_tools(),
        )
        self._record_findings(row, [*prompt, *chosen, *rejected])
        if _has_empty_answer([*chosen, *rejected]):
            return None
        return preference

    def _open_row(self, values: Mapping[str, object]) -> RowParts:
        column_by_part = self._columns.match(values)
        self.found_parts.update(column_by_part)
        for column, value in values.items():
            if column not in column_by_part.values() and not is_absent(value):
                _refuse_unsupported_column(column, value)
        return RowParts(values, column_by_part, self._is_text_column)

    def _advise_on_header(self, values: Mapping[str, object]) -> str:
        """Return a hint if the row's values are column names, as they are below a spreadsheet's title."""
        if self._columns.is_row([value for value in values.values() if isinstance(value, str)]):
            return " If this row is the header, delete the lines above it."
        return ""

    def _record_findings(self, row: RowParts, turns: Sequence[Turn]) -> None:
        self.events = row.events
        if any(turn.role == "user" and turn.is_empty for turn in turns):
            self.events.add(EMPTY_QUESTION)
        self.unread_names.update(dict.fromkeys(row.list_unread_columns()))
        for turn in turns:
            self.unread_names.update(dict.fromkeys(turn.unread_keys))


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


def _format_columns(values: Mapping[str, object]) -> str:
    names = [quote(column) for column in list(values)[:_MAX_LISTED_COLUMNS]]
    return ", ".join(names) or "no columns"


def _explain_no_conversation(values: Mapping[str, object], *, is_pair: bool) -> str:
    if is_pair:
        return (
            'this row is a preference pair. Use train.objective = "dpo", or learn only its better answer with '
            'data.columns = { completion = "chosen" }.'
        )
    return (
        f"this row is no conversation. It has {_format_columns(values)}, and needs 'messages', 'conversations', "
        "'instruction' with 'output', or 'prompt' with 'completion'. Name other columns with data.columns, as in "
        '{ prompt = "question", completion = "answer" }.'
    )

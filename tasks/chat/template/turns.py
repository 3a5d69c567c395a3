"""Find the characters of a rendered conversation that the assistant writes: from each header to the end token."""

import json
from dataclasses import dataclass, field

from ..conversation import Conversation, Message
from .format import Header, TurnFormat
from .marks import TOOLS_TURN, Kind, Part, Rendering
from .render import TemplateError

_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Span:
    """The characters `start` to `end` - 1 of a text."""

    start: int
    end: int


@dataclass
class LabelledText:
    """A rendered conversation, and the spans of the turns that are learned."""

    text: str
    spans: list[Span] = field(default_factory=list)
    turns_without_reasoning: int = 0
    #: What the template leaves out, such as "a system turn".
    omitted: list[str] = field(default_factory=list)


def label_turns(conversation: Conversation, rendering: Rendering, turn_format: TurnFormat) -> LabelledText:
    """Locate the assistant's turns. Raises TemplateError if one cannot be told from the text around it."""
    labelled = LabelledText(text=rendering.text)
    _record_omissions(conversation, rendering.parts, labelled)

    places: dict[int, Span] = {}
    for part in rendering.parts:
        if part.start is not None and part.end is not None:
            known = places.get(part.turn, Span(part.start, part.end))
            places[part.turn] = Span(min(known.start, part.start), max(known.end, part.end))

    # Templates move system turns and tools, but they keep the other turns in order.
    messages = conversation.messages
    turns = [turn for turn, message in enumerate(messages) if message["role"] not in _SYSTEM_ROLES]
    next_starts = _find_next_starts(turns, places, len(rendering.text))

    position = 0
    for turn in turns:
        surroundings = Span(position, next_starts[turn])
        if conversation.learns(turn):
            span = _locate_turn(labelled, messages, turn, places.get(turn), surroundings, turn_format)
            _require_no_other_turn(span, turn, places)
            labelled.spans.append(span)
            position = span.end
        elif turn in places:
            position = places[turn].end
        elif messages[turn]["role"] == "assistant":
            # An empty answer that is not learned has a header, which a later empty answer must not take for its own.
            position = _find_end_of_header(rendering.text, [turn_format.header], surroundings, None) or position
    return labelled


def _record_omissions(conversation: Conversation, parts: list[Part], labelled: LabelledText) -> None:
    """Record the texts that the template leaves out. Raises TemplateError if the row makes no sense without one."""
    turns_with_lost_reasoning = set()
    turns_with_reasoning = set()
    for part in parts:
        if part.kind is Kind.REASONING and part.start is not None:
            turns_with_reasoning.add(part.turn)
        elif part.kind is Kind.REASONING and conversation.learns(part.turn):
            turns_with_lost_reasoning.add(part.turn)
        elif part.kind is not Kind.REASONING and part.start is None:
            labelled.omitted.append(_describe_omission(conversation, part))
    labelled.turns_without_reasoning = len(turns_with_lost_reasoning - turns_with_reasoning)


def _describe_omission(conversation: Conversation, part: Part) -> str:
    if part.turn == TOOLS_TURN:
        return "the tools"
    message = conversation.messages[part.turn]
    if message["role"] in _SYSTEM_ROLES:
        return "a system turn"
    if part.kind is Kind.FUNCTION:
        raise TemplateError(f"the chat template leaves out a tool call of message {part.turn + 1}")
    if message.get("tool_calls"):
        return "the text beside a tool call"
    raise TemplateError(f"the chat template leaves out message {part.turn + 1}, whose role is {message['role']!r}")


def _find_next_starts(turns: list[int], places: dict[int, Span], text_length: int) -> dict[int, int]:
    """Return, for each turn, where the text of a later one begins."""
    next_starts = {}
    next_start = text_length
    for turn in reversed(turns):
        next_starts[turn] = next_start
        if turn in places:
            next_start = places[turn].start
    return next_starts


def _locate_turn(
    labelled: LabelledText,
    messages: list[Message],
    turn: int,
    place: Span | None,
    surroundings: Span,
    turn_format: TurnFormat,
) -> Span:
    """Return an assistant's turn, from the end of its header to the end of its end token.

    `place` is where the turn's own texts are, or None if it has none. `surroundings` reaches from the text of the turn
    before to that of the turn after. Only the template's own text between these is searched.
    """
    text = labelled.text
    headers = [turn_format.header]
    if turn_format.header_after_result and turn > 0 and messages[turn - 1]["role"] == "tool":
        headers.append(turn_format.header_after_result)

    start = _find_end_of_header(text, headers, surroundings, place)
    if start is None:
        raise TemplateError(f"the chat template writes no header before message {turn + 1}, the assistant's")

    calls = messages[turn].get("tool_calls")
    if calls:
        _require_no_end_token(json.dumps(calls, ensure_ascii=False, default=str), turn, turn_format)

    end_of_text = place.end if place else start
    end = _find_end_of_token(text, turn_format.end_tokens, Span(end_of_text, surroundings.end))
    if end is not None:
        return Span(start, end)

    missing_token = turn_format.token_after_last_call if calls else turn_format.token_after_last_answer
    if missing_token is None or turn != len(messages) - 1:
        raise TemplateError(f"the chat template writes no end-of-turn token after message {turn + 1}, the assistant's")
    # A conversation's last token is only ever a label, so the model's input is still what the template wrote.
    labelled.text += missing_token
    return Span(start, len(labelled.text))


def _find_end_of_header(text: str, headers: list[Header], surroundings: Span, place: Span | None) -> int | None:
    """Return where the turn's header ends, or None if it has none of `headers`."""
    limit = place.start if place else surroundings.end
    # An empty turn has the next header. Any other has the last one before its text.
    search = text.rfind if place else text.find

    ends = []
    for header in headers:
        found = search(header.text, surroundings.start, limit)
        if found < 0:
            continue
        position = found + len(header.text)
        for atom in header.optional_atoms:
            if not text.startswith(atom, position, limit):
                break
            position += len(atom)
        ends.append(position)

    choose = max if place else min
    return choose(ends, default=None)


def _find_end_of_token(text: str, tokens: list[str], within: Span) -> int | None:
    """Return where the earliest of `tokens` ends, or None if the span has none."""
    ends = []
    for token in tokens:
        found = text.find(token, within.start, within.end)
        if found >= 0:
            ends.append(found + len(token))
    return min(ends, default=None)


def _require_no_end_token(calls_text: str, turn: int, turn_format: TurnFormat) -> None:
    """Raise TemplateError if a call's arguments, which have no marks, could be mistaken for the end of the turn."""
    for token in turn_format.end_tokens:
        if token in calls_text:
            raise TemplateError(f"the chat template ends a turn with {token}, which a call in message {turn + 1} holds")


def _require_no_other_turn(span: Span, turn: int, places: dict[int, Span]) -> None:
    for other_turn, place in places.items():
        if other_turn != turn and span.start <= place.start < span.end:
            raise TemplateError(f"the chat template writes other text inside message {turn + 1}, the assistant's")

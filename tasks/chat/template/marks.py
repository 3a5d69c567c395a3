"""Find where a chat template puts each part of a conversation.

The conversation is rendered twice: as it is, and with a numbered mark at both ends of each text. If the two results
differ only by the marks, the marks' places are those of the texts. This holds however the template trims, moves or
rewrites turns, and whatever words the turns share. A text whose marks are missing was left out by the template.
"""

import enum
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from ..conversation import Conversation, Message, Tool
from .render import Renderer, TemplateError

#: A mark is made of letters and digits, which pass unchanged through filters such as `tojson`.
_MARK = re.compile(r"zqxb(\d+)bxqz")
#: The `Part.turn` of the conversation's tools.
TOOLS_TURN = -1

#: The keys under which transformers accepts an assistant's reasoning.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
#: Templates look for these tags at the edges of a text, so the marks go inside them.
_OPENING = re.compile(r"\s*(?:<think>|<tool_response>)?\s*")
_CLOSING_TAG = "</tool_response>"
_END_OF_REASONING = "</think>"


class Kind(enum.Enum):
    """What a part of a conversation holds."""

    CONTENT = enum.auto()
    REASONING = enum.auto()
    #: The name of a function that is called, or that is offered as a tool.
    FUNCTION = enum.auto()


@dataclass
class Part:
    """One text of a conversation, and its place in the rendered conversation."""

    #: The index of its message.
    turn: int
    kind: Kind
    #: Character offsets. Both are None if the template leaves the text out.
    start: int | None = None
    end: int | None = None


@dataclass(frozen=True)
class Rendering:
    """A rendered conversation. An empty text has no part, and nor has a turn that the template does not let us mark."""

    text: str
    parts: list[Part]


def render_with_parts(renderer: Renderer, conversation: Conversation, *, as_prompt: bool = False) -> Rendering:
    """Render a conversation, and locate its texts. Raises TemplateError if the template fails."""
    text = renderer.render(conversation.messages, conversation.tools, as_prompt=as_prompt)

    def locate(turns: Collection[int]) -> list[Part] | None:
        return _locate_parts(renderer, conversation, turns, expected_text=text, as_prompt=as_prompt)

    all_turns = range(TOOLS_TURN, len(conversation.messages))
    parts = locate(all_turns)
    if parts is None:
        # The template reacts to a text, as SmolLM3's does to a system turn of "/no_think". That turn stays unmarked.
        parts = locate({turn for turn in all_turns if locate({turn}) is not None})
    if parts is None:
        raise TemplateError("the chat template rewrites the turns' text, so their places cannot be found")
    return Rendering(text=text, parts=parts)


def _locate_parts(
    renderer: Renderer, conversation: Conversation, turns: Collection[int], *, expected_text: str, as_prompt: bool
) -> list[Part] | None:
    """Mark `turns` and return their parts, or None if the marks change anything else in the rendered text."""
    marker = _Marker()
    messages = list(conversation.messages)
    for turn, message in enumerate(messages):
        if turn in turns:
            messages[turn] = marker.mark_message(turn, message)
    tools = conversation.tools
    if tools and TOOLS_TURN in turns:
        tools = [marker.mark_function(TOOLS_TURN, tools[0]), *tools[1:]]

    try:
        marked_text = renderer.render(messages, tools, as_prompt=as_prompt)
    except TemplateError:
        return None

    # The pieces alternate between text and the number of a mark.
    pieces = _MARK.split(marked_text)
    if "".join(pieces[::2]) != expected_text:
        return None

    offset = 0
    seen_numbers = set()
    for text_before, number in zip(pieces[::2], pieces[1::2], strict=False):
        offset += len(text_before)
        # Only a text's first place counts. A function's name is often repeated in the header of its result.
        if number in seen_numbers:
            continue
        seen_numbers.add(number)
        part = marker.parts[int(number) // 2]
        if part.start is None:
            part.start = offset
        part.end = offset
    return marker.parts


class _Marker:
    """Makes marked copies of messages. The part `parts[n]` lies between the marks 2n and 2n + 1."""

    def __init__(self) -> None:
        self.parts: list[Part] = []

    def mark_message(self, turn: int, message: Message) -> Message:
        marked = dict(message)
        for key in _REASONING_KEYS:
            if isinstance(message.get(key), str):
                marked[key] = self._mark_text(turn, Kind.REASONING, message[key])

        content = message.get("content")
        if isinstance(content, str) and message["role"] == "assistant":
            reasoning, tag, answer = content.rpartition(_END_OF_REASONING)
            marked_reasoning = self._mark_text(turn, Kind.REASONING, reasoning)
            marked["content"] = marked_reasoning + tag + self._mark_text(turn, Kind.CONTENT, answer)
        elif isinstance(content, str):
            marked["content"] = self._mark_text(turn, Kind.CONTENT, content)

        if message.get("tool_calls"):
            marked["tool_calls"] = [self.mark_function(turn, call) for call in message["tool_calls"]]
        return marked

    def mark_function(self, turn: int, entry: Tool) -> dict[str, Any]:
        """Mark the name in a tool or a tool call, which is either `{"function": {"name": ...}}` or `{"name": ...}`."""
        if isinstance(entry.get("function"), dict):
            return {**entry, "function": self.mark_function(turn, entry["function"])}
        if isinstance(entry.get("name"), str):
            return {**entry, "name": self._mark_text(turn, Kind.FUNCTION, entry["name"])}
        return entry

    def _mark_text(self, turn: int, kind: Kind, text: str) -> str:
        """Put marks around a text, inside the white space that a template may trim. A blank text gets none."""
        opening = _OPENING.match(text)
        assert opening is not None
        start = opening.end()
        end = len(text.rstrip().removesuffix(_CLOSING_TAG).rstrip())
        if end <= start:
            return text

        number = 2 * len(self.parts)
        self.parts.append(Part(turn=turn, kind=kind))
        return f"{text[:start]}zqxb{number}bxqz{text[start:end]}zqxb{number + 1}bxqz{text[end:]}"

"""The one form that every kind of chat row is converted to: OpenAI's messages, as chat templates take them."""

from dataclasses import dataclass
from typing import Any, TypeAlias

#: One turn, such as `{"role": "user", "content": "Hello"}`. An assistant's turn may also have `tool_calls` and
#: `reasoning_content`.
Message: TypeAlias = dict[str, Any]
#: The JSON schema of a function that the assistant may call.
Tool: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """A row for supervised fine-tuning."""

    messages: list[Message]
    tools: list[Tool] | None = None
    #: How many of the first messages are only context. An assistant's turn among them is not learned.
    prompt_length: int = 0
    #: The indexes of any later turns of the assistant that are not learned either.
    unlearned_turns: frozenset[int] = frozenset()

    def learns(self, turn: int) -> bool:
        """Whether the message with this index is an assistant's turn that is learned."""
        is_context = turn < self.prompt_length or turn in self.unlearned_turns
        return self.messages[turn]["role"] == "assistant" and not is_context


@dataclass(frozen=True)
class Preference:
    """A row for preference training: two ways to continue one prompt."""

    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: list[Tool] | None = None

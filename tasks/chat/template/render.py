"""Render conversations with transformers' `apply_chat_template`, on a fixed date."""

import copy
import datetime
import json
from collections.abc import Sequence

from xbackend.data.tokenizer import StockTokenizer

from ..conversation import Message, Tool

#: The day that a template takes for today. A real date would change a run's tokens when it resumes on another day.
#: Llama 3's templates fall back on this one.
TEMPLATE_DATE = datetime.datetime(2024, 7, 26)

_DATE_CODES = (
    *("%-d", "%-m", "%-H", "%-I", "%a", "%A", "%b", "%B", "%c", "%d", "%D", "%e", "%f", "%F", "%H", "%I", "%j"),
    *("%m", "%M", "%p", "%R", "%S", "%T", "%u", "%U", "%w", "%W", "%x", "%X", "%y", "%Y", "%z", "%Z"),
)
_MAX_ERROR_CHARACTERS = 300


class TemplateError(Exception):
    """The template cannot be used on a conversation. The message says why, and begins with "the chat template"."""


class Renderer:
    """One Jinja template of a tokenizer."""

    def __init__(self, tokenizer: StockTokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self._source = source
        if "strftime_now" in source:
            self._source = _make_date_macro() + source

    def render(self, messages: Sequence[Message], tools: list[Tool] | None = None, *, as_prompt: bool = False) -> str:
        """Return a conversation's text. With `as_prompt`, the text ends with the header of the assistant's turn."""
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools or None,
                chat_template=self._source,
                add_generation_prompt=as_prompt,
                tokenize=False,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateError(f"the chat template fails: {_describe_error(error)}") from None
        return text

    def tokenize(
        self, messages: Sequence[Message], tools: list[Tool] | None = None, *, as_prompt: bool = False
    ) -> list[int]:
        """Return the tokens of a conversation that `render` accepts."""
        tokens: list[int] = self.tokenizer.apply_chat_template(
            list(messages),
            tools=tools or None,
            chat_template=self._source,
            add_generation_prompt=as_prompt,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
        )
        return tokens


def with_arguments_as_text(message: Message) -> Message:
    """Return a copy of a message whose tool calls have their arguments as JSON text, as OpenAI's API gives them."""
    if not message.get("tool_calls"):
        return message
    calls = copy.deepcopy(message["tool_calls"])
    for call in calls:
        function = call.get("function", call)
        if isinstance(function.get("arguments"), dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return {**message, "tool_calls": calls}


def _make_date_macro() -> str:
    """Return a Jinja macro that hides transformers' `strftime_now`, which a caller cannot replace with a function."""
    filters = "".join(f" | replace('{code}', {json.dumps(TEMPLATE_DATE.strftime(code))})" for code in _DATE_CODES)
    # Jinja drops the newline after a block, so the template's own text begins as if it came first.
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _describe_error(error: Exception) -> str:
    """Return an error as one short line without control characters, since it may quote a row."""
    line = " ".join(str(error).split()) or type(error).__name__
    printable = "".join(character if character.isprintable() else "?" for character in line)
    return printable[:_MAX_ERROR_CHARACTERS].rstrip(".")

"""A conversation with a trained model, through the chat template that it was trained with."""

import unicodedata

from xbackend.errors import InputError
from xbackend.family import Decoding, TokenGenerator
from xbackend.messages import note
from xbackend.task import ChatSession

from .conversation import Message
from .template.chat_template import ChatTemplate


class TemplateSession(ChatSession):
    """Keeps the messages so far, and has a model that is already loaded write the next answer."""

    def __init__(
        self, template: ChatTemplate, generator: TokenGenerator, decoding: Decoding, system: str | None
    ) -> None:
        self._template = template
        self._generator = generator
        self._decoding = decoding
        self._opening_messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening_messages

    def reset(self) -> None:
        self._messages = self._opening_messages

    def answer(self, text: str) -> str:
        messages = [*self._messages, {"role": "user", "content": text}]
        prompt = self._template.encode_prompt(messages)
        if len(prompt) >= self._generator.positions:
            advice = "Start a new one with /reset." if len(self._messages) > 1 else "Shorten it."
            raise InputError(
                f"the conversation has {len(prompt)} tokens, but the model only {self._generator.positions} "
                f"positions. {advice}"
            )

        tokens = self._generator.generate(prompt, self._decoding)
        if tokens[-1] in self._generator.stop_tokens:
            tokens = tokens[:-1]
        elif len(tokens) == self._decoding.max_tokens:
            note(f"the answer is cut off after {len(tokens)} tokens. --max-tokens allows more")
        else:
            note(f"the answer is cut off, since the model has only {self._generator.positions} positions")

        answer = self._template.decode_answer(tokens)
        self._messages = [*messages, answer]
        return _replace_terminal_controls(_join_reasoning(answer))


def _join_reasoning(answer: Message) -> str:
    if "reasoning_content" in answer:
        return f"<think>\n{answer['reasoning_content']}\n</think>\n\n{answer['content']}"
    return str(answer["content"])


def _replace_terminal_controls(text: str) -> str:
    """Replace the control characters of a model's text, except newlines and tabs, so that a terminal only shows it."""
    characters = []
    for character in text.replace("\r\n", "\n"):
        is_control = unicodedata.category(character) == "Cc" and character not in "\n\t"
        characters.append("\N{REPLACEMENT CHARACTER}" if is_control else character)
    return "".join(characters)

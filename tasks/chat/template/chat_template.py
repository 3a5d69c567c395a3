"""Turn conversations into tokens and labels with a tokenizer's own chat template.

The tokens are those of transformers' `apply_chat_template`. The labels are the assistant's turns, each with its
end-of-turn token.
"""

import bisect
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from xbackend.data.tokenizer import StockTokenizer
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.messages import note

from ..conversation import Conversation, Message, Preference, Tool
from .format import TurnFormat, learn_turn_format
from .marks import render_with_parts
from .render import TEMPLATE_DATE, Renderer, TemplateError, with_arguments_as_text
from .source import open_chat_tokenizer
from .turns import LabelledText, Span, label_turns

#: Part of the fingerprint. Raise it with any change to the tokens or labels that a conversation gets.
_LABELLING_VERSION = 1
_REASONING_TAGS = ("<think>", "</think>")


@dataclass(frozen=True)
class EncodedConversation:
    """A conversation's tokens, and which of them are to be predicted. Both arrays are (tokens,), and not shifted."""

    tokens: NDArray[np.int64]
    is_label: NDArray[np.bool_]
    #: How many of the learned turns have reasoning that the template leaves out.
    turns_without_reasoning: int
    #: What else the template leaves out: "a system turn", "the tools" or "the text beside a tool call".
    omitted: tuple[str, ...] = ()
    #: The template's header and end tokens that stand in the messages' own text.
    special_tokens_in_text: tuple[str, ...] = ()


@dataclass(frozen=True)
class EncodedPreference:
    """The prompt with each of the two answers. Only the answers have labels."""

    chosen: EncodedConversation
    rejected: EncodedConversation


@dataclass(frozen=True)
class TemplateFailure:
    """Why a row cannot be encoded. The caller adds the file and the line."""

    reason: str
    #: Whether another template might take the row.
    is_templates_fault: bool = True


@dataclass(frozen=True)
class _Variant:
    """One of a tokenizer's templates. Most have one, and some have a second for conversations with tools."""

    renderer: Renderer
    turn_format: TurnFormat


class ChatTemplate:
    """A transformers tokenizer that has a chat template. Raises InputError if its turns cannot be told apart."""

    def __init__(self, tokenizer: StockTokenizer) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                "the tokenizer does not say which characters a token stands for, so answers cannot be labelled. "
                "Set data.tokenizer to one that has a tokenizer.json."
            )
        self.tokenizer = tokenizer
        self._special_ids = {token for text, token in tokenizer.get_added_vocab().items() if not text.isspace()}
        self._plain = _open_variant(tokenizer, tools=None)
        self._with_tools = self._plain
        if isinstance(tokenizer.chat_template, dict):
            self._with_tools = _open_variant(tokenizer, tools=[{}])

        stop_tokens = [*self._plain.turn_format.stop_tokens, *self._with_tools.turn_format.stop_tokens]
        #: The tokens at which generation must stop. The first is the one that ends a plain answer.
        self.end_of_turn_ids: tuple[int, ...] = self._find_end_of_turn_ids(list(dict.fromkeys(stop_tokens)))
        #: A cache key, which differs between two templates if they encode any conversation differently.
        self.fingerprint = _compute_fingerprint(tokenizer)

    def list_split_tokens(self) -> list[str]:
        """Return the template's special tokens that the tokenizer does not have, and so splits into pieces."""
        tokens = dict.fromkeys(self._plain.turn_format.special_tokens)
        return [token for token in tokens if len(self._tokenize(token)) != 1]

    def encode(self, conversations: Sequence[Conversation]) -> list[EncodedConversation | TemplateFailure]:
        """Return each conversation's tokens and labels, or the reason why it has none."""
        conversations = [self._adapt_arguments(conversation) for conversation in conversations]
        labelled_texts = [self._label(conversation) for conversation in conversations]
        texts = [labelled.text for labelled in labelled_texts if isinstance(labelled, LabelledText)]
        encodings = iter(self._tokenize_in_parallel(texts))

        results: list[EncodedConversation | TemplateFailure] = []
        for conversation, labelled in zip(conversations, labelled_texts, strict=True):
            if isinstance(labelled, TemplateFailure):
                results.append(labelled)
            else:
                results.append(self._label_tokens(conversation, labelled, next(encodings)))
        return results

    def encode_preferences(self, preferences: Sequence[Preference]) -> list[EncodedPreference | TemplateFailure]:
        """Return both sides of each pair, or the reason why one of them cannot be encoded."""
        conversations = []
        for preference in preferences:
            for answer in (preference.chosen, preference.rejected):
                messages = [*preference.prompt, *answer]
                conversations.append(Conversation(messages, preference.tools, prompt_length=len(preference.prompt)))
        sides = self.encode(conversations)

        results: list[EncodedPreference | TemplateFailure] = []
        for chosen, rejected in zip(sides[::2], sides[1::2], strict=True):
            if isinstance(chosen, TemplateFailure):
                results.append(replace(chosen, reason=f"with the chosen answer, {chosen.reason}"))
            elif isinstance(rejected, TemplateFailure):
                results.append(replace(rejected, reason=f"with the rejected answer, {rejected.reason}"))
            else:
                results.append(EncodedPreference(chosen=chosen, rejected=rejected))
        return results

    def encode_prompt(self, messages: list[Message]) -> list[int]:
        """Return the tokens from which a model answers `messages`. Raises InputError if the template refuses them."""
        try:
            rendering = render_with_parts(self._plain.renderer, Conversation(messages), as_prompt=True)
        except TemplateError as error:
            raise InputError(f"{error}.") from None
        for part in rendering.parts:
            if part.start is None and messages[part.turn]["role"] == "system":
                raise InputError("the chat template leaves out a system prompt. Put its text into the first message.")
        return self._plain.renderer.tokenize(messages, as_prompt=True)

    def decode_answer(self, tokens: list[int]) -> Message:
        """Return the assistant's message that a model's tokens spell. They come without their end-of-turn token."""
        wrapping = self._plain.turn_format.wrapping
        text = self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        reasoning, _, answer = text.rpartition(wrapping.after_reasoning)
        reasoning = reasoning.strip().removeprefix(wrapping.before_reasoning).strip()
        answer = answer.strip().removeprefix(wrapping.before_answer).removesuffix(wrapping.after_answer).strip()

        message = {"role": "assistant", "content": answer}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message

    def _choose_variant(self, conversation: Conversation) -> _Variant:
        return self._with_tools if conversation.tools else self._plain

    def _adapt_arguments(self, conversation: Conversation) -> Conversation:
        if not self._choose_variant(conversation).turn_format.needs_arguments_as_text:
            return conversation
        return replace(conversation, messages=[with_arguments_as_text(message) for message in conversation.messages])

    def _label(self, conversation: Conversation) -> LabelledText | TemplateFailure:
        variant = self._choose_variant(conversation)
        if any(_is_formatted(message, variant.turn_format) for message in conversation.messages):
            return TemplateFailure(
                "a user's turn is already written in the chat template, and would get its headers twice. Keep only "
                "the text of each turn",
                is_templates_fault=False,
            )
        try:
            rendering = render_with_parts(variant.renderer, conversation)
            return label_turns(conversation, rendering, variant.turn_format)
        except TemplateError as error:
            return TemplateFailure(str(error))

    def _label_tokens(
        self, conversation: Conversation, labelled: LabelledText, encoding: Encoding
    ) -> EncodedConversation | TemplateFailure:
        tokens = encoding.ids
        # Such a tokenizer spells out the special tokens in a message's text, and then gives no offsets.
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            expected = self._choose_variant(conversation).renderer.tokenize(conversation.messages, conversation.tools)
            if tokens[: len(expected)] != expected:
                return TemplateFailure("the text holds a special token of the chat template. Remove it")

        is_label = np.zeros(len(tokens), np.bool_)
        for span in labelled.spans:
            covering = _find_covering_tokens(encoding, span)
            is_label[covering] = True
            # A special token may take in the white space after it, as Phi-3's do. It is still the header's.
            begins_in_header = _token_offsets(encoding, covering.start)[0] < span.start
            if begins_in_header and tokens[covering.start] in self._special_ids:
                is_label[covering.start] = False

        return EncodedConversation(
            tokens=np.array(tokens, np.int64),
            is_label=is_label,
            turns_without_reasoning=labelled.turns_without_reasoning,
            omitted=tuple(dict.fromkeys(labelled.omitted)),
            special_tokens_in_text=_find_special_tokens(conversation, self._choose_variant(conversation).turn_format),
        )

    def _tokenize_in_parallel(self, texts: list[str]) -> list[Encoding]:
        if not texts:
            return []
        # The template writes the start and end tokens itself.
        batch = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        encodings: list[Encoding] = batch.encodings
        return encodings

    def _tokenize(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False)
        return tokens

    def _find_end_of_turn_ids(self, stop_tokens: list[str]) -> tuple[int, ...]:
        """Return the tokens' ids. Raises InputError unless a plain answer ends with one token of the vocabulary."""
        if not stop_tokens:
            raise InputError(
                "the chat template ends the reasoning and the answer with the same token, so generation could not "
                "stop. Set data.chat_template to another template."
            )
        vocabulary = self.tokenizer.get_vocab()
        if stop_tokens[0] not in vocabulary or len(self._tokenize(stop_tokens[0])) != 1:
            missing_tokens = list(dict.fromkeys([*self.list_split_tokens(), stop_tokens[0]]))
            raise InputError(
                f"the chat template ends a turn with {stop_tokens[0]}, which is not a token of the tokenizer, so "
                f"generation could not stop there. {_advise_adding(missing_tokens)}"
            )
        return tuple(vocabulary[token] for token in stop_tokens if token in vocabulary)


def open_chat_template(file: JobFile, model: ResolvedModel) -> ChatTemplate:
    """Return the job's chat template: `data.chat_template`, or else the tokenizer's. Raises InputError without one."""
    template = ChatTemplate(open_chat_tokenizer(file, model))
    # A model's own template may spell out its headers, as TinyLlama's does, and the model has learned them so.
    split_tokens = template.list_split_tokens()
    if split_tokens and file.job.data.chat_template:
        note(
            f"warning: the tokenizer splits the chat template's {', '.join(split_tokens)} into several tokens. "
            f"{_advise_adding(split_tokens)}"
        )
    return template


def _is_formatted(message: Message, turn_format: TurnFormat) -> bool:
    """Whether a user's text was rendered by the template before: it ends with a generation prompt."""
    header = turn_format.header.text.strip()
    if message["role"] != "user" or not any(token in header for token in turn_format.special_tokens):
        return False
    _, found_header, rest = str(message["content"]).rpartition(header)
    for opening in (*turn_format.header.optional_atoms, *_REASONING_TAGS):
        rest = rest.lstrip().removeprefix(opening)
    return bool(found_header) and not rest.strip()


def _find_special_tokens(conversation: Conversation, turn_format: TurnFormat) -> tuple[str, ...]:
    """Return the tokens that open or close a turn and that the messages' texts have. Data may well have `<think>`."""
    wrapping = turn_format.wrapping
    tokens = dict.fromkeys(turn_format.special_tokens)
    for token in (*_REASONING_TAGS, wrapping.before_reasoning, wrapping.after_reasoning):
        tokens.pop(token, None)
    text = "\n".join(str(message.get("content")) for message in conversation.messages)
    return tuple(token for token in tokens if token in text)


def _advise_adding(tokens: list[str]) -> str:
    return f"Set model.added_tokens = {json.dumps(tokens, ensure_ascii=False)}."


def _open_variant(tokenizer: StockTokenizer, tools: list[Tool] | None) -> _Variant:
    """Return the template that transformers chooses for a conversation with or without tools."""
    advice = "Set data.chat_template to another template."
    try:
        source = tokenizer.get_chat_template(tools=tools)
    except ValueError:
        raise InputError(f'the tokenizer has several chat templates, and none is named "default". {advice}') from None

    renderer = Renderer(tokenizer, source)
    try:
        return _Variant(renderer=renderer, turn_format=learn_turn_format(renderer))
    except TemplateError as error:
        raise InputError(f"on a plain question and answer, {error}. {advice}") from None


def _compute_fingerprint(tokenizer: StockTokenizer) -> str:
    description = [
        _LABELLING_VERSION,
        TEMPLATE_DATE.isoformat(),
        tokenizer.backend_tokenizer.to_str(),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        getattr(tokenizer, "sanitize_control_tokens", False),
    ]
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()


def _find_covering_tokens(encoding: Encoding, span: Span) -> slice:
    """Return the tokens that have a character in the span."""
    indexes = range(len(encoding))
    first = bisect.bisect_right(indexes, span.start, key=lambda index: _token_offsets(encoding, index)[1])
    # The span ends with a special token, which is the first token to reach that far.
    last = bisect.bisect_left(indexes, span.end, key=lambda index: _token_offsets(encoding, index)[1])
    return slice(first, last + 1)


def _token_offsets(encoding: Encoding, index: int) -> tuple[int, int]:
    """Return a token's first character and the one after its last. This is much faster than listing all offsets."""
    offsets = encoding.token_to_chars(index)
    assert offsets is not None, "the tokenizer adds no tokens of its own, so every token comes from the text"
    return offsets

"""Learn how a chat template opens and closes an assistant's turn, by rendering a few small conversations with it.

The header is what the template writes to make a model answer, such as `<|im_start|>assistant\\n`. An end token is the
special token that follows an answer, such as `<|im_end|>`. Text is compared in "atoms": a special token or a character.
"""

import contextlib
import itertools
import re
from dataclasses import dataclass, field

from ..conversation import Conversation, Message
from .marks import Kind, render_with_parts
from .render import Renderer, TemplateError

#: Text that looks like a special token, whether or not the tokenizer has it: `<|im_end|>`, `</s>` or `[INST]`.
_TOKEN_LIKE = r"<[^\s<>]+>|\[/?[A-Z_]+\]"

_QUESTION: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": "Answer"}
_REASONED_ANSWER: Message = {**_ANSWER, "reasoning_content": "Reasoning"}
#: Mistral's templates insist on nine characters.
_CALL_ID = "call00001"
_RESULT: Message = {"role": "tool", "name": "find", "tool_call_id": _CALL_ID, "content": "Result"}

Atoms = list[str]


@dataclass(frozen=True)
class Header:
    """The text before an assistant's turn."""

    #: What stands before every turn.
    text: str
    #: The rest of the generation prompt, such as `<think>\n`. As much of it as a turn begins with is header too.
    optional_atoms: tuple[str, ...] = ()


@dataclass
class Wrapping:
    """What a template writes around the texts inside an assistant's turn, without white space at the ends."""

    before_answer: str = ""
    after_answer: str = ""
    before_reasoning: str = "<think>"
    after_reasoning: str = "</think>"


@dataclass
class TurnFormat:
    """The headers and end tokens of a template."""

    header: Header
    #: The special tokens around a plain question and its answer.
    special_tokens: list[str]
    #: Every token that can close an assistant's turn.
    end_tokens: list[str]
    #: The header after a tool's result, if the template writes results.
    header_after_result: Header | None = None
    #: GLM's templates close no turn: a model stops by writing the next role's token. For such a template, these are
    #: the tokens that would follow a conversation's last answer, and its last tool call.
    token_after_last_answer: str | None = None
    token_after_last_call: str | None = None
    #: The end tokens that also stand inside a turn, as gpt-oss's `<|end|>` does after the reasoning.
    inner_tokens: set[str] = field(default_factory=set)
    #: Whether the template fails unless a call's arguments are JSON text, as DeepSeek-V3's does.
    needs_arguments_as_text: bool = False
    wrapping: Wrapping = field(default_factory=Wrapping)

    @property
    def stop_tokens(self) -> list[str]:
        """The end tokens at which generation must stop."""
        return [token for token in dict.fromkeys(self.end_tokens) if token not in self.inner_tokens]


def learn_turn_format(renderer: Renderer) -> TurnFormat:
    """Return a template's format. Raises TemplateError if it has no header or no end token."""
    prober = _Prober(renderer)
    turn_format = _learn_plain_turns(prober)

    with contextlib.suppress(TemplateError):
        _learn_reasoning(prober, turn_format)

    # Templates disagree on whether a call's arguments are an object or JSON text, and on whether it has a content.
    for arguments, content in itertools.product(({"key": "value"}, '{"key": "value"}'), ("", None)):
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}
        with contextlib.suppress(TemplateError):
            _learn_tool_turns(prober, turn_format, {"role": "assistant", "content": content, "tool_calls": [call]})
            turn_format.needs_arguments_as_text = isinstance(arguments, str)
            break
    return turn_format


class _Prober:
    """Renders small conversations, and returns the template's own text between their parts."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self.eos_token: str | None = renderer.tokenizer.eos_token
        self._added_tokens = [token for token in renderer.tokenizer.get_added_vocab() if len(token.strip()) > 1]
        self._added_tokens.sort(key=len, reverse=True)

    def find_gaps(self, messages: list[Message], *, as_prompt: bool = False) -> dict[tuple[int, Kind], Atoms]:
        """Return the text between each part and the next, by the part's turn and kind."""
        rendering = render_with_parts(self._renderer, Conversation(messages), as_prompt=as_prompt)
        parts = sorted((part for part in rendering.parts if part.start is not None), key=lambda part: part.start or 0)
        gap_ends = [*(part.start for part in parts[1:]), len(rendering.text)]

        gaps = {}
        for part, gap_end in zip(parts, gap_ends, strict=False):
            gaps[part.turn, part.kind] = self._split_into_atoms(rendering.text[part.end : gap_end])
        return gaps

    def find_gap(self, messages: list[Message], turn: int, *, as_prompt: bool = False) -> Atoms:
        """Return the text after a turn's content or tool call. Raises TemplateError if the template leaves it out."""
        kind = Kind.FUNCTION if "tool_calls" in messages[turn] else Kind.CONTENT
        gaps = self.find_gaps(messages, as_prompt=as_prompt)
        if (turn, kind) not in gaps:
            raise TemplateError(f"the chat template does not write the text of the {messages[turn]['role']}'s turn")
        return gaps[turn, kind]

    def find_gaps_before_reasoning(self, messages: list[Message]) -> list[Atoms]:
        """Return the text between the last message and an answer that has reasoning, unless the template refuses it."""
        try:
            return [self.find_gap([*messages, _REASONED_ANSWER], len(messages) - 1)]
        except TemplateError:
            return []

    def is_written_for_each_call(self, token: str, call: Message) -> bool:
        """Return whether a turn has the token more often if it has two tool calls."""
        two_calls = {**call, "tool_calls": 2 * call["tool_calls"]}
        try:
            with_two_calls = self._renderer.render([_QUESTION, two_calls])
        except TemplateError:
            return False
        return with_two_calls.count(token) > self._renderer.render([_QUESTION, call]).count(token)

    def _split_into_atoms(self, text: str) -> Atoms:
        added_tokens = [re.escape(token) for token in self._added_tokens if token in text]
        return re.findall("|".join([*added_tokens, _TOKEN_LIKE, "."]), text, re.DOTALL)


def _learn_plain_turns(prober: _Prober) -> TurnFormat:
    one_exchange = [_QUESTION, _ANSWER]
    two_exchanges = [_QUESTION, _ANSWER, {**_QUESTION, "content": "Other question"}, _ANSWER]
    after_last_answer = prober.find_gap(one_exchange, 1)
    after_earlier_answer = prober.find_gap(two_exchanges, 1)

    prompt = prober.find_gap([_QUESTION], 0, as_prompt=True)
    before_answers = [prober.find_gap(one_exchange, 0), prober.find_gap(two_exchanges, 0)]
    before_answers += prober.find_gaps_before_reasoning([_QUESTION])
    header = _find_header(prompt, before_answers, without_prompt=prober.find_gap([_QUESTION], 0))
    if header is None:
        raise TemplateError("the chat template writes nothing that opens the assistant's turn")

    closing = _tokens_in(_common_prefix(after_last_answer, after_earlier_answer))
    # Cohere's template ends every conversation with a header, whose first token also opens the user's turn.
    ends_with_header = "".join(after_last_answer).endswith(header.text)
    if ends_with_header and len(closing) > 1 and closing[-1] in header.text:
        closing.pop()

    turn_format = TurnFormat(
        header=header,
        special_tokens=_tokens_in([*before_answers[1], *after_earlier_answer, *after_last_answer]),
        end_tokens=_choose_end_token(closing, prober.eos_token),
    )
    if not turn_format.end_tokens:
        # The last answer ends in another way than the earlier ones.
        last_tokens = _tokens_in(after_last_answer)[:1]
        earlier_tokens = _tokens_in(after_earlier_answer)[:1]
        turn_format.end_tokens = last_tokens + earlier_tokens
        if earlier_tokens and not last_tokens:
            turn_format.token_after_last_answer = earlier_tokens[0]
    if not turn_format.end_tokens:
        raise TemplateError("the chat template ends an answer with no special token, so a model could not stop")

    turn_format.wrapping.before_answer = _text_after_header(before_answers[0], header)
    before_end_token = itertools.takewhile(lambda atom: atom not in turn_format.end_tokens, after_last_answer)
    turn_format.wrapping.after_answer = "".join(before_end_token).strip()
    return turn_format


def _learn_reasoning(prober: _Prober, turn_format: TurnFormat) -> None:
    """Add what stands around the reasoning, if the template writes it."""
    gaps = prober.find_gaps([_QUESTION, _REASONED_ANSWER])
    after_reasoning = gaps.get((1, Kind.REASONING), [])
    if _tokens_in(after_reasoning):
        turn_format.inner_tokens = set(after_reasoning)
        turn_format.wrapping.before_reasoning = _text_after_header(gaps[0, Kind.CONTENT], turn_format.header)
        turn_format.wrapping.after_reasoning = "".join(after_reasoning).strip()


def _text_after_header(atoms: Atoms, header: Header) -> str:
    return "".join(atoms).rpartition(header.text)[2].strip()


def _learn_tool_turns(prober: _Prober, turn_format: TurnFormat, call: Message) -> None:
    """Add what closes a tool call, and what follows its result. Raises TemplateError if the template writes no call."""
    after_last_call = prober.find_gap([_QUESTION, call], 1)
    exchange = [_QUESTION, call, _RESULT, _ANSWER]
    after_earlier_call = prober.find_gap(exchange, 1)

    if turn_format.token_after_last_answer:
        closing = _common_prefix(after_last_call, after_earlier_call)
        for token in _tokens_in(after_earlier_call[len(closing) :])[:1]:
            turn_format.token_after_last_call = token
            turn_format.end_tokens.append(token)
    elif set(after_last_call).isdisjoint(turn_format.end_tokens):
        for token in _tokens_in(_common_prefix(after_last_call, after_earlier_call))[-1:]:
            if not prober.is_written_for_each_call(token, call):
                turn_format.end_tokens.append(token)

    prompt = prober.find_gap(exchange[:3], 2, as_prompt=True)
    before_answers = [prober.find_gap(exchange, 2), prober.find_gap([*exchange, _QUESTION, _ANSWER], 2)]
    before_answers += prober.find_gaps_before_reasoning(exchange[:3])
    # The text before the first special token belongs to the result. Mistral's has the id of the call.
    end_of_result = list(itertools.takewhile(lambda atom: len(atom) == 1, prompt))
    turn_format.header_after_result = _find_header(prompt, before_answers, without_prompt=end_of_result)


def _find_header(prompt: Atoms, before_answers: list[Atoms], *, without_prompt: Atoms) -> Header | None:
    """Return the part of a generation prompt that also stands before answers, or None if there is none.

    Each argument is the text after the previous turn's content: with a generation prompt, with an answer, and alone.
    """
    shared = prompt
    for before_answer in before_answers:
        shared = _common_prefix(shared, before_answer)

    # What closes the previous turn depends on its role. It is kept only if it is all there is, as in Mistral's [/INST].
    text = "".join(shared[len(_common_prefix(shared, without_prompt)) :])
    if not text.strip():
        text = "".join(shared)
    if not text.strip():
        return None
    return Header(text=text, optional_atoms=tuple(prompt[len(shared) :]))


def _choose_end_token(closing: Atoms, eos_token: str | None) -> list[str]:
    """Return the token that ends the turn, among those that follow every answer. The list is empty if none does."""
    if eos_token is not None and eos_token in closing:
        return [eos_token]
    return _tokens_in(closing)[-1:]


def _tokens_in(atoms: Atoms) -> list[str]:
    return [atom for atom in atoms if len(atom) > 1]


def _common_prefix(first: Atoms, second: Atoms) -> Atoms:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return first[:length]

"""Generated conversations of uneven length, and a random chat model with a tokenizer for them.

The text is excerpts of Python's help. The lengths of messages are log-normal: most are short, and a few are very long.
"""

import json
import math
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Message = dict[str, str]
#: A conversation, as `messages`, or a preference, as `prompt`, `chosen` and `rejected`.
Row = dict[str, list[Message]]
#: A tokenizer of transformers. That library is imported only where it is needed, to keep a process small.
_Tokenizer = Any

_END_OF_TURN = "<|end|>"
_PADDING = "<|pad|>"
_SPECIAL_TOKENS = [_PADDING, _END_OF_TURN, "<|user|>", "<|assistant|>"]
#: TRL needs the generation marks to find the answers. No text follows the end of a turn, because TRL's DPO would count
#: that text as part of the answer, and xbackend would not.
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|{{ message.role }}|>"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}<|end|>{% endgeneration %}"
    "{% else %}"
    "{{ message.content }}<|end|>"
    "{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

#: The standard deviation of the logarithm of a message's length. One message in ten has 2.8 times the median or more.
_LENGTH_SPREAD = 0.8
#: The share of the conversations that have so many questions.
_SHARE_BY_QUESTION_COUNT = {1: 0.6, 2: 0.25, 3: 0.15}


@dataclass(frozen=True)
class MedianWords:
    """The median length of each kind of message."""

    question: int
    answer: int


def _read_help_words() -> list[str]:
    text = " ".join(topics.values())
    return text.encode("ascii", "ignore").decode().split()


class RowGenerator:
    """Draws conversations and preferences. Every new generator draws the same ones."""

    def __init__(self, lengths: MedianWords) -> None:
        self._lengths = lengths
        self._words = _read_help_words()
        self._random = random.Random(0)

    def draw_conversation(self) -> Row:
        return {"messages": [*self._draw_prompt(), self._draw_answer()]}

    def draw_preference(self) -> Row:
        return {"prompt": self._draw_prompt(), "chosen": [self._draw_answer()], "rejected": [self._draw_answer()]}

    def _draw_prompt(self) -> list[Message]:
        """Return the messages up to and including the last question."""
        (question_count,) = self._random.choices(
            list(_SHARE_BY_QUESTION_COUNT), weights=list(_SHARE_BY_QUESTION_COUNT.values())
        )
        messages = [self._draw_question()]
        for _ in range(question_count - 1):
            messages.append(self._draw_answer())
            messages.append(self._draw_question())
        return messages

    def _draw_question(self) -> Message:
        return {"role": "user", "content": self._draw_text(self._lengths.question)}

    def _draw_answer(self) -> Message:
        return {"role": "assistant", "content": self._draw_text(self._lengths.answer)}

    def _draw_text(self, median_words: int) -> str:
        length = math.ceil(self._random.lognormvariate(math.log(median_words), _LENGTH_SPREAD))
        start = self._random.randrange(len(self._words) - length)
        return " ".join(self._words[start : start + length])


def count_tokens(row: Row, tokenizer: _Tokenizer) -> int:
    """Return the length of a conversation, or that of the prompt and the longer answer of a preference."""
    if "messages" in row:
        conversations = [row["messages"]]
    else:
        conversations = [row["prompt"] + row["chosen"], row["prompt"] + row["rejected"]]
    encoded = tokenizer.apply_chat_template(conversations, return_dict=True)
    return max(len(tokens) for tokens in encoded["input_ids"])


def generate_rows(task: str, lengths: MedianWords, tokenizer: _Tokenizer, *, max_tokens: int) -> Iterator[Row]:
    """Yield rows for the task "chat" or "dpo" without end. All fit in `max_tokens`, so that no trainer cuts any."""
    generator = RowGenerator(lengths)
    draw = generator.draw_preference if task == "dpo" else generator.draw_conversation
    while True:
        row = draw()
        if count_tokens(row, tokenizer) <= max_tokens:
            yield row


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write the rows as JSON Lines."""
    with path.open("w") as file:
        for row in rows:
            print(json.dumps(row), file=file)


def write_chat_tokenizer(folder: Path, vocabulary: int) -> _Tokenizer:
    """Train a BPE tokenizer of at most `vocabulary` tokens, save it with a chat template, and return it."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    text = " ".join(_read_help_words())
    trained.train_from_iterator([text], vocabulary, special_tokens=_SPECIAL_TOKENS, show_progress=False)

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(trained.to_str()),
        eos_token=_END_OF_TURN,
        pad_token=_PADDING,
        chat_template=_CHAT_TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_chat_model(
    folder: Path, *, layers: int, width: int, mlp_width: int, heads: int, vocabulary: int
) -> _Tokenizer:
    """Save a Llama with random weights and its tokenizer in `folder`, and return the tokenizer."""
    from benchmarks.untyped import transformers

    tokenizer = write_chat_tokenizer(folder, vocabulary)
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=heads,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer

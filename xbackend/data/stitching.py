"""Tokenizing a long document a passage at a time, with the tokens that the whole document has.

No place in a text is a safe cut for every tokenizer. So each passage is tokenized with the end of the one before as
its context, and the two runs of tokens are joined inside that overlap, where they are seen to agree.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xbackend.data.corpus.passages import Passage
from xbackend.data.tokenizer import Tokenizer, Tokens

_CONTEXT_CHARACTERS = 1 << 12
#: In a run of digits or of one character, tokens depend on where the run began. So many other starts are tried.
_OTHER_STARTS = 256
_BATCH_CHARACTERS = 1 << 20
_BATCH_PASSAGES = 1 << 12
_NO_TOKENS: Tokens = np.empty(0, np.int64)


@dataclass(frozen=True)
class Encoded:
    """Tokens that follow those before them in the corpus."""

    tokens: Tokens
    ends_document: bool
    #: The number of the file that they come from.
    file: int
    #: Whether they follow a cut at which the whole document's tokens may differ.
    follows_a_seam: bool = False


@dataclass(frozen=True)
class _Task:
    file: int
    passage: Passage
    #: The text of the passage that it continues.
    before: str


def encode_passages(passages: Iterable[tuple[int, Passage]], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """`passages` come each with the number of its file."""
    start = np.array(tokenizer.start, np.int64)
    end = np.array(tokenizer.end, np.int64)
    # The last tokens of a passage can change with the text that follows, so they wait for the next.
    waiting = _NO_TOKENS
    for batch in _batches(passages):
        texts = [task.before[-_CONTEXT_CHARACTERS:] + task.passage.text for task in batch]
        for task, tokens in zip(batch, tokenizer.encode(texts), strict=True):
            is_seam = False
            if task.passage.continues:
                joined = _joined(waiting, task, tokens, tokenizer)
                is_seam = joined is None
                if joined is None:
                    tokens = tokenizer.encode([task.passage.text])[0]
                else:
                    waiting, tokens = joined
            settled = start if task.passage.starts else waiting
            if task.passage.ends:
                yield Encoded(np.concatenate([settled, tokens, end]), True, task.file, is_seam)
            else:
                yield Encoded(settled, False, task.file, is_seam)
                waiting = tokens


def _joined(waiting: Tokens, task: _Task, with_context: Tokens, tokenizer: Tokenizer) -> tuple[Tokens, Tokens] | None:
    """The tokens up to the joint and those after it. None if no context gives tokens that agree with `waiting`."""
    for extra in range(_OTHER_STARTS):
        context = task.before[-(_CONTEXT_CHARACTERS + extra) :]
        alone = tokenizer.encode([context])[0]
        # `waiting` and `alone` end at the same character, so their common end is the same stretch of text.
        agreeing = _common_start(waiting[::-1], alone[::-1])
        if 2 * agreeing < len(alone):
            continue
        if extra:
            with_context = tokenizer.encode([context + task.passage.text])[0]
        kept = _common_start(alone, with_context)
        changed = len(alone) - kept
        if changed < agreeing or agreeing == len(alone):
            return waiting[: len(waiting) - changed], with_context[kept:]
        return None
    return None


def _common_start(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _batches(passages: Iterable[tuple[int, Passage]]) -> Iterator[Sequence[_Task]]:
    batch = []
    characters = 0
    previous = ""
    for file, passage in passages:
        batch.append(_Task(file, passage, before=previous if passage.continues else ""))
        previous = passage.text
        characters += len(passage.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch

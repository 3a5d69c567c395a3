"""Tokenizes a long document passage by passage, while producing the same tokens as for the whole document.

Cutting a text can change the tokens around the cut, and no position is safe for every tokenizer. So each passage is
tokenized with the end of the previous one in front of it, as context. The two token sequences are then spliced inside
that overlap, at a point where they agree. If there is no such point, the cut is reported as inexact.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xbackend.data.corpus.passages import Passage
from xbackend.data.indexed import Tokens
from xbackend.data.tokenizer import Tokenizer

_CONTEXT_CHARACTERS = 1 << 12
#: In a run of digits or of one character, tokens depend on where the run began. So several contexts are tried,
#: each one character longer than the last.
_CONTEXTS_TRIED = 256
_BATCH_CHARACTERS = 1 << 20
_BATCH_PASSAGES = 1 << 12


@dataclass(frozen=True)
class TokenChunk:
    """The next tokens of the corpus."""

    tokens: Tokens
    ends_document: bool
    #: The number of the file that the tokens come from.
    file_number: int
    #: Whether the chunk is at a cut where the tokens may differ from those of the whole document.
    is_at_inexact_cut: bool


@dataclass(frozen=True)
class _QueuedPassage:
    file_number: int
    passage: Passage
    #: The text of the passage that this one continues. It is empty if this one continues none.
    previous_text: str

    def context(self, extra_characters: int = 0) -> str:
        """Return the last `_CONTEXT_CHARACTERS + extra_characters` characters of the previous passage."""
        return self.previous_text[-(_CONTEXT_CHARACTERS + extra_characters) :]


@dataclass(frozen=True)
class _Splice:
    """The tokens of two neighbouring passages, divided at a position where both tokenizations agree."""

    before: Tokens
    after: Tokens
    #: Whether no such position was found, so that the passages were tokenized separately.
    is_inexact: bool = False


def encode_passages(passages: Iterable[tuple[int, Passage]], tokenizer: Tokenizer) -> Iterator[TokenChunk]:
    """Yield the tokens of a corpus, with start and end tokens. Each passage comes with the number of its file."""
    start_tokens = np.array(tokenizer.start_tokens, np.int64)
    end_tokens = np.array(tokenizer.end_tokens, np.int64)

    # The last tokens of a passage can change with the text that follows, so its tokens wait for the next passage.
    pending: Tokens = np.empty(0, np.int64)
    for batch in _batch_passages(passages):
        texts = [queued.context() + queued.passage.text for queued in batch]
        for queued, tokens in zip(batch, tokenizer.encode(texts), strict=True):
            passage = queued.passage
            is_at_inexact_cut = False
            if passage.continues_previous:
                splice = _find_splice(pending, tokens, queued, tokenizer)
                pending = splice.before
                tokens = splice.after
                is_at_inexact_cut = splice.is_inexact

            final_tokens = start_tokens if passage.starts_document else pending
            if passage.ends_document:
                final_tokens = np.concatenate([final_tokens, tokens, end_tokens])
            else:
                pending = tokens
            yield TokenChunk(
                final_tokens, passage.ends_document, queued.file_number, is_at_inexact_cut=is_at_inexact_cut
            )


def _find_splice(pending: Tokens, with_context: Tokens, queued: _QueuedPassage, tokenizer: Tokenizer) -> _Splice:
    """Find where to join the tokens of two consecutive passages.

    The context is first tokenized alone. It is usable if at least its last half of tokens matches the end of `pending`.
    Otherwise it is extended by one character and tried again. If no context works, the passage is tokenized without
    one, and the splice is inexact.

    Args:
        pending: The previous passage's tokens that have not been yielded yet.
        with_context: The tokens of `queued.context()` followed by the new passage.
        queued: The new passage, with the text of the previous one.
        tokenizer: The tokenizer that produced both sequences.
    """
    text = queued.passage.text
    for extra_characters in range(_CONTEXTS_TRIED):
        context = queued.context(extra_characters)
        context_tokens = tokenizer.encode([context])[0]

        # `pending` and `context_tokens` end at the same character, so their common end is the same stretch of text.
        agreeing_count = _common_prefix_length(pending[::-1], context_tokens[::-1])
        if 2 * agreeing_count < len(context_tokens):
            continue

        if extra_characters > 0:
            with_context = tokenizer.encode([context + text])[0]
        # The passage may change the last tokens of its context. That change must stay inside the common end.
        unchanged_count = _common_prefix_length(context_tokens, with_context)
        changed_count = len(context_tokens) - unchanged_count
        if changed_count < agreeing_count or agreeing_count == len(context_tokens):
            return _Splice(before=pending[: len(pending) - changed_count], after=with_context[unchanged_count:])
        break

    return _Splice(before=pending, after=tokenizer.encode([text])[0], is_inexact=True)


def _common_prefix_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences) == 0:
        return length
    return int(differences[0])


def _batch_passages(passages: Iterable[tuple[int, Passage]]) -> Iterator[Sequence[_QueuedPassage]]:
    """Group passages into batches of bounded size, which a fast tokenizer spreads over the cores."""
    batch = []
    character_count = 0
    previous_text = ""
    for file_number, passage in passages:
        if not passage.continues_previous:
            previous_text = ""
        batch.append(_QueuedPassage(file_number, passage, previous_text))
        previous_text = passage.text

        character_count += len(passage.text)
        if character_count >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PASSAGES:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch

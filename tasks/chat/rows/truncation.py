"""Cuts an encoded row to `data.seq_len`, and counts what becomes of it."""

from collections.abc import Sequence

import numpy as np

from ..template.chat_template import EncodedConversation
from .counts import (
    CUT,
    DROPPED,
    LOST_REASONING,
    NO_LABELS,
    OMITTED_PREFIX,
    SAME_ANSWERS,
    SPECIAL_TOKEN_PREFIX,
    RowCounts,
)


def truncate_and_count(
    sides: Sequence[EncodedConversation], seq_len: int, line: int, counts: RowCounts
) -> list[EncodedConversation]:
    """Return a row's sides cut to `seq_len`, or none if one of them has no label left. The row is added to `counts`."""
    whole_lengths = [_count_useful_tokens(side, len(side.tokens)) for side in sides]
    if not all(whole_lengths):
        counts.record_event(NO_LABELS, line)
        return []
    # A sample's last token is only a label, so `seq_len` inputs hold one token more.
    counts.longest = max(counts.longest, max(whole_lengths) - 1)
    lengths = [_count_useful_tokens(side, seq_len + 1) for side in sides]
    if not all(lengths):
        counts.record_event(DROPPED, line)
        return []
    if lengths != whole_lengths:
        counts.record_event(CUT, line)

    kept = []
    for side, length in zip(sides, lengths, strict=True):
        kept.append(EncodedConversation(side.tokens[:length], side.is_label[:length], side.turns_without_reasoning))
        counts.tokens += length
        counts.labels += int(np.count_nonzero(side.is_label[1:length]))
        counts.highest_token = max(counts.highest_token, int(side.tokens[:length].max()))
    counts.documents += 1

    if len(kept) > 1 and np.array_equal(kept[0].tokens, kept[1].tokens):
        counts.record_event(SAME_ANSWERS, line)
    turns_without_reasoning = sum(side.turns_without_reasoning for side in sides)
    if turns_without_reasoning:
        counts.turns_without_reasoning += turns_without_reasoning
        counts.record_event(LOST_REASONING, line)
    for omitted in dict.fromkeys(what for side in sides for what in side.omitted):
        counts.record_event(OMITTED_PREFIX + omitted, line)
    for token in dict.fromkeys(token for side in sides for token in side.special_tokens_in_text):
        counts.record_event(SPECIAL_TOKEN_PREFIX + token, line)
    return kept


def _count_useful_tokens(side: EncodedConversation, limit: int) -> int:
    """Return the number of tokens up to the last label among the first `limit`, or 0 if there is no such label."""
    # Nothing comes before the first token, so that cannot be predicted.
    label_positions = np.flatnonzero(side.is_label[1:limit])
    if len(label_positions) == 0:
        return 0
    return int(label_positions[-1]) + 2

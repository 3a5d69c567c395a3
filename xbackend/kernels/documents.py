"""Attention over a sequence that is several documents in a row, such as the conversations of a micro-batch.

A token attends only to the earlier tokens of its own document. No mask is built, so memory is linear in the tokens.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Document(NamedTuple):
    """A stretch of a joined sequence that attention keeps apart from the rest."""

    #: The number of the document's tokens that are stored in the sequence.
    length: int
    #: The document begins with this many more tokens, which are stored only once, as the first tokens of the document
    #: before it. The two answers of a preference pair share their prompt in this way.
    shared_prefix: int = 0

    @property
    def full_length(self) -> int:
        return self.shared_prefix + self.length


def attend_to_each_document(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    lengths: Sequence[int],
) -> Tensor:
    """Call `attend` once per document, and join the results. The tensors are (1, heads, sequence, head size)."""
    if len(lengths) == 1:
        return attend(query, key, value)

    parts = zip(_split(query, lengths), _split(key, lengths), _split(value, lengths), strict=True)
    return _join([attend(own_query, own_key, own_value) for own_query, own_key, own_value in parts])


def expand_shared_prefixes(tensor: Tensor, documents: Sequence[Document]) -> Tensor:
    """Give every document its own copy of its shared prefix, along dimension 2.

    For example, `[a, b, c, d]` with `[Document(3), Document(1, shared_prefix=2)]` becomes `[a, b, c, a, b, d]`.
    """
    if not any(document.shared_prefix for document in documents):
        return tensor

    stored = _split(tensor, [document.length for document in documents])
    parts = []
    for index, document in enumerate(documents):
        if document.shared_prefix:
            parts.append(stored[index - 1][:, :, : document.shared_prefix])
        parts.append(stored[index])
    return _join(parts)


def drop_shared_prefixes(tensor: Tensor, documents: Sequence[Document]) -> Tensor:
    """Remove the copies that `expand_shared_prefixes` adds."""
    if not any(document.shared_prefix for document in documents):
        return tensor

    lengths = []
    for document in documents:
        lengths += [document.shared_prefix, document.length]
    prefixes_and_own_tokens = _split(tensor, lengths)
    return _join(prefixes_and_own_tokens[1::2])


def _split(tensor: Tensor, lengths: Sequence[int]) -> Sequence[Tensor]:
    """Cut (1, heads, sequence, head size) into views with the given numbers of tokens."""
    parts: Sequence[Tensor] = tensor.split(list(lengths), dim=2)
    return parts


def _join(parts: Sequence[Tensor]) -> Tensor:
    """Join tensors of (1, heads, tokens, head size) along the tokens.

    The result is token-major in memory, as the projections around attention have it, which saves them a copy.
    """
    token_major = torch.cat([part.transpose(1, 2) for part in parts], dim=1)
    return token_major.transpose(1, 2)

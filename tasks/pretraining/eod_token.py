"""Finds the token that ends each document of a job's data, which Megatron calls EOD.

xbackend appends the tokenizer's end token to each document of text. A user's own token files name no tokenizer, and
have such a token only if they were made with Megatron's `--append-eod`, so a sample of their documents is inspected.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from xbackend.data.indexed import Tokens, open_tokens, sample_documents
from xbackend.data.sources import Corpus
from xbackend.data.tokens import TokenData
from xbackend.errors import InputError
from xbackend.job.model import ResolvedModel

_DOCUMENTS_PER_FILE = 32
#: Only the last tokens of a long document are read.
_TOKENS_PER_DOCUMENT = 4096
#: Fewer documents than this could all end with the same word by chance.
_MIN_DOCUMENTS = 8
#: A token that is also inside more than this share of the documents is ordinary text, such as a full stop.
_MAX_SHARE_WITH_TOKEN_INSIDE = 0.1

_ADVICE = (
    "Set data.eod_token to the id of the token that ends a document. If the files have none, make them again with "
    "Megatron's --append-eod, or train on the text."
)


def find_eod_token(data: TokenData, model: ResolvedModel, stated_token: int | None) -> int:
    """Return the one token that ends every document. `stated_token` is the job's `data.eod_token`.

    Raises InputError if the data does not show which token that is, or if it has several.
    """
    text_corpora = []
    other_prefixes: list[Path] = []
    for source in data.sources:
        for corpus in source.corpus_by_split.values():
            # The release that wrote checkpoint format 1 appended nothing if the tokenizer had no end token.
            if corpus.from_text and not model.format_1:
                text_corpora.append(corpus)
            else:
                other_prefixes += corpus.prefixes

    text_token = _read_appended_token(text_corpora)
    if stated_token is not None:
        if text_token not in (None, stated_token):
            raise InputError(
                f"data.eod_token = {stated_token}, but the tokenizer ends each document of text with token "
                f"{text_token}. Leave the key out, or use a tokenizer with that end token."
            )
        return stated_token

    documents_by_prefix = {prefix: _read_document_endings(prefix) for prefix in other_prefixes}
    if text_token is not None:
        _require_last_token(documents_by_prefix, text_token, example="the job's text")
        return text_token
    return _infer_token(documents_by_prefix)


def _read_appended_token(text_corpora: Iterable[Corpus]) -> int | None:
    """Return the token that was appended to each document of text, or None if the job has no text."""
    for corpus in text_corpora:
        tokens = open_tokens(corpus.prefixes[0])
        if len(tokens):
            return int(tokens[-1])
    return None


def _read_document_endings(prefix: Path) -> list[Tokens]:
    """Return the last tokens of some documents from all over a token file. Empty documents are left out."""
    documents = sample_documents(prefix, _DOCUMENTS_PER_FILE)
    # The copies let the file be closed, and a job may have more files than a process can keep open.
    return [np.array(document[-_TOKENS_PER_DOCUMENT:]) for document in documents if len(document)]


def _infer_token(documents_by_prefix: dict[Path, list[Tokens]]) -> int:
    """Return the token that ends all the documents, and that is rare inside them."""
    documents: list[Tokens] = []
    for file_documents in documents_by_prefix.values():
        documents += file_documents
    if len(documents) < _MIN_DOCUMENTS:
        raise InputError(f"the token files list too few documents to show which token ends one. {_ADVICE}")

    token = int(documents[0][-1])
    _require_last_token(documents_by_prefix, token, example="the first document")
    if _count_with_token_inside(documents, token) > _MAX_SHARE_WITH_TOKEN_INSIDE * len(documents):
        raise InputError(
            f"the documents of the token files end with token {token}, but it is also common inside them, so it may "
            f"be ordinary text. {_ADVICE}"
        )
    return token


def _count_with_token_inside(documents: Sequence[Tokens], token: int) -> int:
    # Some tokenizers begin a document with the same token that ends it.
    return sum(token in document[1:-1] for document in documents)


def _require_last_token(documents_by_prefix: dict[Path, list[Tokens]], token: int, *, example: str) -> None:
    """Raise InputError unless every document ends with `token`, as the data that `example` names does."""
    for prefix, documents in documents_by_prefix.items():
        for document in documents:
            if document[-1] != token:
                raise InputError(
                    f"{prefix}.bin has a document that ends with token {document[-1]}, but {example} ends with token "
                    f"{token}, so no one token marks the end of a document. {_ADVICE}"
                )

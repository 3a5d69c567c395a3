"""Tokenizers: bytes, which needs no files, or any that transformers loads."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError

BYTES = "bytes"
_BYTES_END = "<|end|>"

Tokens = NDArray[np.integer[Any]]


class Tokenizer(Protocol):
    vocabulary: int
    #: Differs whenever the tokens would.
    fingerprint: str
    #: The tokens that mark a document's start and its end. Either may be none.
    start: list[int]
    end: list[int]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """The tokens of each text, with no marks added."""

    def decode(self, tokens: Sequence[int]) -> str:
        """The text, with its special tokens spelled out."""


class ByteTokenizer:
    """UTF-8 bytes. A zero byte ends a document."""

    vocabulary = 256
    fingerprint = BYTES

    def __init__(self) -> None:
        self.start: list[int] = []
        self.end = [0]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        # A sample may begin or end inside a character.
        content = bytes(token for token in tokens if token < self.vocabulary)
        return content.decode(errors="replace").replace("\0", _BYTES_END)


class PretrainedTokenizer:
    def __init__(self, location: str) -> None:
        from transformers import AutoTokenizer

        problem = None
        try:
            self.stock: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # The hub's, the parser's and transformers' errors have no common base.
            problem = str(error).strip().partition("\n")[0]
        # For a folder that has only a config, transformers makes up a tokenizer of special tokens alone.
        if problem or len(self.stock) <= len(self.stock.all_special_ids):
            raise InputError(
                f"no tokenizer could be loaded from {location} ({problem or 'it has no vocabulary'}). "
                f'Set data.tokenizer to a folder or hub name that has one, or to "{BYTES}".'
            )
        self.vocabulary = max(self.stock.get_vocab().values()) + 1
        bos, eos = self.stock.bos_token_id, self.stock.eos_token_id
        adds_bos = bos is not None and self.stock("a")["input_ids"][:1] == [bos]
        self.start: list[int] = [bos] if adds_bos else []
        self.end: list[int] = [] if eos is None else [eos]
        rules = self.stock.backend_tokenizer.to_str() if self.stock.is_fast else self.stock.get_vocab()
        self.fingerprint = hashlib.sha256(repr((rules, self.start, self.end)).encode()).hexdigest()

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.stock(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.int64) for tokens in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.stock.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def stock_byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character if byte else _BYTES_END: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_BYTES_END)


def load_tokenizer(location: str) -> Tokenizer:
    return ByteTokenizer() if location == BYTES else PretrainedTokenizer(location)

"""Tokenizers: bytes, which needs no files, or any that transformers loads."""

import hashlib
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xbackend.data.text import Passage
from xbackend.errors import InputError

BYTES = "bytes"


class Tokenizer(Protocol):
    vocabulary: int
    #: Differs whenever the tokens would.
    fingerprint: str

    def encode(self, passages: Sequence[Passage]) -> list[NDArray[Any]]:
        """The tokens of each passage, with the marks for a document's start and end."""


class ByteTokenizer:
    """UTF-8 bytes. A zero byte ends a document."""

    vocabulary = 256
    fingerprint = BYTES

    def encode(self, passages: Sequence[Passage]) -> list[NDArray[Any]]:
        return [np.frombuffer(passage.text.encode() + b"\0" * passage.ends, np.uint8) for passage in passages]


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
        self._start, self._end = [bos] * adds_bos, [eos] * (eos is not None)
        rules = self.stock.backend_tokenizer.to_str() if self.stock.is_fast else self.stock.get_vocab()
        self.fingerprint = hashlib.sha256(repr((rules, self._start, self._end)).encode()).hexdigest()

    def encode(self, passages: Sequence[Passage]) -> list[NDArray[Any]]:
        texts = [passage.text for passage in passages]
        encoded = self.stock(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            np.array(self._start * passage.starts + tokens + self._end * passage.ends, np.int64)
            for passage, tokens in zip(passages, encoded["input_ids"], strict=True)
        ]


def stock_byte_tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character if byte else "<|end|>": byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")


def load_tokenizer(location: str) -> Tokenizer:
    return ByteTokenizer() if location == BYTES else PretrainedTokenizer(location)

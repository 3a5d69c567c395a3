"""Tokenizers: bytes, which needs no files, or any that transformers loads."""

import codecs
import contextlib
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from xbackend.errors import InputError
from xbackend.job.model import ResolvedModel
from xbackend.messages import note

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
        if problem:
            _refuse_byte_order_marks(Path(location))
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
        self.fingerprint = self._fingerprint()

    def _fingerprint(self) -> str:
        rules = self.stock.backend_tokenizer.to_str() if self.stock.is_fast else self.stock.get_vocab()
        return hashlib.sha256(repr((rules, self.start, self.end)).encode()).hexdigest()

    def end_documents_with(self, token: int) -> None:
        self.end = [token]
        self.fingerprint = self._fingerprint()

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.stock(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.int64) for tokens in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.stock.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _refuse_byte_order_marks(folder: Path) -> None:
    for name in ("config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"):
        with contextlib.suppress(OSError), (folder / name).open("rb") as file:
            if file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise InputError(
                    f"{folder / name} begins with a byte-order mark, which transformers cannot read. "
                    "Save it as UTF-8 without one."
                )


def with_end_token(tokenizer: Tokenizer, model: ResolvedModel) -> Tokenizer:
    """For tokenizing documents, which would run into each other without one. It is then the model's config's."""
    if tokenizer.end or not isinstance(tokenizer, PretrainedTokenizer):
        return tokenizer
    if model.format_1:
        note("warning: the tokenizer has no end token, so nothing parts this run's documents. A new run's are parted")
        return tokenizer
    stated = model.config.get("eos_token_id")
    ends = stated if isinstance(stated, list) else [stated]
    # An ordinary token is the default of a config class, such as Llama's 2, unless the job chose it.
    usable = range(tokenizer.vocabulary) if "eos_token_id" in model.overrides else tokenizer.stock.added_tokens_decoder
    token = next((token for token in ends if token is not None and token in usable), None)
    if token is None:
        raise InputError(
            "the tokenizer has no end token, and the model's config names none of its special tokens, so documents "
            "would run into each other. Set model.config.eos_token_id to the token that ends one."
        )
    note(f"the tokenizer has no end token: documents end with the config's eos_token_id, {token}")
    tokenizer.end_documents_with(token)
    return tokenizer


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

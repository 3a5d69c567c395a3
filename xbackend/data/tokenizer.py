"""The `Tokenizer` interface and its two implementations: raw UTF-8 bytes, and a wrapper for transformers."""

import codecs
import contextlib
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from xbackend.data.indexed import Tokens
from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.model import ResolvedModel
from xbackend.messages import note

#: The value of `data.tokenizer` that selects `ByteTokenizer`.
BYTES = "bytes"
#: The byte tokenizer's end token, a zero, is shown like this.
_END_TOKEN_TEXT = "<|end|>"

#: An added token of this form, such as `<|im_end|>`, is special: decoding can leave it out.
_SPECIAL_TOKEN_FORM = re.compile(r"<\|.+\|>")

_TOKENIZER_JSON_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)

#: An unwrapped transformers tokenizer. It is untyped, since those classes create most attributes at run time.
StockTokenizer = Any


class Tokenizer(Protocol):
    """Turns text into tokens and back."""

    #: One more than the highest token.
    vocabulary: int
    #: A cache key, which differs between two tokenizers if they encode any text differently.
    fingerprint: str
    #: The tokens that are put before and after each document. Either list may be empty.
    start_tokens: list[int]
    end_tokens: list[int]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Return the tokens of each text, without start or end tokens."""

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of the tokens, with special tokens spelled out."""


class ByteTokenizer:
    """A tokenizer whose tokens are the text's UTF-8 bytes. A zero ends a document."""

    vocabulary = 256
    fingerprint = BYTES

    def __init__(self) -> None:
        self.start_tokens: list[int] = []
        self.end_tokens = [0]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, tokens: Sequence[int]) -> str:
        content = bytes(token for token in tokens if token < self.vocabulary)
        # A sample may begin or end inside a character.
        text = content.decode(errors="replace")
        return text.replace("\0", _END_TOKEN_TEXT)


class PretrainedTokenizer:
    """A tokenizer that transformers loads from a folder or a hub name. `stock` is transformers' own object.

    The location "bytes" gives transformers' counterpart of `ByteTokenizer`.
    """

    def __init__(self, location: str) -> None:
        self.stock = stock_byte_tokenizer() if location == BYTES else _load_stock_tokenizer(location)
        self.vocabulary: int = max(self.stock.get_vocab().values()) + 1

        # Many tokenizers have a start token that they never add.
        self.start_tokens: list[int] = []
        start_token = self.stock.bos_token_id
        if start_token is not None and self.stock("a")["input_ids"][:1] == [start_token]:
            self.start_tokens = [start_token]

        self.end_tokens: list[int] = []
        if self.stock.eos_token_id is not None:
            self.end_tokens = [self.stock.eos_token_id]
        self.fingerprint = self._compute_fingerprint()

    def add_tokens(self, texts: Sequence[str]) -> None:
        """Make each text one token, and update the fingerprint. A text that is in the vocabulary keeps its id."""
        add_stock_tokens(self.stock, texts)
        self.vocabulary = max(self.stock.get_vocab().values()) + 1
        self.fingerprint = self._compute_fingerprint()

    def end_documents_with(self, token: int) -> None:
        """Set the token that is appended to each document, and update the fingerprint."""
        self.end_tokens = [token]
        self.fingerprint = self._compute_fingerprint()

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encoded = self.stock(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.array(tokens, np.int64) for tokens in encoded["input_ids"]]

    def decode(self, tokens: Sequence[int]) -> str:
        text: str = self.stock.decode(list(tokens), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def _compute_fingerprint(self) -> str:
        """Return a digest of the tokenizer's rules and its start and end tokens, for use in cache keys."""
        # Only a fast tokenizer can serialize its merges and normalizers.
        rules = self.stock.backend_tokenizer.to_str() if self.stock.is_fast else self.stock.get_vocab()
        description = repr((rules, self.start_tokens, self.end_tokens))
        return hashlib.sha256(description.encode()).hexdigest()


def add_stock_tokens(tokenizer: StockTokenizer, texts: Sequence[str]) -> None:
    """Add `model.added_tokens` to a transformers tokenizer, in order. One that it has added already is skipped."""
    from transformers import AddedToken

    already_added = tokenizer.get_added_vocab()
    tokens = []
    for text in texts:
        if text not in already_added:
            is_special = _SPECIAL_TOKEN_FORM.fullmatch(text) is not None
            tokens.append(AddedToken(text, special=is_special, normalized=False))
    tokenizer.add_tokens(tokens)


def load_tokenizer(location: str, added_tokens: Sequence[str] = ()) -> Tokenizer:
    """Load the tokenizer in a folder or of a hub name, or the byte tokenizer if `location` is "bytes"."""
    if added_tokens:
        tokenizer = PretrainedTokenizer(location)
        tokenizer.add_tokens(added_tokens)
        return tokenizer
    if location == BYTES:
        return ByteTokenizer()
    return PretrainedTokenizer(location)


def find_job_tokenizer(file: JobFile, model: ResolvedModel) -> str:
    """Return the location of `data.tokenizer`, or else of the model's tokenizer, or else "bytes"."""
    configured = file.job.data.tokenizer
    if configured and configured != BYTES and file.path(configured).exists():
        return str(file.path(configured))
    return configured or model.tokenizer_location or BYTES


def load_job_tokenizer(file: JobFile, model: ResolvedModel) -> Tokenizer:
    """Load the tokenizer that `find_job_tokenizer` names, with the job's `model.added_tokens`.

    Raises InputError if the tokenizer has more tokens than the model's vocabulary.
    """
    location = find_job_tokenizer(file, model)
    if not file.job.data.tokenizer and not model.location:
        note(f"the model has no tokenizer and data.tokenizer is not set: tokenizing as {BYTES}")

    tokenizer = load_tokenizer(location, model.added_token_texts)
    require_tokenizer_fits(tokenizer, location, model)
    return tokenizer


def require_tokenizer_fits(tokenizer: Tokenizer, location: str, model: ResolvedModel) -> None:
    """Raise InputError if the tokenizer at `location` has more tokens than the model's vocabulary."""
    if tokenizer.vocabulary <= model.sizes.vocabulary:
        return

    if model.pretrained:
        advice = "give the model as many with transformers' resize_token_embeddings, and save it"
    else:
        advice = f"set model.config.vocab_size = {tokenizer.vocabulary}"
    raise InputError(
        f"the tokenizer {location} has {tokenizer.vocabulary} tokens, but the model only {model.sizes.vocabulary}. "
        f"Use the model's own tokenizer, or {advice}."
    )


def _load_stock_tokenizer(location: str) -> StockTokenizer:
    """Load a tokenizer with `AutoTokenizer`, without running remote code. Any failure raises InputError."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
    except Exception as error:  # The hub's, the parser's and transformers' errors have no common base.
        _require_no_byte_order_marks(Path(location))
        first_line = str(error).strip().partition("\n")[0]
        raise _no_tokenizer_error(location, first_line) from None

    # For a folder that has only a config, transformers builds a tokenizer that has nothing but special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise _no_tokenizer_error(location, "it has no vocabulary")
    return tokenizer


def _no_tokenizer_error(location: str, cause: str) -> InputError:
    return InputError(
        f"no tokenizer could be loaded from {location} ({cause}). "
        f'Set data.tokenizer to a folder or hub name that has one, or to "{BYTES}".'
    )


def _require_no_byte_order_marks(folder: Path) -> None:
    """Raise InputError for a JSON file with a byte-order mark, on which transformers fails without naming it."""
    for name in _TOKENIZER_JSON_FILES:
        with contextlib.suppress(OSError), (folder / name).open("rb") as file:
            start = file.read(len(codecs.BOM_UTF8))
            if start.startswith(_BYTE_ORDER_MARKS):
                raise InputError(
                    f"{folder / name} begins with a byte-order mark, which transformers cannot read. "
                    "Save it as UTF-8 without one."
                ) from None


def ensure_end_token(tokenizer: Tokenizer, model: ResolvedModel) -> None:
    """If the tokenizer has no end token, give it the model config's `eos_token_id`, to separate documents.

    The id must be one of the tokenizer's added tokens, unless the job set it explicitly. If no id qualifies, InputError
    is raised. A run resumed from checkpoint format 1 only gets a warning, since its tokens must not change.
    """
    if tokenizer.end_tokens or not isinstance(tokenizer, PretrainedTokenizer):
        return
    if model.format_1:
        note("warning: the tokenizer has no end token, so this run's documents are not separated. A new run's would be")
        return

    configured = model.config.get("eos_token_id")
    candidates = configured if isinstance(configured, list) else [configured]
    # An id that is not a special token is probably a config class's default, such as Llama's 2, unless the job set it.
    usable_tokens = tokenizer.stock.added_tokens_decoder
    if "eos_token_id" in model.overrides:
        usable_tokens = range(tokenizer.vocabulary)

    for token in candidates:
        if token is not None and token in usable_tokens:
            note(f"the tokenizer has no end token: documents end with the config's eos_token_id, {token}")
            tokenizer.end_documents_with(token)
            return
    raise InputError(
        "the tokenizer has no end token, and the model's config names none of its special tokens, so documents "
        "would run into each other. Set model.config.eos_token_id to the token that ends one."
    )


def stock_byte_tokenizer(special_tokens: Mapping[int, str] | None = None) -> StockTokenizer:
    """Build a transformers tokenizer that gives the same tokens as `ByteTokenizer`, to be saved with a model.

    `special_tokens` gives the text of special tokens, by the byte whose id each takes. UTF-8 must not use those bytes.
    """
    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    special_tokens = special_tokens or {}
    text_by_byte = {**bytes_to_unicode(), **special_tokens, 0: _END_TOKEN_TEXT}
    vocabulary = {text: byte for byte, text in text_by_byte.items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_tokens.values()))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END_TOKEN_TEXT)

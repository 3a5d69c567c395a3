"""The files that go with a language model's weights, into checkpoints and from there into exports."""

from pathlib import Path

from xbackend.data.tokenizer import BYTES, PretrainedTokenizer, stock_byte_tokenizer


def save_tokenizer(location: str, folder: Path) -> None:
    """Write the files from which transformers loads it."""
    (stock_byte_tokenizer() if location == BYTES else PretrainedTokenizer(location).stock).save_pretrained(folder)

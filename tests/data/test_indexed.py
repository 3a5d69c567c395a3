"""Our reader and writer of token files agree with megatron-core's own."""

import gc
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from xbackend.data.indexed import open_tokens, write_tokens
from xbackend.data.tokens import TokenSamples
from xbackend.errors import InputError

DOCUMENTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10]]
#: The position of the one byte in an index that states the type of the tokens.
TYPE_CODE_OFFSET = 17


def write_with_megatron(prefix, documents=DOCUMENTS, dtype=np.uint16):
    """Write a .bin/.idx pair with megatron-core's own builder, and return its prefix."""
    Path(prefix).parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(np.asarray(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return Path(prefix)


def with_type_code(index_content, code):
    changed = bytearray(index_content)
    changed[TYPE_CODE_OFFSET] = code
    return bytes(changed)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_files_are_mapped(dtype):
    tokens = open_tokens(write_with_megatron("corpus.v1", dtype=dtype))
    assert isinstance(tokens, np.memmap)
    assert tokens.tolist() == list(range(1, 11))


@pytest.mark.parametrize(("code", "dtype"), [(9, np.int32), (10, np.int64)])
def test_paddles_unsigned_types_are_read(code, dtype):
    prefix = write_with_megatron("corpus", dtype=dtype)
    index = Path("corpus.idx")
    index.write_bytes(with_type_code(index.read_bytes(), code))

    tokens = open_tokens(prefix)
    assert tokens.dtype.kind == "u"
    assert tokens.tolist() == list(range(1, 11))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50257, np.uint16), (151936, np.int32)])
def test_our_files_are_megatrons_byte_for_byte(vocabulary, dtype):
    write_tokens(Path("ours"), [(np.array(document), True) for document in DOCUMENTS], vocabulary)
    write_with_megatron("theirs", dtype=dtype)
    assert Path("ours.bin").read_bytes() == Path("theirs.bin").read_bytes()
    assert Path("ours.idx").read_bytes() == Path("theirs.idx").read_bytes()

    # The data set needs a variable of its own: once it is collected, reading one of its items crashes the process.
    dataset = IndexedDataset("ours")
    assert dataset[2].tolist() == DOCUMENTS[2]


def test_a_sample_outlives_its_dataset():
    prefix = write_with_megatron("corpus")
    sample = TokenSamples(prefix, open_tokens(prefix), seq_len=4, vocabulary=11, sample_numbers=range(2))[1]
    gc.collect()
    Path("corpus.bin").write_bytes(b"")
    assert sample["tokens"].tolist() == [5, 6, 7, 8]
    assert sample["labels"].tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("extension", "damage", "message"),
    [
        ("bin", lambda content: content[:-2], "has 18 bytes, but its index describes 20"),
        ("idx", lambda content: content[:50], "cut short"),
        ("idx", lambda content: b"", "not a Megatron or Paddle token index"),
        ("idx", lambda content: b"TNTIDX" + content, "lazy"),
        ("idx", lambda content: with_type_code(content, 7), "type code 7"),
    ],
)
def test_damaged_token_files_raise_an_error(extension, damage, message):
    prefix = write_with_megatron("corpus")
    file = Path(f"corpus.{extension}")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_tokens(prefix)


def test_a_missing_bin_file_raises_an_error():
    prefix = write_with_megatron("corpus")
    Path("corpus.bin").unlink()
    with pytest.raises(InputError, match="needs both"):
        open_tokens(prefix)

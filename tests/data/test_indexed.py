"""Token files, against megatron-core's own reader and writer."""

import gc
from pathlib import Path

import numpy as np
import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from xbackend.data.indexed import open_tokens, write_tokens
from xbackend.data.tokens import TokenSamples
from xbackend.errors import InputError

DOCUMENTS = [[1, 2, 3], [4], [5, 6, 7, 8, 9, 10]]


def write_with_megatron(prefix, documents=DOCUMENTS, dtype=np.uint16):
    Path(prefix).parent.mkdir(exist_ok=True)
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(np.asarray(document), [len(document)])
    builder.finalize(f"{prefix}.idx")
    return Path(prefix)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_megatrons_files_are_mapped(dtype):
    tokens = open_tokens(write_with_megatron("corpus.v1", dtype=dtype))
    assert isinstance(tokens, np.memmap)
    assert tokens.tolist() == list(range(1, 11))


@pytest.mark.parametrize(("code", "dtype"), [(9, np.int32), (10, np.int64)])
def test_paddles_unsigned_types_are_read(code, dtype):
    prefix = write_with_megatron("corpus", dtype=dtype)
    index = bytearray(Path("corpus.idx").read_bytes())
    index[17] = code
    Path("corpus.idx").write_bytes(index)
    assert (open_tokens(prefix).dtype.kind, open_tokens(prefix).tolist()) == ("u", list(range(1, 11)))


@pytest.mark.parametrize(("vocabulary", "dtype"), [(50257, np.uint16), (151936, np.int32)])
def test_our_files_are_megatrons_byte_for_byte(vocabulary, dtype):
    write_tokens(Path("ours"), [(np.array(document), True) for document in DOCUMENTS], vocabulary)
    write_with_megatron("theirs", dtype=dtype)
    assert all(Path(f"ours.{end}").read_bytes() == Path(f"theirs.{end}").read_bytes() for end in ("bin", "idx"))
    dataset = IndexedDataset("ours")  # Named, since its items crash the process once it is collected.
    assert dataset[2].tolist() == DOCUMENTS[2]


def test_a_sample_outlives_its_dataset():
    prefix = write_with_megatron("corpus")
    sample = TokenSamples(prefix, open_tokens(prefix), 4, 11, range(2))[1]
    gc.collect()
    Path("corpus.bin").write_bytes(b"")
    assert (sample["tokens"].tolist(), sample["labels"].tolist()) == ([5, 6, 7, 8], [6, 7, 8, 9])


@pytest.mark.parametrize(
    ("ending", "damage", "message"),
    [
        ("bin", lambda content: content[:-2], "has 18 bytes, but its index describes 20"),
        ("idx", lambda content: content[:50], "cut short"),
        ("idx", lambda content: b"", "not a Megatron or Paddle token index"),
        ("idx", lambda content: b"TNTIDX" + content, "lazy"),
        ("idx", lambda content: content[:17] + b"\x07" + content[18:], "type code 7"),
        ("bin", None, "needs both"),
    ],
)
def test_a_damaged_pair_is_named(ending, damage, message):
    prefix, file = write_with_megatron("corpus"), Path(f"corpus.{ending}")
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    with pytest.raises(InputError, match=message):
        open_tokens(prefix)

"""A long document is tokenized a passage at a time, and gets the tokens that it has as a whole."""

import gzip
import io
import json
import random
import shutil
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.data.corpora import (
    jsonl_bytes,
    parquet_bytes,
    prepare,
    tokens_in,
    write,
    write_corpus_job,
)
from tests.jobs import CONFIGS, write_job
from xbackend.data.tokenizer import ByteTokenizer
from xbackend.data.tokens import prepare_tokens
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model

PROSE = "".join(topics[name] for name in sorted(topics))[:30_000]
RANDOM = random.Random(0)
DOCUMENTS = {
    "prose": PROSE,
    "no spaces": "".join(RANDOM.choices(["山水", "你好", "世界", "的", "e\u0301", "😀", "</s>"], k=6000)),
    "digits": "x" + "".join(RANDOM.choices("0123456789", k=8000)),
    "one letter": "b" + "a" * 8000,
    "white space": "a" + " " * 4000 + "b" + "\n" * 4000 + "c",
}


def byte_level():
    """Return an untrained tokenizer like Llama 3's, which cuts text into words and groups of up to three digits."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return tokenizer


def sentence_piece():
    """Return an untrained tokenizer like Llama 2's, which puts a space first and merges across the whole text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def tokenizer_folder(request, tmp_path_factory):
    """A saved tokenizer that was trained on the test documents, so that it has merges for each of them."""
    training_texts = []
    for text in DOCUMENTS.values():
        training_texts += [text[start : start + 80] for start in range(0, 8000, 80)]
    tokenizer = request.param()
    tokenizer.train_from_iterator(training_texts, trainers.BpeTrainer(vocab_size=700, max_token_length=9))

    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return folder


def prepared_tokens(xb, path, tokenizer_folder, **data):
    """Return the tokens that `xb prepare` makes of `path`, which must come without a warning about cuts."""
    model = {"config": CONFIGS["llama"] | {"vocab_size": 800}}
    job = write_job(model=model, data={"path": path, "tokenizer": str(tokenizer_folder), **data})
    result = xb("prepare", job)
    assert "may differ" not in result.err
    return tokens_in(result).tolist()


def stock_tokens(tokenizer_folder, documents):
    """Return the tokens that transformers gives for each whole document, each followed by the end token."""
    stock = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokens = []
    for document in documents:
        tokens += [*stock.encode(document), stock.eos_token_id]
    return tokens


@pytest.fixture
def short_passages(monkeypatch):
    """Make passages so short that the test documents are cut many times."""
    monkeypatch.setattr("xbackend.data.corpus.passages.PASSAGE_CHARACTERS", 1001)
    monkeypatch.setattr("xbackend.data.stitching._CONTEXT_CHARACTERS", 200)
    monkeypatch.setattr("xbackend.data.stitching._BATCH_CHARACTERS", 2500)


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_passages_give_the_same_tokens_as_the_whole_document(xb, tokenizer_folder, short_passages, kind):
    documents = [DOCUMENTS[kind], "a short one", DOCUMENTS[kind][:1002]]
    write("a.jsonl", jsonl_bytes(documents))
    assert prepared_tokens(xb, "a.jsonl", tokenizer_folder) == stock_tokens(tokenizer_folder, documents)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.parquet", "a.csv"])
def test_the_tokenizer_never_gets_a_long_document_at_once(xb, monkeypatch, name):
    """A tokenizer needs over a hundred bytes of memory for each byte that it is given."""
    text = "山水abc" * 900_000
    content_by_name = {
        "a.jsonl": jsonl_bytes([text]),
        "a.json": json.dumps([text]),
        "a.txt": text,
        "a.parquet": parquet_bytes([text]),
        "a.csv": f"text\n{text}",
    }
    write(name, content_by_name[name])

    tokens_per_call = []
    encode = ByteTokenizer.encode

    def counting_encode(self, texts):
        encoded = encode(self, texts)
        tokens_per_call.append(sum(len(tokens) for tokens in encoded))
        return encoded

    monkeypatch.setattr(ByteTokenizer, "encode", counting_encode)
    tokens = tokens_in(prepare(xb, name))

    assert tokens.astype("u1").tobytes() == text.encode() + b"\0"
    assert max(tokens_per_call) < len(tokens) / 3


def test_a_text_file_can_be_tokenized_in_separate_parts(xb, tokenizer_folder, short_passages):
    text = PROSE[:9000] + "x" * 5000
    write("a.txt", text)

    stock = AutoTokenizer.from_pretrained(tokenizer_folder)
    file = io.StringIO(text)
    expected = []
    while file.tell() < len(text):
        part = file.read(1500) + file.readline(1500)
        expected += stock.encode(part)
    expected.append(stock.eos_token_id)

    assert prepared_tokens(xb, "a.txt", tokenizer_folder, text_part_characters=1500) == expected


def test_the_fingerprint_depends_on_the_text_and_not_on_its_path_format_or_cache():
    def fingerprint(path):
        file = open_job(write_corpus_job(path))
        return prepare_tokens(file, resolve_model(file)).fingerprint(file.job)

    documents = [PROSE, PROSE[::-1]]
    write("a.jsonl", jsonl_bytes(documents))
    first = fingerprint("a.jsonl")

    shutil.rmtree("cache")
    write("elsewhere/b.jsonl.gz", gzip.compress(jsonl_bytes(documents)))
    assert fingerprint("elsewhere") == first

    write("a.jsonl", jsonl_bytes([PROSE, PROSE[::-1].replace("e", "o", 1)]))
    assert fingerprint("a.jsonl") != first

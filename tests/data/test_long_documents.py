"""A long document is tokenized a passage at a time, and gets the tokens that it has as a whole."""

import gzip
import io
import json
import random
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.data.corpora import job, lines, parquet, write
from tests.jobs import CONFIGS, write_job
from xbackend.data.indexed import open_tokens
from xbackend.data.tokens import prepare_tokens
from xbackend.job.file import open_job
from xbackend.job.model import resolve_model

PROSE = "".join(text for _, text in sorted(topics.items()))[:30_000]
CHANCE = random.Random(0)
DOCUMENTS = {
    "prose": PROSE,
    "no spaces": "".join(CHANCE.choices(["山水", "你好", "世界", "的", "e\u0301", "😀", "</s>"], k=6000)),
    "digits": "x" + "".join(CHANCE.choices("0123456789", k=8000)),
    "one letter": "b" + "a" * 8000,
    "white space": "a" + " " * 4000 + "b" + "\n" * 4000 + "c",
}


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    return tokenizer


def sentence_piece():
    """As Llama 2's: it puts a space first, and merges across the whole text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentence_piece])
def folder(request, tmp_path_factory):
    tokenizer = request.param()
    stretches = [text[start : start + 80] for text in DOCUMENTS.values() for start in range(0, 8000, 80)]
    tokenizer.train_from_iterator(stretches, trainers.BpeTrainer(vocab_size=700, max_token_length=9))
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    return folder


def tokens_of(xb, path, folder, **data):
    model = {"config": CONFIGS["llama"] | {"vocab_size": 800}}
    result = xb("prepare", write_job(model=model, data={"path": path, "tokenizer": str(folder), **data}))
    assert result.status == 0, result.err
    assert "may differ" not in result.err
    return open_tokens(Path(re.search(r"tokens in (.*)\.bin", result.out)[1])).tolist()


def whole(folder, texts):
    stock = AutoTokenizer.from_pretrained(folder)
    return [token for text in texts for token in [*stock.encode(text), stock.eos_token_id]]


@pytest.fixture
def short_passages(monkeypatch):
    monkeypatch.setattr("xbackend.data.corpus.passages.PASSAGE_CHARACTERS", 1001)
    monkeypatch.setattr("xbackend.data.stitching._CONTEXT_CHARACTERS", 200)
    monkeypatch.setattr("xbackend.data.stitching._BATCH_CHARACTERS", 2500)


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_the_tokens_are_the_whole_documents(xb, folder, short_passages, kind):
    documents = [DOCUMENTS[kind], "a short one", DOCUMENTS[kind][:1002]]
    write("a.jsonl", lines(documents))
    assert tokens_of(xb, "a.jsonl", folder) == whole(folder, documents)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.parquet", "a.csv"])
def test_the_tokenizer_never_gets_a_long_document_at_once(xb, monkeypatch, name):
    """It needs over a hundred bytes of memory for each byte that it is given."""
    from xbackend.data.tokenizer import ByteTokenizer

    text = "山水abc" * 900_000
    contents = {"a.jsonl": lines([text]), "a.json": json.dumps([text]), "a.parquet": parquet([text])}
    write(name, (contents | {"a.txt": text, "a.csv": f"text\n{text}"})[name])
    given = []
    encode = ByteTokenizer.encode

    def measured(self, texts):
        encoded = encode(self, texts)
        given.append(sum(map(len, encoded)))
        return encoded

    monkeypatch.setattr(ByteTokenizer, "encode", measured)
    result = xb("prepare", job(name))
    tokens = open_tokens(Path(re.search(r"tokens in (.*)\.bin", result.out)[1]))
    assert tokens.astype("u1").tobytes() == text.encode() + b"\0"
    assert max(given) < len(tokens) / 3


def test_a_text_file_can_be_tokenized_in_separate_parts(xb, folder, short_passages):
    text = PROSE[:9000] + "x" * 5000
    write("a.txt", text)
    file = io.StringIO(text)
    parts = iter(lambda: file.read(1500) + file.readline(1500), "")
    stock = AutoTokenizer.from_pretrained(folder)
    expected = [token for part in parts for token in stock.encode(part)]
    assert tokens_of(xb, "a.txt", folder, text_part_characters=1500) == [*expected, stock.eos_token_id]


def test_the_fingerprint_follows_every_byte_and_no_place_format_or_cache():
    def fingerprint(path):
        file = open_job(job(path))
        return prepare_tokens(file, resolve_model(file)).fingerprint(file.job)

    documents = [PROSE, PROSE[::-1]]
    write("a.jsonl", lines(documents))
    first = fingerprint("a.jsonl")
    shutil.rmtree("cache")
    write("elsewhere/b.jsonl.gz", gzip.compress(lines(documents)))
    assert fingerprint("elsewhere") == first
    write("a.jsonl", lines([PROSE, PROSE[::-1].replace("e", "o", 1)]))
    assert fingerprint("a.jsonl") != first

"""`xb prepare` turns text into cached token files that megatron-core reads."""

import gzip
import json
import re
from pathlib import Path

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.data.test_indexed import write_with_megatron
from tests.jobs import write_job
from tests.reference import stock_model

TEXTS = ["the cat sat\non the mat", "a naïve\u2028cat", "the mat"]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def prepare(xb):
    """A function that runs `xb prepare` on a job with this data path, `[model]` table and further `[data]` keys."""

    def run(path, model=None, **data):
        return xb("prepare", write_job(data={"path": path, "seq_len": 4, **data}, model=model or {}))

    return run


def tokens_by_document(result):
    """Return each document's tokens, as megatron-core reads the token files that `xb prepare` has named."""
    assert result.status == 0, result.err
    documents = []
    for prefix in re.findall(r"tokens in (.*)\.bin", result.out):
        dataset = IndexedDataset(prefix)
        documents += [dataset[index].tolist() for index in range(len(dataset))]
    return documents


def byte_tokens(texts):
    """Return each text's UTF-8 bytes, followed by the zero that ends a document."""
    return [[*text.encode(), 0] for text in texts]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("A.JSONL", LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.json", LINES.rstrip().encode("utf-16")),
        ("a.jsonl.gz", gzip.compress((LINES + '{"text": ""}').encode(), mtime=0)),
    ],
    ids=["plain", "windows", "utf-16", "gzip"],
)
def test_json_lines_read_the_same_however_they_were_saved(prepare, name, content):
    Path(name).write_bytes(content)
    assert tokens_by_document(prepare(name)) == byte_tokens(TEXTS)


def test_a_folder_of_text_is_one_document_per_file(prepare):
    Path("corpus/sub").mkdir(parents=True)
    for name, text in zip(["a.txt", "b.md", "sub/c.TXT"], TEXTS, strict=True):
        Path("corpus", name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    Path("corpus/.hidden.txt").write_text("no")
    Path("corpus/picture.png").write_text("no")
    result = prepare("corpus")
    assert tokens_by_document(result) == byte_tokens(TEXTS)
    assert "leaving out 1 other file(s), such as picture.png" in result.err


def test_a_long_file_is_tokenized_in_parts_and_stays_one_document(prepare):
    text = "one line of text\n" * 5
    Path("a.txt").write_text(text)
    assert tokens_by_document(prepare("a.txt", text_part_characters=10)) == byte_tokens([text])


@pytest.mark.parametrize("path", ["tokens", ["tokens/a", "tokens/b.idx"]])
def test_token_files_are_used_in_place(prepare, path):
    write_with_megatron("tokens/a", [[1] * 9])
    write_with_megatron("tokens/b", [[2] * 5])
    result = prepare(path, cache="cache")
    assert tokens_by_document(result) == [[1] * 9, [2] * 5]
    assert "3 training, 0 validation" in result.out
    assert not Path("cache").exists()


def test_text_is_tokenized_once_until_it_changes(prepare):
    Path("a.txt").write_text("the first text")
    assert "tokenizing" in prepare("a.txt").err

    Path("a.txt").rename("moved.txt")
    assert "tokenizing" not in prepare("moved.txt").err

    Path("moved.txt").write_text("the other text")
    assert tokens_by_document(prepare("moved.txt")) == byte_tokens(["the other text"])


def save_tokenizer(folder, words):
    """Save and return a tokenizer that has a token for each of `words`, and adds a start token."""
    vocabulary = {word: token for token, word in enumerate(["<s>", "</s>", "?", *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    stock = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="?")
    stock.save_pretrained(folder)
    return stock


def test_the_models_own_tokenizer_is_the_default_and_part_of_the_caches_key(prepare):
    Path("a.jsonl").write_text(LINES)
    stock_model("llama").config.save_pretrained("model")
    source = {"source": "model", "config": None}
    assert "no tokenizer could be loaded" in prepare("a.jsonl", source, tokenizer=None).err
    for words in (["the", "cat"], ["cat", "the", "mat"]):
        stock = save_tokenizer("model", words)
        expected = [[*stock.encode(text), stock.eos_token_id] for text in TEXTS]
        assert tokens_by_document(prepare("a.jsonl", source, tokenizer=None)) == expected
    assert "has 256 tokens, but the model only 67" in prepare("a.jsonl", source).err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": ', "a.jsonl:3: not JSON"),
        ("a.jsonl", b'{"texts": "a"}', "a.jsonl:1: no key 'text'. Set data.text_key. Did you mean texts?"),
        ("a.jsonl", b'{"text": 7}', "'text' is 7"),
        ("a.json", b'[["text", "a"]]', "expected one object per line"),
        ("a.txt", "fine\nnaïve".encode("latin-1"), "a.txt:2: this is not UTF-8"),
        ("a.txt.gz", b"plain", "cannot be read"),
        ("a.txt", b"", "too short"),
        ("a.parquet", b"PAR1", "cannot be read as Parquet"),
    ],
)
def test_bad_text_is_reported_and_leaves_no_tokens_behind(prepare, name, content, message):
    Path(name).write_bytes(content)
    result = prepare(name, cache="cache")
    assert result.status == 2
    assert message in result.err
    assert all(file.stat().st_size == 0 for file in Path("cache").rglob("*.bin"))


def test_a_folder_is_read_through_links_and_without_our_own_files(xb):
    for name in ("corpus/a.jsonl", "elsewhere/b.jsonl", "corpus/dataset_info.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text('{"text": "' + name[0] * 99 + '"}\n')
    Path("corpus/more").symlink_to("../elsewhere")
    Path("elsewhere/loop").symlink_to("../corpus")
    write_job(data={"path": "corpus", "cache": "corpus/cache"})
    assert "corpus: 200 tokens" in xb("prepare", "job.toml").out

    Path("corpus/c.txt").write_text("y" * 49)
    assert "corpus: 250 tokens" in xb("prepare", "job.toml").out

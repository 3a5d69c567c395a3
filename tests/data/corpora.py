"""Helpers that write corpora as people have them, and read back what a job would train on."""

import gzip
import io
import json
import re
import zipfile
from collections import defaultdict
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tests.jobs import write_job
from xbackend.data.indexed import open_tokens

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
_TEXT_EXTENSIONS = (".txt", ".md")
#: `xb prepare` prints such a line for each token file. It names the split unless that is training.
_TOKEN_FILE_LINE = re.compile(r"(?:, for (?P<split>\w+))?: [\d,]+ tokens in (?P<prefix>.*)\.bin")


def numbered_documents(name, count=3):
    """Return documents that show which file they came from."""
    return [f"{name}, document {number}" for number in range(count)]


def jsonl_bytes(documents):
    """Return the documents as JSON Lines, each under the key `text` and beside another key."""
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in documents]
    return "".join(lines).encode()


def parquet_bytes(documents, **options):
    """Return the documents as a Parquet file, in the column `text` and beside another column."""
    table = pyarrow.table({"id": range(len(documents)), "text": documents})
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(table, sink, **options)
    return sink.getvalue().to_pybytes()


def zstd_bytes(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def zip_bytes(name, content):
    """Return a zip archive that holds one file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def write(name, content):
    """Write bytes, or text as UTF-8, and make the folders on the way."""
    if isinstance(content, str):
        content = content.encode()
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


def write_documents(folder, *names):
    """Write each file with the `documents_of` its name, in the format that its extension stands for."""
    for name in names:
        documents = documents_of(name)
        if name.endswith(_TEXT_EXTENSIONS):
            (content,) = documents
        elif name.endswith(".parquet"):
            content = parquet_bytes(documents)
        elif name.endswith(".gz"):
            content = gzip.compress(jsonl_bytes(documents))
        elif name.endswith(".zst"):
            content = zstd_bytes(jsonl_bytes(documents))
        else:
            content = jsonl_bytes(documents)
        write(Path(folder, name), content)


def documents_of(*names):
    """Return the documents that `write_documents` puts in files of these names."""
    documents = []
    for name in names:
        if name.endswith(_TEXT_EXTENSIONS):
            documents.append(f"{name}, a text")
        else:
            documents += numbered_documents(name)
    return documents


def documents_by_split(training, validation, test):
    """Return what `prepared_documents` gives if the files of these names, from `write_documents`, make the splits."""
    names_by_split = {"training": training, "validation": validation, "test": test}
    return {split: documents_of(*names) for split, names in names_by_split.items() if names}


def write_corpus_job(path, eval_path=None, **data):
    """Write a job with the byte tokenizer that trains on `path`, and return its file. `data` has more `[data]` keys."""
    return write_job(data={"path": path, "seq_len": 4, "cache": "cache", **data}, eval={"path": eval_path})


def prepare(xb, path, eval_path=None, **data):
    """Run `xb prepare` on a job that trains on `path`, and return the command's result."""
    return xb("prepare", write_corpus_job(path, eval_path, **data))


def prepared_documents(xb, path, eval_path=None, **data):
    """Run `xb prepare` on a job that trains on `path`, and return the documents of each split."""
    return documents_in(prepare(xb, path, eval_path, **data))


def refusal(xb, path, eval_path=None, **data):
    """Return the message with which `xb prepare` refuses a job that trains on `path`."""
    result = prepare(xb, path, eval_path, **data)
    assert result.status == 2, result.out
    return result.err


def documents_in(result):
    """Return the documents of each split, decoded from the byte tokens that a result of `xb prepare` names."""
    assert result.status == 0, result.err
    documents = defaultdict(list)
    for line in _TOKEN_FILE_LINE.finditer(result.out):
        tokens = open_tokens(Path(line["prefix"]))
        text = bytes(tokens.tolist()).decode()
        # Every document ends with a zero, the last one too.
        documents[line["split"] or "training"] += text.split("\0")[:-1]
    return dict(documents)


def tokens_in(result):
    """Return the tokens of the first token file that a result of `xb prepare` names."""
    assert result.status == 0, result.err
    line = _TOKEN_FILE_LINE.search(result.out)
    return open_tokens(Path(line["prefix"]))

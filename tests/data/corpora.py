"""Writing corpora as people have them, and reading back what a job would train on."""

import gzip
import json
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet

from tests.jobs import write_job
from xbackend.data.indexed import open_tokens


def texts(name, count=3):
    return [f"{name}, document {number}" for number in range(count)]


def lines(documents):
    return "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in documents).encode()


def parquet(documents, **options):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"id": range(len(documents)), "text": documents}), sink, **options)
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def write_documents(folder, *names):
    """Each file gets `texts` of its own name, in the format of its ending. A text file gets just its name."""
    for name in names:
        content = lines(texts(name))
        if name.endswith(".parquet"):
            content = parquet(texts(name))
        elif name.endswith((".txt", ".md")):
            content = f"{name}, a text"
        elif name.endswith(".gz"):
            content = gzip.compress(content)
        elif name.endswith(".zst"):
            content = zstd(content)
        write(Path(folder, name), content)


def documents_of(*names):
    return [text for name in names for text in ([f"{name}, a text"] if name.endswith((".txt", ".md")) else texts(name))]


def job(path, evaluation=None, **data):
    return write_job(data={"path": path, "seq_len": 4, "cache": "cache", **data}, eval={"path": evaluation})


def prepared(result):
    """The documents of each split, from the byte tokens that `xb prepare` reports."""
    assert result.status == 0, result.err
    splits = {}
    for split, prefix in re.findall(r"(?:, for (\w+))?: [\d,]+ tokens in (.*)\.bin", result.out):
        content = bytes(open_tokens(Path(prefix)).tolist())
        splits.setdefault(split or "training", []).extend(content.decode().split("\0")[:-1])
    return splits


def refusal(xb, *arguments, **data):
    """The message with which `xb prepare` refuses the job."""
    result = xb("prepare", job(*arguments, **data))
    assert result.status == 2, result.out
    return result.err

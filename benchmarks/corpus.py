"""Time `xb prepare`, and take its peak memory: on a Parquet corpus, on one ten times as large, and on one document."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.runs import make_parser, write_job

#: Ten times the corpus may take this many times as long, and this many times the memory.
_ALLOWED_TIME_RATIO = 10
_ALLOWED_MEMORY_RATIO = 1.1
_VOCABULARY = 4096
_ROW_GROUP_BYTES = 500_000_000
_SHORTEST_DOCUMENT = 200
_LONGEST_DOCUMENT = 4000

#: A function that writes a file or a folder at a path, from a given number of bytes of text.
_Writer = Callable[[Path, int], None]


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.peak_megabytes:,.0f} MB"


def _documents(size: int) -> Iterator[str]:
    """Yield random excerpts of Python's help text, until they have `size` characters in all."""
    text = "".join(topics.values()).encode("ascii", "ignore").decode()
    generator = random.Random(0)
    while size > 0:
        start = generator.randrange(len(text) - _LONGEST_DOCUMENT)
        length = generator.randrange(_SHORTEST_DOCUMENT, _LONGEST_DOCUMENT)
        document = text[start : start + length]
        size -= len(document)
        yield document


def _write_tokenizer(folder: Path, size: int) -> None:
    """Train a BPE tokenizer on `size` bytes of text, and save it in `folder`."""
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(_documents(size), _VOCABULARY, special_tokens=["</s>"], show_progress=False)
    tokenizer = Tokenizer.from_str(trained.to_str())
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)


def _write_parquet(path: Path, size: int) -> None:
    """Write `size` bytes of text in very large row groups. Nothing is compressed, so the file has that size too."""
    import pyarrow.parquet

    schema = pyarrow.schema({"text": pyarrow.large_string()})
    with pyarrow.parquet.ParquetWriter(path, schema, compression="none") as writer:
        for start in range(0, size, _ROW_GROUP_BYTES):
            group_bytes = min(size - start, _ROW_GROUP_BYTES)
            column = pyarrow.array(_documents(group_bytes), pyarrow.large_string())
            writer.write_table(pyarrow.table([column], schema), row_group_size=len(column))


def _write_one_document(path: Path, size: int) -> None:
    text = "".join(_documents(size))
    path.write_text(json.dumps({"text": text}) + "\n")


def write_in_another_process(writer: _Writer, path: Path, size: int) -> None:
    """Call `writer` elsewhere. This process must stay small, since a child's peak memory starts from its parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(writer, (path, size))


def _measure_corpus(writer: _Writer, name: str, *, size: int, tokenizer: str) -> Cost:
    """Write a corpus called `name` with `writer`, and measure `xb prepare` on it with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_in_another_process(writer, folder / name, size)
        model = {"config": {"model_type": "llama", "vocab_size": _VOCABULARY}}
        job = write_job(folder, {"model": model, "data": {"path": name, "tokenizer": tokenizer}})
        return measure_prepare(job)


def measure_prepare(job: Path) -> Cost:
    """Run `xb prepare` in a new process, with the cache and the log in the job's folder, and return what it takes."""
    log_path = job.with_name("log")
    variables = os.environ | {"XDG_CACHE_HOME": str(job.parent)}
    command = [sys.executable, "-m", "xbackend", "prepare", str(job)]
    with log_path.open("wb") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status:
        sys.exit(f"xb prepare failed:\n{log_path.read_text()}")
    # Linux gives the peak in KiB.
    return Cost(seconds, peak_megabytes=usage.ru_maxrss * 1024 / 1e6)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--megabytes", type=int, default=200, help="the smaller corpus; the one document is half of it")
    parser.add_argument("--bytes", action="store_true", help="use the byte tokenizer, which leaves only the reading")
    options = parser.parse_args()
    size = 100_000 if options.tiny else options.megabytes * 1_000_000

    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = "bytes"
        if not options.bytes:
            write_in_another_process(_write_tokenizer, Path(scratch), 1_000_000)
            tokenizer = scratch

        small = _measure_corpus(_write_parquet, "corpus.parquet", size=size, tokenizer=tokenizer)
        print(f"{size / 1e6:,g} MB of Parquet: {small}", flush=True)
        large = _measure_corpus(_write_parquet, "corpus.parquet", size=10 * size, tokenizer=tokenizer)
        print(f"{10 * size / 1e6:,g} MB of Parquet: {large}", flush=True)

        time_ratio = large.seconds / small.seconds
        memory_ratio = large.peak_megabytes / small.peak_megabytes
        print(f"ten times the corpus: {time_ratio:.2f}x the time, {memory_ratio:.2f}x the memory", flush=True)

        document = _measure_corpus(_write_one_document, "document.jsonl", size=size // 2, tokenizer=tokenizer)
        print(f"one document of {size / 2e6:,g} MB: {document}")

    if not options.tiny and (time_ratio > _ALLOWED_TIME_RATIO or memory_ratio > _ALLOWED_MEMORY_RATIO):
        sys.exit(1)


if __name__ == "__main__":
    main()

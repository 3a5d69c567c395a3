"""Time `xb prepare`, and take its peak memory, on 100,000 short conversations and on 1,000,000."""

import sys
import tempfile
from pathlib import Path

from benchmarks.conversations import MedianWords, RowGenerator, write_chat_tokenizer, write_rows
from benchmarks.corpus import Cost, measure_prepare, write_in_another_process
from benchmarks.runs import Tables, make_parser, write_job

#: Ten times the rows may take this many times as long, and this many times the memory.
_ALLOWED_TIME_RATIO = 10
_ALLOWED_MEMORY_RATIO = 1.25
_VOCABULARY = 4096
_LENGTHS = MedianWords(question=5, answer=10)


def _write_tokenizer(folder: Path, vocabulary: int) -> None:
    """Save the tokenizer without returning it, which would make the calling process import transformers."""
    write_chat_tokenizer(folder, vocabulary)


def _write_conversations(path: Path, count: int) -> None:
    generator = RowGenerator(_LENGTHS)
    write_rows(path, (generator.draw_conversation() for _ in range(count)))


def _measure_rows(count: int, tokenizer: str) -> Cost:
    """Write `count` conversations as JSON Lines, and measure and print `xb prepare` on them with an empty cache."""
    tables: Tables = {
        "model": {"config": {"model_type": "llama", "vocab_size": _VOCABULARY}},
        "data": {"path": "rows.jsonl", "tokenizer": tokenizer},
        "train": {"objective": "chat"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        rows = Path(scratch) / "rows.jsonl"
        write_in_another_process(_write_conversations, rows, count)
        cost = measure_prepare(write_job(Path(scratch), tables))
        print(f"{count:,} rows in {rows.stat().st_size / 1e6:,.0f} MB: {cost}", flush=True)
    return cost


def main() -> None:
    tiny = make_parser(__doc__).parse_args().tiny
    count = 100 if tiny else 100_000

    with tempfile.TemporaryDirectory() as tokenizer:
        write_in_another_process(_write_tokenizer, Path(tokenizer), _VOCABULARY)
        small = _measure_rows(count, tokenizer)
        large = _measure_rows(10 * count, tokenizer)

    time_ratio = large.seconds / small.seconds
    memory_ratio = large.peak_megabytes / small.peak_megabytes
    print(f"ten times the rows: {time_ratio:.2f}x the time, {memory_ratio:.2f}x the memory")
    if not tiny and (time_ratio > _ALLOWED_TIME_RATIO or memory_ratio > _ALLOWED_MEMORY_RATIO):
        sys.exit(1)


if __name__ == "__main__":
    main()

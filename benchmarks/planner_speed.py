"""Measure the processor time and memory that `xb plan` takes to search all layouts of large models on H100s."""

import resource
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.runs import Tables, make_parser, run_xb, write_job

_ALLOWED_BYTES = 2e9
_DEVICES_PER_NODE = 8


class _Case(NamedTuple):
    preset: str
    devices: int
    seq_len: int
    global_batch_size: int
    allowed_seconds: float


_CASES = (
    _Case("qwen3-30b-a3b", devices=16, seq_len=4096, global_batch_size=256, allowed_seconds=60),
    _Case("llama-3.1-70b", devices=1024, seq_len=8192, global_batch_size=2048, allowed_seconds=30),
    _Case("deepseek-v3", devices=1024, seq_len=4096, global_batch_size=15360, allowed_seconds=60),
)


def _make_job(case: _Case, *, tiny: bool) -> Tables:
    config = {}
    cluster = {"nodes": case.devices // _DEVICES_PER_NODE, "devices_per_node": _DEVICES_PER_NODE}
    if tiny:
        config = {"num_hidden_layers": 1}
        cluster = {"devices_per_node": 1}
    return {
        "model": {"source": case.preset, "config": config},
        "data": {"seq_len": case.seq_len},
        "train": {"global_batch_size": case.global_batch_size, "precision": "bf16"},
        "cluster": cluster,
    }


def _count_child_seconds() -> float:
    """Return the processor time of the commands that have ended. The planner has one thread."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    tiny = make_parser(__doc__).parse_args().tiny
    is_too_slow = False
    for case in _CASES[:1] if tiny else _CASES:
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(Path(folder), _make_job(case, tiny=tiny))
            seconds_before = _count_child_seconds()
            run_xb("plan", job, "--hardware", "h100-80gb")
            seconds = _count_child_seconds() - seconds_before
        print(f"{case.preset} on {case.devices:,} devices: {seconds:.1f} s", flush=True)
        is_too_slow = is_too_slow or seconds > case.allowed_seconds

    # Linux gives the peak in KiB.
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"at most {peak_bytes / 1e9:.2f} GB")
    if not tiny and (is_too_slow or peak_bytes > _ALLOWED_BYTES):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Measure the time and memory that `xb plan` takes for Llama 70B on 1,024 H100s, searching all layouts."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import Tables, make_parser, run_xb, write_job

_ALLOWED_SECONDS = 30
_ALLOWED_BYTES = 2e9


def _llama_70b_job(*, tiny: bool) -> Tables:
    config = {
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "vocab_size": 128_256,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
    }
    cluster = {"nodes": 128, "devices_per_node": 8}
    if tiny:
        config["num_hidden_layers"] = 1
        cluster = {"devices_per_node": 1}
    return {
        "model": {"family": "llama", "config": config},
        "data": {"seq_len": 8192},
        "train": {"global_batch_size": 2048, "precision": "bf16"},
        "cluster": cluster,
    }


def main() -> None:
    tiny = make_parser(__doc__).parse_args().tiny
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), _llama_70b_job(tiny=tiny))
        started = time.perf_counter()
        run_xb("plan", job, "--hardware", "h100-80gb")
        seconds = time.perf_counter() - started
    # Linux gives the peak in KiB.
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    print(f"{seconds:.1f} s and {peak_bytes / 1e9:.2f} GB")
    if not tiny and (seconds > _ALLOWED_SECONDS or peak_bytes > _ALLOWED_BYTES):
        sys.exit(1)


if __name__ == "__main__":
    main()

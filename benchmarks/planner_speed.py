"""The time and memory that `xb plan` takes for Llama 70B on 1,024 H100s, with every key of the layout open."""

import resource
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import command_line, write_job, xb

_MOST_SECONDS, _MOST_BYTES = 30, 2e9
_CONFIG = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128_256}
_CONFIG |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 8192}


def main() -> None:
    tiny = command_line(__doc__).parse_args().tiny
    tables = {
        "model": {"family": "llama", "config": _CONFIG | ({"num_hidden_layers": 1} if tiny else {})},
        "data": {"seq_len": 8192},
        "train": {"global_batch_size": 2048, "precision": "bf16"},
        "cluster": {"devices_per_node": 1} if tiny else {"nodes": 128, "devices_per_node": 8},
    }
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        xb("plan", write_job(Path(folder), tables), "--hardware", "h100-80gb")
        seconds, peak = time.perf_counter() - started, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{seconds:.1f} s and {peak / 1e9:.2f} GB")
    sys.exit(not tiny and (seconds > _MOST_SECONDS or peak > _MOST_BYTES))


if __name__ == "__main__":
    main()

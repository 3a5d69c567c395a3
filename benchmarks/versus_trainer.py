"""xbackend beside transformers' Trainer, on the same Llama, tokens, batch and precision.

The two take turns, and the first pair is discarded: a machine's first runs are slower than its later ones.
"""

import argparse
import os
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.runs import read_metrics, torchrun, write_job
from xbackend.data.indexed import write_tokens

_WARMUP_STEPS = 2
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
#: Per platform: the sizes above, the sequence length, the precision and the ranks.
_CASES = {"cpu": ((8, 512, 1408, 8), 512, "fp32", 2), "cuda": ((18, 2048, 5632, 16), 4096, "bf16", 1)}


@dataclass(frozen=True)
class Figures:
    tokens_per_second: float
    peak_bytes: int


def _job(platform: str, steps: int) -> dict[str, Any]:
    sizes, seq_len, precision, ranks = _CASES[platform]
    config = {"vocab_size": 32000, "max_position_embeddings": seq_len, **dict(zip(_SIZES, sizes, strict=True))}
    return {
        "model": {"family": "llama", "config": config},
        "data": {"path": "tokens", "seq_len": seq_len},
        "train": {
            "steps": _WARMUP_STEPS + steps,
            "micro_batch_size": 2,
            "global_batch_size": 8,
            "precision": precision,
        },
        "cluster": {"devices_per_node": ranks},
    }


def _figures(folder: Path, tokens_per_step: int) -> Figures:
    lines = read_metrics(folder)
    seconds = statistics.mean(line["step_seconds"] for line in lines[_WARMUP_STEPS:])
    return Figures(tokens_per_step / seconds, lines[-1]["peak_memory_bytes"])


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f}x (from {min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platform", choices=_CASES, default="cpu")
    parser.add_argument("--pairs", type=int, default=5, help="pairs that count, after the discarded one")
    parser.add_argument("--steps", type=int, default=5, help="timed updates per run")
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    job = _job(options.platform, options.steps)
    ranks, tokens_per_step = job["cluster"]["devices_per_node"], 8 * job["data"]["seq_len"]
    pairs = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tokens = np.random.default_rng(0).integers(32000, size=job["train"]["steps"] * tokens_per_step + 1)
        write_tokens(folder / "tokens", [(tokens, True)], 32000)
        path = write_job(folder, job)
        for pair in range(options.pairs + 1):
            outputs = folder / f"trainer{pair}", folder / f"xb{pair}"
            torchrun(ranks, "benchmarks.trainer_loop", path, options.platform, outputs[0])
            torchrun(ranks, "xbackend", "train", path, "--platform", options.platform, "--output", outputs[1])
            theirs, ours = (_figures(output, tokens_per_step) for output in outputs)
            pairs.append((theirs, ours))
            both = (
                f"{who} {run.tokens_per_second:,.0f} tokens/s, {run.peak_bytes / 2**20:,.0f} MiB"
                for who, run in (("Trainer", theirs), ("xbackend", ours))
            )
            print(f"pair {pair}{' (discarded)' * (pair == 0)}: {'; '.join(both)}", flush=True)
    print("tokens per second:", _spread([b.tokens_per_second / a.tokens_per_second for a, b in pairs[1:]]))
    print("peak memory:", _spread([b.peak_bytes / a.peak_bytes for a, b in pairs[1:]]))


if __name__ == "__main__":
    main()

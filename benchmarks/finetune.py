"""Fine-tune two published models on a text file, and compare the first loss with stock transformers'.

The stock side tokenizes the text for itself, and shares only the choice of samples with ours. A model is read from
the hub, unless the working folder has a folder of its name.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.runs import Table, Tables, read_metrics, run_xb, write_job
from xbackend.cli.options import absolute_if_local
from xbackend.data.samples import Epochs, split_range
from xbackend.seeds import derive_seed

#: `Epochs` is typed for our samples, but shuffles any sequence, such as a tensor of (windows, tokens).
_Windows = Any

_SEQ_LEN = 256
_BATCH_SIZE = 4
_EVAL_SAMPLES = 16
_SPLIT = [98.0, 2.0]
_SEED = 42
#: The first loss may differ from the stock model's by this share.
_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _Case:
    model: str
    parallel: Table
    #: Changes to the model's config. Dropout must be off, or no two first losses would be equal.
    config: Table


@dataclass(frozen=True)
class _StockLosses:
    """The losses of the stock model, before any training."""

    first_batch: float
    validation: float


_CASES = (
    _Case("HuggingFaceTB/SmolLM2-135M-Instruct", parallel={"pp": 2}, config={}),
    _Case(
        "openai-community/gpt2", parallel={"tp": 2}, config={"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    ),
)


def _compute_stock_losses(model_name: str, text: Path) -> _StockLosses:
    """Cut the text into windows, choose those that our run takes, and compute their loss with transformers alone."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    token_ids = tokenizer(text.read_text(), verbose=False)["input_ids"]
    tokens = torch.tensor([*token_ids, tokenizer.eos_token_id])
    windows: _Windows = tokens.unfold(0, _SEQ_LEN + 1, _SEQ_LEN)

    parts = [windows[part.start : part.stop] for part in split_range(len(windows), _SPLIT)]
    train: _Windows = Epochs(parts[0], derive_seed(_SEED, "training", 0))
    validation: _Windows = Epochs(parts[1], derive_seed(0, "validation", 0))
    first_batch = torch.stack([train[index] for index in range(_BATCH_SIZE)])
    validation_batch = torch.stack([validation[index] for index in range(_EVAL_SAMPLES)])

    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    return _StockLosses(_next_token_loss(model, first_batch), _next_token_loss(model, validation_batch))


def _next_token_loss(model: nn.Module, windows: Tensor) -> float:
    """Return the mean cross-entropy over `windows`, which are (batch, sequence + 1)."""
    with torch.no_grad():
        logits = model(windows[:, :-1]).logits.flatten(0, 1)
    labels = windows[:, 1:].flatten()
    # The loss is taken in fp64, since torch's fp32 softmax on the CPU is off in the sixth digit over such a vocabulary.
    return float(nn.functional.cross_entropy(logits.double(), labels))


def _job_tables(case: _Case, text: Path, steps: int) -> Tables:
    return {
        "model": {"source": absolute_if_local(case.model), "config": case.config},
        "data": {"path": str(text.absolute()), "seq_len": _SEQ_LEN, "split": _SPLIT},
        "train": {"steps": steps, "global_batch_size": _BATCH_SIZE, "seed": _SEED},
        "eval": {"every_steps": 10, "max_samples": _EVAL_SAMPLES},
        "parallel": case.parallel,
        "cluster": {"devices_per_node": 2},
    }


def _fine_tune(case: _Case, text: Path, *, steps: int, platform: str) -> bool:
    """Train and print the losses. Return whether the first loss is the stock model's and the validation loss fell."""
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), _job_tables(case, text, steps))
        run_xb("train", job, "--platform", platform, "--output", folder)
        updates = read_metrics(Path(folder))
    first_loss = updates[0]["loss"]

    stock = _compute_stock_losses(case.model, text)
    validation_losses = [stock.validation]
    validation_losses += [update["eval_loss"] for update in updates if "eval_loss" in update]
    curve = ", ".join(f"{loss:.4f}" for loss in validation_losses)
    print(f"{case.model} with {case.parallel}: first loss {first_loss:.6f}, stock {stock.first_batch:.6f}")
    print(f"  validation loss, from the stock model's on: {curve}", flush=True)

    matches_stock: bool = abs(first_loss - stock.first_batch) <= _TOLERANCE * stock.first_batch
    return matches_stock and validation_losses[-1] < stock.validation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--platform", default="cpu", help="it must have two devices")
    parser.add_argument("--only", default="", help="the models whose names have this text")
    options = parser.parse_args()

    cases = [case for case in _CASES if options.only in case.model]
    if not cases:
        known_models = ", ".join(case.model for case in _CASES)
        parser.error(f"--only matches none of {known_models}")

    results = [_fine_tune(case, options.text, steps=options.steps, platform=options.platform) for case in cases]
    if not all(results):
        sys.exit(1)


if __name__ == "__main__":
    main()

"""Fine-tune two published models on a text file, and hold the first loss to stock transformers'.

The stock side tokenizes the text for itself, and shares only the choice of samples with ours. A model is read from
the hub, unless the working folder has a folder of its name.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.runs import read_metrics, write_job, xb
from xbackend.cli.options import existing_folder
from xbackend.data.samples import Epochs, split_range
from xbackend.seeds import derive_seed

_SEQ_LEN, _BATCH, _EVAL_SAMPLES, _SPLIT, _SEED = 256, 4, 16, [98.0, 2.0], 42
#: The layout, and the config's overrides. Dropout is off, or no two first losses would be equal.
_CASES: dict[str, tuple[dict[str, int], dict[str, float]]] = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ({"pp": 2}, {}),
    "openai-community/gpt2": ({"tp": 2}, {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}),
}


def _stock_losses(name: str, text: Path) -> list[float]:
    """Of the first batch and of the validation samples, before any training."""
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor([*tokenizer(text.read_text(), verbose=False)["input_ids"], tokenizer.eos_token_id])
    windows = tokens.unfold(0, _SEQ_LEN + 1, _SEQ_LEN)
    parts: list[Any] = [windows[part.start : part.stop] for part in split_range(len(windows), _SPLIT)]
    train: Any = Epochs(parts[0], derive_seed(_SEED, "training", 0))
    validation: Any = Epochs(parts[1], derive_seed(0, "validation", 0))
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    losses = []
    for samples, count in ((train, _BATCH), (validation, _EVAL_SAMPLES)):
        batch = torch.stack([samples[index] for index in range(count)])
        with torch.no_grad():
            logits = model(batch[:, :-1]).logits.flatten(0, 1)
        # In fp64, since torch's fp32 softmax on CPU is off in the sixth digit over such a vocabulary.
        losses.append(float(torch.nn.functional.cross_entropy(logits.double(), batch[:, 1:].flatten())))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--platform", default="cpu", help="it must have two devices")
    parser.add_argument("--only", default="", help="the models whose names have this text")
    options = parser.parse_args()
    cases = {name: case for name, case in _CASES.items() if options.only in name}
    if not cases:
        parser.error(f"--only matches none of {', '.join(_CASES)}")
    passed = True
    for name, (parallel, config) in cases.items():
        job = {
            "model": {"source": existing_folder(name), "config": config},
            "data": {"path": str(options.text.absolute()), "seq_len": _SEQ_LEN, "split": _SPLIT},
            "train": {"steps": options.steps, "global_batch_size": _BATCH, "seed": _SEED},
            "eval": {"every_steps": 10, "max_samples": _EVAL_SAMPLES},
            "parallel": parallel,
            "cluster": {"devices_per_node": 2},
        }
        with tempfile.TemporaryDirectory() as folder:
            xb("train", write_job(Path(folder), job), "--platform", options.platform, "--output", folder)
            lines = read_metrics(Path(folder))
        first, before = _stock_losses(name, options.text)
        curve = [before, *(line["eval_loss"] for line in lines if "eval_loss" in line)]
        print(f"{name} with {parallel}: first loss {lines[0]['loss']:.6f}, stock {first:.6f}")
        print(f"  validation loss, from the stock model's on: {', '.join(f'{loss:.4f}' for loss in curve)}", flush=True)
        passed &= abs(lines[0]["loss"] - first) <= 1e-5 * first and curve[-1] < before
    sys.exit(not passed)


if __name__ == "__main__":
    main()

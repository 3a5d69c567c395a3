"""Writes tiny versions of the files that the pages take for granted.

Each writer takes the `xb` fixture, and writes one file or folder at `path`.
"""

import shutil
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from tests.data.media.files import write_video
from tests.diffusion.pipelines import stock_pipeline, write_media_job
from tests.jobs import CONFIGS, write_job
from tests.tasks.chat.row_files import numbered_exchanges, write_rows
from xbackend.data.tokenizer import stock_byte_tokenizer

_TEXT = "In the beginning was a short text, which a tiny model soon learns.\n"
_MEGATRON_SCRIPT = """#!/bin/bash
set -o pipefail
torchrun --nproc_per_node 1 pretrain_gpt.py \\
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 48 \\
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear \\
    --padded-vocab-size 256 --untie-embeddings-and-output-weights --hidden-dropout 0.0 --seq-length 16 \\
    --micro-batch-size 1 --global-batch-size "${1:-4}" --save "${2:-saved}" \\
    --lr 1e-3 --train-iters 2 --data-path corpus --split 100,0,0
"""
#: These figures are made up. They are in the form that `benchmarks.planner_published` reads.
_PUBLISHED_TABLES = """
## A. One that ran
| GPUs | TP | PP | Micro-batch | Recompute | Fused RMSNorm | Step s |
|---|---|---|---|---|---|---|
| 64 | 2 | 1 | 1 | full | yes | 1 |

## B. FSDP
| Llama 3.1 | Options | GPUs | Batch | Tokens/s/GPU | GiB |
|---|---|---|---|---|---|
| 8B | eager | 8 | 1 | 1 | 1 |

## C. Weak scaling
| Size | Layers | Hidden | Heads | GPUs | TP | PP | Global batch | MFU % |
|---|---|---|---|---|---|---|---|---|
| tiny | 2 | 64 | 8 | 8 | 2 | 1 | 8 | 1 |

## D. Recompute
| Size | Layers | Hidden | Heads | GPUs | PP | Global batch | Micro-batch | Step s, full |
|---|---|---|---|---|---|---|---|---|
| tiny | 2 | 64 | 8 | 8 | 1 | 4 | 1 | 1 |

## E. Video
| Model | Frames x height x width | NPU samples/s |
|---|---|---|
| CogVideoX 1.5 | 5 x 480 x 720 | 1 |
"""


def _run_xb(xb, *arguments):
    result = xb(*arguments)
    assert result.status == 0, result.err


def write_tiny_job(xb, path):
    write_job(path, output={"dir": None})


def write_text(xb, path):
    path.write_text(_TEXT * 500)


def write_corpus(xb, path):
    path.mkdir()
    write_text(xb, path / "a.txt")


def write_script(xb, path):
    path.write_text(_MEGATRON_SCRIPT)


def write_rendered_script(xb, path):
    result = xb("render", write_job(), "--platform", "cpu")
    path.write_text(result.out)


def write_run(xb, path):
    """Train a tiny language model, with `path` as the run's folder."""
    _run_xb(xb, "train", write_job(), "--platform", "cpu", "--output", path)


def write_lora_run(xb, path):
    _run_xb(xb, "train", write_job(lora={"rank": 2}), "--platform", "cpu", "--output", path)


def write_video_run(xb, path):
    """Train a LoRA for image-to-video for one update, with `path` as the run's folder."""
    stock_pipeline("cogvideox-i2v").save_pretrained("model")
    tables = {"train": {"steps": 1}, "lora": {"rank": 2}, "sample": {"steps": 1}, "diffusion": {"image_noise_draws": 1}}
    write_media_job("cogvideox-i2v", lambda _: "model", **tables)
    _run_xb(xb, "train", "job.toml", "--platform", "cpu", "--output", path)


def write_image(xb, path):
    Image.new("RGB", (32, 32), "orange").save(path, "PNG")


def write_images(xb, path):
    path.mkdir()
    write_image(xb, path / "cat.png")
    (path / "cat.txt").write_text("A cat.")


def write_clips(xb, path):
    """Write a folder with a dark and a light video, each of nine grey frames."""
    path.mkdir()
    for name, level in (("dark", 40), ("light", 200)):
        frames = np.full((9, 48, 48, 3), level, np.uint8)
        write_video(path / f"{name}.mp4", frames)


def write_hidream(xb, path):
    stock_pipeline("hidream").save_pretrained(path)


def _write_language_model(name, path):
    """Save a stock model with random weights, and the byte tokenizer beside it."""
    config = CONFIGS[name] | {"vocab_size": 256, "max_position_embeddings": 256}
    config.pop("n_positions", None)
    stock_config = transformers.AutoConfig.for_model(**config)

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(stock_config)
    model.save_pretrained(path)
    stock_byte_tokenizer().save_pretrained(path)


def write_llama(xb, path):
    _write_language_model("llama", path)


def write_chat_llama(xb, path):
    """Save a stock model whose tokenizer has a chat template."""
    write_llama(xb, path)
    tokenizer = stock_byte_tokenizer()
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.role }}: {{ message.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tokenizer.save_pretrained(path)


def write_conversations(xb, path):
    write_rows(path, numbered_exchanges(12))


def write_gpt2(xb, path):
    _write_language_model("gpt2", path)


def write_published_tables(xb, path):
    path.write_text(_PUBLISHED_TABLES)


def write_examples(xb, path):
    shutil.copytree(Path(__file__).parents[2] / "examples", path)

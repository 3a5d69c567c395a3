"""Tiny models and jobs."""

import json
from pathlib import Path

import pytest
import tomlkit

from xbackend.job.checks import settle_layout
from xbackend.job.schema import Job, Memory

# An odd vocabulary, and a depth that no pipeline divides.
_LLAMA = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "pad_token_id": 3,
}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
_GPT2 = {"model_type": "gpt2", "vocab_size": 67, "n_embd": 32, "n_layer": 5, "n_head": 4, "n_positions": 32}
_GPT2 |= {"bos_token_id": 0, "eos_token_id": 0}
_DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
CONFIGS = {
    "llama": _LLAMA | {"model_type": "llama"},
    "gpt2": _GPT2 | NO_DROPOUT,
    "gpt2-dropout": _GPT2,
    "gpt2-untied": _GPT2 | NO_DROPOUT | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    "llama-tied-biased": _LLAMA
    | {"model_type": "llama", "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-dynamic-rope": _LLAMA
    | {"model_type": "llama", "max_position_embeddings": 8, "rope_parameters": _DYNAMIC_ROPE},
    "llama-three-heads": _LLAMA
    | {"model_type": "llama", "hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1},
    "llama-few-words": _LLAMA | {"model_type": "llama", "vocab_size": 13},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    "qwen3": _LLAMA | {"model_type": "qwen3", "tie_word_embeddings": True},
}
SEQ_LEN, GLOBAL_BATCH = 16, 8
OPTIMIZER = {"lr": 1e-2, "betas": [0.9, 0.95], "eps": 1e-6, "weight_decay": 0.1, "clip_grad_norm": 0.5}


LORA = {"rank": 3, "alpha": 12.0}


def exhaustive(*values):
    """A case that `make test` leaves to `make test-exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def layout(dp=1, micro=1, precision="fp32", lora=None, optimizer=None, ema=None, **parallel):
    """A settled job. Buckets are small, so that there are several and shards end inside tensors."""
    memory = {key: parallel.pop(key) for key in Memory.model_fields if key in parallel}
    devices = dp * parallel.get("tp", 1) * parallel.get("pp", 1) * parallel.get("cp", 1)
    train = {"steps": 3, "micro_batch_size": micro, "global_batch_size": GLOBAL_BATCH, "precision": precision}
    tables = {
        "data": {"seq_len": SEQ_LEN},
        "train": train | {"loss_scale": 1024.0},
        "optimizer": OPTIMIZER | (optimizer or {}),
        "ema": ema,
        "parallel": {"engine": "megatron", "bucket_elements": 5000} | parallel,
        "memory": memory,
        "lora": lora,
        "cluster": {"devices_per_node": devices},
    }
    return settle_layout(Job.model_validate(tables), None)


def write_job(path="job.toml", **tables):
    """A byte-level job on the rehearsal's text, with `tables` merged over it."""
    job = {
        "model": {"config": CONFIGS["llama"] | {"vocab_size": 259, "num_hidden_layers": 2}},
        "data": {"path": "builtin:rehearsal", "tokenizer": "bytes", "seq_len": SEQ_LEN},
        "train": {"steps": 3, "global_batch_size": 4},
        "optimizer": dict(OPTIMIZER),
        "output": {"dir": "run"},
    }
    for name, values in tables.items():
        merged = job.get(name, {}) | values
        job[name] = {key: value for key, value in merged.items() if value is not None}
    Path(path).write_text(tomlkit.dumps(job))
    return path


def read_metrics(folder="run"):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def column(key, folder="run"):
    return [line[key] for line in read_metrics(folder)]

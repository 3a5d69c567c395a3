"""Tiny models, and jobs for them. This module loads no torch."""

import json
from pathlib import Path

import pytest
import tomlkit

from xbackend.job.checks import resolve_layout
from xbackend.job.schema import Job, Memory

SEQ_LEN = 16
GLOBAL_BATCH = 8
OPTIMIZER = {"lr": 1e-2, "betas": [0.9, 0.95], "eps": 1e-6, "weight_decay": 0.1, "clip_grad_norm": 0.5}
LORA = {"rank": 3, "alpha": 12.0}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

# Both models have an odd vocabulary, and a depth that no pipeline in the tests divides.
_LLAMA = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 5,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "pad_token_id": 3,
    "model_type": "llama",
}
_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": 67,
    "n_embd": 32,
    "n_layer": 5,
    "n_head": 4,
    "n_positions": 32,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}

_GENERAL = _LLAMA | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT_ATTENTION = {
    "q_lora_rank": 16,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 4,
}
_GRANITE_SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 4.0}
_LINEAR_ATTENTION = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    # With heads of 4, the stock model's own gradients differ by 2e-5 between its two kinds of attention.
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "full_attention_interval": 2,
    # With five layers, its gradient norms drift 1.5e-4 apart between those two within three updates.
    "num_hidden_layers": 4,
}
#: Models of the general family, which between them have every trait that it keeps.
_GENERAL_CONFIGS = {
    "causal-qwen3_moe": _GENERAL | {"model_type": "qwen3_moe", "num_experts": 4, "mlp_only_layers": [1]},
    "causal-mixtral": _GENERAL | {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 5},
    "causal-deepseek_v3": _GENERAL
    | _LATENT_ATTENTION
    | {"model_type": "deepseek_v3", "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 8},
    "causal-gpt_oss": _GENERAL | {"model_type": "gpt_oss", "num_local_experts": 4, "sliding_window": 5},
    "causal-gemma3": _LLAMA
    | {"model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    "causal-granite": _LLAMA | _GRANITE_SCALES | {"model_type": "granite"},
    "causal-qwen3_5": _LLAMA | _LINEAR_ATTENTION | {"model_type": "qwen3_5_text"},
}

#: The configs of the tiny language models, by the names that the tests give them.
CONFIGS = {
    "llama": _LLAMA,
    "gpt2": _GPT2 | NO_DROPOUT,
    "gpt2-dropout": _GPT2,
    "gpt2-untied": _GPT2 | NO_DROPOUT | {"tie_word_embeddings": False, "scale_attn_by_inverse_layer_idx": True},
    "llama-tied-biased": _LLAMA | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama-dynamic-rope": _LLAMA | {"max_position_embeddings": 8, "rope_parameters": _DYNAMIC_ROPE},
    "llama-three-heads": _LLAMA | {"hidden_size": 24, "num_attention_heads": 3, "num_key_value_heads": 1},
    "llama-few-words": _LLAMA | {"vocab_size": 13},
    "mistral": _LLAMA | {"model_type": "mistral", "sliding_window": 5},
    "qwen2": _LLAMA | {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2},
    "qwen3": _LLAMA | {"model_type": "qwen3", "tie_word_embeddings": True},
    **_GENERAL_CONFIGS,
}

#: Buckets are small, so that even a tiny model has several, and so that shards end inside tensors.
_BUCKET_ELEMENTS = 5000


def exhaustive(*values):
    """Return a test case that `make test` leaves to `make test-exhaustive`."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def layout(dp=1, micro=1, precision="fp32", lora=None, optimizer=None, ema=None, **settings):
    """Return a resolved job of three updates, on as many devices as its parallel degrees need.

    `micro` is the micro-batch size. `settings` are keys of the job's `[parallel]` and `[memory]` tables.
    """
    memory = {key: value for key, value in settings.items() if key in Memory.model_fields}
    parallel = {key: value for key, value in settings.items() if key not in memory}
    devices = dp * parallel.get("tp", 1) * parallel.get("pp", 1) * parallel.get("cp", 1)

    tables = {
        "data": {"seq_len": SEQ_LEN},
        "train": {
            "steps": 3,
            "micro_batch_size": micro,
            "global_batch_size": GLOBAL_BATCH,
            "precision": precision,
            "loss_scale": 1024.0,
        },
        "optimizer": OPTIMIZER | (optimizer or {}),
        "ema": ema,
        "parallel": {"engine": "megatron", "bucket_elements": _BUCKET_ELEMENTS} | parallel,
        "memory": memory,
        "lora": lora,
        "cluster": {"devices_per_node": devices},
    }
    return resolve_layout(Job.model_validate(tables), None)


def write_job(path="job.toml", **tables):
    """Write a job that trains a tiny byte-level Llama on the built-in text, and return its path.

    `tables` are merged over that job. A key whose value is None is removed.
    """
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
    """Return the metrics of each update of the run in `folder`."""
    lines = (Path(folder) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def column(key, folder="run"):
    """Return one metric's value in each update of the run in `folder`."""
    return [metrics[key] for metrics in read_metrics(folder)]

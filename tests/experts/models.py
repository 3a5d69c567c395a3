"""Tiny mixtures of experts. Each has a balancing coefficient large enough to show in every gradient."""

import torch

from tests.reference import scattered, stock_model

EXPERTS = 8
#: A job refuses the configs' coefficient as a default. It must choose that weight, or its config must have this one.
CHOSEN_WEIGHT = {"balance_weight": 1.0}
USUAL_COEFFICIENT = {"router_aux_loss_coef": 0.02}
SP = {"sequence_parallel": True}

_COMMON = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.15,
    "router_aux_loss_coef": 1.0,
}
QWEN = _COMMON | {"model_type": "qwen3_moe", "num_experts": EXPERTS, "moe_intermediate_size": 16}
#: Its experts have biases, and their weights are transposed.
GPT_OSS = _COMMON | {"model_type": "gpt_oss", "head_dim": 8, "num_local_experts": EXPERTS, "sliding_window": 5}
#: A dense first layer, which is all of a pipeline's first stage of three, a shared expert, and sigmoid routers.
DEEPSEEK = _COMMON | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 3,
    # With the others' larger weights, the plain loop itself drifts 2e-4 from its fp64 twin within three updates.
    "initializer_range": 0.1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "n_routed_experts": EXPERTS,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
    "q_lora_rank": 16,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
}
MODELS = {"qwen": QWEN, "gpt-oss": GPT_OSS, "deepseek": DEEPSEEK}


def save_edited(config, folder, edit):
    """Save a stock model with random weights after `edit(model)` has changed them, and return the folder."""
    torch.manual_seed(0)
    model = scattered(stock_model(config))
    with torch.no_grad():
        edit(model)
    model.save_pretrained(folder)
    return folder

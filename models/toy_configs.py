"""Configs for the tiny versions of the diffusion models' components, which `--rehearse` trains in seconds."""

import math

from xbackend.spec.family import Config

#: The tiny text encoders read the output of the byte tokenizer.
_BYTE_VOCABULARY = 256
#: The sizes that make a VAE tiny.
TOY_VAE = {"block_out_channels": [8] * 4, "layers_per_block": 1, "norm_num_groups": 2}
#: The sizes that make a CLIP or Llama text encoder tiny.
TOY_TEXT_ENCODER = {
    "vocab_size": _BYTE_VOCABULARY,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
}


def toy_blocks(layers: int, heads: int) -> Config:
    """Return the tiny sizes of a transformer that has double-stream blocks and then twice as many single ones."""
    double_blocks = math.ceil(layers / 3)
    return {
        "num_layers": double_blocks,
        "num_single_layers": layers - double_blocks,
        "num_attention_heads": heads,
        "attention_head_dim": 8,
        "axes_dims_rope": [4, 2, 2],
    }


def toy_clip() -> Config:
    """Return the config of a tiny CLIP text encoder."""
    return TOY_TEXT_ENCODER | {"num_hidden_layers": 1, "max_position_embeddings": 128}


def toy_t5(width: int) -> Config:
    """Return the config of a tiny T5 encoder whose output is `width` wide."""
    return {
        "d_model": width,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
        "vocab_size": _BYTE_VOCABULARY,
        "feed_forward_proj": "gated-gelu",
    }

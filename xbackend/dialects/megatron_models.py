"""The language model that Megatron's flags describe, as a transformers config."""

import os
import re

from xbackend.dialects import values
from xbackend.dialects.draft import Draft, Known, derived, usual
from xbackend.dialects.settings import Settings

#: Per flag: its key for Llama, and for GPT-2.
_SIZES = {
    "num-layers": ("num_hidden_layers", "n_layer"),
    "hidden-size": ("hidden_size", "n_embd"),
    "num-attention-heads": ("num_attention_heads", "n_head"),
    "ffn-hidden-size": ("intermediate_size", "n_inner"),
    "max-position-embeddings": ("max_position_embeddings", "n_positions"),
}
_GPT2_WORDS = 50257
#: Per layer of Megatron's, under its names old and new: those of the stock models.
_LAYERS = {
    "linear_qkv query_key_value proj_qkv": {
        "llama": "q_proj k_proj v_proj",
        "gpt2": "c_attn",
        "cogvideox": "to_q to_k to_v",
    },
    "linear_proj dense proj_out": {"llama": "o_proj", "gpt2": "attn.c_proj", "cogvideox": "to_out.0"},
    "linear_fc1 dense_h_to_4h": {"llama": "gate_proj up_proj", "gpt2": "c_fc"},
    "linear_fc2 dense_4h_to_h": {"llama": "down_proj", "gpt2": "mlp.c_proj"},
}


def read_language_model(flags: Settings, draft: Draft, program: str) -> None:
    flags.drop("no-position-embedding", "the positions are rotary, or the model is another")
    has_rope = flags.on("use-rotary-position-embeddings")
    positions = flags.take("position-embedding-type", values.lower, "rope" if has_rope else "learned_absolute")
    norm, gated = flags.take("normalization", values.lower, "layernorm"), flags.on("swiglu")
    no_bias, untied = flags.on("disable-bias-linear"), flags.on("untie-embeddings-and-output-weights")
    shape = positions and positions.value, norm and norm.value, gated.value
    is_gpt2 = shape == ("learned_absolute", "layernorm", False) and not (no_bias or flags.has("group-query-attention"))
    if other := re.search(r"(?<![a-z])(bert|t5|mamba|retro|vlm|vision|ict|glm)(?![a-z])", os.path.basename(program)):
        draft.unsettle("model.family", f"the model is neither a Llama nor a GPT-2, but {other[1]}", draft.place)
    elif not flags.has("num-layers") or flags.has("model-id", "init-from-hf-path"):
        draft.unsettle("model.family", "the model is not described by Megatron's flags", draft.place)
    elif is_gpt2 or shape == ("rope", "rmsnorm", True):
        draft.derive("model.family", "gpt2" if is_gpt2 else "llama", "its positions, norms and activation", norm)
    else:
        described = (
            f"{shape[0]} positions, {shape[1]} and {'SwiGLU' if gated else 'GELU'}{', without biases' * no_bias.value}"
        )
        draft.unsettle("model.family", f"the model is neither a Llama nor a GPT-2: it has {described}", draft.place)

    def put(key: str, known: Known | None) -> None:
        draft.put(f"model.config.{key}", known)

    flags.apply({flag: (f"model.config.{keys[is_gpt2]}", values.count) for flag, keys in _SIZES.items()})
    flags.apply({"init-method-std": ("model.config.initializer_range", values.number, 0.02)})
    put("tie_word_embeddings", untied.but(lambda on: not on))
    put(
        "layer_norm_epsilon" if is_gpt2 else "rms_norm_eps",
        flags.take("norm-epsilon layernorm-epsilon", values.number, 1e-5),
    )
    put("attn_pdrop" if is_gpt2 else "attention_dropout", flags.take("attention-dropout", values.number, 0.1))
    hidden_dropout = flags.take("hidden-dropout", values.number, 0.1)
    put("vocab_size", _vocabulary(flags, draft))
    if is_gpt2:
        put("resid_pdrop", hidden_dropout)
        put("embd_pdrop", hidden_dropout)
        put("activation_function", flags.on("openai-gelu").but(lambda on: "gelu_new" if on else "gelu"))
        return
    if hidden_dropout and draft.get("model.family"):
        default = ", which is Megatron's default" * (hidden_dropout.origin.kind == "default")
        message = f"--hidden-dropout is {hidden_dropout.value:g}{default}, but the stock Llama has no such dropout"
        draft.unsettle("hidden_dropout", message, hidden_dropout.origin.place)
    _llama(flags, draft, no_bias)


def _llama(flags: Settings, draft: Draft, no_bias: Known) -> None:
    qkv_bias, qk_norm = flags.on("add-qkv-bias"), flags.on("qk-layernorm")
    kind = "qwen3" if qk_norm else "qwen2" if qkv_bias and no_bias else "llama"
    draft.derive("model.config.model_type", kind, "its biases and norms", qk_norm or qkv_bias)
    if kind == "llama":
        draft.put("model.config.attention_bias", no_bias.but(lambda on: not on))
        draft.put("model.config.mlp_bias", no_bias.but(lambda on: not on))
    if "qwen3_spec" in flags.peek("spec"):
        flags.drop("spec", "the stock Qwen3 has these layers")
    heads, width = (draft.values.get(f"model.config.{key}") for key in ("num_attention_heads", "hidden_size"))
    if flags.on("group-query-attention") or flags.has("num-key-value-heads"):
        flags.apply({"num-query-groups num-key-value-heads": ("model.config.num_key_value_heads", values.count, 1)})
    elif heads:
        draft.derive("model.config.num_key_value_heads", heads.value, "one per attention head", heads)
    flags.drop("num-query-groups", "--group-query-attention is not given")
    flags.apply(
        {
            "kv-channels": ("model.config.head_dim", values.count),
            "rotary-base": ("model.config.rope_theta", values.number, 1e4),
        }
    )
    if width and heads:
        draft.derive("model.config.head_dim", width.value // heads.value, "the width / the heads", width)
        draft.derive(
            "model.config.intermediate_size", int(8 * width.value / 3 / 64) * 64, "Megatron's rule for SwiGLU", width
        )


def _vocabulary(flags: Settings, draft: Draft) -> Known | None:
    key = "model.config.vocab_size"
    padded, words = (
        flags.take(name, values.count, key=key) for name in ("padded-vocab-size pad-vocab-size-to", "vocab-size")
    )
    if not words and flags.peek("tokenizer-type") in ("", "GPT2BPETokenizer") and flags.has("merge-file"):
        words = usual(_GPT2_WORDS)
    if padded or not words:
        if not padded and "model.source" not in draft.values:
            draft.unsettle(key, "the vocabulary's size is the tokenizer's, which the script does not state", None)
        return padded
    step = (flags.take("make-vocab-size-divisible-by", values.count, 128) or usual(128)).value * draft.get(
        "parallel.tp", 1
    )
    return derived(words.value + -words.value % step, f"{words.value} words, padded to a multiple of {step}", words)


def put_lora_targets(flags: Settings, draft: Draft) -> None:
    family, named = draft.get("model.family"), flags.take("lora-target-modules", values.words, key="lora.targets")
    if not (family and named):
        return
    stock = {name: row[family].split() for names, row in _LAYERS.items() for name in names.split() if family in row}
    if others := [name for name in named.value if name not in stock]:
        draft.unsettle("lora.targets", f"{others[0]} is no layer whose stock name is known", named.origin.place)
    else:
        draft.put("lora.targets", named.instead([layer for name in named.value for layer in stock[name]]))
        draft.say("note", "where upstream fuses layers, they share one adapter. Here each has its own", named)

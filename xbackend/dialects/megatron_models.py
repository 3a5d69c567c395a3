"""Translate Megatron's architecture flags into a transformers config, under the job's `model.config`.

For example, `--num-layers 32` becomes `num_hidden_layers = 32` for a Llama, and `n_layer = 32` for a GPT-2.
"""

import os
import re
from dataclasses import dataclass

from xbackend.dialects.draft import JobDraft, SourcedValue, derived_value, trainer_default
from xbackend.dialects.settings import Settings
from xbackend.dialects.values import as_float, as_lowercase, as_positive_int, as_words


@dataclass(frozen=True)
class _ConfigKeys:
    """The keys of a transformers config that correspond to Megatron's flags. `sizes` maps a flag to its key."""

    sizes: dict[str, str]
    norm_epsilon: str
    attention_dropout: str


_LLAMA_KEYS = _ConfigKeys(
    sizes={
        "num-layers": "num_hidden_layers",
        "hidden-size": "hidden_size",
        "num-attention-heads": "num_attention_heads",
        "ffn-hidden-size": "intermediate_size",
        "max-position-embeddings": "max_position_embeddings",
    },
    norm_epsilon="rms_norm_eps",
    attention_dropout="attention_dropout",
)
_GPT2_KEYS = _ConfigKeys(
    sizes={
        "num-layers": "n_layer",
        "hidden-size": "n_embd",
        "num-attention-heads": "n_head",
        "ffn-hidden-size": "n_inner",
        "max-position-embeddings": "n_positions",
    },
    norm_epsilon="layer_norm_epsilon",
    attention_dropout="attn_pdrop",
)
_GPT2_VOCABULARY_SIZE = 50257
_DEFAULT_VOCABULARY_MULTIPLE = 128
#: Megatron rounds the default width of a SwiGLU layer down to a multiple of this.
_SWIGLU_WIDTH_MULTIPLE = 64
#: A model's name in a program such as `pretrain_bert.py`.
_OTHER_MODEL = re.compile(r"(?<![a-z])(bert|t5|mamba|retro|vlm|vision|ict|glm)(?![a-z])")
#: Maps the aliases of each of Megatron's fused layers to the transformers layers that it contains, by model family.
_HF_LAYER_NAMES = {
    ("linear_qkv", "query_key_value", "proj_qkv"): {
        "llama": ["q_proj", "k_proj", "v_proj"],
        "gpt2": ["c_attn"],
        "cogvideox": ["to_q", "to_k", "to_v"],
    },
    ("linear_proj", "dense", "proj_out"): {"llama": ["o_proj"], "gpt2": ["attn.c_proj"], "cogvideox": ["to_out.0"]},
    ("linear_fc1", "dense_h_to_4h"): {"llama": ["gate_proj", "up_proj"], "gpt2": ["c_fc"]},
    ("linear_fc2", "dense_4h_to_h"): {"llama": ["down_proj"], "gpt2": ["mlp.c_proj"]},
}


@dataclass(frozen=True)
class _Architecture:
    """The flags that distinguish a Llama from a GPT-2. None stands for a flag whose value is unknown or invalid."""

    positions: SourcedValue | None
    norm: SourcedValue | None
    swiglu: SourcedValue
    no_bias: SourcedValue
    has_grouped_queries: bool

    @property
    def is_llama(self) -> bool:
        return self._uses(positions="rope", norm="rmsnorm") and bool(self.swiglu)

    @property
    def is_gpt2(self) -> bool:
        has_llama_features = self.swiglu or self.no_bias or self.has_grouped_queries
        return self._uses(positions="learned_absolute", norm="layernorm") and not has_llama_features

    def _uses(self, *, positions: str, norm: str) -> bool:
        return _value_as_text(self.positions) == positions and _value_as_text(self.norm) == norm

    def __str__(self) -> str:
        activation = "SwiGLU" if self.swiglu else "GELU"
        description = f"{_value_as_text(self.positions)} positions, {_value_as_text(self.norm)} and {activation}"
        if self.no_bias:
            description += ", without biases"
        return description


def _value_as_text(choice: SourcedValue | None) -> str | None:
    return None if choice is None else str(choice.value)


def read_language_model(flags: Settings, draft: JobDraft, program: str) -> None:
    """Set `model.family` and `model.config`. Any model that is not a GPT-2 is described with a Llama's config keys."""
    architecture = _read_architecture(flags)
    untied = flags.read_switch("untie-embeddings-and-output-weights")
    _put_family(flags, draft, architecture, program=program)

    keys = _GPT2_KEYS if architecture.is_gpt2 else _LLAMA_KEYS
    for flag, key in keys.sizes.items():
        flags.copy_to_job(flag, f"model.config.{key}", as_positive_int)
    flags.copy_to_job("init-method-std", "model.config.initializer_range", as_float, default=0.02)
    draft.put("model.config.tie_word_embeddings", untied.with_value(not untied))

    norm_epsilon = flags.read(("norm-epsilon", "layernorm-epsilon"), as_float, default=1e-5)
    draft.put(f"model.config.{keys.norm_epsilon}", norm_epsilon)
    attention_dropout = flags.read("attention-dropout", as_float, default=0.1)
    draft.put(f"model.config.{keys.attention_dropout}", attention_dropout)
    hidden_dropout = flags.read("hidden-dropout", as_float, default=0.1)
    draft.put("model.config.vocab_size", _read_vocabulary_size(flags, draft))

    if architecture.is_gpt2:
        _read_gpt2(flags, draft, hidden_dropout)
    else:
        _refuse_hidden_dropout(draft, hidden_dropout)
        _read_llama_variant(flags, draft, architecture.no_bias)
        _read_llama_sizes(flags, draft)


def _read_architecture(flags: Settings) -> _Architecture:
    flags.mark_no_effect("no-position-embedding", "--position-embedding-type determines the positions")
    uses_rope = flags.read_switch("use-rotary-position-embeddings")
    default_positions = "rope" if uses_rope else "learned_absolute"
    return _Architecture(
        positions=flags.read("position-embedding-type", as_lowercase, default=default_positions),
        norm=flags.read("normalization", as_lowercase, default="layernorm"),
        swiglu=flags.read_switch("swiglu"),
        no_bias=flags.read_switch("disable-bias-linear"),
        has_grouped_queries=flags.has("group-query-attention"),
    )


def _put_family(flags: Settings, draft: JobDraft, architecture: _Architecture, *, program: str) -> None:
    """Set `model.family` to `llama` or `gpt2`, or record an error that says why the model is neither."""
    other_model = _OTHER_MODEL.search(os.path.basename(program))
    if other_model:
        draft.add_error("model.family", f"the model is neither a Llama nor a GPT-2, but {other_model[1]}")
    elif not flags.has("num-layers") or flags.has("model-id", "init-from-hf-path"):
        draft.add_error("model.family", "the model is not described by Megatron's flags")
    elif architecture.is_gpt2 or architecture.is_llama:
        family = "gpt2" if architecture.is_gpt2 else "llama"
        draft.put_derived("model.family", family, "its positions, norms and activation", source=architecture.norm)
    else:
        draft.add_error("model.family", f"the model is neither a Llama nor a GPT-2: it has {architecture}")


def _read_gpt2(flags: Settings, draft: JobDraft, hidden_dropout: SourcedValue | None) -> None:
    draft.put("model.config.resid_pdrop", hidden_dropout)
    draft.put("model.config.embd_pdrop", hidden_dropout)

    openai_gelu = flags.read_switch("openai-gelu")
    activation = "gelu_new" if openai_gelu else "gelu"
    draft.put("model.config.activation_function", openai_gelu.with_value(activation))


def _refuse_hidden_dropout(draft: JobDraft, hidden_dropout: SourcedValue | None) -> None:
    """Record an error if a Llama has a nonzero `--hidden-dropout`, which transformers' Llama does not implement."""
    if not hidden_dropout or not draft.get("model.family"):
        return

    message = f"--hidden-dropout is {hidden_dropout.value:g}"
    if hidden_dropout.is_default:
        message += ", which is Megatron's default"
    message += ", but the stock Llama has no such dropout"
    draft.add_error("hidden_dropout", message, hidden_dropout.location)


def _read_llama_variant(flags: Settings, draft: JobDraft, no_bias: SourcedValue) -> None:
    """Tell Llama, Qwen2 and Qwen3 apart by their biases and by the norms on queries and keys."""
    qkv_bias = flags.read_switch("add-qkv-bias")
    qk_norm = flags.read_switch("qk-layernorm")
    if qk_norm:
        model_type = "qwen3"
    elif qkv_bias and no_bias:
        model_type = "qwen2"
    else:
        model_type = "llama"
    draft.put_derived("model.config.model_type", model_type, "its biases and norms", source=qk_norm or qkv_bias)

    if model_type == "llama":
        has_bias = no_bias.with_value(not no_bias)
        draft.put("model.config.attention_bias", has_bias)
        draft.put("model.config.mlp_bias", has_bias)
    if "qwen3_spec" in flags.peek_text("spec"):
        flags.mark_no_effect("spec", "the stock Qwen3 has these layers")


def _read_llama_sizes(flags: Settings, draft: JobDraft) -> None:
    """Read the sizes of attention and of the MLP, or derive them as Megatron does."""
    heads = draft.values.get("model.config.num_attention_heads")
    width = draft.values.get("model.config.hidden_size")

    if flags.read_switch("group-query-attention") or flags.has("num-key-value-heads"):
        flags.copy_to_job(
            ("num-query-groups", "num-key-value-heads"), "model.config.num_key_value_heads", as_positive_int, default=1
        )
    elif heads:
        draft.put_derived("model.config.num_key_value_heads", heads.value, "one per attention head", source=heads)
    flags.mark_no_effect("num-query-groups", "--group-query-attention is not given")

    flags.copy_to_job("kv-channels", "model.config.head_dim", as_positive_int)
    flags.copy_to_job("rotary-base", "model.config.rope_theta", as_float, default=1e4)

    if width and heads:
        draft.put_derived("model.config.head_dim", width.value // heads.value, "the width / the heads", source=width)
        mlp_width = int(8 * width.value / 3 / _SWIGLU_WIDTH_MULTIPLE) * _SWIGLU_WIDTH_MULTIPLE
        draft.put_derived("model.config.intermediate_size", mlp_width, "Megatron's rule for SwiGLU", source=width)


def _read_vocabulary_size(flags: Settings, draft: JobDraft) -> SourcedValue | None:
    """Return the number of rows in the embedding, or None if the script does not determine it.

    An explicit padded size wins. Otherwise `--vocab-size`, or the size of GPT-2's tokenizer, is rounded up as Megatron
    does, to a multiple of `--make-vocab-size-divisible-by` x tp. For example, 50257 becomes 50304 with tp 1.
    """
    key = "model.config.vocab_size"
    padded = flags.read(("padded-vocab-size", "pad-vocab-size-to"), as_positive_int, key=key)
    unpadded = flags.read("vocab-size", as_positive_int, key=key)
    if padded:
        return padded

    uses_gpt2_tokenizer = flags.peek_text("tokenizer-type") in ("", "GPT2BPETokenizer") and flags.has("merge-file")
    if not unpadded and uses_gpt2_tokenizer:
        unpadded = trainer_default(_GPT2_VOCABULARY_SIZE)
    if not unpadded:
        if "model.source" not in draft.values:
            draft.add_error(key, "the vocabulary's size is the tokenizer's, which the script does not state")
        return None

    stated_multiple = flags.read("make-vocab-size-divisible-by", as_positive_int)
    multiple_per_rank = stated_multiple.value if stated_multiple else _DEFAULT_VOCABULARY_MULTIPLE
    multiple = multiple_per_rank * draft.get("parallel.tp", 1)
    padding = -unpadded.value % multiple
    return derived_value(
        unpadded.value + padding, f"{unpadded.value} words, padded to a multiple of {multiple}", unpadded
    )


def read_lora_targets(flags: Settings, draft: JobDraft) -> None:
    """Translate `--lora-target-modules` from Megatron's fused layers to those of the transformers model."""
    family = draft.get("model.family")
    targets = flags.read("lora-target-modules", as_words, key="lora.targets")
    if not family or not targets:
        return

    hf_targets = []
    for target in targets.value:
        hf_layers = _find_hf_layers(target, family)
        if not hf_layers:
            draft.add_error(
                "lora.targets", f"{target} has no known counterpart in the transformers model", targets.location
            )
            return
        hf_targets += hf_layers

    draft.put("lora.targets", targets.with_value(hf_targets))
    draft.note("upstream's fused layers share one adapter, but in xbackend each layer has its own", targets.location)


def _find_hf_layers(megatron_layer: str, family: str) -> list[str]:
    """Return the transformers layers that correspond to one of Megatron's, or an empty list if they are not known."""
    for names, layers_by_family in _HF_LAYER_NAMES.items():
        if megatron_layer in names:
            return layers_by_family.get(family, [])
    return []

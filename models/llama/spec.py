"""The presets, sizes and config checks of Llama, Mistral and Qwen. This module does not import torch."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.spec.family import Config, ModelSizes

from ..causal_spec import TOY_VOCABULARY, CausalSpec
from ..config_values import require_multiple
from ..rope_config import ROPE_KEYS, resolve_rope_parameters
from .rope_checks import require_usable_rope
from .windows import FULL_ATTENTION, reconcile_window_settings

# transformers' default sizes. None means that the size follows from the others.
_LLAMA: dict[str, int | None] = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "head_dim": None,
    "max_position_embeddings": 2048,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}

#: The keys besides the sizes that all of these models have.
_SHARED_KEYS = ("hidden_act", "rms_norm_eps", "attention_dropout", "rope_parameters", "rope_theta", "rope_scaling")
_QWEN_KEYS = (*_SHARED_KEYS, "use_sliding_window", "sliding_window", "max_window_layers", "layer_types")
_KEPT_IN_TOY = ("model_type", "hidden_act", "attention_bias", "mlp_bias", "attention_dropout", "tie_word_embeddings")
_TOY_HEAD_DIM = 8

# The values of each model's published `config.json` that affect what it computes.
_LLAMA_3_1_8B: Config = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
_LLAMA_3_1_70B: Config = {
    **_LLAMA_3_1_8B,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
_QWEN3_8B: Config = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 151643,
    "eos_token_id": 151645,
}


class LlamaSpec(CausalSpec):
    """Validates the config of a model with Llama's layers, and reports the model's sizes."""

    name = "llama"
    separates_documents = True
    runtime = f"{__package__}.family:LlamaFamily"
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]] = {
        "llama": _LLAMA,
        "mistral": _MISTRAL,
        "ministral": _MISTRAL,
        "qwen2": _QWEN,
        "qwen3": _QWEN | {"head_dim": 128},
    }
    other_keys: ClassVar[Mapping[str, Collection[str]]] = {
        "llama": (*_SHARED_KEYS, "attention_bias", "mlp_bias", "pretraining_tp"),
        "mistral": (*_SHARED_KEYS, "sliding_window"),
        "ministral": (*_SHARED_KEYS, "sliding_window", "layer_types"),
        "qwen2": _QWEN_KEYS,
        "qwen3": (*_QWEN_KEYS, "attention_bias"),
    }
    model_types = tuple(default_sizes)
    dropout_keys = ("attention_dropout",)
    depth_and_width_keys = ("num_hidden_layers", "hidden_size")
    feed_forward_keys = ("intermediate_size",)
    ties_by_default = False
    presets: Mapping[str, Config] = {
        # transformers' defaults are this model's sizes.
        "llama-7b": {"model_type": "llama", "pad_token_id": 0},
        "llama-3.1-8b": _LLAMA_3_1_8B,
        "llama-3.1-70b": _LLAMA_3_1_70B,
        "qwen3-8b": _QWEN3_8B,
    }

    def read_config(self, stored: Config) -> Config:
        """Return a source's config as `AutoConfig` reads it.

        transformers' Mistral uses its sliding window in every layer. A Mistral config that has a window, but lists
        full-attention layers in `layer_types`, is therefore loaded as the model type `ministral`.
        """
        config = super().read_config(stored)
        lists_full_layers = FULL_ATTENTION in (config.get("layer_types") or ())
        if config.get("model_type") != "mistral" or not lists_full_layers:
            return config

        # An absent `sliding_window` means the default size, whereas None means no window.
        has_window = config.get("sliding_window", True)
        if has_window:
            return {**config, "model_type": "ministral"}
        return {key: value for key, value in config.items() if key != "layer_types"}

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, those of the sliding window too, and check the heads and the rotary embedding."""
        config = super().merge(base, overrides)
        config = reconcile_window_settings(config, overrides, layers=self.size(config, "num_hidden_layers"))

        width = self.size(config, "hidden_size")
        heads = self.size(config, "num_attention_heads")
        require_multiple("num_attention_heads", heads, "num_key_value_heads", self._count_kv_heads(config))
        # LlamaConfig requires this even if head_dim is given. Other models need it only to derive head_dim.
        states_head_dim = bool(self.size(config, "head_dim"))
        if config["model_type"] == "llama" or not states_head_dim:
            require_multiple("hidden_size", width, "num_attention_heads", heads)

        head_dim = self.size(config, "head_dim", derived=width // heads)
        if head_dim % 2:
            raise InputError(
                f"the model's heads are {head_dim} wide, but the width must be even, since rotary embeddings turn "
                "pairs of channels. Change model.config.head_dim, or hidden_size and num_attention_heads."
            )
        if any(key in overrides for key in ROPE_KEYS):
            require_usable_rope(resolve_rope_parameters(config), head_dim)
        return config

    def _count_kv_heads(self, config: Config) -> int:
        """Return the number of key/value heads. None in the config means as many as there are query heads."""
        heads = self.size(config, "num_attention_heads")
        return self.size(config, "num_key_value_heads", derived=heads)

    def sizes(self, config: Config) -> ModelSizes:
        heads = self.size(config, "num_attention_heads")
        head_dim = self.size(config, "head_dim", derived=self.size(config, "hidden_size") // heads)
        return ModelSizes(
            layers=self.size(config, "num_hidden_layers"),
            width=self.size(config, "hidden_size"),
            split_by_tp={
                "attention heads": heads,
                "key/value heads": self._count_kv_heads(config),
                "feed-forward units": self.size(config, "intermediate_size"),
            },
            vocabulary=self.size(config, "vocab_size"),
            positions=self.size(config, "max_position_embeddings"),
            positions_are_learned=False,
            row_parallel_inputs={
                "attention channels": heads * head_dim,
                "feed-forward units": self.size(config, "intermediate_size"),
            },
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """Return a tiny config with `heads` key/value heads. It has grouped-query attention if the model has."""
        config = {"model_type": self.name, **config}
        query_heads = heads
        if self._count_kv_heads(config) < self.size(config, "num_attention_heads"):
            query_heads = 2 * heads

        kept = {key: config[key] for key in _KEPT_IN_TOY if key in config}
        width = _TOY_HEAD_DIM * heads
        return kept | {
            "vocab_size": TOY_VOCABULARY,
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": query_heads,
            "num_key_value_heads": heads,
            "head_dim": _TOY_HEAD_DIM,
        }


SPEC = LlamaSpec()

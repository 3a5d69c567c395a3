"""GPT-2's presets, config keys and sizes. This module imports neither torch nor transformers."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError
from xbackend.job.nf4_source import QUANTIZED_SOURCE_ADVICE
from xbackend.spec.family import Config, ModelSizes

from ..causal_spec import TOY_VOCABULARY, CausalSpec
from ..config_values import require_multiple

#: The keys that change what the model computes, and none of its sizes.
_BEHAVIOUR_KEYS = (
    "activation_function",
    "resid_pdrop",
    "embd_pdrop",
    "attn_pdrop",
    "layer_norm_epsilon",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
    "reorder_and_upcast_attn",
)
_TOY_HEAD_DIM = 8


class Gpt2Spec(CausalSpec):
    """Validates a GPT-2 config, and reports the model's sizes."""

    name = "gpt2"
    separates_documents = True
    runtime = f"{__package__}.family:Gpt2Family"
    model_types = ("gpt2",)
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]] = {
        "gpt2": {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None}
    }
    other_keys: ClassVar[Mapping[str, Collection[str]]] = {"gpt2": (*_BEHAVIOUR_KEYS, "add_cross_attention")}
    aliases: ClassVar[Mapping[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    dropout_keys = ("resid_pdrop", "embd_pdrop", "attn_pdrop")
    depth_and_width_keys = ("n_layer", "n_embd")
    feed_forward_keys = ("n_inner",)
    presets: Mapping[str, Config] = {
        # The vocabulary is GPT-2's 50,257 rounded up to 128, as Megatron and PaddleNLP train it.
        "gpt2-medium": {"model_type": "gpt2", "vocab_size": 50304, "n_embd": 1024, "n_layer": 24, "n_head": 16}
    }

    def merge(self, base: Config, overrides: Config) -> Config:
        """Apply the overrides, and refuse heads that do not divide the width, or a model with cross-attention."""
        config = super().merge(base, overrides)
        require_multiple("n_embd", self.size(config, "n_embd"), "n_head", self.size(config, "n_head"))
        if config.get("add_cross_attention"):
            raise InputError("the model has cross-attention, which text alone cannot train. Use a plain GPT-2.")
        if base.get("quantization_config"):
            # bitsandbytes stores GPT-2's weights transposed.
            raise InputError(f"model.source is a quantized GPT-2, which cannot be read. {QUANTIZED_SOURCE_ADVICE}")
        return config

    def sizes(self, config: Config) -> ModelSizes:
        width = self.size(config, "n_embd")
        # `n_inner` is usually None, which transformers takes to mean four times the width.
        feed_forward_width = self.size(config, "n_inner", derived=4 * width)
        return ModelSizes(
            layers=self.size(config, "n_layer"),
            width=width,
            split_by_tp={
                "attention heads": self.size(config, "n_head"),
                "feed-forward units": feed_forward_width,
            },
            vocabulary=self.size(config, "vocab_size"),
            positions=self.size(config, "n_positions"),
            positions_are_learned=True,
            row_parallel_inputs={"attention channels": width, "feed-forward units": feed_forward_width},
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """Return a tiny config with the model's own activation, dropout, scaling and tying."""
        kept = {key: config[key] for key in (*_BEHAVIOUR_KEYS, "tie_word_embeddings") if key in config}
        return kept | {
            "vocab_size": TOY_VOCABULARY,
            "n_embd": _TOY_HEAD_DIM * heads,
            "n_layer": layers,
            "n_head": heads,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }


SPEC = Gpt2Spec()

"""The torch-free half of the family."""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.models.causal_spec import TOY_VOCABULARY, CausalSpec

from xbackend.spec.family import Config, ModelSizes

_SPLIT = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
_DROPOUT = ("attention_dropout", "residual_dropout", "embedding_dropout")


class Starcoder2Spec(CausalSpec):
    name = "starcoder2"
    runtime = "xb_acme.family:Starcoder2Family"
    model_types = ("starcoder2",)
    presets: Mapping[str, Config] = {"starcoder2-3b": {"model_type": "starcoder2"}}
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]] = {
        "starcoder2": {"vocab_size": 49152, "hidden_size": 3072, "num_hidden_layers": 30}
        | dict(zip(_SPLIT, (24, 2, 12288), strict=True), max_position_embeddings=4096)
    }
    other_keys: ClassVar[Mapping[str, Collection[str]]] = {
        "starcoder2": (*_DROPOUT, "hidden_act", "norm_epsilon", "rope_parameters", "sliding_window", "use_bias")
    }
    dropout_keys = _DROPOUT

    def sizes(self, config: Config) -> ModelSizes:
        return ModelSizes(
            layers=self.size(config, "num_hidden_layers"),
            width=self.size(config, "hidden_size"),
            split_by_tp={key: self.size(config, key) for key in _SPLIT},
            vocabulary=self.size(config, "vocab_size"),
            positions=self.size(config, "max_position_embeddings"),
        )

    def toy(self, config: Config, layers: int, heads: int) -> Config:
        sizes = dict(zip(_SPLIT, (heads, heads, 16 * heads), strict=True), hidden_size=8 * heads)
        return sizes | {"vocab_size": TOY_VOCABULARY, "num_hidden_layers": layers, "bos_token_id": 0, "eos_token_id": 0}


SPEC = Starcoder2Spec()

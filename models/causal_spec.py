"""What the specs of transformers' language models share: checking a config without loading transformers."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from xbackend.errors import InputError, suggest
from xbackend.job.stored import StoredTensor, have_same_values
from xbackend.spec.family import Config, ConfigChange, FamilySpec, without_login

from .config_values import require_activation, require_boolean, require_dropout, require_small_number
from .rope_config import ROPE_KEYS, effective_rope, with_rope_overrides

#: Keys that change nothing of what trained weights compute.
_INCIDENTAL_KEYS = (
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
)
COMMON_KEYS = ("model_type", "tie_word_embeddings", *_INCIDENTAL_KEYS)
#: Odd, so that every rehearsal with TP pads it.
TOY_VOCABULARY = 259
#: The last parts of the names that transformers' models give their token embedding.
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
#: The keys of `transformers.activations.ACT2CLS`, which cannot be imported without torch.
_ACTIVATIONS = (
    *("gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python", "gelu_python_tanh"),
    *("gelu_pytorch_tanh", "quick_gelu", "relu", "relu2", "relu6", "leaky_relu", "prelu", "silu", "swish"),
    *("hardswish", "laplace", "linear", "mish", "sigmoid", "sqrtsoftplus", "tanh", "xielu"),
)
#: Papers and Megatron name the gated feed-forward layer, where transformers names the activation inside it.
_ACTIVATION_OF_GATED_LAYER = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_BOOLEAN_KEYS = (
    *("tie_word_embeddings", "use_cache", "attention_bias", "mlp_bias", "add_cross_attention"),
    *("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn"),
)


class CausalSpec(FamilySpec):
    #: Per model type, transformers' defaults for the sizes. None means that it follows from the others.
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]]
    #: Per model type, the config's other keys.
    other_keys: ClassVar[Mapping[str, Collection[str]]]
    #: Second names that transformers accepts for a key.
    aliases: ClassVar[Mapping[str, str]] = {}
    dropout_keys: ClassVar[Collection[str]]
    #: Whether the head may be the embedding where a config does not say.
    ties_by_default: ClassVar[bool] = True

    def read_config(self, stored: Config) -> Config:
        if stored.get("is_causal") is False:
            raise InputError(
                "model.source has is_causal = false: its tokens see those that follow, so it cannot learn to predict "
                "them. Name a causal language model."
            )
        return stored

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """There the overrides were laid over the source as they were typed, and transformers chose among spellings."""
        return self.merge({**base, **overrides}, {})

    def merge(self, base: Config, overrides: Config) -> Config:
        base = self._without_aliases(without_login(base))
        for alias, key in self.aliases.items():
            if alias in overrides and overrides.get(key, overrides[alias]) != overrides[alias]:
                raise InputError(f"model.config.{alias} is another name for {key}, but their values differ. Keep one.")
        overrides = self._without_aliases(overrides)
        model_type = overrides.get("model_type", base.get("model_type", self.name))
        self._require_known_keys(model_type, base, overrides)
        if base.get("quantization_config"):
            raise InputError("model.source is quantized, and cannot be trained. Name the original model.")

        if self._has_rope(model_type) and any(key in overrides for key in ROPE_KEYS):
            base = with_rope_overrides(base, overrides)
            overrides = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
        config: dict[str, Any] = {"model_type": model_type, **base, **overrides}
        sizes = self.default_sizes[model_type]
        for key in sizes:
            value = config.get(key)
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from 1 up.")
        self._require_valid_overrides(overrides, vocabulary=self.size(config, "vocab_size"))
        return config

    def _require_valid_overrides(self, overrides: Config, vocabulary: int) -> None:
        """transformers takes these values as they come, and fails later or never."""
        for key, value in overrides.items():
            if key in self.dropout_keys:
                require_dropout(key, value)
            elif key in _BOOLEAN_KEYS:
                require_boolean(key, value)
            elif key in ("hidden_act", "activation_function"):
                _require_activation(key, value)
            elif key.endswith(("_eps", "_epsilon", "initializer_range")):
                require_small_number(key, value)
            elif key.endswith("_token_id") and value is not None:
                _require_token_ids(key, value, vocabulary)

    def config_warnings(self, config: Config) -> list[str]:
        warnings = self._ignored_theta_warnings(config)
        if config.get("initializer_range") == 0:
            warnings.append("model.config.initializer_range is 0: random weights start as zeros, and cannot learn")
        return warnings

    def _ignored_theta_warnings(self, config: Config) -> list[str]:
        parameters = config.get("rope_parameters")
        theta = parameters.get("rope_theta") if isinstance(parameters, Mapping) else None
        if theta is None or effective_rope(config).get("rope_theta") == theta:
            return []
        return [
            f"the source's config has rope_scaling beside rope_parameters, so transformers and this job ignore the "
            f"rope_theta = {theta} in the latter. To keep it, set model.config.rope_theta = {theta}"
        ]

    def _without_aliases(self, config: Config) -> dict[str, Any]:
        """Where a config has both names, transformers takes the value of the second one."""
        plain = {key: value for key, value in config.items() if key not in self.aliases}
        return plain | {key: config[alias] for alias, key in self.aliases.items() if alias in config}

    def _has_rope(self, model_type: str) -> bool:
        return "rope_parameters" in self.other_keys[model_type]

    def _require_known_keys(self, model_type: str, base: Config, overrides: Config) -> None:
        known = {*COMMON_KEYS, *self.default_sizes[model_type], *self.other_keys[model_type]}
        if self._has_rope(model_type):
            known.update(ROPE_KEYS)
        for key, value in overrides.items():
            if key in known:
                continue
            if key not in base:
                raise InputError(f"unknown key model.config.{key} for {model_type}. {suggest(key, known)}")
            if value != base[key]:
                hint = suggest(key, known)
                raise InputError(f"model.config.{key} is in the source's config, but a {model_type} ignores it. {hint}")

    def changes_by_weights(self, config: Config, tensors: Mapping[str, StoredTensor]) -> Mapping[str, ConfigChange]:
        if not config.get("tie_word_embeddings", self.ties_by_default):
            return {}
        head = _stored_as(tensors, ("lm_head.weight",))
        embedding = _stored_as(tensors, _EMBEDDINGS)
        if head is None or embedding is None or have_same_values(head, embedding):
            return {}
        return {"tie_word_embeddings": ConfigChange(False, f"its {head.key} differs from its {embedding.key}")}

    def with_layers(self, config: Config, layers: int) -> Config:
        return self.merge(config, {"num_hidden_layers": layers})

    def without_dropout(self, config: Config) -> Config:
        return {**config, **dict.fromkeys(self.dropout_keys, 0.0)}

    def identity(self, config: Config) -> Config:
        sizes, others = self.default_sizes[config["model_type"]], self.other_keys[config["model_type"]]
        keys = {*COMMON_KEYS, *sizes, *others} - {*_INCIDENTAL_KEYS, *self.dropout_keys}
        identity = {key: config.get(key, sizes.get(key)) for key in sorted(keys)}
        if self._has_rope(config["model_type"]):
            identity = {key: value for key, value in identity.items() if key not in ROPE_KEYS}
            identity["rope_parameters"] = effective_rope(config)
        return identity

    def base_identity(self, config: Config) -> Config:
        identity = dict(self.identity(config))
        if self._has_rope(config["model_type"]) and identity["rope_parameters"].get("rope_type") == "default":
            identity.pop("max_position_embeddings", None)  # Only a scaled rope reads it.
        return identity

    def size(self, config: Config, key: str, derived: int = 0) -> int:
        """A size as transformers will see it, which is `derived` if neither the config nor a default gives it."""
        return config.get(key, self.default_sizes[config["model_type"]].get(key)) or derived


def _require_activation(key: str, value: object) -> None:
    inner = _ACTIVATION_OF_GATED_LAYER.get(str(value).lower())
    if key == "hidden_act" and inner is not None:
        raise InputError(
            f"model.config.{key} is {value!r}, which names a whole layer. The model's feed-forward layers are "
            f'gated already, so use "{inner}".'
        )
    require_activation(key, value, _ACTIVATIONS)


def _require_token_ids(key: str, value: object, vocabulary: int) -> None:
    """Require a token of the vocabulary. Only the end of a text may have a list of them."""
    tokens = [value]
    if key == "eos_token_id" and isinstance(value, list):
        tokens = value
    for token in tokens:
        if type(token) is not int:
            raise InputError(f"model.config.{key} is {value!r}, but must be a token's number.")
        if not -vocabulary <= token < vocabulary:
            raise InputError(f"model.config.{key} is {value!r}, but the model has only {vocabulary} tokens.")


def _stored_as(tensors: Mapping[str, StoredTensor], endings: tuple[str, ...]) -> StoredTensor | None:
    """The least nested tensor whose name has one of `endings` as its last parts."""
    names = [name for name in tensors if any(f".{name}".endswith(f".{ending}") for ending in endings)]
    return tensors[min(names, key=len)] if names else None


def require_multiple(config_key: str, value: int, of_key: str, of: int) -> None:
    if value % of:
        raise InputError(f"the model's {config_key}, {value}, must be a multiple of its {of_key}, {of}. Set both.")

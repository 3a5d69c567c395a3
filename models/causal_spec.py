"""The base class for the specs of transformers' language models.

A *spec* is the half of a model family that needs neither torch nor transformers, so that a job can be validated
quickly. Its main work is `merge`, which combines two configs:

- `base` is the config of the job's `model.source`: a pretrained model's config.json, or a built-in preset.
- `overrides` is the job's `model.config` table.

"Rope" is the rotary position embedding. A *rehearsal* is a trial run of a job with a tiny version of its model.
"""

from collections.abc import Collection, Mapping
from typing import ClassVar

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.job.stored import StoredTensor, have_same_values
from xbackend.spec.family import Config, ConfigChange, FamilySpec, without_login

from .config_values import require_activation, require_boolean, require_count, require_dropout, require_small_number
from .rope_config import ROPE_KEYS, effective_rope, ignored_rope_theta, with_rope_overrides

#: Keys that do not affect what a trained model computes.
_INCIDENTAL_KEYS = (
    *("architectures", "dtype", "torch_dtype", "transformers_version", "use_cache"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "initializer_range"),
)
#: The keys that every model type has.
COMMON_KEYS = ("model_type", "tie_word_embeddings", *_INCIDENTAL_KEYS)
#: The vocabulary of a rehearsal's model. It is odd, so that every rehearsal with tensor parallelism pads it.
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
    """The base of a language family's spec. A subclass lists its config's keys, and this class checks and merges."""

    #: Per model type, transformers' default for each size. None means that the size follows from the others.
    default_sizes: ClassVar[Mapping[str, Mapping[str, int | None]]]
    #: Per model type, the config's keys that are neither sizes nor `COMMON_KEYS`.
    other_keys: ClassVar[Mapping[str, Collection[str]]]
    #: The second names that transformers accepts, each with the key that it stands for.
    aliases: ClassVar[Mapping[str, str]] = {}
    #: The keys that hold a dropout probability.
    dropout_keys: ClassVar[Collection[str]]
    #: Whether the head is tied to the embedding where a config does not say.
    ties_by_default: ClassVar[bool] = True

    def read_config(self, stored: Config) -> Config:
        """Return a source's config as it is. Raises InputError if the model attends in both directions."""
        if stored.get("is_causal") is False:
            raise InputError(
                "model.source has is_causal = false: its tokens see those that follow, so it cannot learn to predict "
                "them. Name a causal language model."
            )
        return stored

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """Merge as for a run that began with checkpoint format 1, so that such a run resumes with the same model.

        That format used a plain dictionary update. The overrides are not validated, and aliases or rope keys in them do
        not take precedence over another spelling in `base`.
        """
        return self.merge({**base, **overrides}, {})

    def merge(self, base: Config, overrides: Config) -> Config:
        """Return the source's config `base` with the job's overrides applied.

        Aliases are renamed to their canonical keys. If the job overrides any rope key, all rope settings are folded
        into one `rope_parameters` table. Raises InputError for a quantized source, and for an override that
        transformers would ignore, or would fail on only later.
        """
        self._require_agreeing_aliases(overrides)
        base = self._without_aliases(without_login(base))
        overrides = self._without_aliases(overrides)

        layered = {"model_type": self.name, **base, **overrides}
        model_type: str = layered["model_type"]
        self._require_known_keys(model_type, base, overrides)
        if base.get("quantization_config"):
            raise InputError("model.source is quantized, and cannot be trained. Name the original model.")

        if self._has_rope(model_type) and any(key in overrides for key in ROPE_KEYS):
            base = with_rope_overrides(base, overrides)
            overrides = {key: value for key, value in overrides.items() if key not in ROPE_KEYS}
        config = {"model_type": model_type, **base, **overrides}

        for key in self.default_sizes[model_type]:
            if config.get(key) is not None:
                require_count(key, config[key])
        self._require_valid_overrides(overrides, vocabulary=self.size(config, "vocab_size"))
        return config

    def _require_agreeing_aliases(self, overrides: Config) -> None:
        """Raise InputError if the job sets both a key and its alias, to different values."""
        for alias, key in self.aliases.items():
            if alias in overrides and key in overrides and overrides[alias] != overrides[key]:
                raise InputError(f"model.config.{alias} is another name for {key}, but their values differ. Keep one.")

    def _without_aliases(self, config: Config) -> DocumentTable:
        """Rename each alias to its key. Where a config has both names, transformers takes the alias's value."""
        renamed = {key: value for key, value in config.items() if key not in self.aliases}
        for alias, key in self.aliases.items():
            if alias in config:
                renamed[key] = config[alias]
        return renamed

    def _has_rope(self, model_type: str) -> bool:
        return "rope_parameters" in self.other_keys[model_type]

    def _known_keys(self, model_type: str) -> set[str]:
        """Return every config key that a model of this type reads."""
        return {*COMMON_KEYS, *self.default_sizes[model_type], *self.other_keys[model_type]}

    def _require_known_keys(self, model_type: str, base: Config, overrides: Config) -> None:
        """Refuse an override of a key that the model does not read, unless it only repeats the source's value."""
        known = self._known_keys(model_type)
        if self._has_rope(model_type):
            known.update(ROPE_KEYS)

        for key, value in overrides.items():
            if key in known:
                continue
            hint = suggest(key, known)
            if key not in base:
                raise InputError(f"unknown key model.config.{key} for {model_type}. {hint}")
            if value != base[key]:
                raise InputError(f"model.config.{key} is in the source's config, but a {model_type} ignores it. {hint}")

    def _require_valid_overrides(self, overrides: Config, vocabulary: int) -> None:
        """Raise InputError for a bad dropout, flag, activation, epsilon or token id among the overrides."""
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
        """Warn of a rotary base that transformers ignores, and of random weights that would all be zero."""
        warnings = []
        theta = ignored_rope_theta(config)
        if theta is not None:
            warnings.append(
                "the source's config has rope_scaling beside rope_parameters, so transformers and this job ignore the "
                f"rope_theta = {theta} in the latter. To keep it, set model.config.rope_theta = {theta}"
            )
        if config.get("initializer_range") == 0:
            warnings.append("model.config.initializer_range is 0: random weights start as zeros, and cannot learn")
        return warnings

    def changes_by_weights(self, config: Config, tensors: Mapping[str, StoredTensor]) -> Mapping[str, ConfigChange]:
        """Untie a head that is stored with other values than the embedding, as `from_pretrained` does.

        `tensors` describes the pretrained weights. The result maps each config key that must change to its new value
        and the reason, and is empty if the config fits the weights.
        """
        if not config.get("tie_word_embeddings", self.ties_by_default):
            return {}
        head = _find_tensor(tensors, suffixes=("lm_head.weight",))
        embedding = _find_tensor(tensors, suffixes=_EMBEDDINGS)
        if head is None or embedding is None or have_same_values(head, embedding):
            return {}
        reason = f"its {head.key} differs from its {embedding.key}"
        return {"tie_word_embeddings": ConfigChange(value=False, reason=reason)}

    def with_layers(self, config: Config, layers: int) -> Config:
        return self.merge(config, {"num_hidden_layers": layers})

    def without_dropout(self, config: Config) -> Config:
        return {**config, **dict.fromkeys(self.dropout_keys, 0.0)}

    def identity(self, config: Config) -> Config:
        """Return the part of the config that must stay the same for a run to resume.

        That is every key that affects what the model computes, except dropout. Default sizes are filled in and the rope
        is normalized, so that two spellings of the same settings compare equal.
        """
        model_type = config["model_type"]
        default_sizes = self.default_sizes[model_type]
        keys = self._known_keys(model_type).difference(_INCIDENTAL_KEYS, self.dropout_keys)
        if self._has_rope(model_type):
            keys.difference_update(ROPE_KEYS)

        identity = {key: config.get(key, default_sizes.get(key)) for key in sorted(keys)}
        if self._has_rope(model_type):
            identity["rope_parameters"] = effective_rope(config)
        return identity

    def base_identity(self, config: Config) -> Config:
        """Return the part of `identity` that a LoRA adapter depends on.

        The context length is left out for a model with unscaled rope, because it does not affect the results there.
        """
        identity = dict(self.identity(config))
        if self._has_rope(config["model_type"]) and identity["rope_parameters"].get("rope_type") == "default":
            identity.pop("max_position_embeddings", None)
        return identity

    def size(self, config: Config, key: str, derived: int = 0) -> int:
        """Return the size `key` from the config, or transformers' default if the key is absent.

        If that value is None, transformers computes the size from others. The caller passes that result as `derived`.
        Without it, the result is 0 for "not stated".
        """
        default = self.default_sizes[config["model_type"]].get(key)
        return config.get(key, default) or derived


def _require_activation(key: str, value: object) -> None:
    """Raise InputError unless `value` names an activation of transformers. A name such as "swiglu" gets a hint."""
    inner = _ACTIVATION_OF_GATED_LAYER.get(str(value).lower())
    if key == "hidden_act" and inner is not None:
        raise InputError(
            f"model.config.{key} is {value!r}, which names a whole layer. In a model like Llama the feed-forward "
            f'layers are gated already, so use "{inner}".'
        )
    require_activation(key, value, _ACTIVATIONS)


def _require_token_ids(key: str, value: object, vocabulary: int) -> None:
    """Raise InputError unless `value` is a token id within the vocabulary. Only `eos_token_id` may be a list."""
    tokens = [value]
    if key == "eos_token_id" and isinstance(value, list):
        tokens = value
    for token in tokens:
        if type(token) is not int:
            raise InputError(f"model.config.{key} is {value!r}, but must be a token's number.")
        if not -vocabulary <= token < vocabulary:
            raise InputError(f"model.config.{key} is {value!r}, but the model has only {vocabulary} tokens.")


def _find_tensor(tensors: Mapping[str, StoredTensor], suffixes: tuple[str, ...]) -> StoredTensor | None:
    """Return the tensor with the shortest name that ends in one of `suffixes`, or None if there is none.

    Only whole dotted parts match: "wte.weight" matches "transformer.wte.weight", but not "my_wte.weight".
    """
    dotted_suffixes = tuple(f".{suffix}" for suffix in suffixes)
    names = [name for name in tensors if f".{name}".endswith(dotted_suffixes)]
    if not names:
        return None
    return tensors[min(names, key=len)]


def require_multiple(config_key: str, value: int, of_key: str, of: int) -> None:
    """Raise InputError unless the size `config_key` is a multiple of the size `of_key`."""
    if value % of:
        raise InputError(f"the model's {config_key}, {value}, must be a multiple of its {of_key}, {of}. Set both.")

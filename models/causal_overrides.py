"""Validates the values in a language model's `model.config` table, other than its sizes and its rotary settings."""

from collections.abc import Collection

from xbackend.errors import InputError
from xbackend.spec.family import Config

from .config_values import require_activation, require_boolean, require_dropout, require_small_number

#: The keys of `transformers.activations.ACT2CLS`, which cannot be imported without torch.
_ACTIVATIONS = (
    "gelu",
    "gelu_10",
    "gelu_accurate",
    "gelu_fast",
    "gelu_new",
    "gelu_python",
    "gelu_python_tanh",
    "gelu_pytorch_tanh",
    "quick_gelu",
    "relu",
    "relu2",
    "relu6",
    "leaky_relu",
    "prelu",
    "silu",
    "swish",
    "hardswish",
    "laplace",
    "linear",
    "mish",
    "sigmoid",
    "sqrtsoftplus",
    "tanh",
    "xielu",
)
#: Papers and Megatron name the gated feed-forward layer, whereas transformers names the activation inside it.
_ACTIVATION_OF_GATED_LAYER = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_BOOLEAN_KEYS = (
    "tie_word_embeddings",
    "use_cache",
    "attention_bias",
    "mlp_bias",
    "add_cross_attention",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
    "reorder_and_upcast_attn",
)


def require_valid_overrides(overrides: Config, *, dropout_keys: Collection[str], vocabulary: int) -> None:
    """Raise InputError for a bad dropout probability, flag, activation, epsilon or token id. Other keys are skipped."""
    for key, value in overrides.items():
        if key in dropout_keys:
            require_dropout(key, value)
        elif key in _BOOLEAN_KEYS:
            require_boolean(key, value)
        elif key in ("hidden_act", "activation_function"):
            _require_activation(key, value)
        elif key.endswith(("_eps", "_epsilon", "initializer_range")):
            require_small_number(key, value)
        elif key.endswith("_token_id") and value is not None:
            _require_token_ids(key, value, vocabulary)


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
            raise InputError(f"model.config.{key} is {value!r}, but must be a token's number in the vocabulary.")
        if not -vocabulary <= token < vocabulary:
            raise InputError(f"model.config.{key} is {value!r}, but the model has only {vocabulary} tokens.")

"""Which of PEFT's settings leave an adapter a plain LoRA. A setting that is not listed here must be switched off."""

import json
from collections.abc import Mapping

#: Settings that we read.
_READ = ("r", "lora_alpha", "use_rslora")
#: Settings that choose the layers, which the tensors' names settle too. Trained biases show as tensors.
_LAYER_CHOICES = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias")
#: Settings that change nothing of what a loaded adapter computes.
_INCIDENTAL = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config"),
    # These take effect only together with a setting or a tensor that is refused.
    *("megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("eva_config", "loftq_config", "corda_config", "lora_ga_config", "astra_config"),
)
#: Settings that are allowed at some values. PiSSA and the other initialisations also rewrite the base's weights.
_ALLOWED_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}


def unknown_settings(config: Mapping[str, object]) -> list[str]:
    """The settings under which the same tensors may compute something else, each as `key = value`."""
    found = []
    for key, value in config.items():
        if key in (*_READ, *_LAYER_CHOICES, *_INCIDENTAL):
            continue
        if key in _ALLOWED_VALUES:
            is_allowed = value in _ALLOWED_VALUES[key]
        else:
            is_allowed = value is None or value is False or value in ([], {})
        if not is_allowed:
            found.append(f"{key} = {json.dumps(value)}")
    return found

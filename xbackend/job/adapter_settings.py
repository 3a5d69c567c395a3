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
    """Return, as `key = value`, the settings under which the same tensors may compute something else."""
    unknown = []
    for key, value in config.items():
        if not _is_plain_lora_setting(key, value):
            unknown.append(f"{key} = {json.dumps(value)}")
    return unknown


def _is_plain_lora_setting(key: str, value: object) -> bool:
    if key in _READ or key in _LAYER_CHOICES or key in _INCIDENTAL:
        return True
    if key in _ALLOWED_VALUES:
        return value in _ALLOWED_VALUES[key]
    # Any other setting must be switched off. The number 0 is a value, though it equals False.
    return value is None or value is False or value in ([], {})

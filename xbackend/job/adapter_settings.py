"""Check that a PEFT adapter config describes a plain LoRA, which adds `scale * B @ A` to each adapted weight.

PEFT has many variants, such as DoRA, that use similar tensors but compute something else. `job.lora` calls this module
to reject them. The check is an allowlist: a setting that is not listed here must be switched off.
"""

import json
from collections.abc import Mapping

#: Settings that xbackend reads and applies.
_APPLIED_SETTINGS = ("r", "lora_alpha", "use_rslora", "modules_to_save", "ensure_weight_tying", "target_parameters")
#: Settings that select the adapted layers. They can be ignored, because the tensor names show the same selection, and a
#: trained bias appears as an extra tensor.
_LAYER_SELECTION_SETTINGS = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias")
#: Settings that do not affect what a loaded adapter computes.
_HARMLESS_SETTINGS = (
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "fan_in_fan_out", "runtime_config"),
    # These take effect only together with a setting or a tensor that is refused.
    *("megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "lora_ga_config", "astra_config"),
)
#: Settings that are allowed only with these values. Other initializations, such as PiSSA, also modify the weights of
#: the base model.
_ALLOWED_VALUES: Mapping[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}


def find_unsupported_peft_settings(config: Mapping[str, object]) -> list[str]:
    """Return the unsupported settings of a PEFT config, each as `key = value`.

    For example, `{"r": 8, "use_dora": True}` gives `["use_dora = true"]`.
    """
    return [f"{key} = {json.dumps(value)}" for key, value in config.items() if not _is_plain_lora_setting(key, value)]


def _is_plain_lora_setting(key: str, value: object) -> bool:
    if key in _APPLIED_SETTINGS or key in _LAYER_SELECTION_SETTINGS or key in _HARMLESS_SETTINGS:
        return True
    if key in _ALLOWED_VALUES:
        return value in _ALLOWED_VALUES[key]
    # Any other setting must be switched off. The number 0 is a value, though it equals False.
    return value is None or value is False or value in ([], {})

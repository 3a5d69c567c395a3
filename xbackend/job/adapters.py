"""Read the tensor names, config and metadata of a LoRA adapter's safetensors file, without loading its tensors.

PEFT, diffusers and ComfyUI each store an adapter in their own format, which is called a "form" here. The "upstream
name" of a layer is its name in the stock transformers or diffusers model. The "base" is the model that the adapter was
trained on. Throughout, the argument `weights` is the path of the adapter's safetensors file.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json
from xbackend.job.stored import StoredTensor, metadata_of, tensors_in
from xbackend.spec.family import ModelSizes

#: The name suffixes of a layer's two low-rank matrices, A and B.
LORA_MATRIX_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
PEFT_CONFIG = "adapter_config.json"

# The entries of an adapter's safetensors metadata. Each holds a JSON object.
#: diffusers keeps PEFT's config here.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
#: `xb export` writes this entry to map each layer that the form renames back to its upstream name.
UPSTREAM_NAMES = "upstream_names"
#: `xb export` writes this entry if it has multiplied the LoRA scale into the tensors. See `folded_scale`.
FOLDED_SCALE = "folded_scale"
#: `xb export` writes this entry with the `model.config` overrides that the base model was built with.
BASE_OVERRIDES = "base_overrides"


@dataclass(frozen=True)
class AdapterForm:
    """How one library stores an adapter."""

    #: The usual name of the safetensors file.
    file: str
    #: The prefix that this library puts before the upstream name of each tensor.
    prefix: str


FORMS = {
    "peft": AdapterForm("adapter_model.safetensors", "base_model.model."),
    "diffusers": AdapterForm("pytorch_lora_weights.safetensors", "transformer."),
    "comfyui": AdapterForm("comfyui_lora.safetensors", "diffusion_model."),
}
_TENSOR_SUFFIX = re.compile(r"\.(lora_[AB]\.weight|alpha)$")


def adapter_tensors(weights: Path) -> dict[str, StoredTensor]:
    """Return the adapter's tensors, keyed by upstream name, whichever form the file has.

    For example, PEFT's `base_model.model.lm_head.lora_A.weight` is returned as `lm_head.lora_A.weight`.
    """
    upstream_layers = _metadata_entry(weights, UPSTREAM_NAMES)

    tensors = {}
    for name, tensor in tensors_in(weights).items():
        layer = _TENSOR_SUFFIX.sub("", name)
        suffix = name.removeprefix(layer)
        upstream_layer = str(upstream_layers.get(layer, layer))
        tensors[_without_form_prefix(upstream_layer) + suffix] = tensor
    return tensors


def _without_form_prefix(layer: str) -> str:
    for form in FORMS.values():
        if layer.startswith(form.prefix):
            return layer.removeprefix(form.prefix)
    return layer


def _metadata_entry(weights: Path, key: str) -> DocumentTable:
    """Return the JSON object in one entry of the file's metadata. A missing entry counts as empty."""
    text = metadata_of(weights).get(key, "{}")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{weights}: its {key} is damaged. Download or copy it again.")
    return content


def base_model_name(weights: Path) -> str:
    """Return the name of the adapter's base model, for a message."""
    base = metadata_of(weights).get("base_model")
    if not base:
        base = peft_config(weights).get("base_model_name_or_path")
    return base or "a model that it does not name"


def require_fitting_base(weights: Path, source: str, sizes: ModelSizes) -> None:
    """Raise InputError if the adapter's metadata records a base with a different width or depth than the job's model.

    `source` names the job's model in the message, and `sizes` are its dimensions. An adapter without this metadata
    passes. Its tensor shapes are checked later, when they are loaded.
    """
    metadata = metadata_of(weights)
    width = metadata.get("base_width", str(sizes.width))
    depth = metadata.get("base_depth", str(sizes.layers))
    if width != str(sizes.width) or depth != str(sizes.layers):
        raise InputError(
            f"lora.adapter: {weights} was made for {base_model_name(weights)} (width {width}, depth {depth}), "
            f"but the job's model is {source} (width {sizes.width}, depth {sizes.layers})."
        )


def peft_config(weights: Path, any_name: bool = True) -> DocumentTable:
    """Return the adapter's PEFT config, or an empty dict if it has none.

    The config is looked up in this order:

    1. In the safetensors metadata, where diffusers stores it.
    2. In `adapter_config.json` in the same folder, if the file has PEFT's usual name.
    3. With `any_name`, in that same file if the tensors have PEFT's prefix. This finds the config of a renamed file.
    """
    pipeline_config = _metadata_entry(weights, DIFFUSERS_CONFIG)
    if pipeline_config:
        return _transformer_settings(pipeline_config)

    config_file = weights.parent / PEFT_CONFIG
    if weights.name == FORMS["peft"].file:
        return read_json(config_file)
    if any_name and config_file.is_file() and is_saved_by_peft(weights):
        return read_json(config_file)
    return {}


def _transformer_settings(pipeline_config: DocumentTable) -> DocumentTable:
    """Extract the transformer's settings from a diffusers config, whose keys are prefixed with a component name.

    For example, `{"transformer.r": 8, "text_encoder.r": 4}` gives `{"r": 8}`.
    """
    settings = {}
    for dotted_key, value in pipeline_config.items():
        key = dotted_key.removeprefix(FORMS["diffusers"].prefix)
        if "." not in key:
            settings[key] = value
    return settings


def is_saved_by_peft(weights: Path) -> bool:
    """Return whether the file's tensors have the names that PEFT gives them."""
    return any(name.startswith(FORMS["peft"].prefix) for name in tensors_in(weights))


def folded_scale(weights: Path) -> DocumentTable:
    """Return the record that an export wrote when it multiplied the LoRA scale into the tensors, or an empty dict.

    The record has the `lora_alpha` and `use_rslora` of the run. Under each of `LORA_MATRIX_SUFFIXES` it has the factor
    by which the tensors with that suffix were multiplied.
    """
    return _metadata_entry(weights, FOLDED_SCALE)


def base_overrides(weights: Path) -> DocumentTable:
    """Return the `model.config` overrides that the adapter's base was built with, or an empty dict if none."""
    return _metadata_entry(weights, BASE_OVERRIDES)

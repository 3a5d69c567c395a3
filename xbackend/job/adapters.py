"""Read the tensor names, config and metadata of a LoRA adapter's safetensors file, without loading its tensors.

PEFT, diffusers and ComfyUI each store an adapter in their own format. All three are supported.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json
from xbackend.job.stored import StoredTensor, read_metadata, read_tensor_headers
from xbackend.spec.family import ModelSizes

#: The name suffixes of a layer's two low-rank matrices, A and B.
LORA_MATRIX_SUFFIXES = (".lora_A.weight", ".lora_B.weight")
PEFT_CONFIG = "adapter_config.json"

# The entries of an adapter's safetensors metadata. Each holds a JSON object.
#: diffusers keeps PEFT's config here.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
#: `xb export` writes this entry to map each renamed layer back to its name in the transformers or diffusers model.
UPSTREAM_NAMES = "upstream_names"
#: `xb export` writes this entry if it has multiplied the LoRA scale into the tensors. See `read_folded_scale`.
FOLDED_SCALE = "folded_scale"
#: `xb export` writes this entry with the `model.config` overrides that the base model was built with.
BASE_OVERRIDES = "base_overrides"


@dataclass(frozen=True)
class AdapterFormat:
    """How one library stores an adapter."""

    #: The usual name of the safetensors file.
    file: str
    #: The prefix that this library adds to the name of each tensor.
    prefix: str


ADAPTER_FORMATS = {
    "peft": AdapterFormat("adapter_model.safetensors", "base_model.model."),
    "diffusers": AdapterFormat("pytorch_lora_weights.safetensors", "transformer."),
    "comfyui": AdapterFormat("comfyui_lora.safetensors", "diffusion_model."),
}
#: Matches what follows the layer's name in a tensor name: `.lora_A.weight`, `.lora_B.weight` or `.alpha`.
_TENSOR_SUFFIX = re.compile(r"\.(lora_[AB]\.weight|alpha)$")


def read_adapter_tensors(adapter_file: Path) -> dict[str, StoredTensor]:
    """Return the adapter's tensors, keyed by their names in the transformers or diffusers model.

    For example, PEFT's `base_model.model.lm_head.lora_A.weight` is returned as `lm_head.lora_A.weight`.
    """
    upstream_layers = _read_metadata_object(adapter_file, UPSTREAM_NAMES)

    tensors = {}
    for name, tensor in read_tensor_headers(adapter_file).items():
        layer = _TENSOR_SUFFIX.sub("", name)
        suffix = name.removeprefix(layer)
        upstream_layer = str(upstream_layers.get(layer, layer))
        tensors[strip_format_prefix(upstream_layer) + suffix] = tensor
    return tensors


def strip_format_prefix(layer: str) -> str:
    """Return a layer's name in an adapter's file without the prefix of the file's format."""
    for adapter_format in ADAPTER_FORMATS.values():
        if layer.startswith(adapter_format.prefix):
            return layer.removeprefix(adapter_format.prefix)
    return layer


def _read_metadata_object(adapter_file: Path, key: str) -> DocumentTable:
    """Return the JSON object in one entry of the file's metadata. A missing entry counts as empty."""
    text = read_metadata(adapter_file).get(key, "{}")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{adapter_file}: its {key} is damaged. Download or copy it again.")
    return content


def base_model_name(adapter_file: Path) -> str:
    """Return the name of the adapter's base model, for a message."""
    base = read_metadata(adapter_file).get("base_model")
    if not base:
        base = read_peft_config(adapter_file).get("base_model_name_or_path")
    return base or "an unknown base model"


def require_matching_base_model(adapter_file: Path, source: str, sizes: ModelSizes) -> None:
    """Raise InputError if the adapter was trained on a model with a different width or depth than the job's model.

    `source` names the job's model in the message, and `sizes` are its dimensions. The check uses the adapter's
    metadata, so an adapter without any passes. Its tensor shapes are checked later, when they are loaded.
    """
    metadata = read_metadata(adapter_file)
    width = metadata.get("base_width", str(sizes.width))
    depth = metadata.get("base_depth", str(sizes.layers))
    if width != str(sizes.width) or depth != str(sizes.layers):
        raise InputError(
            f"lora.adapter: {adapter_file} was made for {base_model_name(adapter_file)} "
            f"(width {width}, depth {depth}), but the job's model is {source} "
            f"(width {sizes.width}, depth {sizes.layers})."
        )


def read_peft_config(adapter_file: Path, *, allow_renamed_file: bool = True) -> DocumentTable:
    """Return the adapter's PEFT config, or an empty dict if it has none.

    The config is looked up in this order:

    1. In the safetensors metadata, where diffusers stores it.
    2. In `adapter_config.json` in the same folder, if the file has PEFT's usual name.
    3. With `allow_renamed_file`, in that same file whatever the adapter is called, if its tensors have PEFT's prefix.
    """
    pipeline_config = _read_metadata_object(adapter_file, DIFFUSERS_CONFIG)
    if pipeline_config:
        return _transformer_settings(pipeline_config)

    config_file = adapter_file.parent / PEFT_CONFIG
    if adapter_file.name == ADAPTER_FORMATS["peft"].file:
        return read_json(config_file)
    if allow_renamed_file and config_file.is_file() and is_saved_by_peft(adapter_file):
        return read_json(config_file)
    return {}


def _transformer_settings(pipeline_config: DocumentTable) -> DocumentTable:
    """Extract the transformer's settings from a diffusers config, whose keys are prefixed with a component name.

    For example, `{"transformer.r": 8, "text_encoder.r": 4}` gives `{"r": 8}`.
    """
    settings = {}
    for dotted_key, value in pipeline_config.items():
        key = dotted_key.removeprefix(ADAPTER_FORMATS["diffusers"].prefix)
        if "." not in key:
            settings[key] = value
    return settings


def is_saved_by_peft(adapter_file: Path) -> bool:
    """Return whether the file's tensors have the names that PEFT gives them."""
    return any(name.startswith(ADAPTER_FORMATS["peft"].prefix) for name in read_tensor_headers(adapter_file))


def read_folded_scale(adapter_file: Path) -> DocumentTable:
    """Return the record that an export wrote when it multiplied the LoRA scale into the tensors, or an empty dict.

    The record has the `lora_alpha` and `use_rslora` of the run. Under each of `LORA_MATRIX_SUFFIXES` it has the factor
    by which the tensors with that suffix were multiplied.
    """
    return _read_metadata_object(adapter_file, FOLDED_SCALE)


def read_base_overrides(adapter_file: Path) -> DocumentTable:
    """Return the `model.config` overrides that the adapter's base model was built with, which may be empty."""
    return _read_metadata_object(adapter_file, BASE_OVERRIDES)

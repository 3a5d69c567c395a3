"""An adapter's file, in each of its forms: its tensors' names, its config and its base."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import read_json
from xbackend.job.stored import StoredTensor, metadata_of, tensors_in
from xbackend.spec.family import ModelSizes

#: How the names of a layer's two low-rank matrices end.
LORA_MATRIX_ENDINGS = (".lora_A.weight", ".lora_B.weight")
PEFT_CONFIG = "adapter_config.json"

# The entries of an adapter's safetensors metadata. Each holds a JSON object.
#: diffusers keeps PEFT's config here.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
#: An export keeps here the upstream name of each layer that its form calls otherwise.
UPSTREAM_NAMES = "upstream_names"
#: An export keeps here a scale that it has multiplied into the tensors.
FOLDED_SCALE = "folded_scale"
#: An export keeps here the `model.config` that made the adapter's base another model than its source.
BASE_OVERRIDES = "base_overrides"


@dataclass(frozen=True)
class AdapterForm:
    """How one library stores an adapter."""

    #: The usual name of the safetensors file.
    file: str
    #: What stands before a tensor's upstream name.
    prefix: str


FORMS = {
    "peft": AdapterForm("adapter_model.safetensors", "base_model.model."),
    "diffusers": AdapterForm("pytorch_lora_weights.safetensors", "transformer."),
    "comfyui": AdapterForm("comfyui_lora.safetensors", "diffusion_model."),
}
_TENSOR_ENDING = re.compile(r"\.(lora_[AB]\.weight|alpha)$")


def adapter_tensors(weights: Path) -> dict[str, StoredTensor]:
    """Return the adapter's tensors by the names that they have in the upstream model, whichever form the file has."""
    upstream_layers = _metadata_entry(weights, UPSTREAM_NAMES)

    tensors = {}
    for name, tensor in tensors_in(weights).items():
        layer = _TENSOR_ENDING.sub("", name)
        ending = name.removeprefix(layer)
        upstream_layer = str(upstream_layers.get(layer, layer))
        tensors[_without_form_prefix(upstream_layer) + ending] = tensor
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
    """Raise InputError if the adapter records a base of another width or depth than the job's model, `source`.

    An adapter that records neither is found out by its tensors, as they are loaded.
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
    """Return PEFT's config of the adapter, from the file's metadata or from beside the file. It may be empty.

    With `any_name`, the config beside a file of PEFT's is found even if the file has been renamed.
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
    """Pick the transformer's settings from a pipeline's config, whose keys begin with their component's name."""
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
    """Return what an export recorded when it multiplied the adapter's scale into the tensors, or else nothing.

    The record has the `lora_alpha` and `use_rslora` of the run. Under each of `LORA_MATRIX_ENDINGS` it has the
    factor by which the tensors with that ending were multiplied.
    """
    return _metadata_entry(weights, FOLDED_SCALE)


def base_overrides(weights: Path) -> DocumentTable:
    """Return the `model.config` of the run that exported the adapter, as far as it changed the base model."""
    return _metadata_entry(weights, BASE_OVERRIDES)

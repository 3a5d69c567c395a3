"""An adapter's file, in each of its forms: its tensors' names, its config and its base."""

import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.hub import read_json
from xbackend.job.stored import StoredTensor, metadata_of, tensors_in
from xbackend.spec.family import ModelSizes

HALVES = (".lora_A.weight", ".lora_B.weight")
PEFT_CONFIG = "adapter_config.json"
#: The entry of a safetensors header in which diffusers keeps PEFT's config.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
#: The entry in which we keep upstream's name of each layer that a form calls otherwise.
UPSTREAM_NAMES = "upstream_names"
#: The entry in which we keep a scale that has been multiplied into the tensors.
FOLDED_SCALE = "folded_scale"
#: The entry in which we keep the `model.config` that made the adapter's base another model than its source.
BASE_OVERRIDES = "base_overrides"


@dataclass(frozen=True)
class AdapterForm:
    file: str
    #: What stands before a tensor's upstream name.
    prefix: str


FORMS = {
    "peft": AdapterForm("adapter_model.safetensors", "base_model.model."),
    "diffusers": AdapterForm("pytorch_lora_weights.safetensors", "transformer."),
    "comfyui": AdapterForm("comfyui_lora.safetensors", "diffusion_model."),
}
_PREFIXES = re.compile("^(" + "|".join(re.escape(form.prefix) for form in FORMS.values()) + ")")


def adapter_tensors(weights: Path) -> dict[str, StoredTensor]:
    """By upstream name, whichever form the file has."""
    layers = _json_entry(weights, UPSTREAM_NAMES)

    def upstream(name: str) -> str:
        layer = re.sub(r"\.(lora_[AB]\.weight|alpha)$", "", name)
        return _PREFIXES.sub("", str(layers.get(layer, layer))) + name.removeprefix(layer)

    return {upstream(name): tensor for name, tensor in tensors_in(weights).items()}


def _json_entry(weights: Path, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata_of(weights).get(key, "{}")).items())
    except (ValueError, AttributeError, RecursionError):
        raise InputError(f"{weights}: its {key} is damaged. Download or copy it again.") from None


def made_for(weights: Path) -> str:
    named = metadata_of(weights).get("base_model") or peft_config(weights).get("base_model_name_or_path")
    return named or "a model that it does not name"


def require_fitting_base(weights: Path, source: str, sizes: ModelSizes) -> None:
    """For an adapter that records its base's sizes. Any other is found out by its tensors, as they are loaded."""
    stated = metadata_of(weights)
    width, depth = stated.get("base_width", str(sizes.width)), stated.get("base_depth", str(sizes.layers))
    if (width, depth) != (str(sizes.width), str(sizes.layers)):
        raise InputError(
            f"lora.adapter: {weights} was made for {made_for(weights)} (width {width}, depth {depth}), "
            f"but the job's model is {source} (width {sizes.width}, depth {sizes.layers})."
        )


def peft_config(weights: Path, any_name: bool = True) -> dict[str, Any]:
    """PEFT's config of the adapter, from its header or from beside it. `any_name` also finds that of a renamed file."""
    packed = _json_entry(weights, DIFFUSERS_CONFIG)
    if packed:
        # A pipeline's file has a config for each component, under the component's name.
        settings = {key.removeprefix(FORMS["diffusers"].prefix): value for key, value in packed.items()}
        return {key: value for key, value in settings.items() if "." not in key}
    beside = weights.parent / PEFT_CONFIG
    if weights.name == FORMS["peft"].file:
        return read_json(beside)
    if any_name and beside.is_file() and any(name.startswith(FORMS["peft"].prefix) for name in tensors_in(weights)):
        return read_json(beside)
    return {}


def folded_scale(weights: Path) -> dict[str, Any]:
    """The run's `lora_alpha` and `use_rslora`, and under each of HALVES what an export multiplied that half by."""
    return _json_entry(weights, FOLDED_SCALE)


def base_overrides(weights: Path) -> dict[str, Any]:
    return _json_entry(weights, BASE_OVERRIDES)


def stated_alphas(tensors: list[StoredTensor]) -> set[float]:
    """ComfyUI's form has a scalar for each layer."""
    alphas = set()
    for tensor in tensors:
        with tensor.file.open("rb") as stream:
            stream.seek(tensor.span.start)
            raw = stream.read(len(tensor.span))
        code = {"F64": "<d", "F32": "<f", "BF16": "<f", "F16": "<e", "I64": "<q", "I32": "<i"}.get(tensor.dtype, "")
        try:
            alphas.add(float(struct.unpack(code, b"\0\0" * (tensor.dtype == "BF16") + raw)[0]))
        except struct.error:
            raise InputError(f"{tensor.file}: {tensor.key} is not a single number.") from None
    return alphas

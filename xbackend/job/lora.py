"""From the `[lora]` table, and the adapter that it may continue, to settled values."""

import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.hub import StoredTensor, fetch, is_hub_name, metadata_of, read_json, tensors_in
from xbackend.job.schema import Lora
from xbackend.spec.family import ModelSizes

DEFAULT_RANK = 16
HALVES = (".lora_A.weight", ".lora_B.weight")
PEFT_CONFIG = "adapter_config.json"
#: The entry of a safetensors header in which diffusers keeps PEFT's config.
DIFFUSERS_CONFIG = "lora_adapter_metadata"
#: The entry in which we keep upstream's name of each layer that a form calls otherwise.
UPSTREAM_NAMES = "upstream_names"
#: PEFT options under which the same tensors compute something else.
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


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


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    rslora: bool = False
    dropout: float = 0.0
    #: None is the family's choice.
    targets: tuple[str, ...] | None = None
    #: The safetensors file of the adapter to start from.
    adapter: Path | None = None


def resolve_lora(file: JobFile) -> LoraSettings | None:
    table = file.job.lora
    if table is None:
        return None
    if table.adapter is None:
        rank, targets = table.rank or DEFAULT_RANK, table.targets and tuple(table.targets)
        return LoraSettings(rank, table.alpha or rank, bool(table.rslora), table.dropout, targets or None)
    is_local = file.path(table.adapter).exists() or not is_hub_name(table.adapter)
    location, names = str(file.path(table.adapter)) if is_local else table.adapter, [f.file for f in FORMS.values()]
    path = fetch("lora.adapter", location, PEFT_CONFIG, *names)
    for weights in (path, *(path / name for name in names)):
        if weights.is_file():
            return _continued(table, weights)
    raise InputError(
        f"lora.adapter: {path} is no safetensors file, and has no {' or '.join(names[:2])}. "
        "Name what `xb export`, PEFT or diffusers wrote."
    )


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
    except (ValueError, AttributeError):
        raise InputError(f"{weights}: its {key} is damaged. Download or copy it again.") from None


def made_for(weights: Path) -> str:
    named = metadata_of(weights).get("base_model") or _peft_config(weights).get("base_model_name_or_path")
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


def _peft_config(weights: Path) -> dict[str, Any]:
    if packed := _json_entry(weights, DIFFUSERS_CONFIG):
        return {key.removeprefix(FORMS["diffusers"].prefix): value for key, value in packed.items()}
    if weights.name == FORMS["peft"].file:
        return read_json(weights.parent / PEFT_CONFIG)
    return {}


def _stated_alphas(tensors: list[StoredTensor]) -> set[float]:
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


def _continued(table: Lora, weights: Path) -> LoraSettings:
    config, tensors = _peft_config(weights), adapter_tensors(weights)
    alphas = _stated_alphas([tensors.pop(name) for name in list(tensors) if name.endswith(".alpha")])
    ranks = {tensor.shape[0] for name, tensor in tensors.items() if name.endswith(HALVES[0]) and tensor.shape}
    extras = [name for name in tensors if not name.endswith(HALVES)] + [key for key in _UNSUPPORTED if config.get(key)]
    extras += [config["peft_type"]] if config.get("peft_type", "LORA") != "LORA" else []
    extras += ["no one rank and alpha for all its layers"] * (len(ranks) != 1 or len(alphas) > 1)
    if extras:
        raise InputError(
            f"lora.adapter: {weights} is not a plain LoRA: it has {extras[0]}. "
            "Merge it into its model with PEFT, and name the result in model.source."
        )
    (rank,) = ranks
    own: dict[str, Any] = {"rank": rank, "alpha": alphas.pop() if alphas else config.get("lora_alpha", rank)}
    if type(own["alpha"]) not in (int, float):
        raise InputError(f"lora.adapter: the lora_alpha of {weights} must be a number.")
    own["rslora"] = bool(config.get("use_rslora"))
    for key, value in own.items():
        if getattr(table, key) not in (None, value):
            raise InputError(f"lora.{key} is {getattr(table, key)}, but the adapter's is {value}. Leave it out.")
    if table.targets:
        raise InputError("lora.targets is set, but an adapter brings its own. Leave it out.")
    # From the tensors, which settle whatever the config's patterns and exclusions meant.
    targets = sorted({name.rsplit(".", 2)[0] for name in tensors})
    return LoraSettings(**own, dropout=table.dropout, targets=tuple(targets), adapter=weights)

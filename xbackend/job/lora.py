"""From the `[lora]` table, and the adapter that it may continue, to settled values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.adapters import FORMS, HALVES, PEFT_CONFIG, adapter_tensors, peft_config, stated_alphas
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch, is_hub_name
from xbackend.job.schema import Lora

DEFAULT_RANK = 16
#: PEFT options under which the same tensors compute something else.
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")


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


def _continued(table: Lora, weights: Path) -> LoraSettings:
    config, tensors = peft_config(weights), adapter_tensors(weights)
    alphas = stated_alphas([tensors.pop(name) for name in list(tensors) if name.endswith(".alpha")])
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

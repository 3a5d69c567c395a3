"""From the `[lora]` table, and the adapter that it may continue, to settled values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.file import JobFile
from xbackend.job.hub import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, fetch, is_hub_name, read_json, tensors_in
from xbackend.job.schema import Lora

DEFAULT_RANK = 16
#: PEFT options under which the same tensors compute something else.
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens", "layer_replication")
HALVES = (".lora_A.weight", ".lora_B.weight")


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    rslora: bool = False
    dropout: float = 0.0
    #: None is every linear layer that tensor parallelism splits.
    targets: tuple[str, ...] | None = None
    #: The folder of the adapter to start from.
    adapter: Path | None = None


def resolve_lora(file: JobFile) -> LoraSettings | None:
    table = file.job.lora
    if table is None:
        return None
    if table.adapter is None:
        rank, targets = table.rank or DEFAULT_RANK, table.targets and tuple(table.targets)
        return LoraSettings(rank, table.alpha or rank, bool(table.rslora), table.dropout, targets or None)
    is_folder = file.path(table.adapter).exists() or not is_hub_name(table.adapter)
    location = str(file.path(table.adapter)) if is_folder else table.adapter
    return _continued(table, fetch("lora.adapter", location, ADAPTER_CONFIG, ADAPTER_WEIGHTS))


def _continued(table: Lora, folder: Path) -> LoraSettings:
    if not all((folder / name).is_file() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
        raise InputError(
            f"lora.adapter: {folder} must have {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}. "
            "Name a folder that `xb export` or PEFT's save_pretrained wrote."
        )
    config, names = read_json(folder / ADAPTER_CONFIG), tensors_in(folder / ADAPTER_WEIGHTS)
    extras = [name for name in names if not (name.startswith(ADAPTER_PREFIX) and name.endswith(HALVES))]
    extras += [key for key in _UNSUPPORTED if config.get(key)]
    if config.get("peft_type") != "LORA" or extras or not names:
        raise InputError(
            f"lora.adapter: {folder} is not a plain LoRA: it has {extras[0] if extras else config.get('peft_type')}. "
            "Merge it into its model with PEFT, and name the result in model.source."
        )
    own: dict[str, Any] = {"rank": config.get("r"), "alpha": config.get("lora_alpha")}
    if type(own["rank"]) is not int or type(own["alpha"]) not in (int, float):
        raise InputError(f"{folder / ADAPTER_CONFIG}: r and lora_alpha must be numbers.")
    own["rslora"] = bool(config.get("use_rslora"))
    for key, value in own.items():
        if getattr(table, key) not in (None, value):
            raise InputError(f"lora.{key} is {getattr(table, key)}, but the adapter's is {value}. Leave it out.")
    if table.targets:
        raise InputError("lora.targets is set, but an adapter brings its own. Leave it out.")
    # From the tensors, which settle whatever the config's patterns and exclusions meant.
    targets = sorted({name.removeprefix(ADAPTER_PREFIX).rsplit(".", 2)[0] for name in names})
    return LoraSettings(**own, dropout=table.dropout, targets=tuple(targets), adapter=folder)

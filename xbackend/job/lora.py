"""From the `[lora]` table, and the adapter that it may continue, to settled values."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xbackend.errors import InputError
from xbackend.job.adapter_settings import unknown_settings
from xbackend.job.adapters import FORMS, HALVES, PEFT_CONFIG, adapter_tensors, folded_scale, peft_config, stated_alphas
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch, is_hub_name
from xbackend.job.limits import JOB_LIMITS
from xbackend.job.schema import Lora
from xbackend.job.stored import tensors_in

DEFAULT_RANK = 16
#: A folder with one of these has a tokenizer.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "*_tokens*.json", "merges.txt", "chat_template*")
#: What PEFT takes for a config that states no `lora_alpha`.
_PEFT_ALPHA = 8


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

    @property
    def scale(self) -> float:
        """What the product of the two halves is multiplied by."""
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


def resolve_lora(file: JobFile) -> LoraSettings | None:
    """A run that began in checkpoint format 1 takes any adapter for a plain one, as it did then."""
    table = file.job.lora
    if table is None:
        return None
    if table.adapter is None:
        rank, targets = table.rank or DEFAULT_RANK, table.targets and tuple(table.targets)
        return LoraSettings(rank, table.alpha or rank, bool(table.rslora), table.dropout, targets or None)
    is_local = file.path(table.adapter).exists() or not is_hub_name(table.adapter)
    location, names = str(file.path(table.adapter)) if is_local else table.adapter, [f.file for f in FORMS.values()]
    path = fetch("lora.adapter", location, PEFT_CONFIG, *names, *VOCABULARY_FILES, *_TOKENIZER_SETTINGS)
    for weights in (path, *(path / name for name in names)):
        if weights.is_file():
            return continued(table, read_adapter("lora.adapter", weights, file.began_in_format_1))
    raise InputError(
        f"lora.adapter: {path} is no safetensors file, and has no {' or '.join(names[:2])}. "
        "Name what `xb export`, PEFT or diffusers wrote."
    )


def continued(table: Lora, adapter: LoraSettings) -> LoraSettings:
    """The settings of a job that trains `adapter` on. Raises InputError where the job states others."""
    for key in ("rank", "alpha", "rslora"):
        stated = getattr(table, key)
        own = getattr(adapter, key)
        if stated not in (None, own):
            raise InputError(f"lora.{key} is {stated}, but the adapter's is {own} ({adapter.adapter}). Leave it out.")
    if table.targets:
        raise InputError(f"lora.targets is set, but the adapter brings its own ({adapter.adapter}). Leave it out.")
    return replace(adapter, dropout=table.dropout)


def read_adapter(key: str, weights: Path, format_1: bool = False) -> LoraSettings:
    """The settings of the adapter in the file `weights`, to which the job's `key` leads. Only a plain LoRA is taken."""
    subject = f"{key}: {weights}"
    config = peft_config(weights, any_name=not format_1)
    tensors = adapter_tensors(weights)
    of_encoders = [name for name in tensors if name.startswith(("text_encoder", "lora_te"))]
    if of_encoders:
        raise InputError(
            f"{subject} also adapts a text encoder ({of_encoders[0]}), which a job keeps frozen. Merge that part into "
            "the encoder with diffusers, name the result in model.components, and save the transformer's part alone."
        )
    alpha_tensors = [tensors.pop(name) for name in list(tensors) if name.endswith(".alpha")]
    alphas = stated_alphas(alpha_tensors)
    # From the tensors, which settle whatever the config's patterns and exclusions meant.
    targets = sorted({name.rsplit(".", 2)[0] for name in tensors})
    ranks = {tensor.shape[0] for name, tensor in tensors.items() if name.endswith(HALVES[0]) and tensor.shape}

    extras = [name for name in tensors if not name.endswith(HALVES)]
    if not format_1:
        extras += unknown_settings(config)
        if 0 < len(alpha_tensors) < len(targets):
            alphas |= ranks  # A layer without an alpha has the scale 1.
    if len(ranks) != 1 or len(alphas) > 1:
        extras.append("no one rank and alpha for all its layers")
    if extras:
        raise InputError(
            f"{subject} is not a plain LoRA: it has {extras[0]}. "
            "Merge it into its model with PEFT, save that in a folder of its own, and name it in model.source."
        )

    (rank,) = ranks
    if not 1 <= rank <= JOB_LIMITS["lora.rank"]:
        raise InputError(f"{subject} has the rank {rank:,}, but a rank must be from 1 to {JOB_LIMITS['lora.rank']:,}.")
    if format_1:
        config = {"lora_alpha": rank} | config
    else:
        _require_known_scale(subject, weights, config, rank, alphas)
    config |= folded_scale(weights)
    alpha = config.get("lora_alpha", _PEFT_ALPHA) if config else rank
    if alphas:
        (alpha,) = alphas
    if type(alpha) not in (int, float):
        raise InputError(f"{key}: the lora_alpha of {weights} must be a number.")
    return LoraSettings(rank, alpha, bool(config.get("use_rslora")), targets=tuple(targets), adapter=weights)


def _require_known_scale(subject: str, weights: Path, config: dict[str, Any], rank: int, alphas: set[float]) -> None:
    if config.get("r", rank) != rank:
        raise InputError(f"{subject} has the rank {rank}, but its config says {config['r']!r}. Give it its own config.")
    if config and alphas and (config.get("use_rslora") or {config.get("lora_alpha")} != alphas):
        raise InputError(f"{subject} has one scale in its alpha tensors, and another in its config. Remove one.")
    is_from_peft = any(name.startswith(FORMS["peft"].prefix) for name in tensors_in(weights))
    if is_from_peft and not config and not alphas:
        raise InputError(f"{subject} was saved by PEFT, which keeps its scale in {PEFT_CONFIG}. Put that beside it.")

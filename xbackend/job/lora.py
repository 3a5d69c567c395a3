"""Resolve a job's `[lora]` table to concrete settings, and validate the adapter that the job continues, if any.

A job either starts a new adapter, or continues the one in `lora.adapter` and takes its rank, alpha and target layers
from it. Only a "plain LoRA" can be continued: one rank and one alpha for all layers, and no variant such as DoRA.

`format_1` is true when resuming a run that an earlier release started, in checkpoint format 1. That release read
adapters less strictly, and the run must continue with the same settings. In the private functions, `subject` is the
start of an error message, which names the job key and the file.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.adapter_settings import unknown_settings
from xbackend.job.adapters import (
    FORMS,
    LORA_MATRIX_SUFFIXES,
    PEFT_CONFIG,
    adapter_tensors,
    folded_scale,
    is_saved_by_peft,
    peft_config,
)
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch, is_hub_name
from xbackend.job.limits import JOB_LIMITS
from xbackend.job.schema import Lora
from xbackend.job.stored import StoredTensor, read_scalar

DEFAULT_RANK = 16
#: A folder with one of these files has a tokenizer.
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
#: Patterns for the other tokenizer files, which are downloaded together with an adapter.
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "*_tokens*.json", "merges.txt", "chat_template*")
#: The prefixes that diffusers and kohya give to the adapter tensors of a text encoder.
_TEXT_ENCODER_PREFIXES = ("text_encoder", "lora_te")
#: PEFT's default for a config without `lora_alpha`.
_PEFT_DEFAULT_ALPHA = 8


@dataclass(frozen=True)
class LoraSettings:
    """The `[lora]` table with its defaults, or the continued adapter's values, filled in."""

    rank: int
    alpha: float
    rslora: bool = False
    dropout: float = 0.0
    #: The name suffixes of the adapted layers, such as "q_proj". None selects the model family's default layers.
    targets: tuple[str, ...] | None = None
    #: The safetensors file of the adapter to start from.
    adapter: Path | None = None

    @property
    def scale(self) -> float:
        """The factor by which the product of a layer's two low-rank matrices is multiplied."""
        if self.rslora:
            return self.alpha / math.sqrt(self.rank)
        return self.alpha / self.rank


@dataclass(frozen=True)
class _TensorSummary:
    """The layers, ranks and alphas that are found in an adapter's tensors."""

    #: The adapted layers, sorted.
    targets: tuple[str, ...]
    ranks: set[int]
    #: The values of the layers' `.alpha` scalars, which ComfyUI's form has.
    alphas: set[float]
    #: The names of the tensors that are neither such a scalar nor a low-rank matrix.
    other_tensors: list[str]


def resolve_lora(file: JobFile) -> LoraSettings | None:
    """Return the job's LoRA settings, or None if it trains every weight. An adapter is downloaded if need be."""
    table = file.job.lora
    if table is None:
        return None

    if table.adapter is not None:
        weights = _find_adapter_file(file, table.adapter)
        adapter = read_adapter("lora.adapter", weights, format_1=file.began_in_format_1)
        return continue_adapter(table, adapter)

    rank = table.rank or DEFAULT_RANK
    return LoraSettings(
        rank=rank,
        alpha=table.alpha or rank,
        rslora=bool(table.rslora),
        dropout=table.dropout,
        targets=tuple(table.targets) if table.targets else None,
    )


def _find_adapter_file(file: JobFile, adapter: str) -> Path:
    """Return the safetensors file that `lora.adapter` means, which may name the file, its folder or a hub model."""
    location = adapter
    if file.path(adapter).exists() or not is_hub_name(adapter):
        location = str(file.path(adapter))

    usual_names = [form.file for form in FORMS.values()]
    path = fetch("lora.adapter", location, PEFT_CONFIG, *usual_names, *VOCABULARY_FILES, *_TOKENIZER_SETTINGS)
    if path.is_file():
        return path
    for name in usual_names:
        if (path / name).is_file():
            return path / name
    raise InputError(
        f"lora.adapter: {path} is no safetensors file, and has no {FORMS['peft'].file} or {FORMS['diffusers'].file}. "
        "Name what `xb export`, PEFT or diffusers wrote."
    )


def continue_adapter(table: Lora, adapter: LoraSettings) -> LoraSettings:
    """Return the settings for continuing to train `adapter`. Only the dropout comes from the job's `table`.

    Raises InputError if the table sets `targets`, or a rank, alpha or rslora that differs from the adapter's.
    """
    for key in ("rank", "alpha", "rslora"):
        stated = getattr(table, key)
        own = getattr(adapter, key)
        if stated not in (None, own):
            raise InputError(f"lora.{key} is {stated}, but the adapter's is {own} ({adapter.adapter}). Leave it out.")
    if table.targets:
        raise InputError(f"lora.targets is set, but the adapter brings its own ({adapter.adapter}). Leave it out.")
    return replace(adapter, dropout=table.dropout)


def read_adapter(key: str, weights: Path, format_1: bool = False) -> LoraSettings:
    """Read the settings of the adapter in the safetensors file `weights`.

    The rank and the target layers come from the tensors. Alpha comes from the `.alpha` tensors if there are any, then
    from the PEFT config or the export's metadata. If the adapter has none of these, alpha equals the rank.

    Args:
        key: The job key that refers to the file, for error messages.
        weights: The adapter's file.
        format_1: Whether to skip the checks of the config, as the release that wrote checkpoint format 1 did.

    Raises:
        InputError: If the adapter is not a plain LoRA, or its scale is ambiguous.
    """
    subject = f"{key}: {weights}"
    config = peft_config(weights, any_name=not format_1)
    tensors = adapter_tensors(weights)
    _refuse_text_encoder_adapter(subject, tensors)

    summary = _summarize(tensors, format_1)
    _require_plain_lora(subject, summary, settings=[] if format_1 else unknown_settings(config))
    (rank,) = summary.ranks
    highest_rank = JOB_LIMITS["lora.rank"]
    if not 1 <= rank <= highest_rank:
        raise InputError(f"{subject} has the rank {rank:,}, but a rank must be from 1 to {highest_rank:,}.")

    if format_1:
        config = {"lora_alpha": rank} | config
    else:
        _require_one_scale(subject, weights, config, rank=rank, alphas=summary.alphas)
    config |= folded_scale(weights)

    alpha = _stored_alpha(summary, config, rank)
    if type(alpha) not in (int, float):
        raise InputError(f"{key}: the lora_alpha of {weights} must be a number.")

    rslora = bool(config.get("use_rslora"))
    return LoraSettings(rank=rank, alpha=alpha, rslora=rslora, targets=summary.targets, adapter=weights)


def _stored_alpha(summary: _TensorSummary, config: DocumentTable, rank: int) -> float:
    """Return the adapter's alpha from its tensors, or else from its config. With neither, alpha is the rank."""
    if summary.alphas:
        (tensor_alpha,) = summary.alphas
        return tensor_alpha
    if config:
        config_alpha: float = config.get("lora_alpha", _PEFT_DEFAULT_ALPHA)
        return config_alpha
    return rank


def _refuse_text_encoder_adapter(subject: str, tensors: dict[str, StoredTensor]) -> None:
    for name in tensors:
        if name.startswith(_TEXT_ENCODER_PREFIXES):
            raise InputError(
                f"{subject} also adapts a text encoder ({name}), which a job keeps frozen. Merge that part into the "
                "encoder with diffusers, name the result in model.components, and save the transformer's part alone."
            )


def _summarize(tensors: dict[str, StoredTensor], format_1: bool) -> _TensorSummary:
    """Sort an adapter's tensors, given by upstream name, into layers, ranks and alphas."""
    layers = set()
    ranks = set()
    layer_alphas = []
    other_tensors = []
    for name, tensor in tensors.items():
        if name.endswith(".alpha"):
            layer_alphas.append(read_scalar(tensor))
            continue
        layers.add(name.rsplit(".", 2)[0])
        if not name.endswith(LORA_MATRIX_SUFFIXES):
            other_tensors.append(name)
        # The first matrix has the shape (rank, input features).
        if name.endswith(LORA_MATRIX_SUFFIXES[0]) and tensor.shape:
            ranks.add(tensor.shape[0])

    alphas = set(layer_alphas)
    only_some_layers_have_alpha = 0 < len(layer_alphas) < len(layers)
    if only_some_layers_have_alpha and not format_1:
        alphas |= ranks  # A layer without an alpha has the scale 1, as if its alpha were its rank.
    return _TensorSummary(targets=tuple(sorted(layers)), ranks=ranks, alphas=alphas, other_tensors=other_tensors)


def _require_plain_lora(subject: str, summary: _TensorSummary, settings: list[str]) -> None:
    """Raise InputError if the adapter has non-LoRA tensors, unsupported config `settings`, or mixed ranks or alphas."""
    unsupported = [*summary.other_tensors, *settings]
    if len(summary.ranks) != 1 or len(summary.alphas) > 1:
        unsupported.append("no one rank and alpha for all its layers")
    if unsupported:
        raise InputError(
            f"{subject} is not a plain LoRA: it has {unsupported[0]}. "
            "Merge it into its model with PEFT, save that in a folder of its own, and name it in model.source."
        )


def _require_one_scale(subject: str, weights: Path, config: DocumentTable, *, rank: int, alphas: set[float]) -> None:
    """Raise InputError if the config and the tensors disagree on rank or alpha, or a PEFT adapter lacks its config."""
    if config.get("r", rank) != rank:
        raise InputError(f"{subject} has the rank {rank}, but its config says {config['r']!r}. Give it its own config.")
    if config and alphas and (config.get("use_rslora") or {config.get("lora_alpha")} != alphas):
        raise InputError(f"{subject} has one scale in its alpha tensors, and another in its config. Remove one.")
    if not config and not alphas and is_saved_by_peft(weights):
        raise InputError(f"{subject} was saved by PEFT, which keeps its scale in {PEFT_CONFIG}. Put that beside it.")

"""Resolve a job's `[lora]` table to concrete settings, and validate the adapter that the job continues, if any.

A job either starts a new adapter, or continues the one in `lora.adapter` and takes its rank, alpha and target layers
from it. A continued adapter must have one rank and one alpha for all layers, and use no variant such as DoRA. It
may hold some modules in full, which then go on training. `expert_adapters` has the one exception to the single rank.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.adapter_settings import find_unsupported_peft_settings
from xbackend.job.adapters import (
    ADAPTER_FORMATS,
    LORA_MATRIX_SUFFIXES,
    PEFT_CONFIG,
    is_saved_by_peft,
    read_adapter_tensors,
    read_folded_scale,
    read_peft_config,
)
from xbackend.job.expert_adapters import find_adapted_stacks
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch, is_hub_name
from xbackend.job.limits import JOB_LIMITS
from xbackend.job.saved_modules import SavedModules, find_saved_modules
from xbackend.job.schema import Job
from xbackend.job.stored import read_scalar

DEFAULT_RANK = 16
#: In `lora.train_modules` and `model.freeze`, these words stand for any family's token embedding and output head.
EMBEDDING = "embedding"
HEAD = "head"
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
    #: Patterns of the modules that train in full beside the LoRA matrices.
    train_modules: tuple[str, ...] = ()
    #: The modules that `adapter` holds in full. They are among `train_modules`.
    saved: SavedModules = field(default_factory=SavedModules)
    #: Whether the experts' `gate_up_proj` has twice the rank and twice the alpha, as in some of PEFT's adapters.
    doubles_fused_rank: bool = False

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
    #: The values of the layers' `.alpha` scalars, which ComfyUI's format has.
    alphas: set[float]
    #: Whether some layers have an `.alpha` scalar and others do not.
    some_layers_lack_alpha: bool
    #: The names of the tensors that are neither such a scalar nor a low-rank matrix.
    other_tensors: list[str]

    @property
    def rank(self) -> int:
        """The rank of every layer. Only valid once `_require_plain_lora` has found that there is a single one."""
        (rank,) = self.ranks
        return rank


def resolve_lora(file: JobFile) -> LoraSettings | None:
    """Return the job's LoRA settings, or None if it trains every weight. An adapter is downloaded if need be."""
    table = file.job.lora
    if table is None:
        return None

    if table.adapter is not None:
        adapter_file = _find_adapter_file(file, table.adapter)
        if file.began_in_format_1:
            adapter = _read_adapter_as_format_1("lora.adapter", adapter_file)
        else:
            adapter = read_adapter("lora.adapter", adapter_file)
        return continue_adapter(file.job, adapter)

    rank = table.rank or DEFAULT_RANK
    return LoraSettings(
        rank=rank,
        alpha=table.alpha or rank,
        rslora=bool(table.rslora),
        dropout=table.dropout,
        targets=tuple(table.targets) if table.targets else None,
        train_modules=_list_train_modules(file.job),
    )


def _list_train_modules(job: Job, saved_modules: Collection[str] = ()) -> tuple[str, ...]:
    """Return the patterns of the modules that train in full: the job's, and a continued adapter's `saved_modules`."""
    assert job.lora is not None
    patterns = {*job.lora.train_modules, *saved_modules}
    if job.model.added_tokens:
        # Frozen, the new tokens' rows would stay equal, and the model could neither read nor write those tokens.
        patterns.update((EMBEDDING, HEAD))
    return tuple(sorted(patterns))


def _find_adapter_file(file: JobFile, adapter: str) -> Path:
    """Return the safetensors file that `lora.adapter` means, which may name the file, its folder or a hub model."""
    location = adapter
    if file.path(adapter).exists() or not is_hub_name(adapter):
        location = str(file.path(adapter))

    usual_names = [adapter_format.file for adapter_format in ADAPTER_FORMATS.values()]
    path = fetch("lora.adapter", location, PEFT_CONFIG, *usual_names, *VOCABULARY_FILES, *_TOKENIZER_SETTINGS)
    if path.is_file():
        return path
    for name in usual_names:
        if (path / name).is_file():
            return path / name
    raise InputError(
        f"lora.adapter: {path} is not a safetensors file, and has no {ADAPTER_FORMATS['peft'].file} or "
        f"{ADAPTER_FORMATS['diffusers'].file}. Name what `xb export`, PEFT or diffusers wrote."
    )


def continue_adapter(job: Job, adapter: LoraSettings) -> LoraSettings:
    """Return the settings for continuing to train `adapter`. The job gives the dropout, and may train more modules.

    Raises InputError if `[lora]` sets `targets`, or a rank, alpha or rslora that differs from the adapter's.
    """
    table = job.lora
    assert table is not None
    for key in ("rank", "alpha", "rslora"):
        job_value = getattr(table, key)
        adapter_value = getattr(adapter, key)
        if job_value not in (None, adapter_value):
            raise InputError(
                f"lora.{key} is {job_value}, but the adapter's is {adapter_value} ({adapter.adapter}). Leave it out."
            )
    if table.targets:
        raise InputError(f"lora.targets is set, but the adapter has its own targets ({adapter.adapter}). Leave it out.")
    return replace(adapter, dropout=table.dropout, train_modules=_list_train_modules(job, adapter.saved.modules))


def read_adapter(job_key: str, adapter_file: Path) -> LoraSettings:
    """Read and validate the settings of the adapter in a safetensors file.

    The rank and the target layers come from the tensors. Alpha comes from the `.alpha` tensors if there are any, then
    from the PEFT config or the export's metadata. If the adapter has none of these, alpha equals the rank.

    Args:
        job_key: The job key that refers to the file, for error messages.
        adapter_file: The adapter's safetensors file.

    Raises:
        InputError: If the adapter is not a plain LoRA, or its scale is ambiguous.
    """
    error_prefix = f"{job_key}: {adapter_file}"
    config = read_peft_config(adapter_file)
    tensors = read_adapter_tensors(adapter_file)
    saved = find_saved_modules(config, tensors)
    stacks = find_adapted_stacks(error_prefix, config, tensors)
    summary = _summarize_tensors(
        error_prefix, adapter_file, skipped={*saved.tensors, *saved.ignored_tensors, *stacks.tensors}
    )
    if stacks.targets:
        summary = replace(summary, targets=summary.targets + stacks.targets, ranks=summary.ranks | {stacks.rank})
    if summary.some_layers_lack_alpha:
        # A layer without an alpha has the scale 1, as if its alpha were its rank.
        summary = replace(summary, alphas=summary.alphas | summary.ranks)
    if stacks.doubles_fused_rank:
        config = config | {"rank_pattern": {}, "alpha_pattern": {}}

    _require_plain_lora(error_prefix, summary, unsupported_settings=find_unsupported_peft_settings(config))
    _require_one_scale(error_prefix, adapter_file, config, summary)
    settings = _build_settings(job_key, adapter_file, config, summary)
    return replace(settings, saved=saved, doubles_fused_rank=stacks.doubles_fused_rank)


def _read_adapter_as_format_1(job_key: str, adapter_file: Path) -> LoraSettings:
    """Read an adapter as the release that wrote checkpoint format 1 did, so that its runs resume unchanged.

    Unlike `read_adapter`, this does not validate the PEFT config, and a config without `lora_alpha` means the scale 1.
    """
    error_prefix = f"{job_key}: {adapter_file}"
    config = read_peft_config(adapter_file, allow_renamed_file=False)
    summary = _summarize_tensors(error_prefix, adapter_file)

    _require_plain_lora(error_prefix, summary, unsupported_settings=[])
    return _build_settings(job_key, adapter_file, {"lora_alpha": summary.rank} | config, summary)


def _build_settings(job_key: str, adapter_file: Path, config: DocumentTable, summary: _TensorSummary) -> LoraSettings:
    """Combine a validated adapter's PEFT config and tensors. Raises InputError if its alpha is not a number."""
    # If an export multiplied the scale into the tensors, its metadata has the alpha that the run was trained with.
    config = config | read_folded_scale(adapter_file)

    alpha: float
    if summary.alphas:
        (alpha,) = summary.alphas
    elif config:
        alpha = config.get("lora_alpha", _PEFT_DEFAULT_ALPHA)
    else:
        alpha = summary.rank
    if type(alpha) not in (int, float):
        raise InputError(f"{job_key}: the lora_alpha of {adapter_file} must be a number.")

    rslora = bool(config.get("use_rslora"))
    return LoraSettings(rank=summary.rank, alpha=alpha, rslora=rslora, targets=summary.targets, adapter=adapter_file)


def _summarize_tensors(error_prefix: str, adapter_file: Path, *, skipped: Collection[str] = ()) -> _TensorSummary:
    """Collect the layers, ranks and alphas of an adapter's tensors. Raises InputError if it adapts a text encoder."""
    tensors = {name: tensor for name, tensor in read_adapter_tensors(adapter_file).items() if name not in skipped}
    for name in tensors:
        if name.startswith(_TEXT_ENCODER_PREFIXES):
            raise InputError(
                f"{error_prefix} also adapts a text encoder ({name}), which a job keeps frozen. Merge that part into "
                "the encoder with diffusers, name the result in model.components, and save the transformer's part "
                "alone."
            )

    layers = set()
    ranks = set()
    layer_alphas = []
    other_tensors = []
    for name, tensor in tensors.items():
        if name.endswith(".alpha"):
            layer_alphas.append(read_scalar(tensor))
            continue
        layers.add(name.rsplit(".", 2)[0])  # "q_proj.lora_A.weight" belongs to the layer "q_proj".
        if not name.endswith(LORA_MATRIX_SUFFIXES):
            other_tensors.append(name)
        # The matrix A has the shape (rank, input features).
        if name.endswith(LORA_MATRIX_SUFFIXES[0]) and tensor.shape:
            ranks.add(tensor.shape[0])

    return _TensorSummary(
        targets=tuple(sorted(layers)),
        ranks=ranks,
        alphas=set(layer_alphas),
        some_layers_lack_alpha=0 < len(layer_alphas) < len(layers),
        other_tensors=other_tensors,
    )


def _require_plain_lora(error_prefix: str, summary: _TensorSummary, *, unsupported_settings: list[str]) -> None:
    """Raise InputError for non-LoRA tensors, unsupported settings, mixed ranks or alphas, or a rank out of range."""
    unsupported = [*summary.other_tensors, *unsupported_settings]
    if len(summary.ranks) != 1 or len(summary.alphas) > 1:
        unsupported.append("no single rank and alpha for all its layers")
    if unsupported:
        raise InputError(
            f"{error_prefix} is not a plain LoRA: it has {unsupported[0]}. "
            "Merge it into its model with PEFT, save that in a folder of its own, and name it in model.source."
        )

    max_rank = JOB_LIMITS["lora.rank"]
    if not 1 <= summary.rank <= max_rank:
        raise InputError(f"{error_prefix} has the rank {summary.rank:,}, but a rank must be from 1 to {max_rank:,}.")


def _require_one_scale(error_prefix: str, adapter_file: Path, config: DocumentTable, summary: _TensorSummary) -> None:
    """Raise InputError if the config and the tensors disagree on rank or alpha, or a PEFT adapter lacks its config."""
    if config.get("r", summary.rank) != summary.rank:
        raise InputError(
            f"{error_prefix} has the rank {summary.rank}, but its config says {config['r']!r}. "
            "Use the config that was saved with this adapter."
        )

    if config and summary.alphas:
        has_same_alpha = summary.alphas == {config.get("lora_alpha")}
        if config.get("use_rslora") or not has_same_alpha:
            raise InputError(
                f"{error_prefix} has one scale in its alpha tensors, and another in its config. Remove one."
            )

    if not config and not summary.alphas and is_saved_by_peft(adapter_file):
        raise InputError(
            f"{error_prefix} was saved by PEFT, which keeps its scale in {PEFT_CONFIG}. "
            "Put that file in the same folder."
        )

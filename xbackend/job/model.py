"""Resolve a job's `[model]` table to a model family (such as llama) and a config, without importing torch.

There are three entry points, which need more and more of the model's files:

- `resolve_model_offline` reads only a config that is already on this machine.
- `resolve_model` downloads the config and the LoRA adapter, and inspects the weights if they are already here. For a
  job with `model.added_tokens`, it also loads the tokenizer.
- `fetch_and_inspect_weights` downloads the weights too. They can change the config, as they do in `from_pretrained`.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from xbackend.errors import InputError
from xbackend.job.adapters import ADAPTER_FORMATS, PEFT_CONFIG, read_base_overrides, require_matching_base_model
from xbackend.job.diffusion_tables import Diffusion
from xbackend.job.file import JobFile
from xbackend.job.hub import is_local, read_json
from xbackend.job.limits import require_model_limits
from xbackend.job.lora import VOCABULARY_FILES, LoraSettings, continue_adapter, read_adapter, resolve_lora
from xbackend.job.model_formats import get_model_format
from xbackend.job.model_source import cached_config_file, find_family, read_source
from xbackend.job.nf4_source import is_nf4_config, require_qlora
from xbackend.job.saved_modules import SavedModules
from xbackend.job.schema import Job
from xbackend.job.stored import stored_weights, unread_files
from xbackend.job.task_spec import TaskSpec, choose_task_spec, task_spec
from xbackend.job.training_tables import Dpo
from xbackend.job.vocabulary import AddedTokens, with_vocabulary_size
from xbackend.messages import note
from xbackend.spec.family import Config, ConfigChange, FamilySpec, ModelSizes
from xbackend.spec.registry import family_spec, load_object


@dataclass(frozen=True)
class ResolvedModel:
    """All that is needed to build a job's model and to fill it with its starting weights."""

    family: FamilySpec
    #: The source's config with the job's overrides applied.
    config: Config
    #: The folder, file or hub name that has the trained model. None if the model is only a config.
    location: str | None
    #: Whether the weights start as those at `location`, and not as random ones.
    pretrained: bool
    lora: LoraSettings | None = None
    #: The absolute path or hub name of `model.source`. A pipeline's transformer may come from elsewhere.
    source: str | None = None
    #: The absolute path or hub name of each of a pipeline's components.
    components: Mapping[str, str] = field(default_factory=dict)
    #: The job's `[diffusion]` table.
    objective: Diffusion = field(default_factory=Diffusion)
    #: The job's `[dpo]` table.
    dpo: Dpo = field(default_factory=Dpo)
    #: The job's `model.config`, as the user wrote it.
    overrides: Config = field(default_factory=dict)
    #: Whether the run was started by the earlier release that wrote checkpoint format 1. That release interpreted some
    #: model files differently, and the run keeps the old interpretation so that it resumes with the same model.
    format_1: bool = False
    #: Whether `fetch_and_inspect_weights` has downloaded and inspected the weights.
    weights_inspected: bool = False
    #: The config keys that were changed to match the stored tensors, each with its new value and the reason.
    changed_by_weights: Mapping[str, ConfigChange] = field(default_factory=dict)
    #: A PEFT adapter in the source's folder, which is merged into the weights because the job has no `[lora]`.
    merged_adapter: LoraSettings | None = None
    #: The job's `train.objective`, or the task that its data implies. None is the family's default task.
    task_name: str | None = None
    #: Whether bitsandbytes has already quantized the pretrained weights to NF4.
    is_source_nf4: bool = False
    #: The job's `model.added_tokens`, for which `config` has rows.
    added_tokens: AddedTokens | None = None
    #: The job's `model.freeze`.
    freeze: tuple[str, ...] = ()

    @property
    def task(self) -> TaskSpec:
        """The task that the model is trained with."""
        return task_spec(self.task_name or self.family.default_task)

    @property
    def sizes(self) -> ModelSizes:
        return self.family.sizes(self.config)

    @property
    def added_token_texts(self) -> tuple[str, ...]:
        return self.added_tokens.texts if self.added_tokens else ()

    @property
    def tokenizer_location(self) -> str | None:
        """The location of the tokenizer: the folder of a continued PEFT adapter if it has one, or else the model's."""
        adapter = self.lora.adapter if self.lora else None
        if adapter is None or self.format_1 or adapter.name != ADAPTER_FORMATS["peft"].file:
            return self.location
        if any((adapter.parent / name).is_file() for name in VOCABULARY_FILES):
            return str(adapter.parent)
        return self.location


def resolve_model(file: JobFile) -> ResolvedModel:
    """Return the job's model with its LoRA. A hub model's config is downloaded if need be, but not its weights."""
    model = _resolve_config(file, download=True)
    assert model is not None, "a config that cannot be downloaded is an InputError"

    lora = resolve_lora(file)
    if lora and lora.adapter:
        base_name = model.location or file.job.model.source or "model.config"
        require_matching_base_model(lora.adapter, base_name, model.sizes)
        _require_adapter_config_overrides(model, lora.adapter)
        model = _adjust_to_saved_modules(model, lora.saved)
    model = replace(model, lora=lora)
    if file.job.model.added_tokens:
        # This loads transformers, so it is imported only for a job that needs it.
        model = load_object("xbackend.data.added_tokens:with_added_tokens")(file, model)

    if model.format_1:
        _warn_if_new_run_would_differ(file, model)
        return model
    weights = find_local_weights(model)
    if weights is None:
        return model
    return _adjust_to_weights(file, model, weights)


def resolve_model_offline(file: JobFile) -> ResolvedModel | None:
    """Return the job's model as its config alone describes it, or None if the config is not on this machine."""
    return _resolve_config(file, download=False)


def _resolve_config(file: JobFile, *, download: bool) -> ResolvedModel | None:
    """Read the source's config, find its family, and apply the overrides in `model.config`.

    Returns None if `download` is false and the config is not on this machine.
    """
    table = file.job.model
    explicit_family = family_spec(table.family) if table.family else None
    source = read_source(file, explicit_family, download=download)
    if source is None:
        return None

    family = find_family(source.config, table.config, explicit_family)
    task_name = _choose_task_name(file.job, family)
    stored = get_model_format(family).with_components(source, file, download=download)
    if stored.location is None and table.init == "pretrained":
        raise InputError(
            f'model.init is "pretrained", but {table.source or "model.config"} has no weights. '
            'Set model.source to a folder or a hub name, or model.init to "random".'
        )

    require_model_limits(stored.config, f"the config of {table.source}")
    if file.began_in_format_1:
        config = family.merge_as_format_1(stored.config, table.config)
    else:
        config = family.merge(family.read_config(stored.config), table.config)

    is_source_nf4 = is_nf4_config(stored.config) and table.init != "random"
    if is_source_nf4:
        require_qlora(file.job)

    return ResolvedModel(
        family=family,
        config=config,
        location=stored.location,
        pretrained=stored.location is not None and table.init != "random",
        source=source.location,
        components=stored.components,
        objective=file.job.diffusion,
        dpo=file.job.dpo,
        overrides=table.config,
        format_1=file.began_in_format_1,
        is_source_nf4=is_source_nf4,
        task_name=task_name,
        freeze=tuple(table.freeze),
    )


def _choose_task_name(job: Job, family: FamilySpec) -> str | None:
    """Return the job's task, or None for the family's default. Raises InputError if it cannot train the family."""
    if job.train.objective:
        _require_task_supports_family(job.train.objective, family)
        return job.train.objective

    task = choose_task_spec(job, family.default_task)
    if task.name == family.default_task:
        return None
    if not task.can_train(family):
        raise InputError(
            f"the rows of data.path are for the task {task.name}, which cannot train models of the family "
            f"{family.name}. Use another model, or set train.objective."
        )
    return task.name


def _require_task_supports_family(task_name: str, family: FamilySpec) -> None:
    """Raise InputError if `train.objective` names a task that cannot train models of this family."""
    task = task_spec(task_name)
    if not task.can_train(family):
        raise InputError(
            f"train.objective is {task_name}, which trains {task.model_kind} models, but not those of the family "
            f"{family.name}. Leave it out."
        )


def _require_adapter_config_overrides(model: ResolvedModel, adapter: Path) -> None:
    """Raise InputError if the adapter was trained with a `model.config` override that the job omits.

    An omitted key is accepted if it makes no difference to the base model. A key that the job sets is accepted with any
    value, since that is a deliberate choice.
    """
    missing_overrides = {
        key: value for key, value in read_base_overrides(adapter).items() if key not in model.overrides
    }
    if not missing_overrides:
        return

    family = model.family
    with_missing_overrides = family.merge(model.config, missing_overrides)
    adapter_base_config = family.merge(with_missing_overrides, model.overrides)
    if family.base_identity(adapter_base_config) != family.base_identity(model.config):
        settings = ", ".join(f"model.config.{key} = {json.dumps(value)}" for key, value in missing_overrides.items())
        raise InputError(f"lora.adapter: {adapter} was trained with {settings}, which the job lacks. Set that too.")


def _adjust_to_saved_modules(model: ResolvedModel, saved: SavedModules) -> ResolvedModel:
    """Return the model with the size and the tying of the embedding and the head that a continued adapter holds."""
    if saved.vocabulary is None:
        return model
    config = with_vocabulary_size(model.family, model.config, saved.vocabulary)
    if saved.unties_head:
        config = {**config, "tie_word_embeddings": False}
    return replace(model, config=config)


def _warn_if_new_run_would_differ(file: JobFile, resumed: ResolvedModel) -> None:
    """Warn if a new run of this job would get a different model than the resumed format-1 run, or would be rejected."""
    message_start = (
        "warning: the run resumes with the model as an earlier release read it from model.source. A new run would"
    )
    try:
        new = resolve_model(replace(file, began_in_format_1=False))
    except InputError as error:
        note(f"{message_start} be refused: {error}")
        return

    differences = []
    resumed_identity = resumed.family.identity(resumed.config)
    for key, value in new.family.identity(new.config).items():
        if resumed_identity.get(key) != value:
            differences.append(f"{key} = {json.dumps(value)}")

    if new.merged_adapter or new.lora != resumed.lora:
        differences.append("its adapter applied as PEFT applies it")
    weights = find_local_weights(new)
    if weights and unread_files(weights) != unread_files(weights, format_1=True):
        differences.append(f"the weights that the stock library reads, which are other files of {weights}")

    if differences:
        note(f"{message_start} have {', '.join(differences)}")


def fetch_weights(family: FamilySpec, location: str) -> Path:
    """Return the folder or file of the trained model's weights, which are downloaded if need be."""
    return get_model_format(family).fetch_weights(location)


def fetch_and_inspect_weights(file: JobFile, model: ResolvedModel) -> ResolvedModel:
    """Download the pretrained weights if needed, and return the model adjusted to them. Call this before training."""
    if model.weights_inspected or not model.pretrained or model.location is None:
        return model
    weights = fetch_weights(model.family, model.location)
    model = _adjust_to_weights(file, model, weights)
    return replace(model, weights_inspected=True)


def find_local_weights(model: ResolvedModel) -> Path | None:
    """Return the local folder or file of the pretrained weights, or None if they are absent or unreadable."""
    if not model.pretrained or model.location is None:
        return None
    try:
        if is_local(model.location):
            weights = fetch_weights(model.family, model.location)
        else:
            config_file = cached_config_file(model.location)
            if config_file is None:
                return None
            weights = config_file.parent
        stored_weights(weights, format_1=model.format_1)
    except InputError:  # The error is reported later, by the code that needs the weights.
        return None
    return weights


def _adjust_to_weights(file: JobFile, model: ResolvedModel, weights: Path) -> ResolvedModel:
    """Return the model adjusted to its stored `weights`, as `from_pretrained` would adjust it.

    Config keys that contradict the tensors are changed, and a PEFT adapter in the same folder is applied. Raises
    InputError if the contradiction comes from the job's own `model.config`.
    """
    if model.format_1:
        return model

    config = dict(model.config)
    changes = model.family.changes_by_weights(model.config, stored_weights(weights))
    for key, change in changes.items():
        # If the source's own config agrees with its weights, the conflict comes from the job's override.
        if key in model.overrides and read_json(weights / "config.json").get(key) == change.value:
            raise InputError(f"model.config.{key} cannot apply to {model.location}: {change.reason}. Leave it out.")
        config[key] = change.value
    model = replace(model, config=config, changed_by_weights={**model.changed_by_weights, **changes})

    if get_model_format(model.family).applies_adapter_beside_weights and (weights / PEFT_CONFIG).is_file():
        return _with_source_adapter(file, model, weights / ADAPTER_FORMATS["peft"].file)
    return model


def _with_source_adapter(file: JobFile, model: ResolvedModel, adapter_file: Path) -> ResolvedModel:
    """Return the model with the PEFT adapter that is in the folder of `model.source` taken into account.

    - A job without `[lora]` merges the adapter into the weights.
    - A job with `[lora]` but no `lora.adapter` continues to train it.
    - A job with its own `lora.adapter` ignores it, which is allowed only if that adapter covers the same layers.
    """
    if not adapter_file.is_file():
        raise InputError(
            f"model.source has an {PEFT_CONFIG}, so transformers would apply an adapter, but no {adapter_file.name}. "
            f"Save the adapter as safetensors, or move {adapter_file.parent / PEFT_CONFIG} away to train without it."
        )
    adapter = read_adapter("model.source", adapter_file)
    if adapter.saved.tensors:
        raise InputError(
            f"model.source has an adapter of its own, {adapter_file}, that also replaces {adapter.saved.modules[0]}. "
            "Move the adapter to another folder and name that in lora.adapter, or merge it into the model with PEFT."
        )

    table = file.job.lora
    if table is None or model.lora is None:
        return replace(model, merged_adapter=adapter)
    if table.adapter is None:
        return replace(model, lora=continue_adapter(file.job, adapter))

    # When PEFT loads the exported adapter, it replaces the source's adapter only on the layers that both have.
    layers_of_source = set(adapter.targets or ())
    layers_of_job = set(model.lora.targets or ())
    if not layers_of_source <= layers_of_job:
        raise InputError(
            f"model.source has an adapter of its own, {adapter_file}, on layers that lora.adapter does not take over. "
            "Merge it into the model with PEFT, or move it out of the folder."
        )
    return model


class PresetModel(NamedTuple):
    """A built-in config (a preset) that substitutes for a model whose files are not on this machine."""

    preset: str
    model: ResolvedModel


def guess_preset_model(file: JobFile) -> PresetModel | None:
    """Guess a preset from the name of the job's model, for use when the model's files are not on this machine.

    Returns None if the job does not set `model.family`, or if the family has no preset for that name.
    """
    table = file.job.model
    if not table.family:
        return None
    preset = get_model_format(family_spec(table.family)).guess_preset(table)
    if preset is None:
        return None

    job = file.job.with_values(model={"source": preset, "components": {}, "init": None})
    model = resolve_model_offline(replace(file, job=job))
    if model is None:
        return None
    return PresetModel(preset, model)

"""Resolving a job's `[model]` table to a family and its config, without torch and without loading any weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from xbackend.errors import InputError
from xbackend.job.adapters import FORMS, PEFT_CONFIG, base_overrides, require_fitting_base
from xbackend.job.diffusion_tables import Diffusion
from xbackend.job.file import JobFile
from xbackend.job.hub import read_json
from xbackend.job.limits import require_model_limits
from xbackend.job.lora import VOCABULARY_FILES, LoraSettings, continue_adapter, read_adapter, resolve_lora
from xbackend.job.model_formats import format_of
from xbackend.job.model_source import cached_config_file, find_family, read_source
from xbackend.job.stored import stored_weights, unread_files
from xbackend.job.task_spec import TaskSpec, task_spec
from xbackend.messages import note
from xbackend.spec.family import Config, ConfigChange, FamilySpec, ModelSizes
from xbackend.spec.registry import family_spec


@dataclass(frozen=True)
class ResolvedModel:
    """All that is needed to build a job's model and to fill it with its starting weights."""

    family: FamilySpec
    #: The source's config with the job's overrides applied.
    config: Config
    #: The folder, file or hub name that has the trained model. None for a preset or a bare config.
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
    #: The job's `model.config`, as it was typed.
    overrides: Config = field(default_factory=dict)
    #: Whether the run began in checkpoint format 1, so that its source is read as it was then.
    format_1: bool = False
    #: Whether `with_weights_read` has seen all the source's files.
    weights_are_read: bool = False
    #: The keys in which the weights overrule the source's config.
    changed_by_weights: Mapping[str, ConfigChange] = field(default_factory=dict)
    #: An adapter beside the source's weights, which a job without a LoRA merges into them.
    merged_adapter: LoraSettings | None = None
    #: The job's `train.objective`. None is the family's default task.
    task_name: str | None = None

    @property
    def task(self) -> TaskSpec:
        """The task that the model is trained with."""
        return task_spec(self.task_name or self.family.default_task)

    @property
    def sizes(self) -> ModelSizes:
        return self.family.sizes(self.config)

    @property
    def tokenizer_location(self) -> str | None:
        """Where the model's own tokenizer is. One beside a continued PEFT adapter is the last that it trained with."""
        adapter = self.lora.adapter if self.lora else None
        if adapter is None or self.format_1 or adapter.name != FORMS["peft"].file:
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
        require_fitting_base(lora.adapter, base_name, model.sizes)
        _require_the_adapters_overrides(model, lora.adapter)
    model = replace(model, lora=lora)

    if model.format_1:
        _warn_if_new_run_would_differ(file, model)
        return model
    weights = weights_on_this_machine(model)
    if weights is None:
        return model
    return _as_its_weights_make_it(file, model, weights)


def resolve_model_offline(file: JobFile) -> ResolvedModel | None:
    """Return the job's model as its config alone describes it, or None if the config is not on this machine."""
    return _resolve_config(file, download=False)


def _resolve_config(file: JobFile, *, download: bool) -> ResolvedModel | None:
    """Read the source's config, find its family, and apply the job's overrides."""
    table = file.job.model
    named_family = family_spec(table.family) if table.family else None
    source = read_source(file, named_family, download=download)
    if source is None:
        return None

    family = find_family(source.config, table.config, named_family)
    _require_fitting_task(file.job.train.objective, family)
    stored = format_of(family).with_components(source, file, download=download)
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

    return ResolvedModel(
        family=family,
        config=config,
        location=stored.location,
        pretrained=stored.location is not None and table.init != "random",
        source=source.location,
        components=stored.components,
        objective=file.job.diffusion,
        overrides=table.config,
        format_1=file.began_in_format_1,
        task_name=file.job.train.objective,
    )


def _require_fitting_task(task_name: str | None, family: FamilySpec) -> None:
    if task_name is None:
        return
    task = task_spec(task_name)
    if not task.can_train(family):
        raise InputError(
            f"train.objective is {task_name}, which trains {task.model_kind} models, but not those of the family "
            f"{family.name}. Leave it out."
        )


def _require_the_adapters_overrides(model: ResolvedModel, adapter: Path) -> None:
    """Refuse a job that leaves out a `model.config` key on which its adapter depends. It may state another value."""
    left_out = {key: value for key, value in base_overrides(adapter).items() if key not in model.overrides}
    if not left_out:
        return

    family = model.family
    with_left_out_keys = family.merge(model.config, left_out)
    adapters_base = family.merge(with_left_out_keys, model.overrides)
    if family.base_identity(adapters_base) != family.base_identity(model.config):
        settings = ", ".join(f"model.config.{key} = {json.dumps(value)}" for key, value in left_out.items())
        raise InputError(f"lora.adapter: {adapter} was trained with {settings}, which the job lacks. Set that too.")


def _warn_if_new_run_would_differ(file: JobFile, resumed: ResolvedModel) -> None:
    """Warn where a new run of the same job would get another model than this run from format 1 has, or none."""
    opening = "warning: the run goes on with the model that an earlier release made of its source. A new run would"
    try:
        new = resolve_model(replace(file, began_in_format_1=False))
    except InputError as error:
        note(f"{opening} be refused: {error}")
        return

    differences = []
    resumed_identity = resumed.family.identity(resumed.config)
    for key, value in new.family.identity(new.config).items():
        if resumed_identity.get(key) != value:
            differences.append(f"{key} = {json.dumps(value)}")

    if new.merged_adapter or new.lora != resumed.lora:
        differences.append("its adapter applied as PEFT applies it")
    weights = weights_on_this_machine(new)
    if weights and unread_files(weights) != unread_files(weights, format_1=True):
        differences.append(f"the weights that the stock library reads, which are other files of {weights}")

    if differences:
        note(f"{opening} have {', '.join(differences)}")


def fetch_weights(family: FamilySpec, location: str) -> Path:
    """Return the folder or file of the trained model's weights, which are downloaded if need be."""
    return format_of(family).fetch_weights(location)


def with_weights_read(file: JobFile, model: ResolvedModel) -> ResolvedModel:
    """Download the weights if need be, and return the model as they make it. Training starts only from this."""
    if model.weights_are_read or not model.pretrained or model.location is None:
        return model
    weights = fetch_weights(model.family, model.location)
    model = _as_its_weights_make_it(file, model, weights)
    return replace(model, weights_are_read=True)


def weights_on_this_machine(model: ResolvedModel) -> Path | None:
    """Return the folder or file of the pretrained weights, if they are all here and readable. Nothing is downloaded."""
    if not model.pretrained or model.location is None:
        return None
    try:
        if Path(model.location).is_absolute():
            weights = fetch_weights(model.family, model.location)
        else:
            config_file = cached_config_file(model.location)
            if config_file is None:
                return None
            weights = config_file.parent
        stored_weights(weights, format_1=model.format_1)
    except InputError:  # Whatever needs the weights says what is wrong with them.
        return None
    return weights


def _as_its_weights_make_it(file: JobFile, model: ResolvedModel, weights: Path) -> ResolvedModel:
    """Do as `from_pretrained` does: let the tensors overrule the config, and apply an adapter that lies beside them."""
    if model.format_1:
        return model

    config = dict(model.config)
    changes = model.family.changes_by_weights(model.config, stored_weights(weights))
    for key, change in changes.items():
        # If the source's own config agrees with its weights, only the job's override can be at odds with them.
        if key in model.overrides and read_json(weights / "config.json").get(key) == change.value:
            raise InputError(f"model.config.{key} cannot apply to {model.location}: {change.reason}. Leave it out.")
        config[key] = change.value
    model = replace(model, config=config, changed_by_weights={**model.changed_by_weights, **changes})

    if format_of(model.family).applies_adapter_beside_weights and (weights / PEFT_CONFIG).is_file():
        return _with_source_adapter(file, model, weights / FORMS["peft"].file)
    return model


def _with_source_adapter(file: JobFile, model: ResolvedModel, adapter_file: Path) -> ResolvedModel:
    """Apply the adapter in the source's own folder: merge it for a full run, and go on training it in a LoRA job."""
    if not adapter_file.is_file():
        raise InputError(
            f"model.source has an {PEFT_CONFIG}, so transformers would apply an adapter, but no {adapter_file.name}. "
            f"Save the adapter as safetensors, or move {adapter_file.parent / PEFT_CONFIG} away to train without it."
        )
    adapter = read_adapter("model.source", adapter_file)

    table = file.job.lora
    if table is None or model.lora is None:
        return replace(model, merged_adapter=adapter)
    if table.adapter is None:
        return replace(model, lora=continue_adapter(table, adapter))

    # PEFT loads an adapter in the place of the source's own, so an export is right only if it takes over every layer.
    layers_of_source = set(adapter.targets or ())
    layers_of_job = set(model.lora.targets or ())
    if not layers_of_source <= layers_of_job:
        raise InputError(
            f"model.source has an adapter of its own, {adapter_file}, on layers that lora.adapter does not take over. "
            "Merge it into the model with PEFT, or move it out of the folder."
        )
    return model


class PresetModel(NamedTuple):
    """A preset that stands in for a model whose files are not on this machine."""

    preset: str
    model: ResolvedModel


def preset_standing_in(file: JobFile) -> PresetModel | None:
    """Return the preset that the name of the job's model points to, if its family has presets for that."""
    table = file.job.model
    if not table.family:
        return None
    preset = format_of(family_spec(table.family)).preset_by_name(table)
    if preset is None:
        return None

    job = file.job.with_values(model={"source": preset, "components": {}, "init": None})
    model = resolve_model_offline(replace(file, job=job))
    if model is None:
        return None
    return PresetModel(preset, model)

"""From the `[model]` table to a family and its config, without torch and without weights."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.job import components as parts
from xbackend.job.adapters import FORMS, PEFT_CONFIG, base_overrides, require_fitting_base
from xbackend.job.diffusion_tables import Diffusion
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, fetch, read_json
from xbackend.job.limits import require_model_limits
from xbackend.job.lora import VOCABULARY_FILES, LoraSettings, continued, read_adapter, resolve_lora
from xbackend.job.presets import preset_for
from xbackend.job.stored import stored_weights, unread_files
from xbackend.job.task_spec import TaskSpec, task_spec
from xbackend.messages import note
from xbackend.spec.diffusion import RANDOM, TRANSFORMER, DiffusionSpec
from xbackend.spec.family import Config, ConfigChange, FamilySpec, ModelSizes
from xbackend.spec.registry import family_spec, family_specs, family_with, unloaded_families


def _config_files() -> list[str]:
    """Where a transformers folder, a diffusers folder or a family's own describes the model that is trained."""
    own = (spec.folders_of(TRANSFORMER) for spec in family_specs() if isinstance(spec, DiffusionSpec))
    return ["config.json", *(f"{name}/config.json" for name in dict.fromkeys(itertools.chain([TRANSFORMER], *own)))]


@dataclass(frozen=True)
class ResolvedModel:
    family: FamilySpec
    config: Config
    #: The folder, file or hub name that has the trained model. None for a preset or a bare config.
    location: str | None
    pretrained: bool
    lora: LoraSettings | None = None
    #: For diffusion: the absolute path or hub name of `model.source` and of each component, and how it is trained.
    source: str | None = None
    components: Mapping[str, str] = field(default_factory=dict)
    objective: Diffusion = field(default_factory=Diffusion)
    #: The job's `model.config`, as it was typed.
    overrides: Config = field(default_factory=dict)
    #: Its run began in checkpoint format 1, and its source is read as it was then.
    format_1: bool = False
    #: Whether `with_weights_read` has seen all the source's files.
    weights_are_read: bool = False
    #: By key, where the weights overrule the source's config.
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
        """Where the model's own tokenizer is. One in its adapter's folder is the one that it was last trained with."""
        adapter = self.lora.adapter if self.lora else None
        if adapter is None or self.format_1 or adapter.name != FORMS["peft"].file:
            return self.location
        has_vocabulary = any((adapter.parent / name).is_file() for name in VOCABULARY_FILES)
        return str(adapter.parent) if has_vocabulary else self.location


def resolve_model(file: JobFile) -> ResolvedModel:
    """The job's model. A hub model's config is downloaded if need be, but not its weights."""
    model = _resolve(file, download=True)
    assert model is not None
    lora = resolve_lora(file)
    if lora and lora.adapter:
        require_fitting_base(lora.adapter, model.location or file.job.model.source or "model.config", model.sizes)
        _require_the_adapters_overrides(model, lora.adapter)
    model = replace(model, lora=lora)
    if model.format_1:
        _warn_of_older_reading(file, model)
        return model
    weights = weights_on_this_machine(model)
    return _read_weights(file, model, weights) if weights else model


def _require_the_adapters_overrides(model: ResolvedModel, adapter: Path) -> None:
    """A job may change what the adapter's run had in `model.config`, but not lose it by leaving it out."""
    left_out = {key: value for key, value in base_overrides(adapter).items() if key not in model.overrides}
    if not left_out:
        return
    spec = model.family
    trained_on = spec.merge(spec.merge(model.config, left_out), model.overrides)
    if spec.base_identity(trained_on) != spec.base_identity(model.config):
        settings = ", ".join(f"model.config.{key} = {json.dumps(value)}" for key, value in left_out.items())
        raise InputError(f"lora.adapter: {adapter} was trained with {settings}, which the job lacks. Set that too.")


def _warn_of_older_reading(file: JobFile, begun: ResolvedModel) -> None:
    """Say so where a new run of the same job would be another model, or none."""
    start = "warning: the run goes on with the model that an earlier release made of its source. A new run would"
    try:
        new = resolve_model(replace(file, began_in_format_1=False))
    except InputError as error:
        note(f"{start} be refused: {error}")
        return
    before = begun.family.identity(begun.config)
    now = new.family.identity(new.config)
    differences = [f"{key} = {json.dumps(value)}" for key, value in now.items() if before.get(key) != value]
    if new.merged_adapter or new.lora != begun.lora:
        differences.append("its adapter applied as PEFT applies it")
    weights = weights_on_this_machine(new)
    if weights and unread_files(weights) != unread_files(weights, format_1=True):
        differences.append(f"the weights that the stock library reads, which are other files of {weights}")
    if differences:
        note(f"{start} have {', '.join(differences)}")


def with_weights_read(file: JobFile, model: ResolvedModel) -> ResolvedModel:
    """The model as its weights make it, which are downloaded if need be. Training starts from no other."""
    if model.weights_are_read or not model.pretrained or model.location is None:
        return model
    weights = fetch_weights(model.family, model.location)
    return replace(_read_weights(file, model, weights), weights_are_read=True)


def weights_on_this_machine(model: ResolvedModel) -> Path | None:
    """The folder or file of the pretrained weights, if they are all here and can be read. Nothing is downloaded."""
    if not model.pretrained or model.location is None:
        return None
    try:
        if Path(model.location).is_absolute():
            weights = fetch_weights(model.family, model.location)
        else:
            cached = (cached_file(model.location, inside) for inside in _config_files())
            config = next(filter(None, cached), None)
            if config is None:
                return None
            weights = config.parent
        stored_weights(weights, format_1=model.format_1)
    except InputError:  # Whatever needs the weights says what is wrong with them.
        return None
    return weights


def _read_weights(file: JobFile, model: ResolvedModel, weights: Path) -> ResolvedModel:
    """As `from_pretrained` does: the tensors can overrule the config, and an adapter beside them is applied."""
    if model.format_1:
        return model
    changes = model.family.changes_by_weights(model.config, stored_weights(weights))
    for key, change in changes.items():
        if key in model.overrides and read_json(weights / "config.json").get(key) == change.value:
            raise InputError(f"model.config.{key} cannot apply to {model.location}: {change.reason}. Leave it out.")
    config = {**model.config, **{key: change.value for key, change in changes.items()}}
    model = replace(model, config=config, changed_by_weights={**model.changed_by_weights, **changes})
    if isinstance(model.family, DiffusionSpec) or not (weights / PEFT_CONFIG).is_file():
        return model
    return _with_source_adapter(file, model, weights / FORMS["peft"].file)


def _with_source_adapter(file: JobFile, model: ResolvedModel, weights: Path) -> ResolvedModel:
    if not weights.is_file():
        raise InputError(
            f"model.source has an {PEFT_CONFIG}, so transformers would apply an adapter, but no {weights.name}. "
            f"Save the adapter as safetensors, or move {weights.parent / PEFT_CONFIG} away to train without it."
        )
    adapter = read_adapter("model.source", weights)
    table = file.job.lora
    if table is None or model.lora is None:
        return replace(model, merged_adapter=adapter)
    # PEFT loads an adapter in the place of the source's own, so an export is right only if it takes over every layer.
    if table.adapter is None:
        return replace(model, lora=continued(table, adapter))
    if not set(adapter.targets or ()) <= set(model.lora.targets or ()):
        raise InputError(
            f"model.source has an adapter of its own, {weights}, on layers that lora.adapter does not take over. "
            "Merge it into the model with PEFT, or move it out of the folder."
        )
    return model


def resolve_model_offline(file: JobFile) -> ResolvedModel | None:
    """The job's model, or None if its config is not on this machine."""
    return _resolve(file, download=False)


def usual_model(file: JobFile) -> tuple[str, ResolvedModel] | None:
    """The diffusion preset that the model's name points to, and its model, to stand in for files that are not here."""
    table = file.job.model
    spec = family_spec(table.family) if table.family else None
    if not isinstance(spec, DiffusionSpec):
        return None
    preset = preset_for(spec, [table.components.get(TRANSFORMER, ""), table.source or ""])
    if preset is None:
        return None
    job = file.job.with_values(model={"source": preset, "components": {}, "init": None})
    model = resolve_model_offline(replace(file, job=job))
    return None if model is None else (preset, model)


def fetch_weights(family: FamilySpec, location: str) -> Path:
    """The folder or file of the trained model's weights."""
    if isinstance(family, DiffusionSpec):
        return parts.locate(family, TRANSFORMER, {TRANSFORMER: location})
    patterns = ("model*.safetensors", "model*.index.json", "generation_config.json", PEFT_CONFIG, FORMS["peft"].file)
    return fetch("model.source", location, *patterns)


def _resolve(file: JobFile, download: bool) -> ResolvedModel | None:
    table = file.job.model
    named = family_spec(table.family) if table.family else None
    specs = [spec for spec in ([named] if named else family_specs()) if isinstance(spec, DiffusionSpec)]
    presets = {name: config for spec in family_specs() for name, config in spec.presets.items()}
    location: str | None = None
    base: Config | None = {}
    if table.source is None:
        if not table.config:
            raise InputError(
                "the job has no model. Set model.source to a folder, a hub name or a preset "
                f"({', '.join(presets)}), or describe one in model.config."
            )
    elif not any((file.path(table.source) / name).is_file() for name in _config_files()) and (
        owner := named if named and table.source in named.presets else family_with("presets", table.source)
    ):
        base = owner.presets[table.source]
    else:
        location = parts.place(file, table.source)
        if not Path(location).is_file():
            parts.refuse_foreign("model.source", Path(location), specs)
        if Path(location).is_absolute():
            base = _local_config(Path(location), specs, download)
        else:
            base = _hub_config(file, location, download, presets)
    if base is None:
        return None
    family = _family(named, table.config.get("model_type", base.get("model_type", base.get("_class_name"))))
    _require_fitting_task(file.job.train.objective, family)
    source, components = location, dict[str, str]()
    if isinstance(family, DiffusionSpec):
        components = parts.locations(file, family, location)
        for name in table.components:
            if Path(components[name]).is_absolute():
                parts.refuse_foreign(f"model.components.{name}", Path(components[name]), [family])
        base = parts.with_stored_configs(family, base, components, source, download)
        location = None if components.get(TRANSFORMER) == RANDOM else components.get(TRANSFORMER)
    elif table.components:
        raise InputError(f"model.components is for diffusion models, and {family.name} is none. Leave it out.")
    if location is None and table.init == "pretrained":
        raise InputError(
            f'model.init is "pretrained", but {table.source or "model.config"} has no weights. '
            'Set model.source to a folder or a hub name, or model.init to "random".'
        )
    pretrained = location is not None and table.init != "random"
    require_model_limits(base, f"the config of {table.source}")
    if file.began_in_format_1:
        config = family.merge_as_format_1(base, table.config)
    else:
        config = family.merge(family.read_config(base), table.config)
    return ResolvedModel(
        family=family,
        config=config,
        location=location,
        pretrained=pretrained,
        source=source,
        components=components,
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


def _family(named: FamilySpec | None, model_type: object) -> FamilySpec:
    if model_type is None:
        if named is None:
            names = ", ".join(spec.name for spec in family_specs())
            raise InputError(f"the model's config does not tell its family. Set model.family to one of: {names}.")
        return named
    if named is not None and model_type in list(named.model_types):
        return named
    if (found := family_with("model_types", model_type)) is None:
        known = ", ".join(kind for spec in family_specs() for kind in spec.model_types)
        raise InputError(
            f"no family trains the model_type {model_type!r}. These are known: {known}.{unloaded_families()}"
        )
    if named is not None:
        raise InputError(
            f"model.family is {named.name}, but the model is a {model_type}. "
            f"Set model.family to {found.name}, or leave it out."
        )
    return found


def _local_config(path: Path, specs: list[DiffusionSpec], required: bool) -> Config | None:
    for name in _config_files():
        if (path / name).is_file():
            return read_json(path / name)
    if path.is_file():
        parts.refuse_foreign("model.source", path, specs)
        return parts.config_of_file("model.source", path, specs)
    if required and (path / PEFT_CONFIG).is_file():
        base = read_json(path / PEFT_CONFIG).get("base_model_name_or_path") or "its base model"
        raise InputError(f"model.source: {path} is an adapter. Set model.source to {base}, and lora.adapter to {path}.")
    if required:
        cause = f"{path} has no config.json" if path.exists() else f"there is no {path}"
        run = "It is a run: `xb export` it, or use checkpoint.start_from." if (path / "checkpoints").is_dir() else None
        raise InputError(f"model.source: {cause}. {run or 'Name a folder that save_pretrained wrote.'}")
    return None


def _hub_config(file: JobFile, name: str, download: bool, presets: Mapping[str, Config]) -> Config | None:
    if not download:
        for inside in _config_files():
            if cached := cached_file(name, inside):
                return read_json(cached)
        known = (spec.published.get(name) for spec in family_specs() if isinstance(spec, DiffusionSpec))
        return next((presets[preset] for preset in known if preset), None)
    from huggingface_hub import hf_hub_download

    for inside in _config_files():
        try:
            return read_json(Path(hf_hub_download(name, inside)))
        except Exception as error:  # The client's errors have no common base.
            cause = type(error).__name__
    raise InputError(
        f"model.source: {file.path(name)} has no config.json, and the hub did not give one for {name} ({cause}). "
        "If the folder has moved, name its new place. Else check the name, the network and `hf auth login`. "
        f"Or was a preset meant? {suggest(name, presets)}"
    )

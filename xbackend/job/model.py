"""From the `[model]` table to a family and its config, without torch and without weights."""

from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.job.file import JobFile
from xbackend.job.hub import is_hub_name, read_json
from xbackend.job.lora import LoraSettings, resolve_lora
from xbackend.spec.family import Config, FamilySpec, ModelSizes
from xbackend.spec.registry import family_spec, family_specs


@dataclass(frozen=True)
class ResolvedModel:
    family: FamilySpec
    config: Config
    #: The folder or hub name that has the model's files. None for a preset or a bare config.
    location: str | None
    pretrained: bool
    lora: LoraSettings | None = None

    @property
    def sizes(self) -> ModelSizes:
        return self.family.sizes(self.config)


def resolve_model(file: JobFile) -> ResolvedModel:
    """The job's model. A hub model's config is downloaded if need be."""
    model = _resolve(file, download=True)
    assert model is not None
    return replace(model, lora=resolve_lora(file))


def resolve_model_offline(file: JobFile) -> ResolvedModel | None:
    """The job's model, or None if its config is not on this machine."""
    return _resolve(file, download=False)


def _resolve(file: JobFile, download: bool) -> ResolvedModel | None:
    table = file.job.model
    named = family_spec(table.family) if table.family else None
    presets = {name: config for spec in family_specs() for name, config in spec.presets.items()}
    location: str | None = None
    base: Config | None = {}
    if table.source is None:
        if not table.config:
            raise InputError(
                "the job has no model. Set model.source to a folder, a hub name or a preset "
                f"({', '.join(presets)}), or describe one in model.config."
            )
    elif (file.path(table.source) / "config.json").is_file():
        location = str(file.path(table.source))
        base = read_json(Path(location) / "config.json")
    elif table.source in presets:
        base = presets[table.source]
    else:
        location = table.source
        base = _hub_config(file, location, download, list(presets))
    if base is None:
        return None
    if location is None and table.init == "pretrained":
        raise InputError(
            f'model.init is "pretrained", but {table.source or "model.config"} has no weights. '
            'Set model.source to a folder or a hub name, or model.init to "random".'
        )
    family = _family(named, table.config.get("model_type", base.get("model_type")))
    pretrained = location is not None and table.init != "random"
    return ResolvedModel(family, family.merge(base, table.config), location, pretrained)


def _family(named: FamilySpec | None, model_type: object) -> FamilySpec:
    specs = {kind: spec for spec in family_specs() for kind in spec.model_types}
    if model_type is None:
        if named is None:
            names = ", ".join(spec.name for spec in family_specs())
            raise InputError(f"the model's config does not tell its family. Set model.family to one of: {names}.")
        return named
    if not isinstance(model_type, str) or model_type not in specs:
        raise InputError(f"no family trains the model_type {model_type!r}. These are known: {', '.join(specs)}.")
    if named is not None and model_type not in named.model_types:
        raise InputError(
            f"model.family is {named.name}, but the model is a {model_type}. "
            f"Set model.family to {specs[model_type].name}, or leave it out."
        )
    return named or specs[model_type]


def _hub_config(file: JobFile, name: str, download: bool, presets: list[str]) -> Config | None:
    missing = f"model.source: {file.path(name)} has no config.json"
    if not is_hub_name(name) or file.path(name).exists():
        if download:
            raise InputError(f"{missing}. Name a folder that save_pretrained wrote.")
        return None
    from huggingface_hub import constants

    if not download:
        # Read from the cache's layout: the hub's client alone takes longer to import than rendering may.
        cache = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
        if not (cache / "refs/main").is_file():
            return None
        cached = cache / "snapshots" / (cache / "refs/main").read_text().strip() / "config.json"
        return read_json(cached) if cached.is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return read_json(Path(hf_hub_download(name, "config.json")))
    except Exception as error:  # The client's errors have no common base.
        raise InputError(
            f"{missing}, and the hub did not give one for {name} ({type(error).__name__}). If the folder has "
            f"moved, name its new place. Else check the name, the network and `hf auth login`. "
            f"Or was a preset meant? {suggest(name, presets)}"
        ) from None

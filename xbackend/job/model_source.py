"""Read the config that `model.source` refers to, and find the model family (such as llama) that can train it.

The source is a local folder, a single safetensors file, a hub name, or the name of a preset, which is a built-in config
without weights.
"""

import contextlib
import difflib
from collections.abc import Iterator
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.job.adapters import PEFT_CONFIG
from xbackend.job.component_configs import infer_transformer_config, read_single_file_tensors, require_supported_format
from xbackend.job.components import resolve_location
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, read_json
from xbackend.job.model_formats import StoredModel, select_diffusion_families
from xbackend.spec.diffusion import TRANSFORMER, DiffusionSpec
from xbackend.spec.family import Config, FamilySpec
from xbackend.spec.registry import describe_broken_families, family_specs, find_family_by


class ModelSourceError(InputError):
    """`model.source` does not exist, cannot be downloaded, or is not a model in a supported format."""


def read_source(file: JobFile, explicit_family: FamilySpec | None, *, download: bool) -> StoredModel | None:
    """Return the config and the location of the job's `model.source`. A job without one has an empty config.

    Args:
        file: The job.
        explicit_family: The family that `model.family` names, or None if the job does not set that key.
        download: Whether to use the network. If false, the result is None when the config is not on this machine.

    Raises:
        ModelSourceError: If the source has an unsupported format, or if `download` is true and it has no config.
    """
    table = file.job.model
    if table.source is None:
        if not table.config:
            raise InputError(
                "the job has no model. Set model.source to a folder, a hub name or a preset "
                f"({', '.join(_all_presets())}), or describe one in model.config."
            )
        return StoredModel(config={}, location=None)

    # A model's folder wins over a preset of the same name.
    if _find_config_file(file.path(table.source)) is None:
        preset = _find_preset(table.source, explicit_family)
        if preset is not None:
            return StoredModel(config=preset, location=None)

    location = resolve_location(file, table.source)
    config = _read_config(location, file, explicit_family, download=download)
    if config is None:
        return None
    return StoredModel(config=config, location=location)


def _read_config(location: str, file: JobFile, explicit_family: FamilySpec | None, *, download: bool) -> Config | None:
    """Return the config at `location`, which is an absolute path or a hub name.

    If there is no config, this raises InputError with `download`, and returns None without it. A checkpoint in another
    trainer's format always raises InputError.
    """
    path = Path(location)
    families = select_diffusion_families([explicit_family] if explicit_family else family_specs())
    if not path.is_file():
        with _as_model_source_error():
            require_supported_format("model.source", path, {}, families)

    if path.is_absolute():
        config = _read_local_config(path, families)
        if config is None and download:
            raise _missing_config_error(path)
        return config
    if download:
        return _download_config(location, file)
    return _read_cached_config(location)


def _list_config_paths() -> list[str]:
    """Return the relative paths at which a model may have its config, such as "transformer/config.json", in order."""
    folders = [TRANSFORMER]
    for family in select_diffusion_families(family_specs()):
        folders += family.folders_of(TRANSFORMER)
    return ["config.json", *(f"{folder}/config.json" for folder in dict.fromkeys(folders))]


def _find_config_file(folder: Path) -> Path | None:
    for name in _list_config_paths():
        if (folder / name).is_file():
            return folder / name
    return None


def cached_config_file(hub_name: str) -> Path | None:
    """Return the file with the trained model's config in the hub's cache, if it has been downloaded."""
    for name in _list_config_paths():
        path = cached_file(hub_name, name)
        if path is not None:
            return path
    return None


def _all_presets() -> dict[str, Config]:
    presets: dict[str, Config] = {}
    for family in family_specs():
        presets.update(family.presets)
    return presets


def _find_preset(name: str, explicit_family: FamilySpec | None) -> Config | None:
    """Return the preset of that name, from the job's own family before any other."""
    if explicit_family is not None and name in explicit_family.presets:
        return explicit_family.presets[name]
    family = find_family_by("presets", name)
    if family is None:
        return None
    return family.presets[name]


def _read_local_config(path: Path, families: list[DiffusionSpec]) -> Config | None:
    """Return the config in a local folder, or None if it has none.

    For a single safetensors file, `families` try to infer the config from the tensor shapes.
    """
    config_file = _find_config_file(path)
    if config_file is not None:
        return read_json(config_file)
    if path.is_file():
        tensors = read_single_file_tensors(path)
        with _as_model_source_error():
            require_supported_format("model.source", path, tensors, families)
            return infer_transformer_config("model.source", path, tensors, families)
    return None


@contextlib.contextmanager
def _as_model_source_error() -> Iterator[None]:
    """Re-raise an InputError from the block, such as a family's rejection of a file, as a ModelSourceError."""
    try:
        yield
    except InputError as error:
        raise ModelSourceError(str(error)) from None


def _missing_config_error(path: Path) -> ModelSourceError:
    """Return the error for a path without a model's config, with advice that fits what is there instead."""
    if (path / PEFT_CONFIG).is_file():
        base = read_json(path / PEFT_CONFIG).get("base_model_name_or_path") or "its base model"
        return ModelSourceError(
            f"model.source: {path} is an adapter. Set model.source to {base}, and lora.adapter to {path}."
        )

    advice = "Name a folder that save_pretrained wrote."
    if not path.exists():
        return ModelSourceError(f"model.source: there is no {path}. {advice}")
    if (path / "checkpoints").is_dir():
        advice = "It is a run: `xb export` it, or use checkpoint.start_from."
    return ModelSourceError(f"model.source: {path} has no config.json. {advice}")


def _read_cached_config(hub_name: str) -> Config | None:
    """Return a hub model's config from the cache, or else the preset that a family lists for that name."""
    config_file = cached_config_file(hub_name)
    if config_file is not None:
        return read_json(config_file)
    for family in select_diffusion_families(family_specs()):
        preset = family.published.get(hub_name)
        if preset:
            return _all_presets()[preset]
    return None


def _download_config(hub_name: str, file: JobFile) -> Config:
    """Download a hub model's config. Raises InputError if the hub gives none of the possible config files."""
    from huggingface_hub import hf_hub_download

    for name in _list_config_paths():
        try:
            return read_json(Path(hf_hub_download(hub_name, name)))
        except Exception as error:  # The client's errors have no common base.
            cause = type(error).__name__
    raise ModelSourceError(
        f"model.source: {file.path(hub_name)} has no config.json, and the hub did not give one for {hub_name} "
        f"({cause}). If the folder has moved, give its new path. Otherwise check the name, the network and "
        f"`hf auth login`. Or was a preset meant? {suggest(hub_name, _all_presets())}"
    )


def find_family(stored: Config, overrides: Config, explicit_family: FamilySpec | None) -> FamilySpec:
    """Return the family that trains the model type in the `stored` config, or in `overrides` if they set one.

    A config without a model type needs `explicit_family`. Raises InputError if no family is found, or if the one that
    is found is not `explicit_family`.
    """
    # transformers calls it `model_type`, and diffusers `_class_name`.
    stored_type = stored.get("model_type", stored.get("_class_name"))
    model_type = overrides.get("model_type", stored_type)
    if model_type is None:
        if explicit_family is not None:
            return explicit_family
        names = ", ".join(family.name for family in family_specs())
        raise InputError(f"the model's config does not identify its family. Set model.family to one of: {names}.")

    # A value from a config may be unhashable, so search a list instead of a set or a dict.
    if explicit_family is not None and model_type in list(explicit_family.model_types):
        return explicit_family

    if explicit_family is not None and model_type in list(explicit_family.list_fallback_types()):
        return explicit_family

    found = find_family_by("model_types", model_type)
    is_diffusers = "model_type" not in overrides and "model_type" not in stored
    if found is None and not is_diffusers:
        found = _find_fallback_family(model_type)
    if found is None and "auto_map" in stored and "model_type" not in overrides:
        raise InputError(
            f"the model_type {model_type!r} is not in the installed transformers, and needs the code in the model's "
            "own folder, which xbackend never runs. Use a copy of the model in transformers' format, or a newer "
            "transformers."
        )
    if found is None:
        raise InputError(_describe_unknown_type(model_type, is_diffusers=is_diffusers))
    if explicit_family is not None:
        raise InputError(
            f"model.family is {explicit_family.name}, but the model is a {model_type}. "
            f"Set model.family to {found.name}, or leave it out."
        )
    return found


def _find_fallback_family(model_type: object) -> FamilySpec | None:
    for family in family_specs():
        if model_type in list(family.list_fallback_types()):
            return family
    return None


def _describe_unknown_type(model_type: object, *, is_diffusers: bool) -> str:
    listed: list[str] = []
    for family in family_specs():
        listed += family.model_types
    message = (
        f"no family trains the model_type {model_type!r}. These are known: {', '.join(listed)}, and the causal "
        "language models of the installed transformers."
    )
    if not is_diffusers:
        for family in family_specs():
            listed += family.list_fallback_types()
        nearest = difflib.get_close_matches(str(model_type).lower(), listed, n=1, cutoff=0.8)
        message += f" Did you mean {nearest[0]}?" if nearest else " A new model may need a newer transformers."
    return message + describe_broken_families()

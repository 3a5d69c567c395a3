"""Where the components of a diffusion model are: in its diffusers folder, on the hub, or each at a path of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xbackend.errors import InputError, suggest
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, fetch, is_hub_name, read_json
from xbackend.job.stored import tensors_in, without_prefix
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE, DiffusionSpec
from xbackend.spec.family import Config

MODEL_INDEX = "model_index.json"
#: The components whose configs are part of the model's.
_CONFIG_FILES = {TRANSFORMER: "config.json", VAE: "config.json", SCHEDULER: "scheduler_config.json"}
_SMALL_FILES = (
    *("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "chat_template.jinja"),
)
_WEIGHT_FILES = ("model*.safetensors", "diffusion_pytorch_model*.safetensors")


def place(file: JobFile, text: str) -> str:
    """An absolute path, or else a hub name."""
    if text == RANDOM or (is_hub_name(text) and not file.path(text).exists() and not text.endswith(".safetensors")):
        return text
    return str(file.path(text))


def locations(file: JobFile, spec: DiffusionSpec, source: str | None) -> dict[str, str]:
    """Of every component that has one. A tokenizer that the job does not name is sought beside its encoder first."""
    stated = {name: place(file, text) for name, text in file.job.model.components.items()}
    for name in stated:
        if name not in spec.components:
            raise InputError(
                f"{spec.name} has no component {name} (model.components). {suggest(name, spec.components)}"
            )
    found: dict[str, str] = {}
    if source:
        is_pipeline = not Path(source).is_absolute() or _inside(Path(source), spec, TRANSFORMER)
        found = dict.fromkeys(spec.components if is_pipeline else [TRANSFORMER], source)
    for name, encoder in spec.text_encoders.items():
        if name in stated and _may_hold_tokenizer(stated[name], encoder.tokenizer):
            found[encoder.tokenizer] = stated[name]
    return found | stated


def _may_hold_tokenizer(location: str, name: str) -> bool:
    path = Path(location)
    return not path.is_absolute() or (path / name).is_dir() or (path / "tokenizer_config.json").is_file()


def _inside(root: Path, spec: DiffusionSpec, name: str) -> Path | None:
    return next((root / folder for folder in spec.folders_of(name) if (root / folder).is_dir()), None)


def locate(spec: DiffusionSpec, name: str, components: Mapping[str, str], weights: bool = True) -> Path:
    """The component's own folder or file, downloaded if need be. Without `weights`, only its small files are."""
    key = f"model.components.{name}"
    if name not in components:
        raise InputError(
            f"the model has no {name}. Set model.source to a diffusers folder or hub name, or {key} to its place."
        )
    location, patterns = components[name], (*_SMALL_FILES, *_WEIGHT_FILES * weights)
    # A hub repository that is the component itself has only its config to match.
    small = (f"{folder}/{pattern}" for folder in spec.folders_of(name) for pattern in _SMALL_FILES)
    root = fetch(key, location, MODEL_INDEX, "config.json", *small)
    if own := _inside(root, spec, name):
        return fetch(key, location, *(f"{own.name}/{pattern}" for pattern in patterns)) / own.name
    if (root / MODEL_INDEX).exists() or _inside(root, spec, TRANSFORMER):
        raise InputError(f"{location} has no {name}. Set {key} to a folder, file or hub name that has it.")
    if Path(location).is_absolute() and not root.exists():
        raise InputError(f"{key}: there is no {location}. Paths start at the job file, or a script's working folder.")
    return fetch(key, location, *patterns)


def refuse_foreign(key: str, path: Path, specs: list[DiffusionSpec]) -> None:
    names = tensors_in(path) if path.is_file() and path.suffix == ".safetensors" else {}
    for spec in specs:
        spec.refuse_foreign(key, path, names)
    if path.is_file() and not names:
        raise InputError(f"{key}: {path} is no safetensors file. Convert it, or name a diffusers folder.")


def config_of_file(key: str, path: Path, specs: list[DiffusionSpec]) -> Config:
    shapes = {without_prefix(name): tensor.shape for name, tensor in tensors_in(path).items()}
    for spec in specs:
        if (config := spec.config_of(shapes)) is not None:
            return config
    known = " or ".join(spec.name for spec in specs) or "a diffusion model"
    raise InputError(f"{key}: {path} holds no transformer of {known}. For a language model, name its folder.")


def stored_config(
    spec: DiffusionSpec, name: str, location: str, download: bool, own_folder: bool = True
) -> dict[str, Any] | None:
    """None where the component has none, or it is not on this machine and may not be fetched."""
    inside = (
        *(f"{folder}/{_CONFIG_FILES[name]}" for folder in spec.folders_of(name)),
        *[_CONFIG_FILES[name]] * own_folder,
    )
    if location == RANDOM:
        return None
    if Path(location).is_absolute() or download:
        root = fetch(f"model.components.{name}", location, *inside)
        files: list[Path | None] = [root / path for path in inside]
    else:
        files = [cached_file(location, path) for path in inside]
    return next((read_json(path) for path in files if path and path.is_file()), None)


def with_stored_configs(
    spec: DiffusionSpec, base: Config, components: Mapping[str, str], source: str | None, download: bool
) -> Config:
    """`base` with the configs that the components bring. One that brings none has the source's."""
    stored = {
        name: stored_config(spec, name, components[name], download) for name in _CONFIG_FILES if name in components
    }
    if download and not stored.get(SCHEDULER, True) and components[SCHEDULER] != source:
        raise InputError(f"model.components.{SCHEDULER}: {components[SCHEDULER]} has no {_CONFIG_FILES[SCHEDULER]}.")
    if source and not stored.get(VAE, True):
        stored[VAE] = stored_config(spec, VAE, source, download, own_folder=False)
    if transformer := stored.pop(TRANSFORMER, None):
        base = transformer
    return {**base, **{name: config for name, config in stored.items() if config}}

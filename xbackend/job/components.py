"""Locate the components of a diffusion model (transformer, VAE, scheduler, text encoders and tokenizers).

A diffusers "pipeline" is a folder or hub repository with one subfolder per component. `model.source` usually names a
pipeline, and `model.components` can give any component a location of its own.

A "location" is a string: an absolute path, a hub name such as `owner/name`, or `RANDOM` for random weights. Local paths
are always made absolute, so `Path(location).is_absolute()` distinguishes them from hub names. `spec` is the
`DiffusionSpec` of the model family, which lists its components and their subfolder names. `key` is the job key to name
in error messages.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.files.documents import DocumentTable
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, fetch, is_hub_name, read_json
from xbackend.job.stored import tensors_in, without_prefix
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE, DiffusionSpec
from xbackend.spec.family import Config

#: The file that marks the root folder of a diffusers pipeline.
MODEL_INDEX = "model_index.json"
#: The config file name of each component whose config becomes part of the model's config.
_CONFIG_FILES = {TRANSFORMER: "config.json", VAE: "config.json", SCHEDULER: "scheduler_config.json"}
#: Download patterns for everything except weights: configs, shard indexes and tokenizer files.
_SMALL_FILES = (
    *("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "chat_template.jinja"),
)
_WEIGHT_FILES = ("model*.safetensors", "diffusion_pytorch_model*.safetensors")


def place(file: JobFile, text: str) -> str:
    """Convert a path or name from the job file to a location.

    `text` is a hub name if it looks like one, no such local path exists, and it does not end in `.safetensors`.
    `RANDOM` is returned unchanged. Anything else is a path, which is resolved against the job's folder.
    """
    if text == RANDOM:
        return text
    path = file.path(text)
    if is_hub_name(text) and not path.exists() and not text.endswith(".safetensors"):
        return text
    return str(path)


def locations(file: JobFile, spec: DiffusionSpec, source: str | None) -> dict[str, str]:
    """Return the location of each component, keyed by component name. Components without a location are left out.

    In order of precedence, a component's location is:

    1. Its entry in `model.components`.
    2. For a tokenizer, the entry of its text encoder, if that location may contain the tokenizer.
    3. `source`, the location of `model.source`. If that is not a pipeline, it provides only the transformer.
    """
    stated = {}
    for name, text in file.job.model.components.items():
        if name not in spec.components:
            advice = suggest(name, spec.components)
            raise InputError(f"{spec.name} has no component {name} (model.components). {advice}")
        stated[name] = place(file, text)

    implied: dict[str, str] = {}
    if source and _may_be_pipeline(source, spec):
        implied = dict.fromkeys(spec.components, source)
    elif source:
        implied = {TRANSFORMER: source}

    for name, encoder in spec.text_encoders.items():
        if name in stated and _may_contain_tokenizer(stated[name], encoder.tokenizer):
            implied[encoder.tokenizer] = stated[name]
    return implied | stated


def _may_be_pipeline(location: str, spec: DiffusionSpec) -> bool:
    """Return whether the location is a local pipeline or any hub name, which cannot be inspected without a download."""
    path = Path(location)
    return not path.is_absolute() or _component_folder(path, spec, TRANSFORMER) is not None


def _may_contain_tokenizer(location: str, name: str) -> bool:
    """Return whether a text encoder's location contains the tokenizer `name`, or is a hub name and so might."""
    path = Path(location)
    if not path.is_absolute():
        return True
    return (path / name).is_dir() or (path / "tokenizer_config.json").is_file()


def _component_folder(root: Path, spec: DiffusionSpec, name: str) -> Path | None:
    """Return the subfolder of the pipeline `root` that contains the component `name`, or None if there is none."""
    for folder in spec.folders_of(name):
        if (root / folder).is_dir():
            return root / folder
    return None


def locate(spec: DiffusionSpec, name: str, components: Mapping[str, str], weights: bool = True) -> Path:
    """Return the local folder or file of the component `name`, and download it first if it is on the hub.

    `components` maps component names to locations. The location may be a whole pipeline, in which case the component's
    subfolder is returned, or the component itself. With `weights=False`, only configs and tokenizer files are
    downloaded. Raises InputError if the component is not found.
    """
    key = f"model.components.{name}"
    if name not in components:
        raise InputError(
            f"the model has no {name}. Set model.source to a diffusers folder or hub name, or {key} to its place."
        )
    location = components[name]
    wanted = list(_SMALL_FILES)
    if weights:
        wanted += _WEIGHT_FILES

    # A few small files show whether the location is a pipeline, or is the component itself.
    probe_files = [MODEL_INDEX, "config.json"]
    for folder in spec.folders_of(name):
        probe_files += _in_folder(folder, _SMALL_FILES)
    root = fetch(key, location, *probe_files)

    subfolder = _component_folder(root, spec, name)
    if subfolder is not None:
        pipeline = fetch(key, location, *_in_folder(subfolder.name, wanted))
        return pipeline / subfolder.name

    is_pipeline = (root / MODEL_INDEX).exists() or _component_folder(root, spec, TRANSFORMER) is not None
    if is_pipeline:
        raise InputError(f"{location} has no {name}. Set {key} to a folder, file or hub name that has it.")
    if Path(location).is_absolute() and not root.exists():
        raise InputError(f"{key}: there is no {location}. Paths start at the job file, or a script's working folder.")
    return fetch(key, location, *wanted)


def _in_folder(folder: str, patterns: Iterable[str]) -> list[str]:
    return [f"{folder}/{pattern}" for pattern in patterns]


def refuse_foreign(key: str, path: Path, specs: list[DiffusionSpec]) -> None:
    """Raise InputError if `path` is in a format that cannot be loaded.

    That is a checkpoint of another trainer that one of `specs` recognizes, or a file without safetensors tensors.
    """
    tensors = {}
    if path.is_file() and path.suffix == ".safetensors":
        tensors = tensors_in(path)
    for spec in specs:
        spec.refuse_foreign(key, path, tensors)
    if path.is_file() and not tensors:
        raise InputError(f"{key}: {path} is no safetensors file. Convert it, or name a diffusers folder.")


def config_of_file(key: str, path: Path, specs: list[DiffusionSpec]) -> Config:
    """Infer a transformer's config from the tensor shapes in a single safetensors file.

    The first of `specs` that recognizes the shapes provides the config. Raises InputError if none does.
    """
    shapes = {without_prefix(name): tensor.shape for name, tensor in tensors_in(path).items()}
    for spec in specs:
        config = spec.config_of(shapes)
        if config is not None:
            return config

    families = " or ".join(spec.name for spec in specs) or "a diffusion model"
    raise InputError(f"{key}: {path} holds no transformer of {families}. For a language model, name its folder.")


def stored_config(
    spec: DiffusionSpec, name: str, location: str, download: bool, own_folder: bool = True
) -> DocumentTable | None:
    """Read the config file of the component `name` at `location`.

    The file is looked up in the component's subfolder, such as `vae/config.json`. With `own_folder`, it is then looked
    up directly in `location`. Returns None if there is no such file, or if `download` is false and the file is not in
    the hub cache.
    """
    if location == RANDOM:
        return None
    candidates = [f"{folder}/{_CONFIG_FILES[name]}" for folder in spec.folders_of(name)]
    if own_folder:
        candidates.append(_CONFIG_FILES[name])

    files: list[Path | None]
    if download or Path(location).is_absolute():
        root = fetch(f"model.components.{name}", location, *candidates)
        files = [root / candidate for candidate in candidates]
    else:
        files = [cached_file(location, candidate) for candidate in candidates]

    for file in files:
        if file is not None and file.is_file():
            return read_json(file)
    return None


def with_stored_configs(
    spec: DiffusionSpec, base: Config, components: Mapping[str, str], source: str | None, download: bool
) -> Config:
    """Return the transformer's config, with the configs of the VAE and the scheduler nested under their names.

    Args:
        spec: The model family.
        base: The config of `model.source` or of a preset. It is used if the transformer's location has no config.
        components: The location of each component.
        source: The location of `model.source`, or None if the job has none or uses a preset.
        download: Whether configs may be downloaded from the hub.
    """
    stored = {}
    for name in _CONFIG_FILES:
        if name in components:
            stored[name] = stored_config(spec, name, components[name], download)

    lacks_scheduler_config = SCHEDULER in stored and not stored[SCHEDULER]
    if download and lacks_scheduler_config and components[SCHEDULER] != source:
        raise InputError(f"model.components.{SCHEDULER}: {components[SCHEDULER]} has no {_CONFIG_FILES[SCHEDULER]}.")

    # A VAE in a single file has no config, and is taken to be like the source's own.
    lacks_vae_config = VAE in stored and not stored[VAE]
    if source and lacks_vae_config:
        stored[VAE] = stored_config(spec, VAE, source, download, own_folder=False)

    config = dict(stored.get(TRANSFORMER) or base)
    for name in (VAE, SCHEDULER):
        if stored.get(name):
            config[name] = stored[name]
    return config

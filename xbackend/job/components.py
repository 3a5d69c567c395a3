"""Where the components of a diffusion model are: in its diffusers folder, on the hub, or each at a path of its own.

A location is an absolute path or else a hub name, as text.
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

MODEL_INDEX = "model_index.json"
#: The components whose configs are part of the model's.
_CONFIG_FILES = {TRANSFORMER: "config.json", VAE: "config.json", SCHEDULER: "scheduler_config.json"}
_SMALL_FILES = (
    *("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "chat_template.jinja"),
)
_WEIGHT_FILES = ("model*.safetensors", "diffusion_pytorch_model*.safetensors")


def place(file: JobFile, text: str) -> str:
    """Return the location that a job's `text` means: an absolute path, a hub name, or the name for random weights."""
    if text == RANDOM:
        return text
    path = file.path(text)
    if is_hub_name(text) and not path.exists() and not text.endswith(".safetensors"):
        return text
    return str(path)


def locations(file: JobFile, spec: DiffusionSpec, source: str | None) -> dict[str, str]:
    """Return the location of each component that has one: the one in `model.components`, or else `source`.

    A tokenizer that the job does not name is sought beside its encoder first.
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
        if name in stated and _may_hold_tokenizer(stated[name], encoder.tokenizer):
            implied[encoder.tokenizer] = stated[name]
    return implied | stated


def _may_be_pipeline(location: str, spec: DiffusionSpec) -> bool:
    """Return whether the location may hold every component. A hub model is taken to, since nothing is downloaded."""
    path = Path(location)
    return not path.is_absolute() or _component_folder(path, spec, TRANSFORMER) is not None


def _may_hold_tokenizer(location: str, name: str) -> bool:
    """Return whether an encoder's location may hold its tokenizer `name`. A hub model is taken to."""
    path = Path(location)
    if not path.is_absolute():
        return True
    return (path / name).is_dir() or (path / "tokenizer_config.json").is_file()


def _component_folder(root: Path, spec: DiffusionSpec, name: str) -> Path | None:
    """Return the subfolder of a pipeline's folder that holds the component, if there is one."""
    for folder in spec.folders_of(name):
        if (root / folder).is_dir():
            return root / folder
    return None


def locate(spec: DiffusionSpec, name: str, components: Mapping[str, str], weights: bool = True) -> Path:
    """Return the own folder or file of the component `name`, whose location is in `components`.

    A hub model's files are downloaded if need be. Without `weights`, only the component's small files are.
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
    telling_files = [MODEL_INDEX, "config.json"]
    for folder in spec.folders_of(name):
        telling_files += _within(folder, _SMALL_FILES)
    root = fetch(key, location, *telling_files)

    subfolder = _component_folder(root, spec, name)
    if subfolder is not None:
        pipeline = fetch(key, location, *_within(subfolder.name, wanted))
        return pipeline / subfolder.name

    is_pipeline = (root / MODEL_INDEX).exists() or _component_folder(root, spec, TRANSFORMER) is not None
    if is_pipeline:
        raise InputError(f"{location} has no {name}. Set {key} to a folder, file or hub name that has it.")
    if Path(location).is_absolute() and not root.exists():
        raise InputError(f"{key}: there is no {location}. Paths start at the job file, or a script's working folder.")
    return fetch(key, location, *wanted)


def _within(folder: str, patterns: Iterable[str]) -> list[str]:
    return [f"{folder}/{pattern}" for pattern in patterns]


def refuse_foreign(key: str, path: Path, specs: list[DiffusionSpec]) -> None:
    """Raise InputError if `path` is another trainer's checkpoint that one of `specs` knows, or a file of no use."""
    tensors = {}
    if path.is_file() and path.suffix == ".safetensors":
        tensors = tensors_in(path)
    for spec in specs:
        spec.refuse_foreign(key, path, tensors)
    if path.is_file() and not tensors:
        raise InputError(f"{key}: {path} is no safetensors file. Convert it, or name a diffusers folder.")


def config_of_file(key: str, path: Path, specs: list[DiffusionSpec]) -> Config:
    """Infer a transformer's config from the shapes in a single file, by the first of `specs` that knows them."""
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
    """Return the config of the component `name` at `location`, from its subfolder there.

    With `own_folder`, the location may also be the component's own folder. The result is None where there is no
    config, or where it is not on this machine and `download` is false.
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
    """Return the transformer's config, with the configs of the VAE and the scheduler as tables inside it.

    `base` is the source's or the preset's config, and stands in for whatever the components do not bring.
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

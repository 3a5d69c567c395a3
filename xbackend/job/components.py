"""Find and download the components of a diffusion model: transformer, VAE, scheduler, text encoders and tokenizers.

`model.source` usually names a diffusers pipeline, which has one subfolder per component. `model.components` can give
any component a different location. A location is an absolute path, a hub name, or `RANDOM` for random weights.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from xbackend.errors import InputError, suggest
from xbackend.job.file import JobFile
from xbackend.job.hub import fetch, is_hub_name, is_local
from xbackend.spec.diffusion import RANDOM, TRANSFORMER, DiffusionSpec

#: The file that marks the root folder of a diffusers pipeline.
MODEL_INDEX = "model_index.json"
#: Download patterns for everything except weights: configs, shard indexes and tokenizer files.
_CONFIG_AND_TOKENIZER_FILES = (
    *("*config.json", "*.index.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "spiece.model", "tokenizer.model", "chat_template.jinja"),
)
_WEIGHT_FILES = ("model*.safetensors", "diffusion_pytorch_model*.safetensors")


def resolve_location(file: JobFile, text: str) -> str:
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


def find_component_locations(file: JobFile, spec: DiffusionSpec, source: str | None) -> dict[str, str]:
    """Return the location of each component, keyed by component name. Components without a location are left out.

    In order of precedence, a component's location is:

    1. Its entry in `model.components`.
    2. For a tokenizer, the entry of its text encoder, if that location may contain the tokenizer.
    3. `source`, the location of `model.source`. If that is not a pipeline, it provides only the transformer.
    """
    explicit = {}
    for name, text in file.job.model.components.items():
        if name not in spec.components:
            advice = suggest(name, spec.components)
            raise InputError(f"{spec.name} has no component {name} (model.components). {advice}")
        explicit[name] = resolve_location(file, text)

    defaults: dict[str, str] = {}
    if source and _may_be_pipeline(source, spec):
        defaults = dict.fromkeys(spec.components, source)
    elif source:
        defaults = {TRANSFORMER: source}

    for name, encoder in spec.text_encoders.items():
        if name in explicit and _may_contain_tokenizer(explicit[name], encoder.tokenizer):
            defaults[encoder.tokenizer] = explicit[name]
    return defaults | explicit


def _may_be_pipeline(location: str, spec: DiffusionSpec) -> bool:
    """Return whether the location is a local pipeline or any hub name, which cannot be inspected without a download."""
    return not is_local(location) or _find_component_folder(Path(location), spec, TRANSFORMER) is not None


def _may_contain_tokenizer(location: str, name: str) -> bool:
    """Return whether a text encoder's location contains the tokenizer `name`, or is a hub name and so might."""
    if not is_local(location):
        return True
    path = Path(location)
    return (path / name).is_dir() or (path / "tokenizer_config.json").is_file()


def _find_component_folder(root: Path, spec: DiffusionSpec, name: str) -> Path | None:
    """Return the subfolder of the pipeline `root` that contains the component `name`, or None if there is none."""
    for folder in spec.folders_of(name):
        if (root / folder).is_dir():
            return root / folder
    return None


def fetch_component(spec: DiffusionSpec, name: str, components: Mapping[str, str], *, weights: bool = True) -> Path:
    """Return the local folder or file of the component `name`, and download it first if it is on the hub.

    `components` maps component names to locations. The location may be a whole pipeline, in which case the component's
    subfolder is returned, or the component itself. With `weights=False`, only configs and tokenizer files are
    downloaded. Raises InputError if the component is not found.
    """
    job_key = f"model.components.{name}"
    if name not in components:
        raise InputError(
            f"the model has no {name}. Set model.source to a diffusers folder or hub name, "
            f"or {job_key} to its location."
        )
    location = components[name]
    patterns = list(_CONFIG_AND_TOKENIZER_FILES)
    if weights:
        patterns += _WEIGHT_FILES

    # A few small files show whether the location is a pipeline, or is the component itself.
    probe_files = [MODEL_INDEX, "config.json"]
    for folder in spec.folders_of(name):
        probe_files += _prefix_with_folder(folder, _CONFIG_AND_TOKENIZER_FILES)
    root = fetch(job_key, location, *probe_files)

    subfolder = _find_component_folder(root, spec, name)
    if subfolder is not None:
        pipeline = fetch(job_key, location, *_prefix_with_folder(subfolder.name, patterns))
        return pipeline / subfolder.name

    is_pipeline = (root / MODEL_INDEX).exists() or _find_component_folder(root, spec, TRANSFORMER) is not None
    if is_pipeline:
        raise InputError(f"{location} has no {name}. Set {job_key} to a folder, file or hub name that has it.")
    if is_local(location) and not root.exists():
        raise InputError(
            f"{job_key}: there is no {location}. Paths start at the job file, or a script's working folder."
        )
    return fetch(job_key, location, *patterns)


def _prefix_with_folder(folder: str, patterns: Iterable[str]) -> list[str]:
    return [f"{folder}/{pattern}" for pattern in patterns]

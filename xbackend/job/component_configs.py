"""Read the configs of a diffusion model's components, or infer the transformer's config from a single weight file."""

from collections.abc import Mapping
from pathlib import Path

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.hub import cached_file, fetch, is_local, read_json
from xbackend.job.stored import StoredTensor, read_tensor_headers, strip_comfyui_prefix
from xbackend.spec.diffusion import RANDOM, SCHEDULER, TRANSFORMER, VAE, DiffusionSpec
from xbackend.spec.family import Config

#: The config file name of each component whose config becomes part of the model's config.
_CONFIG_FILES = {TRANSFORMER: "config.json", VAE: "config.json", SCHEDULER: "scheduler_config.json"}


def read_single_file_tensors(path: Path) -> dict[str, StoredTensor]:
    """Return the tensors in the header of `path` if it is a safetensors file, and an empty dict for any other path."""
    if path.is_file() and path.suffix == ".safetensors":
        return read_tensor_headers(path)
    return {}


def require_supported_format(
    job_key: str, path: Path, tensors: Mapping[str, StoredTensor], families: list[DiffusionSpec]
) -> None:
    """Raise InputError if `path` is another trainer's checkpoint, or is a file without any safetensors tensors.

    Args:
        job_key: The job key that names `path`, for error messages.
        path: A model's folder or file.
        tensors: The result of `read_single_file_tensors(path)`.
        families: The model families, each of which recognizes other trainers' formats of its own models.
    """
    for family in families:
        family.refuse_foreign(job_key, path, tensors)
    if path.is_file() and path.match("pytorch_model*.bin*"):
        raise InputError(f"{job_key}: {path} is not a safetensors file. For a language model, name its folder.")
    if path.is_file() and not tensors:
        raise InputError(f"{job_key}: {path} is not a safetensors file. Convert it, or name a diffusers folder.")


def infer_transformer_config(
    job_key: str, path: Path, tensors: Mapping[str, StoredTensor], families: list[DiffusionSpec]
) -> Config:
    """Infer a transformer's config from the shapes of the `tensors` in the single safetensors file `path`.

    The first of `families` that recognizes the shapes provides the config. Raises InputError if none does.
    """
    shapes = {strip_comfyui_prefix(name): tensor.shape for name, tensor in tensors.items()}
    for family in families:
        config = family.config_of(shapes)
        if config is not None:
            return config

    names = " or ".join(family.name for family in families) or "a diffusion model"
    raise InputError(f"{job_key}: {path} holds no transformer of {names}. For a language model, name its folder.")


def read_component_config(
    family: DiffusionSpec, name: str, location: str, *, download: bool, subfolder_only: bool = False
) -> DocumentTable | None:
    """Read the config file of the component `name` at `location`, which is an absolute path or a hub name.

    The file is looked up in the component's subfolder, such as `vae/config.json`, and then, unless `subfolder_only`,
    directly in `location`. Returns None if there is no such file, or if `download` is false and the file is not in the
    hub cache.
    """
    if location == RANDOM:
        return None
    candidates = [f"{folder}/{_CONFIG_FILES[name]}" for folder in family.folders_of(name)]
    if not subfolder_only:
        candidates.append(_CONFIG_FILES[name])

    files: list[Path | None]
    if download or is_local(location):
        root = fetch(f"model.components.{name}", location, *candidates)
        files = [root / candidate for candidate in candidates]
    else:
        files = [cached_file(location, candidate) for candidate in candidates]

    for file in files:
        if file is not None and file.is_file():
            return read_json(file)
    return None


def read_pipeline_config(
    family: DiffusionSpec,
    *,
    fallback_config: Config,
    locations: Mapping[str, str],
    source_location: str | None,
    download: bool,
) -> Config:
    """Return the transformer's config, with the configs of the VAE and the scheduler nested under their names.

    Args:
        family: The model family.
        fallback_config: The config of `model.source` or of a preset, for a transformer that has no config file.
        locations: The absolute path or hub name of each component.
        source_location: The absolute path or hub name of `model.source`. None if the job has none or uses a preset.
        download: Whether configs may be downloaded from the hub.
    """
    configs = {}
    for name in _CONFIG_FILES:
        if name in locations:
            configs[name] = read_component_config(family, name, locations[name], download=download)

    has_explicit_scheduler = SCHEDULER in locations and locations[SCHEDULER] != source_location
    if download and has_explicit_scheduler and not configs[SCHEDULER]:
        raise InputError(f"model.components.{SCHEDULER}: {locations[SCHEDULER]} has no {_CONFIG_FILES[SCHEDULER]}.")

    # A VAE in a single file has no config, so it gets the config of the VAE in `model.source`.
    if source_location and VAE in locations and not configs[VAE]:
        configs[VAE] = read_component_config(family, VAE, source_location, download=download, subfolder_only=True)

    config = dict(configs.get(TRANSFORMER) or fallback_config)
    for name in (VAE, SCHEDULER):
        if configs.get(name):
            config[name] = configs[name]
    return config

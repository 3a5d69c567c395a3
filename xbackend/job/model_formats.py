"""The two storage formats of pretrained models: a transformers folder, and a diffusers pipeline of components.

`ModelFormat` hides the difference, so that the code that resolves a model treats language and diffusion models alike.
Throughout, `location` is an absolute path or a hub name.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job.adapters import ADAPTER_FORMATS, PEFT_CONFIG
from xbackend.job.component_configs import (
    read_component_config,
    read_pipeline_config,
    read_single_file_tensors,
    require_supported_format,
)
from xbackend.job.components import fetch_component, find_component_locations
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, fetch, is_local, read_json
from xbackend.job.presets import guess_preset_from_names
from xbackend.job.schema import Model
from xbackend.job.weight_files import find_transformers_files
from xbackend.spec.diffusion import RANDOM, TRANSFORMER, DiffusionSpec
from xbackend.spec.family import Config, FamilySpec

#: The files of a transformers model on the hub that training needs, besides its config and its tokenizer.
_TRANSFORMERS_FILES = (
    "model*.safetensors",
    "model*.index.json",
    "generation_config.json",
    PEFT_CONFIG,
    ADAPTER_FORMATS["peft"].file,
)
_PICKLED_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class StoredModel:
    """A model as its files describe it, before the job's overrides."""

    config: Config
    #: The absolute path or hub name of the trained model's weights. None if it has none.
    location: str | None
    #: The absolute path or hub name of each of a pipeline's components.
    components: Mapping[str, str] = field(default_factory=dict)


class ModelFormat(ABC):
    """The operations that differ between the storage formats."""

    #: Whether the stock loader applies a PEFT adapter that lies beside the weights.
    applies_adapter_beside_weights: bool

    @abstractmethod
    def with_components(self, source: StoredModel, file: JobFile, *, download: bool) -> StoredModel:
        """Return `source`, which was read from `model.source`, combined with the job's `model.components`."""

    @abstractmethod
    def fetch_weights(self, location: str) -> Path:
        """Return the folder or file of the trained model's weights, which are downloaded if need be."""

    @abstractmethod
    def stored_config(self, location: str) -> Config | None:
        """Return the unmodified config at `location`, or None if it does not exist or is not available."""

    def guess_preset(self, table: Model) -> str | None:
        """Guess a built-in config (a preset) from the names in `[model]`, without reading files. None if none fits."""
        return None


class TransformersFolder(ModelFormat):
    """One folder with a config, the weights and a tokenizer."""

    applies_adapter_beside_weights = True

    def __init__(self, family: FamilySpec) -> None:
        self._family = family

    def with_components(self, source: StoredModel, file: JobFile, *, download: bool) -> StoredModel:
        if file.job.model.components:
            raise InputError(
                f"model.components is for diffusion models, but {self._family.name} is not one. Leave it out."
            )
        return source

    def fetch_weights(self, location: str) -> Path:
        folder = fetch("model.source", location, *_TRANSFORMERS_FILES)
        # Many models are published in both formats, and only one of them is downloaded.
        if not is_local(location) and find_transformers_files(folder) is None:
            return fetch("model.source", location, *_PICKLED_FILES)
        return folder

    def stored_config(self, location: str) -> Config | None:
        file: Path | None
        try:
            file = fetch("model.source", location, "config.json") / "config.json"
        except InputError:
            file = cached_file(location, "config.json")
        if file is None or not file.is_file():
            return None
        return read_json(file)


class DiffusersPipeline(ModelFormat):
    """A transformer with its VAE, scheduler and text encoders, each of which may have a location of its own."""

    applies_adapter_beside_weights = False

    def __init__(self, family: DiffusionSpec) -> None:
        self._family = family

    def with_components(self, source: StoredModel, file: JobFile, *, download: bool) -> StoredModel:
        locations = find_component_locations(file, self._family, source.location)
        for name in file.job.model.components:
            if is_local(locations[name]):
                path = Path(locations[name])
                tensors = read_single_file_tensors(path)
                require_supported_format(f"model.components.{name}", path, tensors, [self._family])

        config = read_pipeline_config(
            self._family,
            fallback_config=source.config,
            locations=locations,
            source_location=source.location,
            download=download,
        )
        transformer = locations.get(TRANSFORMER)
        if transformer == RANDOM:
            transformer = None
        return StoredModel(config=config, location=transformer, components=locations)

    def fetch_weights(self, location: str) -> Path:
        return fetch_component(self._family, TRANSFORMER, {TRANSFORMER: location})

    def stored_config(self, location: str) -> Config | None:
        return read_component_config(self._family, TRANSFORMER, location, download=False)

    def guess_preset(self, table: Model) -> str | None:
        names = [table.components.get(TRANSFORMER, ""), table.source or ""]
        return guess_preset_from_names(self._family, names)


def get_model_format(family: FamilySpec) -> ModelFormat:
    """Return the format in which the family's models are stored."""
    if isinstance(family, DiffusionSpec):
        return DiffusersPipeline(family)
    return TransformersFolder(family)


def select_diffusion_families(families: list[FamilySpec]) -> list[DiffusionSpec]:
    """Return the diffusion families among `families`."""
    return [family for family in families if isinstance(family, DiffusionSpec)]

"""The two storage formats of pretrained models: a transformers folder, and a diffusers pipeline of components.

`job.model` calls `format_of(family)` and uses the result, so that it does not have to distinguish language models from
diffusion models. A "location" is an absolute path or a hub name. A "preset" is a config that a model family ships under
a name.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from xbackend.errors import InputError
from xbackend.job import components
from xbackend.job.adapters import FORMS, PEFT_CONFIG
from xbackend.job.file import JobFile
from xbackend.job.hub import cached_file, fetch, read_json
from xbackend.job.presets import preset_for
from xbackend.job.schema import Model
from xbackend.spec.diffusion import RANDOM, TRANSFORMER, DiffusionSpec
from xbackend.spec.family import Config, FamilySpec

#: The files of a transformers model on the hub that training needs, besides its config and its tokenizer.
_TRANSFORMERS_FILES = (
    "model*.safetensors",
    "model*.index.json",
    "generation_config.json",
    PEFT_CONFIG,
    FORMS["peft"].file,
)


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

    def preset_by_name(self, table: Model) -> str | None:
        """Guess a preset from the paths and names in the `[model]` table, or return None. No file is read."""
        return None


class TransformersFolder(ModelFormat):
    """One folder with a config, the weights and a tokenizer."""

    applies_adapter_beside_weights = True

    def __init__(self, family: FamilySpec) -> None:
        self._family = family

    def with_components(self, source: StoredModel, file: JobFile, *, download: bool) -> StoredModel:
        if file.job.model.components:
            raise InputError(
                f"model.components is for diffusion models, and {self._family.name} is none. Leave it out."
            )
        return source

    def fetch_weights(self, location: str) -> Path:
        return fetch("model.source", location, *_TRANSFORMERS_FILES)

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
        locations = components.locations(file, self._family, source.location)
        for name in file.job.model.components:
            path = Path(locations[name])
            if path.is_absolute():
                components.refuse_foreign(f"model.components.{name}", path, [self._family])

        config = components.with_stored_configs(
            self._family, source.config, components=locations, source=source.location, download=download
        )
        transformer = locations.get(TRANSFORMER)
        if transformer == RANDOM:
            transformer = None
        return StoredModel(config=config, location=transformer, components=locations)

    def fetch_weights(self, location: str) -> Path:
        return components.locate(self._family, TRANSFORMER, {TRANSFORMER: location})

    def stored_config(self, location: str) -> Config | None:
        return components.stored_config(self._family, TRANSFORMER, location, download=False)

    def preset_by_name(self, table: Model) -> str | None:
        names = [table.components.get(TRANSFORMER, ""), table.source or ""]
        return preset_for(self._family, names)


def format_of(family: FamilySpec) -> ModelFormat:
    """Return the form in which the family's models are stored."""
    if isinstance(family, DiffusionSpec):
        return DiffusersPipeline(family)
    return TransformersFolder(family)


def pipeline_families(families: list[FamilySpec]) -> list[DiffusionSpec]:
    """Return those of the families whose models are pipelines."""
    return [family for family in families if isinstance(family, DiffusionSpec)]

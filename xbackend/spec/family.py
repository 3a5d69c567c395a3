"""The torch-free half of a model family: presets, and the sizes that a layout must fit."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from xbackend.secrets import has_credential
from xbackend.spec.registry import load_runtime

if TYPE_CHECKING:
    from xbackend.family import Family
    from xbackend.job.stored import StoredTensor
    from xbackend.spec.diffusion import DiffusionRules

#: A model's configuration, in upstream's names.
Config = Mapping[str, Any]


def without_login(config: Config) -> dict[str, Any]:
    """The libraries note in a config where it was loaded from, which can be an address with a password in it."""
    return {
        key: value for key, value in config.items() if not (key.endswith("name_or_path") and has_credential(str(value)))
    }


@dataclass(frozen=True)
class ModelSizes:
    layers: int
    width: int
    #: What tensor parallelism must divide, by the name to show a user.
    split_by_tp: Mapping[str, int]
    vocabulary: int = 0
    positions: int = 0
    #: A learned table cannot go past `positions`; rotary embeddings can.
    positions_are_learned: bool = False
    #: What a diffusion model has in place of the three above.
    diffusion: "DiffusionRules | None" = None

    @property
    def default_task(self) -> str:
        """The task that trains such a model where the job names none."""
        if self.diffusion:
            return self.diffusion.default_task
        return FamilySpec.default_task


@dataclass(frozen=True)
class ConfigChange:
    value: object
    #: What in the weights calls for it, such as "its head differs from its embedding".
    reason: str


class FamilySpec(ABC):
    """What an entry point in `xbackend.models` names."""

    name: str
    #: The values of `model_type`, or diffusers' `_class_name`, in a config.json that mean this family.
    model_types: Collection[str]
    presets: Mapping[str, Config]
    #: `module:class` of the `Family`, which takes the config and the name of the training precision.
    runtime: str
    #: The task that trains the family's models where the job names none.
    default_task: str = "pretraining"

    @property
    def components(self) -> list[str]:
        """The parts of a model that is published as a pipeline of several. A model in one folder has none."""
        return []

    def toy_components(self) -> dict[str, str]:
        """Return the `model.components` with which a rehearsal needs none of the model's files."""
        return {}

    def read_config(self, stored: Config) -> Config:
        """What the stock loader makes of a source's config.json, before any override."""
        return stored

    @abstractmethod
    def merge(self, base: Config, overrides: Config) -> Config:
        """A source's config with the job's `model.config` applied. Raises InputError for a bad key or value."""

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """The config of a run that began in checkpoint format 1, and must go on as the model that it began as."""
        return self.merge(base, overrides)

    def config_warnings(self, config: Config) -> list[str]:
        """Where the stock loader, and so the job, makes something of a merged config that its author hardly meant."""
        return []

    def changes_by_weights(self, config: Config, tensors: Mapping[str, "StoredTensor"]) -> Mapping[str, ConfigChange]:
        """By key, where the stock loader departs from a merged config because of what the weights hold."""
        return {}

    @abstractmethod
    def sizes(self, config: Config) -> ModelSizes:
        """The sizes of a merged config."""

    @abstractmethod
    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """The same architecture at toy size, with `layers` blocks and head counts that `heads` divides."""

    @abstractmethod
    def with_layers(self, config: Config, layers: int) -> Config:
        """The same model, cut to its first `layers` blocks."""

    @abstractmethod
    def without_dropout(self, config: Config) -> Config: ...

    @abstractmethod
    def identity(self, config: Config) -> Config:
        """The keys that make it this model and no other. A run resumes whatever becomes of the rest."""

    def base_identity(self, config: Config) -> Config:
        """The part of `identity` on which it depends what an adapter computes on this base."""
        return self.identity(config)

    def load(self, config: Config, precision: str) -> "Family":
        family: Family = load_runtime(self.name, self.runtime)(config, precision)
        return family

"""The torch-free half of a model family: presets, and the sizes that a layout must fit."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.secrets import has_credential
from xbackend.spec.registry import load_runtime

if TYPE_CHECKING:
    from xbackend.family import Family
    from xbackend.job.stored import StoredTensor
    from xbackend.spec.diffusion import DiffusionRules

#: A model's configuration, in upstream's names.
Config = Mapping[str, DocumentValue]


def without_login(config: Config) -> DocumentTable:
    """Return the config without the libraries' note of where it came from, if that address has a password in it."""
    kept = {}
    for key, value in config.items():
        holds_login = key.endswith("name_or_path") and has_credential(str(value))
        if not holds_login:
            kept[key] = value
    return kept


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model that a layout and the data must fit."""

    layers: int
    width: int
    #: The counts that the tensor-parallel degree must divide, by the name to show a user.
    split_by_tp: Mapping[str, int]
    vocabulary: int = 0
    positions: int = 0
    #: Whether positions are a learned table, which cannot go past `positions` as rotary embeddings can.
    positions_are_learned: bool = False
    #: What a diffusion model has in place of a vocabulary and positions.
    diffusion: "DiffusionRules | None" = None

    @property
    def default_task(self) -> str:
        """The task that trains such a model where the job names none."""
        if self.diffusion:
            return self.diffusion.default_task
        return FamilySpec.default_task


@dataclass(frozen=True)
class ConfigChange:
    """The value that a model's weights force on a key of its config."""

    value: object
    #: What in the weights calls for it, such as "its head differs from its embedding".
    reason: str


class FamilySpec(ABC):
    """A model family, as far as it can be known without torch. An entry point in `xbackend.models` names one."""

    name: str
    #: The values of `model_type`, or diffusers' `_class_name`, in a config.json that mean this family.
    model_types: Collection[str]
    #: Configs without weights, by the names that `model.source` may give.
    presets: Mapping[str, Config]
    #: `module:class` of the `Family`, which takes the config and the name of the training precision.
    runtime: str
    #: The task that trains the family's models where the job names none.
    default_task: str = "pretraining"
    #: The config's keys for the number of blocks and for their width. To be planned, a job without a source must
    #: state both.
    depth_and_width_keys: Collection[str] = ()
    #: The config's keys for the width of the feed-forward layers.
    feed_forward_keys: Collection[str] = ()

    @property
    def components(self) -> list[str]:
        """The parts of a model that is published as a pipeline of several. A model in one folder has none."""
        return []

    def toy_components(self) -> dict[str, str]:
        """Return the `model.components` with which a rehearsal needs none of the model's files."""
        return {}

    def read_config(self, stored: Config) -> Config:
        """Return what the stock loader makes of a source's config.json, before any override."""
        return stored

    @abstractmethod
    def merge(self, base: Config, overrides: Config) -> Config:
        """Return a source's config with the job's `model.config` applied. Raises InputError for a bad key or value."""

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """Merge for a run that began in checkpoint format 1, and must go on as the model that it began as."""
        return self.merge(base, overrides)

    def config_warnings(self, config: Config) -> list[str]:
        """Warn where the stock loader, and so the job, reads a merged config as its author hardly meant it."""
        return []

    def changes_by_weights(self, config: Config, tensors: Mapping[str, "StoredTensor"]) -> Mapping[str, ConfigChange]:
        """Return the keys in which the stock loader departs from a merged config because of what the weights hold."""
        return {}

    @abstractmethod
    def sizes(self, config: Config) -> ModelSizes:
        """Return the sizes of a merged config."""

    @abstractmethod
    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """Return the same architecture at toy size, with `layers` blocks and head counts that `heads` divides."""

    @abstractmethod
    def with_layers(self, config: Config, layers: int) -> Config:
        """Return the config of the same model, cut to its first `layers` blocks."""

    @abstractmethod
    def without_dropout(self, config: Config) -> Config:
        """Return the config with every dropout turned off."""

    @abstractmethod
    def identity(self, config: Config) -> Config:
        """Return the keys that make it this model and no other. A run resumes whatever becomes of the rest."""

    def base_identity(self, config: Config) -> Config:
        """Return the part of `identity` that decides what an adapter computes on this base."""
        return self.identity(config)

    def load(self, config: Config, precision: str) -> "Family":
        """Import the runtime half, and build it for a merged config."""
        family_class = load_runtime(self.name, self.runtime)
        family: Family = family_class(config, precision)
        return family

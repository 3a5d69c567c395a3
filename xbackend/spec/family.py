"""The interface that describes a model family (one architecture, such as llama) without importing torch.

A `FamilySpec` works on configs only, and reproduces how `from_pretrained` of transformers or diffusers interprets them.
The `Family` class that builds the actual model is imported only by `FamilySpec.load`. A merged config is one that
`merge` has returned, with the job's `model.config` applied.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from xbackend.files.documents import DocumentTable, DocumentValue
from xbackend.secrets import has_credential
from xbackend.spec.registry import load_runtime

if TYPE_CHECKING:
    from xbackend.family import Family
    from xbackend.job.stored import StoredTensor
    from xbackend.spec.diffusion import DiffusionRules

#: A model's config, with the key names of transformers or diffusers.
Config = Mapping[str, DocumentValue]


def drop_paths_with_credentials(config: Config) -> DocumentTable:
    """Return the config without any `*name_or_path` key whose value contains a token or a password."""
    kept = {}
    for key, value in config.items():
        has_secret = key.endswith("name_or_path") and has_credential(str(value))
        if not has_secret:
            kept[key] = value
    return kept


@dataclass(frozen=True)
class ExpertSizes:
    """What a job may ask of a model's routed experts."""

    #: The number of routed experts in a layer, which `parallel.ep` must divide. If layers differ, their common divisor.
    count: int
    #: The config's coefficient of the balancing loss, or 0 if it has none.
    balance_weight: float = 0.0
    #: For messages: the config's key of that coefficient, or the formula that converts it.
    balance_origin: str = ""
    #: Whether the engines dispatch the tokens. If not, the model's own code runs all the experts on every rank.
    is_dispatched: bool = True
    #: Whether every layer's router is known, as the balancing loss needs.
    has_routers: bool = True
    #: Whether every router has a bias for bias balancing to move.
    has_bias: bool = False


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model that a layout and the data must fit."""

    layers: int
    width: int
    #: The dimensions that the tensor-parallel degree must divide, keyed by a name for messages, such as "heads".
    split_by_tp: Mapping[str, int]
    #: The vocabulary size, or 0 for a model without one.
    vocabulary: int = 0
    #: The maximum sequence length in the config, or 0 for a model without one.
    positions: int = 0
    #: Whether positions are a learned table, which cannot go past `positions` as rotary embeddings can.
    positions_are_learned: bool = False
    #: The shape constraints of a diffusion model. None for a language model.
    diffusion: "DiffusionRules | None" = None
    #: The input widths of the row-parallel layers, keyed by a name for messages. Under NF4, each rank's share of them
    #: must be whole blocks. A family that states none is checked only when its workers start.
    row_parallel_inputs: Mapping[str, int] = field(default_factory=dict)
    #: Whether each document needs a row of its own, padded to the longest of its micro-batch.
    pads_documents: bool = False
    #: Why the model cannot take an axis, as a clause, by the axis's key in `[parallel]`, such as "tp".
    refused_axes: Mapping[str, str] = field(default_factory=dict)
    #: None for a model without routed experts.
    experts: ExpertSizes | None = None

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
    #: Why the weights require this value, such as "its head differs from its embedding".
    reason: str


class FamilySpec(ABC):
    """The description of one family. Each entry point in the group `xbackend.models` refers to an instance."""

    name: str
    #: The values of `model_type`, or diffusers' `_class_name`, in a config.json that mean this family.
    model_types: Collection[str]
    #: Configs without weights, by the names that `model.source` may give.
    presets: Mapping[str, Config]
    #: `module:class` of the `Family`, which takes the config and the name of the training precision.
    runtime: str
    #: The task that trains the family's models where the job names none.
    default_task: str = "pretraining"
    #: Whether the family takes batches of joined documents, and keeps their attention and positions apart.
    separates_documents: bool = False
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

    def list_fallback_types(self) -> Collection[str]:
        """Return the model types that this family takes if no family has them in `model_types`. This may be slow."""
        return ()

    def read_config(self, stored: Config) -> Config:
        """Return the contents of a config.json as `from_pretrained` interprets them, before any override."""
        return stored

    @abstractmethod
    def merge(self, base: Config, overrides: Config) -> Config:
        """Return a source's config with the job's `model.config` applied. Raises InputError for a bad key or value."""

    def merge_as_format_1(self, base: Config, overrides: Config) -> Config:
        """Merge as the earlier release that wrote checkpoint format 1 did, so that its runs resume the same model."""
        return self.merge(base, overrides)

    def config_warnings(self, config: Config) -> list[str]:
        """Return warnings about keys of a merged config that `from_pretrained` interprets in a surprising way."""
        return []

    def changes_by_weights(self, config: Config, tensors: Mapping[str, "StoredTensor"]) -> Mapping[str, ConfigChange]:
        """Return the config keys that `from_pretrained` would change to match the stored `tensors`.

        For example, it does not tie the output head to the embedding if the file has different values for the two.
        """
        return {}

    def find_head(self, tensors: Mapping[str, "StoredTensor"]) -> "StoredTensor | None":
        """Return the weight of a language model's output head, (vocabulary, width), among the stored `tensors`."""
        return None

    @abstractmethod
    def sizes(self, config: Config) -> ModelSizes:
        """Return the sizes of a merged config."""

    @abstractmethod
    def toy(self, config: Config, layers: int, heads: int) -> Config:
        """Return the same architecture at toy size, with `layers` blocks and head counts that `heads` divides."""

    def toy_for_proof(self, config: Config) -> Config | None:
        """Return a toy-sized config whose training is compared with the stock model's before a job starts.

        None stands for a family whose own tests make that comparison for all its models.
        """
        return None

    def with_vocabulary(self, config: Config, size: int) -> Config:
        """Return the config of the same model with `size` rows in its embedding and its head."""
        return {**config, "vocab_size": size}

    @abstractmethod
    def with_layers(self, config: Config, layers: int) -> Config:
        """Return the config of the same model, cut to its first `layers` blocks."""

    @abstractmethod
    def without_dropout(self, config: Config) -> Config:
        """Return the config with every dropout turned off."""

    @abstractmethod
    def identity(self, config: Config) -> Config:
        """Return the part of the config that defines the model. A run can resume only if this part is unchanged."""

    def base_identity(self, config: Config) -> Config:
        """Return the part of `identity` that must be unchanged for a LoRA adapter to behave the same on this model."""
        return self.identity(config)

    def load(self, config: Config, precision: str) -> "Family":
        """Import the `Family` class that `runtime` names, and construct it for a merged config."""
        family_class = load_runtime(self.name, self.runtime)
        family: Family = family_class(config, precision)
        return family

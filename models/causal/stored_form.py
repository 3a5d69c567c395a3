"""The files of any transformers language model: their names and forms, and the parts that only pass through a run."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from xbackend.errors import InputError
from xbackend.family import StockModel
from xbackend.job.stored import StoredTensor
from xbackend.job.stored_form import SavedGroup, StoredForm
from xbackend.libraries.transformers_compat import get_ignored_tensor_patterns
from xbackend.libraries.transformers_conversion_compat import (
    Conversion,
    build_without_values,
    is_kept_in_fp32,
    plan_loading,
    plan_saving,
)
from xbackend.seeds import derive_seed

from .conversions import convert_stored
from .structure import list_ancestors
from .wrappers import Wrapper, find_wrapper

if TYPE_CHECKING:
    from .family import CausalFamily


class TransformersForm(StoredForm):
    """Reads what `from_pretrained` reads, and writes what `save_pretrained` writes."""

    def __init__(self, family: "CausalFamily") -> None:
        self._family = family
        #: The source that was read last, and the result. A run asks for it once for each tensor.
        self._last_stored: Mapping[str, StoredTensor] | None = None
        self._last_converted: Mapping[str, StoredTensor] = {}

    @functools.cached_property
    def _model(self) -> StockModel:
        with torch.device("meta"):
            return self._family.build_plain()

    @functools.cached_property
    def wrapper(self) -> Wrapper:
        """The model that the files describe, on the meta device."""
        return find_wrapper(self._family.config, self._model, self._family.dtype)

    @functools.cached_property
    def idle_names(self) -> frozenset[str]:
        structure = self._family.traits.structure
        names = list(self._model.state_dict())
        prefixes = tuple(f"{name}." for name in (*structure.input_modules, structure.blocks, *structure.output_modules))
        used = {self._family.upstream_name(name) for name in names if name.startswith(prefixes)}
        # The parameters beside the list of blocks belong to a unit too.
        for ancestor in list_ancestors(structure.blocks):
            own_parameters = self._model.get_submodule(ancestor).named_parameters(ancestor, recurse=False)
            used.update(name for name, _ in own_parameters)
        return frozenset(name for name in names if self._family.upstream_name(name) not in used)

    @functools.cached_property
    def _carried_names(self) -> list[str]:
        """The wrapper's names of its tensors that are not trained."""
        trained = {self.wrapper.rename(name) for name in self._model.state_dict() if name not in self.idle_names}
        return [name for name in self.wrapper.model.state_dict() if name not in trained]

    @functools.cached_property
    def carried_parts(self) -> Sequence[str]:
        carried = set(self._carried_names)
        trained_owners: set[str] = set()
        for name in self.wrapper.model.state_dict():
            if name not in carried:
                trained_owners.update(_list_prefixes(name))

        parts = []
        for name in self._carried_names:
            parts.append(next(prefix for prefix in _list_prefixes(name) if prefix not in trained_owners))
        return list(dict.fromkeys(parts))

    def read(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        if stored is not self._last_stored and stored != self._last_stored:
            self._last_converted = self._convert(stored)
        self._last_stored = stored
        return self._last_converted

    def _convert(self, stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Return the tensors that the language model's conversions find, and then those that its wrapper's do."""
        converted = convert_stored(self._model, stored)
        if self.wrapper.model is self._model:
            return converted

        in_wrapper = convert_stored(self.wrapper.model, stored)
        for name in self._model.state_dict():
            if name not in converted and self.wrapper.rename(name) in in_wrapper:
                converted[name] = in_wrapper[self.wrapper.rename(name)]
        return converted

    def find_carried(self, stored: Mapping[str, StoredTensor]) -> list[str]:
        """Also return the tensors that the wrapper ignores on purpose, such as those for multi-token prediction."""
        if not self._carried_names:
            return []

        converted = convert_stored(self.wrapper.model, stored)
        keys: set[str] = set()
        for names in _group_tied(self.wrapper.model, self._carried_names):
            found = [converted[name] for name in names if name in converted]
            if not found:
                folder = next(iter(stored.values())).file.parent
                raise InputError(
                    f"{folder} has no weights for {names[0]}, which is not trained, but which an export must have. "
                    "Name the whole model in model.source, or a folder with the language model's own config."
                )
            keys.update(part.key for tensor in found for part in tensor.list_file_tensors())

        return [name for name, tensor in stored.items() if tensor.key in keys] + self.find_ignored(stored)

    def find_ignored(self, stored: Mapping[str, StoredTensor]) -> list[str]:
        patterns = get_ignored_tensor_patterns(self.wrapper.model)
        matching = [name for name in stored if any(re.search(pattern, name) for pattern in patterns)]
        # Old files have masks that match too, and are not worth a word.
        if not any(name.endswith(".weight") for name in matching):
            return []
        placed = {name for conversion in plan_loading(self.wrapper.model, matching) for name in conversion.names}
        return [name for name in matching if name not in placed]

    def draw_carried(self, seed: int) -> dict[str, Tensor]:
        """transformers initializes the carried tensors, in a wrapper whose other tensors stay on the meta device."""
        wrapper = build_without_values(type(self.wrapper.model), self.wrapper.model.config, self._family.dtype)
        names = [tied[0] for tied in _group_tied(wrapper, self._carried_names)]
        for name in names:
            owner_name, _, attribute = name.rpartition(".")
            owner = wrapper.get_submodule(owner_name)
            meta = getattr(owner, attribute)
            zeros = torch.zeros_like(meta, device="cpu")
            setattr(owner, attribute, nn.Parameter(zeros) if isinstance(meta, nn.Parameter) else zeros)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "carried"))
            wrapper.initialize_weights()

        state = wrapper.state_dict()
        drawn = {}
        for conversion in plan_saving(wrapper, names):
            drawn.update(conversion.run(state))
        return drawn

    def group_for_saving(self, names: Sequence[str]) -> list[SavedGroup]:
        own_names = {self.wrapper.rename(name): name for name in names}
        # A wrapper may keep apart what its language model ties.
        state = self.wrapper.model.state_dict(keep_vars=True)
        for alias, name in self._family.plan.tied.items():
            if name in names and state[self.wrapper.rename(alias)] is not state[self.wrapper.rename(name)]:
                own_names[self.wrapper.rename(alias)] = name

        groups = []
        for conversion in plan_saving(self.wrapper.model, own_names):
            group_names = tuple(own_names[name] for name in conversion.names)
            groups.append(SavedGroup(group_names, convert=functools.partial(_convert_group, conversion, own_names)))
        return groups

    def is_kept_in_fp32(self, name: str, dtype: torch.dtype) -> bool:
        return is_kept_in_fp32(self._model, name, dtype)

    def list_narrowed_parameters(self) -> list[str]:
        names = [name for name, _ in self._model.named_parameters() if name not in self.idle_names]
        return [name for name in names if self.is_kept_in_fp32(name, self._family.dtype)]

    def name_in_wrapper(self, name: str) -> str:
        return self.wrapper.rename(name)

    def name_in_model(self, name: str) -> str:
        for own_name, wrapper_name in self.wrapper.child_names.items():
            if name.startswith(f"{wrapper_name}."):
                return own_name + name.removeprefix(wrapper_name)
        return name


def _convert_group(
    conversion: Conversion, own_names: Mapping[str, str], tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Run a conversion of the wrapper's on `tensors`, which have the language model's names."""
    return conversion.run({name: tensors[own_names[name]] for name in conversion.names})


def _group_tied(model: nn.Module, names: Sequence[str]) -> list[list[str]]:
    """Return `names` in groups that each mean one tensor."""
    state = model.state_dict(keep_vars=True)
    groups: dict[int, list[str]] = {}
    for name in names:
        groups.setdefault(id(state[name]), []).append(name)
    return list(groups.values())


def _list_prefixes(name: str) -> list[str]:
    """Return "a", "a.b" and "a.b.c" for the name "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[: count + 1]) for count in range(len(parts))]

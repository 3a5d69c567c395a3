"""Find the stacks of experts that a PEFT adapter adapts, which PEFT calls `target_parameters`.

PEFT stores their matrices under the name of the experts' module, with `.base_layer` added for all stacks but one. So
the tensors' names do not say which stacks they belong to, and their shapes do not give the rank. The config does both.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES
from xbackend.job.stored import StoredTensor


@dataclass(frozen=True)
class AdaptedStacks:
    #: The stacks' names in the model, such as "model.layers.0.mlp.experts.down_proj".
    targets: tuple[str, ...] = ()
    #: The names of their matrices in the adapter.
    tensors: tuple[str, ...] = ()
    rank: int = 0


def find_adapted_stacks(error_prefix: str, config: DocumentTable, tensors: Mapping[str, StoredTensor]) -> AdaptedStacks:
    """Return the adapted stacks, given an adapter's PEFT `config` and its tensors by their names in the model."""
    patterns = config.get("target_parameters")
    if not patterns:
        return AdaptedStacks()
    if not isinstance(patterns, list) or type(config.get("r")) is not int:
        raise InputError(f"{error_prefix} needs a list in target_parameters and a number in r. Mend its config.")

    targets = set()
    matrices = []
    for name in tensors:
        if not name.endswith(LORA_MATRIX_SUFFIXES):
            continue
        module = name.rsplit(".", 2)[0].replace(".base_layer", "")
        stacks = _list_targeted_stacks(module, patterns)
        if stacks:
            targets.update(stacks)
            matrices.append(name)
    return AdaptedStacks(targets=tuple(sorted(targets)), tensors=tuple(matrices), rank=config["r"])


def _list_targeted_stacks(module: str, patterns: list[object]) -> list[str]:
    """Return the parameters of `module` that the patterns name. One without a module means those of the experts."""
    stacks = []
    for pattern in patterns:
        owner, _, attribute = str(pattern).rpartition(".")
        if f".{module}".endswith(f".{owner or 'experts'}"):
            stacks.append(f"{module}.{attribute}")
    return stacks

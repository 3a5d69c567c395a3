"""Find the stacks of experts that a PEFT adapter adapts, which PEFT calls `target_parameters`.

PEFT stores their matrices under the name of the experts' module, with `.base_layer` added for all stacks but one. So
the tensors' names do not say which stacks they belong to, and their shapes do not give the rank. The config does both.

Where PEFT is asked for `gate_proj` and `up_proj`, or for "all-linear", it adapts their one stack with twice the rank
and twice the alpha. It records that in `rank_pattern` and `alpha_pattern`.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xbackend.errors import InputError
from xbackend.files.documents import DocumentTable
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES
from xbackend.job.stored import StoredTensor

#: The stack that holds two projections, and the factor on its rank and alpha.
FUSED_STACK = "gate_up_proj"
FUSED_RANK_FACTOR = 2


@dataclass(frozen=True)
class AdaptedStacks:
    #: The stacks' names in the model, such as "model.layers.0.mlp.experts.down_proj".
    targets: tuple[str, ...] = ()
    #: The names of their matrices in the adapter.
    tensors: tuple[str, ...] = ()
    rank: int = 0
    #: Whether `FUSED_STACK` has `FUSED_RANK_FACTOR` times that rank, at the same scale.
    doubles_fused_rank: bool = False


def make_fused_patterns(rank: int, alpha: float) -> dict[str, dict[str, float]]:
    """Return the entries of PEFT's config that double the rank of the fused stack, and keep its scale."""
    pattern = rf".*\.{FUSED_STACK}"
    return {"rank_pattern": {pattern: FUSED_RANK_FACTOR * rank}, "alpha_pattern": {pattern: FUSED_RANK_FACTOR * alpha}}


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

    has_fused_stack = any(target.endswith(f".{FUSED_STACK}") for target in targets)
    return AdaptedStacks(
        targets=tuple(sorted(targets)),
        tensors=tuple(matrices),
        rank=config["r"],
        doubles_fused_rank=has_fused_stack and _has_fused_patterns(error_prefix, config),
    )


def _has_fused_patterns(error_prefix: str, config: DocumentTable) -> bool:
    """Return whether the config has exactly the patterns that PEFT adds for the fused stack."""
    alpha = config.get("lora_alpha")
    if not isinstance(alpha, int | float):
        return False
    if any(config.get(key) != pattern for key, pattern in make_fused_patterns(config["r"], alpha).items()):
        return False
    if config.get("use_rslora"):
        raise InputError(
            f"{error_prefix} has two scales: PEFT has doubled the rank and the alpha of the experts' {FUSED_STACK}, "
            "and with use_rslora that changes its scale. Merge it into its model with PEFT, save that in a folder of "
            "its own, and name it in model.source."
        )
    return True


def _list_targeted_stacks(module: str, patterns: list[object]) -> list[str]:
    """Return the parameters of `module` that the patterns name. One without a module means those of the experts."""
    stacks = []
    for pattern in patterns:
        owner, _, attribute = str(pattern).rpartition(".")
        if f".{module}".endswith(f".{owner or 'experts'}"):
            stacks.append(f"{module}.{attribute}")
    return stacks

"""Chooses the linear layers and the stacks of experts that get an adapter, and refuses targets that none can reach."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from xbackend.errors import InputError, suggest
from xbackend.family import Family
from xbackend.modeling.expert_lora import ExpertStack, find_expert_stacks, find_router_weights, find_unstacked_experts
from xbackend.modeling.selection import find_matching_layers

#: PEFT's word for every linear layer but the head.
ALL_LINEAR = "all-linear"
#: What files, and so users, call the projections in a stack of experts. A stack is adapted only as a whole.
_STACK_PARTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}
#: The subclasses of nn.Linear that have a `forward` of their own, and still compute a linear layer.
_PLAIN_SUBCLASSES = ("FalconLinear",)
#: PEFT 0.22 refuses an adapter on the `out_proj` of these model types.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
#: Reading these of a weight does not use its values.
_WEIGHT_PROPERTIES = ("dtype", "device", "shape")
#: BLOOM reads its layers' weights only under this key of its config.
_SLICING_KEY = "slow_but_exact"


@dataclass(frozen=True)
class Targets:
    layers: list[str]
    stacks: list[ExpertStack]


def get_short_name(name: str) -> str:
    """Return the end of a layer's name that says what it is, such as `q_proj` or `to_out.0`."""
    owner, _, last = name.rpartition(".")
    if last.isdigit() and owner:
        return f"{get_short_name(owner)}.{last}"
    return last


class TargetChooser:
    """Matches patterns against the layers of one model. The head and the parts that no unit uses are never targets."""

    def __init__(self, family: Family, model: nn.Module, sharded_layers: Sequence[str]) -> None:
        self._form = family.stored_form
        idle_names = self._form.idle_names
        self._sharded_layers = list(sharded_layers)
        self.stacks = [stack for stack in find_expert_stacks(model) if stack.name not in idle_names]
        #: The modules with routed experts that no adapter fits.
        self.unstacked_experts = find_unstacked_experts(model)
        routers = [layer.router.module for layer in family.plan.experts if layer.router]
        self._router_weights = find_router_weights(model, routers)

        heads = [model.get_submodule(family.plan.head)] if family.plan.head else []
        if isinstance(model, PreTrainedModel):
            heads.append(model.get_output_embeddings())
        linears = []
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear | Conv1D) and module not in heads and f"{name}.weight" not in idle_names:
                linears.append(name)
        # A family freezes the weights that get no gradient, and their adapters would get none either.
        linears = [name for name in linears if model.get_parameter(f"{name}.weight").requires_grad]
        self._layers = list(dict.fromkeys([*sharded_layers, *linears]))

        #: The layers that cannot have an adapter, each with the reason.
        self.unreachable: dict[str, str] = {}
        if isinstance(model, PreTrainedModel):
            self.unreachable = _find_unreachable(model, self._layers)
        self.unreachable.update(dict.fromkeys(routers, "it is a router"))

    def choose(self, patterns: Sequence[str] | None) -> Targets:
        """Return what matches any of `patterns`, or by default the layers that tensor parallelism shards.

        Raises InputError for a pattern that matches nothing that can be adapted, or only half of a stack.
        """
        if not patterns:
            return Targets(self._sharded_layers, stacks=[])

        reachable = [name for name in self._layers if name not in self.unreachable]
        stack_names = [name for stack in self.stacks for name in _list_names(stack)]
        chosen: set[str] = set()
        for pattern in patterns:
            found = [*reachable, *stack_names]
            if pattern != ALL_LINEAR:
                found = self._match(pattern, found) + self._match_router_weights(pattern)
                self._require_reachable(pattern, has_matches=bool(found))
            if not found:
                hint = suggest(pattern, {get_short_name(name) for name in [*reachable, *stack_names]})
                raise InputError(f"the LoRA target {pattern} matches no linear layer in the model's blocks. {hint}")
            chosen.update(found)

        stacks = [stack for stack in self.stacks if _is_chosen(stack, chosen)]
        stacks += [weight for weight in self._router_weights if weight.name in chosen]
        return Targets([name for name in reachable if name in chosen], stacks)

    def has_match(self, pattern: str) -> bool:
        """Return whether a pattern names any linear layer or stack, whether or not that can be adapted."""
        stack_names = [name for stack in self.stacks for name in _list_names(stack)]
        found = self._match(pattern, [*self._layers, *stack_names]) + self._match_router_weights(pattern)
        return pattern == ALL_LINEAR or bool(found)

    def _match_router_weights(self, pattern: str) -> list[str]:
        """Return the routers' weights that a pattern names as PEFT does, such as `gate.weight`."""
        if not pattern.endswith(".weight"):
            return []
        return self._match(pattern, [weight.name for weight in self._router_weights])

    def _match(self, pattern: str, names: Sequence[str]) -> list[str]:
        """Return the names that match a pattern, which may also spell them as a wrapper around the model does."""
        return find_matching_layers(pattern, names) or find_matching_layers(self._form.name_in_model(pattern), names)

    def _require_reachable(self, pattern: str, *, has_matches: bool) -> None:
        """Refuse a pattern that names a layer which cannot be adapted. A wildcard may pass over such layers."""
        unreachable = find_matching_layers(pattern, self.unreachable)
        if unreachable and not (has_matches and pattern.endswith("*")):
            raise InputError(
                f"the LoRA target {pattern} matches {unreachable[0]}, which cannot have an adapter: "
                f"{self.unreachable[unreachable[0]]}. Leave it out, or train it in full with lora.train_modules."
            )


def _list_names(stack: ExpertStack) -> list[str]:
    """Return the names that a pattern may have for a stack or for a part of it."""
    parts = [part for spelling in _STACK_PARTS.get(stack.attribute, ()) for part in spelling]
    return [stack.module, stack.name, *(f"{stack.module}.{part}" for part in parts)]


def _is_chosen(stack: ExpertStack, chosen: set[str]) -> bool:
    """Return whether `chosen` names all of a stack. Raises InputError if it names only a part."""
    if stack.module in chosen or stack.name in chosen:
        return True
    for spelling in _STACK_PARTS.get(stack.attribute, ()):
        missing = [part for part in spelling if f"{stack.module}.{part}" not in chosen]
        if not missing:
            return True
        if len(missing) < len(spelling):
            raise InputError(
                f"the experts' {' and '.join(spelling)} are one tensor, {stack.name}, but lora.targets has only one of "
                f"them. Add {missing[0]}, or name the other layers more fully."
            )
    return False


def _find_unreachable(model: PreTrainedModel, layers: Sequence[str]) -> dict[str, str]:
    """Return the linear layers whose adapter would be passed over or would compute something else, with the reasons."""
    has_slicing = bool(getattr(model.config, _SLICING_KEY, False))
    modules = dict(model.named_modules())

    reasons = {}
    for name in layers:
        layer_class = type(modules[name])
        has_own_forward = layer_class.forward not in (nn.Linear.forward, Conv1D.forward)
        if has_own_forward and layer_class.__name__ not in _PLAIN_SUBCLASSES:
            reasons[name] = f"a {layer_class.__name__} is not a plain linear layer"
        if not any(parameter.requires_grad for parameter in modules[name].parameters()):
            reasons[name] = "the model itself keeps it frozen"
        if model.config.model_type in _MAMBA_TYPES and name.endswith(".out_proj"):
            reasons[name] = "PEFT refuses that layer of a Mamba model"
        for owner, path in _list_owners(name, modules):
            owner_class: type = type(owner)
            if owner_class.__name__.endswith("Indexer"):
                reasons[name] = "it only chooses the tokens to attend to, and gets no gradient"
            if path in _find_weight_reads(owner_class, has_slicing=has_slicing):
                reasons[name] = f"{owner_class.__name__} reads its weight directly, and would skip the adapter"
    return reasons


def _list_owners(name: str, modules: Mapping[str, nn.Module]) -> Iterator[tuple[nn.Module, str]]:
    """Yield each module that contains the layer `name`, with the layer's name in it."""
    parts = name.split(".")
    for depth in range(len(parts)):
        yield modules[".".join(parts[:depth])], ".".join(parts[depth:])


@functools.cache
def _find_weight_reads(module_class: type, *, has_slicing: bool) -> frozenset[str]:
    """Return each `X` for which a method that computes, in the class or in a base of it, has `self.X.weight`.

    The source is searched because a trial would miss the paths that run only where a fused kernel is installed.
    """
    paths: set[str] = set()
    for defining_class in module_class.__mro__:
        if defining_class in PreTrainedModel.__mro__:
            continue
        for name, method in vars(defining_class).items():
            if inspect.isfunction(method) and "init" not in name:
                source = textwrap.dedent(inspect.getsource(method))
                if ".weight" in source:
                    paths.update(_walk_weight_reads(ast.parse(source), has_slicing=has_slicing))
    return frozenset(paths)


def _walk_weight_reads(node: ast.AST, *, has_slicing: bool) -> Iterator[str]:
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.If) and _SLICING_KEY in ast.unparse(node.test) and not has_slicing:
        children = list(node.orelse)
    if isinstance(node, ast.Attribute) and node.attr in _WEIGHT_PROPERTIES:
        return
    if isinstance(node, ast.Attribute) and node.attr == "weight":
        yield ast.unparse(node.value).removeprefix("self.")
    for child in children:
        yield from _walk_weight_reads(child, has_slicing=has_slicing)

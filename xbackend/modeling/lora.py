"""LoRA through PEFT, as a wrapper around a model family.

A family builds a model and has a plan that names its column- and row-parallel linear layers. `LoraFamily` injects
PEFT's layers into the model, and extends the plan to them, so the engines need no code of their own for LoRA.

PEFT turns a layer `q_proj` into `q_proj.base_layer`, `q_proj.lora_A.default` and `q_proj.lora_B.default`. The plan uses
those names. Checkpoints use the names from `upstream_name`, which drops `.base_layer` and `.default`.

A module of `lora.train_modules` is simply left unfrozen. PEFT would wrap a copy of it, which only an export describes.
Stacks of experts are no linear layers, and get their adapters from `expert_lora`.
"""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import peft
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from xbackend.errors import InputError
from xbackend.family import Family, FamilyWrapper, Initial, Linear
from xbackend.job.adapters import LORA_MATRIX_SUFFIXES, read_adapter_tensors
from xbackend.job.expert_adapters import FUSED_RANK_FACTOR, FUSED_STACK
from xbackend.job.lora import LoraSettings
from xbackend.job.stored import StoredTensor
from xbackend.modeling import expert_lora
from xbackend.modeling.lora_targets import ALL_LINEAR, TargetChooser, get_short_name
from xbackend.modeling.selection import choose_parameters, list_parameters, set_trained
from xbackend.sharding_plan import names_matching

#: Matches what PEFT adds to a parameter's name: ".base_layer" in "q_proj.base_layer.weight", and ".default" in
#: "q_proj.lora_A.default.weight".
_PEFT_NAME_PARTS = re.compile(r"\.base_layer(?=\.[^.]+$)|(?<=\.lora_[AB])\.default")


def is_lora_matrix(name: str) -> bool:
    """Return whether the tensor `name` is one of a LoRA's two matrices, A or B."""
    return name.endswith(LORA_MATRIX_SUFFIXES)


class LoraFamily(FamilyWrapper):
    """A family whose model has PEFT's LoRA layers in it. Only they and the modules of `train_modules` train."""

    def __init__(self, base: Family, settings: LoraSettings) -> None:
        super().__init__(base)
        self.settings = settings

        with torch.device("meta"):
            stock_model = base.build()
        modules = dict(stock_model.named_modules())
        self._module_names = list(modules)

        columns = _expand_patterns(base.plan.columns, modules)
        rows = _expand_patterns(base.plan.rows, modules)
        sharded_layers = columns | rows
        self._transposed = {name for name, layer in sharded_layers.items() if layer.transposed}
        self._transposed.update(name for name, module in modules.items() if isinstance(module, Conv1D))

        #: The parameters that train in full, and the modules that own them. A tied weight is under both its names.
        self.trained_parameters = _choose_trained_parameters(settings.train_modules, base)
        self.trained_modules = sorted({_get_owner(name) for name in self.trained_parameters})

        self._chooser = TargetChooser(base.base, stock_model, list(sharded_layers))
        matching = self._chooser.choose(settings.targets or base.lora_targets)
        #: The names of the layers that get an adapter. As in PEFT, a layer that trains in full gets none.
        self.targets = [name for name in matching.layers if name not in self.trained_modules]
        #: The stacks of experts and the routers' weights that get an adapter, by their names.
        self.stacks = {stack.name: stack for stack in matching.stacks if stack.module not in self.trained_modules}
        for name, stack in self.stacks.items():
            if settings.doubles_fused_rank and stack.attribute == FUSED_STACK:
                self.stacks[name] = replace(stack, rank_factor=FUSED_RANK_FACTOR)
        if (matching.layers or matching.stacks) and not (self.targets or self.stacks):
            raise InputError("lora.train_modules covers every layer of lora.targets. Narrow it, or leave [lora] out.")

        self._in_features = {name: stack.inputs for name, stack in self.stacks.items()}
        for name in self.targets:
            # A weight is (out, in), or (in, out) where it is transposed.
            input_dimension = 0 if name in self._transposed else 1
            self._in_features[name] = stock_model.get_parameter(f"{name}.weight").shape[input_dimension]

        # A column layer's B and a row layer's A split as the layer does, and the other matrix is replicated.
        self.plan = replace(
            base.plan,
            columns=self._with_adapters(columns, sharded_matrix="lora_B"),
            rows=self._with_adapters(rows, sharded_matrix="lora_A"),
            summed=self._find_partial_gradients(columns, dict(stock_model.named_parameters())),
        )

    def _with_adapters(self, layers: Mapping[str, Linear], *, sharded_matrix: str) -> tuple[Linear, ...]:
        """Return the plan's entries for `layers` after PEFT has wrapped the targeted ones.

        A targeted layer `NAME` becomes `NAME.base_layer`, and gains an entry for `sharded_matrix`, "lora_A" or
        "lora_B", which is sharded as the layer is. Other layers keep their names.
        """
        base_layers = []
        adapter_layers = []
        for name, layer in layers.items():
            if name in self._in_features:
                base_layers.append(replace(layer, pattern=f"{name}.base_layer"))
                adapter_layers.append(Linear(f"{name}.{sharded_matrix}.default", layer.parts))
            else:
                base_layers.append(replace(layer, pattern=name))
        return (*base_layers, *adapter_layers)

    def _find_partial_gradients(self, columns: Iterable[str], parameter_names: Collection[str]) -> tuple[str, ...]:
        """Return the replicated trained parameters whose gradients must be summed over the tensor-parallel ranks."""
        # A column layer's A feeds only this rank's part of B.
        patterns = [f"{name}.lora_A.default.weight" for name in columns if name in self._in_features]

        # A replicated layer that sees only this rank's heads has a partial gradient, and so has its adapter.
        partial_layers = set()
        for pattern in self.inner.plan.summed:
            for parameter_name in names_matching(pattern, parameter_names):
                partial_layers.add(_get_owner(parameter_name))
                if parameter_name in self.trained_parameters:
                    patterns.append(parameter_name)
        patterns += [f"{name}.lora_*.default.weight" for name in self.targets if name in partial_layers]
        return tuple(patterns)

    def find_adapted(self, name: str) -> str | None:
        """Return the layer or the stack whose adapter adds to the base model's tensor `name`, if there is one."""
        if name in self.stacks:
            return name
        layer, _, attribute = name.rpartition(".")
        return layer if attribute == "weight" and layer in self._in_features else None

    def is_transposed(self, adapted: str) -> bool:
        """Return whether the weight of an adapted layer or stack ends in (inputs, outputs)."""
        if adapted in self.stacks:
            return self.stacks[adapted].is_transposed
        return adapted in self._transposed

    def read_adapter(self, file: Path) -> Mapping[str, StoredTensor]:
        """Return the tensors of an adapter's file with the names and shapes that they have in checkpoints."""
        form = self.base.stored_form
        tensors = {form.name_in_model(name): tensor for name, tensor in read_adapter_tensors(file).items()}
        return expert_lora.read_peft_layout(tensors, list(self.stacks.values()), self.settings.rank)

    def describe_coverage(self) -> list[str]:
        """Return what the user may not expect of the targets: whether experts train, and which layers are skipped."""
        notes = self._describe_expert_coverage()
        adapted_routers = [stack.module for stack in self.stacks.values() if stack.is_router]
        if adapted_routers:
            notes.append(f"LoRA trains the routers of {len(adapted_routers)} layer(s), without dropout")

        patterns = self.settings.targets or self.lora_targets or ()
        skipped = [name for name in self._chooser.unreachable if name not in (*self.trained_modules, *adapted_routers)]
        if skipped and any(pattern == ALL_LINEAR or pattern.endswith("*") for pattern in patterns):
            notes.append(f"these layers cannot have an adapter, and stay frozen: {_list_short_names(skipped)}")
        return notes

    def _describe_expert_coverage(self) -> list[str]:
        """Return whether and how the routed experts train, if the model has any."""
        adapted = [stack for stack in self.stacks.values() if not stack.is_router]
        if adapted:
            layers = len({stack.module for stack in adapted})
            names = _list_short_names(stack.name for stack in adapted)
            notes = [f"LoRA trains the routed experts of {layers} layer(s): {names}"]
            if self.settings.dropout:
                notes.append("lora.dropout does not apply to the routed experts, as PEFT has none for them")
            return notes

        unstacked = self._chooser.unstacked_experts
        modules = [*(stack.module for stack in self._chooser.stacks), *unstacked]
        if any(module in self.trained_modules for module in modules):
            return ["routed experts train in full, as lora.train_modules says"]
        if self._chooser.stacks:
            return ['LoRA leaves the routed experts frozen. To train them, add "experts" to lora.targets']
        if unstacked:
            return [
                f"LoRA leaves the routed experts frozen, since no adapter fits their form, as in {unstacked[0]}. "
                "To train them in full, name them in lora.train_modules"
            ]
        return []

    def peft_config(self) -> peft.LoraConfig:
        """Return PEFT's config for this adapter's linear layers.

        `target_modules` has short names such as `q_proj` if those select exactly the targets, and otherwise full names.
        """
        short_names = sorted({get_short_name(name) for name in self.targets})
        suffixes = tuple(f".{short_name}" for short_name in short_names)
        selected_by_short_names = {name for name in self._module_names if f".{name}".endswith(suffixes)}
        # PEFT 0.22 takes a short name such as `down_proj` to mean the experts' stacks too.
        may_mean_experts = bool(self._chooser.stacks)
        is_exact = selected_by_short_names == set(self.targets) and not may_mean_experts

        return peft.LoraConfig(
            r=self.settings.rank,
            lora_alpha=self.settings.alpha,  # type: ignore[arg-type]  # PEFT takes fractions too.
            lora_dropout=self.settings.dropout,
            use_rslora=self.settings.rslora,
            target_modules=short_names if is_exact else self.targets,
            fan_in_fan_out=any(name in self._transposed for name in self.targets[:1]),
        )

    def adapt(self, model: nn.Module) -> nn.Module:
        """Inject the LoRA layers into a model that the inner family has built, and return it."""
        model.requires_grad_(False)
        if self.targets:
            with warnings.catch_warnings():
                # PEFT corrects this setting for each layer, and warns each time.
                warnings.filterwarnings("ignore", "fan_in_fan_out")
                model = peft.inject_adapter_in_model(self.peft_config(), model)
        expert_lora.add_adapters(model, list(self.stacks.values()), rank=self.settings.rank, scale=self.settings.scale)
        set_trained(model, self.trained_parameters, is_trained=True)
        return model

    def build(self) -> nn.Module:
        return self.adapt(self.inner.build())

    def build_plain(self) -> nn.Module:
        return self.adapt(self.inner.build_plain())

    def upstream_name(self, name: str) -> str:
        return self.inner.upstream_name(_PEFT_NAME_PARTS.sub("", expert_lora.to_checkpoint_name(name)))

    def stored_names(self, name: str) -> Sequence[str]:
        """A head that the adapter has untied starts as the embedding, if the source stores no head of its own."""
        names = list(self.inner.stored_names(name))
        if self.settings.saved.unties_head and name == f"{self.plan.head}.weight":
            names += self.inner.stored_names(f"{self.plan.embedding}.weight")
        return names

    def initial(self, name: str) -> Initial:
        """As in PEFT, A is Kaiming-uniform and B is zero, so that a new adapter changes nothing."""
        if name.endswith(".lora_A.weight"):
            in_features = self._in_features[name.removesuffix(".lora_A.weight")]
            return Initial(std=1 / math.sqrt(3 * in_features), uniform=True)
        if is_lora_matrix(name):
            return Initial(mean=0.0, std=0.0)
        return self.inner.initial(name)


def _choose_trained_parameters(patterns: Sequence[str], base: Family) -> list[str]:
    """Return the parameters of the modules that `patterns` match. PEFT saves a module whole, so all of them train."""
    if not patterns:
        return []
    if base.peft_task is None:
        raise InputError(
            "only a language model can train modules beside a LoRA, since other adapters' files cannot hold them. "
            "Leave lora.train_modules out."
        )
    modules = {_get_owner(name) for name in choose_parameters("lora.train_modules", patterns, base)}
    idle_names = base.base.stored_form.idle_names
    return [name for name in list_parameters(base) if _get_owner(name) in modules and name not in idle_names]


def _get_owner(parameter_name: str) -> str:
    """Return the name of the module that has the parameter."""
    return parameter_name.rpartition(".")[0]


def _expand_patterns(plan_layers: Iterable[Linear], module_names: Collection[str]) -> dict[str, Linear]:
    """Expand a sharding plan's patterns into the names of the modules that they match."""
    layers = {}
    for layer in plan_layers:
        for name in names_matching(layer.pattern, module_names):
            layers[name] = layer
    return layers


def _list_short_names(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(get_short_name(name) for name in names))

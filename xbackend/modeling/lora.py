"""LoRA through PEFT, as a family around a family. Engines see only more layers in the sharding plan."""

import fnmatch
import math
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import peft
import torch
from torch import nn

from xbackend.errors import InputError, suggest
from xbackend.family import Family, FamilyWrapper, Initial, Linear, ShardingPlan, matching
from xbackend.job.adapters import HALVES
from xbackend.job.lora import LoraSettings

#: What PEFT adds to upstream's names: its wrapper around a layer, and the adapter's own name.
_WRAPPERS = re.compile(r"\.base_layer(?=\.[^.]+$)|(?<=\.lora_[AB])\.default")
#: PEFT's word for every linear layer but the head.
_ALL_LINEAR = "all-linear"


def is_adapter(name: str) -> bool:
    return name.endswith(HALVES)


class LoraFamily(FamilyWrapper):
    def __init__(self, base: Family, settings: LoraSettings) -> None:
        super().__init__(base)
        self.settings = settings
        with torch.device("meta"):
            stock = base.build()
        modules, plan = dict(stock.named_modules()), base.plan
        columns, rows = (
            {name: linear for linear in kind for name in matching(linear.pattern, modules)}
            for kind in (plan.columns, plan.rows)
        )
        split = columns | rows
        plain = [name for name, module in modules.items() if isinstance(module, nn.Linear) and name != plan.head]
        self._linears = list(dict.fromkeys([*split, *plain]))
        self._modules, targets = list(modules), settings.targets or base.lora_targets
        self.targets = _select(targets, self._linears) if targets else list(split)
        self._transposed = {name for name, linear in split.items() if linear.transposed}
        self._inputs = {
            name: stock.get_parameter(f"{name}.weight").shape[name not in self._transposed] for name in self.targets
        }
        self.plan = self._extend(plan, columns, rows, dict(stock.named_parameters()))

    def _extend(
        self, plan: ShardingPlan, columns: dict[str, Linear], rows: dict[str, Linear], parameters: Iterable[str]
    ) -> ShardingPlan:
        """A column layer's B and a row layer's A split as the layer does, and the other half stays whole."""

        def layers(named: dict[str, Linear], half: str) -> tuple[Linear, ...]:
            bases = [replace(v, pattern=name + ".base_layer" * (name in self._inputs)) for name, v in named.items()]
            halves = [Linear(f"{name}.{half}.default", v.parts) for name, v in named.items() if name in self._inputs]
            return (*bases, *halves)

        # A column layer's A feeds only this rank's part of B. Whatever else trains in a region is partial too.
        summed = [f"{name}.lora_A.default.weight" for name in columns if name in self._inputs]
        partial = {name.rpartition(".")[0] for pattern in plan.summed for name in matching(pattern, parameters)}
        summed += [f"{name}.lora_*.default.weight" for name in self.targets if name in partial]
        return replace(plan, columns=layers(columns, "lora_B"), rows=layers(rows, "lora_A"), summed=tuple(summed))

    def peft_config(self) -> peft.LoraConfig:
        kinds = sorted(set(map(_kind, self.targets)))
        endings = tuple(f".{kind}" for kind in kinds)
        of_these_kinds = {name for name in self._modules if f".{name}".endswith(endings)}
        return peft.LoraConfig(
            r=self.settings.rank,
            lora_alpha=self.settings.alpha,  # type: ignore[arg-type]  # It takes fractions too.
            lora_dropout=self.settings.dropout,
            use_rslora=self.settings.rslora,
            target_modules=kinds if of_these_kinds == {*self.targets} else self.targets,
            fan_in_fan_out=self.targets[0] in self._transposed,
        )

    def adapt(self, model: nn.Module) -> nn.Module:
        """The base family's `model` with the adapter's layers in it."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # It finds that out for each layer.
            return peft.inject_adapter_in_model(self.peft_config(), model)

    def build(self) -> nn.Module:
        return self.adapt(self.inner.build())

    def build_plain(self) -> nn.Module:
        return self.adapt(self.inner.build_plain())

    def upstream_name(self, name: str) -> str:
        return self.inner.upstream_name(_WRAPPERS.sub("", name))

    def initial(self, name: str) -> Initial:
        """As PEFT starts them, so that a new adapter changes nothing."""
        if name.endswith(".lora_A.weight"):
            return Initial(std=1 / math.sqrt(3 * self._inputs[name.rsplit(".", 2)[0]]), uniform=True)
        return Initial() if is_adapter(name) else self.inner.initial(name)


def _kind(name: str) -> str:
    """The end of a layer's name, such as `q_proj` or `to_out.0`."""
    owner, _, last = name.rpartition(".")
    return f"{_kind(owner)}.{last}" if last.isdigit() and owner else last


def layers_named(target: str, layers: Iterable[str]) -> list[str]:
    """The layers whose names end in `target`, in which `*` stands for anything."""
    return [name for name in layers if fnmatch.fnmatchcase(f".{name}", f"*.{target}")]


def _select(targets: Sequence[str], linears: Sequence[str]) -> list[str]:
    chosen: set[str] = set()
    for target in targets:
        found = list(linears) if target == _ALL_LINEAR else layers_named(target, linears)
        if not found:
            hint = suggest(target, set(map(_kind, linears)))
            raise InputError(f"the LoRA target {target} is no linear layer in the model's blocks. {hint}")
        chosen.update(found)
    return [name for name in linears if name in chosen]

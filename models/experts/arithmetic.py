"""Computes the routed experts of a stock transformers model with grouped products.

The module must be one that transformers decorates with `use_experts_implementation`. Its weights are stacked, with the
expert first, and its flags `has_gate`, `has_bias`, `is_transposed` and `has_post_expert_norm` say what it computes.
"""

import functools

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from xbackend.family import StockModel
from xbackend.fused import FusedKernels
from xbackend.kernels.experts import ExpertArithmetic, ExpertRows
from xbackend.kernels.grouped import GroupedKernels, RowGroups, RowRecipe, multiply_groups
from xbackend.kernels.weighted_swiglu import weighted_swiglu
from xbackend.libraries.transformers_experts_compat import apply_gate, apply_post_expert_norm, has_default_gate


def make_arithmetic(module: nn.Module, fused: FusedKernels) -> ExpertArithmetic:
    """Return the arithmetic of a stock experts module, with its LoRA matrices if it has any."""
    return _StackedExperts(module, fused.grouped)


class _StackedExperts:
    """An `ExpertArithmetic`. It looks the weights up in each call, because engines replace them."""

    def __init__(self, module: StockModel, kernels: GroupedKernels | None) -> None:
        self._module = module
        self._kernels = kernels
        has_silu = type(getattr(module, "act_fn", None)) in (nn.SiLU, SiLUActivation)
        self._is_swiglu = module.has_gate and has_silu and has_default_gate(module)

    def __call__(self, rows: ExpertRows) -> Tensor:
        module = self._module
        groups = RowGroups(rows.counts)
        factors = rows.weights.unsqueeze(1)
        inner = self._project("gate_up_proj" if module.has_gate else "up_proj", rows.hidden, groups, recipe=rows.recipe)

        if module.has_post_expert_norm:
            output = self._project("down_proj", self._activate(inner), groups)
            normalized = apply_post_expert_norm(module, output, rows.experts)
            return (normalized * factors).to(rows.hidden.dtype)

        # The last projection is linear, so scaling its input spares the backward pass a saved copy of its output.
        recipe = None
        if self._is_swiglu:
            activations = weighted_swiglu(inner, factors)
            recipe = RowRecipe(weighted_swiglu, (inner, factors))
        else:
            activations = (self._activate(inner) * factors).to(inner.dtype)
        return self._project("down_proj", activations, groups, recipe=recipe, bias_factors=factors)

    def _activate(self, inner: Tensor) -> Tensor:
        if self._module.has_gate:
            return apply_gate(self._module, inner)
        activations: Tensor = self._module.act_fn(inner)
        return activations

    def _project(
        self,
        name: str,
        rows: Tensor,
        groups: RowGroups,
        *,
        recipe: RowRecipe | None = None,
        bias_factors: Tensor | None = None,
    ) -> Tensor:
        """Apply the stacked layer `name`, its adapter, and its bias times `bias_factors`, (rows, 1), if given."""
        module = self._module
        multiply = functools.partial(multiply_groups, groups=groups, kernels=self._kernels)
        output = multiply(rows, getattr(module, name), transposed=module.is_transposed, recipe=recipe)

        lora_a = getattr(module, f"{name}_lora_A", None)
        if lora_a is not None:
            narrow = multiply(rows, lora_a.to(rows.dtype), recipe=recipe) * module.lora_scale
            lora_b = getattr(module, f"{name}_lora_B")
            output = output + multiply(narrow, lora_b.to(rows.dtype))

        if module.has_bias:
            # As a product, a bias's gradient is summed in fp32 and in a fixed order. A lookup's gradient is not.
            column = torch.ones_like(rows[:, :1]) if bias_factors is None else bias_factors.to(rows.dtype)
            biases = getattr(module, f"{name}_bias").unsqueeze(2)
            output = output + multiply(column, biases)
        return output

"""Grouped products: the rows of a matrix are sorted into groups, and each group is multiplied by its own weight.

The groups' sizes stay on the device. A platform supplies two products as `GroupedKernels`, and this module derives the
gradients from them. Without such kernels, the sizes are fetched once, and each group is multiplied on its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbackend.libraries.torch_compat import AutogradContext

#: Kernels get matrices whose widths are multiples of this, so that 16-bit rows start at multiples of 16 bytes.
_ALIGNMENT = 8
_FLOPS_PER_MULTIPLY_ADD = 2

_flop_listener: ContextVar[Callable[[float], None] | None] = ContextVar("flop_listener", default=None)


class RowGroups:
    """How many rows each group has. The products of one layer share an instance, and so what it has computed."""

    def __init__(self, counts: Tensor) -> None:
        #: (groups,), in int64 and on the rows' device. The counts may be zero, and must add up to the rows.
        self.counts = counts

    @functools.cached_property
    def ends(self) -> Tensor:
        """The row after each group's last one, in int32."""
        return self.counts.cumsum(0, dtype=torch.int32)

    @functools.cached_property
    def host_counts(self) -> list[int]:
        """The counts as numbers. The first use waits for the device."""
        return self.counts.tolist()


class RowRecipe(NamedTuple):
    """A cheap way to compute some rows again, from tensors that are smaller or that are kept anyway."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]


@dataclass(frozen=True)
class GroupedKernels:
    """A platform's grouped products. Each may return None for inputs that it does not cover.

    There is at least one row, the tensors have one dtype, and 8 divides their widths. They are contiguous, except that
    the weights may be the transpose of contiguous ones.
    """

    #: Multiplies rows, (rows, in), by their groups' weights, (groups, in, out), to (rows, out).
    multiply: Callable[[Tensor, Tensor, RowGroups], Tensor | None]
    #: Gives `left.T @ right` over each group's rows, as (groups, left width, right width). An empty group's result
    #: may be left unset.
    sum_outer_products: Callable[[Tensor, Tensor, RowGroups], Tensor | None]


def multiply_groups(
    rows: Tensor,
    weights: Tensor | Sequence[Tensor],
    groups: RowGroups,
    kernels: GroupedKernels | None,
    *,
    transposed: bool = False,
    recipe: RowRecipe | None = None,
) -> Tensor:
    """Apply each group's linear layer to its rows, (rows, in), and return (rows, out).

    `weights` is (groups, out, in), or (groups, in, out) if `transposed`. It may also be one matrix for each group.
    Those are stacked only for the length of a product. A group without rows gets a gradient of zeros.

    The weights' gradient needs the rows. With a `recipe` that gives them, its arguments are saved in their place.
    """
    weights = [weights] if isinstance(weights, Tensor) else weights
    output: Tensor = _GroupedProduct.apply(  # type: ignore[no-untyped-call]
        groups, kernels, transposed, recipe or RowRecipe(Tensor.detach, (rows,)), rows, *weights
    )

    listener = _flop_listener.get()
    if listener is not None:
        # The weights' gradient and the rows' gradient each cost as much as the product itself.
        products = 1 + int(weights[0].requires_grad) + int(rows.requires_grad)
        listener(_FLOPS_PER_MULTIPLY_ADD * rows.numel() * output.shape[1] * products)
    return output


@contextlib.contextmanager
def reporting_flops(listener: Callable[[float], None]) -> Iterator[None]:
    """Hand `listener` the FLOPs of each grouped product in the context, with those of its backward pass."""
    token = _flop_listener.set(listener)
    try:
        yield
    finally:
        _flop_listener.reset(token)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: AutogradContext,
        groups: RowGroups,
        kernels: GroupedKernels | None,
        transposed: bool,
        recipe: RowRecipe,
        rows: Tensor,
        *weights: Tensor,
    ) -> Tensor:
        ctx.groups = groups
        ctx.kernels = kernels
        ctx.transposed = transposed
        ctx.trains_weights = any(weight.requires_grad for weight in weights)
        ctx.weight_count = len(weights)
        ctx.remake_rows = recipe.function
        # Engines free and refill a weight in between the passes. A saved copy or view would keep its memory.
        ctx.save_for_backward(*weights, *(recipe.arguments if ctx.trains_weights else ()))

        stacked = _stack(weights)
        return _multiply(rows.contiguous(), stacked if transposed else stacked.mT, groups, kernels)

    @staticmethod
    def backward(ctx: AutogradContext, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        weights = saved[: ctx.weight_count]
        gradient = gradient.contiguous()

        rows_gradient = None
        if ctx.needs_input_grad[4]:
            stacked = _stack(weights)
            rows_gradient = _multiply(gradient, stacked.mT if ctx.transposed else stacked, ctx.groups, ctx.kernels)

        weight_gradients: Sequence[Tensor | None] = [None] * len(weights)
        if ctx.trains_weights:
            rows = ctx.remake_rows(*saved[ctx.weight_count :]).contiguous()
            left, right = (rows, gradient) if ctx.transposed else (gradient, rows)
            stacked_gradient = _sum_outer_products(left, right, ctx.groups, ctx.kernels)
            weight_gradients = [stacked_gradient] if weights[0].ndim == 3 else stacked_gradient.unbind()
        return None, None, None, None, rows_gradient, *weight_gradients


def _stack(weights: Sequence[Tensor]) -> Tensor:
    """Return one contiguous tensor, (groups, ...), for either form of the weights."""
    if weights[0].ndim == 3:
        return weights[0].contiguous()
    return torch.stack(list(weights))


def _lacks_values(tensor: Tensor) -> bool:
    """Return whether this is a meta tensor, or a fake one, which names a device but has a meta tensor's storage."""
    return tensor.untyped_storage().device.type == "meta"


def _multiply(rows: Tensor, weights: Tensor, groups: RowGroups, kernels: GroupedKernels | None) -> Tensor:
    """Compute `GroupedKernels.multiply`, for any sizes."""
    if _lacks_values(rows):
        # The counts are unknown. This form has the FLOPs and the memory traffic of any split.
        return rows @ weights.sum(dim=0)

    width = weights.shape[2]
    if kernels is not None and len(rows):
        output = kernels.multiply(_align(rows), _align(weights), groups)
        if output is not None:
            return output if output.shape[1] == width else output[:, :width].contiguous()

    output = rows.new_empty(len(rows), width)
    counts = groups.host_counts
    for group_rows, weight, group_output in zip(rows.split(counts), weights, output.split(counts), strict=True):
        torch.mm(group_rows, weight, out=group_output)
    return output


def _sum_outer_products(left: Tensor, right: Tensor, groups: RowGroups, kernels: GroupedKernels | None) -> Tensor:
    """Compute `GroupedKernels.sum_outer_products`, for any sizes, and with zeros for an empty group."""
    shape = (len(groups.counts), left.shape[1], right.shape[1])
    if _lacks_values(left):
        return (left.T @ right).expand(shape).contiguous()

    if kernels is not None and len(left):
        sums = kernels.sum_outer_products(_align(left), _align(right), groups)
        if sums is not None:
            return _clear_empty_groups(sums[:, : shape[1], : shape[2]].contiguous(), groups)

    sums = left.new_empty(shape)
    counts = groups.host_counts
    for group_left, group_right, group_sum in zip(left.split(counts), right.split(counts), sums, strict=True):
        torch.mm(group_left.T, group_right, out=group_sum)
    return sums


def _clear_empty_groups(sums: Tensor, groups: RowGroups) -> Tensor:
    """Set the results of empty groups to zero. torch's kernel for Blackwell GPUs leaves them unset."""
    is_empty = groups.counts == 0
    if sums.device.type == "cpu":
        # The host knows the counts without waiting, and so need not touch the other groups.
        return sums.index_fill_(0, is_empty.nonzero().flatten(), 0)
    return sums.masked_fill_(is_empty.view(-1, 1, 1), 0)


def _align(tensor: Tensor) -> Tensor:
    """Append zeros to every dimension but the first, up to a multiple of `_ALIGNMENT`."""
    padding = []
    for size in reversed(tensor.shape[1:]):
        padding += [0, -size % _ALIGNMENT]
    if not any(padding):
        return tensor
    return functional.pad(tensor, padding).contiguous()

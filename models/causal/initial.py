"""Finds the values that transformers gives a model's tensors, without allocating the model.

The stock initialization runs on the meta device, and its writes are recorded. Most tensors turn out to be a constant or
a plain distribution, of which each rank can draw its own share. The few others are computed whole, on the host.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from xbackend.errors import InputError
from xbackend.family import Initial, StockModel
from xbackend.libraries.torch_compat import TorchDispatchMode
from xbackend.libraries.transformers_compat import initialize_module

from .structure import list_ancestors, to_pattern

_MAX_COMPANION_ELEMENTS = 1 << 20
_aten = torch.ops.aten
#: Operators that make a new tensor of one value, with that value. None stands for the operator's second argument.
_CONSTANT_MAKERS = {_aten.zeros: 0.0, _aten.ones: 1.0, _aten.full: None}


class _WriteRecorder(TorchDispatchMode):
    """Records the distribution of each meta tensor's values. None stands for values that have no simple one."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.initials: dict[torch.UntypedStorage, Initial | None] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kind = operator.overloadpacket
        is_in_place = kind.__name__.endswith("_") and torch.Tag.inplace_view not in operator.tags
        if is_in_place and args[0].is_meta:
            storage = args[0].untyped_storage()
            self.initials[storage] = _describe_write(kind, args[0], args[1:], self.initials.get(storage))
            return args[0]

        result = operator(*args, **kwargs or {})
        if kind in _CONSTANT_MAKERS and result.is_meta:
            value = _CONSTANT_MAKERS[kind]
            self.initials[result.untyped_storage()] = Initial(mean=args[1] if value is None else value)
        return result


def _describe_write(kind: Any, target: Tensor, arguments: Sequence[Any], before: Initial | None) -> Initial | None:
    """Return the distribution of a tensor after an in-place operator has written to `target`, a view of it."""
    if any(isinstance(argument, Tensor) for argument in arguments):
        return None
    if target.nbytes < target.untyped_storage().nbytes():
        is_zeroed_row = kind is _aten.zero_ or (kind is _aten.fill_ and arguments[0] == 0)
        if before is None or not is_zeroed_row or target.ndim != 1 or before.zero_row is not None:
            return None
        return replace(before, zero_row=int(target.storage_offset()) // len(target))

    if kind is _aten.zero_:
        return Initial()
    if kind is _aten.fill_:
        return Initial(mean=float(arguments[0]))
    # The dispatcher leaves out trailing arguments that have their defaults, which are 0 and 1 for both distributions.
    first = arguments[0] if len(arguments) > 0 else 0.0
    second = arguments[1] if len(arguments) > 1 else 1.0
    if kind is _aten.normal_:
        return Initial(mean=first, std=second)
    if kind is _aten.uniform_:
        return Initial(mean=(first + second) / 2, std=(second - first) / math.sqrt(12), uniform=True)
    return None


def record_initials(build: Callable[[], StockModel], build_toy: Callable[[], StockModel]) -> dict[str, Initial]:
    """Return the initial distribution of each parameter and buffer of the stock model that `build` makes.

    `build_toy` makes a toy-sized copy with values. It is called only for a tensor that just a constructor fills.
    """
    with _WriteRecorder() as recorder:
        with torch.device("meta"):
            model = build()
        _untie_parameters(model)
        with torch.random.fork_rng(devices=[]):
            model.initialize_weights()

    initials = {}
    for name, tensor in model.state_dict().items():
        computed = Initial(compute=functools.partial(_compute_or_copy, model, name, build_toy))
        initials[name] = recorder.initials.get(tensor.untyped_storage()) or computed
    return initials


def _compute_or_copy(model: StockModel, name: str, build_toy: Callable[[], StockModel]) -> Tensor:
    """Return a tensor's stock values, or else those of a toy's tensor of the same kind, if its shape is the same."""
    try:
        return compute_stock_values(model, name)
    except InputError:
        shape = model.state_dict()[name].shape
        with torch.device("cpu"):
            toy_tensors: dict[str, Tensor] = build_toy().state_dict()
        for toy_name, values in toy_tensors.items():
            if to_pattern(toy_name) == to_pattern(name) and values.shape == shape:
                return values
        raise


def _untie_parameters(model: nn.Module) -> None:
    """Give each later name of a tied parameter its own tensor, so that the first name's initialization counts."""
    first_names = dict(model.named_parameters())
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        owner_name, _, attribute = name.rpartition(".")
        owner = model.get_submodule(owner_name)
        if name not in first_names and owner.get_parameter(attribute) is parameter:
            setattr(owner, attribute, nn.Parameter(torch.empty_like(parameter)))


def compute_stock_values(model: StockModel, name: str) -> Tensor:
    """Return what the stock initialization writes into one tensor of a model on the meta device, on the host."""
    owner_name, _, attribute = name.rpartition(".")
    owner = model.get_submodule(owner_name)
    meta_tensors = dict(owner.named_parameters(recurse=False)) | dict(owner.named_buffers(recurse=False))
    for key, meta in meta_tensors.items():
        # The stock code may compute one tensor from another, but an embedding's scale does not need its rows.
        if key == attribute or meta.numel() <= _MAX_COMPANION_ELEMENTS:
            setattr(owner, key, _make_unwritten(meta))

    try:
        with torch.no_grad(), torch.device("cpu"):
            _initialize_upwards(model, name)
        values: Tensor = getattr(owner, attribute).detach()
    finally:
        for key, meta in meta_tensors.items():
            setattr(owner, key, meta)

    if values.isnan().any():
        raise InputError(f"transformers defines no initial value for {name}. Start from a pretrained model.")
    return values


def _make_unwritten(meta: Tensor) -> Tensor:
    """Return a tensor on the host whose NaNs show what has not been written."""
    tensor = torch.zeros_like(meta, device="cpu")
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    if isinstance(meta, nn.Parameter):
        return nn.Parameter(tensor, requires_grad=False)
    return tensor


def _initialize_upwards(model: StockModel, name: str) -> None:
    """Initialize the module that owns the tensor `name`, and then each module around it, as transformers does."""
    path = [model.get_submodule(ancestor) for ancestor in list_ancestors(name)]
    while path:
        nearest_model = next(module for module in reversed(path) if isinstance(module, PreTrainedModel))
        initialize_module(nearest_model, path.pop())

"""Looks up a job's `optimizer.name` in torch, torch-optimi, bitsandbytes or pytorch-optimizer.

The module also translates the job's `[optimizer]` table into the arguments of that class.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xbackend.errors import InputError, suggest
from xbackend.job.optimizer import ADAMW_OPTIMIZERS
from xbackend.job.schema import Optimizer

#: An optimizer of one of those libraries. They are untyped, and some have methods beyond torch's, such as `eval`.
LibraryOptimizer = Any
OptimizerClass = Callable[..., LibraryOptimizer]

#: A job names an optimizer of torch-optimi in lower case, with this suffix.
_OPTIMI_SUFFIX = "_optimi"


class _JobOption(NamedTuple):
    """An argument that the job gives the optimizer's constructor."""

    keyword: str
    #: None if the job does not set the argument.
    value: object
    #: Where the job sets it, for error messages.
    job_key: str


def find_optimizer_class(name: str) -> OptimizerClass:
    """Return the class for `optimizer.name`, importing only the libraries needed. Raises InputError if none has it.

    "adamw" is torch's, and "adamw8bit" and "adamw8bit_kahan" are bitsandbytes'. A name such as "lion_optimi" is
    torch-optimi's. Any other name, such as "prodigy", is looked up in pytorch-optimizer.
    """
    if name == "adamw":
        return torch.optim.AdamW

    if name.startswith("adamw8bit") and name in ADAMW_OPTIMIZERS:
        from bitsandbytes.optim.adamw import AdamW8bit

        if name.endswith("kahan"):
            return _with_kahan_summation(AdamW8bit)
        return AdamW8bit

    classes = _load_optimi_classes()
    if name not in classes:
        # This import takes a second or two.
        import pytorch_optimizer

        classes.update(pytorch_optimizer.optimizer.OPTIMIZERS)
    if name not in classes:
        raise InputError(f"unknown optimizer.name {name!r}. {suggest(name, {*ADAMW_OPTIMIZERS, *classes})}")
    return classes[name]


def build_optimizer_arguments(settings: Optimizer, constructor: OptimizerClass) -> dict[str, Any]:
    """Return the keywords with which to call `constructor`. Arguments that the job omits keep their defaults.

    Raises InputError if the job sets something that the optimizer does not take.
    """
    accepted = _list_accepted_keywords(constructor)

    # torch-optimi's Triton kernels would make its state differ between platforms.
    common: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "triton": False}
    keywords = {keyword: value for keyword, value in common.items() if keyword in accepted}

    if settings.name == "adafactor" and settings.options.keys().isdisjoint({"relative_step", "warmup_init"}):
        # transformers' Trainer builds it like this. With the class's own defaults, it would ignore the rate.
        keywords.update(relative_step=False, scale_parameter=False)

    for option in _list_job_options(settings):
        if option.keyword in ("lr", "weight_decay"):
            raise InputError(f"{option.job_key} cannot be set as an option. Use optimizer.{option.keyword}.")
        if option.value is None:
            continue
        if option.keyword not in accepted:
            hint = suggest(option.keyword, accepted)
            raise InputError(f"{option.job_key} is set, but {settings.name} has no {option.keyword}. {hint}")
        keywords[option.keyword] = tuple(option.value) if isinstance(option.value, list) else option.value
    return keywords


def _list_job_options(settings: Optimizer) -> list[_JobOption]:
    """Return `betas`, `eps` and the entries of `optimizer.options`, which all go to the optimizer's constructor."""
    options = [
        _JobOption("betas", settings.betas, job_key="optimizer.betas"),
        _JobOption("eps", settings.eps, job_key="optimizer.eps"),
    ]
    for keyword, value in settings.options.items():
        options.append(_JobOption(keyword, value, job_key=f"optimizer.options.{keyword}"))
    return options


def _load_optimi_classes() -> dict[str, OptimizerClass]:
    """Return the classes that torch-optimi exports, by the names that a job gives them."""
    import optimi

    classes = {}
    for export_name, export in vars(optimi).items():
        if export_name[0].isupper():
            classes[export_name.lower() + _OPTIMI_SUFFIX] = export
    return classes


def _list_accepted_keywords(constructor: OptimizerClass) -> list[str]:
    """Return the names of a constructor's arguments, except the first (the parameters) and any `**kwargs`."""
    parameters = inspect.signature(constructor).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD]
    return names[1:]


def _with_kahan_summation(base_class: Any) -> OptimizerClass:
    """Return a subclass of a bitsandbytes optimizer that loses no update to the rounding of half-precision weights.

    The subclass keeps each weight's rounding error in the state entry `kahan_comp`, and adds it to the next update.
    """

    class Kahan(base_class):  # type: ignore[misc]
        @torch.no_grad()
        def update_step(self, group: dict[str, Any], parameter: Tensor, *indices: int) -> None:
            """Update the weight plus its rounding error so far, in fp32, and keep the new rounding error."""
            weight = parameter.data
            state = self.state[parameter]
            if weight.dtype == torch.float32 or parameter.grad is None:
                super().update_step(group, parameter, *indices)
                return

            if "kahan_comp" not in state:
                state["kahan_comp"] = torch.zeros_like(weight)
            exact_weight = weight.float().add_(state["kahan_comp"])
            exact_weight.grad = parameter.grad.float()

            # bitsandbytes looks the moments up by the tensor that it updates.
            self.state[exact_weight] = state
            super().update_step(group, exact_weight, *indices)
            del self.state[exact_weight]

            weight.copy_(exact_weight)
            state["kahan_comp"].copy_(exact_weight.sub_(weight))

    return Kahan

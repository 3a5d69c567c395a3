"""Optimizers from torch-optimi, bitsandbytes and pytorch-optimizer, by the names that a job gives them."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xbackend.errors import InputError, suggest
from xbackend.job.optimizer import ADAMWS
from xbackend.job.schema import Optimizer

_OPTIMI = "_optimi"


def optimizer_class(name: str) -> Callable[..., Any]:
    if name == "adamw":
        return torch.optim.AdamW
    if name.startswith("adamw8bit") and name in ADAMWS:
        from bitsandbytes.optim.adamw import AdamW8bit

        return _with_kahan(AdamW8bit) if name.endswith("kahan") else AdamW8bit
    import optimi

    known: dict[str, Any] = {key.lower() + _OPTIMI: value for key, value in vars(optimi).items() if key[0].isupper()}
    if name not in known:
        import pytorch_optimizer  # Which takes a second or two.

        known |= pytorch_optimizer.optimizer.OPTIMIZERS
    if name not in known:
        raise InputError(f"unknown optimizer.name {name!r}. {suggest(name, {*ADAMWS, *known})}")
    found: Callable[..., Any] = known[name]
    return found


def arguments(settings: Optimizer, kind: Callable[..., Any]) -> dict[str, Any]:
    """The job's values that `kind` takes. It has its own for those that the job leaves out."""
    takes = [name for name, p in inspect.signature(kind).parameters.items() if p.kind is not p.VAR_KEYWORD][1:]
    stated = {"optimizer.betas": settings.betas, "optimizer.eps": settings.eps}
    stated |= {f"optimizer.options.{key}": value for key, value in settings.options.items()}
    # optimi's Triton kernels would make its state differ between platforms.
    chosen: dict[str, Any] = {"lr": settings.lr, "weight_decay": settings.weight_decay, "triton": False}
    chosen = {key: value for key, value in chosen.items() if key in takes}
    if settings.name == "adafactor" and settings.options.keys().isdisjoint({"relative_step", "warmup_init"}):
        # As transformers' Trainer builds it. With the class's own defaults, it would ignore the rate.
        chosen |= {"relative_step": False, "scale_parameter": False}
    for place, value in stated.items():
        key = place.rpartition(".")[2]
        if key in ("lr", "weight_decay"):
            raise InputError(f"{place} has a key of its own. Use optimizer.{key}.")
        if value is not None and key not in takes:
            raise InputError(f"{place} is set, but {settings.name} has no {key}. {suggest(key, takes)}")
        if value is not None:
            chosen[key] = tuple(value) if isinstance(value, list) else value
    return chosen


def _with_kahan(stock: Any) -> Callable[..., Any]:
    class Kahan(stock):  # type: ignore[misc]
        """Updates the weight plus what rounding has dropped of it so far, and keeps what it drops this time."""

        @torch.no_grad()
        def update_step(self, group: dict[str, Any], p: Tensor, *indices: int) -> None:
            rounded, gradient, state = p.data, p.grad, self.state[p]
            if rounded.dtype == torch.float32 or gradient is None:
                super().update_step(group, p, *indices)
                return
            if "kahan_comp" not in state:
                state["kahan_comp"] = torch.zeros_like(rounded)
            exact = rounded.float().add_(state["kahan_comp"])
            exact.grad, self.state[exact] = gradient.float(), state
            super().update_step(group, exact, *indices)
            del self.state[exact]
            rounded.copy_(exact)
            state["kahan_comp"].copy_(exact.sub_(rounded))

    return Kahan

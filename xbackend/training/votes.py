"""Numbers on which the ranks vote."""

import torch

from xbackend.backend import Backend


def highest(backend: Backend, *numbers: int) -> list[int]:
    """Each number's largest value on any rank."""
    values: list[int] = backend.all_reduce(backend.to_device(torch.tensor(list(map(int, numbers)))), "max").tolist()
    return values

"""Watching a model through its first update, on one rank or on many."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from xbackend.pieces import Piece
from xbackend.verify.sketch import sketch
from xbackend.verify.trace import Layer

#: Sets a block's activations apart from the gradients, since a weight may have a module's name.
_OUTPUT = "output of "


@dataclass
class Readings:
    """Sums by name, each with how much went into it. The mean over all ranks is the same in every layout."""

    sums: dict[str, NDArray[Any]] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, values: NDArray[Any], weight: float) -> None:
        self.sums[name] = self.sums.get(name, 0) + values
        self.weights[name] = self.weights.get(name, 0) + weight

    def clear(self) -> None:
        self.sums.clear()
        self.weights.clear()

    def add_gradients(self, pieces: Iterable[Piece], scale: float = 1.0) -> None:
        """Replicas count too, so that a fault on any rank shows."""
        for piece in pieces:
            self.add(piece.name, sketch(piece) / scale, piece.view.numel() / math.prod(piece.full_shape))

    def watch(self, model: nn.Module, units: Sequence[Sequence[str]]) -> list[Any]:
        """Read the output of each block, until the returned hooks are removed."""
        blocks = [modules[0] for modules in units[1:-1]]
        return [model.get_submodule(b).register_forward_hook(functools.partial(self._read, b)) for b in blocks]

    def _read(self, name: str, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        rows = (output[0] if isinstance(output, tuple) else output).detach().flatten(0, -2)
        self.add(_OUTPUT + name, np.square(rows.float().cpu().numpy(), dtype=np.float64).sum(0), len(rows))


def layers_of(units: Sequence[Sequence[str]], ranks: Iterable[Readings]) -> list[Layer]:
    total = Readings()
    for rank in ranks:
        for name, values in rank.sums.items():
            total.add(name, values, rank.weights[name])
    means = {name: values / total.weights[name] for name, values in total.sums.items()}
    return [
        Layer(
            modules=list(modules),
            activations=means.get(_OUTPUT + modules[0]),
            gradients={
                name: mean for name, mean in means.items() if f"{name}.".startswith(tuple(f"{m}." for m in modules))
            },
        )
        for modules in units
    ]

"""Collect a model's activations and gradients in its first update, in a form independent of the parallel layout.

Each rank fills a `LayerStatistics`, and `merge_into_layers` averages them over the ranks. Gradients are stored as count
sketches. These are short linear projections, so the sketches of a tensor's shards add up to the sketch of the tensor.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from xbackend.engines.layout import RankLayout
from xbackend.family import Batch, Streams
from xbackend.pieces import Piece
from xbackend.verify.sketch import sketch
from xbackend.verify.trace import LayerTrace, Vector

#: The names of the modules in each unit of a model. The first unit takes the model's input, the last one makes its
#: output, and each unit between them is one transformer block.
UnitModules = Sequence[Sequence[str]]


@dataclass
class _Means:
    """Running means of vectors, by name. Each is a sum and a count, so that those of many ranks can be merged."""

    sums: dict[str, Vector] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)

    def add(self, name: str, values: Vector, count: float) -> None:
        self.sums[name] = self.sums.get(name, 0) + values
        self.counts[name] = self.counts.get(name, 0) + count

    def merge(self, other: "_Means") -> None:
        for name, values in other.sums.items():
            self.add(name, values, other.counts[name])

    def compute(self) -> dict[str, Vector]:
        return {name: values / self.counts[name] for name, values in self.sums.items()}


@dataclass
class LayerStatistics:
    """What one rank has seen of the activations and gradients. The mean over all ranks is the same in every layout."""

    #: By block name: the sum of squares of each output channel. The count is the number of tokens.
    activations: _Means = field(default_factory=_Means)
    #: By parameter name: the sum of its gradient's sketches. A piece that is half the tensor adds 0.5 to the count.
    gradients: _Means = field(default_factory=_Means)

    def add_gradients(self, pieces: Iterable[Piece], loss_scale: float = 1.0) -> None:
        """Add the sketches of gradients that are `loss_scale` times too large.

        Replicated pieces count too, so that a fault on any rank shows.
        """
        for piece in pieces:
            fraction_of_tensor = piece.view.numel() / math.prod(piece.full_shape)
            self.gradients.add(piece.name, sketch(piece) / loss_scale, fraction_of_tensor)

    @contextlib.contextmanager
    def recording_activations(self, model: nn.Module, units: UnitModules) -> Iterator[None]:
        """Add the output of each of the model's blocks, whenever the block runs within this context."""
        with contextlib.ExitStack() as hooks:
            for modules in units[1:-1]:
                block_name = modules[0]
                hook = functools.partial(self._add_output, block_name)
                handle = model.get_submodule(block_name).register_forward_hook(hook)
                hooks.callback(handle.remove)
            yield

    @contextlib.contextmanager
    def recording_joined_activations(self, layout: RankLayout) -> Iterator[None]:
        """Like `recording_activations`, for an engine whose batches have `token_counts`.

        Those say how often the reference computes each token: never if it is padding, and twice in a shared prefix.
        """
        names = {module: name for name, module in layout.model.named_modules()}
        with contextlib.ExitStack() as hooks:
            for stage in layout.stages:
                for unit in stage.units:
                    if unit.is_block:
                        hook = functools.partial(
                            self._add_counted_output, names[unit.members[0]], layout.coordinates.tp
                        )
                        hooks.callback(unit.register_forward_hook(hook).remove)
            yield

    def _add_counted_output(
        self, block_name: str, tp_rank: int, unit: nn.Module, inputs: tuple[Streams, Batch, int], output: Streams
    ) -> None:
        """Add the squares of a block's hidden states, each as often as its token counts.

        The states are (rows, length, channels). Some models have a further dimension, of several states per token.
        """
        _streams, batch, _seed = inputs
        squares = np.square(next(iter(output.values())).detach().float().cpu().numpy(), dtype=np.float64)
        counts = batch["token_counts"][0].cpu().numpy()
        if squares.ndim == 4:
            has_tokens_last = squares.shape[0] * squares.shape[1] != len(counts) and squares.shape[0] > 1
            squares = squares.mean(axis=0 if has_tokens_last else 2)
        squares = squares.reshape(-1, squares.shape[-1])

        local_tokens = len(squares)
        is_sequence_parallel = local_tokens < len(counts)
        if is_sequence_parallel:
            counts = counts[tp_rank * local_tokens : (tp_rank + 1) * local_tokens]
        self.activations.add(block_name, counts @ squares, count=counts.sum())

    def _add_output(
        self, block_name: str, module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]
    ) -> None:
        """Add the squares of a block's hidden states, whose shape is (..., channels). This is a forward hook."""
        hidden_states = output[0] if isinstance(output, tuple | list) else output
        tokens_by_channels = hidden_states.detach().flatten(0, -2).float().cpu().numpy()
        squares = np.square(tokens_by_channels, dtype=np.float64)
        self.activations.add(block_name, squares.sum(axis=0), count=len(squares))


def merge_into_layers(units: UnitModules, statistics_per_rank: Iterable[LayerStatistics]) -> list[LayerTrace]:
    """Average the statistics of all ranks, and group them into one layer of the trace for each unit."""
    merged = LayerStatistics()
    for statistics in statistics_per_rank:
        merged.activations.merge(statistics.activations)
        merged.gradients.merge(statistics.gradients)
    activations = merged.activations.compute()
    gradients = merged.gradients.compute()

    layers = []
    for modules in units:
        own_gradients = {name: mean for name, mean in gradients.items() if _belongs_to(name, modules)}
        layer = LayerTrace(
            modules=list(modules), activation_mean_squares=activations.get(modules[0]), gradient_sketches=own_gradients
        )
        layers.append(layer)
    return layers


def _belongs_to(parameter: str, modules: Sequence[str]) -> bool:
    """Return whether a parameter lies within one of `modules`, or is itself listed among them."""
    return any(parameter == module or parameter.startswith(f"{module}.") for module in modules)

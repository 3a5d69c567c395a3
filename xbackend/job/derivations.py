"""Records of how a tensor that no file holds as it is follows from tensors that files do hold.

A `StoredTensor` with a derivation has the type and the shape of the result. `modeling.stored_tensors` reads it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from xbackend.job.stored import StoredTensor


@dataclass(frozen=True)
class Derivation:
    parts: tuple["StoredTensor", ...]


@dataclass(frozen=True)
class Quantized(Derivation):
    """The parts are a tensor's codes, and then whatever turns those into values."""


@dataclass(frozen=True)
class Nf4(Quantized):
    """A matrix in bitsandbytes' NF4."""


@dataclass(frozen=True)
class BlockFp8(Quantized):
    """A matrix, or a stack of matrices, in float8 with one scale for each block."""

    #: The rows and the columns of a block. The blocks at a matrix's edges may be smaller.
    block_shape: tuple[int, int]


@dataclass(frozen=True)
class Mxfp4(Quantized):
    """A stack of matrices in MXFP4, each stored as its transpose."""


@dataclass(frozen=True)
class Joined(Derivation):
    """The parts side by side, as experts that are stored one by one. Reading a slice touches only the parts in it."""

    #: For each part, the index of its first element in the result. A part may lack the result's first dimension.
    corners: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Computed(Derivation):
    """Any other function of the parts, which must all be read in full."""

    compute: Callable[[list["Tensor"]], "Tensor"]

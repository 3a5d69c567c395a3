"""The collectives at the two boundaries of sequence parallelism: before the first block, and after the last.

Both functions take the named tensors that the blocks pass on. Those in `sequence_names` are (batch, sequence, ...), and
are sharded along the sequence inside the blocks. The others, such as a timestep embedding, stay replicated.
"""

from collections.abc import Collection

from xbackend.engines.tensor_parallel import TensorParallel
from xbackend.family import Streams


def enter_sequence_parallelism(
    streams: Streams, sequence_names: Collection[str], tensor_parallel: TensorParallel
) -> Streams:
    """Shard the tensors that have a sequence dimension.

    Each rank computes only a part of a replicated tensor's gradient in the blocks. The parts are summed here, once.
    """
    sharded = {}
    for name, stream in streams.items():
        if name in sequence_names:
            sharded[name] = tensor_parallel.split_sequence(stream)
        else:
            sharded[name] = tensor_parallel.sum_gradient(stream)
    return sharded


def leave_sequence_parallelism(
    streams: Streams, sequence_names: Collection[str], tensor_parallel: TensorParallel
) -> Streams:
    """Gather the sharded tensors.

    The output layers give every rank the complete gradient of a replicated tensor. It is divided by the number of ranks
    here, so that the sum in `enter_sequence_parallelism` counts it once.
    """
    gathered = {}
    for name, stream in streams.items():
        if name in sequence_names:
            gathered[name] = tensor_parallel.join_sequence(stream, partial_gradients=False)
        else:
            gathered[name] = tensor_parallel.divide_gradient(stream)
    return gathered

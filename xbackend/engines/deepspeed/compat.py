"""The patches to DeepSpeed 0.20, and every private name of it that the engine uses.

`patch_deepspeed` changes DeepSpeed's accelerator object, its table of operators and its collectives, for the whole
process. `patch_pipeline_engine` changes one pipeline engine.

Import this module before anything else from DeepSpeed, because it keeps that import quiet.
"""

import collections
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xbackend.backend import Backend

# DeepSpeed sets its logger's level while it is imported, and then logs to standard output. Only a filter stops that.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)

import deepspeed  # noqa: E402
from deepspeed.accelerator import real_accelerator  # noqa: E402
from deepspeed.runtime.pipe import schedule  # noqa: E402

# DeepSpeed ships no types, so these names say which of its objects is meant.
#: What `deepspeed.initialize` returns: a DeepSpeedEngine, or its subclass PipelineEngine.
LibraryEngine = Any
#: The optimizer of such an engine: one of ZeRO's, or the one that the engine was given.
ZeroOptimizer = Any
#: A tensor of the model, with the attributes that DeepSpeed has set on it.
ZeroParameter = Any


def patch_deepspeed(backend: Backend) -> None:
    """Patch DeepSpeed to run on the backend's device without compiling anything, and join it to the process group."""
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated")
    _patch_accelerator(backend)

    # DeepSpeed would spend minutes compiling each operator that it finds usable, such as a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)

    os.environ["LOCAL_RANK"] = str(backend.local_rank)
    deepspeed.init_distributed(backend.collectives, timeout=backend.group_timeout, verbose=False)
    if backend.own_collectives:
        all_gather, reduce_scatter = backend.own_collectives
        communication_backend = deepspeed.comm.comm.cdb
        communication_backend.all_gather_function = all_gather
        communication_backend.reduce_scatter_function = reduce_scatter


def _patch_accelerator(backend: Backend) -> None:
    """Make DeepSpeed's accelerator the backend's device, and have it answer from the backend's capabilities."""
    # DeepSpeed picked the machine's accelerator when it was imported, but the job may have asked for another.
    if deepspeed.get_accelerator().device_name() != backend.device.type:
        os.environ["DS_ACCELERATOR"] = backend.device.type
        real_accelerator.ds_accelerator = None
    accelerator = deepspeed.get_accelerator()

    # On a CPU, the stock method demands fast fp16 kernels, although slow ones will do.
    accelerator.is_fp16_supported = lambda: backend.supports(torch.float16)
    # ZeRO takes its norms in float64 unless it is told otherwise, even on an NPU.
    accelerator.is_fp64_supported = lambda: backend.supports(torch.float64)
    if backend.computes_on_host:
        # The stock method runs numactl, and is called for every layer of every update.
        accelerator.device_count = lambda: 1


def patch_pipeline_engine(engine: LibraryEngine, sum_tied_gradients: Callable[[], None]) -> None:
    """Replace two instructions of a pipeline engine's schedules. DeepSpeed has no public hook for either.

    The optimizer's step is left out, because it must wait until the gradient norm is known. `sum_tied_gradients`
    replaces DeepSpeed's own sum, which ties only entire modules, and silently skips gradients that ZeRO accumulates
    in fp32.
    """
    engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {
        schedule.OptimizerStep: lambda engine: None,
        schedule.ReduceTiedGrads: lambda engine: sum_tied_gradients(),
    }


def step_pipeline_optimizer(engine: LibraryEngine) -> None:
    """Run the optimizer's step that `patch_pipeline_engine` has left out. A pipeline engine refuses its `step`."""
    engine._exec_optimizer_step()


# DeepSpeed's public functions for a parameter's ZeRO 1 and 2 state gather copies from all ranks. The engine needs views
# of this rank's own memory, so it reads the attributes that link a parameter to its fragment of the flat master.


class FragmentAddress(NamedTuple):
    """Where the part of a parameter that this rank owns lies, under ZeRO 1 and 2."""

    #: The index of the parameter group, whose master weights are one flat tensor.
    group_index: int
    #: The fragment's elements in this rank's partition of that flat tensor.
    in_master: slice
    #: The index of the fragment's first element in the flattened parameter.
    start_in_parameter: int


def find_fragment_address(parameter: ZeroParameter) -> FragmentAddress | None:
    """Return where this rank's part of the parameter lies, or None if the rank owns no part of it."""
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    address = mapping.hp_fragment_address
    in_master = slice(address.start, address.start + address.numel)
    return FragmentAddress(mapping.param_group_index, in_master, mapping.lp_fragment_address.start)


def fragment_gradient(parameter: ZeroParameter) -> Tensor:
    """Return the reduced gradient of this rank's part of the parameter."""
    gradient: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    return gradient


def fp32_gradient(parameter: ZeroParameter) -> Tensor:
    """Return the unsharded fp32 buffer in which the bf16 optimizer accumulates the parameter's gradient."""
    gradient: Tensor = parameter._hp_grad
    return gradient

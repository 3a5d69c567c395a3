"""Starting DeepSpeed 0.20 on the backend's device and process group, quietly and without compiling anything."""

import collections
import logging
import os
import warnings

import torch

from xbackend.backend import Backend

# A filter, since it sets its logger's level while it is imported, and then logs to standard output.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)

import deepspeed  # noqa: E402
from deepspeed.accelerator import real_accelerator  # noqa: E402


def point_at(backend: Backend) -> None:
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor).* is deprecated")
    # It picked the machine's accelerator when it was imported, and the job may have asked for another.
    if deepspeed.get_accelerator().device_name() != backend.device.type:
        os.environ["DS_ACCELERATOR"] = backend.device.type
        real_accelerator.ds_accelerator = None
    accelerator = deepspeed.get_accelerator()
    # On a CPU it asks for fast kernels, where any will do.
    accelerator.is_fp16_supported = lambda: backend.supports(torch.float16)
    # ZeRO takes its norms in float64 unless told otherwise, also on an NPU.
    accelerator.is_fp64_supported = lambda: backend.supports(torch.float64)
    if backend.device.type == "cpu":
        accelerator.device_count = lambda: 1  # It would run numactl to count, for every layer of every update.
    # It would compile whichever of its operators it finds usable, such as a shared-memory all-reduce, for minutes.
    deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)
    os.environ["LOCAL_RANK"] = str(backend.local_rank)
    deepspeed.init_distributed(backend.collectives, timeout=backend.group_timeout, verbose=False)
    if backend.own_collectives:
        library = deepspeed.comm.comm.cdb
        library.all_gather_function, library.reduce_scatter_function = backend.own_collectives

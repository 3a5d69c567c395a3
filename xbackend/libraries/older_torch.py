"""Keeping an older torch quiet. What it lacks is made up for where it is needed, as in `engines/mesh/compat.py`."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterator

import torch
from packaging.version import Version
from torch.distributed import distributed_c10d

IS_OLDER = Version(torch.__version__).release < (2, 13)


@functools.cache
def quieten() -> None:
    """In torch 2.9, gloo announces each new group on standard output, which is for results."""
    if IS_OLDER:
        distributed_c10d._new_process_group_helper = _without_output()(distributed_c10d._new_process_group_helper)
        # Its own checkpoint writer sets off the first. The second is for switches that later releases accept.
        warnings.filterwarnings("ignore", "TypedStorage is deprecated")
        warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")


@contextlib.contextmanager
def _without_output() -> Iterator[None]:
    sys.stdout.flush()
    with open(os.dup(1), "wb") as kept, open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)

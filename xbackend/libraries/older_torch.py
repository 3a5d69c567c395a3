"""Detect a torch older than 2.13, and silence its spurious warnings and output."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator

import torch
from packaging.version import Version
from torch.distributed import distributed_c10d

from xbackend.messages import redirected_output

#: Whether torch is older than the release that xbackend is tested with.
IS_OLDER_TORCH = Version(torch.__version__).release < (2, 13)


@functools.cache
def silence_older_torch() -> None:
    """Silence, once per process, the messages and warnings that only an older torch prints."""
    if not IS_OLDER_TORCH:
        return

    # In torch 2.9, gloo announces each new group on standard output, which is for results.
    silenced = _standard_output_discarded()
    distributed_c10d._new_process_group_helper = silenced(distributed_c10d._new_process_group_helper)

    # torch's own checkpoint writer sets off this warning.
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")
    # Later releases accept the older TF32 switches without a warning.
    warnings.filterwarnings("ignore", "Please use the new API settings to control TF32")


@contextlib.contextmanager
def _standard_output_discarded() -> Iterator[None]:
    with open(os.devnull, "wb") as devnull, redirected_output(devnull.fileno()):
        yield

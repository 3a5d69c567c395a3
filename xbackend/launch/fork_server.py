"""The fork server's start-up: importing the libraries once, for all the workers that will be forked from it.

Importing this module does the work, so nothing but the fork server may import it.

A device's driver does not survive a fork, and any library may open the driver while it is being imported. So the server
offers forks only if torch finds no device at all. Otherwise it exits, and the workers start as new interpreters.
"""

import atexit
import contextlib
import importlib
import os
import sys

from xbackend.launch.processes import PRELOAD_VARIABLE
from xbackend.libraries.extensions import hide_extensions


def _import_all(modules: list[str]) -> None:
    """Import these modules, and ignore failures. A worker that needs such a module reports the error itself."""
    for module in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _exit_if_torch_finds_a_device() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.accelerator.is_available():
        os._exit(0)


# The first handler to be registered runs last. It spares the server the slow teardown of the libraries.
atexit.register(os._exit, 0)
hide_extensions()

_import_all(["torch"])
_exit_if_torch_finds_a_device()

_import_all(os.environ.pop(PRELOAD_VARIABLE).split())
_exit_if_torch_finds_a_device()  # A library may have added a type of device to torch.

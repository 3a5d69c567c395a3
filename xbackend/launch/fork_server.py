"""What the fork server does as it starts. Importing this module does it, so nothing else imports it.

A device's driver does not survive a fork, and any library may open it while being imported. So the server offers
forks only if torch finds no device at all, and ends otherwise.
"""

import atexit
import contextlib
import importlib
import os
import sys

from xbackend.launch.processes import PRELOAD_VARIABLE
from xbackend.libraries.extensions import hide_extensions


def _import_all(modules: list[str]) -> None:
    for module in modules:
        with contextlib.suppress(Exception):  # A worker that needs the module fails in its turn, and reports why.
            importlib.import_module(module)


def _end_if_there_is_a_device() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.accelerator.is_available():
        os._exit(0)


# The server ends after its command. This runs last at its exit, and spares it taking the libraries apart.
atexit.register(os._exit, 0)
hide_extensions()
_import_all(["torch"])
_end_if_there_is_a_device()
_import_all(os.environ.pop(PRELOAD_VARIABLE).split())
_end_if_there_is_a_device()  # A library may have added a type of device to torch.

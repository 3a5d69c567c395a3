"""The simulator's compiled half, which is built from ../../native. This module loads before torch does."""

import ctypes
import os


class Usage(ctypes.Structure):
    """The bytes of one kind of memory that are in use now, and the most that were. The compiled half updates both."""

    _fields_ = (("current", ctypes.c_int64), ("peak", ctypes.c_int64))


library = ctypes.CDLL(os.environ["SIMULATED_LIBRARY"])
library.make_default_generator.argtypes = [ctypes.c_void_p]
library.resize_device_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
library.take_waits.restype = ctypes.c_char_p
library.device_memory.restype = ctypes.POINTER(Usage)
library.pinned_memory.restype = ctypes.POINTER(Usage)

device_memory = library.device_memory().contents
pinned_memory = library.pinned_memory().contents


def take_waits():
    """Return, by cause, how often the host has waited for the device since the last call."""
    waits = {}
    for line in library.take_waits().decode().splitlines():
        cause, count = line.split("\t")
        waits[cause] = int(count)
    return waits

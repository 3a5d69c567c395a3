"""The driver that the simulated GPU and NPU share. Like a real one, it does not survive a fork once it is open."""

import ctypes
import os
from pathlib import Path

import torch

from simulated_device import native

MEMORY_BYTES = 80 << 30
#: `torch::utils::register_fork_handler_for_device_init(c10::DeviceType)`, which has no name in Python.
_REGISTER_FORK_HANDLER = "_ZN5torch5utils37register_fork_handler_for_device_initEN3c1010DeviceTypeE"


class Driver:
    """One process's view of the simulated devices: how many it sees, and whether it may still use them."""

    def __init__(self, device_type, visibility_variable):
        """`visibility_variable` names the variable that chooses devices, such as CUDA_VISIBLE_DEVICES."""
        self.device_type = device_type
        self._visibility_variable = visibility_variable
        self._opened_by_pid = None
        native.library.set_device_count(self.visible_count())
        native.library.install()

    def visible_count(self):
        """Count the visible devices as a management library would, without opening the driver."""
        installed = int(os.environ["SIMULATED_DEVICE_COUNT"])
        listed = os.environ.get(self._visibility_variable)
        if listed is None:
            return installed

        # The list ends before its first entry that is not an installed device.
        indices = []
        for entry in listed.split(","):
            if not entry.isdigit() or int(entry) >= installed:
                break
            indices.append(int(entry))

        # Neither CUDA nor CANN shows a device for a list with a repeat. CANN also needs the list in ascending order.
        if len(set(indices)) != len(indices):
            return 0
        if self.device_type != "cuda" and indices != sorted(indices):
            return 0
        return len(indices)

    def open(self):
        """Open the driver, and return the number of devices. From now on, no fork of this process can use one."""
        if self._opened_by_pid is None:
            self._opened_by_pid = os.getpid()
            _initialize_again_in_forks(self.device_type)
            native.library.set_device_count(self.visible_count())
        return self.visible_count()

    def is_in_bad_fork(self):
        """Return whether this process was forked from one that had already opened the driver."""
        return self._opened_by_pid not in (None, os.getpid())

    def make_default_generators(self):
        """Open the driver, and return a new default random generator for each device."""
        devices = [torch.device(self.device_type, index) for index in range(self.open())]
        generators = tuple(torch.Generator(device) for device in devices)
        for generator in generators:
            native.library.make_default_generator(generator._cdata)
        return generators

    def set_device(self, index):
        if not 0 <= index < self.visible_count():
            raise RuntimeError(f"invalid device ordinal {index}")
        native.library.set_device(index)

    def exchange_device(self, index):
        """Make a device current, and return the one that was. A negative index changes nothing."""
        if index < 0:
            return -1
        previous = native.library.get_device()
        self.set_device(index)
        return previous

    def stream_class(self):
        """Return a class that takes the arguments of `torch.cuda.Stream`, for this driver's device type."""
        device_type = self.device_type

        class Stream(torch.Stream):
            def __new__(cls, device=None, priority=0, **identity):
                if identity:
                    return super().__new__(cls, **identity)
                return super().__new__(cls, device=device_type)

        return Stream

    def event_class(self):
        """Return a class that takes the arguments of `torch.cuda.Event`, for this driver's device type."""
        device_type = self.device_type

        class Event(torch.Event):
            def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
                return super().__new__(cls, device=device_type, enable_timing=enable_timing)

            def elapsed_time(self, end):
                """Return a constant, in milliseconds. torch's own method does not accept a subclass."""
                return 1.0

        return Event


def _initialize_again_in_forks(device_type):
    """Make torch initialize the device's module again after a fork, which is when the module refuses the fork."""
    types = torch.autograd.DeviceType
    torch_type = types.CUDA if device_type == "cuda" else types.PrivateUse1
    bindings = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libtorch_python.so")
    bindings[_REGISTER_FORK_HANDLER](torch_type.value)


def synchronize():
    native.library.synchronize()


def memory_statistics():
    """Return the memory in use, in the form of torch's caching allocator. Reserved and allocated are equal here."""
    usage = {"all": {"current": native.device_memory.current, "peak": native.device_memory.peak}}
    return {"allocated_bytes": usage, "reserved_bytes": usage}


def reset_peak_memory():
    native.device_memory.peak = native.device_memory.current


def free_and_total_memory():
    return MEMORY_BYTES - native.device_memory.current, MEMORY_BYTES

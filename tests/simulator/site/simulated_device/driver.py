"""What a simulated GPU and a simulated NPU have in common: a driver, and the rule that it does not survive a fork."""

import ctypes
import itertools
import os
from pathlib import Path

import torch

from simulated_device import native

MEMORY_BYTES = 80 << 30
#: `torch::utils::register_fork_handler_for_device_init(c10::DeviceType)`, which has no name in Python.
_REGISTER_FORK_HANDLER = "_ZN5torch5utils37register_fork_handler_for_device_initEN3c1010DeviceTypeE"


class Driver:
    def __init__(self, device_type, visible_devices):
        """`visible_devices` names the variable that chooses devices."""
        self.device_type = device_type
        self._visible_devices = visible_devices
        self._opened_by = None
        native.library.set_device_count(self.visible_count())
        native.library.install()

    def visible_count(self):
        """Counts as a management library would, without opening the driver."""
        installed = int(os.environ["SIMULATED_DEVICE_COUNT"])
        listed = os.environ.get(self._visible_devices)
        if listed is None:
            return installed
        words = itertools.takewhile(lambda word: word.isdigit() and int(word) < installed, listed.split(","))
        numbers = [int(word) for word in words]
        # CUDA shows no device for a list with a repeat, and CANN none for one that is out of order.
        is_valid = len(set(numbers)) == len(numbers) and (self.device_type == "cuda" or numbers == sorted(numbers))
        return len(numbers) if is_valid else 0

    def open(self):
        """Returns the number of devices. From now on, no fork of this process can use one."""
        if self._opened_by is None:
            self._opened_by = os.getpid()
            _initialize_again_in_forks(self.device_type)
            native.library.set_device_count(self.visible_count())
        return self.visible_count()

    def is_in_bad_fork(self):
        return self._opened_by not in (None, os.getpid())

    def make_default_generators(self):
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
        """Returns the device that was current. A negative index changes nothing."""
        if index < 0:
            return -1
        previous = native.library.get_device()
        self.set_device(index)
        return previous

    def stream_class(self):
        device_type = self.device_type

        class Stream(torch.Stream):
            def __new__(cls, device=None, priority=0, **identity):
                if identity:
                    return super().__new__(cls, **identity)
                return super().__new__(cls, device=device_type)

        return Stream

    def event_class(self):
        device_type = self.device_type

        class Event(torch.Event):
            def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
                return super().__new__(cls, device=device_type, enable_timing=enable_timing)

            def elapsed_time(self, end):
                """In milliseconds. torch's own takes no subclass."""
                return 1.0

        return Event


def _initialize_again_in_forks(device_type):
    """torch asks a device's module to initialize only once, so a fork would else never be refused its first tensor."""
    types = torch.autograd.DeviceType
    torch_type = types.CUDA if device_type == "cuda" else types.PrivateUse1
    bindings = ctypes.CDLL(Path(torch.__file__).with_name("lib") / "libtorch_python.so")
    bindings[_REGISTER_FORK_HANDLER](torch_type.value)


def synchronize():
    native.library.synchronize()


def memory_statistics():
    """In the form of torch's caching allocator. Nothing is cached here, so all that is reserved is allocated."""
    usage = {"all": {"current": native.device_memory.current, "peak": native.device_memory.peak}}
    return {"allocated_bytes": usage, "reserved_bytes": usage}


def reset_peak_memory():
    native.device_memory.peak = native.device_memory.current


def free_and_total_memory():
    return MEMORY_BYTES - native.device_memory.current, MEMORY_BYTES

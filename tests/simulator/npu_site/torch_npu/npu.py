"""`torch.npu`: the part of the real module that xbackend, torch and the libraries call.

Each public function has the name and the meaning of its counterpart in `torch.cuda`, where there is one.
"""

import contextlib
import os
from types import SimpleNamespace

import torch
from simulated_device import driver, native
from xbackend.backends.ascend.emulator.facilities import Config, Hf32Switch
from xbackend.backends.ascend.variables import find_variable_problems

_npu_driver = driver.Driver("npu", "ASCEND_RT_VISIBLE_DEVICES")
_queued_calls = []

default_generators = ()
Stream = _npu_driver.stream_class()
Event = _npu_driver.event_class()

matmul = Hf32Switch(False)
conv = Hf32Switch(True)
config = Config()


def _lazy_init():
    """Open the driver on first use, and make the calls that waited for it. A bad fork or variable raises an error."""
    global default_generators
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize NPU in forked subprocess. Use the 'spawn' start method")
    if default_generators:
        return

    problems = list(find_variable_problems(os.environ))
    if problems:
        raise RuntimeError("; ".join(problems))

    default_generators = _npu_driver.make_default_generators()
    for call in _queued_calls:
        call()


def _lazy_call(call):
    """Make the call now if the driver is open, and otherwise when it opens."""
    if is_initialized():
        call()
    else:
        _queued_calls.append(call)


def _is_in_bad_fork():
    return _npu_driver.is_in_bad_fork()


def _resolve_index(device):
    """Return the index of a device that is given as text, a `torch.device` or an index. None is the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        device = device.index
    return current_device() if device is None else device


def init():
    _lazy_init()


def is_initialized():
    return bool(default_generators) and not _is_in_bad_fork()


def is_available():
    return device_count() > 0


def device_count():
    return _npu_driver.open()


def current_device():
    _lazy_init()
    return native.library.get_device()


def set_device(device):
    _lazy_init()
    _npu_driver.set_device(_resolve_index(device))


@contextlib.contextmanager
def device(device):
    previous = _npu_driver.exchange_device(_resolve_index(device))
    try:
        yield
    finally:
        _npu_driver.exchange_device(previous)


def get_device_properties(device=None):
    _lazy_init()
    return SimpleNamespace(name="Simulated NPU", total_memory=driver.MEMORY_BYTES)


def get_device_name(device=None):
    return get_device_properties(device).name


def is_bf16_supported(including_emulation=False):
    _lazy_init()
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def set_compile_mode(jit_compile=False):
    if jit_compile:
        raise RuntimeError("jit_compile must be off: operators compiled on the fly are recompiled for each new shape")


def synchronize(device=None):
    _lazy_init()
    driver.synchronize()


def current_stream(device=None):
    return torch.accelerator.current_stream(_resolve_index(device))


def default_stream(device=None):
    current = current_stream(device)
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream):
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream):
    previous = current_stream()
    set_stream(stream or previous)
    try:
        yield
    finally:
        set_stream(previous)


def is_current_stream_capturing():
    return False


def get_rng_state(device=None):
    index = _resolve_index(device)
    return default_generators[index].get_state()


def set_rng_state(new_state, device=None):
    _lazy_call(lambda: default_generators[_resolve_index(device)].set_state(new_state))


def manual_seed(seed):
    _lazy_call(lambda: default_generators[current_device()].manual_seed(seed))


def manual_seed_all(seed):
    def seed_every_device():
        for generator in default_generators:
            generator.manual_seed(seed)

    _lazy_call(seed_every_device)


def ByteTensor(values):
    return torch.tensor(values, dtype=torch.uint8, device="npu")


def FloatTensor(values):
    return torch.tensor(values, dtype=torch.float32, device="npu")


def empty_cache():
    """Do nothing, since the simulator caches no memory."""


def mem_get_info(device=None):
    return driver.free_and_total_memory()


def memory_stats(device=None):
    return {"allocated_bytes.all.current": memory_allocated(), "allocated_bytes.all.peak": max_memory_allocated()}


def memory_allocated(device=None):
    return native.device_memory.current


def max_memory_allocated(device=None):
    return native.device_memory.peak


def memory_reserved(device=None):
    return memory_allocated()


def max_memory_reserved(device=None):
    return max_memory_allocated()


def reset_peak_memory_stats(device=None):
    driver.reset_peak_memory()

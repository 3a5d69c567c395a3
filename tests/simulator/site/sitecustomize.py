"""With this folder on PYTHONPATH, torch has the simulated device that SIMULATED_DEVICE names: cuda or npu.

Python runs this file as it starts. The simulator itself loads only with `import torch`, so a process that never loads
torch stays as it would be on a real machine.
"""

import gc
import importlib.abc
import importlib.machinery
import os
import sys


class TorchLoader(importlib.machinery.SourceFileLoader):
    """Loads torch with the simulator's compiled half before it, and with the device's Python half after it."""

    def exec_module(self, module):
        from simulated_device import native

        if os.environ["SIMULATED_DEVICE"] == "npu":
            native.library.become_npu()
            super().exec_module(module)  # torch loads torch_npu by its entry point, as it loads the real one.
            return

        native.library.become_cuda()
        super().exec_module(module)
        from simulated_device import cuda

        cuda.install()


class TorchFinder(importlib.abc.MetaPathFinder):
    """Finds torch where Python would find it, and has `TorchLoader` load it."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder())
# Every process here imports the libraries anew, and at the default threshold spends a sixth of that time collecting.
gc.set_threshold(50_000)

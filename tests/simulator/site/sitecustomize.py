"""With this folder on PYTHONPATH, torch has the simulated device that SIMULATED_DEVICE names: cuda or npu.

Python runs this file as it starts. It imports nothing but waits for `import torch`, so that a process which never
loads torch stays as it would be on a real machine.
"""

import importlib.abc
import importlib.machinery
import os
import sys


class TorchLoader(importlib.machinery.SourceFileLoader):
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
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        spec.loader = TorchLoader(name, spec.origin)
        return spec


sys.meta_path.insert(0, TorchFinder())

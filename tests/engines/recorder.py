"""Recording the torch operators that some code runs."""

import collections
import traceback
from typing import NamedTuple

import torch

from xbackend.libraries.torch_compat import TorchDispatchMode, tree_leaves

#: On an accelerator, these operators make the host wait for the device.
_SYNCHRONISING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "equal")


class Output(NamedTuple):
    """A tensor that an operator has returned."""

    operator: str
    elements: int


class OperatorRecorder(TorchDispatchMode):
    """A context that records every operator which runs inside it."""

    def __init__(self):
        super().__init__()
        #: The number of calls, by the operator's name.
        self.calls = collections.Counter()
        #: Every returned tensor that is not on the meta device.
        self.outputs = []
        #: The end of the Python stack at each call that would wait for the device.
        self.waits = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))

        name = operator.__name__.partition(".")[0]
        self.calls[name] += 1
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor) and not value.is_meta:
                self.outputs.append(Output(name, value.shape.numel()))
        if name in _SYNCHRONISING_OPERATORS:
            self.waits.append(traceback.format_stack()[-3:])
        return result

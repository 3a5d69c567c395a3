"""Runs each family on fake tensors of an `npu`, where a tensor that was left on the host raises an error."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import backend_registration

from tests.backends.helpers import load_backend
from tests.harness import load_family, spawn, wrap
from tests.jobs import layout
from tests.reference import samples_for
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import QueuedBatch
from xbackend.errors import RunError
from xbackend.training.batches import build_micro_batches

FAMILIES = ["llama", "gpt2", "cogvideox-i2v", "hidream", "flux", "wan", "pyramid_flow"]
_register_device_type = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
#: torch 2.9 cannot add a device type from Python, but has one to spare.
DEVICE_TYPE = "npu" if _register_device_type else "lazy"


def _set_up_device_type():
    if _register_device_type:
        _register_device_type(DEVICE_TYPE)
        return

    def may_keep_values(stock_method, mode, tensor):
        # A small fake tensor would keep its real values, which cannot be done on the lazy device.
        return tensor.device.type != DEVICE_TYPE and stock_method(mode, tensor)

    torch._C._lazy_ts_backend._init()
    wrap(FakeTensorMode, "may_turn_const", may_keep_values)


def _gradient_devices(rank_info, model, fault=None):
    """Run a forward and a backward pass on the fake device, and return the devices that the gradients are on."""
    _set_up_device_type()
    job = layout(micro=2)
    family = load_family(model)
    batch = build_micro_batches(job, family, samples_for(model), 0, 1)[0].batch
    # The Ascend emulator would not do, because its operators read the values of their masks.
    backend = load_backend("cpu")
    backend.device = torch.device(DEVICE_TYPE, 0)
    if fault:
        fault(backend)

    with (
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        torch.autograd.set_multithreading_enabled(False),
    ):
        rank = RankLayout(job, family, backend, MeshCoordinates())
        (stage,) = rank.stages
        stage.queue([QueuedBatch(batch, 0, rank.local_stream_shapes(batch))], 0, rank.loss_factor)
        stage().backward()
    return {str(local.tensor.grad.device) for local in rank.tensors.values() if local.is_trained}


@pytest.mark.parametrize("model", FAMILIES)
def test_no_tensor_is_left_on_the_host(model):
    assert spawn(1, _gradient_devices, model) == [{f"{DEVICE_TYPE}:0"}]


def leave_float_tensors_on_the_host(backend):
    def move_only_integers(to_device, tensor):
        if tensor.is_floating_point():
            return tensor
        return to_device(tensor)

    wrap(backend, "to_device", move_only_integers)


def test_a_tensor_left_on_the_host_would_be_caught():
    with pytest.raises(RunError, match=r"different devices|same device"):
        spawn(1, _gradient_devices, "llama", leave_float_tensors_on_the_host)

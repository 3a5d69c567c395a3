"""A step of each family on fake tensors of an `npu`, where one that was left on the host is an error."""

from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import backend_registration

from tests.backends.test_runtime import load
from tests.harness import load_family, spawn, wrap
from tests.jobs import layout
from tests.reference import samples_for
from xbackend.engines.layout import MeshCoordinates, RankLayout
from xbackend.engines.stage import QueuedBatch
from xbackend.errors import RunError
from xbackend.training.batches import micro_batches

FAMILIES = ["llama", "gpt2", "cogvideox-i2v", "hidream", "flux", "wan", "pyramid_flow"]
_REGISTER = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
#: torch 2.9 cannot add a device from Python, but has one to spare.
KIND = "npu" if _REGISTER else "lazy"


def _step(rank_info, model, fault=None):
    if _REGISTER:
        _REGISTER(KIND)
    else:
        torch._C._lazy_ts_backend._init()
        # A small tensor would keep its values, which cannot be done on that device.
        wrap(FakeTensorMode, "may_turn_const", lambda may, mode, x: x.device.type != KIND and may(mode, x))
    job, family = layout(micro=2), load_family(model)
    batch = micro_batches(job, family, samples_for(model), 0, 1)[0].batch
    # The CPU's backend, since the stand-in's operators look at their masks' values.
    backend = load("cpu")
    backend.device = torch.device(KIND, 0)
    if fault:
        fault(family, backend)
    with (
        mock.patch.object(FakeTensorMode, "avoid_device_init", True),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        torch.autograd.set_multithreading_enabled(False),
    ):
        rank = RankLayout(job, family, backend, MeshCoordinates())
        (stage,) = rank.stages
        stage.queue([QueuedBatch(batch, 0, rank.shapes(batch))], 0, rank.loss_factor)
        stage().backward()
    return {str(held.tensor.grad.device) for held in rank.held.values() if held.trained}


@pytest.mark.parametrize("model", FAMILIES)
def test_no_tensor_is_left_on_the_host(model):
    assert spawn(1, _step, model) == [{f"{KIND}:0"}]


def tables_stay_on_the_host(family, backend):
    wrap(backend, "to_device", lambda move, tensor: tensor if tensor.is_floating_point() else move(tensor))


def test_one_that_is_would_be_caught():
    with pytest.raises(RunError, match=r"different devices|same device"):
        spawn(1, _step, "llama", tables_stay_on_the_host)

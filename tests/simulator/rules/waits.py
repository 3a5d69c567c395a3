"""The simulator's rules for when the host waits for the device, and for what the host sees before it has waited."""

import pytest
import torch
from simulated_device import native

from tests.simulator.rules import DEVICE, device_module, device_ones


def assign(tensor, index, value):
    tensor[index] = value


#: Actions on a device tensor that make the host wait once, and actions that do not make it wait.
WAITING = {
    "item": lambda tensor: tensor.sum().item(),
    "a blocking copy to the host": lambda tensor: tensor.cpu(),
    "a blocking copy to the device": lambda tensor: torch.ones(2).to(DEVICE),
    "boolean indices": lambda tensor: tensor[tensor > 0],
    "host indices": lambda tensor: tensor[torch.tensor([0])],
    "values for a mask": lambda tensor: assign(tensor, tensor > 0, tensor * 2),
    "nonzero": lambda tensor: tensor.nonzero(),
    "the device": lambda tensor: device_module.synchronize(),
    "a stream": lambda tensor: device_module.current_stream().synchronize(),
    "an event": lambda tensor: device_module.current_stream().record_event().synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda tensor: (tensor * 2).sum(),
    "device indices": lambda tensor: tensor[torch.zeros(1, dtype=torch.long, device=DEVICE)],
    "a non-blocking copy to the device": lambda tensor: torch.ones(2).pin_memory().to(DEVICE, non_blocking=True),
}


def count_waits(action):
    """Return how often the host waits for the device while it runs `action` on a device tensor."""
    tensor = device_ones(2)
    native.take_waits()  # This resets the counts.
    action(tensor)
    return sum(native.take_waits().values())


@pytest.mark.parametrize("name", WAITING)
def test_the_host_waits_for(name):
    assert count_waits(WAITING[name]) == 1


@pytest.mark.parametrize("name", NOT_WAITING)
def test_the_host_does_not_wait_for(name):
    assert count_waits(NOT_WAITING[name]) == 0


def test_a_scalar_for_a_mask_is_a_masked_fill():
    # For any device but a GPU, torch first copies the scalar there.
    expected = {"cuda": 0, "npu": 1}[DEVICE]
    assert count_waits(lambda tensor: assign(tensor, tensor > 0, 0)) == expected


def test_a_non_blocking_copy_to_pinned_memory_arrives_with_the_next_wait():
    pinned = torch.zeros(2, pin_memory=True)
    pinned.copy_(device_ones(2), non_blocking=True)
    assert pinned.isnan().all()
    device_module.synchronize()
    assert pinned.tolist() == [1, 1]


def test_the_device_itself_sees_a_non_blocking_copy_at_once():
    pinned = torch.zeros(2, pin_memory=True)
    pinned.copy_(device_ones(2), non_blocking=True)
    assert pinned.to(DEVICE, non_blocking=True).tolist() == [1, 1]


def test_a_copy_to_ordinary_memory_arrives_at_once():
    assert torch.zeros(2).copy_(device_ones(2), non_blocking=True).tolist() == [1, 1]

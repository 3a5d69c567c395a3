"""When the host waits for the device, and what it sees before it has."""

import pytest
import torch
from simulated_device import native

from tests.simulator.rules import DEVICE, api, ones


def assign(tensor, index, value):
    tensor[index] = value


WAITING = {
    "item": lambda x: x.sum().item(),
    "a blocking copy to the host": lambda x: x.cpu(),
    "a blocking copy to the device": lambda x: torch.ones(2).to(DEVICE),
    "boolean indices": lambda x: x[x > 0],
    "host indices": lambda x: x[torch.tensor([0])],
    "values for a mask": lambda x: assign(x, x > 0, x * 2),
    "nonzero": lambda x: x.nonzero(),
    "the device": lambda x: api.synchronize(),
    "a stream": lambda x: api.current_stream().synchronize(),
    "an event": lambda x: api.current_stream().record_event().synchronize(),
}
NOT_WAITING = {
    "arithmetic": lambda x: (x * 2).sum(),
    "device indices": lambda x: x[torch.zeros(1, dtype=torch.long, device=DEVICE)],
    "a non-blocking copy to the device": lambda x: torch.ones(2).pin_memory().to(DEVICE, non_blocking=True),
}


def waits_in(action):
    tensor = ones(2)
    native.take_waits()
    action(tensor)
    return sum(native.take_waits().values())


@pytest.mark.parametrize("name", WAITING)
def test_the_host_waits_for(name):
    assert waits_in(WAITING[name]) == 1


@pytest.mark.parametrize("name", NOT_WAITING)
def test_the_host_does_not_wait_for(name):
    assert waits_in(NOT_WAITING[name]) == 0


def test_a_scalar_for_a_mask_is_a_masked_fill():
    # For any device but a GPU, torch first copies the scalar there.
    assert waits_in(lambda x: assign(x, x > 0, 0)) == {"cuda": 0, "npu": 1}[DEVICE]


def test_a_non_blocking_copy_to_pinned_memory_arrives_with_the_next_wait():
    pinned = torch.zeros(2, pin_memory=True)
    pinned.copy_(ones(2), non_blocking=True)
    assert pinned.isnan().all()
    api.synchronize()
    assert pinned.tolist() == [1, 1]


def test_the_device_itself_finds_such_a_copy_in_place():
    pinned = torch.zeros(2, pin_memory=True)
    pinned.copy_(ones(2), non_blocking=True)
    assert pinned.to(DEVICE, non_blocking=True).tolist() == [1, 1]


def test_a_copy_to_ordinary_memory_arrives_at_once():
    assert torch.zeros(2).copy_(ones(2), non_blocking=True).tolist() == [1, 1]

"""The simulator's rules for where tensors may lie, what their memory holds, and whose random numbers they get."""

import threading

import pytest
import torch
from simulated_device import native

from tests.simulator.rules import DEVICE, device_module, device_ones


def test_torch_takes_the_device_for_the_machines_accelerator():
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    assert device_module.device_count() == 2
    assert device_ones(2).device == torch.device(DEVICE, 0)


def test_results_and_gradients_are_the_hosts():
    def run(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv1d(2, 4, 3), torch.nn.LayerNorm(6), torch.nn.Linear(6, 3)).to(device)
        result = model(torch.randn(5, 2, 8).to(device))
        result.square().sum().backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        return [tensor.cpu() for tensor in (result, *gradients)]

    torch.testing.assert_close(run(DEVICE), run("cpu"))


def test_a_view_shares_its_tensors_memory():
    tensor = device_ones(2, 2)
    tensor[0].mul_(3)
    assert tensor.tolist() == [[3, 3], [1, 1]]


@pytest.mark.parametrize("other", ["cpu", f"{DEVICE}:1"])
def test_an_operator_refuses_tensors_of_two_devices(other):
    with pytest.raises(RuntimeError, match="same device"):
        device_ones(2) + torch.ones(2, device=other)
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([device_ones(2), torch.ones(2, device=other)])


def test_host_scalars_and_host_indices_are_allowed():
    assert (device_ones(2) * torch.tensor(3.0)).tolist() == [3, 3]
    assert torch.arange(4, device=DEVICE)[torch.tensor([3, 1])].tolist() == [3, 1]


def test_a_host_scalar_cannot_be_written():
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(0.0).add_(device_ones(2).sum())


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device=f"{DEVICE}:2")
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        device_module.set_device(2)


def test_a_device_tensor_is_no_numpy_array_and_cannot_be_pinned():
    with pytest.raises(TypeError, match="to numpy"):
        device_ones(2).numpy()
    with pytest.raises(RuntimeError, match="cannot pin"):
        device_ones(2).pin_memory()


def test_a_fused_optimizer_refuses_a_step_count_on_the_host():
    weight = device_ones(2, requires_grad=True)
    weight.grad = device_ones(2)
    optimizer = torch.optim.AdamW([weight], fused=True)
    optimizer.step()
    optimizer.state[weight]["step"] = torch.tensor(1.0)
    with pytest.raises(RuntimeError, match="same device"):
        optimizer.step()


def test_freed_storage_cannot_be_computed_with_and_comes_back_unset():
    tensor = device_ones(4)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tensor + 1
    tensor.untyped_storage().resize_(16)
    assert tensor.isnan().all()


def test_uninitialised_memory_holds_nan_or_minus_one():
    assert torch.empty(3, device=DEVICE).isnan().all()
    assert torch.empty(3, dtype=torch.int32, device=DEVICE).tolist() == [-1] * 3
    assert torch.empty(3, pin_memory=True).isnan().all()


def test_device_memory_is_counted():
    before = device_module.memory_allocated()
    device_module.reset_peak_memory_stats()
    kept = device_ones(1000) + 1
    assert device_module.memory_allocated() - before == kept.nbytes
    assert device_module.max_memory_allocated() - before == 2 * kept.nbytes


def test_pinned_memory_is_rounded_up_to_a_power_of_two():
    before = native.pinned_memory.current
    pinned = torch.zeros(1025, dtype=torch.uint8, pin_memory=True)
    assert pinned.is_pinned()
    assert native.pinned_memory.current - before == 2048


def test_the_device_has_a_generator_of_its_own():
    host_state = torch.get_rng_state()
    device_state = device_module.get_rng_state()
    first = torch.nn.functional.dropout(device_ones(100))
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(torch.nn.functional.dropout(device_ones(100)), first)
    device_module.set_rng_state(device_state)
    assert torch.equal(torch.nn.functional.dropout(device_ones(100)), first)


def test_a_new_generator_repeats_its_seeds_numbers():
    def draw():
        generator = torch.Generator(DEVICE).manual_seed(1)
        return torch.randn(5, device=DEVICE, generator=generator)

    assert torch.equal(draw(), draw())


def test_a_generator_serves_only_its_own_device():
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(5, device=DEVICE, generator=torch.Generator())
    with pytest.raises(RuntimeError, match="same device"):
        torch.randn(5, generator=torch.Generator(DEVICE))


def test_the_backward_pass_runs_on_another_thread():
    threads = []
    weight = device_ones(2, requires_grad=True)
    weight.register_hook(lambda gradient: threads.append(threading.get_ident()))
    (weight * 2).sum().backward()
    assert threads
    assert threads != [threading.get_ident()]


def test_a_new_thread_begins_on_the_first_device():
    seen = []
    with device_module.device(1):
        thread = threading.Thread(target=lambda: seen.append(device_ones(1).device.index))
        thread.start()
        thread.join()
        seen.append(device_ones(1).device.index)
    assert seen == [0, 1]

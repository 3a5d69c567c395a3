"""The conformance suite of backends. The accelerators run against their emulators."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from xbackend.backends.emulation import CudaEmulator

import xbackend
from tests.backends.helpers import PLATFORMS, assert_same_output_and_gradients, load_backend, spelled_out_attention
from tests.harness import spawn
from xbackend.libraries.torch_compat import TorchDispatchMode
from xbackend.ranks import RankInfo
from xbackend.spec.registry import backend_spec

ROOT = Path(__file__).parents[2]
without_gpu = pytest.mark.skipif(backend_spec("cuda").is_present(), reason="this machine has a GPU")


def _reduce_in_each_way(rank_info, platform):
    """Return the backend's collective library, and the first row of a matrix after each kind of reduction."""
    with load_backend(platform) as backend:
        backend.start(rank_info)
        backend.synchronize()
        memory = backend.memory()
        assert 0 < memory.current_bytes <= memory.peak_bytes

        first_rows = {}
        for op in ("sum", "mean", "max"):
            matrix = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * (backend.rank + 1)
            not_contiguous = backend.to_device(matrix).t()
            first_rows[op] = backend.all_reduce(not_contiguous, op)[0].tolist()
        return backend.collectives, first_rows


@pytest.mark.parametrize(("platform", "library"), [("cpu", "gloo"), ("cuda", "nccl"), ("ascend", "hccl")])
def test_ranks_reduce_over_the_platforms_library(platform, library):
    expected = (library, {"sum": [3, 9], "mean": [1.5, 4.5], "max": [2, 6]})
    assert spawn(2, _reduce_in_each_way, platform) == [expected, expected]


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 3), (True, 50)])
def test_attention_with_grouped_heads(platform, causal, window):
    backend = load_backend(platform)
    query = torch.randn(2, 4, 7, 8, requires_grad=True)
    key = torch.randn(2, 2, 7, 8, requires_grad=True)
    value = torch.randn(2, 2, 7, 8, requires_grad=True)
    options = {"causal": causal, "window": window, "scale": 0.2}

    actual = backend.attention(query, key, value, **options)
    last_two_queries = backend.attention(query[:, :, -2:], key, value, **options)

    expected = spelled_out_attention(query, key, value, **options)
    assert_same_output_and_gradients(actual, expected, [query, key, value])
    torch.testing.assert_close(last_two_queries, expected[:, :, -2:])


def count_saved_tensors_and_differentiate(function, states):
    """Return how many tensors the forward pass saves for the backward pass, and the gradient of `states`."""
    saved = []

    def save(tensor):
        saved.append(tensor)
        return tensor

    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        output = function(states)
    saved_count = len(saved)
    (gradient,) = torch.autograd.grad(output.sum(), states)
    return saved_count, gradient


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_recompute_keeps_less_and_gives_the_same_gradients(platform, mode):
    backend = load_backend(platform)
    states = torch.randn(1, 2, 5, 8, requires_grad=True)

    def block(states):
        attended = backend.attention(states.sin(), states, states.cos())
        return torch.dropout(attended, p=0.5, train=True).tanh()

    plain_count, plain_gradient = count_saved_tensors_and_differentiate(block, states)
    count, gradient = count_saved_tensors_and_differentiate(backend.recompute(block, mode), states)

    assert count <= 2 < plain_count
    assert torch.equal(gradient, plain_gradient)


class AttentionCounter(TorchDispatchMode):
    """Counts the forward attention operators that really run."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "attention" in operator.__name__ and "backward" not in operator.__name__:
            self.calls += 1
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(("mode", "calls"), [("full", 2), ("selective", 1)])
def test_selective_recompute_runs_attention_once(mode, calls):
    backend = load_backend("cpu")
    states = torch.randn(1, 2, 5, 8, requires_grad=True)

    def block(states):
        return backend.attention(states.sin(), states, states).tanh()

    with AttentionCounter() as counter:
        backend.recompute(block, mode)(states).sum().backward()

    assert counter.calls == calls


def _read_switches(rank_info, platform, tf32):
    """Open a backend, and return the state that it has put the process in."""
    with xbackend.open_backend(platform, emulate=True, tf32=tf32, deterministic=True, timeout_seconds=60) as backend:
        if platform == "ascend":
            reduced_fp32 = [backend._api.matmul.allow_hf32, backend._api.conv.allow_hf32]
        else:
            reduced_fp32 = [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]
        return {
            "reduced_fp32": reduced_fp32,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "timeout": backend.group_timeout.total_seconds(),
        }


@pytest.mark.parametrize(("tf32", "is_reduced"), [(True, True), (False, False), (None, False)])
def test_intents_that_are_not_variables_reach_the_device(tf32, is_reduced):
    [cuda] = spawn(1, _read_switches, "cuda", tf32)
    [ascend] = spawn(1, _read_switches, "ascend", tf32)

    for switches in (cuda, ascend):
        assert switches["reduced_fp32"] == [is_reduced, is_reduced]
        assert switches["deterministic"]
    assert cuda["timeout"] == 60
    assert ascend["timeout"] > 600 + 20  # That is HCCL's longest wait, which here is for connecting.


def test_the_cuda_emulator_has_only_names_that_torch_has():
    public_names = {name for name in dir(CudaEmulator()) if not name.startswith("_")}
    assert public_names <= set(dir(torch.cuda))


@pytest.mark.parametrize(("devices", "message"), [("1,0", "ascending order"), ("0,99", "gives only 1 devices")])
def test_ascend_explains_a_device_list_that_cann_would_drop_silently(devices, message):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = devices
    with pytest.raises(xbackend.InputError, match=message):
        load_backend("ascend").start(RankInfo())


def test_a_trailing_comma_after_a_uuid_does_not_count_the_only_gpu_twice(monkeypatch):
    answers = {"uuid": ["GPU-8f6a"], "name": ["NVIDIA H100"]}
    monkeypatch.setattr("xbackend.backends.cuda.spec._query_gpus", answers.get)

    assert backend_spec("cuda").visible_device_names("GPU-8f6a,") == ["NVIDIA H100"]


def test_a_worker_without_a_device_is_refused():
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5"
    with pytest.raises(xbackend.InputError, match="only 2 are visible"):
        load_backend("cuda").start(RankInfo(rank=2, world_size=3, local_rank=2, local_size=3))


@without_gpu
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_a_missing_platform_is_an_error_and_never_the_cpu(xb, platform):
    with pytest.raises(xbackend.InputError, match=f"cannot run the platform {platform}.*--emulate"):
        xbackend.open_backend(platform)
    result = xb("train", "--platform", platform, "--output", "run")
    assert result.status == 2
    assert f"cannot run the platform {platform}" in result.err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("driver_file", "platform"), [("/dev/davinci_manager", "ascend"), ("/dev/nvidiactl", "cuda"), ("nothing", "cpu")]
)
def test_the_platform_is_detected(monkeypatch, driver_file, platform):
    with monkeypatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr(os.path, "exists", lambda path: path == driver_file)
        assert backend_spec(None).name == platform


def test_a_misspelt_intent_is_refused():
    with pytest.raises(xbackend.InputError, match="Did you mean expandable_segments"):
        xbackend.open_backend("cpu", expandable_segment=True)


def test_the_ten_line_example_is_in_the_docs_and_trains():
    example = ROOT / "examples/own_loop.py"
    _docstring, *lines = example.read_text().splitlines()
    code = [line for line in lines if line]
    assert len(code) == 10

    docs_without_blank_lines = re.sub(r"\n+", "\n", (ROOT / "docs/backends.md").read_text())
    assert "\n".join(code) in docs_without_blank_lines

    result = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=120, check=True)
    loss = re.fullmatch(r"loss (\S+), peak \d+ bytes\n", result.stdout)[1]
    assert float(loss) < 1e-3


def test_the_public_api_is_this():
    assert xbackend.__all__ == ["InputError", "ProcessMesh", "RunError", "open_backend", "parallelize", "shard_tensor"]

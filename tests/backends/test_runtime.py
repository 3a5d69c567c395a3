"""The conformance suite of backends. The accelerators run against their stand-ins."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from xbackend.backends.emulation import CudaEmulator

import xbackend
from tests.harness import spawn
from xbackend.ranks import RankInfo
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

PLATFORMS = ["cpu", "cuda", "ascend"]
ROOT = Path(__file__).parents[2]
without_gpu = pytest.mark.skipif(backend_spec("cuda").is_present(), reason="this machine has a GPU")


def load(platform, **intents):
    return backend_spec(platform).load(Intents(**intents), emulate=platform != "cpu")


def _collectives(rank_info, platform):
    with load(platform) as backend:
        backend.start(rank_info)

        def own():
            return backend.to_device(torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * (backend.rank + 1)).t()

        backend.synchronize()
        memory = backend.memory()
        assert 0 < memory.current_bytes <= memory.peak_bytes
        return backend.collectives, [backend.all_reduce(own(), op)[0].tolist() for op in ("sum", "mean", "max")]


@pytest.mark.parametrize(("platform", "library"), [("cpu", "gloo"), ("cuda", "nccl"), ("ascend", "hccl")])
def test_ranks_reduce_over_the_platforms_library(platform, library):
    assert spawn(2, _collectives, platform) == [(library, [[3, 9], [1.5, 4.5], [2, 6]])] * 2


def spelled_out_attention(query, key, value, causal, window, scale):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    back = torch.arange(query.shape[2])[:, None] - torch.arange(key.shape[2])
    hidden = (back < 0) & causal | (back >= (window or 99))
    return ((query @ key.mT * scale).masked_fill(hidden, -torch.inf)).softmax(-1) @ value


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(("causal", "window"), [(False, None), (True, None), (True, 3), (True, 50)])
def test_attention_with_grouped_heads(platform, causal, window):
    inputs = [torch.randn(2, heads, 7, 8, requires_grad=True) for heads in (4, 2, 2)]
    ours = load(platform).attention(*inputs, causal=causal, window=window, scale=0.2)
    theirs = spelled_out_attention(*inputs, causal, window, 0.2)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (ours, theirs)))
    with_a_cache = load(platform).attention(inputs[0][:, :, -2:], *inputs[1:], causal=causal, window=window, scale=0.2)
    torch.testing.assert_close(with_a_cache, theirs[:, :, -2:])


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("mode", ["full", "selective"])
def test_recompute_keeps_less_and_gives_the_same_gradients(platform, mode):
    backend, x = load(platform), torch.randn(1, 2, 5, 8, requires_grad=True)

    def block(x):
        return torch.dropout(backend.attention(x.sin(), x, x.cos()), 0.5, True).tanh()

    def run(function):
        saved = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            output = function(x)
        return len(saved), torch.autograd.grad(output.sum(), x)[0]

    (kept, expected), (kept_now, gradient) = run(block), run(backend.recompute(block, mode))
    assert kept_now <= 2 < kept
    assert torch.equal(gradient, expected)


def _switches(rank_info, platform, tf32):
    with xbackend.open_backend(platform, emulate=True, tf32=tf32, deterministic=True, timeout_seconds=60) as backend:
        switches = [torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32]
        if platform == "ascend":
            switches = [backend._api.matmul.allow_hf32, backend._api.conv.allow_hf32]
        return switches, torch.are_deterministic_algorithms_enabled(), backend.group_timeout.total_seconds()


@pytest.mark.parametrize(("tf32", "is_reduced"), [(True, True), (False, False), (None, False)])
def test_intents_that_are_calls_reach_the_device(tf32, is_reduced):
    assert spawn(1, _switches, "cuda", tf32) == [([is_reduced] * 2, True, 60)]
    [(switches, deterministic, timeout)] = spawn(1, _switches, "ascend", tf32)
    assert (switches, deterministic) == ([is_reduced] * 2, True)
    assert timeout > 600 + 20  # Above HCCL's longest wait, which here is for connecting.


def test_the_cuda_stand_in_has_only_names_that_torch_has():
    assert {name for name in dir(CudaEmulator()) if not name.startswith("_")} <= set(dir(torch.cuda))


@pytest.mark.parametrize(("devices", "message"), [("1,0", "ascending order"), ("0,99", "gives only 1 devices")])
def test_ascend_explains_a_device_list_that_cann_would_drop_silently(devices, message):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = devices
    with pytest.raises(xbackend.InputError, match=message):
        load("ascend").start(RankInfo())


def test_a_worker_without_a_device_is_refused():
    os.environ["CUDA_VISIBLE_DEVICES"] = "4,5"
    with pytest.raises(xbackend.InputError, match="only 2 are visible"):
        load("cuda").start(RankInfo(2, 3, 2, 3))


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
    ("present", "platform"), [("/dev/davinci_manager", "ascend"), ("/dev/nvidiactl", "cuda"), ("nothing", "cpu")]
)
def test_the_platform_is_detected(monkeypatch, present, platform):
    with monkeypatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setattr(os.path, "exists", lambda path: path == present)
        assert backend_spec(None).name == platform


def test_a_misspelt_intent_is_refused():
    with pytest.raises(xbackend.InputError, match="Did you mean expandable_segments"):
        xbackend.open_backend("cpu", expandable_segment=True)


def test_the_ten_line_example_trains():
    example = ROOT / "examples/own_loop.py"
    code = [line for line in example.read_text().splitlines()[1:] if line]
    assert len(code) == 10
    assert "\n".join(code) in re.sub(r"\n+", "\n", (ROOT / "docs/backends.md").read_text())
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, timeout=120, check=True).stdout
    assert float(re.fullmatch(r"loss (\S+), peak \d+ bytes\n", output)[1]) < 1e-3


def test_the_public_api_is_this():
    assert xbackend.__all__ == ["InputError", "ProcessMesh", "RunError", "open_backend", "parallelize", "shard_tensor"]


@pytest.mark.parametrize(("mode", "runs"), [("full", 2), ("selective", 1)])
def test_selective_recompute_runs_attention_once(mode, runs):
    backend, x, seen = load("cpu"), torch.randn(1, 2, 5, 8, requires_grad=True), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    with Watch():
        backend.recompute(lambda x: backend.attention(x.sin(), x, x).tanh(), mode)(x).sum().backward()
    assert sum("attention" in name and "backward" not in name for name in seen) == runs

"""ProcessMesh, shard_tensor and parallelize work on a model of the user's own."""

import copy
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import xbackend
from tests.harness import spawn
from tests.launch.scripts import TOOLS, finish, free_port
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

ROOT = Path(__file__).parents[2]
PLAN = {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()}
TIMEOUT_SECONDS = 77


class Model(nn.Module):
    """Two residual MLPs. Calling the model returns a loss."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList()
        for _ in range(2):
            self.blocks.append(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)))
        self.out = nn.Linear(6, 3)

    def forward(self, hidden):
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.out(hidden).square().mean()


def start_backend(rank_info):
    backend = backend_spec("cpu").load(Intents(timeout_seconds=TIMEOUT_SECONDS))
    backend.start(rank_info)
    return backend


def gradient_error(parameter, plain_parameter):
    """Return the relative error of a parallel model's gradient, against that of the same model in one process."""
    gradient = parameter.grad
    if isinstance(gradient, DTensor):
        gradient = gradient.full_tensor()
    return float((gradient - plain_parameter.grad).norm() / plain_parameter.grad.norm())


class ParallelRun(NamedTuple):
    largest_gradient_error: float
    #: This rank's elements of the first layer's weight, which has 48.
    local_elements: int
    group_timeout_seconds: int


def _run_parallel_update(rank_info, ranks, dim_names, sharding_stage):
    with start_backend(rank_info):
        torch.manual_seed(0)
        plain = Model()
        batch = torch.randn(8, 6)
        plain(batch).backward()

        # Only the first rank has the right weights, so `parallelize` must broadcast them.
        model = copy.deepcopy(plain) if rank_info.rank == 0 else Model()
        model.zero_grad()
        mesh = xbackend.ProcessMesh(ranks, dim_names)
        plan = PLAN if "mp" in dim_names else {}
        xbackend.parallelize(model, plan, mesh, sharding_stage=sharding_stage)

        if "dp" in dim_names:
            batch = batch.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")]
        model(batch).backward()
        torch.optim.AdamW(model.parameters()).step()

        parameter_pairs = zip(model.parameters(), plain.parameters(), strict=True)
        errors = [gradient_error(parameter, plain_parameter) for parameter, plain_parameter in parameter_pairs]
        gloo_group = mesh.get_group(dim_names[0])._get_backend(torch.device("cpu"))
        return ParallelRun(
            largest_gradient_error=max(errors),
            local_elements=model.blocks[0][0].weight.to_local().numel(),
            group_timeout_seconds=gloo_group.options._timeout.seconds,
        )


@pytest.mark.parametrize(
    ("ranks", "dim_names", "sharding_stage", "local_elements"),
    [
        ([0, 1], ["mp"], 0, 24),
        ([0, 1], ["dp"], 0, 48),
        ([[0, 1], [2, 3]], ["dp", "mp"], 3, 12),
    ],
)
def test_parallelize_gives_the_gradients_of_one_process(ranks, dim_names, sharding_stage, local_elements):
    for run in spawn(np.size(ranks), _run_parallel_update, ranks, dim_names, sharding_stage):
        assert run.largest_gradient_error < 1e-5
        assert run.local_elements == local_elements
        assert run.group_timeout_seconds == TIMEOUT_SECONDS


def _tied_gradient_error(rank_info):
    with start_backend(rank_info):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
        plain[1].weight = plain[0].weight
        plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(output_layouts=Replicate())}
        parallel = xbackend.parallelize(copy.deepcopy(plain), plan)

        tokens = torch.arange(8)
        for model in (plain, parallel):
            nn.functional.cross_entropy(model(tokens), tokens.flip(0)).backward()

        (only_parameter,) = parallel.parameters()
        assert isinstance(only_parameter.grad, DTensor)
        return gradient_error(only_parameter, plain[0].weight)


def test_tied_weights_stay_tied():
    assert max(spawn(2, _tied_gradient_error)) < 1e-5


def _assert_mistakes_are_refused(rank_info):
    with start_backend(rank_info):
        mesh = xbackend.ProcessMesh([0], ["mp"])

        with pytest.raises(xbackend.InputError, match=re.escape("the running ranks are [0]")):
            xbackend.ProcessMesh([0, 1])
        with pytest.raises(xbackend.InputError, match="Give each a unique name"):
            xbackend.ProcessMesh([0], ["a", "b"])
        with pytest.raises(xbackend.InputError, match="2 placements"):
            xbackend.shard_tensor(torch.ones(2), mesh, [Shard(0), Replicate()])
        with pytest.raises(xbackend.InputError, match="matches nothing"):
            xbackend.parallelize(Model(), {"block.*": ColwiseParallel()})
        with pytest.raises(xbackend.InputError, match='a sharding stage needs "dp"'):
            xbackend.parallelize(Model(), PLAN, mesh, sharding_stage=3)
    return "all were refused"


def test_mistakes_are_input_errors():
    assert spawn(1, _assert_mistakes_are_refused) == ["all were refused"]
    with pytest.raises(xbackend.InputError, match="open_backend"):
        xbackend.ProcessMesh([0])


def run_launcher(command):
    """Run a launcher with gloo on the loopback interface, assert that it succeeds, and return its output."""
    process = subprocess.Popen(
        [str(argument) for argument in command],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    status, output = finish(process)
    assert status == 0, output
    return output


def test_the_example_in_the_docs_runs():
    page = (ROOT / "docs/auto-parallel.md").read_text()
    first_python_block = re.search("```python\n(.*?)```", page, re.S)[1]
    Path("example.py").write_text(first_python_block)

    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    output = run_launcher([TOOLS / "torchrun", "--nproc-per-node", "2", *rendezvous, "example.py"])

    assert "Shard(dim=1)" in output


def _run_sharded_mlp(rank_info):
    """Compute what paddle_mlp.py does, and return the loss and this rank's shards of the gradients."""
    with start_backend(rank_info):
        inputs = {name: torch.tensor(values) for name, values in np.load("inputs.npz").items()}
        mesh = xbackend.ProcessMesh([0, 1], dim_names=["mp"])
        x = xbackend.shard_tensor(inputs["x"], mesh, [Replicate()])
        target = xbackend.shard_tensor(inputs["target"], mesh, [Replicate()])
        up = xbackend.shard_tensor(nn.Parameter(inputs["up"]), mesh, [Shard(1)])
        down = xbackend.shard_tensor(nn.Parameter(inputs["down"]), mesh, [Shard(0)])

        hidden = torch.tanh(x @ up)
        output = (hidden @ down).redistribute(mesh, [Replicate()])
        loss = ((output - target) ** 2).mean()
        loss.backward()

        results = {"loss": loss.detach(), "up": up.grad, "down": down.grad}
        return {name: tensor.to_local().numpy().copy() for name, tensor in results.items()}


@pytest.mark.launchers
def test_a_sharded_mlp_computes_on_each_rank_what_it_does_in_paddle():
    random = np.random.default_rng(0)
    shapes = {"x": (4, 6), "up": (6, 10), "down": (10, 3), "target": (4, 3)}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    np.savez("inputs.npz", **inputs)

    paddle_launcher = [ROOT / ".venv-paddle/bin/python", "-m", "paddle.distributed.launch"]
    rendezvous = ["--host", "127.0.0.1", "--master", f"127.0.0.1:{free_port()}"]
    run_launcher([*paddle_launcher, *rendezvous, "--nproc_per_node", 2, Path(__file__).with_name("paddle_mlp.py")])

    for rank, results in enumerate(spawn(2, _run_sharded_mlp)):
        paddle_results = np.load(f"rank{rank}.npz")
        assert results["up"].shape == (6, 5)
        assert results["down"].shape == (5, 3)
        for name, values in results.items():
            expected = paddle_results[name]
            assert np.linalg.norm(values - expected) <= 1e-5 * np.linalg.norm(expected), name

"""ProcessMesh, shard_tensor and parallelize, on a model of the user's own."""

import copy
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import xbackend
from tests.harness import spawn
from tests.launch.scripts import TOOLS, finish, free_port
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec

ROOT = Path(__file__).parents[2]
PLAN = {"blocks.*.0": ColwiseParallel(), "blocks.*.2": RowwiseParallel()}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)) for _ in range(2))
        self.out = nn.Linear(6, 3)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.out(x).square().mean()


def backend_at(placement):
    backend = backend_spec("cpu").load(Intents(timeout_seconds=77))
    backend.start(placement)
    return backend


def _gradient_errors(placement, ranks, names, stage):
    with backend_at(placement):
        torch.manual_seed(0)
        plain, x = Model(), torch.randn(8, 6)
        plain(x).backward()
        # Only the first rank has the weights that count.
        model = Model() if placement.rank else copy.deepcopy(plain)
        model.zero_grad()
        mesh = xbackend.ProcessMesh(ranks, names)
        xbackend.parallelize(model, PLAN if "mp" in names else {}, mesh, sharding_stage=stage)
        model(x.chunk(mesh["dp"].size())[mesh.get_local_rank("dp")] if "dp" in names else x).backward()
        torch.optim.AdamW(model.parameters()).step()
        whole = [getattr(p.grad, "full_tensor", p.grad.detach)() for p in model.parameters()]
        errors = [float((g - p.grad).norm() / p.grad.norm()) for g, p in zip(whole, plain.parameters(), strict=True)]
        timeout = mesh.get_group(names[0])._get_backend(torch.device("cpu")).options._timeout
        return max(errors), model.blocks[0][0].weight.to_local().numel(), timeout.seconds


@pytest.mark.parametrize(
    ("ranks", "names", "stage", "held"),
    [([0, 1], ["mp"], 0, 24), ([0, 1], ["dp"], 0, 48), ([[0, 1], [2, 3]], ["dp", "mp"], 3, 12)],
)
def test_parallelize_gives_the_gradients_of_one_process(ranks, names, stage, held):
    for error, *rest in spawn(np.size(ranks), _gradient_errors, ranks, names, stage):
        assert error < 1e-5
        assert rest == [held, 77]


def _tied_gradient_error(placement):
    with backend_at(placement):
        torch.manual_seed(0)
        plain, tokens = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False)), torch.arange(8)
        plain[1].weight = plain[0].weight
        plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(output_layouts=Replicate())}
        model = xbackend.parallelize(copy.deepcopy(plain), plan)
        for each in (plain, model):
            nn.functional.cross_entropy(each(tokens), tokens.flip(0)).backward()
        (weight,) = model.parameters()
        return float((weight.grad.full_tensor() - plain[0].weight.grad).norm() / plain[0].weight.grad.norm())


def test_tied_weights_stay_tied():
    assert max(spawn(2, _tied_gradient_error)) < 1e-5


def _mistakes(placement):
    messages = []
    with backend_at(placement):
        mesh = xbackend.ProcessMesh([0], ["mp"])
        for mistake in (
            lambda: xbackend.ProcessMesh([0, 1]),
            lambda: xbackend.ProcessMesh([0], ["a", "b"]),
            lambda: xbackend.shard_tensor(torch.ones(2), mesh, [Shard(0), Replicate()]),
            lambda: xbackend.parallelize(Model(), {"block.*": ColwiseParallel()}),
            lambda: xbackend.parallelize(Model(), PLAN, mesh, sharding_stage=3),
        ):
            try:
                mistake()
            except xbackend.InputError as error:
                messages.append(str(error))
    return messages


def test_mistakes_are_input_errors():
    causes = ["those that run are [0]", "Name each once", "2 placements", "matches nothing", 'a sharding stage "dp"']
    assert all(cause in message for cause, message in zip(causes, spawn(1, _mistakes)[0], strict=True))
    with pytest.raises(xbackend.InputError, match="open_backend"):
        xbackend.ProcessMesh([0])


def test_the_example_in_the_docs_runs():
    Path("example.py").write_text(
        re.search("```python\n(.*?)```", (ROOT / "docs/auto-parallel.md").read_text(), re.S)[1]
    )
    command = [TOOLS / "torchrun", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    status, output = finish(run([*command, "example.py"]))
    assert (status, "Shard(dim=1)" in output) == (0, True), output


def run(command):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def _sharded_mlp(placement):
    with backend_at(placement):
        inputs, mesh = np.load("inputs.npz"), xbackend.ProcessMesh([0, 1], dim_names=["mp"])
        x, target = (xbackend.shard_tensor(torch.tensor(inputs[n]), mesh, [Replicate()]) for n in ("x", "target"))
        up = xbackend.shard_tensor(nn.Parameter(torch.tensor(inputs["up"])), mesh, [Shard(1)])
        down = xbackend.shard_tensor(nn.Parameter(torch.tensor(inputs["down"])), mesh, [Shard(0)])
        output = (torch.tanh(x @ up) @ down).redistribute(mesh, [Replicate()])
        loss = ((output - target) ** 2).mean()
        loss.backward()
        local = {"loss": loss.detach(), "up": up.grad, "down": down.grad}
        return {name: tensor.to_local().numpy().copy() for name, tensor in local.items()}


@pytest.mark.launchers
def test_a_sharded_mlp_computes_on_each_rank_what_it_does_in_paddle():
    shapes, random = {"x": (4, 6), "up": (6, 10), "down": (10, 3), "target": (4, 3)}, np.random.default_rng(0)
    np.savez("inputs.npz", **{name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()})
    launch = [ROOT / ".venv-paddle/bin/python", "-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
    launch += ["--master", f"127.0.0.1:{free_port()}", "--nproc_per_node", 2, Path(__file__).with_name("paddle_mlp.py")]
    status, output = finish(run(launch))
    assert status == 0, output
    for rank, ours in enumerate(spawn(2, _sharded_mlp)):
        theirs = np.load(f"rank{rank}.npz")
        assert (ours["up"].shape, ours["down"].shape) == ((6, 5), (5, 3))
        for name, values in ours.items():
            assert np.linalg.norm(values - theirs[name]) <= 1e-5 * np.linalg.norm(theirs[name]), name

"""Short runs, and their checkpoints as stock torch reads them."""

import tempfile
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.harness import run_with_fault


def train(xb, *settings, output="run", devices=None, fault=None, status=0):
    """./job.toml on the CPU. `fault` is called in each rank before it starts."""
    options = [word for setting in settings for word in ("--set", setting)] + ["--devices", devices] * bool(devices)
    with run_with_fault(fault):
        result = xb("train", "job.toml", "--platform", "cpu", "--output", output, *options)
    assert result.status == status, result.err
    return result


def steps_saved(run="run"):
    return [int(path.parent.name[5:]) for path in sorted(Path(run).glob("checkpoints/*/checkpoint.json"))]


def stored(run="run", step=None):
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(Path(run) / f"checkpoints/step-{step or steps_saved(run)[-1]:08}", file.name)
        return torch.load(file.name)


def assert_identical(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(tensors[name], expected[name])] == []

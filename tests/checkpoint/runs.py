"""Short training runs, and their checkpoints as stock torch reads them."""

import tempfile
from pathlib import Path

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.harness import run_with_fault


def train(xb, *settings, output="run", devices=None, fault=None, status=0):
    """Train ./job.toml on the CPU, check the command's exit status, and return its result.

    Each of `settings` is a `key=value` for `--set`. `fault` is called in each rank before it starts.
    """
    options = []
    for setting in settings:
        options += ["--set", setting]
    if devices:
        options += ["--devices", devices]

    with run_with_fault(fault):
        result = xb("train", "job.toml", "--platform", "cpu", "--output", output, *options)
    assert result.status == status, result.err
    return result


def steps_saved(run="run"):
    """Return the steps of a run's complete checkpoints, in order."""
    manifests = sorted(Path(run).glob("checkpoints/*/checkpoint.json"))
    return [int(manifest.parent.name.removeprefix("step-")) for manifest in manifests]


def read_saved_tensors(run="run", step=None):
    """Return the tensors of a run's checkpoint, by default its newest, as torch's own converter reads them."""
    step = step or steps_saved(run)[-1]
    folder = Path(run) / f"checkpoints/step-{step:08}"
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(folder, file.name)
        return torch.load(file.name)


def assert_identical(tensors, expected):
    """Assert that two dicts have the same names, and exactly equal tensors under each."""
    assert tensors.keys() == expected.keys()
    differing = [name for name in expected if not torch.equal(tensors[name], expected[name])]
    assert differing == []

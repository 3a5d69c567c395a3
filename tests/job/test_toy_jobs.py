"""The toy job of a rehearsal exercises the real job's layout and LoRA targets."""

import pytest

from xbackend.job.layout_problems import find_device_problems
from xbackend.job.rehearsal import with_toy_devices
from xbackend.job.rehearsal_model import build_toy_lora
from xbackend.job.schema import Job, Lora


@pytest.mark.parametrize(("pp", "replicas"), [(8, 4), (1, 24), (2, 2)])
def test_every_replica_accumulates_and_fills_its_pipeline(pp, replicas):
    job = with_toy_devices(Job.model_validate({"parallel": {"pp": pp}}), pp * replicas, available=None)
    assert job.micro_batches >= max(2, pp)


def test_targets_that_choose_layers_get_every_layer_of_the_toy():
    lora = build_toy_lora(Lora(targets=["layers.2[0-7].q_proj", "layers.31.v_proj"]))
    assert lora.targets == ["layers.*.q_proj", "layers.*.v_proj"]


def test_an_unrelated_mistake_does_not_change_the_suggested_degrees():
    tables = {"parallel": {"tp": 3}, "cluster": {"devices_per_node": 8}}
    (expected,) = find_device_problems(Job.model_validate(tables))
    (message,) = find_device_problems(Job.model_validate(tables | {"export": {"ema": True}}))
    assert message == expected

"""Invalid layouts are rejected before launch. The tests use `xb render`, which needs no data."""

import json
from pathlib import Path

import pytest

from xbackend.job.file import open_job
from xbackend.job.rehearsal import build_rehearsal_job


def set_options(*assignments):
    """Return the command-line options that apply each `key=value`."""
    options = []
    for assignment in assignments:
        options += ["--set", assignment]
    return options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--devices", 6, *set_options("parallel.tp=4")],
            "not divide the 6 devices. Use --devices 4 or 8, or parallel.tp = 2.",
        ),
        (
            ["--devices", 3, *set_options("parallel.tp=3")],
            "4 attention heads or its 4 key/value heads. Use parallel.tp = 2 or 4",
        ),
        (["--devices", 4, *set_options("parallel.tp=4", "model.config.num_key_value_heads=2")], "Use parallel.tp = 2."),
        (["--devices", 3], "Use train.global_batch_size = 12 or 24."),
        (set_options("train.micro_batch_size=3"), "= 12 or 18, or train.micro_batch_size = 2 or 4"),
        (["--devices", 5, *set_options("parallel.pp=5")], "only 4 layers. Use parallel.pp = 4 or less"),
        (set_options("parallel.pp=2", "parallel.virtual_stages=3"), "parallel.virtual_stages = 2 or less"),
        (["--devices", 3, *set_options("parallel.cp=3")], "Use data.seq_len = 126 or 129, or parallel.cp = 2 or 4"),
        (set_options("parallel.tp=2", "parallel.sequence_parallel=true", "data.seq_len=9"), "data.seq_len = 8 or 10"),
        (set_options("parallel.pp=2", "parallel.virtual_stages=2", "train.global_batch_size=12"), "size = 8 or 16"),
        (set_options("parallel.zero=3", "parallel.engine=megatron"), "Use parallel.engine"),
        (set_options("model.config.hiden_size=8"), "Did you mean hidden_size?"),
        (set_options("model.config.hidden_size=130"), "multiple of its num_attention_heads"),
        (set_options("model.config.num_hidden_layers=0"), "whole number from 1"),
        (set_options("model.family=lama"), "Did you mean llama?"),
        (set_options("model.source=gpt2-medium"), "Set model.family to gpt2"),
        (set_options("model.source=llama-7b", "model.init=pretrained"), "llama-7b has no weights"),
        (set_options("model={ source = 'gpt2-medium' }", "data.seq_len=2048"), "1024 learned positions"),
        (set_options("model={}"), "the job has no model"),
        (
            set_options("model={ config = { n_layer = 2 } }"),
            "Set model.family to one of: causal, cogvideox, flux, gpt2",
        ),
        (["--platform", "cdua"], "Did you mean cuda?"),
        (["--platform", "cpu", "--emulate"], "Name one with --platform: ascend, cuda"),
        (["--launcher", "mpirun"], "unknown launcher"),
        (["missing.toml"], "missing.toml: No such file"),
    ],
)
def test_an_invalid_job_is_rejected_with_the_nearest_valid_values(xb, options, message):
    result = xb("render", *options)
    assert result.status == 2
    assert result.out == ""
    assert message in result.err


def test_two_batch_keys_must_agree(xb):
    Path("xb.toml").write_text('model.source = "llama-7b"\n[train]\nglobal_batch_size = 8\naccumulation_steps = 4')
    assert xb("render", "--devices", 2).status == 0
    assert "1 x 4 x 1 = 4" in xb("render", "--devices", 1).err


def test_options_for_speed_are_dropped_where_they_do_not_apply(xb):
    result = xb("render", *set_options("parallel.sequence_parallel=true", "parallel.virtual_stages=2"))
    assert result.status == 0
    assert "dropped parallel.sequence_parallel" in result.err
    assert "dropped parallel.virtual_stages" in result.err


def test_the_family_and_sizes_come_from_the_sources_config(xb):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": "mistral", "num_attention_heads": 16}))
    Path("xb.toml").write_text('model.source = "model"')
    assert "8 key/value heads" in xb("render", *set_options("parallel.tp=16")).err

    Path("model/config.json").write_text(json.dumps({"model_type": "vit"}))
    assert "no family trains the model_type 'vit'" in xb("render").err


def build_rehearsal(*assignments, devices=None):
    """Return the rehearsal of a Llama job with each `key=value` applied."""
    file = open_job(None, ["model={ source = 'llama-7b' }", "data.seq_len=96", *assignments])
    return build_rehearsal_job(file, devices).job


def test_a_rehearsal_is_the_same_training_for_every_small_layout():
    jobs = [
        build_rehearsal("parallel.tp=4", "parallel.pp=4", "parallel.virtual_stages=2", "cluster.nodes=64"),
        build_rehearsal("parallel.tp=2", "parallel.cp=2", "parallel.pp=3"),
        build_rehearsal("parallel.cp=3", devices=9),
        build_rehearsal(),
    ]
    assert [job.cluster.devices_per_node for job in jobs] == [32, 12, 9, 2]
    for job in jobs:
        assert job.model == jobs[0].model
        assert job.data == jobs[0].data
        assert job.global_batch_size == 24


def test_a_rehearsal_leaves_the_sites_network_out_and_keeps_the_rest():
    job = build_rehearsal(
        "backend={ interface = 'bond0', rdma_timeout = 22, tf32 = true }",
        "env={ NCCL_IB_HCA = 'mlx5', GLOO_SOCKET_IFNAME = 'bond0', HCCL_IF_IP = 'x', MINE = '1' }",
        "cluster.master_addr=head",
    )
    assert job.backend.model_dump(exclude_defaults=True) == {"tf32": True, "threads": 1}
    assert job.env == {"MINE": "1"}
    assert job.cluster.master_addr is None
    assert job.cluster.nodes == 1

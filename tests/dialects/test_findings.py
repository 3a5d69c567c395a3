"""What `xb check` finds in a script, and what it says of a move to another platform."""

from pathlib import Path

import pytest

from tests.dialects.scripts import MEGATRON, PADDLE, check_findings, import_text


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("$TP", "$TPP", "error 10: --tensor-model-parallel-size is unknown: $TPP is not set"),
        ("HCCL_CONNECT_TIMEOUT=1200", "HCCL_DETERMINISITIC=true", "(write HCCL_DETERMINISTIC)"),
        ("HCCL_CONNECT_TIMEOUT=1200", "NCCL_DEBGU=INFO", "(write NCCL_DEBUG)"),
        ("--bf16", "--seed 5 6", "`6` after --seed belongs to no flag"),
        ("=1200", "=60", "warning 2: HCCL_CONNECT_TIMEOUT=60 is out of range"),
        ("PP=2", "PP=3", "does not divide the 16 devices"),
        ("--bf16", "--save runs/llama_tp4_pp2", "named llama_tp4_pp2, but runs as dp 4, tp 2, pp 2"),
        ("--lr 1e-3", "--lr 0", "warning 12: optimizer.lr is 0"),
        ("--bf16", "--save-interval 50", "longer than the run's 20 steps"),
        ("--bf16", "--lr 1e-4", "`--lr 1e-4` replaces `--lr 1e-3`"),
        ("--bf16", "--num-layers-per-virtual-pipeline-stage 3", "8 layers do not divide into pp 2"),
        ("--bf16", "--no-save-optim", "cannot resume exactly"),
        ('"$@"', "| tee log", "`| tee` hides a crash"),
        ("NPUS=8;", "OUT=a; rm -rf $OUT/; NPUS=8;", "warning 3: `rm -rf a/` deletes a path from a variable"),
        ("16 \\\n", "16 \\ \n", "error 11: a space follows the backslash"),
        ("16 \\\n", "16 \\\n # --fp16 \\\n", "error 13: --lr starts a command of its own"),
        ("NPUS=8;", "SAVING='--save x'; NPUS=8;", "the flags in SAVING are never passed"),
        ("--hidden-dropout 0.0", "", "--hidden-dropout is 0.1, which is Megatron's default"),
    ],
)
def test_check_finds_a_mistake_that_is_put_into_a_script(xb, old, new, finding):
    Path("run.sh").write_text(MEGATRON.replace(old, new))
    assert finding in check_findings(xb, "run.sh")


@pytest.mark.parametrize(
    ("first_line", "stops_on_failure"),
    [
        ("set -xe", True),
        ("set -x -e", True),
        ("set -o errexit", True),
        ("#!/bin/bash -e", True),
        ("set -o pipefail", False),
        ("#!/bin/bash", False),
    ],
)
def test_several_launches_get_a_note_unless_the_script_stops_on_failure(xb, first_line, stops_on_failure):
    second_launch = PADDLE.replace("--max_steps 30", "--max_steps 40")
    findings = import_text(xb, f"{first_line}\n{PADDLE}{second_launch}").findings
    has_note = "even if the one before failed" in findings
    assert has_note != stops_on_failure


def test_a_model_with_an_empty_norm_is_described_in_words(xb):
    Path("run.sh").write_text(MEGATRON.replace("--normalization RMSNorm", "--normalization="))
    assert "it has rope positions,  and SwiGLU" in check_findings(xb, "run.sh")


def test_a_finding_shows_its_line_and_its_fix(xb):
    Path("run.sh").write_text("export HCCL_CONECT_TIMEOUT=600\n" + PADDLE)
    expected = (
        "warning: HCCL_CONECT_TIMEOUT is misspelt, so it has no effect\n"
        " --> run.sh:1\n"
        "1 | export HCCL_CONECT_TIMEOUT=600\n"
        "  = fix: write HCCL_CONNECT_TIMEOUT\n"
    )
    assert expected in xb("check", "run.sh").out


def test_variables_move_between_platforms_and_no_secret_is_copied(xb):
    Path("run.sh").write_text("export NCCL_IB_TC=162 NCCL_IB_GID_INDEX=3 HCCL_RDMA_SL=5 WANDB_API_KEY=hush\n" + PADDLE)

    for_ascend = xb("render", "run.sh", "--platform", "ascend").out
    for_cuda = xb("render", "run.sh", "--platform", "cuda").out
    assert "export HCCL_RDMA_TC=160" in for_ascend
    assert "export NCCL_IB_SL=5" in for_cuda
    assert "hush" not in for_ascend + for_cuda

    checked = xb("check", "run.sh", "--platform", "ascend").out
    assert "backend.rdma_traffic_class is translated to HCCL_RDMA_TC=160" in checked
    assert "dropped backend.rdma_gid_index" in checked


def test_moving_to_ascend_reports_every_cuda_only_setting(xb):
    variables = "export NCCL_IB_HCA=mlx5_0 NCCL_IB_TC=162 NCCL_IB_DISABLE=0 NVTE_FUSED_ATTN=1\n"
    Path("run.sh").write_text(variables + MEGATRON)
    options = ["--platform", "ascend", "--set", "optimizer.name=adamw8bit"]
    flags = ["--transformer-impl", "transformer_engine", "--fp8-format", "hybrid"]
    lines = check_findings(xb, "run.sh", *options, "--", *flags).split("\n")

    expected_outcomes = {
        "--transformer-impl": "no effect",
        "NVTE_FUSED_ATTN": "no effect",
        "NCCL_IB_DISABLE": "no effect",
        "rdma_adapters": "dropped",
        "HCCL_RDMA_TC=160": "translated",
        "--fp8-format": "error",
        "bitsandbytes": "warning",
    }
    for subject, outcome in expected_outcomes.items():
        assert any(subject in line and outcome in line for line in lines), subject

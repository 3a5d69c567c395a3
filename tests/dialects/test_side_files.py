"""The configs that a script names: accelerate's, DeepSpeed's and PaddleNLP's."""

import json
from pathlib import Path

import pytest

from tests.dialects.scripts import ACCELERATE, COGVIDEO, import_text, write_side_files


def test_a_flag_and_a_side_file_that_disagree_are_both_named(xb):
    write_side_files(gradient_accumulation_steps=4)
    expected = "as 4 (gradient_accumulation_steps, zero.yaml:26) and as 2 (--gradient_accumulation_steps, run.sh:3)"
    assert expected in import_text(xb, COGVIDEO).findings


@pytest.mark.parametrize(("power", "loss_scale"), [(0, 1.0), (10, 1024.0)])
def test_the_initial_scale_power_gives_the_loss_scale(xb, power, loss_scale):
    write_side_files(bf16={"enabled": False}, fp16={"enabled": True, "initial_scale_power": power})
    imported = import_text(xb, COGVIDEO, "--mixed_precision", "fp16")
    assert imported.job["train.loss_scale"] == loss_scale


def test_an_inconsistent_global_batch_is_reported(xb):
    write_side_files(train_batch_size=16)
    assert "x dp 4 = 8" in import_text(xb, COGVIDEO).findings


def test_a_side_file_that_does_not_parse_is_reported_and_the_rest_is_checked(xb):
    write_side_files()
    Path("zero.yaml").write_text("{")
    assert "zero.yaml is not checked" in import_text(xb, COGVIDEO).findings

    checked = xb("check", "run.sh", "--set", "model.source=cogvideox-5b")
    assert "1 per micro-batch x 2 micro-batches x dp 4 = 8" in checked.out


def test_a_quoted_number_is_a_type_problem(xb):
    write_side_files(gradient_accumulation_steps="2")
    expected = "`gradient_accumulation_steps = '2'` must be a number, without quotes"
    assert expected in import_text(xb, COGVIDEO).findings


def test_yamls_exponent_is_a_number(xb):
    write_side_files()
    Path("accelerate.yaml").write_text(ACCELERATE + "  gradient_clipping: 1e-4\n")

    imported = import_text(xb, COGVIDEO)
    assert imported.job["optimizer.clip_grad_norm"] == 1e-4
    assert "error" not in imported.findings


def test_a_missing_side_file_or_placeholder_names_the_set_that_supplies_it(xb):
    script = COGVIDEO.replace("--data_root media", "--data_root /path/to/your/data")
    findings = import_text(xb, script).findings
    assert "--set flags.config-file=FILE" in findings
    assert "--set flags.data-root=FOLDER" in findings

    write_side_files()
    Path("accelerate.yaml").rename("other.yaml")
    options = ["--set", "flags.config-file=other.yaml", "--set", "flags.data-root=mine"]
    supplied = import_text(xb, script, options=options)
    supplied.assert_has({"data.path": "mine/videos.txt", "train.global_batch_size": 8})
    assert supplied.unsettled == []


def test_flags_replace_the_keys_of_paddles_json(xb):
    arguments = {
        "model_name_or_path": "gpt2-medium-en",
        "input_dir": "d",
        "max_steps": 9,
        "split": "9,1",
        "hidden_dropout_prob": 0,
    }
    Path("a.json").write_text(json.dumps(arguments))

    imported = import_text(xb, "python run_pretrain.py a.json --max_steps 4", options=["--set", "flags.seed=1"])
    imported.assert_has({"train.steps": 4, "train.seed": 1, "data.split": [9, 1], "model.config.resid_pdrop": 0})
    assert "error" not in imported.findings


def test_the_users_flag_replaces_a_dotted_key_of_a_side_file(xb):
    write_side_files()
    Path("zero.yaml").rename("other.json")

    options = ["--set", "flags.deepspeed-config.deepspeed-config-file=other.json"]
    imported = import_text(xb, COGVIDEO, options=options)
    assert imported.job["parallel.zero"] == 2
    assert "error" not in imported.findings


def test_yaml_with_exponentially_nested_aliases_is_rejected(xb):
    lines = ["a0: &a0 [1]"]
    for level in range(1, 11):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} [{aliases}]")
    lines.append("num_processes: *a10")
    Path("accelerate.yaml").write_text("\n".join(lines))

    assert "more than 16 aliases" in import_text(xb, COGVIDEO).findings

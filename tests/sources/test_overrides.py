"""An override applies in either of transformers' spellings and keeps what it does not name, or is refused."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from tests.sources.folders import (
    assert_same_model,
    build_starting_model,
    edit_json,
    load_job,
    load_with_transformers,
    save_model,
)
from xbackend.errors import InputError
from xbackend.job.model import resolve_model
from xbackend.messages import collected_notes

BASE = 500000.0
PLAIN = {"rope_type": "default", "rope_theta": BASE}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": BASE}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": BASE}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": BASE}
FULL = "full_attention"
SLIDING = "sliding_attention"


def load_with_config_changes(**changes):
    """Load with transformers the source's weights, under a config.json that has `changes`."""
    shutil.copytree("base", "expected", dirs_exist_ok=True)
    edit_json("expected/config.json", remove=("rope_theta", "rope_scaling"), **changes)
    return load_with_transformers("expected")


def in_model_config(settings):
    return [f"model.config.{setting}" for setting in settings]


def build_with_overrides(*settings):
    """Build the job's starting model with each `key=value` as an override in `model.config`."""
    return build_starting_model(*in_model_config(settings))


def rewrite_rope_as_version_4(rope):
    """Rewrite the source's `rope_parameters` as transformers 4 saved them."""
    scaling = dict(rope)
    theta = scaling.pop("rope_theta")
    scaling["type"] = scaling.pop("rope_type")
    if scaling["type"] == "default":
        scaling = None
    edit_json("base/config.json", remove=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)


@pytest.mark.parametrize("saved_by", [4, 5])
@pytest.mark.parametrize(
    ("source", "setting", "expected"),
    [
        (PLAIN, "rope_theta=5e6", PLAIN | {"rope_theta": 5e6}),
        (LLAMA3, "rope_theta=5e6", LLAMA3 | {"rope_theta": 5e6}),
        (LLAMA3, "rope_parameters.rope_theta=5e6", LLAMA3 | {"rope_theta": 5e6}),
        (PLAIN, 'rope_scaling={rope_type="linear",factor=4.0}', LINEAR),
        (PLAIN, 'rope_scaling={type="yarn",factor=4.0,original_max_position_embeddings=512}', YARN),
        (LLAMA3, 'rope_parameters={rope_type="linear",factor=4.0}', LINEAR),
        (LLAMA3, "rope_scaling.factor=32.0", LLAMA3 | {"factor": 32.0}),
        (LINEAR, "rope_scaling={}", PLAIN),
    ],
    ids=lambda value: value if isinstance(value, str) else value["rope_type"],
)
def test_a_rope_override_changes_what_it_names_and_keeps_the_rest(saved_by, source, setting, expected):
    save_model(rope_parameters=source)
    if saved_by == 4:
        rewrite_rope_as_version_4(source)
    assert_same_model(build_with_overrides(setting), load_with_config_changes(rope_parameters=expected))


def test_an_imported_rotary_base_applies(xb):
    save_model(rope_parameters=PLAIN)
    Path("train.sh").write_text(
        "torchrun --nproc_per_node 1 pretrain_gpt.py --num-layers 2 --hidden-size 32 --num-attention-heads 8 "
        "--ffn-hidden-size 48 --kv-channels 8 --group-query-attention --num-query-groups 4 --swiglu "
        "--position-embedding-type rope --normalization RMSNorm --norm-epsilon 1e-6 --disable-bias-linear "
        "--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0 --seq-length 16 "
        "--micro-batch-size 1 --train-iters 3 --lr 1e-4 --load base --finetune --rotary-base 5000000\n"
    )
    Path("job.toml").write_text(xb("import", "train.sh").out)
    config = resolve_model(load_job()).config
    assert AutoConfig.for_model(**config).rope_parameters == PLAIN | {"rope_theta": 5e6}


WINDOWED = {"use_sliding_window": True, "sliding_window": 6}


@pytest.mark.parametrize(
    ("source", "settings", "window", "layers"),
    [
        ({}, ["use_sliding_window=true", "sliding_window=4", "max_window_layers=1"], 4, [FULL, SLIDING]),
        ({}, [f'layer_types=["{SLIDING}","{FULL}"]', "sliding_window=4"], 4, [SLIDING, FULL]),
        (WINDOWED | {"max_window_layers": 1}, ["max_window_layers=0"], 6, [SLIDING, SLIDING]),
        (WINDOWED | {"max_window_layers": 0}, ["use_sliding_window=false"], 6, [FULL, FULL]),
        (WINDOWED | {"layer_types": [SLIDING, FULL]}, ["sliding_window=3"], 3, [SLIDING, FULL]),
    ],
)
def test_a_window_override_applies_to_a_source_that_lists_its_layers(source, settings, window, layers):
    save_model("qwen3", **source)
    expected = load_with_config_changes(use_sliding_window=True, sliding_window=window, layer_types=layers)
    assert_same_model(build_with_overrides(*settings), expected)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", ['rope_scaling={rope_type="yarn",factor=4.0,beta_fst=8}'], "Did you mean beta_fast"),
        ("llama", ['rope_scaling={rope_type="yran",factor=4.0}'], "Did you mean yarn"),
        ("llama", ["rope_scaling.factor=4.0"], "Give the type of scaling too"),
        ("llama", ["rope_scaling.rope_type=linear"], "needs a factor"),
        ("llama", ["rope_parameters.partial_rotary_factor=0.5"], "ignores"),
        ("llama", ["rope_theta=1e6", "rope_parameters.rope_theta=2e6"], "gives rope_theta twice"),
        ("llama", ["rope_theta=0"], "must be a positive number"),
        ("llama", ["rope_scaling=linear"], "must be a table"),
        ("llama", ["rope_interleaved=true"], "a llama ignores it"),
        ("gpt2", ["n_ctx=64"], "a gpt2 ignores it"),
        ("gpt2", ["n_layer=1", "num_hidden_layers=2"], "another name for n_layer"),
        ("qwen3", ["sliding_window=4"], "Set model.config.use_sliding_window too"),
        ("qwen3", ["use_sliding_window=true"], "Set model.config.sliding_window"),
        ("qwen3", ["use_sliding_window=true", "sliding_window=4"], "Set model.config.max_window_layers"),
        ("qwen3", [f'layer_types=["{SLIDING}"]'], "for each of 2 layers"),
        ("qwen3", [f'layer_types=["{SLIDING}","{FULL}"]', "use_sliding_window=false"], "Keep one"),
    ],
)
def test_an_override_that_would_have_no_effect_is_refused(model, settings, message):
    save_model(model)
    edit_json("base/config.json", rope_interleaved=False, n_ctx=32)
    with pytest.raises(InputError, match=message):
        resolve_model(load_job(*in_model_config(settings)))


def test_an_override_wins_over_a_second_name_in_the_source():
    save_model("gpt2")
    edit_json("base/config.json", num_attention_heads=2)
    assert_same_model(build_starting_model(), load_with_transformers())
    assert_same_model(build_with_overrides("n_head=8"), load_with_config_changes(num_attention_heads=8))


def test_both_spellings_of_a_config_are_the_same_model_on_resume():
    save_model(rope_parameters=LLAMA3)
    model = resolve_model(load_job())
    rewrite_rope_as_version_4(LLAMA3)
    rewritten = resolve_model(load_job())
    changed = resolve_model(load_job("model.config.rope_theta=5e6"))

    identity = model.family.identity
    assert identity(rewritten.config) == identity(model.config)
    assert identity(changed.config) != identity(model.config)


def test_a_run_from_format_1_keeps_the_config_that_it_began_with():
    save_model(rope_parameters=PLAIN)
    plain_run = replace(load_job(), began_in_format_1=True)
    run_with_override = replace(load_job("model.config.rope_theta=5e6"), began_in_format_1=True)
    with collected_notes() as notes:
        resolve_model(plain_run)
        config = resolve_model(run_with_override).config

    (warning,) = notes
    assert '"rope_theta": 5000000.0' in warning
    assert AutoConfig.for_model(**config).rope_parameters == PLAIN

"""A model whose files are absent is planned as its name says, or not at all."""

import json
from pathlib import Path

import pytest

from tests.commands import load_job
from tests.dialects.scripts import COGVIDEO, MEGATRON, PADDLE, PIPE
from xbackend.errors import InputError
from xbackend.launch.fitting import resolve_model_for_planning
from xbackend.spec.registry import family_spec

#: A family, the name of its absent weights, and the preset that the name points to, if it points to any.
NAMES = [
    ("wan", "Wan2.2-T2V-A14B", "wan2.1-t2v-14b"),
    ("wan", "Wan2.1-T2V-14B-Diffusers", "wan2.1-t2v-14b"),
    ("wan", "runs_14b/Wan2.1-T2V-1.3B", "wan2.1-t2v-1.3b"),
    ("wan", "Wan2_1-T2V-1_3B/snapshots/12ab", "wan2.1-t2v-1.3b"),
    ("wan", "model", "wan2.1-t2v-14b"),
    ("wan", "Wan2.2-TI2V-5B", None),
    ("wan", "Wan2.1-I2V-14B-480P", None),
    ("flux", "FLUX.1-schnell", "flux.1-schnell"),
    ("flux", "flux", "flux.1-dev"),
    ("flux", "FLUX.2-dev", None),
    ("hidream", "HiDream-I1-Full", "hidream-i1"),
    ("cogvideox", "CogVideoX-2b", "cogvideox-2b"),
    ("cogvideox", "CogVideoX-5b-I2V", "cogvideox-5b-i2v"),
    ("cogvideox", "CogVideoX1.5-5B-I2V", "cogvideox1.5-5b-i2v"),
    ("cogvideox", "model", "cogvideox1.5-5b"),
    ("cogvideox", "CogVideoX-30B", None),
]


def assert_planned_as(path, family, preset):
    """Assert that a file's model is planned as `preset`, or with None that planning is refused."""
    file = load_job(path, [])
    if preset is None:
        with pytest.raises(InputError, match=r"model\.source"):
            resolve_model_for_planning(file)
        return

    spec = family_spec(family)
    preset_config = spec.merge(spec.presets[preset], {})
    assert spec.identity(resolve_model_for_planning(file).config) == spec.identity(preset_config)


@pytest.mark.parametrize(("family", "name", "preset"), NAMES)
def test_a_job_file_is_planned_by_the_name_of_its_weights(family, name, preset):
    Path("job.toml").write_text(f"[model]\nfamily = '{family}'\nsource = './absent/{name}'\n")
    assert_planned_as("job.toml", family, preset)


@pytest.mark.parametrize("folder", ["./absent", "/path/to/your"])
@pytest.mark.parametrize(("family", "name", "preset"), NAMES)
def test_an_import_is_planned_by_the_name_in_a_real_path_or_a_placeholder(family, name, preset, folder):
    if family == "cogvideox":
        path = "run.sh"
        text = COGVIDEO.replace("--model_path model", f"--model_path {folder}/{name}")
    else:
        path = "run.toml"
        text = PIPE.replace("'flux'", f"'{family}'").replace("'model'", f"'{folder}/{name}'")

    Path(path).write_text(text)
    assert_planned_as(path, family, preset)


def test_check_uses_the_preset_that_matches_the_missing_weights(xb):
    Path("run.toml").write_text(PIPE.replace("'flux'", "'wan'").replace("'model'", "'./absent/Wan2.2-T2V-A14B'"))
    report = json.loads(xb("check", "run.toml", "--json").out)
    messages = [finding["message"] for finding in report["findings"]]
    assert "checking the rest against the preset wan2.1-t2v-14b" in messages


@pytest.mark.parametrize(
    ("script", "unsettled"),
    [
        (MEGATRON.replace("--num-layers 8", "--num-layers $(cat depth)"), "num_hidden_layers"),
        (MEGATRON.replace("--bf16", "--num-experts 8"), "num_experts"),
        (
            PADDLE.replace("gpt2-medium-en", "/path/to/gpt3-13B --model_type gpt --hidden_dropout_prob 0"),
            "model.source",
        ),
    ],
    ids=["depth", "experts", "source"],
)
def test_a_language_model_of_unknown_size_is_not_planned(script, unsettled):
    Path("run.sh").write_text(script)
    with pytest.raises(InputError, match=unsettled):
        resolve_model_for_planning(load_job("run.sh", []))

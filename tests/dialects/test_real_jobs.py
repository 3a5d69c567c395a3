"""Import five third-party jobs, which are kept outside the repository in $REAL_JOBS. The scripts are never run."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.data.media.files import write_video
from tests.data.test_indexed import write_with_megatron
from tests.dialects.scripts import ZERO, check_findings
from tests.diffusion.pipelines import stock_pipeline, write_media_job
from tests.jobs import column, exhaustive
from xbackend.spec.diffusion import RANDOM
from xbackend.spec.registry import family_spec

FOLDER = Path(os.environ.get("REAL_JOBS", Path(__file__).parents[3] / "shared/jobs")).absolute()
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="REAL_JOBS is not a folder")

#: For each job, parts of the findings that `xb check --platform ascend` must make.
EXPECTED_FINDINGS = {
    "pyramid_flow_t2v.sh": (
        "optimizer.lr is 0",
        "93 frames",
        "starts a single process",
        "1:2:1",
        "only some frames",
        "named for 768p",
        "backslash touches",
        "the newest checkpoint in its output folder",
        "upstream ignores it for pyramid flow: --snr_gamma",
    ),
    "cogvideox_t2v_sft.sh": (
        "accelerate_config.yaml is not checked",
        "so is the global batch",
        "data_root` is a placeholder",
    ),
    "cogvideox_i2v_ascend.sh": (
        "$NPUS_PER_NODE is not set",
        "10,000 is longer than the run's 5,000",
        "cannot resume exactly",
        "hides a crash",
        "model_cogvideox_i2v_1.5.json is not checked",
        "divides by TP but not by PP",
        "your_converted_dit_ckpt_dir` is a placeholder",
        "your_ckpt_path_to_save` is a placeholder",
        "evaluation never runs",
    ),
    "hidream_lora.toml": (
        "so is the global batch",
        "dataset.toml is not checked",
        "evaluation never runs",
        "500 exports",
        "memory.frozen_dtype may fail",
        "memory.text_encoder_4bit may fail",
    ),
    "paddle_llama_gpt.sh": (
        "has 2 jobs",
        "runs as dp 1, tp 1, pp 4",
        "runs as dp 1, tp 2, pp 2",
        "plain fp32",
        "deletes a path",
        "evaluation never runs",
        "ends in a backslash",
        "sharding is off",
        "another model's vocabulary",
    ),
}
#: For each launch, by its file and its number there: the engine, TP and PP.
EXPECTED_LAYOUTS = {
    ("pyramid_flow_t2v.sh", 1): ("megatron", 1, 1),
    ("cogvideox_t2v_sft.sh", 1): ("megatron", 1, 1),
    ("cogvideox_i2v_ascend.sh", 1): ("megatron", 1, 1),
    ("hidream_lora.toml", 1): ("deepspeed", 1, 1),
    ("paddle_llama_gpt.sh", 1): ("mesh", 1, 4),
    ("paddle_llama_gpt.sh", 2): ("mesh", 2, 2),
}


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("name", EXPECTED_FINDINGS)
def test_check_reports_known_mistakes_without_false_positives(xb, name):
    findings = check_findings(xb, FOLDER / name, "--platform", "ascend")
    missed = [expected for expected in EXPECTED_FINDINGS[name] if expected not in findings]
    assert missed == []

    problems = [line for line in findings.split("\n") if not line.startswith("note")]
    for problem in problems:
        assert "nccl" not in problem
        assert "MAX_CONNECTIONS" not in problem
        assert "not supported" not in problem


def make_launch_cases(*default):
    """Return all launches as test cases. Only the `default` one runs outside the exhaustive suite."""
    return [launch if launch == default else exhaustive(*launch) for launch in EXPECTED_LAYOUTS]


@pytest.mark.parametrize(("name", "number"), EXPECTED_LAYOUTS)
def test_a_job_renders_for_either_platform(xb, name, number):
    for platform in ("ascend", "cuda"):
        result = xb("render", FOLDER / name, "--job", number, "--platform", platform)
        assert result.status == 0, result.err
        Path("rendered.sh").write_text(result.out)
        subprocess.run([Path(sys.executable).parent / "shellcheck", "rendered.sh"], check=True, timeout=60)


@pytest.mark.parametrize(("name", "number"), make_launch_cases("paddle_llama_gpt.sh", 2))
def test_a_job_rehearses_in_its_layout(xb, name, number):
    result = xb("train", FOLDER / name, "--job", number, "--rehearse", "--platform", "cpu", "--output", "run")
    assert result.status == 0, result.err
    assert column("step") == [1, 2, 3]

    parallel = tomllib.loads(Path("run/job.resolved.toml").read_text())["parallel"]
    assert (parallel["engine"], parallel["tp"], parallel["pp"]) == EXPECTED_LAYOUTS[name, number]


@pytest.mark.parametrize("hardware", [exhaustive("h100-80gb"), "ascend-910b2"])
@pytest.mark.parametrize(("name", "number"), make_launch_cases("cogvideox_t2v_sft.sh", 1))
def test_a_job_gets_a_plan_for_eight_devices(xb, name, number, hardware):
    result = xb("plan", FOLDER / name, "--job", number, "--hardware", hardware, "--devices", 8, "--json")
    assert result.status == 0, result.err

    best = json.loads(result.out)["candidates"][0]
    assert best["fits"]
    assert best["dp"] * best["tp"] * best["pp"] * best["cp"] == 8


# Each of the next functions fills the working folder as a job's trainer expects it, at a toy size. It returns the
# overrides for the job's paths, sizes and devices.


def prepare_paddle_gpt(xb):
    Path("data").mkdir()
    write_with_megatron("data/corpus", [np.arange(4000) % 97])
    return [
        "data.path=data",
        "data.seq_len=8",
        "eval.max_samples=2",
        "model.config.num_hidden_layers=4",
        "model.config.hidden_size=32",
        "model.config.num_attention_heads=2",
        "model.config.vocab_size=128",
    ]


def prepare_paddle_llama(xb):
    return [*prepare_paddle_gpt(xb), "model.config.intermediate_size=32"]


def prepare_pyramid_flow(xb):
    # No library has this model, so its weights come from one update of a toy run.
    family = "pyramid_flow"
    spec = family_spec(family)
    toy_model = {
        "source": None,
        "family": family,
        "config": dict(spec.toy({}, 2, 2)),
        "components": dict.fromkeys(spec.components[1:], RANDOM),
    }
    write_media_job(family, str, model=toy_model, train={"steps": 1})
    assert xb("train", "job.toml", "--platform", "cpu", "--output", "toy").status == 0
    assert xb("export", "toy", "flux_ckpt").status == 0

    for index, manifest in enumerate(["eating_boating_driving.csv", "valid.csv"]):
        video = f"media/{index}.mp4"
        write_video(video, np.full((9, 32, 32, 3), 90 * index, np.uint8), fps=24)
        Path(manifest).write_text(f"path,text,num_frames,height,width\n{video},a clip,9,32,32\n")
    return ["data.sizes=32x32", "data.frames=9"]


def prepare_hidream(xb):
    write_media_job("hidream", str)
    stock_pipeline("hidream").save_pretrained("model")
    Path("dataset.toml").write_text("resolutions = [32]\n[[directory]]\npath = 'media'\n")
    return ["model.source=model", "model.components.text_encoder_4=model", "data.caption_tokens=5"]


def prepare_cogvideo(xb):
    write_media_job("cogvideox", str)
    stock_pipeline("cogvideox").save_pretrained("model")
    Path("media/videos.txt").write_text("0.mov\n1.mov\n")
    Path("media/prompt.txt").write_text("red\ngreen\n")

    Path("configs").mkdir()
    Path("configs/zero2.yaml").write_text(json.dumps(ZERO | {"train_micro_batch_size_per_gpu": 1}))
    Path("accelerate_config.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config: {deepspeed_config_file: configs/zero2.yaml}"
    )
    return [
        "model.source=model",
        "flags.data_root=media",
        "flags.train_resolution=9x48x48",
        "cluster.devices_per_node=2",
    ]


def prepare_mindspeed_mm(xb):
    write_media_job("cogvideox-i2v", str)
    stock_pipeline("cogvideox-i2v").save_pretrained("your_converted_dit_ckpt_dir")
    Path("data.jsonl").write_text('{"file": "0.mov", "captions": "red"}')

    dataset = {
        "basic_parameters": {"data_path": "data.jsonl", "data_folder": "media"},
        "preprocess_parameters": {
            "num_frames": 9,
            "max_height": 48,
            "max_width": 48,
            "train_fps": 8,
            "skip_frame_num": 3,
            "train_pipeline": {},
        },
    }
    model = {
        "task": "i2v",
        "predictor": {"model_id": "satdit", "patch_size": [2, 2, 2]},
        "text_encoder": {"ucg_rate": 0.1},
    }
    configs = Path("examples/mindspore/cogvideox/i2v_1.5")
    configs.mkdir(parents=True)
    (configs / "data.json").write_text(json.dumps({"dataset_param": dataset, "dataloader_param": {"shuffle": True}}))
    (configs / "model_cogvideox_i2v_1.5.json").write_text(json.dumps(model))
    return ["cluster.devices_per_node=2"]


PREPARATIONS = {
    ("pyramid_flow_t2v.sh", 1): prepare_pyramid_flow,
    ("cogvideox_t2v_sft.sh", 1): prepare_cogvideo,
    ("cogvideox_i2v_ascend.sh", 1): prepare_mindspeed_mm,
    ("hidream_lora.toml", 1): prepare_hidream,
    ("paddle_llama_gpt.sh", 1): prepare_paddle_llama,
    ("paddle_llama_gpt.sh", 2): prepare_paddle_gpt,
}


@pytest.mark.parametrize(("name", "number"), [exhaustive(*launch) for launch in EXPECTED_LAYOUTS])
def test_a_job_trains_resumes_and_exports(xb, name, number):
    train = ["train", FOLDER / name, "--job", number, "--platform", "cpu", "--output", "run"]
    for override in PREPARATIONS[name, number](xb):
        train += ["--set", override]

    started = xb(*train, "--set", "train.steps=2")
    assert started.status == 0, started.err
    assert "resuming" not in started.err

    resumed = xb(*train, "--set", "train.steps=3")
    assert resumed.status == 0, resumed.err
    assert "resuming" in resumed.err
    assert column("step") == [1, 2, 3]

    assert xb("export", "run", "exported").status == 0
    assert list(Path("exported").rglob("*.safetensors"))

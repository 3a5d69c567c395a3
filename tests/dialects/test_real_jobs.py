"""Five jobs as their owners wrote them. They are not ours, so they lie outside the repository. None is executed."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

from tests.data.media.files import write_video
from tests.data.test_indexed import write_with_megatron
from tests.dialects.scripts import ZERO, as_lines
from tests.diffusion.pipelines import stock_pipeline, write_media_job
from tests.jobs import column, exhaustive
from xbackend.spec.diffusion import RANDOM
from xbackend.spec.registry import family_spec

FOLDER = Path(os.environ.get("REAL_JOBS", Path(__file__).parents[3] / "shared/jobs")).absolute()
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="REAL_JOBS names no folder")

TRAPS = {
    "pyramid_flow_t2v.sh": (
        *("optimizer.lr is 0", "93 frames", "starts a single process", "1:2:1", "only some frames", "named for 768p"),
        *("backslash touches", "whatever its output folder holds"),
        "upstream ignores it for pyramid flow: --snr_gamma",
    ),
    "cogvideox_t2v_sft.sh": (
        "accelerate_config.yaml is not checked",
        "so is the global batch",
        "data_root` is a placeholder",
    ),
    "cogvideox_i2v_ascend.sh": (
        *(
            "$NPUS_PER_NODE is not set",
            "10,000 is longer than the run's 5,000",
            "cannot resume exactly",
            "hides a crash",
            "model_cogvideox_i2v_1.5.json is not checked",
            "divides by TP but not by PP",
        ),
        *(
            "your_converted_dit_ckpt_dir` is a placeholder",
            "your_ckpt_path_to_save` is a placeholder",
            "evaluation never runs",
        ),
    ),
    "hidream_lora.toml": (
        *("so is the global batch", "dataset.toml is not checked", "evaluation never runs", "500 exports"),
        *("memory.frozen_dtype may fail", "memory.text_encoder_4bit may fail"),
    ),
    "paddle_llama_gpt.sh": (
        *("has 2 jobs", "runs as dp 1, tp 1, pp 4", "runs as dp 1, tp 2, pp 2", "plain fp32", "deletes a path"),
        *("evaluation never runs", "ends in a backslash", "sharding is off", "another model's vocabulary"),
    ),
}
#: Each launch's engine, TP and PP.
LAUNCHES = {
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


@pytest.mark.parametrize("name", TRAPS)
def test_check_finds_its_traps_and_no_false_alarm(xb, name):
    found = as_lines(json.loads(xb("check", FOLDER / name, "--json", "--platform", "ascend").out))
    assert [trap for trap in TRAPS[name] if trap not in found] == []
    alarms = [line for line in found.split("\n") if not line.startswith("note")]
    assert [line for line in alarms if "nccl" in line or "MAX_CONNECTIONS" in line or "not supported" in line] == []


@pytest.mark.parametrize(("name", "number"), LAUNCHES)
def test_it_renders_for_either_platform(xb, name, number):
    for platform in ("ascend", "cuda"):
        result = xb("render", FOLDER / name, "--job", number, "--platform", platform)
        assert result.status == 0, result.err
        Path("rendered.sh").write_text(result.out)
        subprocess.run([Path(sys.executable).parent / "shellcheck", "rendered.sh"], check=True, timeout=60)


@pytest.mark.parametrize(("name", "number"), [key if key[1] == 2 else exhaustive(*key) for key in LAUNCHES])
def test_it_rehearses_in_its_layout(xb, name, number):
    result = xb("train", FOLDER / name, "--job", number, "--rehearse", "--platform", "cpu", "--output", "run")
    assert result.status == 0, result.err
    parallel = tomllib.loads(Path("run/job.resolved.toml").read_text())["parallel"]
    assert (column("step"), tuple(parallel[key] for key in ("engine", "tp", "pp"))) == (
        [1, 2, 3],
        LAUNCHES[name, number],
    )


@pytest.mark.parametrize("hardware", [exhaustive("h100-80gb"), "ascend-910b2"])
@pytest.mark.parametrize(("name", "number"), [key if "sft" in key[0] else exhaustive(*key) for key in LAUNCHES])
def test_it_gets_a_plan_for_eight_devices(xb, name, number, hardware):
    result = xb("plan", FOLDER / name, "--job", number, "--hardware", hardware, "--devices", 8, "--json")
    assert result.status == 0, result.err
    best = json.loads(result.out)["candidates"][0]
    assert best["fits"] and best["dp"] * best["tp"] * best["pp"] * best["cp"] == 8


def lay_out(xb, name, number):
    """A working folder as the job's trainer expects it. Returns the options for its paths, sizes and devices."""
    if name.startswith("paddle"):
        Path("data").mkdir()
        write_with_megatron("data/corpus", [np.arange(4000) % 97])
        sizes = ("num_hidden_layers=4", "hidden_size=32", "num_attention_heads=2", "vocab_size=128")
        sizes += ("intermediate_size=32",) * (number == 1)
        return ["data.path=data", "data.seq_len=8", "eval.max_samples=2", *(f"model.config.{size}" for size in sizes)]
    family = {"pyra": "pyramid_flow", "hidr": "hidream"}.get(name[:4], "cogvideox" + "-i2v" * ("i2v" in name))
    write_media_job(family, str)
    if family == "pyramid_flow":
        spec = family_spec(family)
        toy = {"source": None, "family": family, "config": dict(spec.toy({}, 2, 2))}
        toy["components"] = dict.fromkeys(spec.components[1:], RANDOM)
        write_media_job(family, str, model=toy, train={"steps": 1})
        assert xb("train", "job.toml", "--platform", "cpu", "--output", "toy").status == 0
        assert xb("export", "toy", "flux_ckpt").status == 0
        for number in range(2):
            write_video(f"media/{number}.mp4", np.full((9, 32, 32, 3), 90 * number, np.uint8), fps=24)
        for number, manifest in enumerate(("eating_boating_driving.csv", "valid.csv")):
            Path(manifest).write_text(f"path,text,num_frames,height,width\nmedia/{number}.mp4,a clip,9,32,32\n")
        return ["data.sizes=32x32", "data.frames=9"]
    stock_pipeline(family).save_pretrained("model")
    if family == "hidream":
        Path("dataset.toml").write_text("resolutions = [32]\n[[directory]]\npath = 'media'\n")
        return ["model.source=model", "model.components.text_encoder_4=model", "data.caption_tokens=5"]
    if family == "cogvideox":
        Path("configs").mkdir()
        Path("configs/zero2.yaml").write_text(json.dumps(ZERO | {"train_micro_batch_size_per_gpu": 1}))
        launcher = "distributed_type: DEEPSPEED\nnum_processes: 8\n"
        launcher += "deepspeed_config: {deepspeed_config_file: configs/zero2.yaml}"
        Path("accelerate_config.yaml").write_text(launcher)
        Path("media/videos.txt").write_text("0.mov\n1.mov\n")
        Path("media/prompt.txt").write_text("red\ngreen\n")
        return [
            "model.source=model",
            "flags.data_root=media",
            "flags.train_resolution=9x48x48",
            "cluster.devices_per_node=2",
        ]
    (examples := Path("examples/mindspore/cogvideox/i2v_1.5")).mkdir(parents=True)
    Path("data.jsonl").write_text('{"file": "0.mov", "captions": "red"}')
    clips = {
        "num_frames": 9,
        "max_height": 48,
        "max_width": 48,
        "train_fps": 8,
        "skip_frame_num": 3,
        "train_pipeline": {},
    }
    data = {"basic_parameters": {"data_path": "data.jsonl", "data_folder": "media"}, "preprocess_parameters": clips}
    (examples / "data.json").write_text(json.dumps({"dataset_param": data, "dataloader_param": {"shuffle": True}}))
    model = {
        "task": "i2v",
        "predictor": {"model_id": "satdit", "patch_size": [2, 2, 2]},
        "text_encoder": {"ucg_rate": 0.1},
    }
    (examples / "model_cogvideox_i2v_1.5.json").write_text(json.dumps(model))
    shutil.move("model", "your_converted_dit_ckpt_dir")
    return ["cluster.devices_per_node=2"]


@pytest.mark.parametrize(("name", "number"), [exhaustive(*launch) for launch in LAUNCHES])
def test_it_trains_resumes_and_exports(xb, name, number):
    options = [word for setting in lay_out(xb, name, number) for word in ("--set", setting)]
    for steps in (2, 3):
        command = ("train", FOLDER / name, "--job", number, "--platform", "cpu", "--output", "run", *options)
        result = xb(*command, "--set", f"train.steps={steps}")
        assert (result.status, "resuming" in result.err) == (0, steps == 3), result.err
    assert column("step") == [1, 2, 3]
    assert xb("export", "run", "exported").status == 0
    assert list(Path("exported").rglob("*.safetensors"))

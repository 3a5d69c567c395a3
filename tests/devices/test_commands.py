"""The commands other than `xb train`, and the CPU's platform, on a machine that has devices."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from tests.jobs import column, exhaustive, write_job
from tests.launch.scripts import free_port

ROOT = Path(__file__).parents[2]


def demo_command():
    """Return the command that `make demo` runs, as a list of words that works from any folder."""
    makefile = (ROOT / "Makefile").read_text()
    recipe = re.search(r"^demo:.*\n\t\$\(BIN\)/(.*)", makefile, re.MULTILINE)[1]
    return shlex.split(recipe.replace("examples/", f"{ROOT}/examples/"))


@pytest.mark.parametrize("platform", ["cuda", exhaustive("ascend")])
def test_make_demo_passes_where_there_is_a_device(simulated, platform):
    result = simulated(platform).run(*demo_command(), "--set", "train.steps=2", "--set", "eval.max_samples=4")
    assert result.returncode == 0, result.stderr
    assert len(column("loss", "runs/demo")) == 2


@pytest.mark.parametrize("platform", [exhaustive("cuda"), exhaustive("ascend")])
@pytest.mark.parametrize("engine", ["megatron", "deepspeed", "mesh"])
def test_an_engine_trains_on_the_cpu_where_there_is_a_device(xb, simulated, platform, engine):
    job = write_job(parallel={"engine": engine})
    command = ("train", job, "--platform", "cpu", "--devices", 2)
    assert xb(*command, "--output", "without-device").status == 0

    result = simulated(platform).run("xb", *command)
    assert result.returncode == 0, result.stderr
    assert column("loss") == column("loss", "without-device")


@pytest.mark.parametrize("platform", ["ascend", exhaustive("cuda")])
def test_the_doctor_ends_with_a_training_that_every_engine_resumes(simulated, platform):
    if platform == "ascend" and torch.backends.cuda.is_built():
        platform = "cuda"  # On Ascend, the doctor rightly stops at a CUDA build of torch.

    result = simulated(platform).xb("doctor", "--devices", 1, "--json")

    trainings = {}
    for check in json.loads(result.stdout)["checks"][-3:]:
        summary = check["text"].partition(":")[0]
        trainings[check["subject"]] = (check["status"], summary)
    assert trainings == {
        "megatron training": ("ok", "trained and saved"),
        "deepspeed training": ("ok", "resumed, trained and saved"),
        "mesh training": ("ok", "resumed, trained and saved"),
    }


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
@pytest.mark.parametrize(("example", "precision"), [("demo", "fp32"), ("hidream_lora", "fp32"), ("wan_lora", "bf16")])
def test_verify_passes(simulated, platform, example, precision):
    options = ("--rehearse", "--devices", 2, "--set", f"train.precision={precision}")
    result = simulated(platform).xb("verify", ROOT / f"examples/{example}.toml", *options)
    assert "PASS" in result.stdout


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_sampling_on_the_device_gives_the_cpus_text(xb, simulated, platform):
    assert xb("train", write_job(), "--platform", "cpu").status == 0
    command = ("sample", "run", "The", "--temperature", 0)

    on_device = simulated(platform).xb(*command)
    on_cpu = xb(*command, "--platform", "cpu")

    assert on_device.stdout == on_cpu.out


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_a_rendered_script_trains_under_torchrun(xb, simulated, platform):
    job = write_job(cluster={"devices_per_node": 2})
    assert xb("train", job, "--platform", "cpu", "--output", "cpu").status == 0
    script = xb("render", job, "--platform", platform).out
    Path("run.sh").write_text(script)

    result = simulated(platform).run("bash", "run.sh", MASTER_PORT=str(free_port()))
    assert result.returncode == 0, result.stdout + result.stderr
    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_a_run_can_be_profiled(simulated, platform):
    simulated(platform).xb("train", write_job(), "--devices", 1, "--profile")
    assert list(Path("run").rglob("*.trace.json"))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("platform", "variable", "device_list"),
    [("cuda", "CUDA_VISIBLE_DEVICES", "0,0"), ("ascend", "ASCEND_RT_VISIBLE_DEVICES", "1,0")],
)
def test_a_device_list_that_hides_every_device_is_named(simulated, platform, variable, device_list):
    result = simulated(platform).run("xb", "train", write_job(), "--platform", platform, **{variable: device_list})
    assert result.returncode == 2
    assert variable in result.stderr


@pytest.mark.exhaustive
def test_the_doctor_warns_of_a_gpu_without_bf16(simulated):
    result = simulated("cuda").xb("doctor", "--devices", 1, SIMULATED_CAPABILITY="7.5")
    assert re.search("warning +bf16", result.stdout)

"""Rendered scripts, run with fake launchers that show what they were given."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml
from kubeflow_trainer_api.models import TrainerV1alpha1TrainJob

from tests.jobs import write_job
from tests.launch.scripts import TOOLS, finish, render, start
from xbackend.job.file import open_job, parse_job

#: Text that would create the file {0}/hacked if bash, Jinja or a here-document were to interpret it.
SHELL_METACHARACTERS = (
    "a b'\"$(touch {0}/hacked)`touch {0}/hacked` ${{HOME}} {{{{ 7*7 }}}} \\ ~ * ; é\nEND_OF_JOB\ntouch {0}/hacked"
)


def install_fake_launchers(*names, status=0):
    """Install launchers that print how they were called and exit with `status`. Return the folders to put on PATH.

    They print in hexadecimal, since a script's log hides the values of [env].
    """
    folder = Path("fakes").absolute()
    folder.mkdir()
    for name in names:
        (folder / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n"
            f"print(json.dumps([sys.argv, dict(os.environ), os.getcwd()]).encode().hex())\nsys.exit({status})"
        )
        (folder / name).chmod(0o755)
    return [folder]


class LauncherCall(NamedTuple):
    """How a script has called its launcher."""

    command: str
    variables: dict[str, str]
    folder: str


def capture_launcher_call(*arguments, **options):
    """Run ./run.sh with a fake launcher, and return what that launcher was given."""
    status, output = finish(start(*arguments, **options))
    assert status == 0, output

    last_line = output.splitlines()[-1]
    words, variables, folder = json.loads(bytes.fromhex(last_line))
    command = " ".join([Path(words[0]).name, *words[1:]])
    return LauncherCall(command, variables, folder)


def script_in_manifest(manifest):
    """Return the script of a Kubeflow TrainJob, as Kubernetes would pass it to bash."""
    return manifest["spec"]["trainer"]["command"][2].replace("$$", "$")


def run_shellcheck():
    """Return shellcheck's complaints about ./run.sh."""
    return subprocess.run([TOOLS / "shellcheck", "run.sh"], capture_output=True, text=True, timeout=60).stdout


@pytest.mark.parametrize("platform", ["cuda", "ascend"])
def test_rendering_needs_no_job_and_loads_nothing_heavy(platform):
    command = [sys.executable, "-X", "importtime", "-m", "xbackend", "render", "--platform", platform]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    assert "using the built-in demo" in result.stderr
    assert not re.findall(r"\| +(torch|numpy|transformers|megatron)$", result.stderr, re.M)
    assert result.stdout.startswith("#!/usr/bin/env bash\n")
    assert re.search(r"export PYTORCH_\w+_ALLOC_CONF=.*export \w*CCL\w*TIMEOUT", result.stdout, re.S)
    assert not re.search(r"\brm\b", result.stdout)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("options", "installed", "expected"),
    [
        (["--platform", "cuda"], ["msrun", "torchrun"], "torchrun"),
        (["--platform", "ascend"], ["msrun", "torchrun"], "msrun"),
        (["--platform", "ascend"], ["torchrun"], "torchrun"),
        (["--platform", "ascend", "--launcher", "torchrun"], ["msrun", "torchrun"], "torchrun"),
    ],
)
def test_the_launcher_is_chosen_where_the_script_runs(xb, options, installed, expected):
    render(xb, *options)
    assert capture_launcher_call(before=install_fake_launchers(*installed)).command.startswith(expected)


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("torchrun", "--nnodes 2 --nproc-per-node 2 --node-rank 1 --master-addr head --master-port 7 -m xbackend"),
        ("msrun", "--worker_num 4 --local_worker_num 2 --node_rank 1 --master_addr head --master_port 7 --join=True"),
    ],
)
def test_node_rank_master_and_root_come_from_the_environment(xb, tmp_path, launcher, expected):
    render(xb, "--launcher", launcher, "--set", "cluster.nodes=2")
    fakes = install_fake_launchers(launcher)
    status, output = finish(start(before=fakes, MASTER_ADDR="head"))
    assert status != 0
    assert "NODE_RANK: set it" in output

    root = tmp_path / "elsewhere"
    root.mkdir()
    variables = {"NODE_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "7", "XB_ROOT": str(root)}
    command, _, folder = capture_launcher_call("--set", "train.steps=1", before=fakes, **variables)
    assert expected in command
    assert command.endswith("--output runs/demo --set train.steps=1")
    assert folder == str(root)


def test_cann_is_sourced_although_it_reads_unset_variables(xb, tmp_path):
    render(xb, "--platform", "ascend", "--set", "env.PYTHONPATH=/mine")
    cann = tmp_path / "Ascend/ascend-toolkit"
    cann.mkdir(parents=True)
    (cann / "set_env.sh").write_text('export FROM_CANN="yes$NEVER_SET"\nfalse\nexport PYTHONPATH=/cann\n')

    variables = capture_launcher_call(
        before=install_fake_launchers("torchrun"), HOME=str(tmp_path), PYTORCH_ALLOC_CONF="x"
    ).variables
    assert variables["PYTHONPATH"] == "/mine:/cann"
    assert variables["FROM_CANN"] == "yes"
    assert "PYTORCH_ALLOC_CONF" not in variables


def test_the_status_is_passed_on_and_the_log_grows(xb):
    render(xb, "--platform", "cuda")
    fakes = install_fake_launchers("torchrun", status=7)
    assert [finish(start(before=fakes)).status for _ in range(2)] == [7, 7]
    assert len(Path("runs/demo/logs/node0.log").read_text().splitlines()) == 2


@pytest.mark.parametrize("platform", ["cuda", "ascend", "cpu"])
def test_whatever_the_user_typed_stays_text(xb, tmp_path, monkeypatch, platform):
    special_text = SHELL_METACHARACTERS.format(tmp_path)
    root = tmp_path / SHELL_METACHARACTERS.format("x").replace("/", "")
    root.mkdir()
    variables = {"A": special_text, "B": "", "C": "~/x", "status": "9", "XB_ROOT": "/", "HCCL_RDMA_TC": special_text}
    write_job(
        root / "job.toml",
        data={"path": special_text},
        backend={"interface": special_text},
        cluster={"master_addr": special_text},
        output={"dir": "-o $(x) 'y'"},
        env=variables,
    )
    render(xb, root / "job.toml", "--platform", platform)
    assert run_shellcheck() == ""

    command, seen, folder = capture_launcher_call(before=install_fake_launchers("torchrun"))
    assert variables.items() <= seen.items()
    assert [value for name, value in seen.items() if name.endswith("IFNAME") and value != "lo"] == [special_text]
    assert f"--master-addr {special_text} " in command
    assert parse_job(seen["XB_JOB"], "script").data.path[0].path == special_text
    assert folder == str(root)
    assert (root / "-o $(x) 'y'/logs/node0.log").exists()
    assert not (tmp_path / "hacked").exists()


def test_a_model_and_data_that_are_not_here_still_render(xb):
    write_job(model={"source": "/cluster/llama", "config": None}, data={"path": "/cluster/data"})
    assert 'source = "/cluster/llama"' in render(xb, "job.toml", "--platform", "ascend")


def test_the_visible_devices_are_the_default_count_and_the_limit(xb):
    write_job(backend={"visible_devices": [4, 5, 6, 7]})
    assert "--nproc-per-node 4" in render(xb, "job.toml", "--platform", "cuda")
    assert "visible_devices lists 4" in xb("render", "job.toml", "--platform", "cuda", "--devices", 8).err


def test_an_output_under_the_home_folder_is_there_for_the_script_too(xb):
    render(xb, write_job(output={"dir": "~/my runs"}), "--platform", "ascend")
    Path("home").mkdir()
    status, output = finish(start(HOME=str(Path("home").absolute()), CANN_SET_ENV="missing.sh"))
    assert status == 2
    assert "there is no file missing.sh" in output
    assert Path("home/my runs/logs").is_dir()


def test_a_rehearsal_stays_on_loopback_and_notes_what_the_real_job_would_meet(xb):
    result = xb("render", "--platform", "cpu", "--rehearse", "--set", "train.global_batch_size=7")
    assert "\nMASTER_ADDR=127.0.0.1 " in result.out
    assert "outside a rehearsal this job is refused" in result.err


LAUNCHERS = ["torchrun", "torchrun-elastic", "msrun", "paddle", "deepspeed", "accelerate", "slurm", "kubernetes"]


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("nodes", [1, 2])
def test_every_launchers_script_is_sound_and_holds_no_secret(xb, launcher, nodes):
    variables = {"HF_TOKEN": "hush", "https_proxy": "http://me:hush@proxy.example", "TOKENIZERS_PARALLELISM": "false"}
    variables |= dict.fromkeys(("PGPASSWORD", "my_key", "HF_TOKEN_2", "DB_PWD"), "hush")
    write_job(env=variables, cluster={"nodes": nodes, "devices_per_node": 2})
    text = render(xb, "job.toml", "--platform", "ascend", "--launcher", launcher)
    assert "hush" not in text
    assert "${HF_TOKEN:?" in text
    assert "TOKENIZERS_PARALLELISM=false" in text
    if launcher == "kubernetes":
        Path("run.sh").write_text(script_in_manifest(yaml.safe_load(text)))
    assert run_shellcheck() == ""


def test_a_variable_that_is_passed_to_the_script_stays_off_the_launchers_command_line(xb):
    render(xb, "--platform", "cuda")
    options = ("--set", "env.ONE=hush 1", "--set=env.TWO=hush=2", "--set", "train.steps=1")
    command, variables, _ = capture_launcher_call(*options, before=install_fake_launchers("torchrun"))
    assert "hush" not in command
    os.environ.update(variables)
    assignments = re.findall(r"--set[ =](\S+)", command)
    job = open_job("env:XB_JOB", assignments).job
    assert job.env == {"ONE": "hush 1", "TWO": "hush=2"}
    assert job.train.steps == 1


def test_a_batch_that_the_job_leaves_open_is_pinned_only_in_an_elastic_script(xb):
    write_job(train={"global_batch_size": None, "accumulation_steps": 3}, cluster={"devices_per_node": 2})
    plain = render(xb, "job.toml", "--platform", "cuda")
    assert "accumulation_steps = 3" in plain
    assert "global_batch_size" not in plain
    assert "global_batch_size = 6" in render(xb, "job.toml", "--platform", "cuda", "--launcher", "torchrun-elastic")


def test_a_template_is_decoded_strictly_and_by_its_byte_order_mark(xb):
    Path("site").mkdir()
    template = '{% extends "xbackend/base.sh.j2" %}{% block header %}# 集群{% endblock %}'
    Path("site/base.sh.j2").write_text(template, encoding="utf-16")
    assert "# 集群" in render(xb, "--platform", "cpu", "--templates", "site")
    Path("site/base.sh.j2").write_text(template, encoding="gbk")
    result = xb("render", "--platform", "cpu", "--templates", "site")
    assert result.status == 2
    assert "base.sh.j2:1: this is not UTF-8 text" in result.err


@pytest.mark.parametrize(("platform", "resource"), [("cuda", "nvidia.com/gpu"), ("ascend", "huawei.com/Ascend910")])
def test_the_manifest_fits_kubeflow_trainers_schema(xb, tmp_path, platform, resource):
    cluster = {"nodes": 2, "devices_per_node": 2, "image": "registry.example/xb:1", "volume_claim": "123"}
    write_job(
        "My Job.toml",
        cluster=cluster,
        env={"HF_TOKEN": "hush"},
        data={"path": SHELL_METACHARACTERS.format(tmp_path) + "\u2028$$"},
    )
    manifest = yaml.safe_load(render(xb, "My Job.toml", "--platform", platform, "--launcher", "kubernetes"))
    # Its classes drop the keys that they do not know, so nothing may be lost on the way through them.
    assert TrainerV1alpha1TrainJob.from_dict(manifest).to_dict() == manifest
    trainer = manifest["spec"]["trainer"]
    assert manifest["metadata"]["name"] == "xb-my-job"
    assert trainer["resourcesPerNode"] == {"limits": {resource: 2}}
    assert SHELL_METACHARACTERS.format(tmp_path)[:30] in script_in_manifest(manifest).replace('\\"', '"')


def test_slurm_books_the_platforms_devices(xb):
    options = ("--launcher", "slurm", "--devices", 4)
    assert "#SBATCH --gres=gpu:4\n" in render(xb, "--platform", "cuda", *options)
    ascend_script = render(xb, "--platform", "ascend", *options, "--set", "cluster.resource=npu:910b")
    assert "#SBATCH --gres=npu:910b:4\n" in ascend_script
    assert "--gres" not in render(xb, "--platform", "cpu", *options)


def test_an_elastic_job_must_keep_its_batch_on_every_number_of_nodes(xb):
    write_job(cluster={"nodes": 4, "min_nodes": 2})
    result = xb("render", "job.toml", "--platform", "cuda", "--launcher", "torchrun-elastic")
    assert result.status == 2
    assert "allows 3 node(s), but then" in result.err
    options = ("--launcher", "torchrun-elastic", "--set", "train.global_batch_size=12")
    assert "--nnodes 2:4 " in render(xb, "job.toml", "--platform", "cuda", *options)


def test_a_users_templates_extend_ours_and_add_launchers(xb):
    Path("site/launchers").mkdir(parents=True)
    base = Path("site/base.sh.j2")
    base.write_text(
        '{% extends "xbackend/base.sh.j2" %}{% block before_launch %}export SITE={{ name }}\n{% endblock %}'
    )
    Path("site/launchers/ours.j2").write_text(
        "{% macro launch() %}stop=TERM; launcher=(ours {{ job.dp }}){% endmacro %}"
    )
    render(xb, "--platform", "ascend", "--templates", "site", "--launcher", "ours")
    command, variables, _ = capture_launcher_call(before=install_fake_launchers("ours"))
    assert command.startswith("ours 2 -m xbackend")
    assert variables["SITE"] == "xb-demo"

    problems = {"\n{{ nope }}": "base.sh.j2:2: UndefinedError", "\n{% if %}": "base.sh.j2:2: TemplateSyntax"}
    for text, problem in problems.items():
        base.write_text(text)
        result = xb("render", "--platform", "cpu", "--templates", "site")
        assert result.status == 2, result.err
        assert problem in result.err, result.err

"""Rendered scripts, with stand-ins for the launchers that show what they were given."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import write_job
from tests.launch.scripts import TOOLS, finish, render, start
from xbackend.job.file import parse_job

NASTY = "a b'\"$(touch {0}/hacked)`touch {0}/hacked` ${{HOME}} {{{{ 7*7 }}}} \\ ~ * ; é\nEND_OF_JOB\ntouch {0}/hacked"


def fake_launchers(*names, status=0):
    folder = Path("fakes").absolute()
    folder.mkdir()
    for name in names:
        (folder / name).write_text(
            f"#!{sys.executable}\nimport json, os, sys\n"
            f"print(json.dumps([sys.argv, dict(os.environ), os.getcwd()]))\nsys.exit({status})"
        )
        (folder / name).chmod(0o755)
    return [folder]


def launched(*arguments, **options):
    status, output = finish(start(*arguments, **options))
    assert status == 0, output
    words, variables, folder = json.loads(output.splitlines()[-1])
    return " ".join([Path(words[0]).name, *words[1:]]), variables, folder


def shellcheck():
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
    assert launched(before=fake_launchers(*installed))[0].startswith(expected)


@pytest.mark.parametrize(
    ("launcher", "expected"),
    [
        ("torchrun", "--nnodes 2 --nproc-per-node 2 --node-rank 1 --master-addr head --master-port 7 -m xbackend"),
        ("msrun", "--worker_num 4 --local_worker_num 2 --node_rank 1 --master_addr head --master_port 7 --join=True"),
    ],
)
def test_node_rank_master_and_root_come_from_the_environment(xb, tmp_path, launcher, expected):
    render(xb, "--launcher", launcher, "--set", "cluster.nodes=2")
    fakes = fake_launchers(launcher)
    status, output = finish(start(before=fakes, MASTER_ADDR="head"))
    assert status != 0
    assert "NODE_RANK: set it" in output
    (root := tmp_path / "elsewhere").mkdir()
    variables = {"NODE_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "7", "XB_ROOT": str(root)}
    command, _, folder = launched("--set", "train.steps=1", before=fakes, **variables)
    assert expected in command
    assert command.endswith("--output runs/demo --set train.steps=1")
    assert folder == str(root)


def test_cann_is_sourced_although_it_reads_unset_variables(xb, tmp_path):
    render(xb, "--platform", "ascend")
    (cann := tmp_path / "Ascend/ascend-toolkit").mkdir(parents=True)
    (cann / "set_env.sh").write_text('export FROM_CANN="yes$NEVER_SET"\nfalse\n')
    variables = launched(before=fake_launchers("torchrun"), HOME=str(tmp_path), PYTORCH_ALLOC_CONF="x")[1]
    assert variables["FROM_CANN"] == "yes"
    assert "PYTORCH_ALLOC_CONF" not in variables


def test_the_status_is_passed_on_and_the_log_grows(xb):
    render(xb, "--platform", "cuda")
    fakes = fake_launchers("torchrun", status=7)
    assert [finish(start(before=fakes))[0] for _ in range(2)] == [7, 7]
    assert len(Path("runs/demo/logs/node0.log").read_text().splitlines()) == 2


@pytest.mark.parametrize("platform", ["cuda", "ascend", "cpu"])
def test_whatever_the_user_typed_stays_text(xb, tmp_path, monkeypatch, platform):
    nasty = NASTY.format(tmp_path)
    (root := tmp_path / NASTY.format("x").replace("/", "")).mkdir()
    variables = {"A": nasty, "B": "", "C": "~/x", "status": "9", "XB_ROOT": "/", "HCCL_RDMA_TC": nasty}
    write_job(
        root / "job.toml",
        data={"path": nasty},
        backend={"interface": nasty},
        cluster={"master_addr": nasty},
        output={"dir": "-o $(x) 'y'"},
        env=variables,
    )
    render(xb, root / "job.toml", "--platform", platform)
    assert shellcheck() == ""
    command, seen, folder = launched(before=fake_launchers("torchrun"))
    assert variables.items() <= seen.items()
    assert [value for name, value in seen.items() if name.endswith("IFNAME") and value != "lo"] == [nasty]
    assert f"--master-addr {nasty} " in command
    assert parse_job(seen["XB_JOB"], "script").data.path[0].path == nasty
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
    assert (status, "there is no file missing.sh" in output) == (2, True)
    assert Path("home/my runs/logs").is_dir()


def test_a_rehearsal_stays_on_loopback_and_notes_what_the_real_job_would_meet(xb):
    result = xb("render", "--platform", "cpu", "--rehearse", "--set", "train.global_batch_size=7")
    assert "\nMASTER_ADDR=127.0.0.1 " in result.out
    assert "outside a rehearsal this job is refused" in result.err

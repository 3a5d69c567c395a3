"""Rendered scripts under every real launcher, on one node and on two. These run with `make test-launchers`."""

import contextlib
import shutil
import time
from pathlib import Path

import psutil
import pytest
import yaml

from tests.checkpoint.runs import steps_saved
from tests.faults.injected import read_events
from tests.jobs import column, exhaustive, write_job
from tests.launch.nodes import nodes, slurm
from tests.launch.scripts import finish, render, start, survivors
from xbackend.job.engine_spec import engine_names

pytestmark = [pytest.mark.launchers, pytest.mark.timeout(600)]
ROOT = Path(__file__).parents[2]
LAUNCHERS = ["torchrun", "torchrun-elastic", "msrun", "paddle", "deepspeed", "accelerate", "slurm"]
LAUNCHER_TOOLS = {"after": [ROOT / ".venv-launchers/bin"], "PADDLE_PYTHON": str(ROOT / ".venv-paddle/bin/python")}
ASCEND = ("--platform", "ascend", "--emulate")


@pytest.fixture
def node():
    with nodes(1) as (only,):
        yield only


@contextlib.contextmanager
def script_starter(launcher, node):
    """Yield a function that starts ./run.sh on `node`: directly, or for Slurm through `sbatch`."""
    if launcher != "slurm":
        yield lambda *arguments: start(*arguments, through=[*node.enter, "bash"], **LAUNCHER_TOOLS)
        return
    assert shutil.which("sbatch"), "install Debian's slurmctld, slurmd and slurm-client"
    with slurm(node) as variables:
        through = [*node.enter, "sbatch", "--wait", f"--output={Path('slurm.out').absolute()}"]
        yield lambda *arguments: start(*arguments, through=through, **variables)


def write_endless_job(**tables):
    write_job(train={"steps": 10**6}, output={"log_every_steps": 1000}, **tables)


def assert_trains_as_one_process(xb, steps):
    """Assert that ./run has `steps` updates, with the losses and gradient norms of a run in one process."""
    assert xb("train", write_job(train={"steps": steps}), "--platform", "cpu", "--output", "direct").status == 0
    assert column("step") == list(range(1, steps + 1))
    for key in ("loss", "grad_norm"):
        assert column(key) == pytest.approx(column(key, "direct"), rel=1e-5)


def wait_for_update(script, step):
    """Wait until the script's run has recorded update `step`."""
    metrics = Path("run/metrics.jsonl")
    deadline = time.monotonic() + 300
    while not (metrics.exists() and metrics.read_text().count("\n") >= step):
        assert script.poll() is None, script.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.05)


def find_workers():
    """Return this test's workers by rank."""
    found = {}
    for process in psutil.Process().children(recursive=True) + find_slurm_processes():
        with contextlib.suppress(psutil.Error):
            variables = process.environ()
            rank = variables.get("RANK") or variables.get("PADDLE_GLOBAL_RANK") or variables.get("MS_NODE_ID")
            if rank and "env:XB_JOB" in process.cmdline() and variables.get("MS_ROLE") != "MS_SCHED":
                found[int(rank)] = process
    return found


def find_slurm_processes():
    """Return the processes of this test's Slurm. Slurm detaches them, so they are found by their environment."""
    own_config = str(Path("slurm/slurm.conf").absolute())
    found = []
    for process in psutil.process_iter(["environ"]):
        variables = process.info["environ"] or {}
        if variables.get("SLURM_CONF") == own_config:
            found.append(process)
    return found


def generate_launch_cases():
    """Yield every launcher with every platform and engine.

    The cases that are not marked exhaustive form a Latin square, which has each pair of the three.
    """
    platforms = ("ascend", "cuda", "cpu")
    for row, launcher in enumerate(LAUNCHERS):
        for offset, platform in enumerate(platforms):
            for index, engine in enumerate(engine_names()):
                if (row + offset) % len(platforms) == index:
                    yield launcher, platform, engine
                else:
                    yield exhaustive(launcher, platform, engine)


@pytest.mark.parametrize(("launcher", "platform", "engine"), list(generate_launch_cases()))
def test_every_launcher_gives_the_same_losses(xb, node, launcher, platform, engine):
    write_job(parallel={"engine": engine}, cluster={"devices_per_node": 2}, backend={"visible_devices": [2, 5]})
    options = ["--platform", platform, "--launcher", launcher]
    if platform != "cpu":
        options.append("--emulate")
    render(xb, "job.toml", *options)

    with script_starter(launcher, node) as launch:
        status, output = finish(launch(), 400)
    logs = [path.read_text() for path in Path("run/logs").glob("*.log")]
    assert status == 0, output + "".join(logs)
    assert_trains_as_one_process(xb, 3)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_failing_worker_fails_the_script_and_leaves_no_other(xb, node, launcher):
    write_endless_job(cluster={"max_restarts": 0})
    render(xb, "job.toml", *ASCEND, "--devices", 2, "--launcher", launcher)
    with script_starter(launcher, node) as launch:
        script = launch()
        wait_for_update(script, 1)
        ranks = find_workers()
        ranks[1].kill()
        assert finish(script).status != 0
        assert survivors(list(ranks.values())) == []


@pytest.mark.parametrize("launcher", ["torchrun", *map(exhaustive, LAUNCHERS[2:])])
def test_a_frozen_worker_is_named_and_leaves_no_process(xb, node, launcher):
    write_endless_job(backend={"timeout_seconds": 20})
    render(xb, "job.toml", "--platform", "cpu", "--devices", 2, "--launcher", launcher)
    with script_starter(launcher, node) as launch:
        script = launch()
        wait_for_update(script, 1)
        ranks = find_workers()
        ranks[1].suspend()
        try:
            assert finish(script, 120).status != 0
            assert survivors(list(ranks.values())) == []
        finally:
            with contextlib.suppress(psutil.Error):
                ranks[1].kill()
    _start, failure = read_events()
    assert failure["message"].startswith("rank 1 died or froze")


@pytest.mark.parametrize("launcher", ["torchrun-elastic", "paddle", "deepspeed", "accelerate"])
def test_a_signal_to_the_script_has_its_workers_save_and_end(xb, node, launcher):
    write_endless_job()
    render(xb, "job.toml", *ASCEND, "--devices", 2, "--launcher", launcher)
    with script_starter(launcher, node) as launch:
        script = launch()
        wait_for_update(script, 1)
        ranks = list(find_workers().values())
        script.terminate()
        assert len(ranks) == 2
        assert finish(script, 60).status == 75
        assert survivors(ranks) == []
    assert steps_saved() == column("step")[-1:]


def test_slurms_warning_of_its_time_limit_has_the_run_saved(xb, node):
    write_endless_job()
    render(xb, "job.toml", *ASCEND, "--devices", 2, "--launcher", "slurm")
    with slurm(node) as variables:
        script = start(through=[*node.enter, "sbatch", "--wait", f"--output={Path.cwd()}/slurm.out"], **variables)
        wait_for_update(script, 1)
        node.run("scontrol", "update", "JobId=1", "TimeLimit=5", **variables)
        assert finish(script).status == 75
    assert "Stopped by SIGUSR1" in read_events()[-1]["message"]
    assert steps_saved() == column("step")[-1:]


def test_a_cancelled_slurm_job_saves(xb, node):
    write_endless_job()
    render(xb, "job.toml", *ASCEND, "--devices", 2, "--launcher", "slurm")
    with slurm(node) as variables:
        script = start(through=[*node.enter, "sbatch", "--wait", f"--output={Path.cwd()}/slurm.out"], **variables)
        wait_for_update(script, 1)
        ranks = list(find_workers().values())
        node.run("scancel", "1", **variables)
        finish(script)
        assert psutil.wait_procs(ranks, timeout=60)[1] == []
    assert steps_saved() == column("step")[-1:], Path("slurm.out").read_text()


def test_an_elastic_run_resumes_from_its_checkpoint(xb, node):
    write_job(train={"steps": 30}, checkpoint={"every_steps": 2, "keep": 1})
    render(xb, "job.toml", *ASCEND, "--devices", 2, "--launcher", "torchrun-elastic")
    script = start(through=[*node.enter, "bash"])
    wait_for_update(script, 3)
    find_workers()[1].kill()
    status, output = finish(script, 400)
    assert status == 0, output
    assert "resuming" in output, output
    assert column("step") == list(range(1, 31))


def test_the_platform_paddle_is_the_mesh_engine_under_paddles_launcher(xb, node):
    render(xb, write_job(parallel={"tp": 2}), "--platform", "paddle")
    status, output = finish(start(through=[*node.enter, "bash"], **LAUNCHER_TOOLS))
    assert status == 0, output
    assert "with mesh on 2" in output, output
    assert [folder.stat().st_mode & 0o077 for folder in Path("run/logs").glob("paddle-*")] == [0]
    assert_trains_as_one_process(xb, 3)


def start_both(pair, *arguments, outputs=("run", "run")):
    """Start ./run.sh on each of two nodes, with the output folders `outputs`, and return the two processes."""
    scripts = []
    for node_rank, node in enumerate(pair):
        variables = {
            "NODE_RANK": str(node_rank),
            "NODE_ADDR": node.address,
            "MASTER_ADDR": pair[0].address,
            "MASTER_PORT": "29500",
            "XB_OUTPUT": outputs[node_rank],
            "GLOO_SOCKET_IFNAME": None,
        }
        scripts.append(start(*arguments, through=[*node.enter, "bash"], **LAUNCHER_TOOLS, **variables))
    return scripts


def run_on_both(pair, *arguments, **options):
    """Run ./run.sh to its end on two nodes, and return their exit statuses and their joint output."""
    scripts = start_both(pair, *arguments, **options)
    first = finish(scripts[0], 400)
    second = finish(scripts[1], 400)
    return (first.status, second.status), first.output + second.output


def render_for_two(xb, launcher):
    write_job(cluster={"nodes": 2}, parallel={"pp": 2}, backend={"interface": "link0"})
    render(xb, "job.toml", *ASCEND, "--launcher", launcher)


@pytest.mark.parametrize("launcher", LAUNCHERS[:-1])
def test_two_nodes_train_save_and_resume_as_one(xb, launcher):
    render_for_two(xb, launcher)
    with_resume = launcher in ("torchrun", "msrun")
    lengths = (3, 5) if with_resume else (5,)
    with nodes(2) as pair:
        for steps in lengths:
            statuses, output = run_on_both(pair, "--set", f"train.steps={steps}")
            assert statuses == (0, 0), output
        assert ("resuming" in output) == with_resume
    assert_trains_as_one_process(xb, 5)


def test_a_signal_on_one_node_stops_both(xb):
    render_for_two(xb, "torchrun")
    with nodes(2) as pair:
        scripts = start_both(pair, "--set", "train.steps=1000000", "--set", "output.log_every_steps=1000")
        wait_for_update(scripts[0], 1)
        scripts[1].terminate()
        assert [finish(script).status for script in scripts] == [75, 75]
    assert steps_saved() == column("step")[-1:]


def test_an_elastic_run_that_loses_a_node_continues_with_the_other(xb):
    cluster = {"nodes": 2, "min_nodes": 1, "devices_per_node": 1}
    checkpoint = {"every_steps": 2, "keep": 1}
    write_job(cluster=cluster, checkpoint=checkpoint, train={"steps": 20}, backend={"interface": "link0"})
    render(xb, "job.toml", *ASCEND, "--launcher", "torchrun-elastic")
    with nodes(2) as pair:
        kept, lost = start_both(pair)
        wait_for_update(kept, 5)
        for process in [psutil.Process(lost.pid), *psutil.Process(lost.pid).children(recursive=True)]:
            process.kill()
        status, output = finish(kept, 400)
        finish(lost)
    assert status == 0, output
    assert [event["layout"]["dp"] for event in read_events() if "layout" in event] == [2, 1]
    assert "resumed" in read_events()[-2]["message"]
    assert_trains_as_one_process(xb, 20)


@pytest.mark.parametrize("launcher", ["torchrun", "msrun"])
def test_nodes_that_share_no_folder_fail_at_the_start(xb, launcher):
    render_for_two(xb, launcher)
    with nodes(2) as pair:
        statuses, output = run_on_both(pair, outputs=("run", "elsewhere"))
    assert 0 not in statuses, output
    assert "on storage that all nodes share" in output, output
    assert not Path("run/metrics.jsonl").exists()


def test_the_manifests_command_trains_with_what_kubeflow_gives_a_pod(xb, node):
    manifest = yaml.safe_load(render(xb, write_job(parallel={"tp": 2}), *ASCEND, "--launcher", "kubernetes"))
    Path("run.sh").write_text(manifest["spec"]["trainer"]["command"][2].replace("$$", "$"))
    given = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "NODE_RANK": "0", "NNODES": "1", "NPROC_PER_NODE": "2"}
    variables = {f"PET_{name}": value for name, value in given.items()}
    status, output = finish(start(through=[*node.enter, "bash"], **variables))
    assert status == 0, output
    assert_trains_as_one_process(xb, 3)

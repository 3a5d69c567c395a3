"""`xb doctor`, on this machine and on made-up installs."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from xbackend.backends.ascend import kernels, versions
from xbackend.backends.ascend.runtime import AscendBackend

from tests.harness import spawn, wrap
from xbackend.doctor import collectives, installs, training
from xbackend.doctor.trial import check_device
from xbackend.spec.intents import Intents
from xbackend.spec.registry import backend_spec


def install(name, version, *, module=None, code="", entry_points=""):
    """Make up an installed distribution, with `code` in `module` if one is named. Return its site-packages folder."""
    site = Path("site").absolute()
    dist_info = site / f"{name.replace('-', '_')}-{version}.dist-info"
    dist_info.mkdir(parents=True)
    (dist_info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (dist_info / "entry_points.txt").write_text(entry_points)
    if module:
        (site / module).mkdir(parents=True)
        (site / module / "__init__.py").write_text(code)
    return site


def test_a_sound_machine_passes_every_check(xb, monkeypatch):
    monkeypatch.setattr(installs, "_find_import_error", lambda: None)
    monkeypatch.setattr(training, "engine_names", lambda: ["mesh"])  # tests/devices has every engine.

    result = xb("doctor", "--platform", "ascend", "--emulate", "--json")

    checks = {check["subject"]: check for check in json.loads(result.out)["checks"]}
    assert [check for check in checks.values() if check["status"] != "ok"] == []
    assert result.status == 0
    for subject in ("megatron-core", "all to all", "windowed attention", "RMS norm", "SwiGLU", "rotary", "AdamW"):
        assert subject in checks
    for subject in ("document attention", "soft-capped attention", "attention with sinks", "grouped product"):
        assert subject in checks
    assert "GB/s" in checks["bandwidth"]["text"]
    assert checks["mesh training"]["text"].startswith("trained and saved")


def test_the_doctor_does_not_vouch_for_a_machine_on_which_training_fails(xb, monkeypatch):
    monkeypatch.setattr(installs, "_find_import_error", lambda: None)
    # Only a new process imports this numpy. `xb train` is one, while the doctor's earlier checks here are not.
    site = install("numpy", "2.0", module="numpy", code="raise ImportError('built for another Python')")
    os.environ["PYTHONPATH"] = str(site)

    result = xb("doctor", "--platform", "cpu", "--devices", 1)

    assert result.status == 1
    assert "error   megatron training   `xb train` ends a toy job with status 1" in result.out
    assert "built for another Python" in result.out


def _check_device_with_faults_on_rank_1(rank_info):
    def ignore_window(attention, *args, **options):
        options["window"] = None
        return attention(*args, **options)

    def drop_result(broadcast, tensor, source):
        return broadcast(tensor.clone(), source)

    collectives._TIMED_BYTES = 2**20
    if rank_info.rank == 1:
        wrap(AscendBackend, "attention", ignore_window)
        wrap(torch.distributed, "broadcast", drop_result)
        kernels.swiglu = lambda *_: 1 / 0
    return check_device(rank_info, "ascend", emulate=True, settings=Intents())


def test_a_wrong_kernel_or_collective_on_any_rank_is_named():
    diagnoses_of_rank_0 = spawn(2, _check_device_with_faults_on_rank_1)[0]

    errors = {diagnosis.subject: diagnosis.text for diagnosis in diagnoses_of_rank_0 if diagnosis.status == "error"}
    assert errors.keys() == {"broadcast", "windowed attention", "windowed documents", "documents with sinks", "SwiGLU"}
    assert errors["SwiGLU"].startswith("on ranks [1]: fails: division by zero")


def test_two_copies_of_megatron_are_shown_with_their_paths_and_versions(xb, monkeypatch):
    site = install("megatron-core", "0.12.1", module="megatron/core")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(installs, "_find_import_error", lambda **_: "not tried")

    result = xb("doctor", "--platform", "cpu")

    assert result.status == 1
    assert "error   megatron-core       installed 2 times" in result.out
    assert f"0.12.1 in {site}/megatron/core" in result.out
    assert "0.16." in result.out


@pytest.mark.parametrize(
    ("torch_version", "plugin", "cann", "status", "text"),
    [
        ("2.9.0+cpu", "2.9.0", "8.5.0", "ok", "torch 2.9.0+cpu, torch_npu 2.9.0, CANN 8.5.0"),
        ("2.9.0", "2.9.0", "8.2.RC1", "error", "this torch_npu is for CANN 8.5.0"),
        ("2.10.0", "2.9.0", "8.5.0", "error", "needs torch 2.9.0"),
        ("2.9.0+cu128", "2.9.0", "8.5.0", "error", "CPU build"),
        ("2.13.0", "2.13.0", "9.1.0", "unknown", "no table lists"),
        ("2.9.0", "2.9.0", "8.5.1", "unknown", "no table lists"),
    ],
)
def test_versions_are_checked_against_the_table(monkeypatch, torch_version, plugin, cann, status, text):
    install("torch", torch_version)
    monkeypatch.syspath_prepend(install("torch-npu", plugin))
    home = Path("cann/x86_64-linux")
    home.mkdir(parents=True)
    (home / "ascend_toolkit_install.info").write_text(f"package_name=Ascend-cann-toolkit\nversion={cann}\n")
    os.environ["ASCEND_HOME_PATH"] = str(home.parent)

    *_, verdict = versions.diagnose(is_needed=True)

    assert verdict.status == status
    assert text in verdict.text


def test_a_cuda_build_is_recognised_by_its_requirements(monkeypatch):
    install("torch-npu", "2.12.0")
    site = install("torch", "2.12.0")
    monkeypatch.syspath_prepend(site)
    with (site / "torch-2.12.0.dist-info/METADATA").open("a") as file:
        file.write("Requires-Dist: nvidia-nccl-cu13\n")

    *_, verdict = versions.diagnose(is_needed=True)

    assert "CPU build" in verdict.text


def test_the_doctor_explains_a_torch_that_torch_npu_has_broken():
    torch_version, _, _ = metadata.version("torch").partition("+")
    site = install(
        "torch-npu",
        torch_version,
        module="torch_npu",
        code="raise ImportError('libhccl.so: cannot open shared object file')",
        entry_points="[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    )

    command = [sys.executable, "-m", "xbackend", "doctor"]
    variables = os.environ | {"PYTHONPATH": str(site)}
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=200)

    assert result.returncode == 1
    assert result.stderr == ""
    for text in ("libhccl.so", "torch_npu needs CANN", "pip uninstall torch-npu", "ASCEND_HOME_PATH is not set"):
        assert text in result.stdout


@pytest.mark.parametrize(
    ("platform", "statuses_by_opening"),
    [
        ("ascend", {"HCCL_RDMA_TC": "error", "NCCL_IB_SL: ": "warning", "TASK_QUEUE_E": "warning"}),
        ("cuda", {"NCCL_IB_SL=9": "warning"}),
    ],
)
def test_variables_that_conflict_are_named(platform, statuses_by_opening):
    variables = {"HCCL_RDMA_TC": "162", "ASCEND_LAUNCH_BLOCKING": "1", "TASK_QUEUE_ENABLE": "2", "NCCL_IB_SL": "99"}

    diagnoses = backend_spec(platform).diagnose_variables(variables)

    for diagnosis, (opening, status) in zip(diagnoses, statuses_by_opening.items(), strict=True):
        assert diagnosis.text.startswith(opening)
        assert diagnosis.status == status

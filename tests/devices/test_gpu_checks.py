"""`ci/gpu`: its parts on the simulated GPU, and its runner and environment on stand-ins."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from benchmarks.gpu.results import write_results
from benchmarks.gpu.runner import CHECKOUT, Check, run_checks

CI_GPU = CHECKOUT / "ci/gpu"


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("part", ["demo", "engines", "resume", "diffusion", "kernels", "memory", "speed"])
def test_a_part_passes_on_the_simulated_gpu(simulated, part):
    arguments = (part, "--tiny", "--results", "results.md")
    result = simulated("cuda").run(CI_GPU, *arguments, timeout=1100, PYTHON=sys.executable)
    assert result.returncode == 0, result.stderr + Path("results.md").read_text()


def test_checks_go_on_past_a_failure_and_a_hang_and_the_results_say_what_became_of_each():
    checks = [
        Check("fails", ["json.tool {scratch}/absent.json", "this"]),
        Check("hangs", ["timeit 'import time; time.sleep(60)'"], limit_seconds=0.5),
        Check("is silent", ["platform"], shows="resuming"),
        Check("lacks a library", ["platform"], needs="absent_library"),
        Check("passes", ["platform", "this"], shows="Beautiful"),
    ]
    outcomes = {outcome.check.name: outcome for outcome in run_checks(checks)}
    write_results(Path("new/results.md"), "1 x a card.", outcomes.values())

    results = Path("new/results.md").read_text()
    for check, status in zip(checks, ["failed", "timed out", "failed", "skipped", "passed"], strict=True):
        assert f"| {check.name} | {status} |" in results
    assert "No such file" in results
    assert "Beautiful" not in outcomes["fails"].output


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["dmeo"], {}, "there is no part 'dmeo'"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "needs a CUDA GPU"),
        ([], {"PYTHON": "false"}, "no Python with xbackend"),
        ([], {"WHEELS": "nowhere"}, "nowhere holds no wheels"),
    ],
)
def test_it_says_why_it_cannot_begin(arguments, variables, message):
    environment = os.environ | {"PYTHON": sys.executable} | variables
    result = subprocess.run([CI_GPU, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode
    assert message in result.stderr
    assert not list(Path().iterdir())


def write_wheel(folder, name, version):
    folder.mkdir()
    record = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{record}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{record}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{record}/RECORD", "")


@pytest.mark.exhaustive
def test_the_offline_environment_has_this_pythons_packages_but_for_those_that_a_wheel_replaces():
    write_wheel(Path("wheels"), "einops", "99.0")
    build = [sys.executable, "-m", "benchmarks.gpu.environment", Path("wheels").absolute(), Path("env").absolute()]
    subprocess.run(build, cwd=CHECKOUT, check=True)

    program = (
        "import numpy, xbackend, importlib.metadata as m; print([d.version for d in m.distributions(name='einops')])"
    )
    assert subprocess.check_output(["env/bin/python", "-c", program], text=True) == "['99.0']\n"

"""`ci/gpu`: its parts on the simulated GPU, its runner on trivial commands, and its environment on an empty wheel."""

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
    # Each command is a module of the standard library, with its arguments. `this` prints "Beautiful is better".
    checks = [
        Check("fails", ["json.tool {scratch}/absent.json", "this"]),
        Check("hangs", ["timeit 'import time; time.sleep(60)'"], limit_seconds=0.5),
        Check("is silent", ["platform"], expected_output="resuming"),
        Check("lacks a library", ["platform"], required_module="absent_library"),
        Check("passes", ["platform", "this"], expected_output="Beautiful"),
    ]
    outcomes = {outcome.check.name: outcome for outcome in run_checks(checks)}
    write_results(Path("new/results.md"), "1 x a GPU.", outcomes.values())

    results = Path("new/results.md").read_text()
    assert "| fails | failed |" in results
    assert "| hangs | timed out |" in results
    assert "| is silent | failed |" in results
    assert "| lacks a library | skipped |" in results
    assert "| passes | passed |" in results
    assert "No such file" in results
    # A check stops at its first failing command.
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
def test_the_script_says_why_it_cannot_begin(arguments, variables, message):
    environment = os.environ | {"PYTHON": sys.executable} | variables
    result = subprocess.run([CI_GPU, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stderr
    assert not list(Path().iterdir())


def write_wheel(folder, name, version):
    """Make `folder`, and write into it the wheel of an empty package."""
    folder.mkdir()
    dist_info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{dist_info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{dist_info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{dist_info}/RECORD", "")


PRINT_EINOPS_VERSIONS = """
from importlib import metadata

import numpy
import xbackend

print([distribution.version for distribution in metadata.distributions(name="einops")])
"""


@pytest.mark.exhaustive
def test_the_offline_environment_has_this_pythons_packages_but_for_those_that_a_wheel_replaces():
    write_wheel(Path("wheels"), "einops", "99.0")
    build = [sys.executable, "-m", "benchmarks.gpu.environment", Path("wheels").absolute(), Path("env").absolute()]
    subprocess.run(build, cwd=CHECKOUT, check=True)

    versions = subprocess.check_output(["env/bin/python", "-c", PRINT_EINOPS_VERSIONS], text=True)
    assert versions == "['99.0']\n"

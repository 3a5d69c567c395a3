"""Packages that happen to be installed beside xbackend change neither the training nor a resume."""

from pathlib import Path

import pytest

from tests.jobs import column, write_job

#: A folder for the import path, with a fake Apex in it.
WITH_APEX = Path(__file__).with_name("installed")


def install_tripwires(folder, names):
    """Write a module for each of `names` into a new `folder`, and return the folder's absolute path.

    Importing such a module leaves a file behind, and then fails as an extension built for another torch does.
    """
    folder.mkdir()
    for name in names:
        source = f"open('imported-{name}', 'w').close()\nraise ImportError('undefined symbol')"
        (folder / f"{name}.py").write_text(source)
    return folder.absolute()


def test_megatron_resumes_exactly_in_a_container_with_nvidias_extensions(xb, simulated):
    job = write_job(train={"steps": 6})
    assert xb("train", job, "--platform", "cpu", "--devices", 1, "--output", "cpu").status == 0
    tripwires = install_tripwires(Path("site"), ["transformer_engine", "flash_attn", "kernels"])

    for steps in (2, 6):
        simulated("cuda").xb("train", job, "--devices", 1, "--set", f"train.steps={steps}", path=[WITH_APEX, tripwires])

    assert column("loss") == pytest.approx(column("loss", "cpu"), rel=1e-5)
    assert column("grad_norm") == pytest.approx(column("grad_norm", "cpu"), rel=4e-5)
    assert not list(Path().glob("imported-*"))

"""The wheel holds every source file and the licence. `ci/package` goes further: it installs a wheel and runs it."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def tracked_files():
    """Return the paths of the checkout's tracked files, other than the tests."""
    names = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    return [name for name in names if (ROOT / name).is_file() and not name.startswith("tests/")]


def build_wheel(files, folder):
    """Build a wheel in `folder` from a copy of `files`, so that the checkout stays clean, and return its path."""
    source = folder / "source"
    for name in files:
        copy = source / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy)

    program = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", program], cwd=source, check=True, stdout=subprocess.DEVNULL)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_has_every_tracked_file_under_one_name(tmp_path):
    files = tracked_files()
    wheel = build_wheel(files, tmp_path)

    # Folders such as models/ stand beside xbackend/ in the checkout, and inside it in the wheel.
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    package_folders = pyproject["tool"]["setuptools"]["package-dir"].values()
    expected = set()
    for name in files:
        top_folder = name.partition("/")[0]
        if top_folder in package_folders:
            expected.add("xbackend/" + name.removeprefix("xbackend/"))

    distribution, version = wheel.name.split("-")[:2]
    dist_info = f"{distribution}-{version}.dist-info/"
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if not name.startswith(dist_info)}
        assert packaged == expected
        assert b"License-Expression: Apache-2.0" in archive.read(f"{dist_info}METADATA")
        assert b"Apache License" in archive.read(f"{dist_info}licenses/LICENSE")

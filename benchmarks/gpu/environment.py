"""Builds an environment without a network: this checkout, a folder of wheels, and whatever else this Python has.

This Python's own packages are linked in, and stay untouched. One that a wheel replaces is left out, so that no
library is on the path twice. The module needs only the standard library and pip.
"""

import argparse
import re
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

_CHECKOUT = Path(__file__).parents[2]
_METADATA_ENDINGS = (".dist-info", ".egg-info")


def build_environment(folder: Path, wheels: list[Path]) -> None:
    """One that was built from the same wheels, Python and checkout is kept."""
    recipe = "\n".join(map(str, [sys.executable, _CHECKOUT, *wheels]))
    finished = folder / "recipe.txt"
    if finished.exists() and finished.read_text() == recipe:
        return
    venv.create(folder, clear=True, symlinks=True)
    _install(folder, *wheels)
    _link_own_packages(Path(sysconfig.get_path("purelib", "venv", {"base": folder})))
    _install(folder, "--no-build-isolation", "--editable", _CHECKOUT)
    finished.write_text(recipe)


def _install(folder: Path, *arguments: str | Path) -> None:
    pip: list[str | Path] = [sys.executable, "-m", "pip", "--python", folder, "--disable-pip-version-check"]
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    if subprocess.run([*pip, "install", *options, *arguments]).returncode:
        sys.exit(f"pip could not fill {folder}. Are the wheels for Python {sysconfig.get_python_version()}?")


def _link_own_packages(target: Path) -> None:
    taken = {_identity(entry) for entry in target.iterdir()}
    for folder in [*site.getsitepackages(), site.getusersitepackages()]:
        if folder not in sys.path or not Path(folder).is_dir():
            continue
        for entry in Path(folder).iterdir():
            # If this Python has xbackend, installing the checkout would write through the links to its files.
            if _identity(entry) not in taken and "xbackend" not in entry.name and entry.name != "__pycache__":
                (target / entry.name).symlink_to(entry)
                taken.add(_identity(entry))


def _identity(entry: Path) -> str:
    """Its name. A project's metadata has the same identity in every version."""
    if entry.suffix not in _METADATA_ENDINGS:
        return entry.name
    project = entry.stem.partition("-")[0]
    return f"metadata of {re.sub(r'[._]+', '-', project).lower()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("folder", type=Path, help="it is emptied first")
    options = parser.parse_args()
    wheels = sorted(options.wheels.absolute().glob("*.whl"))
    if not wheels:
        sys.exit(f"{options.wheels} holds no wheels. `make gpu-wheels` makes them, on a machine with a network.")
    build_environment(options.folder.absolute(), wheels)


if __name__ == "__main__":
    main()

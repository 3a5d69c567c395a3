"""Builds an environment without a network: this checkout, a folder of wheels, and whatever else this Python has.

This Python's own packages are linked in, and stay untouched. A package that a wheel replaces is left out, so
that no library is on the path twice. The module needs only the standard library and pip.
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
_METADATA_SUFFIXES = (".dist-info", ".egg-info")


def build_environment(folder: Path, wheels: list[Path]) -> None:
    """Build the environment in `folder`, unless it was built there from the same wheels, Python and checkout."""
    recipe = "\n".join(map(str, [sys.executable, _CHECKOUT, *wheels]))
    recipe_file = folder / "recipe.txt"
    if recipe_file.exists() and recipe_file.read_text() == recipe:
        return

    venv.create(folder, clear=True, symlinks=True)
    _install(folder, *wheels)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    _link_own_packages(site_packages)
    _install(folder, "--no-build-isolation", "--editable", _CHECKOUT)
    recipe_file.write_text(recipe)


def _install(folder: Path, *arguments: str | Path) -> None:
    """Run `pip install` for the environment in `folder`, without an index or dependencies."""
    pip: list[str | Path] = [sys.executable, "-m", "pip", "--python", folder, "--disable-pip-version-check"]
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--ignore-installed"]
    result = subprocess.run([*pip, "install", *options, *arguments])
    if result.returncode:
        sys.exit(f"pip could not fill {folder}. Are the wheels for Python {sysconfig.get_python_version()}?")


def _link_own_packages(target: Path) -> None:
    """Link each package of this Python into the site-packages folder `target`, unless that already has it."""
    present_names = {_normalize_entry_name(entry) for entry in target.iterdir()}
    for folder in [*site.getsitepackages(), site.getusersitepackages()]:
        if folder not in sys.path or not Path(folder).is_dir():
            continue
        for entry in Path(folder).iterdir():
            # If this Python has xbackend, installing the checkout would write through the links to its files.
            if "xbackend" in entry.name or entry.name == "__pycache__":
                continue
            if _normalize_entry_name(entry) not in present_names:
                (target / entry.name).symlink_to(entry)
                present_names.add(_normalize_entry_name(entry))


def _normalize_entry_name(entry: Path) -> str:
    """Return the name of an entry in site-packages. A project's metadata gets the same name in every version."""
    if entry.suffix not in _METADATA_SUFFIXES:
        return entry.name
    project = entry.stem.partition("-")[0]
    normalized = re.sub(r"[._]+", "-", project).lower()
    return f"metadata of {normalized}"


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

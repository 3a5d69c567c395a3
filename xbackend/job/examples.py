"""List and read the example jobs that are installed in the package `xbackend.examples`."""

from importlib import resources

from xbackend.errors import InputError, suggest


def example_names() -> list[str]:
    """Return the names of the example jobs that are installed with xbackend."""
    files = resources.files("xbackend.examples").iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


def example_text(name: str) -> str:
    """Return the TOML of an example job. Raises InputError if there is none of that name."""
    name = name.removesuffix(".toml")
    if name not in example_names():
        raise InputError(f"unknown example {name!r}. {suggest(name, example_names())}")
    file = resources.files("xbackend.examples") / f"{name}.toml"
    return file.read_text(encoding="utf-8")

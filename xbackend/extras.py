"""Optional dependencies, each of which an extra of the package installs."""

from importlib.util import find_spec

from xbackend.errors import InputError


def require_extra(module: str, extra: str, user: str) -> None:
    """`user` is the key or option that needs `module`, which is not imported here."""
    if find_spec(module) is None:
        raise InputError(
            f"{user} needs {module}, which is not installed. Install xbackend's extra {extra}: "
            f"pip install '.[{extra}]' in its checkout."
        )

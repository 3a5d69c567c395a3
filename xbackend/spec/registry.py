"""Finding backends and families through their entry points, the built-in ones like any other."""

import functools
import pkgutil
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from xbackend.errors import InputError, suggest

if TYPE_CHECKING:
    from xbackend.spec.backend import BackendSpec
    from xbackend.spec.family import FamilySpec

#: As a platform: the mesh engine under Paddle's launcher, on the device that is detected.
PADDLE = "paddle"


def load_object(path: str) -> Any:
    """Import `module:name`. This is how a spec reaches its runtime half, and torch with it, only on demand."""
    return pkgutil.resolve_name(path)


@functools.cache
def _installed(group: str) -> dict[str, EntryPoint]:
    found = {point.name: point for point in entry_points(group=group)}
    if not found:
        raise InputError(f"no entry points in the group {group}: xbackend must be installed. Run `pip install .`.")
    return dict(sorted(found.items()))


def _find(group: str, what: str, name: str, other_names: str) -> Any:
    installed = _installed(group)
    if name not in installed:
        meant = [key for key, point in installed.items() if name.lower() in getattr(point.load(), other_names)]
        hint = f"Did you mean {meant[0]}?" if meant else suggest(name, installed)
        raise InputError(f"unknown {what} {name!r}. {hint}")
    return installed[name].load()


def backend_spec(platform: str | None, emulate: bool = False) -> "BackendSpec":
    """The spec of `platform`, or else that of this machine's accelerator, or else the host's."""
    spec: BackendSpec
    if platform in (None, PADDLE):
        spec = max((found for found in backend_specs() if found.is_present()), key=lambda found: found.is_accelerator)
    else:
        spec = _find("xbackend.backends", "platform", str(platform), "known_as")
    if emulate and not spec.is_accelerator:
        others = [name for name, point in _installed("xbackend.backends").items() if point.load().is_accelerator]
        raise InputError(f"--emulate stands in for an accelerator. Name one with --platform: {', '.join(others)}.")
    return spec


def backend_specs() -> list["BackendSpec"]:
    return [point.load() for point in _installed("xbackend.backends").values()]


def family_spec(name: str) -> "FamilySpec":
    spec: FamilySpec = _find("xbackend.models", "model.family", name, "model_types")
    return spec


def family_specs() -> list["FamilySpec"]:
    return [point.load() for point in _installed("xbackend.models").values()]

"""Finding backends and families through their entry points, the built-in ones like any other.

An entry point that is broken, or whose name another has too, stops only the jobs that need it.
"""

import functools
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any

from xbackend.errors import InputError, suggest
from xbackend.libraries.extensions import extensions_visible_to
from xbackend.messages import note

if TYPE_CHECKING:
    from xbackend.spec.backend import BackendSpec
    from xbackend.spec.family import FamilySpec

#: As a platform: the mesh engine under Paddle's launcher, on the device that is detected.
PADDLE = "paddle"


@dataclass(frozen=True)
class PluginGroup:
    name: str
    #: What a user calls one of its members.
    what: str
    #: `module:class` of its specs, and the attributes to which that gives no value.
    kind: str
    required: tuple[str, ...]
    #: The attribute with a spec's other names.
    other_names: str | None = None


_BACKENDS = PluginGroup("xbackend.backends", "platform", "xbackend.spec.backend:BackendSpec", ("runtime",), "known_as")
_FAMILIES = PluginGroup(
    "xbackend.models",
    "model.family",
    "xbackend.spec.family:FamilySpec",
    ("runtime", "model_types", "presets"),
    "model_types",
)


@dataclass(frozen=True)
class _Claim:
    """One package's entry point."""

    package: str
    target: str
    #: None if it has a fault.
    spec: Any = None
    fault: str | None = None


def load_object(path: str) -> Any:
    """Import `module:name`. This is how a spec reaches its runtime half, and torch with it, only on demand."""
    return pkgutil.resolve_name(path)


def load_runtime(name: str, path: str) -> Any:
    """The runtime half of the backend or family `name`. A plug-in's may need a library that this machine lacks."""
    if is_built_in(path):
        return load_object(path)
    try:
        with extensions_visible_to(path.partition(":")[0]):
            return load_object(path)
    except InputError:
        raise
    except Exception as error:  # Importing another's module can raise anything.
        raise InputError(
            f"{name} cannot run here: {path} does not load ({_described(error)}). Check its package's install."
        ) from error


def is_built_in(path: str) -> bool:
    """Of `module:name`. Only such modules are imported before workers fork, since a plug-in's may fail there."""
    return path.startswith("xbackend.")


@functools.cache
def installed_plugins(group: PluginGroup) -> dict[str, list[EntryPoint]]:
    found: dict[str, list[EntryPoint]] = {}
    for point in sorted(entry_points(group=group.name), key=lambda point: (point.name, point.value)):
        found.setdefault(point.name, []).append(point)
    if not found:
        raise InputError(f"no entry points in the group {group.name}: xbackend must be installed. Run `pip install .`.")
    return found


@functools.cache
def _claims(group: PluginGroup, name: str) -> list[_Claim]:
    return [_claim(group, point) for point in installed_plugins(group)[name]]


def _claim(group: PluginGroup, point: EntryPoint) -> _Claim:
    package = point.dist.name if point.dist else point.module
    try:
        with extensions_visible_to(point.module):
            spec = point.load()
        fault = _fault(group, point.name, spec)
    except (Exception, SystemExit) as error:  # Importing another's module can raise anything.
        spec, fault = None, f"does not load ({_described(error)})"
    return _Claim(package, point.value, None if fault else spec, fault)


def _fault(group: PluginGroup, name: str, spec: Any) -> str | None:
    kind = load_object(group.kind)
    if not isinstance(spec, kind):
        return f"is no instance of {kind.__name__}"
    if lacking := [member for member in ("name", *group.required) if not hasattr(spec, member)]:
        return f"has no `{lacking[0]}`"
    if spec.name != name:
        return f"calls itself {spec.name}, which is not its entry point's name"
    if group is _BACKENDS and name == PADDLE:
        return f"takes the name {PADDLE}, which is reserved"
    if group is _BACKENDS and spec.hardware and not spec.hardware.is_file():
        return f"has no file {spec.hardware}, which its `hardware` names"
    return None


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _problem(group: PluginGroup, name: str) -> str | None:
    first, *others = claims = _claims(group, name)
    if others:
        packages = " and ".join(f"{claim.package} ({claim.target})" for claim in claims)
        return f"{group.what} {name} is given by several packages: {packages}. Uninstall one, or rename its own."
    if first.fault:
        return f"{group.what} {name} is broken: {first.target} {first.fault}. Mend or uninstall {first.package}."
    return None


def usable_plugins(group: PluginGroup) -> list[Any]:
    return [_claims(group, name)[0].spec for name in installed_plugins(group) if not _problem(group, name)]


def _loaded(group: PluginGroup) -> list[_Claim]:
    """Also those whose name is taken twice."""
    return [claim for name in installed_plugins(group) for claim in _claims(group, name) if claim.spec]


def find_plugin(group: PluginGroup, name: str) -> Any:
    if name not in installed_plugins(group):
        meant = []
        if group.other_names:
            meant = [spec.name for spec in usable_plugins(group) if name.lower() in getattr(spec, group.other_names)]
        hint = f"Did you mean {meant[0]}?" if meant else suggest(name, installed_plugins(group))
        raise InputError(f"unknown {group.what} {name!r}. {hint}")
    if problem := _problem(group, name):
        raise InputError(problem)
    return _claims(group, name)[0].spec


def plugin_problems(*other_groups: PluginGroup) -> Iterator[str]:
    """Say what is wrong with each backend, family or member of `other_groups` that no job can use."""
    for group in (_BACKENDS, _FAMILIES, *other_groups):
        yield from filter(None, (_problem(group, name) for name in installed_plugins(group)))


def platform_names() -> list[str]:
    return list(installed_plugins(_BACKENDS))


def backend_spec(platform: str | None, emulate: bool = False) -> "BackendSpec":
    """The spec of `platform`, or else that of this machine's accelerator, or else the host's."""
    spec: BackendSpec = find_plugin(_BACKENDS, _detected() if platform is None or platform == PADDLE else platform)
    if emulate and not spec.is_accelerator:
        others = [other.name for other in backend_specs() if other.is_accelerator]
        raise InputError(f"--emulate stands in for an accelerator. Name one with --platform: {', '.join(others)}.")
    return spec


def _detected() -> str:
    """Among equals a built-in platform wins, so that installing a package moves no job."""
    present = []
    for name in installed_plugins(_BACKENDS):
        for claim in _claims(_BACKENDS, name):
            try:
                if claim.fault:
                    note_once(f"did not look for the platform {name}: {claim.target} {claim.fault}")
                elif claim.spec.is_present():
                    present.append(claim)
            except Exception as error:  # A vendor's probe can raise anything.
                note_once(f"did not look for the platform {name}: its is_present failed ({_described(error)})")
    return str(max(present, key=lambda claim: (claim.spec.is_accelerator, claim.package == "xbackend")).spec.name)


@functools.cache
def note_once(text: str) -> None:
    """Of a plug-in that is passed over, since a job that was meant for it would else run elsewhere without a word."""
    note(text)


def backend_specs() -> list["BackendSpec"]:
    """Those that a job can use."""
    return usable_plugins(_BACKENDS)


def family_spec(name: str) -> "FamilySpec":
    spec: FamilySpec = find_plugin(_FAMILIES, name)
    return spec


def family_specs() -> list["FamilySpec"]:
    """Those that a job can use."""
    return usable_plugins(_FAMILIES)


def family_with(member: str, value: object) -> "FamilySpec | None":
    """The one family that has `value` among its `model_types` or its `presets`."""
    names = sorted({claim.spec.name for claim in _loaded(_FAMILIES) if value in list(getattr(claim.spec, member))})
    if len(names) > 1:
        raise InputError(f"the families {' and '.join(names)} each take {value}. Set model.family to one of them.")
    return family_spec(names[0]) if names else None


def unloaded_families() -> str:
    """To end a message that finds no family, since one of these may have been meant."""
    faulty = (name for name in installed_plugins(_FAMILIES) if any(claim.fault for claim in _claims(_FAMILIES, name)))
    return "".join(f" The {_problem(_FAMILIES, name)}" for name in faulty)

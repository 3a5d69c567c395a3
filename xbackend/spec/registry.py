"""Find plug-ins (backends, model families, engines and tasks) through their Python entry points.

The built-in ones are registered in the same way as any other. Each entry point refers to a "spec", an object that
describes the plug-in without importing torch. The spec's `runtime` is the `module:name` of the code that does the
actual work, which is imported only when it is needed.

An entry point that is broken, or whose name two packages both register, stops only the jobs that use it.
"""

import functools
import pkgutil
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from xbackend.errors import InputError, suggest
from xbackend.libraries.extensions import extensions_visible_to
from xbackend.messages import note

if TYPE_CHECKING:
    from xbackend.spec.backend import BackendSpec
    from xbackend.spec.family import FamilySpec

#: An object that is imported by its name at run time, so that no type checker can know it. Callers state its type.
Imported: TypeAlias = Any

#: As a platform, this name means the mesh engine under Paddle's launcher, on the device that is detected.
PADDLE = "paddle"


@dataclass(frozen=True)
class PluginGroup:
    """A group of entry points, each of which names a spec."""

    #: The group's name in a package's metadata.
    name: str
    #: The word for a member of the group in messages, such as "platform".
    what: str
    #: `module:class` of the specs' base class.
    kind: str
    #: The attributes that every spec must set, besides `name`.
    required: tuple[str, ...]
    #: The attribute that lists a spec's other names, for suggestions.
    other_names: str | None = None


_BACKENDS = PluginGroup(
    name="xbackend.backends",
    what="platform",
    kind="xbackend.spec.backend:BackendSpec",
    required=("runtime",),
    other_names="known_as",
)
_FAMILIES = PluginGroup(
    name="xbackend.models",
    what="model.family",
    kind="xbackend.spec.family:FamilySpec",
    required=("runtime", "model_types", "presets"),
    other_names="model_types",
)


@dataclass(frozen=True)
class _LoadedEntryPoint:
    """One package's entry point in a group, with the result of loading it."""

    package: str
    #: The entry point's `module:name`.
    target: str
    #: None if the entry point has a fault.
    spec: Imported = None
    #: Why the entry point is unusable, as words that follow `target` in a sentence, or None if it is usable.
    fault: str | None = None


def load_object(path: str) -> Imported:
    """Import and return the object `module:name`. Specs use such paths so that torch is imported only on demand."""
    return pkgutil.resolve_name(path)


def load_runtime(name: str, path: str) -> Imported:
    """Import and return the object at `path` (`module:name`), which is the runtime of the plug-in `name`.

    A third-party runtime may need a library that this machine lacks, so its import errors become an InputError.
    """
    if is_built_in(path):
        return load_object(path)

    module = path.partition(":")[0]
    try:
        with extensions_visible_to(module):
            return load_object(path)
    except InputError:
        raise
    except Exception as error:  # Importing another's module can raise anything.
        raise InputError(
            f"{name} cannot run here: {path} does not load ({_in_one_line(error)}). Check its package's install."
        ) from error


def is_built_in(path: str) -> bool:
    """Return whether `module:name` is xbackend's own, and so is safe to import before workers fork."""
    return path.startswith("xbackend.")


@functools.cache
def installed_plugins(group: PluginGroup) -> dict[str, list[EntryPoint]]:
    """Return the group's entry points by name, without loading any. Several packages may give one name."""
    points = sorted(entry_points(group=group.name), key=lambda point: (point.name, point.value))
    if not points:
        raise InputError(f"no entry points in the group {group.name}: xbackend must be installed. Run `pip install .`.")

    by_name: dict[str, list[EntryPoint]] = {}
    for point in points:
        by_name.setdefault(point.name, []).append(point)
    return by_name


@functools.cache
def _load_entry_points(group: PluginGroup, name: str) -> list[_LoadedEntryPoint]:
    """Load each entry point that has the name, once per process."""
    return [_load_entry_point(group, point) for point in installed_plugins(group)[name]]


def _load_entry_point(group: PluginGroup, point: EntryPoint) -> _LoadedEntryPoint:
    """Import and validate one entry point. A failure is not raised, but is recorded in the result's `fault`."""
    package = point.dist.name if point.dist else point.module
    try:
        with extensions_visible_to(point.module):
            spec = point.load()
        fault = _fault_of_spec(group, point.name, spec)
    except (Exception, SystemExit) as error:  # Importing another's module can raise anything.
        return _LoadedEntryPoint(package, point.value, fault=f"does not load ({_in_one_line(error)})")

    if fault:
        return _LoadedEntryPoint(package, point.value, fault=fault)
    return _LoadedEntryPoint(package, point.value, spec=spec)


def _fault_of_spec(group: PluginGroup, name: str, spec: Imported) -> str | None:
    """Return why the object that the entry point `name` gave is no usable spec, or None if it is one."""
    base_class = load_object(group.kind)
    if not isinstance(spec, base_class):
        return f"is no instance of {base_class.__name__}"
    for attribute in ("name", *group.required):
        if not hasattr(spec, attribute):
            return f"has no `{attribute}`"
    if spec.name != name:
        return f"calls itself {spec.name}, which is not its entry point's name"

    if group is _BACKENDS and name == PADDLE:
        return f"takes the name {PADDLE}, which is reserved"
    if group is _BACKENDS and spec.hardware and not spec.hardware.is_file():
        return f"has no file {spec.hardware}, which its `hardware` names"
    return None


def _in_one_line(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}"


def _why_unusable(group: PluginGroup, name: str) -> str | None:
    """Return an error message if the installed plug-in `name` is broken or registered twice, and otherwise None."""
    entries = _load_entry_points(group, name)
    if len(entries) > 1:
        packages = " and ".join(f"{loaded.package} ({loaded.target})" for loaded in entries)
        return f"{group.what} {name} is given by several packages: {packages}. Uninstall one, or rename its own."

    (loaded,) = entries
    if loaded.fault:
        return f"{group.what} {name} is broken: {loaded.target} {loaded.fault}. Mend or uninstall {loaded.package}."
    return None


def usable_plugins(group: PluginGroup) -> list[Imported]:
    """Return the group's specs that load, and whose names only one package gives."""
    specs = []
    for name in installed_plugins(group):
        if _why_unusable(group, name) is None:
            specs.append(_load_entry_points(group, name)[0].spec)
    return specs


def find_plugin(group: PluginGroup, name: str) -> Imported:
    """Return the spec `name`. Raises InputError if it is unknown, broken, or given by several packages."""
    if name not in installed_plugins(group):
        raise InputError(f"unknown {group.what} {name!r}. {_suggest_plugin(group, name)}")

    problem = _why_unusable(group, name)
    if problem:
        raise InputError(problem)
    return _load_entry_points(group, name)[0].spec


def _suggest_plugin(group: PluginGroup, name: str) -> str:
    """Suggest the spec that has `name` among its other names, or else the nearest name."""
    if group.other_names:
        for spec in usable_plugins(group):
            if name.lower() in getattr(spec, group.other_names):
                return f"Did you mean {spec.name}?"
    return suggest(name, installed_plugins(group))


def plugin_problems(*other_groups: PluginGroup) -> Iterator[str]:
    """Yield an error message for each unusable backend, model family, or member of `other_groups`."""
    for group in (_BACKENDS, _FAMILIES, *other_groups):
        for name in installed_plugins(group):
            problem = _why_unusable(group, name)
            if problem:
                yield problem


def platform_names() -> list[str]:
    """Return the names of the installed backends, without loading any."""
    return list(installed_plugins(_BACKENDS))


def backend_spec(platform: str | None, emulate: bool = False) -> "BackendSpec":
    """Return the spec of `platform`, or else that of this machine's accelerator, or else the host's."""
    if platform is None or platform == PADDLE:
        platform = _detect_platform()
    spec: BackendSpec = find_plugin(_BACKENDS, platform)

    if emulate and not spec.is_accelerator:
        accelerators = ", ".join(other.name for other in backend_specs() if other.is_accelerator)
        raise InputError(f"--emulate stands in for an accelerator. Name one with --platform: {accelerators}.")
    return spec


def _detect_platform() -> str:
    """Return the name of the platform that this machine has, an accelerator before the host.

    Among equals a built-in platform wins, so that installing a package moves no job.
    """
    present = []
    for name in installed_plugins(_BACKENDS):
        for loaded in _load_entry_points(_BACKENDS, name):
            if _has_hardware(name, loaded):
                present.append(loaded)

    best = max(present, key=lambda loaded: (loaded.spec.is_accelerator, loaded.package == "xbackend"))
    return str(best.spec.name)


def _has_hardware(name: str, loaded: _LoadedEntryPoint) -> bool:
    """Ask a backend whether its hardware is here. A backend that cannot answer is passed over, with a note."""
    if loaded.fault:
        note_once(f"did not look for the platform {name}: {loaded.target} {loaded.fault}")
        return False
    try:
        return bool(loaded.spec.is_present())
    except Exception as error:  # A vendor's probe can raise anything.
        note_once(f"did not look for the platform {name}: its is_present failed ({_in_one_line(error)})")
        return False


@functools.cache
def note_once(text: str) -> None:
    """Print a note, unless this process has already printed the same text through this function."""
    note(text)


def backend_specs() -> list["BackendSpec"]:
    """Return the backends that a job can use."""
    return usable_plugins(_BACKENDS)


def family_spec(name: str) -> "FamilySpec":
    """Return the family `name`. Raises InputError if no job can use it."""
    spec: FamilySpec = find_plugin(_FAMILIES, name)
    return spec


def family_specs() -> list["FamilySpec"]:
    """Return the families that a job can use."""
    return usable_plugins(_FAMILIES)


def family_with(member: Literal["model_types", "presets"], value: object) -> "FamilySpec | None":
    """Return the family that has `value` in its `model_types` or its `presets`, as `member` says.

    Returns None if no family has it, and raises InputError if several do.
    """
    # A family whose name is given twice counts too, so that `family_spec` can report that.
    names = []
    for name in installed_plugins(_FAMILIES):
        specs = [loaded.spec for loaded in _load_entry_points(_FAMILIES, name) if loaded.spec]
        # A value from a config may be unhashable, so it is sought in a list.
        if any(value in list(getattr(spec, member)) for spec in specs):
            names.append(name)

    if not names:
        return None
    if len(names) > 1:
        raise InputError(f"the families {' and '.join(names)} each take {value}. Set model.family to one of them.")
    return family_spec(names[0])


def unloaded_families() -> str:
    """Return a sentence about each broken family, or "" if there is none.

    This is appended to the error for a model without a family, since a broken one may be the one that is needed.
    """
    sentences = ""
    for name in installed_plugins(_FAMILIES):
        if any(loaded.fault for loaded in _load_entry_points(_FAMILIES, name)):
            sentences += f" The {_why_unusable(_FAMILIES, name)}"
    return sentences

"""Find plug-ins (backends, model families, engines and tasks) through their Python entry points.

The built-in ones are registered in the same way as any other. Each entry point refers to a "spec", an object that
describes the plug-in without importing torch. The spec's `runtime` is the `module:name` of the code that does the
actual work, which is imported only when it is needed.

An entry point that is broken, or whose name two packages both register, stops only the jobs that use it.
"""

import functools
import inspect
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
    label: str
    #: `module:class` of the specs' base class.
    base_class_path: str
    #: The attributes that every spec must set, besides `name`.
    required_attributes: tuple[str, ...]
    #: The name of the spec attribute that lists alternative names, which are used to suggest the right one.
    aliases_attribute: str | None = None


_BACKENDS = PluginGroup(
    name="xbackend.backends",
    label="platform",
    base_class_path="xbackend.spec.backend:BackendSpec",
    required_attributes=("runtime",),
    aliases_attribute="known_as",
)
_FAMILIES = PluginGroup(
    name="xbackend.models",
    label="model.family",
    base_class_path="xbackend.spec.family:FamilySpec",
    required_attributes=("runtime", "model_types", "presets"),
    aliases_attribute="model_types",
)


@dataclass(frozen=True)
class _LoadedEntryPoint:
    """One package's entry point in a group, with the result of loading it."""

    package: str
    #: The entry point's `module:name`.
    target: str
    #: None if `load_error` is set.
    spec: Imported = None
    #: Why the entry point is unusable, as words that follow `target` in a sentence, or None if it is usable.
    load_error: str | None = None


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
            runtime = load_object(path)
    except InputError:
        raise
    except Exception as error:  # Importing a third-party module can raise anything.
        raise InputError(
            f"{name} cannot run here: {path} does not load ({_format_error(error)}). Check its package's install."
        ) from error

    if inspect.isabstract(runtime):
        raise InputError(f"{name} is broken: {path} lacks {', '.join(sorted(runtime.__abstractmethods__))}.")
    return runtime


def is_built_in(path: str) -> bool:
    """Return whether `module:name` is xbackend's own, and so is safe to import before workers fork."""
    return path.startswith("xbackend.")


@functools.cache
def installed_plugins(group: PluginGroup) -> dict[str, list[EntryPoint]]:
    """Return the group's entry points by name, without loading any. Packages may register the same name."""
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
    """Import and validate one entry point. A failure is recorded in the result's `load_error`, not raised."""
    package = point.dist.name if point.dist else point.module
    try:
        with extensions_visible_to(point.module):
            spec = point.load()
        load_error = _find_spec_error(group, point.name, spec)
    except (Exception, SystemExit) as error:  # Importing a third-party module can raise anything.
        return _LoadedEntryPoint(package, point.value, load_error=f"does not load ({_format_error(error)})")

    if load_error:
        return _LoadedEntryPoint(package, point.value, load_error=load_error)
    return _LoadedEntryPoint(package, point.value, spec=spec)


def _find_spec_error(group: PluginGroup, name: str, spec: Imported) -> str | None:
    """Return why the object from the entry point `name` is not a usable spec, or None if it is usable."""
    base_class = load_object(group.base_class_path)
    if not isinstance(spec, base_class):
        return f"is not an instance of {base_class.__name__}"
    for attribute in ("name", *group.required_attributes):
        if not hasattr(spec, attribute):
            return f"does not set the required attribute `{attribute}`"
    if spec.name != name:
        return f"has the name {spec.name!r}, but its entry point is called {name!r}"

    if group is _BACKENDS and name == PADDLE:
        return f"uses the name {PADDLE!r}, which is reserved for Paddle's launcher"
    if group is _BACKENDS and spec.hardware and not spec.hardware.is_file():
        return f"sets `hardware` to {spec.hardware}, but that file does not exist"
    return None


def _format_error(error: BaseException) -> str:
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message}"


def _find_plugin_problem(group: PluginGroup, name: str) -> str | None:
    """Return an error message if the installed plug-in `name` is broken or registered twice, and otherwise None."""
    entries = _load_entry_points(group, name)
    if len(entries) > 1:
        packages = " and ".join(f"{loaded.package} ({loaded.target})" for loaded in entries)
        advice = "Uninstall one, or rename its plug-in."
        return f"{group.label} {name} is registered by several packages: {packages}. {advice}"

    (loaded,) = entries
    if loaded.load_error:
        advice = f"Fix or uninstall {loaded.package}."
        return f"{group.label} {name} is broken: {loaded.target} {loaded.load_error}. {advice}"
    return None


def usable_plugins(group: PluginGroup) -> list[Imported]:
    """Return the group's specs, except those that are broken or registered by several packages."""
    specs = []
    for name in installed_plugins(group):
        if _find_plugin_problem(group, name) is None:
            specs.append(_load_entry_points(group, name)[0].spec)
    return specs


def find_plugin(group: PluginGroup, name: str) -> Imported:
    """Return the spec `name`. Raises InputError if it is unknown, broken, or registered by several packages."""
    if name not in installed_plugins(group):
        raise InputError(f"unknown {group.label} {name!r}. {_suggest_plugin(group, name)}")

    problem = _find_plugin_problem(group, name)
    if problem:
        raise InputError(problem)
    return _load_entry_points(group, name)[0].spec


def _suggest_plugin(group: PluginGroup, name: str) -> str:
    """Suggest the spec that has `name` among its other names, or else the nearest name."""
    if group.aliases_attribute:
        for spec in usable_plugins(group):
            if name.lower() in getattr(spec, group.aliases_attribute):
                return f"Did you mean {spec.name}?"
    return suggest(name, installed_plugins(group))


def plugin_problems(*other_groups: PluginGroup) -> Iterator[str]:
    """Yield an error message for each unusable backend, model family, or member of `other_groups`."""
    for group in (_BACKENDS, _FAMILIES, *other_groups):
        for name in installed_plugins(group):
            problem = _find_plugin_problem(group, name)
            if problem:
                yield problem


def platform_names() -> list[str]:
    """Return the names of the installed backends, without loading any."""
    return list(installed_plugins(_BACKENDS))


def backend_spec(platform: str | None, emulate: bool = False) -> "BackendSpec":
    """Return the spec of `platform`. With None, detect this machine's accelerator, and fall back to the CPU."""
    if platform is None or platform == PADDLE:
        platform = _detect_platform()
    spec: BackendSpec = find_plugin(_BACKENDS, platform)

    if emulate and not spec.is_accelerator:
        accelerators = ", ".join(other.name for other in backend_specs() if other.is_accelerator)
        raise InputError(f"--emulate needs an accelerator. Name one with --platform: {accelerators}.")
    return spec


def _detect_platform() -> str:
    """Return the name of a platform whose hardware this machine has, preferring an accelerator to the CPU.

    A tie goes to a built-in platform, so that installing a package never changes where existing jobs run.
    """
    present = []
    for name in installed_plugins(_BACKENDS):
        for loaded in _load_entry_points(_BACKENDS, name):
            if _has_hardware(name, loaded):
                present.append(loaded)

    best = max(present, key=lambda loaded: (loaded.spec.is_accelerator, loaded.package == "xbackend"))
    return str(best.spec.name)


def _has_hardware(name: str, loaded: _LoadedEntryPoint) -> bool:
    """Ask a backend whether its hardware is here. If the backend is broken, print a note and return False."""
    if loaded.load_error:
        note_once(f"skipped the platform {name} during detection: {loaded.target} {loaded.load_error}")
        return False
    try:
        return bool(loaded.spec.is_present())
    except Exception as error:  # A vendor's probe can raise anything.
        note_once(f"skipped the platform {name} during detection: its is_present() failed ({_format_error(error)})")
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


def find_family_by(member: Literal["model_types", "presets"], value: object) -> "FamilySpec | None":
    """Return the family that has `value` in its `model_types` or its `presets`, as `member` says.

    Returns None if no family has it, and raises InputError if several do.
    """
    # A family that is registered twice counts too, so that `family_spec` can report that.
    names = []
    for name in installed_plugins(_FAMILIES):
        specs = [loaded.spec for loaded in _load_entry_points(_FAMILIES, name) if loaded.spec]
        # A value from a config may be unhashable, so search a list instead of a set or a dict.
        if any(value in list(getattr(spec, member)) for spec in specs):
            names.append(name)

    if not names:
        return None
    if len(names) > 1:
        families = " and ".join(names)
        raise InputError(f"{value} is supported by the families {families}. Set model.family to one of them.")
    return family_spec(names[0])


def describe_broken_families() -> str:
    """Return a sentence about each broken family, or "" if there is none.

    This is appended to the error for a model without a family, since a broken one may be the one that is needed.
    """
    sentences = ""
    for name in installed_plugins(_FAMILIES):
        if any(loaded.load_error for loaded in _load_entry_points(_FAMILIES, name)):
            sentences += f" The {_find_plugin_problem(_FAMILIES, name)}"
    return sentences

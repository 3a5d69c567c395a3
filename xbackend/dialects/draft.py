"""A job as it is being imported: its values with their origins, and what was found on the way."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import Value
from xbackend.job.findings import Finding, Place, Severity


@dataclass(frozen=True)
class Origin:
    kind: Literal["stated", "derived", "default", "unknown"]
    #: The flag or key, or how it follows.
    cause: str
    place: Place | None = None

    def __str__(self) -> str:
        label = {"default": "the dialect's default"}.get(self.kind, self.kind)
        return f"{label}{f' at {self.place}' if self.place else ''}: {self.cause}".removesuffix(": ")


@dataclass(frozen=True)
class Known:
    value: Any
    origin: Origin

    def but(self, change: Callable[[Any], Any]) -> "Known":
        """In another form, from the same origin."""
        return Known(change(self.value), self.origin)

    def instead(self, value: Any) -> "Known":
        return Known(value, self.origin)

    def __bool__(self) -> bool:
        return bool(self.value)


def derived(value: Any, how: str, source: Known | None = None) -> Known:
    return Known(value, Origin("derived", how, source.origin.place if source is not None else None))


def usual(value: Any, name: str = "") -> Known:
    return Known(value, Origin("default", name))


@dataclass(frozen=True)
class Surroundings:
    """What a launch is read with, beside its own words."""

    #: The user's values for flags and for the keys of side files, by their plain names.
    flags: Mapping[str, Value] = field(default_factory=dict)
    #: The job's keys that the user sets.
    keys: frozenset[str] = frozenset()
    #: The side files that the script writes itself.
    written: Mapping[str, Text] = field(default_factory=dict)
    #: A file that the script sources is missing, so a variable that seems unset may not be.
    is_incomplete: bool = False
    #: The user's `data.encoding`, which scripts and side files are read in too.
    encoding: str = "utf-8"


@dataclass
class Draft:
    #: Of the launch, or the config.
    place: Place
    #: Where its relative paths start.
    root: Path
    dialect: str = ""
    given: Surroundings = field(default_factory=Surroundings)
    values: dict[str, Known] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: What stops `xb train`, by the key or flag that settles it.
    unsettled: dict[str, Finding] = field(default_factory=dict)
    #: What became of each flag and key.
    fates: dict[str, str] = field(default_factory=dict)
    #: The devices in all, where the launcher tells no more.
    world: Known | None = None
    #: Values of a launcher's config, which the trainer's own flags override.
    fallbacks: dict[str, Known] = field(default_factory=dict)
    #: Those of the user's flags that the launcher or a side file has taken.
    claimed: set[str] = field(default_factory=set)

    def get(self, key: str, otherwise: Any = None) -> Any:
        return self.values[key].value if key in self.values else otherwise

    def is_stated(self, key: str) -> bool:
        return key in self.values and self.values[key].origin.kind != "default"

    def put(self, key: str, known: Known | None) -> None:
        """A default never replaces anything. Two stated values must agree."""
        if known is None or known.value is None:
            return
        old = self.values.get(key)
        if old is None or (old.origin.kind == "default" and known.origin.kind != "default"):
            if key not in self.unsettled:
                self.values[key] = known
        elif old.value != known.value and old.origin.kind == known.origin.kind == "stated":
            both = (f"{k.value!r} ({k.origin.cause}, {k.origin.place})" for k in (old, known))
            self.unsettle(
                key, f"{key} is stated twice: as {' and as '.join(both)}", known.origin.place, "make them agree"
            )

    def derive(self, key: str, value: Any, how: str, source: Known | None = None) -> None:
        self.put(key, derived(value, how, source))

    def say(self, severity: Severity, message: str, at: Known | Value | Place | None = None, fix: str = "") -> None:
        place = at.origin.place if isinstance(at, Known) else at.place if isinstance(at, Value) else at
        self.findings.append(Finding(severity, message, place or self.place, fix))

    def unsettle(self, key: str, message: str, place: Place | None, fix: str = "") -> None:
        """`key` is a job's, which a `--set` of it settles, or else a flag's name."""
        settle = f"--set {key}=VALUE" if "." in key else f"to train without it, --set unsettled.{key}=false"
        self.unsettled.setdefault(key, Finding("error", message, place or self.place, fix or settle))

    def unsupported(self, known: Known, reason: str) -> None:
        name = known.origin.cause
        self.fates[name] = f"unsupported: {reason}"
        shown = name if known.value is True else f"{name} {known.value}"
        self.unsettle(settling_name(name), f"{shown} is not supported: {reason}", known.origin.place)

    def without_effect(self, values: Iterable[Value], reason: str) -> None:
        if values := list(values):
            self.fates |= {value.name: f"no effect: {reason}" for value in values}
            self.say("note", f"no effect, since {reason}: {', '.join(value.name for value in values)}", values[0])


def settling_name(flag: str) -> str:
    return "".join(character if character.isalnum() else "_" for character in flag.lstrip("-"))

"""A job as it is being imported: its values with their origins, and the findings made on the way."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from xbackend.dialects.shell.values import Text
from xbackend.dialects.values import ConfigValue, Setting
from xbackend.job.findings import Finding, Place, Severity

#: The outcome of a flag that has given the job a value.
MAPPED = "mapped"


@dataclass(frozen=True)
class Origin:
    """Where a job's value comes from."""

    kind: Literal["stated", "derived", "default", "unknown"]
    #: The flag or key that states the value, or the reason for a value that none states.
    cause: str
    place: Place | None = None

    def __str__(self) -> str:
        text: str = "the dialect's default" if self.kind == "default" else self.kind
        if self.place:
            text += f" at {self.place}"
        return f"{text}: {self.cause}".removesuffix(": ")


@dataclass(frozen=True)
class JobValue:
    """A value with its origin. It is true or false as the value is, so a switch that is off is false."""

    value: ConfigValue
    origin: Origin

    def __bool__(self) -> bool:
        return bool(self.value)

    @property
    def place(self) -> Place | None:
        return self.origin.place

    def with_value(self, value: ConfigValue) -> "JobValue":
        """Return another value from the same origin."""
        return JobValue(value, self.origin)


def stated(value: ConfigValue, name: str, place: Place | None = None) -> JobValue:
    """Return a value that the flag, key or variable `name` states."""
    return JobValue(value, Origin("stated", name, place))


def derived(value: ConfigValue, reason: str, source: JobValue | None = None) -> JobValue:
    """Return a value that follows from others. It is shown at the place of `source`."""
    place = None if source is None else source.place
    return JobValue(value, Origin("derived", reason, place))


def trainer_default(value: ConfigValue, reason: str = "") -> JobValue:
    """Return the value that the other trainer takes where its script says nothing."""
    return JobValue(value, Origin("default", reason))


@dataclass(frozen=True)
class ImportContext:
    """What a launch is read with, beside its own words."""

    #: The user's `--set flags.NAME=VALUE`, by normalized name. They also replace the keys of side files.
    user_flags: Mapping[str, Setting] = field(default_factory=dict)
    #: The job's keys that the user sets after the import.
    user_keys: frozenset[str] = frozenset()
    #: The text of the side files that the script writes itself, by name.
    written_files: Mapping[str, Text] = field(default_factory=dict)
    #: Whether the script sources a missing file, which may set the variables that seem unset.
    has_missing_source: bool = False
    #: The user's `data.encoding`, in which scripts and side files are read too.
    encoding: str = "utf-8"


@dataclass
class Draft:
    """One job that a dialect is filling in."""

    #: The place of the launch, or of the config.
    place: Place
    #: The folder at which the job's relative paths start.
    root: Path
    dialect: str = ""
    context: ImportContext = field(default_factory=ImportContext)
    #: The job's values, by dotted key.
    values: dict[str, JobValue] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: The errors that stop `xb train`, by the job's key or the flag's name that settles each.
    unsettled: dict[str, Finding] = field(default_factory=dict)
    #: What became of each flag, key and variable: it is mapped, has no effect, or is unsupported.
    flag_outcomes: dict[str, str] = field(default_factory=dict)
    #: The number of devices on all nodes together.
    world_size: JobValue | None = None
    #: Values from a launcher's config, which count only where the trainer's own flags state none.
    fallbacks: dict[str, JobValue] = field(default_factory=dict)
    #: The user's flags that the launcher or a side file has taken, and that the trainer so need not know.
    claimed_user_flags: set[str] = field(default_factory=set)

    def get(self, key: str, default: ConfigValue = None) -> ConfigValue:
        """Return a key's value, without its origin."""
        if key in self.values:
            return self.values[key].value
        return default

    def is_stated(self, key: str) -> bool:
        """Whether the key has a value other than by default."""
        return key in self.values and self.values[key].origin.kind != "default"

    def user_sets(self, *keys: str) -> bool:
        """Whether the user's options set any of these keys."""
        return not self.context.user_keys.isdisjoint(keys)

    def put(self, key: str, new: JobValue | None) -> None:
        """Give a key its value, unless the key is unsettled. A missing value is passed over.

        The first value stays, except that any other replaces a default. Two stated values must agree.
        """
        if new is None or new.value is None:
            return

        old = self.values.get(key)
        if old is None or (old.origin.kind == "default" and new.origin.kind != "default"):
            if key not in self.unsettled:
                self.values[key] = new
        elif old.origin.kind == new.origin.kind == "stated" and old.value != new.value:
            message = f"{key} is stated twice: as {_describe(old)} and as {_describe(new)}"
            self.mark_unsettled(key, message, new.place, fix="make them agree")

    def put_derived(self, key: str, value: ConfigValue, reason: str, *, source: JobValue | None = None) -> None:
        self.put(key, derived(value, reason, source))

    def put_default(self, key: str, value: ConfigValue, reason: str = "") -> None:
        self.put(key, trainer_default(value, reason))

    def note(self, message: str, place: Place | None = None) -> None:
        self._add_finding("note", message, place, fix="")

    def warn(self, message: str, place: Place | None = None, *, fix: str = "") -> None:
        self._add_finding("warning", message, place, fix=fix)

    def _add_finding(self, severity: Severity, message: str, place: Place | None, *, fix: str) -> None:
        self.findings.append(Finding(severity, message, place or self.place, fix))

    def mark_unsettled(self, key: str, message: str, place: Place | None = None, *, fix: str = "") -> None:
        """Stop the job from training until the user settles `key`, which is a job's dotted key or a flag's name."""
        if not fix and "." in key:
            fix = f"--set {key}=VALUE"
        elif not fix:
            fix = f"to train without it, --set unsettled.{key}=false"
        self.unsettled.setdefault(key, Finding("error", message, place or self.place, fix))

    def mark_unsupported(self, asked: JobValue, reason: str) -> None:
        """Stop the job from training, because the flag that states `asked` wants what xbackend cannot do."""
        flag = asked.origin.cause
        self.flag_outcomes[flag] = f"unsupported: {reason}"

        shown = flag if asked.value is True else f"{flag} {asked.value}"
        self.mark_unsettled(unsettled_name(flag), f"{shown} is not supported: {reason}", asked.place)

    def mark_no_effect(self, settings: Sequence[Setting], reason: str) -> None:
        """Record that these settings change nothing, with one note for all of them."""
        if not settings:
            return
        names = [setting.name for setting in settings]
        for name in names:
            self.flag_outcomes[name] = f"no effect: {reason}"
        self.note(f"no effect, since {reason}: {', '.join(names)}", settings[0].place)


def _describe(job_value: JobValue) -> str:
    return f"{job_value.value!r} ({job_value.origin.cause}, {job_value.place})"


def unsettled_name(flag: str) -> str:
    """Return the name that a flag has in the job's `[unsettled]` table: `num_experts` for `--num-experts`."""
    return "".join(character if character.isalnum() else "_" for character in flag.lstrip("-"))

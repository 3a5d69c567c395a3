"""`Draft`, the job that is built up while another trainer's script or config is imported.

A dialect (the importer for one trainer) reads flags and calls `Draft.put` with a dotted job key and a `JobValue`. For
example, `--lr 1e-4` becomes `draft.put("optimizer.lr", stated(1e-4, "--lr", place))`. Each value keeps its origin, so
that `xb import` can print it and a conflict can name both lines.

A `Place` is a file and a line. A `Finding` is a note, a warning or an error for the user, with its place and a
suggested fix. A key or flag is unsettled if it has an error that stops `xb train` until the user resolves it. A side
file is a config file that the script names, such as DeepSpeed's JSON.
"""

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
    """Where a job's value comes from.

    `kind` is "stated" if the script or config gives the value, "derived" if it is computed from other values, "default"
    if it is the other trainer's default, and "unknown" if it could not be determined.
    """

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

    @property
    def is_default(self) -> bool:
        """Whether this is the other trainer's default, as opposed to a stated or derived value."""
        return self.origin.kind == "default"

    def with_value(self, value: ConfigValue) -> "JobValue":
        """Return another value from the same origin."""
        return JobValue(value, self.origin)


def stated(value: ConfigValue, name: str, place: Place | None = None) -> JobValue:
    """Return a value that the script gives explicitly, in the flag, key or variable `name`."""
    return JobValue(value, Origin("stated", name, place))


def derived(value: ConfigValue, reason: str, source: JobValue | None = None) -> JobValue:
    """Return a value that the importer has computed. The user is shown `reason`, and the line of `source`."""
    place = None if source is None else source.place
    return JobValue(value, Origin("derived", reason, place))


def trainer_default(value: ConfigValue, reason: str = "") -> JobValue:
    """Return the default that the other trainer uses when its script does not give a value."""
    return JobValue(value, Origin("default", reason))


@dataclass(frozen=True)
class ImportContext:
    """The inputs of an import other than the launch command: the user's options, and facts about the script."""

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
    """One job under construction: its values, and the messages for the user that arose while reading them."""

    #: The file and line of the launch command or of the config. A message without a line of its own is shown here.
    place: Place
    #: The folder at which the job's relative paths start.
    root: Path
    #: The trainer's name, such as "megatron". It is empty if the trainer is not recognized.
    dialect: str = ""
    context: ImportContext = field(default_factory=ImportContext)
    #: The job's values, by dotted key.
    values: dict[str, JobValue] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: The errors that stop `xb train`, by the job's key or the flag's name that settles each.
    unsettled: dict[str, Finding] = field(default_factory=dict)
    #: What became of each flag, key and variable: it is mapped, has no effect, or is unsupported.
    flag_outcomes: dict[str, str] = field(default_factory=dict)
    #: The number of devices on all nodes together, or None if it is unknown.
    world_size: JobValue | None = None
    #: Values from a launcher's config, which count only where the trainer's own flags state none.
    fallbacks: dict[str, JobValue] = field(default_factory=dict)
    #: The user's flags that the launcher or a side file has used, so that the trainer does not reject them.
    claimed_user_flags: set[str] = field(default_factory=set)
    #: Whether a DeepSpeed config defines a scheduler, which replaces the trainer's own.
    has_deepspeed_scheduler: bool = False
    #: Whether a DeepSpeed config defines an optimizer, which replaces the trainer's own.
    has_deepspeed_optimizer: bool = False

    def get(self, key: str, default: ConfigValue = None) -> ConfigValue:
        """Return a key's value, without its origin."""
        if key in self.values:
            return self.values[key].value
        return default

    def is_stated(self, key: str) -> bool:
        """Return whether the key has a stated or derived value, as opposed to a default or no value."""
        return key in self.values and not self.values[key].is_default

    def has_error(self, key: str) -> bool:
        """Return whether `add_error` has recorded an error under `key`."""
        return key in self.unsettled

    def user_sets(self, *keys: str) -> bool:
        """Whether the user's options set any of these keys."""
        return not self.context.user_keys.isdisjoint(keys)

    def put(self, key: str, new: JobValue | None) -> None:
        """Store a value under a dotted job key. None is ignored, and so is a value for a key that is unsettled.

        If the key already has a value, the earlier one wins, with two exceptions:

        - A stated or derived value replaces a default.
        - Two stated values that differ make the key unsettled.
        """
        if new is None or new.value is None:
            return

        old = self.values.get(key)
        if old is None or (old.is_default and not new.is_default):
            if not self.has_error(key):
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
        """Record an error that stops training until the user resolves it. Only the first error for a `key` is kept.

        `key` is a dotted job key, which the user resolves with `--set KEY=VALUE`, or else a flag's name without dots,
        whose error the user can waive with `--set unsettled.NAME=false`. `fix` replaces that default advice.
        """
        if not fix and "." in key:
            fix = f"--set {key}=VALUE"
        elif not fix:
            fix = f"to train without it, --set unsettled.{key}=false"
        self.unsettled.setdefault(key, Finding("error", message, place or self.place, fix))

    def mark_unsupported(self, asked: JobValue, reason: str) -> None:
        """Record an error for a flag that requests an unsupported feature. `asked` is the value read from that flag."""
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

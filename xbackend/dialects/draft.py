"""`JobDraft`, the job that is built up while another trainer's script or config is imported.

For example, `--lr 1e-4` becomes `draft.put("optimizer.lr", stated_value(1e-4, "--lr", place))`. Each value keeps its
origin, so that `xb import` can print it, and so that a conflict between two values can name both lines.

Problems do not raise. The draft collects them, so that the user sees all of them at once. Its errors become the job's
`[unsettled]` table, and `xb train` refuses the job until that table is empty.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from xbackend.dialects.shell.values import SymbolicText
from xbackend.dialects.values import ConfigValue, Setting
from xbackend.job.findings import Finding, Severity, SourceLocation

#: The outcome of a flag that has given the job a value.
MAPPED = "mapped"


@dataclass(frozen=True)
class Origin:
    """Where a job's value comes from.

    `kind` is "stated" if the script or config gives the value, "derived" if it is computed from other values, "default"
    if it is the other trainer's default, and "unknown" if it could not be determined.
    """

    kind: Literal["stated", "derived", "default", "unknown"]
    #: The flag or key that states the value, or the reason for a derived or default value.
    cause: str
    location: SourceLocation | None = None

    def __str__(self) -> str:
        text: str = "the dialect's default" if self.kind == "default" else self.kind
        if self.location:
            text += f" at {self.location}"
        return f"{text}: {self.cause}".removesuffix(": ")


@dataclass(frozen=True)
class SourcedValue:
    """A value with its origin. It has the truthiness of its value, so use `is None` to test for absence."""

    value: ConfigValue
    origin: Origin

    def __bool__(self) -> bool:
        return bool(self.value)

    @property
    def location(self) -> SourceLocation | None:
        return self.origin.location

    @property
    def is_default(self) -> bool:
        """Whether this is the other trainer's default, as opposed to a stated or derived value."""
        return self.origin.kind == "default"

    def with_value(self, value: ConfigValue) -> "SourcedValue":
        """Return another value from the same origin."""
        return SourcedValue(value, self.origin)


def stated_value(value: ConfigValue, name: str, location: SourceLocation | None = None) -> SourcedValue:
    """Return a value that the script gives explicitly, in the flag, key or variable `name`."""
    return SourcedValue(value, Origin("stated", name, location))


def derived_value(value: ConfigValue, reason: str, source: SourcedValue | None = None) -> SourcedValue:
    """Return a value that the importer has computed. The user is shown `reason`, and the line of `source`."""
    location = None if source is None else source.location
    return SourcedValue(value, Origin("derived", reason, location))


def trainer_default(value: ConfigValue, reason: str = "") -> SourcedValue:
    """Return the default that the other trainer uses when its script does not give a value."""
    return SourcedValue(value, Origin("default", reason))


@dataclass(frozen=True)
class ImportContext:
    """The inputs of an import other than the launch command: the user's options, and facts about the script."""

    #: The user's `--set flags.NAME=VALUE`, by normalized name. They also replace the keys of side files.
    user_flags: Mapping[str, Setting] = field(default_factory=dict)
    #: The job's keys that the user sets after the import.
    user_keys: frozenset[str] = frozenset()
    #: The text of the side files that the script writes itself, by name.
    written_files: Mapping[str, SymbolicText] = field(default_factory=dict)
    #: Whether the script sources a missing file, which may set the variables that seem unset.
    has_missing_source: bool = False
    #: The user's `data.encoding`, in which scripts and side files are read too.
    encoding: str = "utf-8"


@dataclass
class JobDraft:
    """One job under construction: its values, and the messages for the user that arose while reading them."""

    #: The file and line of the launch command or of the config. A message without a line of its own is shown here.
    location: SourceLocation
    #: The folder at which the job's relative paths start.
    root: Path
    #: The trainer's name, such as "megatron". It is empty if the trainer is not recognized.
    dialect: str = ""
    context: ImportContext = field(default_factory=ImportContext)
    #: The job's values, by dotted key.
    values: dict[str, SourcedValue] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    #: The errors that stop `xb train`, by the job key or flag name with which the user resolves each.
    unsettled: dict[str, Finding] = field(default_factory=dict)
    #: What became of each flag, key and variable: it is mapped, has no effect, or is unsupported.
    flag_outcomes: dict[str, str] = field(default_factory=dict)
    #: The number of devices on all nodes together, or None if it is unknown.
    world_size: SourcedValue | None = None
    #: Values from a launcher's config, which count only where the trainer's own flags state none.
    fallbacks: dict[str, SourcedValue] = field(default_factory=dict)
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

    def has_explicit_value(self, key: str) -> bool:
        """Return whether the key has a stated or derived value, as opposed to a default or no value."""
        return key in self.values and not self.values[key].is_default

    def has_error(self, key: str) -> bool:
        """Return whether `add_error` has recorded an error under `key`."""
        return key in self.unsettled

    def is_set_by_user(self, *keys: str) -> bool:
        """Whether the user's options set any of these keys."""
        return not self.context.user_keys.isdisjoint(keys)

    def put(self, key: str, new: SourcedValue | None) -> None:
        """Store a value under a dotted job key. None is ignored, and so is a new key that has an error.

        If the key already has a value, the earlier one wins, with two exceptions:

        - A stated or derived value replaces a default.
        - Two stated values that differ are an error.
        """
        if new is None or new.value is None:
            return

        old = self.values.get(key)
        if old is None or (old.is_default and not new.is_default):
            if not self.has_error(key):
                self.values[key] = new
        elif old.origin.kind == new.origin.kind == "stated" and old.value != new.value:
            message = f"{key} is stated twice: as {_describe(old)} and as {_describe(new)}"
            self.add_error(key, message, new.location, fix="make them agree")

    def put_derived(self, key: str, value: ConfigValue, reason: str, *, source: SourcedValue | None = None) -> None:
        self.put(key, derived_value(value, reason, source))

    def put_default(self, key: str, value: ConfigValue, reason: str = "") -> None:
        self.put(key, trainer_default(value, reason))

    def note(self, message: str, location: SourceLocation | None = None) -> None:
        self._add_finding("note", message, location, fix="")

    def warn(self, message: str, location: SourceLocation | None = None, *, fix: str = "") -> None:
        self._add_finding("warning", message, location, fix=fix)

    def _add_finding(self, severity: Severity, message: str, location: SourceLocation | None, *, fix: str) -> None:
        self.findings.append(Finding(severity, message, location or self.location, fix))

    def add_error(self, key: str, message: str, location: SourceLocation | None = None, *, fix: str = "") -> None:
        """Record an error that stops training until the user resolves it. Only the first error for a `key` is kept.

        `key` is a dotted job key, which the user resolves with `--set KEY=VALUE`, or else a flag's name without dots,
        whose error the user can waive with `--set unsettled.NAME=false`. `fix` replaces that default advice.
        """
        if not fix and "." in key:
            fix = f"--set {key}=VALUE"
        elif not fix:
            fix = f"to train without it, --set unsettled.{key}=false"
        self.unsettled.setdefault(key, Finding("error", message, location or self.location, fix))

    def add_unsupported_error(self, flag_value: SourcedValue, reason: str) -> None:
        """Record an error for a flag that requests an unsupported feature. Its name is in `flag_value.origin`."""
        flag = flag_value.origin.cause
        self.flag_outcomes[flag] = f"unsupported: {reason}"

        shown = flag if flag_value.value is True else f"{flag} {flag_value.value}"
        self.add_error(to_error_key(flag), f"{shown} is not supported: {reason}", flag_value.location)

    def mark_no_effect(self, settings: Sequence[Setting], reason: str) -> None:
        """Record that these settings change nothing, with one note for all of them."""
        if not settings:
            return
        names = [setting.name for setting in settings]
        for name in names:
            self.flag_outcomes[name] = f"no effect: {reason}"
        self.note(f"no effect, since {reason}: {', '.join(names)}", settings[0].location)


def _describe(entry: SourcedValue) -> str:
    return f"{entry.value!r} ({entry.origin.cause}, {entry.location})"


def to_error_key(flag: str) -> str:
    """Return the name that a flag has in the job's `[unsettled]` table: `num_experts` for `--num-experts`."""
    return "".join(character if character.isalnum() else "_" for character in flag.lstrip("-"))

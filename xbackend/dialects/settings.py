"""Read the flags of a command, or the keys of a config file, and keep track of those that were not used.

A trainer's importer takes what it understands from a `Settings` object, and finally calls `report_unread`, so that no
flag is dropped silently:

    flags.copy_to_job("lr", "optimizer.lr", as_float)  # --lr 1e-4 becomes optimizer.lr = 0.0001
    flags.mark_no_effect("log-*", "it only affects logging")
    flags.report_unread(UnmappedFlags())  # Any other flag is an error.
"""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from xbackend.dialects.command_line import explain_unknown, report_unknown_flags
from xbackend.dialects.draft import MAPPED, JobDraft, SourcedValue, stated_value, trainer_default
from xbackend.dialects.values import (
    ConfigValue,
    Converter,
    Setting,
    as_bool,
    as_path,
    find_extra_words,
    is_off,
    is_placeholder,
)
from xbackend.secrets import is_secret

#: One name or pattern, or a tuple of several, in the form that `normalize_name` returns.
Names = str | tuple[str, ...]

#: A longer name is cut before it is looked up on disk, where it would raise an error.
MAX_PATH_LENGTH = 200
#: An unknown flag whose name starts like this turns a feature on, so it is harmless when it is off.
_SWITCH_PREFIXES = ("use-", "enable-", "with-", "do-")
#: These keys choose the output folder or the speed. Leaving one out does not change the training.
_OPTIONAL_KEY_PREFIXES = ("output.", "backend.", "cluster.master")


@dataclass(frozen=True)
class FlagMapping:
    """A trainer's flag or config key that gives one of the job's keys its value."""

    #: The flag's name, or its aliases. The first alias that the script uses is read.
    names: Names
    #: The job's dotted key, such as `optimizer.lr`.
    key: str
    convert: Converter
    #: The trainer's default for an absent flag. With None, the key keeps xbackend's default.
    default: ConfigValue = None


@dataclass(frozen=True)
class UnmappedFlags:
    """How to treat the flags that a dialect does not read. Names may contain the wildcard `*`."""

    #: Maps a reason, which the user is shown, to the flags that have no effect in xbackend for that reason.
    no_effect: Mapping[str, Names] = field(default_factory=dict)
    #: Maps a reason to the flags that are errors for that reason.
    unsupported: Mapping[str, Names] = field(default_factory=dict)
    #: Maps a flag to the lowercase values at which it is harmless, such as "1" for `expert-model-parallel-size`.
    neutral_values: Mapping[str, str | tuple[str, ...]] = field(default_factory=dict)


def to_tuple(names: Names) -> tuple[str, ...]:
    """Return `names` as a tuple, even if it is a single name."""
    return (names,) if isinstance(names, str) else names


def normalize_name(name: str) -> str:
    """Return the spelling by which settings are looked up: `max-steps` for `--max_steps`."""
    return name.lstrip("-").replace("_", "-").lower()


class Settings:
    """The settings of one command or config file, by normalized name.

    The `read*`, `copy*` and `mark_no_effect` methods mark a setting as used, record its outcome in
    `draft.flag_outcomes`, and add any warning or error to the draft. `has`, `peek_text`, `can_read` and `list_unread`
    have no side effects.
    """

    def __init__(self, settings: Iterable[Setting], draft: JobDraft, *, is_trainer: bool = False) -> None:
        """Index `settings`, and apply the user's `--set flags.NAME=VALUE` on top.

        Args:
            settings: The flags or keys in order. If a name is repeated, the last one wins, with a warning.
            draft: The job that receives the values and messages.
            is_trainer: True for the trainer's own settings, to which all of the user's flags are added. For a launcher
                or an auxiliary config file, a user's flag only replaces a setting that is present, and is then recorded
                in `draft.claimed_user_flags`.
        """
        self._draft = draft
        self._all: dict[str, Setting] = {}
        for setting in settings:
            self._add(setting)

        user_flags = draft.context.user_flags
        if not is_trainer:
            user_flags = {name: setting for name, setting in user_flags.items() if name in self._all}
            draft.claimed_user_flags.update(user_flags)
        self._added_by_user = user_flags.keys() - self._all.keys()
        self._all.update(user_flags)
        self._unread = dict(self._all)

    def _add(self, setting: Setting) -> None:
        """Store a setting, and warn if it replaces a different value of the same name."""
        name = normalize_name(setting.name)
        earlier = self._all.get(name)
        if earlier and earlier.content != setting.content and not setting.unknown_part:
            message = f"`{setting}` replaces `{earlier}` of {earlier.location}: the last one counts"
            self._draft.warn(message, setting.location, fix="keep one")
        self._all[name] = setting

    def has(self, *patterns: str) -> bool:
        """Whether any setting, read or not, matches any of the patterns."""
        return any(fnmatch.filter(self._all, pattern) for pattern in patterns)

    def list_unread(self, pattern: str) -> list[str]:
        """Return the names that match a wildcard pattern and have not been read or ignored yet."""
        return fnmatch.filter(self._unread, pattern)

    def peek_text(self, name: str) -> str:
        """Return a setting's text, or an empty string, and leave the setting unread."""
        if name not in self._all:
            return ""
        return self._all[name].raw_text

    def can_read(self, name: str, convert: Converter) -> bool:
        """Return whether the setting is given, has a known value, and `convert` accepts it. Nothing is reported."""
        setting = self._all.get(name)
        if setting is None or setting.unknown_part:
            return False
        try:
            convert(setting)
        except ValueError:
            return False
        return True

    def read(
        self,
        names: Names,
        convert: Converter,
        *,
        default: ConfigValue = None,
        key: str | None = None,
        optional: bool = False,
    ) -> SourcedValue | None:
        """Mark a setting as used, and return its converted value.

        Args:
            names: The setting's name or aliases. The first that is present is read.
            convert: Gives the value its type.
            default: The trainer's default, for a setting that is absent, null or DeepSpeed's "auto".
            key: The job key that the value is meant for. If the value is unknown or invalid, this key is removed from
                the draft and gets an error. Without a key, the error is recorded under the flag's name.
            optional: Report an unknown or invalid value as a warning instead.

        Returns:
            The value, or else `default`. The result is None if the setting is absent and has no default, and also if
            its value is unknown or invalid. Note that a `SourcedValue` of 0 or False is falsy too.
        """
        spellings = to_tuple(names)
        given = [name for name in spellings if name in self._all]
        if given:
            setting = self._all[given[0]]
            is_first_read = self._unread.pop(given[0], None) is not None
            if not _defers_to_trainer(setting):
                self._draft.flag_outcomes.setdefault(setting.name, MAPPED)
                return self._convert(setting, convert, key=key, optional=optional, is_first_read=is_first_read)
            self._draft.flag_outcomes[setting.name] = MAPPED

        if default is None:
            return None
        return trainer_default(default, spellings[0])

    def _convert(
        self, setting: Setting, convert: Converter, *, key: str | None, optional: bool, is_first_read: bool
    ) -> SourcedValue | None:
        """Return the setting's value, or report the problem and return None.

        A setting may be read several times. Its problem is reported on the first read, and again for each job `key`.
        """
        unknown = setting.unknown_part
        is_switch_with_words = convert is as_bool and bool(setting.content)
        if is_switch_with_words and unknown and unknown.unknown_reason != "placeholder":
            # In `--bf16 $EXTRA` the switch is on, and the variable may hold more flags.
            report_unknown_flags(unknown, self._draft)
            setting = replace(setting, unknown_part=None, content=[])

        try:
            value = self._require_value(setting, convert, warn_of_extra_words=is_first_read)
        except _UnusableSetting as problem:
            if key or is_first_read:
                self._report(setting, str(problem), key=key, optional=optional)
            return None
        return stated_value(value, setting.name, setting.value_location or setting.location)

    def _require_value(self, setting: Setting, convert: Converter, *, warn_of_extra_words: bool) -> ConfigValue:
        """Apply `convert`. Raises _UnusableSetting for a value that is unknown, invalid or a placeholder."""
        if setting.unknown_part:
            reason = explain_unknown(setting.unknown_part, self._draft)
            raise _UnusableSetting(f"{setting.name} is unknown: {reason}")

        try:
            value = convert(setting)
            if convert is as_path and is_placeholder(value) and not self._exists(value):
                raise _UnusableSetting(f"`{setting}` is a placeholder")
        except ValueError as error:
            raise _UnusableSetting(f"`{setting}` must be {error}") from None
        except OSError:
            raise _UnusableSetting(f"`{setting}` is not a valid path") from None

        extra_words = find_extra_words(setting, convert)
        if extra_words and warn_of_extra_words:
            message = f"`{' '.join(extra_words)}` after {setting.name} belongs to no flag, and is left out"
            self._draft.warn(message, setting.location)
        return value

    def _exists(self, path: str) -> bool:
        return (self._draft.root / path[:MAX_PATH_LENGTH]).exists()

    def _report(self, setting: Setting, problem: str, *, key: str | None, optional: bool) -> None:
        """Report a setting that gives no value: as a warning, under the job's `key`, or under its own name."""
        draft = self._draft
        location = setting.unknown_part.location if setting.unknown_part else setting.location
        if optional:
            draft.warn(f"{problem}, so it is left out", location)
        elif key:
            draft.values.pop(key, None)
            draft.add_error(key, problem, location, fix=f"--set {key}=VALUE")
        else:
            flag = normalize_name(setting.name)
            name = flag.replace("-", "_").replace(".", "_")
            draft.add_error(name, problem, location, fix=f"--set flags.{flag}=VALUE")

    def read_switch(self, names: Names, *, default: bool = False, key: str | None = None) -> SourcedValue:
        """Read a boolean flag. The result is truthy if it is on. An unusable value is reported and gives `default`."""
        switch = self.read(names, as_bool, default=default, key=key)
        if switch is None:
            return trainer_default(default)
        return switch

    def copy_to_job(self, names: Names, key: str, convert: Converter, *, default: ConfigValue = None) -> None:
        """Read a flag as `read` does, and store its value in the draft under the job's dotted `key`."""
        if key.startswith(_OPTIONAL_KEY_PREFIXES):
            entry = self.read(names, convert, default=default, optional=True)
        else:
            entry = self.read(names, convert, default=default, key=key)
        self._draft.put(key, entry)

    def copy_all_to_job(self, flags: Iterable[FlagMapping]) -> None:
        for flag in flags:
            self.copy_to_job(flag.names, flag.key, flag.convert, default=flag.default)

    def mark_no_effect(self, patterns: Names, reason: str) -> None:
        """Mark the unread settings that match `patterns` as used, and tell the user why they have no effect."""
        self._draft.mark_no_effect(self._pop_unread(patterns), reason)

    def _pop_unread(self, patterns: Names) -> list[Setting]:
        settings = []
        for pattern in to_tuple(patterns):
            for name in self.list_unread(pattern):
                settings.append(self._unread.pop(name))
        return settings

    def report_unread(self, table: UnmappedFlags) -> None:
        """Classify every setting that is still unread. Call this last.

        The first rule that matches a setting applies:

        1. A user's flag that a launcher or another file has used is skipped.
        2. A secret, a flag in `table.no_effect`, or a flag with a harmless value gets a note.
        3. A flag in `table.unsupported` is an error, with the table's reason.
        4. Any other flag is an error too, because it may change the training.
        """
        for name in self._added_by_user & self._draft.claimed_user_flags:
            self._unread.pop(name, None)

        secrets = [name for name in self._unread if is_secret(f"--{name}")]
        self.mark_no_effect(tuple(secrets), "a job holds no secret")
        for reason, patterns in table.no_effect.items():
            self.mark_no_effect(patterns, reason)

        neutral_names = [name for name in self._unread if self._has_harmless_value(name, table)]
        neutral = [self._unread.pop(name) for name in neutral_names]
        self._draft.mark_no_effect(neutral, "this value leaves the feature off")

        for reason, patterns in table.unsupported.items():
            self._refuse(patterns, reason)
        self._refuse("*", "xbackend does not know it, and it may change the training")

    def _has_harmless_value(self, name: str, table: UnmappedFlags) -> bool:
        """Return whether an unread setting has a neutral value, or turns a feature off, as `--use-foo false` does."""
        if name in table.neutral_values:
            return self.peek_text(name).lower() in to_tuple(table.neutral_values[name])

        unsupported_patterns: list[str] = []
        for patterns in table.unsupported.values():
            unsupported_patterns += to_tuple(patterns)
        is_listed = any(fnmatch.fnmatch(name, pattern) for pattern in unsupported_patterns)
        last_part = name.rpartition(".")[2]
        is_switch = is_listed or last_part.startswith(_SWITCH_PREFIXES)
        return is_switch and is_off(self._unread[name])

    def _refuse(self, patterns: Names, reason: str) -> None:
        """Report each unread setting that matches `patterns` as an unsupported flag, which is an error."""
        for setting in self._pop_unread(patterns):
            flag_value = stated_value(setting.raw_text or True, setting.name, setting.location)
            self._draft.add_unsupported_error(flag_value, reason)


class _UnusableSetting(Exception):
    """A setting gives no value. The message says why."""


def _defers_to_trainer(setting: Setting) -> bool:
    """Whether a config names a key and leaves its value to the trainer, with null or DeepSpeed's `auto`."""
    return not setting.is_command_line and setting.content in (None, "auto")

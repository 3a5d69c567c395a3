"""The flags of a command or the keys of a config. Each must be read, ignored for a reason, or refused."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from xbackend.dialects.command_line import explain_unknown, report_unknown_flags
from xbackend.dialects.draft import MAPPED, Draft, JobValue, stated, trainer_default
from xbackend.dialects.values import (
    ConfigValue,
    Converter,
    Setting,
    as_bool,
    as_path,
    is_off,
    is_placeholder,
    stray_words,
)
from xbackend.secrets import is_secret

#: A longer name is cut before it is looked up on disk, where it would raise an error.
MAX_PATH_LENGTH = 200
#: An unknown flag whose name starts like this turns something on, so it asks for nothing when it is off.
_SWITCH_PREFIXES = ("use-", "enable-", "with-", "do-")
#: These keys choose the output folder or the speed. Leaving one out does not change the training.
_OPTIONAL_KEY_PREFIXES = ("output.", "backend.", "cluster.master")


@dataclass(frozen=True)
class Flag:
    """A trainer's flag or config key that gives one of the job's keys its value."""

    #: The flag's spellings, between spaces. The first that the script uses is read.
    names: str
    key: str
    convert: Converter
    #: The trainer's own default, if the job must state it.
    default: ConfigValue = None


@dataclass(frozen=True)
class UnmappedFlags:
    """What becomes of the flags that a dialect does not read. Names stand between spaces, and may hold `*`."""

    #: Flags that change nothing here, by the reason.
    no_effect: Mapping[str, str] = field(default_factory=dict)
    #: Flags that stop the job, by the reason.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    #: By flag, the values at which it asks for nothing, where those are not the usual ones such as `false`.
    neutral_values: Mapping[str, str] = field(default_factory=dict)


def normalize_name(name: str) -> str:
    """Return the spelling by which settings are looked up: `max-steps` for `--max_steps`."""
    return name.lstrip("-").replace("_", "-").lower()


class Settings:
    """The settings of one command or file, which remembers those that have not been read yet."""

    def __init__(self, settings: Iterable[Setting], draft: Draft, *, is_trainer: bool = False) -> None:
        """The user's `--set flags.NAME` replace settings of the same name.

        The user's other flags are added if these are the trainer's own settings, and no launcher's or side file's.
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
        name = normalize_name(setting.name)
        earlier = self._all.get(name)
        if earlier and earlier.content != setting.content and not setting.unknown_part:
            message = f"`{setting}` replaces `{earlier}` of {earlier.place}: the last one counts"
            self._draft.warn(message, setting.place, fix="keep one")
        self._all[name] = setting

    def has(self, *patterns: str) -> bool:
        """Whether any setting, read or not, matches any of the patterns."""
        return any(fnmatch.filter(self._all, pattern) for pattern in patterns)

    def unread_names(self, pattern: str) -> list[str]:
        return fnmatch.filter(self._unread, pattern)

    def peek(self, name: str) -> str:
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
        names: str,
        convert: Converter,
        *,
        default: ConfigValue = None,
        key: str | None = None,
        optional: bool = False,
    ) -> JobValue | None:
        """Convert the first of the space-separated `names` that is given, or return the trainer's `default`.

        A setting that is unknown or invalid gives None, whatever the default. It makes the job's `key` unsettled,
        or without a key the flag itself. An `optional` one gets only a warning.
        """
        spellings = names.split()
        given = [name for name in spellings if name in self._all]
        if given:
            setting = self._all[given[0]]
            is_first_read = self._unread.pop(given[0], None) is not None
            if not _is_left_open(setting):
                self._draft.flag_outcomes.setdefault(setting.name, MAPPED)
                return self._convert(setting, convert, key=key, optional=optional, is_first_read=is_first_read)
            self._draft.flag_outcomes[setting.name] = MAPPED

        if default is None:
            return None
        return trainer_default(default, spellings[0])

    def _convert(
        self, setting: Setting, convert: Converter, *, key: str | None, optional: bool, is_first_read: bool
    ) -> JobValue | None:
        """Return the setting's value, or report why it has none. Only a job's key is reported at every read."""
        unknown = setting.unknown_part
        if unknown and convert is as_bool and setting.content and unknown.unknown != "placeholder":
            # In `--bf16 $EXTRA` the switch is on, and the variable may hold more flags.
            report_unknown_flags(unknown, self._draft)
            setting = replace(setting, unknown_part=None, content=[])

        try:
            value = self._require_value(setting, convert, warns_of_strays=is_first_read)
        except _UnusableSetting as problem:
            if key or is_first_read:
                self._report(setting, str(problem), key=key, optional=optional)
            return None
        return stated(value, setting.name, setting.value_place or setting.place)

    def _require_value(self, setting: Setting, convert: Converter, *, warns_of_strays: bool) -> ConfigValue:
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
            raise _UnusableSetting(f"`{setting}` is no path") from None

        strays = stray_words(setting, convert)
        if strays and warns_of_strays:
            message = f"`{' '.join(strays)}` after {setting.name} belongs to no flag, and is left out"
            self._draft.warn(message, setting.place)
        return value

    def _exists(self, path: str) -> bool:
        return (self._draft.root / path[:MAX_PATH_LENGTH]).exists()

    def _report(self, setting: Setting, problem: str, *, key: str | None, optional: bool) -> None:
        """Report a setting that gives no value: as a warning, under the job's `key`, or under its own name."""
        draft = self._draft
        place = setting.unknown_part.place if setting.unknown_part else setting.place
        if optional:
            draft.warn(f"{problem}, so it is left out", place)
        elif key:
            draft.values.pop(key, None)
            draft.mark_unsettled(key, problem, place, fix=f"--set {key}=VALUE")
        else:
            flag = normalize_name(setting.name)
            name = flag.replace("-", "_").replace(".", "_")
            draft.mark_unsettled(name, problem, place, fix=f"--set flags.{flag}=VALUE")

    def read_switch(self, names: str, *, default: bool = False, key: str | None = None) -> JobValue:
        """Read a flag that is on or off. One that cannot be read is reported, and has its default."""
        switch = self.read(names, as_bool, default=default, key=key)
        if switch is None:
            return trainer_default(default)
        return switch

    def map_flag(self, names: str, key: str, convert: Converter, *, default: ConfigValue = None) -> None:
        """Read a flag, and give its value to the job's `key`."""
        if key.startswith(_OPTIONAL_KEY_PREFIXES):
            job_value = self.read(names, convert, default=default, optional=True)
        else:
            job_value = self.read(names, convert, default=default, key=key)
        self._draft.put(key, job_value)

    def map_flags(self, flags: Iterable[Flag]) -> None:
        for flag in flags:
            self.map_flag(flag.names, flag.key, flag.convert, default=flag.default)

    def ignore(self, patterns: str, reason: str) -> None:
        """Record that the unread settings which match the space-separated patterns have no effect."""
        self._draft.mark_no_effect(self._pop_unread(patterns), reason)

    def _pop_unread(self, patterns: str) -> list[Setting]:
        settings = []
        for pattern in patterns.split():
            for name in self.unread_names(pattern):
                settings.append(self._unread.pop(name))
        return settings

    def account_for_unread(self, table: UnmappedFlags) -> None:
        """Give every unread setting its outcome. A setting that `table` does not list stops the job."""
        for name in self._added_by_user & self._draft.claimed_user_flags:
            self._unread.pop(name, None)

        secrets = [name for name in self._unread if is_secret(f"--{name}")]
        self.ignore(" ".join(secrets), "a job holds no secret")
        for reason, patterns in table.no_effect.items():
            self.ignore(patterns, reason)

        neutral_names = [name for name in self._unread if self._asks_for_nothing(name, table)]
        neutral = [self._unread.pop(name) for name in neutral_names]
        self._draft.mark_no_effect(neutral, "at this value it asks for nothing")

        for reason, patterns in table.unsupported.items():
            self._refuse(patterns, reason)
        self._refuse("*", "it is not known here, and may change the training")

    def _asks_for_nothing(self, name: str, table: UnmappedFlags) -> bool:
        """Whether a setting that would be refused has a value at which it is harmless."""
        if name in table.neutral_values:
            return self.peek(name).lower() in table.neutral_values[name].split()

        unsupported_patterns = " ".join(table.unsupported.values()).split()
        is_listed = any(fnmatch.fnmatch(name, pattern) for pattern in unsupported_patterns)
        last_part = name.rpartition(".")[2]
        is_switch = is_listed or last_part.startswith(_SWITCH_PREFIXES)
        return is_switch and is_off(self._unread[name])

    def _refuse(self, patterns: str, reason: str) -> None:
        for setting in self._pop_unread(patterns):
            asked = stated(setting.raw_text or True, setting.name, setting.place)
            self._draft.mark_unsupported(asked, reason)


class _UnusableSetting(Exception):
    """A setting gives no value. The message says why."""


def _is_left_open(setting: Setting) -> bool:
    """Whether a config names a key and leaves its value to the trainer, with null or DeepSpeed's `auto`."""
    return not setting.is_words and setting.content in (None, "auto")

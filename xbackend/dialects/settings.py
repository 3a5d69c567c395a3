"""The flags of a command or the keys of a config, each of which must be accounted for."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xbackend.dialects import values
from xbackend.dialects.draft import Draft, Known, Origin, settling_name, usual
from xbackend.dialects.shell.values import Piece, Text
from xbackend.dialects.values import Kind, Value
from xbackend.files.text import undecodable
from xbackend.secrets import is_secret, masked

#: Per flag: the job's key, its type, and the dialect's default if it has one.
Direct = Mapping[str, tuple[str, Kind] | tuple[str, Kind, Any]]
#: With one hyphen, or with a word processor's dash.
_MISTYPED, _STRAY = re.compile("(-|-?[\u2010-\u2015]+)[a-zA-Z]"), "?"
#: A flag that is not known here asks for nothing when it is off, if its name says that it turns something on.
_SWITCHES = ("use-", "enable-", "with-", "do-")
_GAPS = {
    "unset": "{} is not set",
    "output": "the value of {} is known only when the script runs",
    "placeholder": "{} is a placeholder",
    "branch": "{} depends on a condition that is decided only when the script runs",
    "fraction": "{} fails, since bash's arithmetic has no fractions",
    "invalid": "{} fails, since bash rejects its arithmetic",
}


@dataclass(frozen=True)
class Table:
    """A dialect's flags. Names are separated by spaces, and `*` stands for anything."""

    direct: Direct = field(default_factory=dict)
    #: By reason.
    no_effect: Mapping[str, str] = field(default_factory=dict)
    unsupported: Mapping[str, str] = field(default_factory=dict)
    #: The values at which an unsupported flag asks for nothing, where those are not the ones that turn it off.
    neutral: Mapping[str, str] = field(default_factory=dict)


def plain(name: str) -> str:
    return name.lstrip("-").replace("_", "-").lower()


def is_flag(word: Text) -> bool:
    written = str(word)
    return written.startswith("--") and written[2:3].isalpha()


def flags_of(words: Sequence[Text], draft: Draft) -> list[Value]:
    """Each flag with the words after it. Those that are unknown and not its first may be further flags."""
    groups: list[tuple[str, Text, list[Text]]] = []
    disputed: list[Value] = []
    for word in words:
        if is_flag(word):
            name, equals, _ = str(word).partition("=")
            groups.append((name, word, [word.after(len(name) + 1)] * bool(equals)))
        elif word.gap and word.gap.flags:
            disputed += [Value(name, [], word.gap.place, word.gap, True) for name in word.gap.flags]
        elif _MISTYPED.match(str(word)):
            groups.append((f"{_STRAY}{word}", word, []))
        elif groups and not (_is_all_unknown(word) and groups[-1][2] and _is_extra(word, groups[-1][0])):
            groups[-1][2].append(word)
        elif word.gap:
            report_extra(draft, Value.of_words("", [word], word.pieces[0].place))
        else:
            draft.say("warning", f"the word {str(word)!r} belongs to no flag, and is left out", word.pieces[0].place)
    for name, word, _ in groups:
        if name.startswith(_STRAY):
            draft.unsettle(settling_name(str(word)), f"{word} is no flag: one starts with --", word.pieces[0].place)
    return [Value.of_words(name, own, w.pieces[0].place) for name, w, own in groups if name[0] != _STRAY] + disputed


def _is_all_unknown(word: Text) -> bool:
    return all(piece.unknown or not piece.text for piece in word.pieces) and word.gap is not None


def _is_extra(word: Text, flag: str) -> bool:
    return "path" not in flag or "arg" in str(word).lower() or "opt" in str(word).lower()


def require_decoded(gap: Piece | None, encoding: str) -> None:
    """Raises InputError if what is unknown about a value is bytes that did not decode."""
    if gap and gap.unknown == "undecodable":
        raise undecodable(str(gap.place), encoding)


def why_unknown(value: Value, draft: Draft) -> str:
    """For a value that the job needs."""
    assert value.gap
    require_decoded(value.gap, draft.given.encoding)
    # A command's arguments may hold a password that nothing tells from the other words.
    named = re.sub(r"^\$\(([^\s()]+) .*", r"$(\1 ...)", value.gap.text, flags=re.DOTALL)
    return _GAPS[str(value.gap.unknown)].format(named)


def report_extra(draft: Draft, value: Value) -> None:
    assert value.gap
    if value.gap.unknown == "unset" and not draft.given.is_incomplete:
        draft.say("warning", f"{why_unknown(value, draft)}, so any flags in it are left out", value.gap.place)
    else:
        name = settling_name(masked(value.gap.text)[:40]).strip("_") or "flags"
        draft.unsettle(name, f"{why_unknown(value, draft)}, so the flags in it are unknown", value.gap.place)


class Settings:
    def __init__(self, given: Iterable[Value], draft: Draft, is_trainers: bool = False) -> None:
        """The user's flags replace those of the same name. The trainer's own settings also gain the others."""
        self._draft, self._left = draft, dict[str, Value]()
        for value in given:
            old = self._left.get(plain(value.name))
            if old and old.content != value.content and not value.gap:
                draft.say(
                    "warning", f"`{value}` replaces `{old}` of {old.place}: the last one counts", value, "keep one"
                )
            self._left[plain(value.name)] = value
        own = {name: value for name, value in draft.given.flags.items() if is_trainers or name in self._left}
        self._foreign = own.keys() - self._left.keys()
        self._left |= own
        if not is_trainers:
            draft.claimed |= own.keys()
        self._all = dict(self._left)

    def has(self, *patterns: str) -> bool:
        return any(fnmatch.filter(self._all, pattern) for pattern in patterns)

    def left(self, pattern: str) -> list[str]:
        return fnmatch.filter(self._left, pattern)

    def peek(self, name: str) -> str:
        value = self._all.get(name)
        return "" if value is None else " ".join(value.content) if value.is_typed_in else str(value.content)

    def take(self, names: str, kind: Kind, default: Any = None, key: str | None = None) -> Known | None:
        """The first of `names` that is given. If it is unknown, so is the job's `key`, whatever the default."""
        draft, value = self._draft, next((self._all[name] for name in names.split() if name in self._all), None)
        if value is None or value.content is None or (value.content == "auto" and not value.is_typed_in):
            if value:
                draft.fates[self._left.pop(plain(value.name), value).name] = "mapped"
            return None if default is None else usual(default, names.split()[0])
        is_new = self._left.pop(plain(value.name), None)
        draft.fates.setdefault(value.name, "mapped")
        if value.gap and kind is values.switch and value.content and value.gap.unknown != "placeholder":
            report_extra(draft, value)
            value = replace(value, gap=None, content=[])
        try:
            if value.gap is None:
                result = kind(value)
                if is_new and (stray := values.stray_words(value, kind)):
                    message = f"`{' '.join(stray)}` after {value.name} belongs to no flag, and is left out"
                    draft.say("warning", message, value)
                if kind is not values.path or not values.is_placeholder(result) or (draft.root / result[:200]).exists():
                    return Known(result, Origin("stated", value.name, value.written or value.place))
            problem = (
                f"{value.name} is unknown: {why_unknown(value, draft)}" if value.gap else f"`{value}` is a placeholder"
            )
        except ValueError as error:
            problem = f"`{value}` must be {error}"
        except OSError:
            problem = f"`{value}` is no path"
        if key or is_new:
            self._report(value, problem, key)
        return None

    def _report(self, value: Value, problem: str, key: str | None) -> None:
        draft, place = self._draft, value.gap.place if value.gap else value.place
        if key == "":
            draft.say("warning", f"{problem}, so it is left out", place)
        else:
            supply = f"--set {key}=VALUE" if key else f"--set flags.{plain(value.name)}=VALUE"
            draft.values.pop(key or "", None)
            draft.unsettle(key or plain(value.name).replace("-", "_").replace(".", "_"), problem, place, supply)

    def on(self, names: str, default: bool = False, key: str | None = None) -> Known:
        known = self.take(names, values.switch, default, key)
        return usual(default) if known is None else known

    def drop(self, names: str, reason: str) -> None:
        self._draft.without_effect(self._pop(names), reason)

    def _pop(self, patterns: str) -> list[Value]:
        names = dict.fromkeys(name for pattern in patterns.split() for name in fnmatch.filter(self._left, pattern))
        return [self._left.pop(name) for name in names]

    def apply(self, direct: Direct) -> None:
        for names, (key, kind, *default) in direct.items():
            # Only a choice of the output folder or of speed may be left out without changing the training.
            optional = key.startswith(("output.", "backend.", "cluster.master"))
            self._draft.put(key, self.take(names, kind, next(iter(default), None), "" if optional else key))

    def finish(self, table: Table) -> None:
        """Accounts for all that has not been taken."""
        draft = self._draft
        for name in self._foreign & draft.claimed:
            self._left.pop(name, None)
        self.drop(" ".join(name for name in self._left if is_secret(f"--{name}")), "a job holds no secret")
        for reason, names in table.no_effect.items():
            self.drop(names, reason)
        refusable = {name for names in table.unsupported.values() for word in names.split() for name in self.left(word)}

        def asks_for_nothing(name: str) -> bool:
            if name in table.neutral:
                return self.peek(name).lower() in table.neutral[name].split()
            is_switch = name in refusable or name.rpartition(".")[2].startswith(_SWITCHES)
            return is_switch and values.is_off(self._left[name])

        neutral = list(filter(asks_for_nothing, self._left))
        draft.without_effect([self._left.pop(name) for name in neutral], "at this value it asks for nothing")
        for reason, names in {**table.unsupported, "it is not known here, and may change the training": "*"}.items():
            for value in self._pop(names):
                origin = Origin("stated", value.name, value.place)
                draft.unsupported(Known(self.peek(plain(value.name)) or True, origin), reason)

"""Group the words of a shell command into flags with their values, for the script importer.

For example, `--lr 1e-4 --bf16 --betas=0.9` gives three `Setting`s.

The script is never run, so a word may have an `unknown_part`: a `Fragment` such as `$(date)` or an unset variable.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from xbackend.dialects.draft import JobDraft, to_error_key
from xbackend.dialects.shell.values import Fragment, SymbolicText
from xbackend.dialects.values import Setting
from xbackend.files.text import make_decode_error
from xbackend.secrets import mask_secrets

#: A flag that is written with one hyphen, or with a word processor's dash.
_MISTYPED_FLAG = re.compile("(-|-?[\u2010-\u2015]+)[a-zA-Z]")
#: An error about an unknown word is named after at most this many of the word's characters.
_MAX_NAME_LENGTH = 40
#: The explanation for each value of `Fragment.unknown_reason`. The fragment's text replaces the braces.
_UNKNOWN_REASONS = {
    "unset": "{} is not set",
    "output": "the value of {} is known only when the script runs",
    "placeholder": "{} is a placeholder",
    "branch": "{} depends on a condition that is decided only when the script runs",
    "fraction": "{} fails, since bash's arithmetic has no fractions",
    "invalid": "{} fails, since bash rejects its arithmetic",
}


@dataclass
class _FlagWords:
    """A flag, with the words that have followed it so far."""

    name: str
    flag_word: SymbolicText
    value_words: list[SymbolicText] = field(default_factory=list)


def is_flag(word: SymbolicText) -> bool:
    """Return whether a word starts with two hyphens and a letter."""
    text = str(word)
    return text.startswith("--") and text[2:3].isalpha()


def parse_flags(words: Sequence[SymbolicText], draft: JobDraft) -> list[Setting]:
    """Return each flag with the words that follow it, in order. Flags that are passed only conditionally come last.

    Side effects on `draft`: a word that belongs to no flag gets a warning, a mistyped flag such as `-lr` gets an error,
    and an unknown word that may contain flags is reported by `report_unknown_flags`.
    """
    groups: list[_FlagWords] = []
    conditional_flags: list[Setting] = []
    for word in words:
        unknown = word.unknown_part
        if is_flag(word):
            groups.append(_start_flag(word))
        elif unknown and unknown.flags:
            # The script passes these flags under a condition that only running it would decide.
            for name in unknown.flags:
                conditional_flags.append(
                    Setting(name, [], unknown.location, unknown_part=unknown, is_command_line=True)
                )
        elif _MISTYPED_FLAG.match(str(word)):
            groups.append(_FlagWords(str(word), word))
        elif groups and not _may_hold_more_flags(word, groups[-1]):
            groups[-1].value_words.append(word)
        elif unknown:
            report_unknown_flags(unknown, draft)
        else:
            draft.warn(f"the word {str(word)!r} belongs to no flag, and is left out", word.location)

    settings = []
    for group in groups:
        location = group.flag_word.location
        if is_flag(group.flag_word):
            settings.append(Setting.from_words(group.name, group.value_words, location))
        else:
            draft.add_error(to_error_key(group.name), f"{group.name} is not a flag: flags start with --", location)
    return settings + conditional_flags


def _start_flag(word: SymbolicText) -> _FlagWords:
    """Read `--name` or `--name=value`."""
    name, equals_sign, _ = str(word).partition("=")
    if equals_sign:
        return _FlagWords(name, word, [word.drop_prefix(len(name) + 1)])
    return _FlagWords(name, word)


def _may_hold_more_flags(word: SymbolicText, previous: _FlagWords) -> bool:
    """Whether `word` is like `$EXTRA` in `--lr 1 $EXTRA`: wholly unknown, and after a flag that has its value."""
    is_wholly_unknown = word.unknown_part is not None and not word.known_part
    if not is_wholly_unknown or not previous.value_words:
        return False

    # `--data-path a $B` may list several paths, so there only a name like `$EXTRA_ARGS` or `$OPTS` counts.
    if "path" not in previous.name:
        return True
    variable = str(word).lower()
    return "arg" in variable or "opt" in variable


def report_unknown_flags(unknown: Fragment, draft: JobDraft) -> None:
    """Report a word such as `$EXTRA_ARGS`, which may expand to flags that the importer cannot see.

    A variable that is certainly unset expands to nothing, so it gets only a warning. Any other case is an error.
    """
    reason = explain_unknown(unknown, draft)
    if unknown.unknown_reason == "unset" and not draft.context.has_missing_source:
        draft.warn(f"{reason}, so any flags in it are left out", unknown.location)
        return

    shown = mask_secrets(unknown.text)[:_MAX_NAME_LENGTH]
    name = to_error_key(shown).strip("_") or "flags"
    draft.add_error(name, f"{reason}, so the flags in it are unknown", unknown.location)


def explain_unknown(unknown: Fragment, draft: JobDraft) -> str:
    """Say why a value that the job needs is unknown. Raises InputError if its bytes did not decode."""
    require_decoded(unknown, draft.context.encoding)

    # Show `$(mysql -pabc)` as `$(mysql ...)`, because the arguments may contain a password.
    without_arguments = re.sub(r"^\$\(([^\s()]+) .*", r"$(\1 ...)", unknown.text, flags=re.DOTALL)
    return _UNKNOWN_REASONS[str(unknown.unknown_reason)].format(without_arguments)


def require_decoded(unknown: Fragment | None, encoding: str) -> None:
    """Raise InputError if the unknown part of a value is bytes that did not decode."""
    if unknown and unknown.unknown_reason == "undecodable":
        raise make_decode_error(str(unknown.location), encoding)

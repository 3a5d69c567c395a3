"""Detects and masks secrets, to keep them out of generated scripts, job files, logs and messages.

`is_secret` judges one variable or flag, and `mask_secrets` hides every secret in a text. They combine four modules:

- `names`: names that imply a secret, such as `HF_TOKEN` or `--api-key`.
- `patterns`: known formats, such as `hf_...` tokens or a password in a URL.
- `values`: values that look randomly generated.
- `assignments`: `NAME=value` and similar syntax inside a text.

Every regular expression in this package must run in linear time, since its input may be long and untrusted.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping

from xbackend.secrets.assignments import mask_assigned_secrets
from xbackend.secrets.names import SWITCH_VALUES, has_secret_name, is_plain_setting
from xbackend.secrets.patterns import (
    ACCESS_TOKEN,
    AFTER_KEYWORDS,
    CREDENTIALS,
    HIDDEN,
    IN_COMMANDS,
    IN_NOTIFICATION_URLS,
)
from xbackend.secrets.values import has_secret_value, mask_keys_in_urls

__all__ = [
    "HIDDEN",
    "UNRECORDED_NAMES",
    "has_credential",
    "is_secret",
    "long_enough",
    "masked",
    "masked_access_tokens",
    "secret_values",
    "unrecorded_values",
    "without_values",
]

#: An environment variable with the space-separated `[env]` names whose values must not be written to the run's folder.
UNRECORDED_NAMES = "XB_JOB_UNRECORDED"
#: Masking a shorter value, like `true`, would hide ordinary words too.
_MIN_MASKED_VALUE_LENGTH = 8
#: Matches a bare file name with an extension. That is never treated as a token, even if it starts like one.
_FILE_NAME = re.compile(r"[\w-]++(?:\.\w{1,12}+)++")


@functools.lru_cache(maxsize=1024)  # Every message asks about every variable of the process.
def is_secret(name: str, value: str = "") -> bool:
    """Return whether a variable or a flag is a secret, judging by both its name and its value.

    Pass a flag with its leading hyphens, as in `--api-key`. Without a `value`, only the name is judged. An on/off value
    such as `true` is never a secret.
    """
    if value.lower() in SWITCH_VALUES:
        return False
    if has_secret_name(name) and not is_plain_setting(name, value):
        return True
    if has_secret_value(name, value):
        return True
    return mask_secrets(value) != value


def has_credential(text: str) -> bool:
    """Return whether a path or a name has an access token, a login or a signed URL in it."""
    if _FILE_NAME.fullmatch(text):
        return False
    return any(pattern.search(text) for pattern in CREDENTIALS)


def mask_secrets(text: str, values: Iterable[str] = ()) -> str:
    """Return the text with `***` in place of every secret that is recognized in it, and of each of `values`."""
    text = mask_values(text, values)
    for pattern in (*AFTER_KEYWORDS, *CREDENTIALS, *IN_COMMANDS, *IN_NOTIFICATION_URLS):
        text = pattern.sub(_mask_secret_group, text)
    text = mask_keys_in_urls(text)
    return mask_assigned_secrets(text)


def mask_access_tokens(text: str) -> str:
    """Return prose with `***` in place of each token of a known form. `mask_secrets` would hide ordinary words too."""
    return ACCESS_TOKEN.sub(_mask_secret_group, text)


def _mask_secret_group(match: re.Match[str]) -> str:
    """Return the matched text with `***` in place of its group `secret`."""
    before = match.string[match.start() : match.start("secret")]
    after = match.string[match.end("secret") : match.end()]
    return before + HIDDEN + after


def mask_values(text: str, values: Iterable[str]) -> str:
    """Return the text with `***` in place of each of `values`."""
    # The longest goes first, since a shorter value may be a part of it.
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return text


def list_secret_values(variables: Mapping[str, str]) -> list[str]:
    """Return the values of the secret variables, for `mask_secrets` to find wherever a message repeats them."""
    return drop_short_values(value for name, value in variables.items() if is_secret(name, value))


def list_unrecorded_values() -> list[str]:
    """Return this process's secrets, and the values of its job's `[env]` that a run's folder must not hold."""
    names = os.environ.get(UNRECORDED_NAMES, "").split()
    job_values = [os.environ.get(name, "") for name in names]
    return list_secret_values(os.environ) + drop_short_values(job_values)


def drop_short_values(values: Iterable[str]) -> list[str]:
    """Return the values that are long enough to be searched for in a text."""
    return [value for value in values if len(value) >= _MIN_MASKED_VALUE_LENGTH]

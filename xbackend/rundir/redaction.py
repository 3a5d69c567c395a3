"""Taking secrets out of what leaves a run's folder: a report, or a tracker's copy of the job."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from xbackend.job.variables import is_platform_variable
from xbackend.secrets import HIDDEN, is_secret, long_enough, masked, secret_values

_LONGEST_LINE = 2000


def known_secrets(variables: Mapping[str, object]) -> list[str]:
    """The values to hide in any text: this process's secrets, and all of a job's `[env]` but the platforms' own."""
    values = (str(value) for name, value in variables.items() if not is_platform_variable(name, str(value)))
    return secret_values(os.environ) + long_enough(values)


def redacted_text(text: str, secrets: Iterable[str]) -> str:
    lines = masked(text, secrets).split("\n")
    return "\n".join(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…" for line in lines)


def redacted_job(tables: Mapping[str, Any], secrets: list[str]) -> dict[str, Any]:
    """An older run's folder has the values of `[env]`, which are hidden here."""
    redacted = {name: _redacted(table, secrets) for name, table in tables.items()}
    if "env" in tables:
        redacted["env"] = _redacted_variables(tables["env"])
    return redacted


def _redacted_variables(variables: object) -> object:
    if not isinstance(variables, dict):
        return HIDDEN
    return {name: value if is_platform_variable(name, str(value)) else HIDDEN for name, value in variables.items()}


def _redacted(value: object, secrets: list[str]) -> object:
    if isinstance(value, dict):
        # A key is judged as a flag is: `text_key` and `eos_token_id` are no secrets.
        return {key: HIDDEN if is_secret(f"--{key}") else _redacted(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item, secrets) for item in value]
    if isinstance(value, str):
        return redacted_text(value, secrets)
    return value

"""Remove secrets from text and jobs before they leave a run's folder, in a report or for an experiment tracker.

A job's `[env]` table has environment variables for the workers, and any of its values may be a secret. Only a
platform's own tuning variables, such as NCCL_ALGO, are known to be safe. Hidden values are replaced by `HIDDEN`.
"""

import os
from collections.abc import Iterable, Mapping

from xbackend.job.variables import is_platform_variable
from xbackend.secrets import HIDDEN, drop_short_values, is_secret, list_secret_values, mask_secrets

_MAX_LINE_CHARACTERS = 2000


def collect_secrets(variables: Mapping[str, object]) -> list[str]:
    """Return the values to hide in any text, given a job's `[env]` table.

    They are the secrets in this process's environment, and every value in the table that is long enough to be
    recognised, except those of the platforms' own variables (such as NCCL_ALGO).
    """
    job_values = []
    for name, value in variables.items():
        if not is_platform_variable(name, str(value)):
            job_values.append(str(value))
    return list_secret_values(os.environ) + drop_short_values(job_values)


def redact_text(text: str, secrets: Iterable[str]) -> str:
    """Return `text` with the secrets masked and very long lines cut short."""
    lines = []
    for line in mask_secrets(text, secrets).split("\n"):
        if len(line) > _MAX_LINE_CHARACTERS:
            line = f"{line[:_MAX_LINE_CHARACTERS]}…"
        lines.append(line)
    return "\n".join(lines)


def redact_job(tables: Mapping[str, object], secrets: list[str]) -> dict[str, object]:
    """Return a copy of a job's tables with the secrets masked.

    The values in `[env]` are hidden too, since a folder that an earlier release wrote still has them.
    """
    redacted = {name: _redact_value(table, secrets) for name, table in tables.items()}
    if "env" in tables:
        redacted["env"] = _redact_env(tables["env"])
    return redacted


def _redact_env(variables: object) -> object:
    """Return a job's `[env]` table with every value hidden, except those of the platforms' own variables."""
    if not isinstance(variables, dict):
        return HIDDEN

    redacted = dict.fromkeys(variables, HIDDEN)
    for name, value in variables.items():
        if is_platform_variable(name, str(value)):
            redacted[name] = value
    return redacted


def _redact_value(value: object, secrets: list[str]) -> object:
    """Return a job's value, of any depth, with secrets masked in its text and the values of secret keys hidden."""
    if isinstance(value, str):
        return redact_text(value, secrets)
    if isinstance(value, list):
        return [_redact_value(item, secrets) for item in value]
    if not isinstance(value, dict):
        return value

    redacted: dict[str, object] = {}
    for key, item in value.items():
        # A key is judged as a flag of that name would be, so that `text_key` and `eos_token_id` are not secrets.
        if is_secret(f"--{key}"):
            redacted[key] = HIDDEN
        else:
            redacted[key] = _redact_value(item, secrets)
    return redacted

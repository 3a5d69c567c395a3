"""Taking secrets out of what leaves a run's folder: a report, or a tracker's copy of the job."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from xbackend.secrets import is_secret, masked

_HIDDEN = "***"
#: A shorter value, like `true`, is more likely a setting than a secret.
_SHORTEST = 8
_LONGEST_LINE = 2000


def known_secrets(variables: Mapping[str, object]) -> list[str]:
    """The values of the secret ones among these variables and this process's, longest first."""
    pairs = [(name, str(value)) for name, value in (*os.environ.items(), *variables.items())]
    found = {value for name, value in pairs if len(value) >= _SHORTEST and is_secret(name)}
    return sorted(found, key=len, reverse=True)


def redacted_text(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, _HIDDEN)
    return "\n".join(masked(line) + "…" * (len(line) > _LONGEST_LINE) for line in text.split("\n"))


def redacted_job(tables: Mapping[str, Any], secrets: list[str]) -> dict[str, Any]:
    def redacted(value: Any, are_variables: bool) -> Any:
        if isinstance(value, dict):
            # Only a variable is judged as one: `text_key` and `eos_token_id` are no secrets.
            hidden = {key for key in value if is_secret(key if are_variables else f"--{key}")}
            return {key: _HIDDEN if key in hidden else redacted(x, False) for key, x in value.items()}
        if isinstance(value, list):
            return [redacted(x, False) for x in value]
        return redacted_text(value, secrets) if isinstance(value, str) else value

    return {name: redacted(table, name == "env") for name, table in tables.items()}

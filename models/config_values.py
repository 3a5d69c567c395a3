"""Validates single values of a job's `model.config`, for the model specs.

transformers and diffusers check few of these values. A wrong one would fail only when a worker builds the model, or
would silently train a different model. Each `require_*` function raises an InputError that names the key.
"""

import math
from collections.abc import Collection
from typing import TypeGuard

from xbackend.errors import InputError, suggest, suggest_negative_exponent


def is_number(value: object) -> TypeGuard[float]:
    """Return whether the value is a finite int or float. A boolean is neither."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return -math.inf < value < math.inf


def require_number(key: str, value: object) -> None:
    if not is_number(value):
        raise InputError(f"model.config.{key} is {value!r}, but must be a number.")


def require_count(key: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise InputError(f"model.config.{key} is {value!r}, but must be a whole number from 1 up.")


def require_boolean(key: str, value: object) -> None:
    """Refuse text such as "False", which Python would take for true."""
    if not isinstance(value, bool):
        raise InputError(f"model.config.{key} is {value!r}, but must be true or false, in lower case and unquoted.")


def require_dropout(key: str, value: object) -> None:
    if not is_number(value) or not 0 <= value < 1:
        raise InputError(f"model.config.{key} is {value!r}, but must be a number from 0 to below 1.")


def require_small_number(key: str, value: object) -> None:
    """Require a number from 0 to 1, such as a norm's epsilon or the standard deviation of initial weights."""
    if is_number(value) and 0 <= value <= 1:
        return
    message = f"model.config.{key} is {value!r}, but must be a number from 0 to 1."
    if is_number(value):
        message += f" {suggest_negative_exponent(value)}"
    raise InputError(message.rstrip())


def require_activation(key: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        advice = suggest(str(value), known)
        raise InputError(f"model.config.{key} is {value!r}, which is no activation that this model has. {advice}")

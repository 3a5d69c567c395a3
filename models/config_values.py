"""Validates values of a job's `model.config`, for the model specs.

transformers and diffusers check few of these values. A wrong one would fail only when a worker builds the model, or
would silently train a different model. Each `require_*` function raises an InputError that names the key.
"""

import math
from collections.abc import Collection
from typing import TypeGuard

from xbackend.errors import InputError, suggest, suggest_negative_exponent
from xbackend.spec.family import Config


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
        raise InputError(f"model.config.{key} is {value!r}, but this model has no activation of that name. {advice}")


def require_multiple(key: str, value: int, divisor_key: str, divisor: int) -> None:
    """Raise InputError unless the size `key` is a multiple of the size `divisor_key`."""
    if value % divisor:
        raise InputError(f"the model's {key}, {value}, must be a multiple of its {divisor_key}, {divisor}. Set both.")


def require_whole_numbers(config: Config, key: str, count: int) -> None:
    """Raise InputError unless the config's `key` is a list of `count` whole numbers."""
    values = config[key]
    has_right_length = isinstance(values, list) and len(values) == count
    if not has_right_length or any(type(value) is not int for value in values):
        raise InputError(f"model.config.{key} is {values!r}, but must list {count} whole numbers.")


def require_rotary_axes(config: Config) -> None:
    """Raise InputError unless `axes_dims_rope` divides a head's channels among three axes, in even numbers."""
    require_whole_numbers(config, "axes_dims_rope", 3)
    if sum(config["axes_dims_rope"]) != config["attention_head_dim"]:
        raise InputError("the model's axes_dims_rope must add up to its attention_head_dim. Set both.")
    if any(width % 2 or width < 0 for width in config["axes_dims_rope"]):
        raise InputError("each of model.config.axes_dims_rope must be even: rotary embeddings turn pairs of channels.")

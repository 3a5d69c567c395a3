"""Which variables of a job's `[env]` may be written into a run's folder."""

from collections.abc import Mapping

from xbackend.secrets import is_secret
from xbackend.spec.registry import backend_specs

#: Every platform has these variables.
_COMMON = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "GLOO_SOCKET_IFNAME")


def is_platform_variable(name: str, value: str) -> bool:
    """Return whether a platform lists the variable as its own. No rule can tell that any other holds no secret."""
    is_listed = name in _COMMON or any(name in spec.variables for spec in backend_specs())
    return is_listed and not is_secret(name, value)


def platform_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of the variables that are a platform's own, and so may be recorded."""
    return {name: value for name, value in variables.items() if is_platform_variable(name, value)}

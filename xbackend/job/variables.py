"""Decide which variables of a job's `[env]` table may be recorded in a run's folder.

Any variable might contain a secret, so this is an allowlist: only the settings that a backend declares, such as
`NCCL_DEBUG`, are recorded.
"""

from collections.abc import Mapping

from xbackend.secrets import is_secret
from xbackend.spec.registry import backend_specs

#: Every platform has these variables.
_COMMON = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "GLOO_SOCKET_IFNAME")


def is_platform_variable(name: str, value: str) -> bool:
    """Return whether the variable is a known setting of an installed backend, and does not look like a secret."""
    is_listed = name in _COMMON or any(name in spec.variables for spec in backend_specs())
    return is_listed and not is_secret(name, value)


def platform_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the subset of `variables` that may be recorded."""
    return {name: value for name, value in variables.items() if is_platform_variable(name, value)}

"""Combines the partial environments that a backend builds for its allocator, its network and its timeouts."""

from xbackend.spec.backend import Environment


def merge_environments(*environments: Environment) -> Environment:
    """Return a new environment with the variables and notes of all the given ones, in order. Later values win."""
    merged = Environment()
    for environment in environments:
        merged.variables.update(environment.variables)
        merged.unset.extend(environment.unset)
        merged.notes.extend(environment.notes)
    return merged

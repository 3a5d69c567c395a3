"""Three-valued logic, in which a condition is True, False, or None if its result is unknown."""

from collections.abc import Sequence


def negate(is_true: bool | None) -> bool | None:
    """Return the `not` of a result that may be unknown."""
    return None if is_true is None else not is_true


def logical_or(results: Sequence[bool | None]) -> bool | None:
    """Return the `or` of results that may be unknown."""
    if True in results:
        return True
    return None if None in results else False


def logical_and(results: Sequence[bool | None]) -> bool | None:
    """Return the `and` of results that may be unknown."""
    return negate(logical_or([negate(result) for result in results]))

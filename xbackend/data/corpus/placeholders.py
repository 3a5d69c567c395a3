"""The small files that iCloud, Nextcloud and DVC leave in the place of a file that has not been downloaded."""

import re
from pathlib import PurePath

_PLACEHOLDER = re.compile(r"\.(?P<hidden>.+)\.icloud|(?P<visible>.+)\.(?:dvc|nextcloud|owncloud)")


def name_stood_for(path: PurePath) -> str | None:
    """Return the name of the file that `path` is a placeholder for, or None if `path` is no placeholder."""
    match = _PLACEHOLDER.fullmatch(path.name)
    if match is None:
        return None
    return match["hidden"] or match["visible"]


def placeholder_patterns(pattern: PurePath) -> list[PurePath]:
    """Return the globs that match the placeholders of the files that the glob `pattern` matches."""
    names = [f".{pattern.name}.icloud", *(f"{pattern.name}.{ending}" for ending in ("dvc", "nextcloud", "owncloud"))]
    return [pattern.with_name(name) for name in names]

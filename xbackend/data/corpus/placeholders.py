"""Recognizes the stubs that iCloud, Nextcloud, ownCloud and DVC leave for files that have not been downloaded.

For `a.txt`, the placeholder is named like `.a.txt.icloud` or `a.txt.dvc`. Ignoring it would silently train on an
incomplete corpus, so a placeholder whose data file is missing is an error.
"""

import re
from pathlib import PurePath

from xbackend.data.corpus.corpus_file import CorpusFile
from xbackend.data.corpus.file_names import (
    DATA_EXTENSIONS,
    TOKEN_EXTENSIONS,
    describe_side_file,
    format_extension,
    has_generic_extension,
)
from xbackend.errors import InputError

#: The names of the placeholders for a file, with `{}` standing for the file's name.
_NAME_TEMPLATES = (".{}.icloud", "{}.dvc", "{}.nextcloud", "{}.owncloud")
_PLACEHOLDER = re.compile(r"\.(?P<hidden>.+)\.icloud|(?P<visible>.+)\.(?:dvc|nextcloud|owncloud)")


def parse_placeholder_name(path: PurePath) -> str | None:
    """Return the name of the file that `path` is a placeholder for, or None if `path` is an ordinary file."""
    match = _PLACEHOLDER.fullmatch(path.name)
    if match is None:
        return None
    return match["hidden"] or match["visible"]


def placeholder_patterns(pattern: PurePath) -> list[PurePath]:
    """Return the globs that match the placeholders of the files that the glob `pattern` matches."""
    return [pattern.with_name(template.format(pattern.name)) for template in _NAME_TEMPLATES]


def require_downloaded(placeholder: CorpusFile, *, any_extension_is_data: bool) -> None:
    """Raise InputError if the file that a placeholder represents is missing, and would have been read as data.

    Set `any_extension_is_data` if files with unknown extensions are read too, as for the glob `*.log`.
    """
    name = parse_placeholder_name(placeholder.path)
    assert name is not None
    target = placeholder.path.with_name(name)

    has_data_extension = format_extension(target) in (*DATA_EXTENSIONS, *TOKEN_EXTENSIONS)
    is_data = any_extension_is_data or has_data_extension or has_generic_extension(target)
    if is_data and not describe_side_file(target) and not target.exists():
        raise InputError(
            f"{placeholder.path} stands for {name}, which has not been downloaded. "
            "Download it, or delete the placeholder."
        )

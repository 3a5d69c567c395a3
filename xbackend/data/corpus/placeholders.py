"""Recognizes the stubs that iCloud, Nextcloud, ownCloud and DVC leave for files that have not been downloaded.

For `a.txt`, the placeholder is named like `.a.txt.icloud` or `a.txt.dvc`. Ignoring it would silently train on an
incomplete corpus, so `Lister` refuses a placeholder whose data file is missing.
"""

import re
from collections.abc import Sequence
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

#: The names of the placeholders for a file, whose own name takes the place of the braces.
_NAME_TEMPLATES = (".{}.icloud", "{}.dvc", "{}.nextcloud", "{}.owncloud")
_PLACEHOLDER = re.compile(r"\.(?P<hidden>.+)\.icloud|(?P<visible>.+)\.(?:dvc|nextcloud|owncloud)")


def parse_placeholder_name(path: PurePath) -> str | None:
    """Return the name of the file that `path` is a placeholder for, or None if `path` is no placeholder."""
    match = _PLACEHOLDER.fullmatch(path.name)
    if match is None:
        return None
    return match["hidden"] or match["visible"]


def placeholder_patterns(pattern: PurePath) -> list[PurePath]:
    """Return the globs that match the placeholders of the files that the glob `pattern` matches."""
    return [pattern.with_name(template.format(pattern.name)) for template in _NAME_TEMPLATES]


def leave_out_placeholders(files: Sequence[CorpusFile], *, any_extension_is_data: bool) -> None:
    """Leave out the placeholders among `files`, but raise InputError for one whose missing file would be read.

    `any_extension_is_data` says that files with unknown extensions would be read too, as for the glob `*.log`.
    """
    for file in files:
        name = parse_placeholder_name(file.path)
        if name is None:
            continue

        original = file.path.with_name(name)
        has_data_extension = format_extension(original) in (
            *DATA_EXTENSIONS,
            *TOKEN_EXTENSIONS,
        ) or has_generic_extension(original)
        would_be_read = (any_extension_is_data or has_data_extension) and not describe_side_file(original)
        if would_be_read and not original.exists():
            raise InputError(
                f"{file.path} stands for {name}, which has not been downloaded. Download it, or delete the placeholder."
            )
        file.left_out_reason = "a placeholder"

"""Stops a job that would train on fallback captions while the real ones seem to be in a file that is not read.

For example, a folder has `cat.jpg` and `cat_caption.txt` or `captions.xlsx`, and the job sets `data.default_caption`.
Without this check, the run would silently train on the default.
"""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from xbackend.data.media.caption_files import SIDECAR_EXTENSIONS
from xbackend.data.media.caption_json import CAPTION_LIKE_KEY
from xbackend.data.media.caption_text import NotACaptionError, extract_captions
from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.mentions import read_mentions
from xbackend.data.media.tables import normalize_key, parse_json, read_text
from xbackend.errors import InputError

#: Files that may hold the caption of one image or video.
_DOCUMENT_EXTENSIONS = (*SIDECAR_EXTENSIONS, ".md", ".text", ".docx")
#: Files that may hold the captions of many.
_TABLE_EXTENSIONS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".yaml", ".yml", ".txt")
#: Tables whose content is not searched. They count only if their name has a word such as `captions`.
_OPAQUE_EXTENSIONS = (".xlsx", ".xls", ".ods", ".pkl", ".pickle")

#: Matches a word such as `caption` or `tags` in a table's name or content.
_CAPTION_WORD = re.compile(rb"(?<![a-z])(?:text|captions?|prompts?|tags|cap)(?![a-z])")
#: Matches the `_caption` of `cat_caption`.
_CAPTION_SUFFIX = re.compile(r"[-_. ](?:txt|text|captions?|prompts?|tags|cap|desc(?:ription)?)$")
#: Matches the bytes that can surround a file name in a table: control characters, quotes, delimiters and slashes.
_NAME_SEPARATOR = re.compile(rb"[\x00-\x1f\"',;|/\\:]+")
#: This much of each end of a table is searched. Parquet stores its column names at the end.
_EXCERPT_BYTES = 1 << 18


def refuse_missed_captions(uncaptioned: Collection[str], unread: Iterable[Path], index: MediaIndex) -> None:
    """Raise InputError if one of the `unread` files seems to hold the caption of one of the `uncaptioned` files."""
    if not uncaptioned:
        return

    search = _CaptionSearch(uncaptioned, index)
    for source in unread:
        file = search.find_file_captioned_by(source)
        if file:
            raise InputError(
                f"{source} seems to hold the caption of {file}, but is not read. Save each caption beside its file, as "
                f"{Path(file).stem}.txt, or name a manifest in data.path. To ignore it, set data.folder_manifests = "
                "false."
            )


class _CaptionSearch:
    """Looks for the captions of some images and videos in other files."""

    def __init__(self, uncaptioned: Collection[str], index: MediaIndex) -> None:
        self._index = index
        self._uncaptioned = dict.fromkeys(uncaptioned)
        self._by_stem = {Path(file).stem.lower(): file for file in uncaptioned}
        # Names are kept as bytes, to be sought in binary tables and in text of any encoding.
        self._by_name = {os.fsencode(Path(file).name).lower(): file for file in uncaptioned}

    def find_file_captioned_by(self, source: Path) -> str | None:
        """Return an uncaptioned file whose caption seems to be in `source`, or None. `source` counts if it is:

        - A document named after the file, such as `cat_caption.txt` or `cat.md`, whose text could be a caption.
        - A JSON file named after the file, with a key such as `short_caption`.
        - A table that names the file, and has a word such as `caption` in its name or content.
        - A spreadsheet or a pickle with such a word in its name. The first uncaptioned file is then returned.
        """
        extension = source.suffix.lower()
        stem = _CAPTION_SUFFIX.sub("", source.stem.lower())
        named_file = self._by_stem.get(stem) or self._by_name.get(os.fsencode(stem))

        if named_file and extension in _DOCUMENT_EXTENSIONS:
            return named_file if _contains_caption(source) else None
        if extension == ".json" and self._index.is_sidecar(source):
            return named_file if named_file and _has_caption_key(source) else None
        if extension in _TABLE_EXTENSIONS:
            return self._find_file_in_table(source)
        if extension in _OPAQUE_EXTENSIONS and _is_named_for_captions(source):
            return next(iter(self._uncaptioned))
        return None

    def _find_file_in_table(self, table: Path) -> str | None:
        """Return an uncaptioned file that `table` names, if its name or content has a word such as `caption`."""
        if not table.is_file() or not os.access(table, os.R_OK):
            return None
        excerpt = _read_head_and_tail(table).lower()
        if not _is_named_for_captions(table) and not _CAPTION_WORD.search(excerpt):
            return None

        for mention in read_mentions(table, self._index):
            for file in map(str, mention.files):
                if file in self._uncaptioned:
                    return file

        # The table may have a layout that `read_mentions` does not know.
        for word in _NAME_SEPARATOR.split(excerpt) + excerpt.split():
            if word.strip() in self._by_name:
                return self._by_name[word.strip()]
        return None


def _is_named_for_captions(source: Path) -> bool:
    return _CAPTION_WORD.search(os.fsencode(source.stem).lower()) is not None


def _read_head_and_tail(source: Path) -> bytes:
    with source.open("rb") as stream:
        head = stream.read(_EXCERPT_BYTES)
        stream.seek(max(source.stat().st_size - _EXCERPT_BYTES, len(head)))
        return head + stream.read()


def _contains_caption(source: Path) -> bool:
    """Return whether a text file has a caption, and not something else such as detection boxes."""
    try:
        return any(extract_captions(read_text(source, "utf-8").strip()))
    except NotACaptionError:
        return False
    except InputError:
        return True  # The text is in another encoding.


def _has_caption_key(source: Path) -> bool:
    """Return whether a JSON file has a value under a key such as `short_caption`."""
    try:
        record = parse_json(source, read_text(source, "utf-8"))
    except InputError:
        return False
    if not isinstance(record, dict):
        return False

    filled_keys = [normalize_key(key) for key, value in record.items() if value]
    return any(map(CAPTION_LIKE_KEY.fullmatch, filled_keys))

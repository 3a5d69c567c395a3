"""Stops a job that would give a file the default caption while a file that is not read seems to hold its own."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from xbackend.data.media.caption_files import SIDECAR_ENDINGS
from xbackend.data.media.caption_text import CAPTION_LIKE_KEY, NoCaption, extract_captions
from xbackend.data.media.mentions import MediaIndex, read_mentions
from xbackend.data.media.tables import normalize_key, parse_json, read_text
from xbackend.errors import InputError

#: Files that may hold the caption of one image or video.
_DOCUMENT_ENDINGS = (*SIDECAR_ENDINGS, ".md", ".text", ".docx")
#: Files that may hold the captions of many.
_TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".yaml", ".yml", ".txt")
#: These tables cannot be searched, so only their names tell that they hold captions.
_OPAQUE_ENDINGS = (".xlsx", ".xls", ".ods", ".pkl", ".pickle")

_CAPTION_WORD = re.compile(rb"(?<![a-z])(?:text|captions?|prompts?|tags|cap)(?![a-z])")
_CAPTION_SUFFIX = re.compile(r"[-_. ](?:txt|text|captions?|prompts?|tags|cap|desc(?:ription)?)$")
_NAME_SEPARATOR = re.compile(rb"[\x00-\x1f\"',;|/\\:]+")
#: A table of captions names some file within its first bytes, and Parquet names its columns within its last.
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
                f"{Path(file).stem}.txt, or name a manifest in data.path. To go on without, set data.folder_manifests "
                "= false."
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
        """Return one of the images and videos whose caption `source` seems to hold, if there is any."""
        ending = source.suffix.lower()
        stem = _CAPTION_SUFFIX.sub("", source.stem.lower())
        namesake = self._by_stem.get(stem) or self._by_name.get(os.fsencode(stem))

        if namesake and ending in _DOCUMENT_ENDINGS:
            return namesake if _holds_caption(source) else None
        if ending == ".json" and self._index.is_sidecar(source):
            return namesake if namesake and _has_caption_key(source) else None
        if ending in _TABLE_ENDINGS:
            return self._find_file_in_table(source)
        if ending in _OPAQUE_ENDINGS and _is_named_for_captions(source):
            return next(iter(self._uncaptioned))
        return None

    def _find_file_in_table(self, table: Path) -> str | None:
        """Return one of the images and videos that `table` names, if it speaks of captions too."""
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


def _holds_caption(source: Path) -> bool:
    """Return whether a text file has a caption, and not something else such as detection boxes."""
    try:
        return any(extract_captions(read_text(source, "utf-8").strip()))
    except NoCaption:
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

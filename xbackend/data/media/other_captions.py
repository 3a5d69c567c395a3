"""Captions that are not in a text file beside their image or video: reading the usual ones, and noticing the rest."""

import functools
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from xbackend.data.media.caption_text import CAPTION_LIKE_KEY, NoCaption, captions_in, captions_of_record
from xbackend.data.media.formats import CAPTION_ENDINGS
from xbackend.data.media.mentions import MediaIndex, read_mentions
from xbackend.data.media.paths import PathFinder
from xbackend.data.media.rows import as_captions
from xbackend.data.media.tables import parse_json, plain, read_text
from xbackend.errors import InputError

_MEDIA_FOLDERS = ("images", "image", "imgs", "img", "videos", "video", "clips")
_CAPTION_FOLDERS = ("captions", "caption", "texts", "text", "prompts")
_OWN_ENDINGS = (*CAPTION_ENDINGS, ".tags", ".cap", ".prompt")
_DOCUMENT_ENDINGS = (*_OWN_ENDINGS, ".md", ".text", ".docx")
#: These tables cannot be searched, so only their names tell that they hold captions.
_OPAQUE_ENDINGS = (".xlsx", ".xls", ".ods", ".pkl", ".pickle")
_TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".yaml", ".yml", ".txt")
_CAPTION_KEY = re.compile(rb"(?<![a-z])(?:text|captions?|prompts?|tags|cap)(?![a-z])")
_CAPTION_AFFIX = re.compile(r"[-_. ](?:txt|text|captions?|prompts?|tags|cap|desc(?:ription)?)$")
#: A table of captions names some file within its first bytes, and Parquet its columns within its last.
_LOOKED_AT_BYTES = 1 << 18


class OtherCaptions:
    def __init__(self, paths: PathFinder, encoding: str | None, texts_read: set[str]) -> None:
        """Each file that gives a caption is added to `texts_read`."""
        self._paths = paths
        self._encoding = encoding
        self._texts_read = texts_read
        self._caption_folders = functools.cache(self._find_caption_folders)

    def of(self, file: str) -> tuple[str, ...]:
        """From `captions/cat.txt` for `images/cat.jpg`, or else from `cat.tags` or `cat.json` beside it."""
        folder = Path(file).parent
        name = os.path.basename(file)
        stems = (os.path.splitext(name)[0], name)
        names = [stem + ending for ending in (*_OWN_ENDINGS, ".json") for stem in stems]
        for place in (*self._caption_folders(folder), folder):
            for source in self._paths.files_in(place, names):
                captions = self._read(source)
                if captions:
                    self._texts_read.add(str(source))
                    return captions
        return ()

    def _read(self, source: Path) -> tuple[str, ...]:
        text = read_text(source, self._encoding)
        if source.suffix.lower() == ".json" and text.strip():
            return captions_of_record(parse_json(source, text))
        return as_captions(text)

    def _find_caption_folders(self, folder: Path) -> list[Path]:
        places = [Path(self._paths.find(folder, name)) for name in _CAPTION_FOLDERS]
        above = next((one for one in (folder, *folder.parents) if one.name.lower() in _MEDIA_FOLDERS), None)
        if above:
            below = folder.relative_to(above)
            places += [Path(self._paths.find(above.parent, name)) / below for name in _CAPTION_FOLDERS]
        return [place for place in places if os.path.isdir(place)]


def refuse_missed_captions(uncaptioned: Collection[str], unread: Iterable[Path], index: MediaIndex) -> None:
    """For files that would get a caption not their own, while one of the `unread` files seems to hold theirs."""
    by_stem = {Path(file).stem.lower(): file for file in uncaptioned}
    by_name = {os.fsencode(Path(file).name).lower(): file for file in uncaptioned}
    for source in unread if uncaptioned else ():
        ending = source.suffix.lower()
        stem = _CAPTION_AFFIX.sub("", source.stem.lower())
        file = (by_stem.get(stem) or by_name.get(os.fsencode(stem))) if ending in _DOCUMENT_ENDINGS else None
        if file and not _has_caption(source):
            continue
        if not file and ending == ".json" and index.is_sidecar(source):
            file = by_stem.get(stem) or by_name.get(os.fsencode(stem))
            if file and not _has_caption_key(source):
                continue
        elif not file and ending in _TABLE_ENDINGS:
            file = _captioned_by_table(source, by_name, index)
        elif ending in _OPAQUE_ENDINGS and _CAPTION_KEY.search(os.fsencode(source.stem).lower()):
            file = next(iter(uncaptioned))
        if file:
            raise InputError(
                f"{source} seems to hold the caption of {file}, but is not read. Save each caption beside its file, as "
                f"{Path(file).stem}.txt, or name a manifest in data.path. To go on without, set data.folder_manifests "
                "= false."
            )


def _has_caption(source: Path) -> bool:
    try:
        return any(captions_in(read_text(source, "utf-8").strip()))
    except NoCaption:
        return False
    except InputError:  # It is in another encoding.
        return True


def _has_caption_key(source: Path) -> bool:
    try:
        record = parse_json(source, read_text(source, "utf-8"))
    except InputError:
        return False
    if not isinstance(record, dict):
        return False
    return any(value and CAPTION_LIKE_KEY.fullmatch(plain(key)) for key, value in record.items())


def _captioned_by_table(source: Path, by_name: dict[bytes, str], index: MediaIndex) -> str | None:
    if not (source.is_file() and os.access(source, os.R_OK)):
        return None
    with source.open("rb") as file:
        head = file.read(_LOOKED_AT_BYTES)
        file.seek(max(source.stat().st_size - _LOOKED_AT_BYTES, len(head)))
        excerpt = (head + file.read()).lower()
    if not (_CAPTION_KEY.search(os.fsencode(source.stem).lower()) or _CAPTION_KEY.search(excerpt)):
        return None
    uncaptioned = set(by_name.values())
    for mention in read_mentions(source, index):
        for named in uncaptioned.intersection(map(str, mention.files)):
            return named
    names = re.split(rb"[\x00-\x1f\"',;|/\\:]+", excerpt) + excerpt.split()
    return next((by_name[name] for name in map(bytes.strip, names) if name in by_name), None)

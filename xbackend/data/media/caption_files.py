"""Reads captions from sidecar files, such as `cat.txt` for `cat.jpg`.

A file's captions are a tuple, in which `()` means no caption and `("",)` means a caption that is deliberately empty.
"""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.data.media.caption_encoding import get_explicit_encoding
from xbackend.data.media.caption_json import read_record_captions
from xbackend.data.media.caption_text import CAPTION_PATH
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.formats import CAPTION_EXTENSIONS
from xbackend.data.media.paths import PathResolver, without_extension
from xbackend.data.media.rows import ListingLog, MediaRow, parse_captions
from xbackend.data.media.tables import normalize_fields, parse_json, read_text
from xbackend.errors import InputError
from xbackend.job.schema import Data

#: The extensions of plain text that holds one file's caption, the less usual ones last.
SIDECAR_EXTENSIONS = (*CAPTION_EXTENSIONS, ".tags", ".cap", ".prompt")
_MEDIA_FOLDERS = ("images", "image", "imgs", "img", "videos", "video", "clips")
_CAPTION_FOLDERS = ("captions", "caption", "texts", "text", "prompts")

_SIDECARS_DISAGREE = "{} have several caption files that disagree. NAME.txt comes first: keep one"


@dataclass(frozen=True)
class JsonSidecar:
    """A JSON file that describes one image or video."""

    path: Path
    #: Its fields, by their normalised names.
    values: Mapping[str, object]


class CaptionFiles:
    """Adds captions from sidecar files to rows. Every caption file that is read is added to `log.text_files_read`."""

    def __init__(self, data: Data, paths: PathResolver, log: ListingLog) -> None:
        self._data = data
        self._paths = paths
        self._log = log
        self._caption_folders = functools.cache(self._find_caption_folders)
        self._caption_json_by_file: dict[str, Path] = {}

        self.encoding = get_explicit_encoding(data)
        #: Whether to also look in caption folders, in rarer sidecars such as `cat.tags`, and in JSON metadata.
        self.searches_other_locations = data.folder_manifests and not uses_legacy_rules(data)

    def add_captions(self, row: MediaRow) -> MediaRow:
        """Return `row` with the captions of its sidecar. For `images/cat.jpg`, the order of precedence is:

        1. `cat.txt`, `cat.jpg.txt`, `cat.caption` or `cat.jpg.caption` beside the file, even if that is blank. A
           warning is logged if several of them exist and differ.
        2. A file in a caption folder, such as `images/captions/cat.txt` or `captions/cat.txt`.
        3. A less common sidecar beside the file, such as `cat.tags` or `cat.json`.

        Steps 2 and 3 apply only with `searches_other_locations`.
        """
        sidecars = self._read_sidecars(row.file)
        if len(set(sidecars)) > 1:
            self._log.warnings.add(_SIDECARS_DISAGREE, row.file)

        if sidecars:
            return replace(row, captions=self._apply_empty_caption_policy(sidecars[0]))
        if self.searches_other_locations:
            return replace(row, captions=self._read_from_other_locations(row.file))
        return row

    def read_by_full_name(self, file: str) -> tuple[str, ...] | None:
        """Return the captions in `cat.jpg.txt` for `cat.jpg`, or None if there is no such file."""
        path = Path(file)
        sidecar = self._paths.find_first_file(path.parent, [path.name + extension for extension in CAPTION_EXTENSIONS])
        if sidecar is None:
            return None
        return self._apply_empty_caption_policy(self._read(sidecar))

    def accept_listed_captions(self, row: MediaRow, source: Path | str) -> MediaRow:
        """Keep the captions that `row` has from the table `source`, and log a warning if a sidecar contradicts them."""
        try:
            sidecars = self._read_sidecars(row.file)
            agrees = all(_matches_captions(sidecar[0], row.captions) for sidecar in sidecars if sidecar)
        except InputError:
            agrees = False  # A file that is not used need not be readable.

        if not agrees:
            warning = (
                f"{{}} have a caption in {source} and another in a file beside them. The first is used: remove the one "
                "that is out of date"
            )
            self._log.warnings.add(warning, row.file)
        return replace(row, captions=self._apply_empty_caption_policy(row.captions))

    def follow_caption_paths(self, row: MediaRow, folder: Path) -> MediaRow:
        """Replace each caption that is a path from `folder`, such as `texts/cat.txt`, by the text of that file."""
        if uses_legacy_rules(self._data):
            return row

        captions: list[str] = []
        for caption in row.captions:
            source = self._paths.resolve(folder, caption) if CAPTION_PATH.fullmatch(caption) else None
            if source and os.path.isfile(source):
                captions += self._read(Path(source))
            else:
                captions.append(caption)
        return replace(row, captions=tuple(captions))

    def read_caption_source_json(self, file: str) -> JsonSidecar | None:
        """Return the JSON file from which `add_captions` took the caption of `file`, if it did."""
        return self._read_json(self._caption_json_by_file.get(file))

    def read_json_beside(self, file: str) -> JsonSidecar | None:
        """Return `cat.json` or `cat.jpg.json` for `cat.jpg`, if that is there and holds an object."""
        return self._read_json(self._paths.find_first_file(Path(file).parent, _list_sidecar_names(file, (".json",))))

    def _read_json(self, path: Path | None) -> JsonSidecar | None:
        """Parse a JSON sidecar. Return None if `path` is None, or if the file is not a readable JSON object."""
        if path is None:
            return None
        try:
            content = parse_json(path, read_text(path, self.encoding))
        except InputError:
            return None  # A file that gives no caption need not be readable.

        if not isinstance(content, dict):
            return None
        return JsonSidecar(path, normalize_fields(content))

    def _apply_empty_caption_policy(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """Return `("",)` for a blank caption if `data.empty_captions` is "keep", and otherwise `captions`."""
        if not captions and self._data.empty_captions == "keep":
            return ("",)
        return captions

    def _read(self, source: Path) -> tuple[str, ...]:
        self._log.text_files_read.add(str(source))
        return parse_captions(read_text(source, self.encoding))

    def _read_sidecars(self, file: str) -> list[tuple[str, ...]]:
        """Return the captions of each file such as `cat.txt` beside `file`, in order of preference."""
        extensions = (".txt",) if uses_legacy_rules(self._data) else CAPTION_EXTENSIONS
        sidecars = self._paths.find_files(Path(file).parent, _list_sidecar_names(file, extensions))
        return [self._read(sidecar) for sidecar in list(sidecars)]

    def _read_from_other_locations(self, file: str) -> tuple[str, ...]:
        """Return the first non-blank captions in a caption folder, or else in a sidecar such as `cat.tags`.

        A JSON file that supplies the captions is remembered for `read_caption_source_json`.
        """
        own_folder = Path(file).parent
        names = _list_sidecar_names(file, (*SIDECAR_EXTENSIONS, ".json"))

        for folder in (*self._caption_folders(own_folder), own_folder):
            for source in self._paths.find_files(folder, names):
                text = read_text(source, self.encoding)
                is_json = source.suffix.lower() == ".json"
                if is_json and text.strip():
                    captions = read_record_captions(parse_json(source, text))
                else:
                    captions = parse_captions(text)
                if not captions:
                    continue

                self._log.text_files_read.add(str(source))
                if is_json:
                    self._caption_json_by_file[file] = source
                return captions
        return ()

    def _find_caption_folders(self, folder: Path) -> list[Path]:
        """Return the folders that may hold captions for `folder`: `images/cats/captions` and `captions/cats`, say."""
        candidates = [Path(self._paths.resolve(folder, name)) for name in _CAPTION_FOLDERS]

        for ancestor in (folder, *folder.parents):
            if ancestor.name.lower() in _MEDIA_FOLDERS:
                for name in _CAPTION_FOLDERS:
                    sibling_folder = Path(self._paths.resolve(ancestor.parent, name))
                    candidates.append(sibling_folder / folder.relative_to(ancestor))
                break

        return list(filter(os.path.isdir, candidates))


def _list_sidecar_names(file: str, extensions: Sequence[str]) -> list[str]:
    """Return `cat.txt` and `cat.jpg.txt` for `cat.jpg`, and so on for each of `extensions`."""
    name = os.path.basename(file)
    names = []
    for extension in extensions:
        names += [without_extension(name) + extension, name + extension]
    return names


def _matches_captions(text: str, captions: tuple[str, ...]) -> bool:
    """Return whether a sidecar's `text` equals one of the `captions`, or lists all of them, one per line."""
    lines = tuple(line.strip() for line in text.split("\n") if line.strip())
    return text in captions or lines == captions

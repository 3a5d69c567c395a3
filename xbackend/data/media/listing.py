"""Lists the images and videos of a job's `data.path` or `eval.path`, with their captions. No media file is opened.

A path is one of these:

- A folder. Files that no manifest in it covers take their captions from files such as `cat.txt`.
- A manifest: a CSV, JSON or Parquet table with a file and a caption in each record.
- A list: a text file with one path on each line.
- A single image or video.
"""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from xbackend.data.media.caption_files import CaptionFiles
from xbackend.data.media.caption_text import NotACaptionError, discards_fields, extract_captions
from xbackend.data.media.caption_warnings import find_caption_warning
from xbackend.data.media.file_lists import FileListReader
from xbackend.data.media.file_rules import uses_legacy_rules
from xbackend.data.media.formats import MEDIA_EXTENSIONS
from xbackend.data.media.json_sidecars import apply_json_sidecars
from xbackend.data.media.keyed_captions import strip_file_name
from xbackend.data.media.loose_files import LooseFileReader, apply_folder_names, log_other_file
from xbackend.data.media.manifests import ManifestReader, get_file_keys
from xbackend.data.media.paths import PathResolver, refuse_dangling_link
from xbackend.data.media.rows import ListingLog, MediaRow
from xbackend.data.media.split_lists import apply_split_lists
from xbackend.data.media.tables import Record, read_csv_records, read_json_records, read_parquet_records
from xbackend.data.media.walk import FolderEntry, FolderWalker
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

#: A folder that contains one of these files is read through that file. Earlier names take precedence.
_FOLDER_MANIFESTS = ("metadata.csv", "metadata.jsonl", "videos.txt", "metadata.parquet")
_CAPTION_LISTS = ("prompts.txt", "prompt.txt")
_LIST_EXTENSIONS = (".txt", ".lst", ".list", "")

_HELD_OUT = "leaving out {} held out for validation or testing. To validate on them, set eval.path"
_NOT_HELD_OUT = "eval.path leaves out {} that are not marked as held out by a manifest, a list or a folder name"
_NOT_IN_MANIFEST = "leaving out {} that their folder's manifest or list does not name"
_FIELDS_DISCARDED = (
    "{} have a caption in JSON whose other fields are treated as metadata, and are not trained on. If they belong "
    "to the caption, write them into its text"
)


@dataclass(frozen=True)
class Source:
    """One entry of `data.path`, or the value of `eval.path`."""

    #: The job key that names this path, `data.path` or `eval.path`. It decides which split is read.
    key: str
    path: Path
    #: If `path` is a list of files, these are the parallel lists of captions and of conditioning images.
    caption_list: Path | None = None
    image_list: Path | None = None
    #: Whether the job sets a repeat count for this path. A count in the folder's own name then does not apply.
    has_repeats: bool = False

    @property
    def is_for_training(self) -> bool:
        return self.key == "data.path"


class MediaLister:
    """Lists the paths of one job. Files that are left out, and warnings about the others, accumulate in `self.log`."""

    def __init__(self, data: Data, excluded_folders: set[Path], manifest_root: Path | None = None) -> None:
        """Create a lister with an empty log.

        Args:
            data: The job's data settings.
            excluded_folders: The resolved cache and output folders, which are never searched for data.
            manifest_root: The base of the relative paths in manifests and lists. None means each one's own folder.
        """
        self.log = ListingLog()
        self._data = data
        self._manifest_root = manifest_root
        self._paths = PathResolver()
        self._walker = FolderWalker(data, excluded_folders, self.log.left_out)
        self._caption_files = CaptionFiles(data, self._paths, self.log)

    def list_rows(self, source: Source) -> list[MediaRow]:
        """Return the rows of `source` that belong to its split: training for data.path, held out for eval.path.

        After the files are listed, per-file JSON such as `cat.json` and lists such as `val.txt` can mark rows as held
        out. Finally, captions are stripped of whatever a captioning tool wrote around them. A row that cannot be used
        is returned with its `skip_reason` set, while a path that cannot be read at all raises InputError.
        """
        refuse_dangling_link(source.path)
        if not source.path.exists():
            raise InputError(
                f"{source.key}: there is no {source.path}. Paths start at the job file, or a script's working folder."
            )

        entries = []
        if source.path.is_dir():
            parse_root_name = source.is_for_training and not source.has_repeats
            entries = self._walker.list_files(source.path, parse_root_name=parse_root_name)
            rows = self._read_folder(source, entries)
        else:
            rows = self._read_file(source)
        if uses_legacy_rules(self._data):
            return rows

        if self._caption_files.searches_other_locations:
            rows = apply_json_sidecars(rows, self._caption_files, self._data, self.log.warnings)
        rows = apply_split_lists(rows, source.path, entries, data=self._data, log=self.log)
        rows = self._filter_by_split(source, rows)
        rows = [self._clean_captions(row) for row in rows]

        if source.is_for_training and "folder_repeats" not in self._data.model_fields_set:
            self._refuse_ambiguous_repeats(rows, entries)
        return rows

    def _read_file(self, source: Source) -> list[MediaRow]:
        """Read a list, a manifest, or a single image or video."""
        path = source.path
        for text_file in (path, source.caption_list, source.image_list):
            if text_file:
                self.log.text_files_read.add(str(text_file))

        extension = path.suffix.lower()
        if extension in _LIST_EXTENSIONS:
            reader = FileListReader(
                path, self._data, root=self._manifest_root, paths=self._paths, caption_files=self._caption_files
            )
            return reader.read_rows(source.caption_list, source.image_list)

        _refuse_parallel_lists(source)
        encoding = self._caption_files.encoding
        if extension in (".csv", ".tsv"):
            return self._read_manifest(path, read_csv_records(path, encoding, get_file_keys(self._data)))
        if extension in (".jsonl", ".ndjson", ".json"):
            return self._read_manifest(path, read_json_records(path, encoding))
        if extension == ".parquet":
            return self._read_manifest(path, read_parquet_records(path))
        if extension in MEDIA_EXTENSIONS:
            return [self._caption_files.add_captions(MediaRow(str(path)))]
        raise InputError(
            f"{source.key}: {path} is not a folder, CSV, JSON Lines, Parquet or list. Save it as one of these."
        )

    def _read_manifest(self, path: Path, records: Iterable[Record]) -> list[MediaRow]:
        """Convert the parsed `records` of the manifest at `path` to rows."""
        reader = ManifestReader(
            path,
            self._data,
            root=self._manifest_root or path.parent,
            paths=self._paths,
            caption_files=self._caption_files,
            warnings=self.log.warnings,
        )
        return reader.read_rows(records)

    def _read_folder(self, source: Source, entries: Sequence[FolderEntry]) -> list[MediaRow]:
        """Read each subfolder that has a manifest through that manifest, and all other files one by one."""
        manifests = self._find_manifests(source.path, entries)
        if source.path not in manifests:
            _refuse_parallel_lists(source)

        entry_by_path = {os.path.normpath(entry.path): entry for entry in entries}
        manifest_rows = []
        for manifest in manifests.values():
            if manifest.is_held_out and source.is_for_training:
                continue
            for row in self._read_folder_manifest(source, manifest.path):
                entry = entry_by_path.get(os.path.normpath(row.file), manifest)
                manifest_rows.append(apply_folder_names(row, entry, data=self._data, log=self.log))

        listed = {os.path.normpath(row.file) for row in manifest_rows}
        listed |= {os.path.normpath(row.conditioning_image) for row in manifest_rows if row.conditioning_image}
        unlisted = [entry for path, entry in entry_by_path.items() if path not in listed]

        loose_files = LooseFileReader(
            source.path,
            self._select_loose_entries(source, unlisted, manifest_folders=set(manifests)),
            self._data,
            paths=self._paths,
            caption_files=self._caption_files,
            log=self.log,
        )
        return loose_files.read_rows() + manifest_rows

    def _find_manifests(self, root: Path, entries: Sequence[FolderEntry]) -> dict[Path, FolderEntry]:
        """Return each folder's manifest. A manifest also covers all subfolders, so manifests in those are ignored."""
        if not self._data.folder_manifests:
            return {}

        by_folder: dict[Path, FolderEntry] = {}
        for name in _FOLDER_MANIFESTS:
            for entry in entries:
                if entry.path.name.lower() == name:
                    by_folder.setdefault(entry.path.parent, entry)

        if uses_legacy_rules(self._data):
            has_text_manifest = root in by_folder and by_folder[root].extension != ".parquet"
            return {root: by_folder[root]} if has_text_manifest else {}

        topmost = [folder for folder in sorted(by_folder) if by_folder.keys().isdisjoint(folder.parents)]
        return {folder: by_folder[folder] for folder in topmost}

    def _read_folder_manifest(self, source: Source, manifest: Path) -> list[MediaRow]:
        """Read a manifest that was found in a folder. A `videos.txt` takes its captions from `prompts.txt`."""
        note(f"reading {manifest} in place of its folder")
        caption_list = source.caption_list
        if manifest.suffix.lower() == ".txt" and not caption_list:
            caption_list = self._paths.find_first_file(manifest.parent, _CAPTION_LISTS)
        return self._read_file(replace(source, path=manifest, caption_list=caption_list))

    def _select_loose_entries(
        self, source: Source, unlisted: Sequence[FolderEntry], manifest_folders: set[Path]
    ) -> list[FolderEntry]:
        """Return the entries that are neither held out nor below a manifest, and log the others as left out."""
        loose = []
        for entry in unlisted:
            is_media = entry.extension in MEDIA_EXTENSIONS
            if entry.is_held_out and source.is_for_training:
                self.log.left_out.add(_HELD_OUT, entry.path)
                if is_media:
                    self.log.held_out_files.append(str(entry.path))
            elif not manifest_folders or manifest_folders.isdisjoint(entry.path.parents):
                loose.append(entry)
            elif is_media:
                self.log.left_out.add(_NOT_IN_MANIFEST, entry.path)
            else:
                log_other_file(entry, self.log)
        return loose

    def _filter_by_split(self, source: Source, rows: list[MediaRow]) -> list[MediaRow]:
        """Return the training rows for data.path, or the held-out rows for eval.path, and log the others."""
        # If data.path is a file such as `test.csv`, or eval.path has only one split, the user wants all of its rows.
        has_one_split = len({row.is_held_out for row in rows}) == 1
        if has_one_split and (source.path.is_file() or not source.is_for_training):
            return rows

        kept = []
        for row in rows:
            if source.is_for_training and row.is_held_out:
                self.log.left_out.add(_HELD_OUT, row.file)
                self.log.held_out_files.append(row.file)
            elif not source.is_for_training and not row.is_held_out:
                self.log.left_out.add(_NOT_HELD_OUT, row.file)
            else:
                kept.append(row)
        return kept

    def _clean_captions(self, row: MediaRow) -> MediaRow:
        """Return `row` with tool output removed from its captions, and log a warning for each suspicious caption.

        For example, `{"caption": "a cat"}` becomes `a cat`. If a text is not a caption at all, such as an error
        message, the row is returned with a `skip_reason`.
        """
        captions: list[str] = []
        try:
            for text in row.captions:
                bare_text = strip_file_name(text, row.file)
                captions += extract_captions(bare_text)
                if discards_fields(bare_text):
                    self.log.warnings.add(_FIELDS_DISCARDED, row.file)
        except NotACaptionError as error:
            return replace(row, skip_reason=row.skip_reason or str(error))

        for caption in captions:
            warning = find_caption_warning(caption)
            if warning:
                self.log.warnings.add(warning, row.file)
        return replace(row, captions=tuple(captions))

    def _refuse_ambiguous_repeats(self, rows: Sequence[MediaRow], entries: Sequence[FolderEntry]) -> None:
        """Raise InputError if it is unclear whether a number in a folder's name is a repeat count.

        By kohya's convention, the files in `10_cats/` repeat ten times, and every folder has such a count. So if
        `101_ObjectCategories/` stands beside a plain `other/`, its number probably means something else.
        """
        repeat_folder_by_file = {str(entry.path): entry.repeat_folder for entry in entries}
        has_default = self._data.default_caption is not None

        repeated = []
        without_count = []
        for row in rows:
            gives_sample = not row.skip_reason and (row.captions or has_default)
            if not gives_sample or row.file not in repeat_folder_by_file:
                continue
            if row.repeats > 1:
                repeated.append(row)
            if repeat_folder_by_file[row.file] is None:
                without_count.append(row)

        if repeated and without_count:
            raise InputError(
                f"{repeated[0].file} would repeat {repeated[0].repeats} times by its folder's name, but "
                f"{without_count[0].file} is not in a numbered folder, so the number may not be a repeat count. "
                "Set data.folder_repeats to true if it is one, or else to false."
            )


def _refuse_parallel_lists(source: Source) -> None:
    """Raise InputError if `source` has a caption or image list. The caller knows that it is not a file list."""
    parallel_list = source.caption_list or source.image_list
    if parallel_list:
        raise InputError(f"{parallel_list} goes with a list of files, but {source.key} is {source.path}. Leave it out.")

"""From a folder, a manifest or a list to files with their captions. No media file is opened here."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from xbackend.data.media.caption_encoding import stated_encoding
from xbackend.data.media.caption_text import CAPTION_PATH, NoCaption, caption_doubt, captions_in
from xbackend.data.media.folder_names import COMPANIONS, companions
from xbackend.data.media.formats import CAPTION_ENDINGS, ENDINGS_SINCE_RULES_2, MEDIA_ENDINGS, UNREAD_ENDINGS
from xbackend.data.media.keyed_captions import (
    KOHYA_METADATA,
    KeyedLine,
    read_keyed_lines,
    read_kohya_metadata,
    split_names_and_captions,
    without_own_name,
)
from xbackend.data.media.manifests import Manifest, file_keys
from xbackend.data.media.mentions import MediaIndex
from xbackend.data.media.other_captions import OtherCaptions, refuse_missed_captions
from xbackend.data.media.paths import PathFinder
from xbackend.data.media.rows import BadRow, Captioned, Row, Tally, as_captions
from xbackend.data.media.split_lists import find_tables, read_split_lists
from xbackend.data.media.tables import (
    Record,
    csv_records,
    json_records,
    parquet_records,
    parse_json,
    read_lines,
    read_text,
)
from xbackend.data.media.walk import Found, Walker, refuse_dangling
from xbackend.errors import InputError
from xbackend.job.schema import Data
from xbackend.messages import note

_MANIFESTS = ("metadata.csv", "metadata.jsonl", "videos.txt", "metadata.parquet")

_HELD_OUT = "leaving out {} held out for validation or testing. To validate on them, set eval.path"
_FOR_TRAINING = "eval.path leaves out {} that no manifest, list or folder's name holds out"
_UNLISTED = "leaving out {} that their folder's manifest or list does not name"
_STRAY_CAPTIONS = "leaving out {} of text that no image or video is named like"
_OTHERS = "leaving out {} that are no images or videos"
_IN_BOTH_SPLITS = "{} are listed both for training and as held out, and are not trained on"
_IN_NO_SPLIT = (
    "{} are trained on, though the folder's list of training files does not name them. To train on that list alone, "
    "name it in data.path"
)
_UNREAD_TABLES = (
    "{} name images or videos of their folder, but are not read. If one holds captions or says which files to train "
    "on, name it in data.path"
)
_NAMED_BY_FOLDER = "{} have no caption, and get the words in their folder's name"


class Lister:
    def __init__(self, data: Data, ours: set[Path], folder: Path | None = None) -> None:
        """The folders in `ours` hold no data of the user's. A manifest's paths start at `folder`, or else its own."""
        self._data = data
        self._folder = folder
        self._encoding = stated_encoding(data)
        self._paths = PathFinder()
        #: Files that are no samples, and are not meant to be.
        self.left_out = Tally()
        #: Files that may not be trained as their owner thinks.
        self.doubts = Tally()
        #: The captions, lists and manifests that were read.
        self.texts_read: set[str] = set()
        #: The lists that give files to a split. They are read again for eval.path.
        self.split_lists_read: set[str] = set()
        #: The files below data.path that are left out because they are held out.
        self.held_out_files: list[str] = []
        self._walker = Walker(data, ours, self.left_out)
        self._other_captions = OtherCaptions(self._paths, self._encoding, self.texts_read)
        self._looks_elsewhere = data.folder_manifests and data.file_rules > 1

    def rows(
        self,
        key: str,
        path: Path,
        captions: Path | None = None,
        images: Path | None = None,
        *,
        has_repeats: bool = False,
    ) -> list[Row]:
        """With `has_repeats` the job says how often `path` repeats, so the number in its own name does not count."""
        refuse_dangling(path)
        if not path.exists():
            raise InputError(f"{key}: there is no {path}. Paths start at the job file, or a script's working folder.")
        is_for_training = key == "data.path"
        if path.is_dir():
            files = self._walker.files(path, counts_own_name=is_for_training and not has_repeats)
            rows = self._from_folder(key, path, files, captions, images)
            if self._data.file_rules > 1:
                rows = self._with_split_lists(path, files, rows)
        else:
            rows = self._from_file(key, path, captions, images)
        if self._data.file_rules == 1:
            return rows
        rows = self._own_split(list(map(_with_true_captions, rows)), is_for_training, is_named=path.is_file())
        for row in rows:
            for doubt in filter(None, map(caption_doubt, row.captions)):
                self.doubts.add(f"{{}} {doubt}", row.file)
        if is_for_training and "folder_repeats" not in self._data.model_fields_set and path.is_dir():
            has_default = self._data.default_caption is not None
            _refuse_stray_counts([row for row in rows if row.captions or has_default], files)
        return rows

    def _with_split_lists(self, root: Path, files: list[Found], rows: list[Row]) -> list[Row]:
        """Mark the rows that a list in the folder holds out, and report the other tables that name its files."""
        index = MediaIndex(root, (found.file for found in files))
        tables = find_tables([found for found in files if str(found.file) not in self.texts_read], index)
        if not tables:
            return rows

        lists = read_split_lists(tables, files, index)
        if self._data.folder_manifests:
            for table in lists.tables_unread:
                self.doubts.add(_UNREAD_TABLES, table)
        if not self._data.named_splits:
            return rows

        self.split_lists_read.update(map(str, lists.tables_read))
        for file in sorted(lists.held_out & lists.for_training):
            self.doubts.add(_IN_BOTH_SPLITS, file)
        listed = lists.held_out | lists.for_training
        for row in rows if lists.for_training else ():
            if not row.is_held_out and os.path.normpath(row.file) not in listed:
                self.doubts.add(_IN_NO_SPLIT, row.file)
        return [replace(row, is_held_out=True) if os.path.normpath(row.file) in lists.held_out else row for row in rows]

    def _own_split(self, rows: list[Row], is_for_training: bool, is_named: bool) -> list[Row]:
        """A manifest that the job names is taken whole, unless it has rows of both kinds."""
        kinds = {row.is_held_out for row in rows}
        if len(kinds) == 1 and (is_named or not is_for_training):
            return rows
        kept = []
        for row in rows:
            if row.is_held_out != is_for_training:
                kept.append(row)
            elif is_for_training:
                self.left_out.add(_HELD_OUT, row.file)
                self.held_out_files.append(row.file)
            else:
                self.left_out.add(_FOR_TRAINING, row.file)
        return kept

    def _from_file(self, key: str, path: Path, captions: Path | None, images: Path | None) -> list[Row]:
        ending = path.suffix.lower()
        self.texts_read |= {str(text) for text in (path, captions, images) if text}
        if ending in (".txt", ".lst", ".list", ""):
            return self._from_lists(path, captions, images)
        _refuse_lists(key, path, captions or images)
        if ending in (".csv", ".tsv"):
            records = csv_records(path, self._encoding, file_keys(self._data).__contains__)
            return list(self._from_records(path, records))
        if ending in (".jsonl", ".ndjson", ".json"):
            return list(self._from_records(path, json_records(path, self._encoding)))
        if ending == ".parquet":
            return list(self._from_records(path, parquet_records(path)))
        if ending in MEDIA_ENDINGS:
            return [self._captioned(Row(str(path)))]
        raise InputError(f"{key}: {path} is no folder, CSV, JSON Lines, Parquet or list. Save it as one of these.")

    def _from_folder(
        self, key: str, root: Path, files: list[Found], captions: Path | None, images: Path | None
    ) -> list[Row]:
        """A folder with a manifest is read through it, with all that is below."""
        manifests = _topmost_manifests(files) if self._data.folder_manifests else {}
        if self._data.file_rules == 1:
            manifests = {folder: found for folder, found in manifests.items() if folder == root and _is_text(found)}
        if root not in manifests:
            _refuse_lists(key, root, captions or images)
        by_path = {os.path.normpath(found.file): found for found in files}
        rows = []
        for manifest in manifests.values():
            if manifest.is_held_out and key == "data.path":
                continue
            for row in self._through_manifest(key, manifest.file, captions, images):
                found = by_path.get(os.path.normpath(row.file), manifest)
                rows.append(self._as_found(row, found))
        listed = {os.path.normpath(name) for row in rows for name in (row.file, row.image) if name}
        loose = []
        for found in (found for path, found in by_path.items() if path not in listed):
            if found.is_held_out and key == "data.path":
                self.left_out.add(_HELD_OUT, found.file)
                if found.file.suffix.lower() in MEDIA_ENDINGS:
                    self.held_out_files.append(str(found.file))
            elif not manifests or manifests.keys().isdisjoint(found.file.parents):
                loose.append(found)
            elif found.file.suffix.lower() in MEDIA_ENDINGS:
                self.left_out.add(_UNLISTED, found.file)
            else:
                self._count_other(found.file)
        return [*self._from_loose_files(root, loose), *rows]

    def _through_manifest(self, key: str, manifest: Path, captions: Path | None, images: Path | None) -> list[Row]:
        note(f"reading {manifest} in place of its folder")
        if manifest.suffix.lower() == ".txt":
            captions = captions or self._paths.first_in(manifest.parent, ("prompts.txt", "prompt.txt"))
        return self._from_file(key, manifest, captions, images)

    def _from_loose_files(self, root: Path, files: list[Found]) -> list[Row]:
        has_first_rules = self._data.file_rules == 1
        endings = set(MEDIA_ENDINGS).difference(ENDINGS_SINCE_RULES_2 if has_first_rules else ())
        media = {str(found.file): found for found in files if found.file.suffix.lower() in endings}
        stems = Counter(os.path.splitext(file)[0] for file in media)
        named = self._named_captions(files, known=set(map(os.path.normpath, stems)))
        with_json = {found.file.parent for found in files if found.file.name.lower() == "captions.json"}
        rows = {}
        for file in media:
            path = os.path.normpath(file)
            stem = os.path.splitext(path)[0]
            if path in named:
                rows[file] = self._compared(Row(file, named[path]), "captions.json")
            elif stem in named:
                rows[file] = self._compared(Row(file, named[stem], captioned=Captioned.BY_STEM), "captions.json")
            elif self._data.captions_json == "only" and Path(file).parent in with_json:
                rows[file] = Row(file, captioned=Captioned.NOT)
            else:
                has_namesake = stems[os.path.splitext(file)[0]] > 1
                rows[file] = self._loose_row(file, has_namesake=has_namesake and not has_first_rules)
        index = MediaIndex(root, (found.file for found in files))
        if self._looks_elsewhere:
            for file, caption in self._kohya_captions(files, index).items():
                if not rows[file].captions:
                    rows[file] = Row(file, (caption,))
        captions = {file: row.captions for file, row in rows.items() if row.captions}
        for file in [] if has_first_rules else list(companions(root, list(media), captions)):
            self.left_out.add(COMPANIONS, file)
            del rows[file]
        kept = [self._as_found(row, media[file]) for file, row in rows.items()]
        if self._looks_elsewhere:
            self._refuse_missed_captions(kept, files, index)
        for found in files:
            stem, ending = os.path.splitext(found.file)
            if ending.lower() in UNREAD_ENDINGS and stem not in stems and not has_first_rules:
                problem = f"{ending} files cannot be read. Convert it to PNG, JPEG or MP4"
                kept.append(Row(str(found.file), problem=problem))
            elif str(found.file) not in media:
                self._count_other(found.file)
        return kept

    def _loose_row(self, file: str, *, has_namesake: bool) -> Row:
        """Beside `cat.png`, the caption of `cat.jpg` is `cat.jpg.txt` before `cat.txt`."""
        path = Path(file)
        own = (
            self._paths.first_in(path.parent, (f"{path.name}{end}" for end in CAPTION_ENDINGS))
            if has_namesake
            else None
        )
        if own:
            self.texts_read.add(str(own))
            return Row(file, self._or_empty(as_captions(read_text(own, self._encoding))))
        row = self._captioned(Row(file))
        return replace(row, captioned=Captioned.BY_STEM if row.captions else Captioned.NOT)

    def _kohya_captions(self, files: list[Found], index: MediaIndex) -> dict[str, str]:
        sources = [found.file for found in files if found.file.name.lower() in KOHYA_METADATA]
        sources.sort(key=lambda source: KOHYA_METADATA.index(source.name.lower()))
        captions: dict[str, str] = {}
        for source in sources:
            own = read_kohya_metadata(source, self._encoding, index)
            if own:
                self.texts_read.add(str(source))
            captions = own | captions
        return captions

    def _refuse_missed_captions(self, rows: list[Row], files: list[Found], index: MediaIndex) -> None:
        has_default = self._data.default_caption is not None
        replaced = [row.file for row in rows if row.captioned is Captioned.NOT and (has_default or row.captions)]
        read = set(map(os.path.normpath, self.texts_read))
        unread = (found.file for found in files if os.path.normpath(found.file) not in read)
        refuse_missed_captions(replaced, unread, index)

    def _count_other(self, file: Path) -> None:
        if str(file) not in self.texts_read:
            self.left_out.add(_STRAY_CAPTIONS if file.suffix.lower() in CAPTION_ENDINGS else _OTHERS, file)

    def _as_found(self, row: Row, found: Found) -> Row:
        """With what the names of its folders say."""
        if found.is_held_out:
            row = replace(row, is_held_out=True)
        if found.concept is None:
            return row
        if not row.captions and self._data.default_caption is None:
            self.doubts.add(_NAMED_BY_FOLDER, row.file)
            row = replace(row, captions=(found.concept.words,))
        return replace(row, repeats=found.concept.repeats)

    def _named_captions(self, files: list[Found], known: set[str]) -> dict[str, tuple[str, ...]]:
        """What each `captions.json` says, by the path or the stem of a file. `known` are the files' stems."""
        named = {}
        for file in (found.file for found in files if found.file.name.lower() == "captions.json"):
            self.texts_read.add(str(file))
            content = parse_json(file, read_text(file, self._encoding))
            if not isinstance(content, dict):
                raise InputError(f'{file} must map file names to captions, like {{"a.png": ["A cat."]}}.')
            for name, value in content.items():
                path = os.path.normpath(self._paths.find(file.parent, name))
                try:
                    named[path] = as_captions(value)
                except BadRow as error:
                    raise InputError(f"{file}: for {name}, {error}.") from None
                if path not in known and not os.path.exists(path):
                    self.doubts.add(f"{{}} have a caption in {file}, but are not there", name)
        return named

    def _from_lists(self, path: Path, captions: Path | None, images: Path | None) -> list[Row]:
        files = read_lines(path, self._encoding)
        if not captions and not images and self._data.file_rules > 1:
            named = split_names_and_captions(files)
            if named:
                return [self._named_in_list(path, line) for line in named]
        beside = {other: read_lines(other, self._encoding) for other in (captions, images) if other}
        paths = [self._paths.find(path.parent, name) for _, name in files]
        keyed = None
        if captions and self._data.file_rules > 1:
            keyed = read_keyed_lines(captions, beside[captions], paths)
        for other, lines in beside.items():
            if keyed and other == captions:
                continue
            if len(lines) != len(files):
                raise InputError(
                    f"{path} lists {len(files)} files, but {other} has {len(lines)} lines that are not blank. "
                    "They are matched by position, so each needs one line per file."
                )
            if self._data.file_rules > 1:
                _refuse_stray_blank(other, [number for number, _ in lines], [number for number, _ in files])
        rows = [
            Row(
                paths[index],
                as_captions(keyed[paths[index]]) if keyed else (beside[captions][index][1],) if captions else (),
                f"{path}:{number}",
                self._paths.find(images.parent, beside[images][index][1]) if images else None,
            )
            for index, (number, _) in enumerate(files)
        ]
        if not captions:
            return [self._captioned(row) for row in rows]
        return [self._compared(self._with_paths_read(row, captions.parent), captions) for row in rows]

    def _named_in_list(self, path: Path, line: KeyedLine) -> Row:
        row = Row(self._paths.find(path.parent, line.name), as_captions(line.caption), f"{path}:{line.number}")
        return self._compared(self._with_paths_read(row, path.parent), path) if row.captions else self._captioned(row)

    def _with_paths_read(self, row: Row, folder: Path) -> Row:
        """Replace each caption that is the path of a text file, from `folder`, by the text of that file."""
        if self._data.file_rules == 1:
            return row
        captions: list[str] = []
        for caption in row.captions:
            source = self._paths.find(folder, caption) if CAPTION_PATH.fullmatch(caption) else ""
            if os.path.isfile(source):
                self.texts_read.add(source)
                captions += as_captions(read_text(Path(source), self._encoding))
            else:
                captions.append(caption)
        return replace(row, captions=tuple(captions))

    def _from_records(self, path: Path, records: Iterable[Record]) -> Iterator[Row]:
        manifest = Manifest(path, self._folder or path.parent, self._data, self._paths, self.doubts)
        for row, has_caption_column in manifest.rows(records):
            if has_caption_column:
                yield self._compared(self._with_paths_read(row, self._folder or path.parent), path)
                continue
            row = self._captioned(row)
            if self._looks_elsewhere and not row.captions and self._data.default_caption is not None:
                manifest.refuse_unread_captions(row)
            yield row

    def _captioned(self, row: Row) -> Row:
        """With the caption in the file beside it."""
        beside = self._captions_beside(row.file)
        if len(set(beside)) > 1:
            self.doubts.add("{} have several caption files that disagree. NAME.txt comes first: keep one", row.file)
        if not beside and self._looks_elsewhere:
            return replace(row, captions=self._other_captions.of(row.file))
        if not beside:
            return row
        return replace(row, captions=self._or_empty(beside[0]))

    def _or_empty(self, captions: tuple[str, ...]) -> tuple[str, ...]:
        """For a caption that is there, and may be blank."""
        if not captions and self._data.empty_captions == "keep":
            return ("",)
        return captions

    def _compared(self, row: Row, source: object) -> Row:
        """A row with captions from `source`, which win over those beside its file."""
        try:
            agrees = all(_agree(beside[0], row.captions) for beside in self._captions_beside(row.file) if beside)
        except InputError:  # A file that is not used need not be readable.
            agrees = False
        if not agrees:
            doubt = f"{{}} have a caption in {source} and another in a file beside them. The first is used"
            self.doubts.add(f"{doubt}: remove the one that is out of date", row.file)
        return replace(row, captions=self._or_empty(row.captions))

    def _captions_beside(self, file: str) -> list[tuple[str, ...]]:
        folder, name = os.path.split(file)
        endings = (".txt",) if self._data.file_rules == 1 else CAPTION_ENDINGS
        names = [f"{stem}{ending}" for ending in endings for stem in (os.path.splitext(name)[0], name)]
        texts = list(self._paths.files_in(Path(folder), names))
        self.texts_read.update(map(str, texts))
        return [as_captions(read_text(text, self._encoding)) for text in texts]


def _agree(text: str, captions: tuple[str, ...]) -> bool:
    """Whether a file's text is one of the captions, or has them all, a line each."""
    lines = tuple(filter(None, map(str.strip, text.split("\n"))))
    return text in captions or lines == captions


def _topmost_manifests(files: list[Found]) -> dict[Path, Found]:
    """By their folders."""
    manifests: dict[Path, Found] = {}
    for name in _MANIFESTS:
        for found in files:
            if found.file.name.lower() == name:
                manifests.setdefault(found.file.parent, found)
    return {folder: found for folder, found in sorted(manifests.items()) if manifests.keys().isdisjoint(folder.parents)}


def _refuse_lists(key: str, path: Path, other_list: Path | None) -> None:
    if other_list:
        raise InputError(f"{other_list} goes with a list of files, but {key} is {path}. Leave it out.")


def _is_text(manifest: Found) -> bool:
    return manifest.file.suffix.lower() != ".parquet"


def _with_true_captions(row: Row) -> Row:
    try:
        texts = [without_own_name(text, row.file) for text in row.captions]
        return replace(row, captions=tuple(caption for text in texts for caption in captions_in(text)))
    except NoCaption as error:
        return replace(row, problem=row.problem or str(error))


def _refuse_stray_blank(path: Path, numbers: list[int], numbers_of_files: list[int]) -> None:
    """`numbers` are those of the lines that are not blank. A blank one may be a gap, or stand for a file."""
    gaps = {after - before for before, after in itertools.pairwise(numbers)}
    is_evenly_spaced = numbers[:1] == [1] and len(gaps) <= 1
    if is_evenly_spaced or numbers == numbers_of_files:
        return
    blank = next(expected for expected, number in enumerate(numbers, 1) if number != expected)
    raise InputError(
        f"{path}:{blank}: this line is blank, so it is unclear which files the lines below it belong to. They are "
        "matched by position: give each file one line, and remove the blank ones."
    )


def _refuse_stray_counts(rows: list[Row], files: list[Found]) -> None:
    """kohya's trainers read no folder without a count, so beside one, a number may well mean something else."""
    concepts = {str(found.file): found.concept for found in files}
    usable = [row for row in rows if not row.problem and row.file in concepts]
    repeated = next((row for row in usable if row.repeats > 1), None)
    uncounted = next((row for row in usable if concepts[row.file] is None), None)
    if repeated and uncounted:
        raise InputError(
            f"{repeated.file} would repeat {repeated.repeats} times by its folder's name, but {uncounted.file} is in "
            "no such folder, so that number may be no count. Set data.folder_repeats to true if it is one, or else to "
            "false."
        )

"""The legacy rules for choosing and reading files, selected by `data.file_rules = 1`.

Runs whose checkpoints have format 1 were started under these rules, and a resumed run must see the same samples as
before. The rules choose files by extension alone, and never hold a file out because of its name.
`xbackend.data.sources` uses the two classes and `select_files` here in place of the current ones.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath

from xbackend.data.corpus.corpus_file import CorpusFile, train_by_default
from xbackend.data.corpus.documents import Reader
from xbackend.data.corpus.file_names import FORMAT_BY_EXTENSION, Format, describe_side_file, format_extension
from xbackend.data.corpus.listing import Lister, Listing
from xbackend.data.corpus.passages import Passage
from xbackend.data.corpus.selection import choose_validation_files, find_copies
from xbackend.data.corpus.walk import list_files_under
from xbackend.data.split_names import TRAIN
from xbackend.errors import InputError

_JSON_LINES_EXTENSIONS = (".jsonl", ".ndjson")
_TEXT_EXTENSIONS = (".txt", ".text", ".md")
_FILES_NAMED_IN_WARNING = 3


class Format1Reader(Reader):
    """A reader that treats a `.txt` file as plain text even if it contains JSON, and decodes no bytes literals."""

    def detect_format(self, path: Path) -> Format:
        if FORMAT_BY_EXTENSION.get(format_extension(path)) is Format.TEXT:
            return Format.TEXT
        return super().detect_format(path)

    def read_passages(self, path: Path, scratch: Path) -> Iterator[Passage]:
        return self.read_raw_passages(path, self.detect_format(path), scratch)

    def require_one_split(self, paths: Sequence[Path], scratch: Path) -> None:
        """Do nothing, since these rules ignore columns that assign rows to splits."""


class Format1Lister(Lister):
    """Trains on every file of a folder that has one of format 1's extensions."""

    def read_file_list(self, file: CorpusFile) -> list[CorpusFile]:
        """Return an empty list, since these rules train on a list of paths as if it were text."""
        return []

    def list_folder(self, job_key: str, entry: str, folder: Path) -> Listing:
        """List the folder's text and JSON files for training, or only its token files if it has any."""
        listing = Listing(job_key, entry, list_files_under(folder, self.skipped_folders))
        _choose_by_extension(listing.files)
        if listing.has_token_files:
            listing.keep_only_token_files()
        if not listing.included:
            raise InputError(f"{job_key}: data.file_rules = 1 reads no file of {entry}. Set data.file_rules = 2.")

        listing.leave_out_files_reached_twice()
        if job_key == "data.path":
            listing.warnings += _check_for_side_and_held_out_files(listing.included)
        return listing


def select_files(listings: Sequence[Listing], evaluation: Listing | None) -> None:
    """Choose the validation files of `eval.path`, and warn of those that `data.path` trains on too."""
    if evaluation is None:
        return
    choose_validation_files(evaluation)
    for listing in listings:
        shared = find_copies(listing.files_of_split(TRAIN), evaluation.included)
        if shared:
            listing.warnings.append(
                f"{len(shared):,} file(s) of eval.path, such as {shared[0].name}, are trained on too. "
                "To hold them out, set data.file_rules = 2"
            )


def _choose_by_extension(files: Sequence[CorpusFile]) -> None:
    """Mark each file for training or leave it out. `.json` files count only where there are no JSON Lines."""
    extensions = [*_TEXT_EXTENSIONS, *_JSON_LINES_EXTENSIONS]
    has_json_lines = any(_extension_without_gzip(file) in _JSON_LINES_EXTENSIONS for file in files)
    if not has_json_lines:
        extensions.append(".json")

    for file in files:
        is_text = _extension_without_gzip(file) in extensions and file.path.is_file()
        if is_text or file.is_token_file:
            train_by_default([file])
        else:
            file.left_out_reason = "not read under data.file_rules = 1"


def _extension_without_gzip(file: CorpusFile) -> str:
    name = file.name.name.lower().removesuffix(".gz")
    return PurePath(name).suffix


def _check_for_side_and_held_out_files(files: Sequence[CorpusFile]) -> list[str]:
    """Return a warning if `files`, which are trained on, include one such as `README.md` or `test.jsonl`."""
    suspects = [file for file in files if describe_side_file(file.name) or file.is_named_held_out]
    if not suspects:
        return []
    names = ", ".join(str(file.name) for file in suspects[:_FILES_NAMED_IN_WARNING])
    return [
        f"data.file_rules = 1 trains on {names}, which a new run leaves out. "
        "To leave out cards and held-out files, set data.file_rules = 2"
    ]

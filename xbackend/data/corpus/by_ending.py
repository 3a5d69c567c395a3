"""Choosing a folder's files by their endings alone, which is `data.file_rules = 1`."""

from collections.abc import Sequence
from pathlib import PurePath

from xbackend.data.corpus.formats import TOKEN_ENDINGS, bare_name, why_no_data
from xbackend.data.corpus.walk import Found
from xbackend.data.split_names import TRAIN, plain_split

_JSON_LINES = (".jsonl", ".ndjson")
_READ = (".txt", ".text", ".md", ".json", *_JSON_LINES)


def choose_by_ending(files: Sequence[Found]) -> None:
    """Every file that is read is trained on."""
    has_json_lines = any(_ending(file) in _JSON_LINES for file in files)
    for file in files:
        is_read = _ending(file) in _READ and not (has_json_lines and _ending(file) == ".json")
        if (is_read and file.path.is_file()) or file.path.suffix in TOKEN_ENDINGS:
            file.split = TRAIN
            file.is_unlabelled = True
        else:
            file.left_out = "not read under data.file_rules = 1"


def warnings_of_other_data(files: Sequence[Found]) -> list[str]:
    """Of the `files` that are trained on, those that plainly are no training data."""
    others = [file for file in files if why_no_data(file.name) or _is_named_held_out(file.name)]
    if not others:
        return []
    return [
        f"data.file_rules = 1 trains on {', '.join(str(file.name) for file in others[:3])}, "
        "which a new run leaves out. To leave out cards and held-out files, set data.file_rules = 2"
    ]


def _ending(file: Found) -> str:
    return PurePath(file.name.name.lower().removesuffix(".gz")).suffix


def _is_named_held_out(name: PurePath) -> bool:
    return any(plain_split(part) not in (None, TRAIN) for part in (*name.parent.parts, bare_name(name)))

"""Finds text files that contain class labels, numbers, URLs or a training log instead of prose.

Such files often sit next to the real text. Each file is judged by its first lines only.
"""

import re
from collections.abc import Sequence

from xbackend.data.corpus.corpus_file import CorpusFile, total_size
from xbackend.data.corpus.file_names import Format
from xbackend.data.corpus.previews import read_first_lines
from xbackend.data.split_names import parse_split_name

#: Non-prose files are kept if their total size exceeds both this and the size of all other files.
_MAX_NON_PROSE_BYTES = 1 << 20
#: A file with fewer lines is always treated as prose.
_MIN_LINES = 2
#: In a file of labels, each label occurs on at least this many lines on average.
_MIN_LINES_PER_LABEL = 4
_MIN_METRIC_LINES = 3

_NUMBER = re.compile(r"[-+]?(?:\d{1,20}(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?")
_URL = re.compile(r"https?://\S+")
_LABEL = re.compile(r"[\w-]{1,32}", re.ASCII)
#: A line such as `0<tab>anger`. The label may be an emoji, but not a sentence in a script that has no spaces.
_NUMBERED_LABEL = re.compile(r"(?P<number>\d{1,4})[\t ,:]+(?:[!-~\t]|[^\w\s]){1,64}")
#: Matches a logged metric with a decimal value, such as `loss 3.2` or `"lr": 0.001`.
_METRIC = re.compile(r"""(?<![a-z])(?:loss|ppl|lr|learning[_ ]rate|grad[_ ]norm)["']?[ :=]+\d*\.\d""", re.IGNORECASE)


def find_non_prose(files: Sequence[CorpusFile], encoding: str) -> dict[CorpusFile, str]:
    """Return the non-prose text files, each with a description of its content.

    The result is empty if they are all of `files`, or the bulk of a large corpus, since they are then the real data.
    """
    description_by_file = {}
    for file in files:
        if file.format_by_name is Format.TEXT:
            description = _describe_non_prose(file, read_first_lines(file.path, encoding))
            if description:
                description_by_file[file] = description
    if len(description_by_file) in (0, len(files)):
        return {}

    non_prose_size = total_size(description_by_file)
    size_of_rest = total_size(files) - non_prose_size
    if non_prose_size > max(size_of_rest, _MAX_NON_PROSE_BYTES):
        return {}
    return description_by_file


def _describe_non_prose(file: CorpusFile, lines: Sequence[str]) -> str | None:
    """Describe the file's content based on its first `lines`, or return None if they look like prose."""
    if len(lines) < _MIN_LINES:
        return None
    if all(_NUMBER.fullmatch(line) for line in lines):
        return "one number on each line, and no text"
    if all(_URL.fullmatch(line) for line in lines):
        return "one URL on each line, and no text"
    if _are_repeated_labels(lines) or _are_numbered_labels(lines):
        return "labels, and no text"
    if _is_training_log(file, lines):
        return "a training log"
    return None


def _are_repeated_labels(lines: Sequence[str]) -> bool:
    """Whether each line is one of a few words, such as `pos` and `neg`."""
    labels = set(lines)
    if len(labels) * _MIN_LINES_PER_LABEL > len(lines):
        return False
    return all(_LABEL.fullmatch(label) for label in labels)


def _are_numbered_labels(lines: Sequence[str]) -> bool:
    """Whether the lines map consecutive numbers from 0 to one word each, as in `0 anger`, `1 joy`."""
    for number, line in enumerate(lines):
        label = _NUMBERED_LABEL.fullmatch(line)
        if label is None or int(label["number"]) != number:
            return False
    return True


def _is_training_log(file: CorpusFile, lines: Sequence[str]) -> bool:
    """Whether most lines report a metric, as `loss 3.2` does. In a file that is called a log, a few are enough."""
    metric_line_count = sum(1 for line in lines if _METRIC.search(line))
    if metric_line_count < _MIN_METRIC_LINES:
        return False
    return 2 * metric_line_count > len(lines) or "log" in parse_split_name(file.stem).other_words

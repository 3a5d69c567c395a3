"""Warns when a plain text file that is trained on contains another file of the job, as a merged `all.txt` does.

A text file is a single document, so comparing whole documents cannot find this. Instead, an excerpt from the middle of
the smaller file is searched for in the larger one, byte for byte. `selection.py` runs this at every launch, so the work
is bounded, and a large corpus is only spot-checked.
"""

import mmap
from collections.abc import Sequence

from xbackend.data.corpus.corpus_file import CorpusFile, format_file_names
from xbackend.data.corpus.file_names import FORMAT_BY_EXTENSION, Format

_EXCERPT_BYTES = 256
#: An excerpt with fewer distinct bytes, such as a row of dashes, could match by chance.
_MIN_DISTINCT_BYTES = 10
#: Only this many of the largest training files are searched.
_MAX_SEARCHED_FILES = 4
#: At most this many held-out files, and this many training files, are looked for in each of those.
_MAX_EXCERPTS = 16
#: The bytes that may be scanned for one entry of `data.path`. Each search counts the whole size of the larger file.
_SEARCH_BUDGET_BYTES = 1 << 29


def check_for_contained_files(training: Sequence[CorpusFile], held_out: Sequence[CorpusFile]) -> list[str]:
    """Return warnings about the `training` files that contain a `held_out` file, or another training file."""
    training_texts = _select_plain_texts(training)
    held_out_texts = _select_plain_texts(held_out)
    containers = training_texts[:_MAX_SEARCHED_FILES]
    search = _BoundedSearch()

    # Leaked held-out text matters more than repeated text, so it gets the budget first.
    warnings = []
    for container in containers:
        leaked = search.find_contained(container, held_out_texts[:_MAX_EXCERPTS])
        if leaked:
            warnings.append(
                f"{container.name} is trained on, and seems to contain the held-out text of "
                f"{format_file_names(leaked)}. Remove that text from it, or move it out of data.path"
            )
    for container in containers:
        repeated = search.find_contained(container, training_texts[:_MAX_EXCERPTS])
        if repeated:
            warnings.append(
                f"{container.name} seems to contain {format_file_names(repeated)}, whose text is then trained on "
                "twice. Keep either the merged file or its parts in data.path"
            )
    return warnings


class _BoundedSearch:
    """Searches files for excerpts of other files, until `_SEARCH_BUDGET_BYTES` have been scanned."""

    def __init__(self) -> None:
        self._remaining_bytes = _SEARCH_BUDGET_BYTES

    def find_contained(self, container: CorpusFile, candidates: Sequence[CorpusFile]) -> list[CorpusFile]:
        """Return the `candidates` whose excerpt occurs in `container`, sorted by name."""
        container_size = container.size
        contained = []
        for candidate in candidates:
            # Files of about the same size may be copies, which are found by comparing whole documents.
            if candidate.size + _EXCERPT_BYTES > container_size:
                continue
            if container_size > self._remaining_bytes:
                break

            self._remaining_bytes -= container_size
            if _contains_excerpt(container, candidate):
                contained.append(candidate)
        return sorted(contained, key=lambda file: file.name)


def _select_plain_texts(files: Sequence[CorpusFile]) -> list[CorpusFile]:
    """Return the uncompressed text files that are long enough to take an excerpt from."""
    texts = [file for file in files if FORMAT_BY_EXTENSION.get(file.path.suffix.lower()) is Format.TEXT]
    long_texts = [file for file in texts if file.size >= _EXCERPT_BYTES]
    return sorted(long_texts, key=lambda file: file.size, reverse=True)


def _contains_excerpt(container: CorpusFile, candidate: CorpusFile) -> bool:
    """Whether the middle of `candidate` occurs in `container`."""
    try:
        with candidate.path.open("rb") as file:
            file.seek((candidate.size - _EXCERPT_BYTES) // 2)
            excerpt = file.read(_EXCERPT_BYTES)
        if len(set(excerpt)) < _MIN_DISTINCT_BYTES:
            return False

        with container.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(excerpt) >= 0
    except OSError:
        return False  # An unreadable file is reported later, when it is tokenized.

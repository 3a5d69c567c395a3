"""Reads captions that are keyed by the name of their file.

These are lines such as `b.jpg<TAB>a dog` in a list, and the JSON metadata of kohya's fine-tuning scripts.
"""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xbackend.data.media.file_index import MediaIndex
from xbackend.data.media.formats import MEDIA_EXTENSION_PATTERN, MEDIA_EXTENSIONS
from xbackend.data.media.tables import Line, parse_json, read_text
from xbackend.errors import InputError

#: The metadata files of kohya's fine-tuning scripts, from the last processing stage to the first.
KOHYA_METADATA = ("meta_lat.json", "meta_clean.json", "meta_cap_dd.json", "meta_cap.json")

#: Matches `a.jpg, a cat`, and Flickr's numbered form, `a.jpg#0<TAB>a cat`.
_NAME_THEN_CAPTION = re.compile(
    rf'"?(?P<name>[^\t|"]+?{MEDIA_EXTENSION_PATTERN})"?'  # The file name, optionally quoted.
    r"(?:#\d+)?"  # Flickr's caption number.
    r"(?:\s*[\t,;|:]|\s)"  # A delimiter or a space.
    r"(?P<text>.*)",
    re.IGNORECASE,
)
#: Matches `a cat|a.jpg`.
_CAPTION_THEN_NAME = re.compile(
    rf'(?P<text>.+)[\t,;|] ?"?(?P<name>[^\t,;|"]+{MEDIA_EXTENSION_PATTERN})"?', re.IGNORECASE
)
#: Matches `a: a cat`, where the name has no extension.
_STEM_THEN_CAPTION = re.compile(r"(?P<name>[^\t|:]+)[\t|:](?P<text>.*)")
#: Matches `{"file": "a.jpg", "text": "a cat"}`. The whole object is the text, and is unwrapped later.
_JSON_WITH_NAME = re.compile(rf'(?P<text>\{{.*"(?P<name>[^"]+{MEDIA_EXTENSION_PATTERN})".*\}})', re.IGNORECASE)
_CAPTION_COLUMN = r'"?(?:text|captions?|prompts?|comment|description)"?'
#: Matches a header of two columns, such as `image,caption`.
_HEADER = re.compile(rf'[\w "]+[\t,;|] ?{_CAPTION_COLUMN}|{_CAPTION_COLUMN}[\t,;|] ?"?\w+"?', re.IGNORECASE)
_CLASS_NUMBER = re.compile(r"-?\d+")
#: Patterns for lines with a third column. A caption's own commas and `{red|blue}` are not taken for delimiters.
_THREE_COLUMNS = (
    # a.jpg<TAB>a cat<TAB>0.9
    re.compile(r"[^\t]+\t+[^\t]+\t+\S"),
    # a.jpg|a cat|0.9
    re.compile(rf'[^|]+{MEDIA_EXTENSION_PATTERN}"? ?\|[^|{{]+\|.', re.IGNORECASE),
    # a.jpg,"a cat, asleep",0.9
    re.compile(rf'[^,;]+{MEDIA_EXTENSION_PATTERN}"?[,;]"(?:[^"]|"")*"[,;].', re.IGNORECASE),
)


@dataclass(frozen=True)
class KeyedLine:
    """A line of a list that has both a file's name and its caption."""

    number: int
    name: str
    caption: str


def split_names_and_captions(source: Path, lines: Sequence[Line]) -> list[KeyedLine] | None:
    """Split lines such as `a.jpg, a cat` into names and captions. Return None if any line is not of that form.

    A class number, as in `a.jpg 3`, gives an empty caption. A list with three columns raises InputError.
    """
    keyed_lines = []
    for number, line in _strip_header(lines):
        keyed = _NAME_THEN_CAPTION.fullmatch(line)
        if not keyed or line.lower().rstrip('"').endswith(MEDIA_EXTENSIONS):
            return None

        caption = _unquote(keyed["text"])
        if _CLASS_NUMBER.fullmatch(caption):
            caption = ""
        keyed_lines.append(KeyedLine(number, keyed["name"], caption))

    _refuse_third_column(source, lines)
    return keyed_lines


def read_keyed_lines(source: Path, lines: Sequence[Line], files: Sequence[str]) -> dict[str, list[str]] | None:
    """Match the `lines` of the caption list `source` to `files` by name, and return each file's captions.

    Return None if the list is not keyed, so that the caller matches it by position. A list is keyed if a line names one
    of the `files` with its extension, or if the lines name more than half of them without it.

    Raises InputError if a name matches several files, or if a keyed list has a line without a name or has three
    columns.
    """
    index = MediaIndex(Path(), map(Path, files))
    captions: dict[str, list[str]] = defaultdict(list)
    lines_without_name = []
    has_full_names = False

    for number, line in _strip_header(lines):
        keyed = _match_name_with_extension(line)
        has_full_name = keyed is not None
        if keyed is None:
            keyed = _STEM_THEN_CAPTION.fullmatch(line)
        if not keyed:
            lines_without_name.append(number)
            continue

        named_files = set(index.find(keyed["name"].strip(), near=source))
        if len(named_files) > 1:
            raise InputError(f"{source}:{number}: several files are named {keyed['name']}. Write the folder too.")
        for file in named_files:
            captions[str(file)].append(_unquote(keyed["text"]))
            has_full_names = has_full_names or has_full_name

    # A caption such as `cat: asleep` may begin with a file's stem by chance.
    names_most_files = len(captions) > len(set(files)) / 2
    if not has_full_names and not names_most_files:
        return None
    if lines_without_name:
        raise InputError(
            f"{source}:{lines_without_name[0]}: this line names no file, but others begin with a file's name. Begin "
            "every line with its file's name and a tab, or none of them."
        )

    _refuse_third_column(source, lines)
    return {file: captions[str(Path(file))] for file in files}


def _match_name_with_extension(line: str) -> re.Match[str] | None:
    """Match a line that has a file name such as `a.jpg` and a caption, as the groups `name` and `text`."""
    for pattern in (_JSON_WITH_NAME, _NAME_THEN_CAPTION, _CAPTION_THEN_NAME):
        match = pattern.fullmatch(line)
        if match:
            return match
    return None


def _refuse_third_column(source: Path, lines: Sequence[Line]) -> None:
    """Raise InputError if every line has more than a name and a caption, since the rest could mean anything."""
    body = _strip_header(lines)
    for layout in _THREE_COLUMNS:
        if body and all(layout.match(line.text) for line in body):
            raise InputError(
                f"{source}:{body[0].number}: the lines have more than two columns, so it is unclear which is the "
                "caption. Add a header that names the columns path and text, save the list as .csv, and name it in "
                "data.path."
            )


def _strip_header(lines: Sequence[Line]) -> Sequence[Line]:
    if lines and _HEADER.fullmatch(lines[0].text):
        return lines[1:]
    return lines


def strip_file_name(caption: str, file: str) -> str:
    """Remove the name of `file` from the start of its caption, as in `a.png, a cat`."""
    name = os.path.basename(file)
    keyed = _NAME_THEN_CAPTION.fullmatch(caption) if caption.startswith(name) else None
    if keyed and keyed["name"] == name:
        return _unquote(keyed["text"])
    return caption


def read_kohya_metadata(source: Path, encoding: str | None, index: MediaIndex) -> dict[str, str]:
    """Return the caption of each file that `source` names. As in kohya's trainers, the tags follow the caption."""
    content = parse_json(source, read_text(source, encoding))
    if not isinstance(content, dict):
        return {}

    captions = {}
    for name, entry in content.items():
        files = index.find(name, near=source)
        if len(files) != 1 or not isinstance(entry, dict):
            continue

        parts = [entry.get("caption"), entry.get("tags")]
        texts = [part.strip() for part in parts if isinstance(part, str) and part.strip()]
        if texts:
            captions[str(files[0])] = ", ".join(texts)
    return captions


def _unquote(text: str) -> str:
    """Strip a field and undo its CSV quoting: `"a cat, asleep"` becomes `a cat, asleep`."""
    text = text.strip()
    if re.fullmatch(r'"(?:[^"]|"")*"', text):
        return text[1:-1].replace('""', '"')
    return text

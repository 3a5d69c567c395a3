"""The result of listing a job's data: a row for each image or video, and a log of everything else that was there."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

_EXAMPLES_PER_LINE = 3


class BadRow(Exception):
    """One row cannot be used, though the others may. The message says why."""


class CaptionMatch(Enum):
    """How a file was matched with its caption."""

    #: A manifest or a list has the caption, or its file is named like `cat.jpg.txt`.
    BY_NAME = auto()
    #: The caption's file is named like `cat.txt`, and so fits `cat.png` as well as `cat.jpg`.
    BY_STEM = auto()
    #: The file was found in a folder, and has no caption of its own.
    NONE = auto()


class FrameSpan(NamedTuple):
    """A part of a video, in its own frames. `end` is not included, and None stands for the end of the video."""

    start: int = 0
    end: int | None = None


class TimeSpan(NamedTuple):
    """A part of a video, in seconds. An `end` of None stands for the end of the video."""

    start: float
    end: float | None


class CropBox(NamedTuple):
    """A part of a picture, in pixels."""

    left: int
    top: int
    right: int
    bottom: int


WHOLE_VIDEO = FrameSpan()


@dataclass(frozen=True, slots=True)
class Row:
    """An image or a video, with all that its folder, list or manifest says of it."""

    file: str
    #: Each caption makes a sample.
    captions: tuple[str, ...] = ()
    #: The manifest and line that name the file, as `path:line`.
    place: str | None = None
    #: The file of the first frame, where that is not the video's own.
    image: str | None = None
    span: FrameSpan = WHOLE_VIDEO
    #: Why the row cannot be used, if that is known already.
    problem: str | None = None
    #: How often the row comes in an epoch.
    repeats: int = 1
    #: Whether the row is meant for validation or testing.
    is_held_out: bool = False
    #: The part to use, where the manifest gives it in time. It becomes `span` once the file is probed.
    seconds: TimeSpan | None = None
    crop: CropBox | None = None
    caption_match: CaptionMatch = CaptionMatch.BY_NAME


class Tally:
    """Collects files under messages, so that each message is reported once, with a count and some examples."""

    def __init__(self) -> None:
        # The inner dictionaries are sets that keep their order.
        self._files_by_message: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, message: str, file: object) -> None:
        """Count `file` under `message`, a sentence with `{}` where the count and the examples go."""
        self._files_by_message[message][str(file)] = None

    def forget(self, files: set[str]) -> None:
        """Remove `files` from under every message."""
        for message, counted in self._files_by_message.items():
            self._files_by_message[message] = {file: None for file in counted if file not in files}

    def message_by_file(self) -> dict[str, str]:
        messages: dict[str, str] = {}
        for message, files in self._files_by_message.items():
            messages |= dict.fromkeys(files, message.replace("{}", "files", 1))
        return messages

    def lines(self) -> list[str]:
        """Return each message that has files, with their count and some examples filled in."""
        lines = []
        for message, files in self._files_by_message.items():
            if not files:
                continue

            examples = ", ".join(list(files)[:_EXAMPLES_PER_LINE])
            if len(files) > _EXAMPLES_PER_LINE:
                examples += ", ..."
            lines.append(message.replace("{}", f"{len(files):,} file(s) ({examples})", 1))
        return lines


@dataclass
class ListingLog:
    """What became of the files that gave no row, and what the user should know of those that did."""

    #: Files that are no samples, and are not meant to be. They are reported as notes.
    left_out: Tally = field(default_factory=Tally)
    #: Files that may not be trained as their owner thinks. They are reported as warnings.
    doubts: Tally = field(default_factory=Tally)
    #: The captions, lists and manifests that were read.
    texts_read: set[str] = field(default_factory=set)
    #: The lists that give files to a split. Unlike `texts_read`, they are read again for eval.path.
    split_lists_read: set[str] = field(default_factory=set)
    #: The images and videos of data.path that are left out because they are held out.
    held_out_files: list[str] = field(default_factory=list)


def as_captions(value: object) -> tuple[str, ...]:
    """Return the captions in a text, a list of texts or None, without the blank ones. Raises BadRow for the rest."""
    if value is None:
        return ()

    entries = value if isinstance(value, list) else [value]
    captions = []
    for entry in entries:
        if not isinstance(entry, str):
            raise BadRow(f"a caption must be text or a list of texts, not {value!r:.80}")
        caption = entry.replace("\r\n", "\n").strip()
        if caption:
            captions.append(caption)
    return tuple(captions)

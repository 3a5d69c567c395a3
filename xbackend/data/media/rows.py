"""Defines the result of listing a job's data: a `MediaRow` for each image or video, and a log of all other files."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

_EXAMPLES_PER_LINE = 3


class InvalidRowError(Exception):
    """A row has an invalid value. The message becomes that row's `skip_reason`, and the other rows are kept."""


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
class MediaRow:
    """One listed image or video with its captions and settings. A manifest may list one file in several rows."""

    file: str
    #: Each caption gives a separate training example.
    captions: tuple[str, ...] = ()
    #: The manifest and line that name the file, as `path:line`. None for a file that was found in a folder.
    location: str | None = None
    #: The conditioning image for an image-to-video model. None means the clip's own first frame.
    conditioning_image: str | None = None
    #: The part of the video to use.
    frame_span: FrameSpan = WHOLE_VIDEO
    #: Why the row cannot be used, such as "the row names no file". None if no problem is known so far.
    skip_reason: str | None = None
    #: How many times the row's samples appear in one epoch.
    repeats: int = 1
    #: Whether the row is meant for validation or testing.
    is_held_out: bool = False
    #: The part of the video to use, if the manifest gives it in seconds. Decoding converts it to `frame_span`.
    time_span: TimeSpan | None = None
    #: The part of the picture to use. None means all of it.
    crop: CropBox | None = None
    #: Whether the caption is for exactly this file, or could equally belong to a file with another extension.
    caption_match: CaptionMatch = CaptionMatch.BY_NAME


class FileMessages:
    """Groups files by message, so that each message is reported once, with a count and some examples.

    Example:
        >>> messages = FileMessages()
        >>> messages.add("leaving out {} that are hidden", ".a.png")
        >>> messages.format_lines()
        ['leaving out 1 file(s) (.a.png) that are hidden']
    """

    def __init__(self) -> None:
        # The inner dictionaries are sets that keep their order.
        self._files_by_message: dict[str, dict[str, None]] = defaultdict(dict)

    def add(self, message: str, file: object) -> None:
        """Count `file` under `message`, a sentence with `{}` where the count and the examples go."""
        self._files_by_message[message][str(file)] = None

    def remove_files(self, files: set[str]) -> None:
        """Remove `files` from under every message."""
        for message, counted in self._files_by_message.items():
            self._files_by_message[message] = {file: None for file in counted if file not in files}

    def map_files_to_messages(self) -> dict[str, str]:
        """Return each file's message, with the word "files" for `{}`. Of several messages, the newest one wins."""
        messages: dict[str, str] = {}
        for message, files in self._files_by_message.items():
            messages |= dict.fromkeys(files, message.replace("{}", "files", 1))
        return messages

    def format_lines(self) -> list[str]:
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
    """Collects the messages and the bookkeeping of one listing. All readers share one instance, and add to it."""

    #: Files that are not meant as samples, such as masks or hidden files. They are reported as notes.
    left_out: FileMessages = field(default_factory=FileMessages)
    #: Files that may be treated differently from what the user expects, such as those with conflicting captions.
    warnings: FileMessages = field(default_factory=FileMessages)
    #: The captions, lists and manifests that were read.
    text_files_read: set[str] = field(default_factory=set)
    #: The lists such as `val.txt` that assign splits. Unlike `text_files_read`, they are read again for eval.path.
    split_lists_read: set[str] = field(default_factory=set)
    #: The images and videos of data.path that are left out because they are held out.
    held_out_files: list[str] = field(default_factory=list)


def parse_captions(value: object) -> tuple[str, ...]:
    """Convert a string, a list of strings or None to stripped, non-blank captions, or raise InvalidRowError."""
    if value is None:
        return ()

    entries = value if isinstance(value, list) else [value]
    captions = []
    for entry in entries:
        if not isinstance(entry, str):
            raise InvalidRowError(f"a caption must be text or a list of texts, not {value!r:.80}")
        caption = entry.replace("\r\n", "\n").strip()
        if caption:
            captions.append(caption)
    return tuple(captions)

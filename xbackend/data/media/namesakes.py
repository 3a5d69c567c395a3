"""Sorts out files that are named alike, by what decoding found: masks, copies, thumbnails and Live Photos."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from xbackend.data.media.companions import COMPANIONS_LEFT_OUT
from xbackend.data.media.paths import without_ending
from xbackend.data.media.probe import Probe
from xbackend.data.media.rows import CaptionMatch, ListingLog, Row

_LIVE_PHOTO_STILL_ENDINGS = (".heic", ".heif", ".jpg", ".jpeg")
#: The video of a Live Photo lasts three seconds.
_LONGEST_LIVE_PHOTO_SECONDS = 4
#: In levels of 255, between the thumbnails of one picture in two formats.
_MOST_THUMBNAIL_DIFFERENCE = 4
#: What media servers and downloaders add to a video's name to name its thumbnail.
_THUMBNAIL_SUFFIX = re.compile(r"[-_. ](?:poster|cover|fanart|preview)$", re.IGNORECASE)
_END_OF_WORD = re.compile(r"[-_. ]|$")

_LIVE_PHOTOS = "leaving out {} that are the other half of a Live Photo"
_COPIES = "leaving out {} that are another file's picture in a second format"
_THUMBNAILS = "leaving out {} that are a video's thumbnail"
_STILL_OF_VIDEO = "{} share their caption with a video of the same name. Remove them if they are only its cover"


class NamesakeFilter:
    """Removes rows that only accompany another. `takes_images` says whether the job has a bucket of one frame."""

    def __init__(self, probes: Mapping[str, Probe], log: ListingLog, *, takes_images: bool) -> None:
        self._probes = probes
        self._log = log
        self._takes_images = takes_images

    def filter_rows(self, rows: Sequence[Row]) -> list[Row]:
        """Return `rows` without those that are no samples, and with a problem where a caption may be another's."""
        usable = {row.file: row for row in rows if not row.problem and not self._probes[row.file].problem}

        # Each file that is left out, with the message that reports it.
        left_out = dict.fromkeys(self._find_masks(usable), COMPANIONS_LEFT_OUT)
        left_out |= dict.fromkeys(self._find_thumbnails(usable), _THUMBNAILS)

        files_by_stem = defaultdict(list)
        for file, row in usable.items():
            if row.caption_match is not CaptionMatch.BY_NAME and file not in left_out:
                files_by_stem[without_ending(file)].append(file)

        problems: dict[str, str] = {}
        for namesakes in files_by_stem.values():
            if len(namesakes) == 1:
                continue
            left_out |= self._find_duplicates(namesakes)

            remaining = [file for file in namesakes if file not in left_out]
            sharing = [file for file in remaining if usable[file].caption_match is CaptionMatch.BY_STEM]
            problems |= self._judge_shared_caption(sharing)

        for file, message in left_out.items():
            self._log.left_out.add(message, file)

        kept = []
        for row in rows:
            if row.file in problems:
                kept.append(replace(row, problem=problems[row.file]))
            elif row.file not in left_out:
                kept.append(row)
        return kept

    def _find_masks(self, rows: Mapping[str, Row]) -> Iterator[str]:
        """Yield uncaptioned images of a few plain colours that have a picture's size, and a name that begins as its."""
        pictures = set()
        for file in rows:
            probe = self._probes[file]
            if not probe.is_flat:
                pictures.add((Path(file).stem.lower(), probe.width, probe.height))

        for file, row in rows.items():
            probe = self._probes[file]
            if not probe.is_flat or row.caption_match is not CaptionMatch.NONE:
                continue

            stem = Path(file).stem.lower()
            beginnings = [stem[: end.start()] for end in _END_OF_WORD.finditer(stem)]
            if any((beginning, probe.width, probe.height) in pictures for beginning in beginnings):
                yield file

    def _find_thumbnails(self, rows: Mapping[str, Row]) -> Iterator[str]:
        """Yield the images that are named after a video, and are no samples of their own."""
        video_by_name = {}
        for file in rows:
            if self._probes[file].is_video:
                video_by_name[file] = file
                video_by_name[without_ending(file)] = file

        for file, row in rows.items():
            if self._probes[file].is_video or row.caption_match is CaptionMatch.BY_NAME:
                continue

            stem = without_ending(file)
            video = video_by_name.get(stem) or video_by_name.get(_THUMBNAIL_SUFFIX.sub("", stem))
            if video and self._is_thumbnail(row, video):
                yield file

    def _is_thumbnail(self, image: Row, video: str) -> bool:
        stem = without_ending(image.file)
        if stem != without_ending(video):
            return image.caption_match is CaptionMatch.NONE
        if self._takes_images:
            # An image of the video's own name could be a sample, unless yt-dlp has left its mark.
            return os.path.exists(f"{stem}.info.json")
        return not self._may_be_live_photo(video)

    def _may_be_live_photo(self, video: str) -> bool:
        return video.lower().endswith(".mov") and self._probes[video].seconds <= _LONGEST_LIVE_PHOTO_SECONDS

    def _find_duplicates(self, namesakes: list[str]) -> dict[str, str]:
        """Return those of `namesakes` that show what another one does, each with the message that reports it."""
        stills = [file for file in namesakes if not self._probes[file].is_video]
        # The largest copy is kept, as it is likely to have lost the least.
        stills.sort(key=lambda file: (-self._probes[file].width, -os.path.getsize(file)))

        duplicates = {}
        for index, file in enumerate(stills):
            if any(self._look_alike(file, larger) for larger in stills[:index]):
                duplicates[file] = _COPIES

        photos = [file for file in stills if file.lower().endswith(_LIVE_PHOTO_STILL_ENDINGS)]
        movies = [file for file in namesakes if file.lower().endswith(".mov")]
        if photos and movies and self._may_be_live_photo(movies[0]):
            other_half = movies if self._takes_images else photos
            duplicates |= dict.fromkeys(other_half, _LIVE_PHOTOS)
        return duplicates

    def _look_alike(self, file: str, other_file: str) -> bool:
        difference = self._probes[file].thumbnail_levels() - self._probes[other_file].thumbnail_levels()
        return bool(np.abs(difference).max() <= _MOST_THUMBNAIL_DIFFERENCE)

    def _judge_shared_caption(self, files: list[str]) -> dict[str, str]:
        """Return a problem for each of `files`, which share a caption, if several are images or several are videos."""
        videos = [file for file in files if self._probes[file].is_video]
        stills = [file for file in files if file not in videos]
        if videos and self._takes_images:
            for file in stills:
                self._log.doubts.add(_STILL_OF_VIDEO, file)

        problems: dict[str, str] = {}
        for rivals in (stills, videos):
            if len(rivals) > 1:
                names = [os.path.basename(file) for file in rivals]
                problem = f"one caption is named for {' and '.join(names)}. Give each its own, such as {names[0]}.txt"
                problems |= dict.fromkeys(rivals, problem)
        return problems

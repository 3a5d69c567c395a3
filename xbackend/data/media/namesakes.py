"""Files of a folder that are named alike, told apart by what decoding found: masks, copies and Live Photos."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from xbackend.data.media.decode import Probe
from xbackend.data.media.folder_names import COMPANIONS
from xbackend.data.media.rows import Captioned, Row, Tally

_LIVE_PHOTO_STILLS = (".heic", ".heif", ".jpg", ".jpeg")
#: One lasts three seconds.
_LIVE_PHOTO_SECONDS = 4
#: In levels of 255, between the thumbnails of one picture in two formats.
_MOST_DIFFERENCE = 4

_LIVE_PHOTOS = "leaving out {} that are the other half of a Live Photo"
_COPIES = "leaving out {} that are another file's picture in a second format"
_THUMBNAILS = "leaving out {} that are a video's thumbnail"
#: What media servers and downloaders add to a video's name to name its thumbnail.
_THUMBNAIL_SUFFIX = re.compile(r"[-_. ](?:poster|cover|fanart|preview)$", re.IGNORECASE)
_STILL_OF_VIDEO = "{} share their caption with a video of the same name. Remove them if they are only its cover"


class Namesakes:
    def __init__(self, probes: Mapping[str, Probe], left_out: Tally, doubts: Tally, *, takes_images: bool) -> None:
        self._probes = probes
        self._left_out = left_out
        self._doubts = doubts
        self._takes_images = takes_images

    def sorted_out(self, rows: Sequence[Row]) -> list[Row]:
        """Without the files that are no samples, and with a problem for those whose caption may be another's."""
        usable = {row.file: row for row in rows if not row.problem and not self._probes[row.file].problem}
        others = dict.fromkeys(self._masks(usable), COMPANIONS)
        others |= dict.fromkeys(self._thumbnails(usable), _THUMBNAILS)
        by_stem: dict[str, list[str]] = defaultdict(list)
        for file, row in usable.items():
            if row.captioned is not Captioned.BY_NAME and file not in others:
                by_stem[os.path.splitext(file)[0]].append(file)
        problems: dict[str, str] = {}
        for files in (files for files in by_stem.values() if len(files) > 1):
            others |= self._doubles(files)
            sharing = [file for file in files if file not in others and usable[file].captioned is Captioned.BY_STEM]
            problems |= self._shared_captions(sharing)
        for file, kind in others.items():
            self._left_out.add(kind, file)
        kept = (row for row in rows if row.file not in others)
        return [replace(row, problem=problems[row.file]) if row.file in problems else row for row in kept]

    def _masks(self, rows: Mapping[str, Row]) -> Iterator[str]:
        """Uncaptioned images of a few plain colours, with the size of a picture and a name that begins like its."""
        pictures = set()
        for file in rows:
            found = self._probes[file]
            if not found.is_flat:
                pictures.add((_stem(file), found.width, found.height))
        for file, row in rows.items():
            found = self._probes[file]
            if found.is_flat and row.captioned is Captioned.NOT:
                stem = _stem(file)
                beginnings = [stem[: mark.start()] for mark in re.finditer(r"[-_. ]|$", stem)]
                if any((beginning, found.width, found.height) in pictures for beginning in beginnings):
                    yield file

    def _thumbnails(self, rows: Mapping[str, Row]) -> Iterator[str]:
        """Yield the images that are named after a video, and are no samples of their own."""
        videos = [file for file in rows if self._probes[file].seconds]
        video_by_name = {name: file for file in videos for name in (file, os.path.splitext(file)[0])}
        for file, row in rows.items():
            if self._probes[file].seconds or row.captioned is Captioned.BY_NAME:
                continue
            stem = os.path.splitext(file)[0]
            video = video_by_name.get(stem) or video_by_name.get(_THUMBNAIL_SUFFIX.sub("", stem))
            if not video:
                continue
            if stem != os.path.splitext(video)[0]:
                is_thumbnail = row.captioned is Captioned.NOT
            elif self._takes_images:
                is_thumbnail = os.path.exists(f"{stem}.info.json")  # yt-dlp writes this file.
            else:
                is_live_photo = video.lower().endswith(".mov") and self._probes[video].seconds <= _LIVE_PHOTO_SECONDS
                is_thumbnail = not is_live_photo
            if is_thumbnail:
                yield file

    def _doubles(self, files: list[str]) -> dict[str, str]:
        """Those that show what another of `files` does, each with what is said of it."""
        stills = [file for file in files if not self._probes[file].seconds]
        # The largest is likely to have lost the least.
        stills.sort(key=lambda file: (-self._probes[file].width, -os.path.getsize(file)))
        doubles = {}
        for index, file in enumerate(stills):
            if any(self._look_alike(file, earlier) for earlier in stills[:index]):
                doubles[file] = _COPIES
        photos = [file for file in stills if file.lower().endswith(_LIVE_PHOTO_STILLS)]
        films = [file for file in files if file.lower().endswith(".mov")]
        if photos and films and self._probes[films[0]].seconds <= _LIVE_PHOTO_SECONDS:
            doubles |= dict.fromkeys(films if self._takes_images else photos, _LIVE_PHOTOS)
        return doubles

    def _look_alike(self, *files: str) -> bool:
        one, other = (np.array(list(bytes.fromhex(self._probes[file].thumbnail))) for file in files)
        return bool(np.abs(one - other).max() <= _MOST_DIFFERENCE)

    def _shared_captions(self, files: list[str]) -> dict[str, str]:
        """The problem of each, where one caption stands for several images or several videos."""
        videos = [file for file in files if self._probes[file].seconds]
        stills = [file for file in files if file not in videos]
        for file in stills if videos and self._takes_images else ():
            self._doubts.add(_STILL_OF_VIDEO, file)
        problems: dict[str, str] = {}
        for alike in (alike for alike in (stills, videos) if len(alike) > 1):
            names = [os.path.basename(file) for file in alike]
            problem = f"one caption is named for {' and '.join(names)}. Give each its own, such as {names[0]}.txt"
            problems |= dict.fromkeys(alike, problem)
        return problems


def _stem(file: str) -> str:
    return os.path.splitext(os.path.basename(file))[0].lower()

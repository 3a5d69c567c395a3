"""Removes files that only accompany a similarly named sample: masks, video covers, copies and Live Photo halves.

This runs after every file has been decoded, because the rules need sizes, durations and pixels. A file is never removed
if its caption was given for exactly its name, by a manifest or by a file such as `cat.jpg.txt`.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from xbackend.data.media.companions import COMPANIONS_LEFT_OUT
from xbackend.data.media.paths import without_extension
from xbackend.data.media.probe import Probe
from xbackend.data.media.rows import CaptionMatch, ListingLog, MediaRow

#: An iPhone exports a Live Photo as a photo with one of these extensions, plus a `.mov` of about three seconds.
_LIVE_PHOTO_STILL_EXTENSIONS = (".heic", ".heif", ".jpg", ".jpeg")
_LONGEST_LIVE_PHOTO_SECONDS = 4
#: Two images are copies if no pixel of their 8x8 greyscale thumbnails differs by more than this, out of 255.
_MAX_THUMBNAIL_DIFFERENCE = 4
#: Matches the `-poster` of `cat-poster.jpg`, which is how media servers and downloaders name the cover of `cat.mp4`.
_COVER_SUFFIX = re.compile(r"[-_. ](?:poster|cover|fanart|preview)$", re.IGNORECASE)
_END_OF_WORD = re.compile(r"[-_. ]|$")

# Messages for the log, which replaces `{}` with a count of files and some examples. Users know a cover as a thumbnail.
_LIVE_PHOTOS = "leaving out {} that are the other half of a Live Photo"
_COPIES = "leaving out {} that are another file's picture in a second format"
_COVERS = "leaving out {} that are a video's thumbnail"
_STILL_OF_VIDEO = "{} share their caption with a video of the same name. Remove them if they are only its cover"


class RedundantFileFilter:
    """Removes the rows whose files are not training samples in their own right.

    Args:
        probes: The decoding result of every file whose row has no `skip_reason`, by path.
        log: Receives each removed file in `log.left_out`, and warnings about files that are kept.
        trains_on_images: Whether the job trains on still images at all. If not, it trains on videos only.
    """

    def __init__(self, probes: Mapping[str, Probe], log: ListingLog, *, trains_on_images: bool) -> None:
        self._probes = probes
        self._log = log
        self._trains_on_images = trains_on_images

    def filter_rows(self, rows: Sequence[MediaRow]) -> list[MediaRow]:
        """Return `rows`, in order, without the redundant files. Each removed file is logged with the reason.

        The rules apply in this order, and ignore files that already have a `skip_reason`:

        1. Masks, such as a black-and-white `cat_fg.png` with the size of `cat.jpg`, are removed.
        2. Video covers, such as `cat-poster.jpg` beside `cat.mp4`, are removed.
        3. Of copies in several formats, such as `cat.heic` and `cat.jpg`, only the largest is kept.
        4. Of a Live Photo, such as `IMG_1.jpg` and `IMG_1.mov`, only the half that the job can use is kept.
        5. Different images (or different videos) that still share one `cat.txt` are returned with a `skip_reason`.

        Rules 3 to 5 compare only files with the same stem that rules 1 and 2 have kept.
        """
        usable = {row.file: row for row in rows if not row.skip_reason and not self._probes[row.file].skip_reason}

        # Maps each removed file to the message that reports it.
        left_out = dict.fromkeys(self._find_masks(usable), COMPANIONS_LEFT_OUT)
        left_out |= dict.fromkeys(self._find_video_covers(usable), _COVERS)

        candidates = [row for row in usable.values() if row.file not in left_out]
        skip_reasons: dict[str, str] = {}
        for same_stem in _group_by_stem(candidates):
            left_out |= dict.fromkeys(self._find_copies(same_stem), _COPIES)
            left_out |= dict.fromkeys(self._find_unused_live_photo_halves(same_stem), _LIVE_PHOTOS)

            remaining = [file for file in same_stem if file not in left_out]
            sharing_caption = [file for file in remaining if usable[file].caption_match is CaptionMatch.BY_STEM]
            self._warn_about_possible_covers(sharing_caption)
            skip_reasons |= self._find_caption_conflicts(sharing_caption)

        for file, message in left_out.items():
            self._log.left_out.add(message, file)

        kept = []
        for row in rows:
            if row.file in skip_reasons:
                kept.append(replace(row, skip_reason=skip_reasons[row.file]))
            elif row.file not in left_out:
                kept.append(row)
        return kept

    def _find_masks(self, rows: Mapping[str, MediaRow]) -> Iterator[str]:
        """Yield the images that look like the segmentation mask of another file, in any folder.

        A mask has no caption, has at most 32 distinct colours, and has the same size as a full-colour image or video
        whose name equals the first words of its own. So `zones/cat.png` and `cat_fg.png` can be masks of `cat.jpg`, but
        `cattle.png` cannot.
        """
        full_colour_files = set()
        for file in rows:
            probe = self._probes[file]
            if not probe.has_few_colours:
                full_colour_files.add((Path(file).stem.lower(), probe.width, probe.height))

        for file, row in rows.items():
            probe = self._probes[file]
            if not probe.has_few_colours or row.caption_match is not CaptionMatch.NONE:
                continue

            # For `cat_01_fg.png`, the prefixes are `cat`, `cat_01` and `cat_01_fg`.
            name = Path(file).stem.lower()
            prefixes = [name[: end.start()] for end in _END_OF_WORD.finditer(name)]
            if any((prefix, probe.width, probe.height) in full_colour_files for prefix in prefixes):
                yield file

    def _find_video_covers(self, rows: Mapping[str, MediaRow]) -> Iterator[str]:
        """Yield the images that are named after a video in their folder, and that `_is_cover` takes for its cover."""
        # `cat.mp4` is stored under `cat` and `cat.mp4`, to match both `cat.jpg` and `cat.mp4.jpg`.
        videos_by_name = defaultdict(list)
        for file, row in rows.items():
            if self._probes[file].is_video:
                videos_by_name[file].append(row)
                videos_by_name[without_extension(file)].append(row)

        for file, row in rows.items():
            if self._probes[file].is_video or row.caption_match is CaptionMatch.BY_NAME:
                continue

            stem = without_extension(file)
            videos = videos_by_name.get(stem) or videos_by_name.get(_COVER_SUFFIX.sub("", stem), [])
            if any(self._is_cover(row, video) for video in videos):
                yield file

    def _is_cover(self, image: MediaRow, video: MediaRow) -> bool:
        """Return whether `image`, which is named after `video`, is only its cover. Beside `cat.mp4`:

        - `cat.mp4.jpg` and `cat-poster.jpg` are covers, unless they have a caption.
        - In a job that trains on images, `cat.jpg` may be a sample. It is a cover only if `cat.info.json` exists, which
          shows that yt-dlp downloaded both files.
        - In a job that trains on videos only, `cat.jpg` is a cover, unless the Live Photo rule will remove it.
        """
        stem = without_extension(image.file)
        if stem != without_extension(video.file):
            return image.caption_match is CaptionMatch.NONE
        if self._trains_on_images:
            return os.path.exists(f"{stem}.info.json")

        # The Live Photo rule never sees a video whose caption was given by name.
        if video.caption_match is CaptionMatch.BY_NAME:
            return True
        return not (self._is_live_photo_still(image.file) and self._is_live_photo_movie(video.file))

    def _find_copies(self, same_stem: Sequence[str]) -> list[str]:
        """Return the images that show the same picture as a larger image that is kept."""
        images = [file for file in same_stem if not self._probes[file].is_video]
        # The widest copy, and then the one with the most bytes, has probably lost the least detail.
        images.sort(key=lambda file: (-self._probes[file].width, -os.path.getsize(file)))

        originals: list[str] = []
        copies = []
        for image in images:
            if any(self._are_near_duplicates(image, original) for original in originals):
                copies.append(image)
            else:
                originals.append(image)
        return copies

    def _are_near_duplicates(self, image: str, other_image: str) -> bool:
        """Return whether two images are nearly equal when both are reduced to 8x8 grey pixels."""
        # The levels are int16, so the subtraction does not wrap around.
        difference = self._probes[image].decode_thumbnail() - self._probes[other_image].decode_thumbnail()
        return bool(np.abs(difference).max() <= _MAX_THUMBNAIL_DIFFERENCE)

    def _find_unused_live_photo_halves(self, same_stem: Sequence[str]) -> list[str]:
        """If the files form a Live Photo, return its movie for a job that trains on images, and otherwise its photo."""
        photos = [file for file in same_stem if self._is_live_photo_still(file)]
        movies = [file for file in same_stem if self._is_live_photo_movie(file)]
        if not photos or not movies:
            return []
        return movies if self._trains_on_images else photos

    def _is_live_photo_still(self, file: str) -> bool:
        return file.lower().endswith(_LIVE_PHOTO_STILL_EXTENSIONS) and not self._probes[file].is_video

    def _is_live_photo_movie(self, file: str) -> bool:
        return file.lower().endswith(".mov") and self._probes[file].duration_seconds <= _LONGEST_LIVE_PHOTO_SECONDS

    def _warn_about_possible_covers(self, sharing_caption: Sequence[str]) -> None:
        """Log a warning for each image that will be trained on with the caption of a video. Both files are kept."""
        has_video = any(self._probes[file].is_video for file in sharing_caption)
        if not has_video or not self._trains_on_images:
            return

        for file in sharing_caption:
            if not self._probes[file].is_video:
                self._log.warnings.add(_STILL_OF_VIDEO, file)

    def _find_caption_conflicts(self, sharing_caption: Sequence[str]) -> dict[str, str]:
        """Return a problem message for each file that shares its caption file with another file of the same kind.

        If `cat.jpg` and `cat.png` are different pictures, `cat.txt` could describe either, so neither is used. One
        image and one video may share a caption.
        """
        videos = [file for file in sharing_caption if self._probes[file].is_video]
        images = [file for file in sharing_caption if file not in videos]

        skip_reasons: dict[str, str] = {}
        for same_kind in (images, videos):
            if len(same_kind) > 1:
                names = [os.path.basename(file) for file in same_kind]
                problem = f"{' and '.join(names)} share one caption file. Give each its own, such as {names[0]}.txt"
                skip_reasons |= dict.fromkeys(same_kind, problem)
        return skip_reasons


def _group_by_stem(rows: Sequence[MediaRow]) -> list[list[str]]:
    """Return the groups of two or more files that differ only in extension, except files captioned by full name."""
    files_by_stem = defaultdict(list)
    for row in rows:
        if row.caption_match is not CaptionMatch.BY_NAME:
            files_by_stem[without_extension(row.file)].append(row.file)
    return [files for files in files_by_stem.values() if len(files) > 1]

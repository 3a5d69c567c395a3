"""Reads the pixels of a clip as a viewer shows them: upright, in sRGB, and on white where they are transparent."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from xbackend.data.media.animations import choose_decoder, read_animation_images
from xbackend.data.media.buckets import Clip
from xbackend.data.media.colour import frame_to_srgb
from xbackend.data.media.container import OpenVideo, describe_error, open_video
from xbackend.data.media.playback import TimedFrame, apply_display_matrix, deinterlace
from xbackend.data.media.probe import DECODE_ERRORS, Keyframe
from xbackend.data.media.stills import composite_on_white, read_still
from xbackend.errors import InputError

if TYPE_CHECKING:
    from av import VideoFrame


def read_clip(clip: Clip, positions: Sequence[float] | None = None) -> NDArray[np.uint8]:
    """Return the frames of `clip` at its bucket's size, as (frames, height, width, 3).

    `positions` selects some of the clip's frames, in rising order. They are seconds if `clip.in_seconds`, and otherwise
    frame numbers. By default all frames are read.
    """
    if positions is None:
        positions = clip.frame_positions

    try:
        if not clip.probe.is_video:
            pixels = _fit_to_bucket(read_still(clip.file).image, clip)
            return np.stack([pixels] * len(positions))
        if choose_decoder(clip.file) == "animation":
            images = read_animation_images(clip.file, positions, in_seconds=clip.in_seconds)
            return np.stack([_fit_to_bucket(image, clip) for image in images])
        return _read_video(clip, positions)
    except DECODE_ERRORS as error:
        raise InputError(f"{clip.file} no longer decodes ({describe_error(error)}). Run the command again.") from None


def _read_video(clip: Clip, positions: Sequence[float]) -> NDArray[np.uint8]:
    """Decode the frames at `positions` with FFmpeg, and return them as (frames, height, width, 3)."""
    needed_scale = max(clip.shape.width / clip.probe.width, clip.shape.height / clip.probe.height)

    frames: list[NDArray[np.uint8]] = []
    previous = None
    for frame in _select_video_frames(clip, positions):
        # A frame that shows at several positions is converted once.
        if frame is previous:
            frames.append(frames[-1])
            continue

        image = composite_on_white(frame_to_srgb(frame, needed_scale))
        frames.append(_fit_to_bucket(apply_display_matrix(image, frame), clip))
        previous = frame
    return np.stack(frames)


def _select_video_frames(clip: Clip, positions: Sequence[float]) -> Iterator["VideoFrame"]:
    """Yield the frame that shows at each position, which is the last one to begin no later than that."""

    def get_position(frame: TimedFrame | Keyframe) -> float:
        return frame.seconds if clip.in_seconds else frame.number

    # Seek to the last keyframe that is not past the first wanted frame. The JSON cache stores keyframes as lists.
    start = None
    for number, seconds, timestamp in clip.probe.keyframes:
        keyframe = Keyframe(int(number), seconds, int(timestamp))
        if get_position(keyframe) <= positions[0]:
            start = keyframe

    with contextlib.closing(_decode_from(clip.file, start)) as stored_frames:
        frames = deinterlace(stored_frames) if clip.probe.is_interlaced else stored_frames
        current = next(frames)
        upcoming = next(frames, None)
        for position in positions:
            while upcoming is not None and get_position(upcoming) <= position:
                current = upcoming
                upcoming = next(frames, None)
            yield current.frame


def _decode_from(path: str, keyframe: Keyframe | None) -> Generator[TimedFrame, None, None]:
    """Yield the frames of a video from `keyframe` on, numbered and timed from the start of the video.

    If `keyframe` is None, or if seeking misses it, decoding starts at the first frame.
    """
    if keyframe is not None:
        with open_video(path) as video:
            frames = _seek_exactly(video, keyframe.timestamp)
            if frames is not None:
                yield from _add_timing(video, frames, first_number=keyframe.number, first_seconds=keyframe.seconds)
                return

    with open_video(path) as video:
        yield from _add_timing(video, video.decode(raise_on_damage=False), first_number=0, first_seconds=0.0)


def _seek_exactly(video: OpenVideo, timestamp: int) -> Iterator["VideoFrame"] | None:
    """Return the frames from the one at `timestamp` on, or None if the container cannot seek to that frame."""
    video.container.seek(timestamp, stream=video.stream)
    frames = video.decode(raise_on_damage=False)
    for frame in frames:
        if frame.pts == timestamp:
            return itertools.chain([frame], frames)
        if frame.pts is None or frame.pts > timestamp:
            break
    return None


def _add_timing(
    video: OpenVideo, frames: Iterator["VideoFrame"], *, first_number: int, first_seconds: float
) -> Iterator[TimedFrame]:
    """Number and time `frames`, given the number of the first one and its time since the start of the video."""
    # A stream's timestamps need not start at zero.
    stream_start = None
    for number, frame in enumerate(frames, first_number):
        seconds = video.get_frame_time(frame, number)
        if stream_start is None:
            stream_start = seconds - first_seconds
        yield TimedFrame(number, seconds - stream_start, frame)


def _fit_to_bucket(image: Image.Image, clip: Clip) -> NDArray[np.uint8]:
    """Resize `image` to cover the clip's size and crop it in the middle, or stretch it. Returns (height, width, 3)."""
    probe = clip.probe
    if probe.crop:
        left, top, right, bottom = probe.crop
        box = (left * image.width, top * image.height, right * image.width, bottom * image.height)
        image = image.crop(box)  # Pillow rounds the edges to whole pixels.

    # The aspect comes from the probe, since the image's pixels need not be square.
    relative_aspect = 1.0
    if not clip.stretch:
        relative_aspect = (probe.width / probe.height) / (clip.shape.width / clip.shape.height)
    side_margin = image.width * (1 - min(1 / relative_aspect, 1)) / 2
    top_margin = image.height * (1 - min(relative_aspect, 1)) / 2

    kept_box = (side_margin, top_margin, image.width - side_margin, image.height - top_margin)
    resized = image.resize((clip.shape.width, clip.shape.height), Image.Resampling.BICUBIC, kept_box)
    return np.asarray(resized)

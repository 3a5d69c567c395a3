"""Opens a video with FFmpeg and decodes its frames. av is imported only when needed, so other jobs run without it."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

#: FFmpeg's own decoders for these codecs drop the transparency, and libvpx keeps it.
_DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
#: FFmpeg gives a container's duration in microseconds.
_TICKS_PER_SECOND = 1_000_000
_FALLBACK_FRAME_RATE = 25
_MATROSKA_DURATION = re.compile(r"(?P<hours>\d+):(?P<minutes>\d+):(?P<seconds>[\d.]+)")


@dataclass(frozen=True)
class OpenVideo:
    """An open file and its first video stream."""

    container: "InputContainer"
    stream: "VideoStream"

    @property
    def header_frame_rate(self) -> float:
        """The frames per second that the file's header gives, or a fallback if it gives none."""
        return float(self.stream.average_rate or self.stream.guessed_rate or _FALLBACK_FRAME_RATE)

    @property
    def header_seconds(self) -> float:
        """The duration of the video that the file's header gives, or 0 if it gives none."""
        tag = _MATROSKA_DURATION.fullmatch(self.stream.metadata.get("DURATION", ""))
        if tag:
            return 3600 * int(tag["hours"]) + 60 * int(tag["minutes"]) + float(tag["seconds"])
        if self.stream.duration:
            return self.to_seconds(self.stream.duration)

        # With a sound track, the container's duration may be that of the sound.
        if len(self.container.streams) == 1:
            return (self.container.duration or 0) / _TICKS_PER_SECOND
        return 0.0

    def to_seconds(self, ticks: int) -> float:
        """Convert a timestamp or a duration from the stream's time base."""
        assert self.stream.time_base is not None  # FFmpeg gives every stream that it reads a time base.
        return float(ticks * self.stream.time_base)

    def get_frame_time(self, frame: "VideoFrame", number: float) -> float:
        """Return when `frame` shows, in seconds. A frame without a timestamp is placed by its `number`."""
        if frame.time is None:
            return number / self.header_frame_rate
        return frame.time

    def decode(self, *, raise_on_damage: bool) -> Iterator["VideoFrame"]:
        """Yield the frames from the current position on. With `raise_on_damage`, a damaged one raises ValueError."""
        import av

        decoder = self.stream.codec_context
        has_alpha = "1" in (self.stream.metadata.get("alpha_mode"), self.stream.metadata.get("ALPHA_MODE"))
        if has_alpha and decoder.name in _DECODERS_WITH_ALPHA:
            alpha_decoder = av.CodecContext.create(_DECODERS_WITH_ALPHA[decoder.name], "r")
            assert isinstance(alpha_decoder, av.VideoCodecContext)
            decoder = alpha_decoder

        for packet in self.container.demux(self.stream):
            frames = decoder.decode(packet)
            for frame in frames:
                frame.time_base = self.stream.time_base

            is_damaged = packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            if raise_on_damage and is_damaged:
                raise ValueError("a frame is damaged")
            yield from frames


@contextlib.contextmanager
def open_video(path: str) -> Iterator[OpenVideo]:
    """Open the file at `path`. Whatever FFmpeg cannot read, then or inside the block, raises ValueError."""
    import av

    try:
        # FFmpeg gets an open file and no protocol, so that a playlist posing as a video can reach nothing else.
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            if not container.streams.video:
                raise ValueError("it has no video stream")
            yield OpenVideo(container, container.streams.video[0])
    except av.FFmpegError as error:
        raise ValueError(describe_error(error)) from error


def describe_error(error: Exception) -> str:
    """Return a decoder's or the system's message, without the quoted path at its end."""
    message = str(getattr(error, "strerror", None) or error)
    return message.partition(" '")[0]

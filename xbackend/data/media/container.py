"""Opening a file with FFmpeg. av is imported only where it is needed, so that other jobs run without it."""

import contextlib
from collections.abc import Iterator
from typing import Any


def reason(error: Exception) -> str:
    return str(getattr(error, "strerror", None) or error).partition(" '")[0]


@contextlib.contextmanager
def open_video(path: str) -> Iterator[tuple[Any, Any]]:
    """The container and its first video stream. Raises ValueError for what FFmpeg cannot read."""
    import av

    try:
        # Opened here, and with no protocol allowed, so that a playlist posing as a video can reach nothing else.
        with (
            open(path, "rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}, metadata_errors="ignore") as box,
        ):
            if not box.streams.video:
                raise ValueError("it has no video stream")
            yield box, box.streams.video[0]
    except av.FFmpegError as error:
        raise ValueError(reason(error)) from error

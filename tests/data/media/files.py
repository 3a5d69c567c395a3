"""Videos as PyAV writes them, and what a job makes of files."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from xbackend.data.media.decode import read_frames
from xbackend.data.media.survey import survey
from xbackend.job.file import JobFile
from xbackend.job.schema import Job
from xbackend.spec.registry import family_spec


def write_video(path, frames, fps=8, codec="libx264", pixels="yuv420p", times=None, rotation=0, **options):
    """`times` are each frame's, in seconds."""
    with av.open(str(path), "w", options=options.pop("container", {})) as container:
        stream = container.add_stream(codec, fps, options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if rotation:
            stream.set_display_rotation(rotation)
        if times:
            stream.codec_context.time_base = stream.time_base = Fraction(1, 1000)
        for index, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, "rgba" if values.shape[-1] == 4 else "rgb24")
            if times:
                frame.pts, frame.time_base = round(1000 * times[index]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def counting(count):
    """Each frame shows its number in binary, as 10 stripes, which survives any codec."""
    bits = np.arange(count)[:, None] >> np.arange(10) & 1
    return np.broadcast_to((255 * bits).repeat(16, 1)[:, None, :, None], (count, 16, 160, 3)).astype(np.uint8, "C")


def numbers_shown(frames):
    return ((frames[:, 8, 8::16, 0] > 127) << np.arange(10)).sum(1).tolist()


def surveyed(path, family="cogvideox", preset="cogvideox1.5-5b", held_out=None, **data):
    spec = family_spec(family)
    usual = {"path": path, "cache": "cache", "frames": [1, 5], "sizes": "160x16", "fps": "source"}
    job = Job.model_validate({"data": usual | data, "eval": held_out or {}})
    return survey(JobFile(job, "job", Path.cwd()), spec.rules(spec.merge(spec.presets[preset], {})))


def pixels(example):
    clip = example.clip
    return read_frames(clip.file, clip.probe, clip.moments, clip.in_seconds, clip.shape[:0:-1], clip.stretch)

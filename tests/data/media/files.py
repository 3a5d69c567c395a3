"""Writes images, videos and captions for tests, and reads back what a job makes of them."""

import collections
import os
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

from xbackend.data.media.survey import survey
from xbackend.job.file import JobFile
from xbackend.job.schema import Data, Job
from xbackend.messages import collected_notes
from xbackend.spec.registry import family_spec

#: A numbered frame shows its number in binary, as black and white stripes, which survive any codec.
_STRIPES = 10
_STRIPE_SIDE = 16
#: The width and height of numbered frames and of photos, and so the size of the default bucket.
SIZE = (_STRIPES * _STRIPE_SIDE, _STRIPE_SIDE)
_MILLISECOND = Fraction(1, 1000)


def write_video(path, frames, fps=8, codec="libx264", pixels="yuv420p", times=None, rotation=0, **options):
    """Write (frames, height, width, 3 or 4) through PyAV.

    `times` gives each frame's time in seconds. `options` go to the codec, but `container` to the container.
    """
    container_options = options.pop("container", {})
    _, height, width, channels = frames.shape

    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec, fps, options, width=width, height=height, pix_fmt=pixels)
        if rotation:
            stream.set_display_rotation(rotation)
        if times:
            stream.codec_context.time_base = _MILLISECOND
            stream.time_base = _MILLISECOND

        for index, values in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(values, "rgba" if channels == 4 else "rgb24")
            if times:
                frame.pts = round(1000 * times[index])
                frame.time_base = _MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def numbered_frames(count):
    """Return `count` frames that each show their number."""
    bits = (np.arange(count)[:, None] >> np.arange(_STRIPES)) & 1
    rows = (255 * bits).repeat(_STRIPE_SIDE, axis=1)

    width, height = SIZE
    frames = np.broadcast_to(rows[:, None, :, None], (count, height, width, 3))
    return frames.astype(np.uint8, order="C")


def read_frame_numbers(frames):
    """Return the number that each of some numbered frames shows."""
    middle = _STRIPE_SIDE // 2
    bits = frames[:, middle, middle::_STRIPE_SIDE, 0] > 127
    return (bits << np.arange(_STRIPES)).sum(axis=1).tolist()


def _path_in_media(name):
    path = Path("media", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_photos(*names, captioned=True):
    """Write pictures below ./media, each of its own plain colour. The caption of `a.png` is "of a.png"."""
    for name in names:
        path = _path_in_media(name)
        colour = zlib.crc32(name.encode()) >> 8
        Image.new("RGB", SIZE, colour).save(path)
        if captioned:
            path.with_suffix(".txt").write_text(f"of {name}")


def write_textured_photo(name, seed=0):
    """Write a picture of many colours below ./media, without a caption."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 8, 3), np.uint8)
    Image.fromarray(coarse).resize(SIZE).save(_path_in_media(name))


def write_texts(contents_by_name):
    """Write text files below ./media."""
    for name, content in contents_by_name.items():
        _path_in_media(name).write_text(content)


def random_components(*names):
    """Return the lines of a job's `[model]` table that give these components random weights."""
    return "\n".join(f'components.{name} = "builtin:random"' for name in names)


def survey_of(path, family="cogvideox", preset="cogvideox1.5-5b", held_out=None, **data):
    """Survey `path` with buckets of 1 and 5 frames at SIZE. `data` sets `[data]`, and `held_out` sets `[eval]`."""
    defaults = {"path": path, "cache": "cache", "frames": [1, 5], "sizes": "160x16", "fps": "source"}
    job = Job.model_validate({"data": defaults | data, "eval": held_out or {}})

    spec = family_spec(family)
    config = spec.merge(spec.presets[preset], {})
    return survey(JobFile(job, "job", Path.cwd()), spec.rules(config))


def count_trained_files(path="media", **data):
    """Return how often each file comes in an epoch, by its path from ./media."""
    examples = survey_of(path, **data).train
    return collections.Counter(os.path.relpath(example.clip.file, "media") for example in examples)


def list_trained_captions(path="media", **data):
    return [example.caption for example in survey_of(path, **data).train]


def collect_messages(path="media", **data):
    """Return all the notes and warnings that the user gets about the files, as one text."""
    with collected_notes() as notes:
        result = survey_of(path, **data)
    return "\n".join([*notes, *result.skip_messages, *result.list_warnings(Data())])

"""Videos that a player does not show as they are stored: mirrored ones, and interlaced ones."""

import av
import numpy as np
import pytest

from tests.data.media.files import (
    survey_of,
)
from xbackend.data.media.decode import read_clip


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", [{"hflip": True}, {"vflip": True}], ids=str)
def test_a_mirrored_video_is_shown_as_its_matrix_says(degrees, flip):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:8, :16] = 255
    with av.open("a.mov", "w") as container:
        stream = container.add_stream("png", 8, width=64, height=32, pix_fmt="rgb24")
        stream.set_display_rotation(degrees, **flip)
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(stored, "rgb24")))
        container.mux(stream.encode())

    # PyAV turns counter-clockwise, and mirrors after that.
    turned = np.rot90(stored, degrees // 90)
    expected = np.fliplr(turned) if "hflip" in flip else np.flipud(turned)

    (example,) = survey_of("a.mov", sizes=["64x32", "32x64"], default_caption="a corner").train
    np.testing.assert_array_equal(read_clip(example.clip)[0], expected)


def test_an_interlaced_video_loses_its_combing():
    def field(number):
        """Return a picture of a green bar, which moves 8 pixels to the right with each field."""
        picture = np.zeros((64, 160, 3), np.uint8)
        picture[:, 8 * number : 8 * number + 8] = (30, 200, 30)
        return picture

    with av.open("a.mp4", "w") as container:
        options = {"crf": "1", "x264-params": "interlaced=1:tff=1", "flags": "+ildct"}
        stream = container.add_stream("libx264", 8, options, width=160, height=64)
        stream.codec_context.colorspace = 1
        for index in range(8):
            woven = field(2 * index)
            woven[1::2] = field(2 * index + 1)[1::2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(woven, "rgb24")))
        container.mux(stream.encode())

    (example,) = survey_of("a.mp4", sizes="160x64", default_caption="a bar").train
    green = read_clip(example.clip)[:, 8:-8, :, 1].astype(int)
    steps_between_rows = np.abs(np.diff(green, axis=1))
    assert steps_between_rows.max() < 40

    bar_positions = green[:, 0].argmax(axis=1)
    assert (bar_positions // 16).tolist() == [0, 1, 2, 3, 4]

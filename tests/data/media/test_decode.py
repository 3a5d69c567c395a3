"""Files are decoded as a viewer shows them, and cut into the clips that the job asks for."""

import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.data.media.files import (
    numbered_frames,
    read_frame_numbers,
    survey_of,
    write_video,
)
from xbackend.data.media import index
from xbackend.data.media.decode import read_clip
from xbackend.data.media.probe import probe_file
from xbackend.job.schema import Data

RED = (255, 0, 0)
BLUE = (0, 0, 255)
WHITE = (255, 255, 255)
#: Red on the left and blue on the right, 32 wide and 16 high.
HALVES = np.array([[RED] * 16 + [BLUE] * 16] * 16, np.uint8)


def make_examples(name, **data):
    """Give the file `name` a caption, and return the examples that a job makes of it."""
    Path(name).with_suffix(".txt").write_text("a caption")
    result = survey_of(name, **data)
    assert not result.skip_messages
    return result.train


def read_frame_numbers_per_clip(name, **data):
    return [read_frame_numbers(read_clip(example.clip)) for example in make_examples(name, **data)]


def read_first_frame(name, sizes=("32x16", "16x32"), **data):
    example = make_examples(name, sizes=list(sizes), **data)[0]
    return read_clip(example.clip)[0]


def assert_corners(frame, top_left, bottom_right):
    assert frame[2, 2].tolist() == pytest.approx(top_left, abs=6)
    assert frame[-3, -3].tolist() == pytest.approx(bottom_right, abs=6)


def test_rotation_is_applied_before_the_bucket_is_chosen():
    write_video("a.mp4", np.stack([HALVES] * 5), rotation=90)  # Anticlockwise.
    frame = read_first_frame("a.mp4")
    assert frame.shape == (32, 16, 3)
    assert_corners(frame, BLUE, RED)

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Clockwise.
    Image.fromarray(HALVES).save("b.JPG", exif=exif, quality=100, subsampling=0)
    frame = read_first_frame("b.JPG")
    assert frame.shape == (32, 16, 3)
    assert_corners(frame, RED, BLUE)


def test_transparency_becomes_white():
    alpha = HALVES[..., 0]  # The blue half is transparent.
    half_clear = np.dstack([HALVES, alpha])
    Image.fromarray(half_clear).save("a.png")
    Image.fromarray(half_clear).save("b.gif")
    write_video("c.mov", np.stack([half_clear] * 5), codec="png", pixels="rgba")
    write_video("d.webm", np.stack([half_clear] * 5), codec="libvpx-vp9", pixels="yuva420p", lossless="1")
    for name in ("a.png", "b.gif", "c.mov", "d.webm"):
        assert_corners(read_first_frame(name), RED, WHITE)


def test_grey_of_any_depth_becomes_rgb():
    grey = np.where(HALVES[..., 0], 150, 50).astype(np.uint8)
    Image.fromarray(grey).save("a.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("b.png")
    Image.fromarray(grey).convert("CMYK").save("c.jpg", quality=100)
    write_video("d.mkv", np.stack([np.dstack([grey] * 3)] * 5), codec="ffv1", pixels="gray")
    for name in ("a.png", "b.png", "c.jpg", "d.mkv"):
        assert_corners(read_first_frame(name), [150] * 3, [50] * 3)


def test_a_picture_is_cropped_in_the_middle_or_stretched():
    blue_red = HALVES[:, ::-1]
    Image.fromarray(np.hstack([blue_red, blue_red])).save("a.png")
    assert_corners(read_first_frame("a.png", sizes=["32x16"]), RED, BLUE)
    assert_corners(read_first_frame("a.png", sizes=["32x16"], fit="stretch"), BLUE, RED)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({}, [[0, 1, 2, 3, 4]]),
        ({"clip_mode": "single_middle"}, [[3, 4, 5, 6, 7]]),
        ({"clip_mode": "multiple_overlapping"}, [[0, 1, 2, 3, 4], [4, 5, 6, 7, 8], [7, 8, 9, 10, 11]]),
        ({"clip_mode": "spread"}, [[0, 2, 4, 6, 8]]),
        ({"fps": 4}, [[0, 2, 4, 6, 8]]),
        ({"fps": 16}, [[0, 0, 1, 1, 2]]),
        ({"fps": 6}, [[0, 1, 2, 4, 5]]),
        ({"frames": [5, 9, 13]}, [list(range(9))]),
        ({"frames": 13, "short_clips": "pad"}, [[*range(12), 11]]),
        ({"frames": 13, "short_clips": "shorten"}, [list(range(9))]),
        ({"frames": None, "sizes": "160x16x13", "short_clips": "shorten"}, [list(range(9))]),
        ({"fps": 2, "short_clips": "spread"}, [[0, 2, 4, 6, 8]]),
        ({"fps": 2, "frames": 13, "short_clips": "spread"}, [[*range(12), 11]]),
        ({"skip_frames": 3}, [[3, 4, 5, 6, 7]]),
        ({"skip_frames": 1, "fps": 4}, [[1, 3, 5, 7, 9]]),
    ],
    ids=str,
)
def test_clips_are_cut_as_asked(data, expected):
    write_video("a.mp4", numbered_frames(12))
    assert read_frame_numbers_per_clip("a.mp4", **data) == expected


def test_a_variable_frame_rate_is_resampled_by_time():
    write_video("a.mp4", numbered_frames(8), times=[0, 0.05, 0.1, 0.15, 0.2, 0.7, 0.9, 1.2], bf="0")
    assert read_frame_numbers_per_clip("a.mp4", fps=4) == [[0, 4, 4, 5, 6]]
    assert "variable frame rate" in next(survey_of("a.mp4").list_warnings(Data(fps="source")))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_seeking_into_a_long_video_loses_no_frame(name):
    write_video(name, numbered_frames(315), fps=Fraction(30000, 1001), g="30")
    expected = np.arange(315).reshape(3, 105).tolist()
    for fps in ("source", 29.97):
        assert read_frame_numbers_per_clip(name, frames=105, clip_mode="multiple_overlapping", fps=fps) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("data", [{}, {"fps": 16}], ids=str)
def test_65_frames_at_16_fps_fill_a_bucket_of_65(name, data):
    write_video(name, numbered_frames(65), fps=16)
    assert read_frame_numbers_per_clip(name, frames=65, **data) == [list(range(65))]


def write_unusable_files():
    """Fill ./media with good.mp4 and files that are wrong in one way each. Return the reason for each of those."""
    Path("media").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    for name in ("good.mp4", "bare.mp4", "hangs.mp4", "cut.mp4", "cut.mkv"):
        write_video(f"media/{name}", noise)
    write_video("media/streamed.mp4", noise, container={"movflags": "faststart"})
    write_video("media/short.mp4", noise[:3])
    Image.fromarray(noise[0]).save("media/torn.png")
    Image.fromarray(noise[0, ..., 0] * np.float32(1000)).save("media/heights.tif")
    Path("media/empty.mp4").touch()

    truncated = ("cut.mp4", "cut.mkv", "streamed.mp4", "torn.png")
    for name in truncated:
        content = Path("media", name).read_bytes()
        Path("media", name).write_bytes(content[: len(content) // 2])

    for path in list(Path("media").iterdir()):
        path.with_suffix(".txt").write_text("a caption")
    Path("media/bare.txt").write_text(" \n")

    return dict.fromkeys(truncated, "cut short") | {
        "empty.mp4": "it is empty",
        "short.mp4": "it has 3 frames",
        "bare.mp4": "no caption",
        "hangs.mp4": "did not decode within 1 seconds",
        "heights.tif": "its floats run neither",
    }


def test_one_pass_names_every_unusable_file_with_its_reason(monkeypatch):
    def probe_or_hang(path, deadline):
        return time.sleep(30) if "hangs" in path else probe_file(path, deadline)

    def probe_within_a_second(files, cache_path, timeout):
        return index.probe_files(files, cache_path, timeout=1)

    expected_reasons = write_unusable_files()
    monkeypatch.setattr(index, "probe_file", probe_or_hang)
    monkeypatch.setattr("xbackend.data.media.survey.probe_files", probe_within_a_second)

    result = survey_of("media")
    assert [Path(example.clip.file).name for example in result.train] == ["good.mp4"]
    messages = {Path(line.partition(" is skipped: ")[0]).name: line for line in result.skip_messages}
    assert messages.keys() == expected_reasons.keys()
    for name, reason in expected_reasons.items():
        assert reason in messages[name]

    # The timeout is cached, so that every rank skips the same files.
    monkeypatch.setattr(index, "probe_file", probe_file)
    assert survey_of("media").skip_messages == result.skip_messages

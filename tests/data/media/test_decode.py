"""Files are decoded as a viewer shows them, and cut into the clips that the job asks for."""

import time
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.media.files import counting, numbers_shown, pixels, surveyed, write_video
from xbackend.data.media import index
from xbackend.job.schema import Data

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
#: Red on the left and blue on the right, 32 wide and 16 high.
HALVES = np.array([[RED] * 16 + [BLUE] * 16] * 16, np.uint8)


def examples(name, **data):
    Path(name).with_suffix(".txt").write_text("a caption")
    found = surveyed(name, **data)
    assert not found.skipped
    return found.train


def corners(name, **data):
    """Top left and bottom right of the first frame, and its height and width."""
    frame = pixels(examples(name, **{"sizes": ["32x16", "16x32"]} | data)[0])[0]
    return pytest.approx([*frame[2, 2].tolist(), *frame[-3, -3].tolist()], abs=6), frame.shape[:2]


def test_rotation_is_applied_before_the_bucket_is_chosen():
    write_video("a.mp4", np.stack([HALVES] * 5), rotation=90)  # Anticlockwise.
    assert corners("a.mp4") == ([*BLUE, *RED], (32, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # Clockwise.
    Image.fromarray(HALVES).save("b.JPG", exif=exif, quality=100, subsampling=0)
    assert corners("b.JPG") == ([*RED, *BLUE], (32, 16))


def test_transparency_becomes_white():
    half_clear = np.dstack([HALVES, HALVES[..., 0]])
    Image.fromarray(half_clear).save("a.png")
    Image.fromarray(half_clear).save("b.gif")
    write_video("c.mov", np.stack([half_clear] * 5), codec="png", pixels="rgba")
    write_video("d.webm", np.stack([half_clear] * 5), codec="libvpx-vp9", pixels="yuva420p", lossless="1")
    for name in ("a.png", "b.gif", "c.mov", "d.webm"):
        assert corners(name)[0] == [*RED, *WHITE], name


def test_grey_of_any_depth_becomes_rgb():
    grey = HALVES[..., 0] // 255 * 100 + 50
    Image.fromarray(grey).save("a.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("b.png")
    Image.fromarray(grey).convert("CMYK").save("c.jpg", quality=100)
    write_video("d.mkv", np.stack([np.dstack([grey] * 3)] * 5), codec="ffv1", pixels="gray")
    for name in ("a.png", "b.png", "c.jpg", "d.mkv"):
        assert corners(name)[0] == [150] * 3 + [50] * 3, name


def test_a_picture_is_cropped_in_the_middle_or_stretched():
    Image.fromarray(np.hstack([HALVES[:, ::-1], HALVES[:, ::-1]])).save("a.png")  # Blue, red, blue, red.
    assert corners("a.png", sizes="32x16")[0] == [*RED, *BLUE]
    assert corners("a.png", sizes="32x16", fit="stretch")[0] == [*BLUE, *RED]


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
    write_video("a.mp4", counting(12))
    assert [numbers_shown(pixels(example)) for example in examples("a.mp4", **data)] == expected


def test_a_variable_frame_rate_is_resampled_by_time():
    write_video("a.mp4", counting(8), times=[0, 0.05, 0.1, 0.15, 0.2, 0.7, 0.9, 1.2], bf="0")
    assert numbers_shown(pixels(examples("a.mp4", fps=4)[0])) == [0, 4, 4, 5, 6]
    assert "variable frame rate" in next(surveyed("a.mp4").warnings(Data(fps="source")))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
def test_seeking_into_a_long_video_loses_no_frame(name):
    write_video(name, counting(315), fps=Fraction(30000, 1001), g="30")
    for data in ({}, {"fps": 29.97}):
        clips = examples(name, frames=105, clip_mode="multiple_overlapping", **data)
        assert [number for clip in clips for number in numbers_shown(pixels(clip))] == list(range(315))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
@pytest.mark.parametrize("data", [{}, {"fps": 16}], ids=str)
def test_65_frames_at_16_fps_fill_a_bucket_of_65(name, data):
    write_video(name, counting(65), fps=16)
    assert numbers_shown(pixels(examples(name, frames=65, **data)[0])) == list(range(65))


def test_one_pass_names_every_unusable_file_with_its_reason(monkeypatch):
    Path("media").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(40, 32, 32, 3), dtype=np.uint8)
    for name in ("good.mp4", "bare.mp4", "hangs.mp4", "cut.mp4", "cut.mkv"):
        write_video(f"media/{name}", noise)
    write_video("media/streamed.mp4", noise, container={"movflags": "faststart"})
    write_video("media/short.mp4", noise[:3])
    Image.fromarray(noise[0]).save("media/torn.png")
    for name in ("cut.mp4", "cut.mkv", "streamed.mp4", "torn.png"):
        whole = Path("media", name).read_bytes()
        Path("media", name).write_bytes(whole[: len(whole) // 2])
    Path("media/empty.mp4").touch()
    Image.fromarray(noise[0, ..., 0] * np.float32(1000)).save("media/heights.tif")
    for path in list(Path("media").iterdir()):
        path.with_suffix(".txt").write_text(" \n" if path.stem == "bare" else "a caption")
    probe, probe_files = index.probe, index.probe_files
    monkeypatch.setattr(index, "probe", lambda path, end: time.sleep(30) if "hangs" in path else probe(path, end))
    monkeypatch.setattr("xbackend.data.media.survey.probe_files", lambda files, log, _: probe_files(files, log, 1))
    found = surveyed("media")
    reasons = {Path(line.partition(" is skipped: ")[0]).name: line for line in found.skipped}
    expected = dict.fromkeys(("cut.mp4", "cut.mkv", "streamed.mp4", "torn.png"), "cut short")
    expected |= {"empty.mp4": "it is empty", "short.mp4": "it has 3 frames", "bare.mp4": "no caption"}
    expected |= {"hangs.mp4": "did not decode within 1 seconds", "heights.tif": "its floats run neither"}
    assert reasons.keys() == expected.keys()
    assert [name for name, reason in expected.items() if reason not in reasons[name]] == []
    assert [Path(example.clip.file).name for example in found.train] == ["good.mp4"]
    monkeypatch.setattr(index, "probe", probe)
    assert surveyed("media").skipped == found.skipped

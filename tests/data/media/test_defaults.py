"""Tests the default sizes and frame rate, the data fingerprint, and the contact sheet."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data.media.files import (
    numbered_frames,
    random_components,
    read_frame_numbers,
    survey_of,
    write_video,
)
from xbackend.data.media.decode import read_clip
from xbackend.data.media.plan import EncodedMedia
from xbackend.messages import collected_notes


def survey_for_wan(path, sizes=None, **data):
    """Survey `path` for Wan, whose native size is 832x480 at 16 fps. By default the job states no size."""
    return survey_of(path, family="wan", preset="wan2.1-t2v-1.3b", default_caption="a thing", sizes=sizes, **data)


def find_bucket_size(size, **data):
    """Return the width and height that a picture of `size` is trained at."""
    Image.new("L", size).save("a.png")
    shape = survey_for_wan("a.png", **data).train[0].clip.shape
    return shape.width, shape.height


def test_a_portrait_and_a_thumbnail_keep_their_shapes():
    assert find_bucket_size((1080, 1920)) == (480, 832)
    assert find_bucket_size((1920, 1080)) == (832, 480)
    assert find_bucket_size((64, 96)) == (64, 96)


@pytest.mark.parametrize("size", [(512, 512), (1200, 900), (300, 200), (3000, 500), (333, 1000), (150, 100)], ids=str)
def test_a_picture_is_hardly_cropped_or_enlarged_and_takes_no_more_than_the_models_area(size):
    own_width, own_height = size
    native_area = 832 * 480

    width, height = find_bucket_size(size)
    assert width / height == pytest.approx(own_width / own_height, rel=0.1)
    assert max(width / own_width, height / own_height) <= 1.2
    assert 0.5 * min(own_width * own_height, native_area) < width * height <= native_area


def test_a_resolution_alone_keeps_the_shape_too():
    width, height = find_bucket_size((600, 900), resolutions=512)
    assert width / height == pytest.approx(2 / 3, rel=0.02)
    assert find_bucket_size((600, 900), resolutions=512, aspect_ratios=1.0) == (512, 512)


def test_heavy_upscaling_and_cropping_are_reported():
    with collected_notes() as notes:
        assert find_bucket_size((64, 96), sizes="832x480") == (832, 480)
    assert "enlarged to more than twice" in notes[0]
    assert "lose over a third to the crop" in notes[1]


@pytest.mark.parametrize("rate", [24, 30, 60])
def test_a_video_runs_at_the_models_rate(rate):
    write_video("a.mp4", numbered_frames(2 * rate), fps=rate)
    (example,) = survey_for_wan("a.mp4", sizes="160x16", frames=17, fps=None).train

    seconds_shown = np.array(read_frame_numbers(read_clip(example.clip))) / rate
    assert seconds_shown == pytest.approx(np.arange(17) / 16, abs=1 / rate)


@pytest.mark.parametrize("name", ["a.webp", "a.avif", "a.gif"])
def test_an_animation_is_a_video(name):
    first, *rest = map(Image.fromarray, numbered_frames(10))
    first.save(name, append_images=rest, save_all=True, duration=100)

    at_own_rate = survey_for_wan(name, sizes="160x16").train[0]
    assert read_frame_numbers(read_clip(at_own_rate.clip)) == [0, 1, 2, 3, 4]

    at_half_rate = survey_for_wan(name, sizes="160x16", fps=5).train[0]
    assert read_frame_numbers(read_clip(at_half_rate.clip)) == [0, 2, 4, 6, 8]


def test_whole_shapes_are_chosen_by_aspect_and_then_by_length():
    Path("media").mkdir()
    Image.new("L", (32, 32)).save("media/a.png")
    write_video("media/b.mp4", np.zeros((20, 32, 32, 3), np.uint8))
    write_video("media/c.mp4", np.zeros((6, 32, 32, 3), np.uint8))
    sizes = ["1024x1024x1", "64x64x9", "256x256x17", "64x32x5", "32x32x33"]
    shapes = [tuple(example.clip.shape) for example in survey_for_wan("media", sizes=sizes, frames=None).train]
    assert shapes == [(1, 1024, 1024), (17, 256, 256), (5, 32, 64)]


def test_the_fingerprint_changes_with_any_file_caption_or_repeat():
    def fingerprint():
        data = EncodedMedia(survey_for_wan("media"), cache=None, caption_tokens=8, sample_images=(), objective_parts=())
        return data.fingerprint(job=None)

    Path("media/2_cats").mkdir(parents=True)
    for number in range(40):
        Image.new("L", (16, 16), number).save(f"media/2_cats/{number}.bmp")
    original = fingerprint()
    assert fingerprint() == original

    Image.new("L", (16, 16), 99).save("media/2_cats/9.bmp")
    with_other_file = fingerprint()
    Path("media/2_cats/9.txt").write_text("another")
    with_other_caption = fingerprint()
    Path("media/2_cats").rename("media/3_cats")
    with_other_repeats = fingerprint()
    assert len({original, with_other_file, with_other_caption, with_other_repeats}) == 4


def test_check_shows_samples_on_a_contact_sheet(xb):
    Path("media").mkdir()
    colours = [(200, 0, 0), (0, 200, 0), (0, 0, 200)]
    for number, colour in enumerate(colours):
        Image.new("RGB", (64, 32 + 32 * number), colour).save(f"media/{number}.png")
        Path(f"media/{number}.txt").write_text(f"山水 {number}")
    components = random_components("vae", "text_encoder", "tokenizer")
    data = '[data]\npath = "media"\ncache = "cache"\nframes = 1'
    Path("job.toml").write_text(f'[model]\nsource = "wan2.1-t2v-1.3b"\n{components}\n{data}')

    output = xb("check", "job.toml", "--show", 2).out
    assert "1.png at 64x64: '山水 1'" in output

    sheet_path = re.search(r"contact sheet of 2 sample\(s\) is (\S+)", output)[1]
    with Image.open(sheet_path) as sheet:
        area_by_colour = {colour: area for area, colour in sheet.getcolors(maxcolors=1 << 16)}
    assert [area_by_colour.get(colour) for colour in colours] == [64 * 32, 64 * 64, None]

"""However a file stores a colour, the model sees it in sRGB."""

import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from tests.data.media.colours import (
    BT601,
    BT709,
    BT2020,
    HLG,
    LOGARITHMIC,
    P3,
    PQ,
    SRGB,
    display_p3_profile,
    light_to_hlg,
    light_to_pq,
    light_to_srgb,
    linear_grey_profile,
    plain_pixels,
    red_cyan_cmyk_profile,
    srgb_to_light,
    write_float_tiff,
    write_plain_video,
)
from tests.data.media.files import (
    survey_of,
    write_video,
)
from xbackend.data.media.decode import read_clip
from xbackend.data.media.write import write_media

GREEN = (30, 200, 30)
SKIN = (220, 170, 140)
GREY = (128, 128, 128)

#: The tags of a video in BT.2020, without its transfer curve.
BT2020_TAGS = {"colorspace": BT2020, "color_primaries": BT2020}

#: These convert linear sRGB. The first is ITU-R BT.2087's.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])


def image_in_p3(colour):
    """Return a plain image whose values show the sRGB `colour` on a Display P3 screen."""
    light = TO_P3 @ srgb_to_light(colour)
    return Image.fromarray(plain_pixels(light_to_srgb(light)))


def survey_at_32_pixels(name):
    return survey_of(name, sizes="32x32", default_caption="a colour")


def read_centre_colour(name):
    """Return the colour that the model gets in the middle of the file's first frame."""
    result = survey_at_32_pixels(name)
    assert not result.skip_messages
    return read_clip(result.train[0].clip)[0, 16, 16].tolist()


@pytest.mark.parametrize("colour", [GREEN, SKIN, GREY], ids=str)
@pytest.mark.parametrize(
    ("curve", "transfer", "gamut", "primaries"),
    [
        (light_to_hlg, HLG, TO_BT2020, BT2020),
        (light_to_pq, PQ, TO_BT2020, BT2020),
        (light_to_pq, PQ, TO_P3, P3),
        (light_to_srgb, BT709, TO_BT2020, BT2020),
        (light_to_srgb, SRGB, TO_P3, P3),
    ],
    ids=["hlg", "pq", "pq-p3", "bt2020", "p3"],
)
def test_hdr_and_wide_gamut_video_is_converted(colour, curve, transfer, gamut, primaries):
    signal = curve(gamut @ srgb_to_light(colour))
    write_plain_video("a.mkv", signal, BT2020, colorspace=BT2020, color_trc=transfer, color_primaries=primaries)
    assert read_centre_colour("a.mkv") == pytest.approx(colour, abs=4)


def test_highlights_of_hdr_are_kept_apart_and_white_stays_bright():
    levels = []
    for index, brightness in enumerate((1, 1.5, 4)):
        write_plain_video(f"{index}.mkv", light_to_pq(np.full(3, brightness)), BT2020, color_trc=PQ, **BT2020_TAGS)
        levels.append(read_centre_colour(f"{index}.mkv")[1])
    assert 240 < levels[0] < levels[1] < levels[2]


@pytest.mark.exhaustive
def test_pq_below_the_highlights_matches_ffmpeg():
    write_plain_video("a.mkv", np.array([0.5, 0.45, 0.4]), BT2020, color_trc=PQ, **BT2020_TAGS)
    with av.open("a.mkv") as container:
        frame = next(container.decode(video=0))
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=32, height=32, format=frame.format, time_base=Fraction(1)),
        graph.add("scale", "out_primaries=bt709:out_transfer=iec61966-2-1:intent=relative_colorimetric"),
        graph.add("format", "rgb24"),
        graph.add("buffersink"),
    ).configure()
    graph.push(frame)
    assert read_centre_colour("a.mkv") == pytest.approx(graph.pull().to_ndarray()[16, 16].tolist(), abs=4)


@pytest.mark.parametrize(
    ("size", "matrix", "options"),
    [
        ((1280, 720), BT709, {}),
        ((720, 1280), BT709, {}),
        ((1280, 720), BT709, {"bits": 10}),
        ((480, 832), BT601, {}),
        ((1280, 720), BT601, {"colorspace": BT601}),
        ((32, 32), BT709, {"colorspace": BT709}),
        ((32, 32), BT709, {"colorspace": BT709, "full_range": True}),
        ((1280, 720), BT709, {"full_range": True}),
    ],
    ids=str,
)
def test_the_matrix_is_the_stated_one_or_else_usual_for_the_size(size, matrix, options):
    write_plain_video("a.mkv", np.array(GREEN) / 255, matrix, size, **{"bits": 8} | options)
    assert read_centre_colour("a.mkv") == pytest.approx(GREEN, abs=3)


@pytest.mark.parametrize("size", [(64, 64), (1280, 720)], ids=str)
def test_a_generated_video_reads_back_in_its_colours(size):
    frame = plain_pixels(np.array(GREEN) / 255, size=size)
    write_media(Path("a.mp4"), np.stack([frame] * 5), fps=8)
    assert read_centre_colour("a.mp4") == pytest.approx(GREEN, abs=4)


def test_a_video_in_an_unknown_curve_is_skipped_with_the_reason():
    write_plain_video("a.mkv", np.full(3, 0.5), BT709, colorspace=BT709, color_trc=LOGARITHMIC)
    assert "logarithmic transfer curve" in survey_at_32_pixels("a.mkv").skip_messages[0]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif", "a.HEIC"])
def test_an_icc_profile_is_applied(name):
    image = image_in_p3(SKIN)
    image.info["icc_profile"] = display_p3_profile()
    if name == "a.HEIC":
        pillow_heif.from_pillow(image).save(name, quality=-1)
    elif name == "a.tif":
        image.save(name, icc_profile=display_p3_profile(), quality=100, compression="jpeg")
    else:
        image.save(name, icc_profile=display_p3_profile(), quality=100)
    assert read_centre_colour(name) == pytest.approx(SKIN, abs=3)


def test_a_profile_applies_to_a_palette_and_leaves_transparency_white():
    image = image_in_p3(GREEN)
    image.save("a.jpg", icc_profile=display_p3_profile(), quality=100)
    image.quantize().save("palette.png", icc_profile=display_p3_profile())
    image.putalpha(0)
    image.save("clear.png", icc_profile=display_p3_profile())
    assert read_centre_colour("a.jpg") == pytest.approx(GREEN, abs=6)
    assert read_centre_colour("palette.png") == pytest.approx(GREEN, abs=6)
    assert read_centre_colour("clear.png") == [255] * 3


def test_grey_and_cmyk_profiles_are_applied():
    grey = linear_grey_profile()
    Image.new("L", (32, 32), round(255 * srgb_to_light(128))).save("grey.png", icc_profile=grey)
    assert read_centre_colour("grey.png") == pytest.approx(GREY, abs=1)

    press = red_cyan_cmyk_profile()
    image = Image.new("CMYK", (32, 32), (255, 0, 0, 0))
    image.save("press.tif", icc_profile=press)
    expected = ImageCms.profileToProfile(image, io.BytesIO(press), ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert read_centre_colour("press.tif") == pytest.approx(expected.getpixel((0, 0)), abs=1)


def test_a_file_with_a_damaged_profile_is_skipped():
    Image.new("RGB", (32, 32), GREEN).save("a.png", icc_profile=b"no profile")
    assert "ICC profile is damaged" in survey_at_32_pixels("a.png").skip_messages[0]


def test_a_profile_that_was_left_over_from_another_kind_of_image_does_not_apply():
    grey = linear_grey_profile()
    Image.new("RGB", (32, 32), GREEN).save("a.png", icc_profile=grey)
    assert read_centre_colour("a.png") == list(GREEN)


def test_a_cameras_adobe_rgb_is_converted_without_a_profile():
    exif = Image.Exif()
    details = exif.get_ifd(ExifTags.IFD.Exif)
    details[ExifTags.Base.ColorSpace] = 0xFFFF  # Uncalibrated.
    details[ExifTags.IFD.Interop] = {ExifTags.Interop.InteropIndex: "R03"}
    Image.new("RGB", (32, 32), (200, 160, 120)).save("a.jpg", exif=exif, quality=100)
    # By colour-science 0.4.7.
    assert read_centre_colour("a.jpg") == pytest.approx((215, 161, 119), abs=2)


@pytest.mark.parametrize(
    ("signal", "expected"),
    [((0.38, 0.38, 0.38), (101, 101, 101)), ((0.2, 0.2, 0.2), (46, 46, 46)), ((0.45, 0.6, 0.3), (93, 175, 70))],
)
def test_hlg_is_what_the_reference_display_shows(signal, expected):
    """The values are colour-science 0.4.7's: `eotf_BT2100_HLG(signal, L_W=1000) / 203`, converted to sRGB."""
    write_plain_video("a.mkv", np.array(signal), BT2020, color_trc=HLG, **BT2020_TAGS)
    assert read_centre_colour("a.mkv") == pytest.approx(expected, abs=3)


def test_12_bits_in_16_are_scaled_where_the_file_says_so_and_else_skipped():
    image = Image.fromarray(np.full((32, 32), 2048, np.uint16))
    image.save("stated.tif", tiffinfo={ExifTags.Base.MaxSampleValue: 4095})
    assert read_centre_colour("stated.tif") == list(GREY)
    image.save("grey.tif")
    write_video("colour.png", np.full((1, 32, 32, 3), 8, np.uint8), codec="png", pixels="rgb48be")
    for name in ("grey.tif", "colour.png"):
        assert "fewer bits" in survey_at_32_pixels(name).skip_messages[0]


def test_the_transparent_level_of_16_bit_grey_is_white():
    Image.fromarray(np.full((32, 32), 9000, np.uint16)).save("a.png", transparency=9000)
    Image.fromarray(np.full((32, 32), 9001, np.uint16)).save("b.png", transparency=9000)
    assert read_centre_colour("a.png") == [255] * 3
    assert read_centre_colour("b.png") == [35] * 3


def test_heic_png_and_avif_are_read_by_their_code_points():
    signal = plain_pixels(light_to_pq(TO_BT2020 @ srgb_to_light(SKIN)), np.uint16)
    tags = {
        "color_primaries": BT2020,
        "transfer_characteristics": PQ,
        "matrix_coefficients": BT2020,
        "full_range_flag": 1,
    }
    pillow_heif.from_bytes("RGB;16", (32, 32), signal.tobytes()).save("a.heic", quality=-1, **tags)
    assert read_centre_colour("a.heic") == pytest.approx(SKIN, abs=5)

    p3 = image_in_p3(SKIN)
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([P3, SRGB, 0, 1]))  # The last two say RGB, at full range.
    p3.save("b.png", pnginfo=chunks)
    assert read_centre_colour("b.png") == pytest.approx(SKIN, abs=2)

    p3.save("c.avif", quality=100)
    # Pillow cannot write the primaries, so they are changed in the file.
    content = Path("c.avif").read_bytes()
    Path("c.avif").write_bytes(content.replace(b"nclx" + bytes([0, BT709]), b"nclx" + bytes([0, P3])))
    assert read_centre_colour("c.avif") == pytest.approx(SKIN, abs=3)


def test_a_heic_is_read_whatever_its_name_and_turned_once():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Clockwise.
    image = Image.new("RGB", (64, 32), GREEN)
    pillow_heif.from_pillow(image).save("a.jpg", exif=exif.tobytes(), quality=-1)
    probe = survey_at_32_pixels("a.jpg").train[0].clip.probe
    assert (probe.width, probe.height) == (32, 64)
    assert read_centre_colour("a.jpg") == pytest.approx(GREEN, abs=3)


def test_a_png_in_linear_light_is_read_by_its_gamma():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(plain_pixels(srgb_to_light(GREY))).save("a.png", pnginfo=chunks)
    assert read_centre_colour("a.png") == pytest.approx(GREY, abs=2)


@pytest.mark.parametrize("white", [1, 255])
def test_floats_run_to_1_or_to_255(white):
    Image.fromarray(np.full((32, 32), 200 / 255 * white, np.float32)).save("grey.tif")
    write_float_tiff("green.tif", np.array(GREEN) / 255 * white)
    assert read_centre_colour("grey.tif") == [200] * 3
    assert read_centre_colour("green.tif") == list(GREEN)

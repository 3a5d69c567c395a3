"""However a file stores a colour, the model sees it in sRGB."""

import io
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.data.media.files import pixels, surveyed, write_video
from xbackend.data.media.write import write_media

GREEN, SKIN, GREY = (30, 200, 30), (220, 170, 140), (128, 128, 128)
#: From linear sRGB. The first is ITU-R BT.2087's.
TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
TO_P3 = np.array([[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]])
#: The weights of red and blue in luma, by the matrix's code point.
WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
SRGB_CURVE = b"para" + struct.pack(
    ">IHH5i", 0, 3, 0, *(round(65536 * v) for v in (2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045))
)
LINEAR_CURVE = b"curv" + bytes(8)


def light(colour):
    signal = np.array(colour) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def srgb(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def pq(light):
    power = (203 * light / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(light):
    """For a display of 1000 nits, with white at 203."""
    display = 0.203 * light
    scene = display * np.dot([0.2627, 0.6780, 0.0593], display) ** (1 / 1.2 - 1)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def flat(signal, dtype=np.uint8, size=(32, 32)):
    scale = np.iinfo(dtype).max
    return np.full((size[1], size[0], 3), np.round(np.asarray(signal) * scale), dtype)


def write_flat_video(name, signal, matrix, size=(32, 32), full_range=False, bits=10, **tags):
    """Lossless, from luma and chroma computed here. Only `tags` are written."""
    red, blue = WEIGHTS[matrix]
    luma = np.dot([red, 1 - red - blue, blue], signal)
    chroma = np.array([(signal[2] - luma) / (2 - 2 * blue), (signal[0] - luma) / (2 - 2 * red)])
    levels = np.array([255 * luma, *(128 + 255 * chroma)] if full_range else [16 + 219 * luma, *(128 + 224 * chroma)])
    with av.open(name, "w") as container:
        stream = container.add_stream("ffv1", 8)
        stream.width, stream.height = size
        stream.pix_fmt = "yuv420p10le" if bits == 10 else "yuv420p"
        for key, value in (tags | ({"color_range": 2} if full_range else {})).items():
            setattr(stream.codec_context, key, value)
        for _ in range(5):
            frame = av.VideoFrame(*size, stream.pix_fmt)
            for plane, level in zip(frame.planes, np.round(levels * 2 ** (bits - 8)), strict=True):
                values = np.frombuffer(plane, "<u2" if bits == 10 else np.uint8)
                plane.update(np.full_like(values, level).tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def icc_profile(kind, space, connection, tags):
    d50 = struct.pack(">3i", 63190, 65536, 54061)
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + d50}
    table, body = struct.pack(">I", len(tags)), b""
    for name, content in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(">I4xI", 128 + len(table + body), 0x02400000) + kind + space + connection + bytes(12) + b"acsp"
    return (header.ljust(68, b"\0") + d50).ljust(128, b"\0") + table + body


def display_p3():
    columns = {b"r": (0.51512, 0.24120, -0.00105), b"g": (0.29198, 0.69225, 0.04189), b"b": (0.15710, 0.06657, 0.78407)}
    tags = {name + b"TRC": SRGB_CURVE for name in columns}
    for name, column in columns.items():
        tags[name + b"XYZ"] = b"XYZ " + struct.pack(">4x3i", *(round(65536 * value) for value in column))
    return icc_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def found(name):
    return surveyed(name, sizes="32x32", default_caption="a colour")


def seen(name):
    survey = found(name)
    assert not survey.skipped
    return pixels(survey.train[0])[0, 16, 16].tolist()


@pytest.mark.parametrize("colour", [GREEN, SKIN, GREY], ids=str)
@pytest.mark.parametrize(
    ("curve", "transfer", "gamut", "primaries"),
    [
        (hlg, 18, TO_BT2020, 9),
        (pq, 16, TO_BT2020, 9),
        (pq, 16, TO_P3, 12),
        (srgb, 1, TO_BT2020, 9),
        (srgb, 13, TO_P3, 12),
    ],
    ids=["hlg", "pq", "pq-p3", "bt2020", "p3"],
)
def test_hdr_and_wide_gamut_video(colour, curve, transfer, gamut, primaries):
    write_flat_video(
        "a.mkv", curve(gamut @ light(colour)), 9, colorspace=9, color_trc=transfer, color_primaries=primaries
    )
    assert seen("a.mkv") == pytest.approx(colour, abs=4)


def test_highlights_of_hdr_are_kept_apart_and_white_stays_bright():
    levels = []
    for index, brightness in enumerate((1, 1.5, 4)):
        write_flat_video(f"{index}.mkv", pq(np.full(3, brightness)), 9, colorspace=9, color_trc=16, color_primaries=9)
        levels.append(seen(f"{index}.mkv")[1])
    assert 240 < levels[0] < levels[1] < levels[2]


@pytest.mark.exhaustive
def test_pq_below_the_highlights_is_what_ffmpeg_makes_of_it():
    write_flat_video("a.mkv", np.array([0.5, 0.45, 0.4]), 9, colorspace=9, color_trc=16, color_primaries=9)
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
    assert seen("a.mkv") == pytest.approx(graph.pull().to_ndarray()[16, 16].tolist(), abs=4)


@pytest.mark.parametrize(
    ("size", "matrix", "options"),
    [
        ((1280, 720), 1, {}),
        ((720, 1280), 1, {}),
        ((1280, 720), 1, {"bits": 10}),
        ((480, 832), 6, {}),
        ((1280, 720), 6, {"colorspace": 6}),
        ((32, 32), 1, {"colorspace": 1}),
        ((32, 32), 1, {"colorspace": 1, "full_range": True}),
        ((1280, 720), 1, {"full_range": True}),
    ],
    ids=str,
)
def test_the_matrix_is_the_stated_one_or_else_usual_for_the_size(size, matrix, options):
    write_flat_video("a.mkv", np.array(GREEN) / 255, matrix, size, **{"bits": 8} | options)
    assert seen("a.mkv") == pytest.approx(GREEN, abs=3)


@pytest.mark.parametrize("size", [(64, 64), (1280, 720)], ids=str)
def test_a_generated_video_reads_back_in_its_colours(size):
    write_media(Path("a.mp4"), np.stack([flat(np.array(GREEN) / 255, size=size)] * 5), fps=8)
    assert seen("a.mp4") == pytest.approx(GREEN, abs=4)


def test_a_video_in_an_unknown_curve_is_skipped_with_the_reason():
    write_flat_video("a.mkv", np.full(3, 0.5), 1, colorspace=1, color_trc=9)
    assert "logarithmic transfer curve" in found("a.mkv").skipped[0]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.avif", "a.HEIC"])
def test_an_icc_profile_is_applied(name):
    image = Image.fromarray(flat(srgb(TO_P3 @ light(SKIN))))
    image.info["icc_profile"] = display_p3()
    if name == "a.HEIC":
        pillow_heif.from_pillow(image).save(name, quality=-1)
    else:
        image.save(name, icc_profile=display_p3(), quality=100, **({"compression": "jpeg"} if name == "a.tif" else {}))
    assert seen(name) == pytest.approx(SKIN, abs=3)


def test_a_profile_applies_to_a_palette_and_leaves_transparency_white():
    image = Image.fromarray(flat(srgb(TO_P3 @ light(GREEN))))
    image.save("a.jpg", icc_profile=display_p3(), quality=100)
    image.quantize().save("palette.png", icc_profile=display_p3())
    image.putalpha(0)
    image.save("clear.png", icc_profile=display_p3())
    assert seen("a.jpg") == pytest.approx(GREEN, abs=6)
    assert seen("palette.png") == pytest.approx(GREEN, abs=6)
    assert seen("clear.png") == [255] * 3


def test_grey_and_cmyk_profiles_are_applied():
    grey = icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": LINEAR_CURVE})
    Image.new("L", (32, 32), round(255 * light(128))).save("grey.png", icc_profile=grey)
    assert seen("grey.png") == pytest.approx(GREY, abs=1)

    # A press whose cyan prints red.
    corners = [
        (0, 128, 128) if corner & 1 else (130, 190, 170) if corner & 8 else (255, 128, 128) for corner in range(16)
    ]
    ramp = bytes(range(256))
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat)
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + np.uint8(corners).tobytes() + 3 * ramp
    press = icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table, b"A2B1": table})
    image = Image.new("CMYK", (32, 32), (255, 0, 0, 0))
    image.save("press.tif", icc_profile=press)
    expected = ImageCms.profileToProfile(image, io.BytesIO(press), ImageCms.createProfile("sRGB"), outputMode="RGB")
    assert seen("press.tif") == pytest.approx(expected.getpixel((0, 0)), abs=1)


def test_a_file_with_a_damaged_profile_is_skipped():
    Image.new("RGB", (32, 32), GREEN).save("a.png", icc_profile=b"no profile")
    assert "ICC profile is damaged" in found("a.png").skipped[0]


def test_a_profile_that_was_left_over_from_another_kind_of_image_does_not_apply():
    grey = icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": LINEAR_CURVE})
    Image.new("RGB", (32, 32), GREEN).save("a.png", icc_profile=grey)
    assert seen("a.png") == list(GREEN)


def test_a_cameras_adobe_rgb_is_converted_without_a_profile():
    exif = Image.Exif()
    exif.get_ifd(0x8769).update({0xA001: 0xFFFF, 0xA005: {1: "R03"}})
    Image.new("RGB", (32, 32), (200, 160, 120)).save("a.jpg", exif=exif, quality=100)
    # By colour-science 0.4.7.
    assert seen("a.jpg") == pytest.approx((215, 161, 119), abs=2)


@pytest.mark.parametrize(
    ("signal", "expected"),
    [((0.38, 0.38, 0.38), (101, 101, 101)), ((0.2, 0.2, 0.2), (46, 46, 46)), ((0.45, 0.6, 0.3), (93, 175, 70))],
)
def test_hlg_is_what_the_reference_display_shows(signal, expected):
    """The values are colour-science 0.4.7's: `eotf_BT2100_HLG(signal, L_W=1000) / 203`, converted to sRGB."""
    write_flat_video("a.mkv", np.array(signal), 9, colorspace=9, color_trc=18, color_primaries=9)
    assert seen("a.mkv") == pytest.approx(expected, abs=3)


def test_12_bits_in_16_are_scaled_where_the_file_says_so_and_else_skipped():
    image = Image.fromarray(np.full((32, 32), 2048, np.uint16))
    image.save("stated.tif", tiffinfo={281: 4095})
    assert seen("stated.tif") == list(GREY)
    image.save("grey.tif")
    write_video("colour.png", np.full((1, 32, 32, 3), 8, np.uint8), codec="png", pixels="rgb48be")
    for name in ("grey.tif", "colour.png"):
        assert "fewer bits" in found(name).skipped[0]


def test_the_transparent_level_of_16_bit_grey_is_white():
    Image.fromarray(np.full((32, 32), 9000, np.uint16)).save("a.png", transparency=9000)
    Image.fromarray(np.full((32, 32), 9001, np.uint16)).save("b.png", transparency=9000)
    assert seen("a.png") == [255] * 3
    assert seen("b.png") == [35] * 3


def test_heic_png_and_avif_are_read_by_their_code_points():
    signal = flat(pq(TO_BT2020 @ light(SKIN)), np.uint16)
    tags = {"color_primaries": 9, "transfer_characteristics": 16, "matrix_coefficients": 9, "full_range_flag": 1}
    pillow_heif.from_bytes("RGB;16", (32, 32), signal.tobytes()).save("a.heic", quality=-1, **tags)
    assert seen("a.heic") == pytest.approx(SKIN, abs=5)

    p3 = Image.fromarray(flat(srgb(TO_P3 @ light(SKIN))))
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"cICP", bytes([12, 13, 0, 1]))
    p3.save("b.png", pnginfo=chunks)
    assert seen("b.png") == pytest.approx(SKIN, abs=2)

    p3.save("c.avif", quality=100)
    Path("c.avif").write_bytes(Path("c.avif").read_bytes().replace(b"nclx\0\1", b"nclx\0\x0c"))
    assert seen("c.avif") == pytest.approx(SKIN, abs=3)


def test_a_heic_is_read_whatever_its_name_and_turned_once():
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (64, 32), GREEN)
    pillow_heif.from_pillow(image).save("a.jpg", exif=exif.tobytes(), quality=-1)
    probe = found("a.jpg").train[0].clip.probe
    assert (probe.width, probe.height) == (32, 64)
    assert seen("a.jpg") == pytest.approx(GREEN, abs=3)


def test_a_png_in_linear_light_is_read_by_its_gamma():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 100_000))
    Image.fromarray(flat(light(GREY))).save("a.png", pnginfo=chunks)
    assert seen("a.png") == pytest.approx(GREY, abs=2)


def write_float_tiff(name, colour):
    """Pillow writes none in colour."""
    content = np.full((32, 32, 3), colour, "<f4").tobytes()
    bits, formats = 8 + len(content), 14 + len(content)
    fields = [(256, 1, 32), (257, 1, 32), (258, 3, bits), (259, 1, 1), (262, 1, 2), (273, 1, 8), (277, 1, 3)]
    fields += [(278, 1, 32), (279, 1, len(content)), (339, 3, formats)]
    directory = b"".join(struct.pack("<HHII", tag, 3, count, value) for tag, count, value in fields)
    arrays = struct.pack("<7H", 32, 32, 32, 3, 3, 3, len(fields))
    Path(name).write_bytes(b"II*\0" + struct.pack("<I", formats + 6) + content + arrays + directory + bytes(4))


@pytest.mark.parametrize("white", [1, 255])
def test_floats_run_to_1_or_to_255(white):
    Image.fromarray(np.full((32, 32), 200 / 255 * white, np.float32)).save("grey.tif")
    write_float_tiff("green.tif", np.array(GREEN) / 255 * white)
    assert seen("grey.tif") == [200] * 3
    assert seen("green.tif") == list(GREEN)

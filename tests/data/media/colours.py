"""Writes files of one known colour in many colour spaces, using the standards' formulas and no xbackend code."""

import struct
from pathlib import Path

import av
import numpy as np

# The code points of ITU-T H.273, for matrices, primaries and transfer curves.
BT709 = 1
BT601 = 6
BT2020 = 9
P3 = 12
LOGARITHMIC = 9
SRGB = 13
PQ = 16
HLG = 18
_FULL_RANGE = 2

#: The weights of red and of blue in luma, by matrix.
_LUMA_WEIGHTS = {BT709: (0.2126, 0.0722), BT601: (0.299, 0.114), BT2020: (0.2627, 0.0593)}
_WHITE_NITS = 203

_ICC_HEADER_BYTES = 128
_ICC_VERSION_2_4 = 0x02400000
_D50_WHITE = struct.pack(">3i", 63190, 65536, 54061)


def srgb_to_light(colour):
    """Return the linear light of an 8-bit sRGB colour, with white at 1."""
    signal = np.array(colour) / 255
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def light_to_srgb(light):
    return np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def light_to_pq(light):
    power = (_WHITE_NITS * light / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def light_to_hlg(light):
    """Return the signal for which a display of 1000 nits gives `light`."""
    displayed = _WHITE_NITS / 1000 * light
    luminance = np.dot([0.2627, 0.6780, 0.0593], displayed)
    scene = displayed * luminance ** (1 / 1.2 - 1)

    dark = np.sqrt(3 * scene)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, dark, bright)


def plain_pixels(signal, dtype=np.uint8, size=(32, 32)):
    """Return (height, width, 3) of one colour, whose `signal` runs from 0 to 1."""
    width, height = size
    levels = np.round(np.asarray(signal) * np.iinfo(dtype).max)
    return np.full((height, width, 3), levels, dtype)


def _yuv_levels(signal, matrix, full_range):
    """Return the luma and the two chroma values of an RGB signal, on the scale of 8 bits."""
    red, _, blue = signal
    red_weight, blue_weight = _LUMA_WEIGHTS[matrix]
    luma = np.dot([red_weight, 1 - red_weight - blue_weight, blue_weight], signal)
    chroma = np.array([(blue - luma) / (2 - 2 * blue_weight), (red - luma) / (2 - 2 * red_weight)])

    if full_range:
        return np.array([255 * luma, *(128 + 255 * chroma)])
    return np.array([16 + 219 * luma, *(128 + 224 * chroma)])


def write_plain_video(name, signal, matrix, size=(32, 32), full_range=False, bits=10, **tags):
    """Write a lossless video of one colour, converted by `matrix`. The file states only `tags` and a full range."""
    levels = np.round(_yuv_levels(signal, matrix, full_range) * 2 ** (bits - 8))
    pixel_format = "yuv420p10le" if bits == 10 else "yuv420p"
    dtype = "<u2" if bits == 10 else np.uint8
    width, height = size

    with av.open(name, "w") as container:
        stream = container.add_stream("ffv1", 8, width=width, height=height, pix_fmt=pixel_format)
        if full_range:
            stream.codec_context.color_range = _FULL_RANGE
        for key, value in tags.items():
            setattr(stream.codec_context, key, value)

        for _ in range(5):
            frame = av.VideoFrame(width, height, pixel_format)
            for plane, level in zip(frame.planes, levels, strict=True):
                values = np.full_like(np.frombuffer(plane, dtype), level)
                plane.update(values.tobytes())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _fixed_point(values):
    """Return numbers as ICC stores them, with 16 bits on each side of the point."""
    return b"".join(struct.pack(">i", round(65536 * value)) for value in values)


def _icc_profile(device_class, colour_space, connection_space, tags):
    """Return an ICC profile: a header, a table of `tags`, and then their contents."""
    tags = tags | {b"wtpt": b"XYZ " + bytes(4) + _D50_WHITE}
    body_offset = _ICC_HEADER_BYTES + 4 + 12 * len(tags)

    table = struct.pack(">I", len(tags))
    body = b""
    for name, content in tags.items():
        table += name + struct.pack(">II", body_offset + len(body), len(content))
        body += content + bytes(-len(content) % 4)

    header = struct.pack(">I4xI", body_offset + len(body), _ICC_VERSION_2_4)
    header += device_class + colour_space + connection_space + bytes(12) + b"acsp"
    header = header.ljust(68, b"\0") + _D50_WHITE
    return header.ljust(_ICC_HEADER_BYTES, b"\0") + table + body


def display_p3_profile():
    srgb_parameters = _fixed_point([2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045])
    srgb_curve = b"para" + struct.pack(">IHH", 0, 3, 0) + srgb_parameters
    primaries = {
        b"r": (0.51512, 0.24120, -0.00105),
        b"g": (0.29198, 0.69225, 0.04189),
        b"b": (0.15710, 0.06657, 0.78407),
    }

    tags = {channel + b"TRC": srgb_curve for channel in primaries}
    for channel, xyz in primaries.items():
        tags[channel + b"XYZ"] = b"XYZ " + bytes(4) + _fixed_point(xyz)
    return _icc_profile(b"mntr", b"RGB ", b"XYZ ", tags)


def linear_grey_profile():
    linear_curve = b"curv" + bytes(8)
    return _icc_profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": linear_curve})


def red_cyan_cmyk_profile():
    """Return the CMYK profile of a press whose cyan prints red, so that no naive conversion can pass for it."""
    # The table has a Lab colour for each combination of the four inks.
    corners = b""
    for corner in range(16):
        has_cyan = corner & 8
        has_black = corner & 1
        if has_black:
            corners += bytes([0, 128, 128])
        elif has_cyan:
            corners += bytes([130, 190, 170])
        else:
            corners += bytes([255, 128, 128])

    # It has 4 inputs, 3 outputs and 2 points along each axis. Its matrix and its curves change nothing.
    ramp = bytes(range(256))
    header = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + _fixed_point(np.eye(3).flat)
    table = header + 4 * ramp + corners + 3 * ramp
    return _icc_profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table, b"A2B1": table})


def write_float_tiff(name, colour):
    """Write 32x32 pixels of one colour as an RGB TIFF of floats, which Pillow cannot write."""
    pixels = np.full((32, 32, 3), colour, "<f4").tobytes()
    bits_per_sample = struct.pack("<3H", 32, 32, 32)
    sample_formats = struct.pack("<3H", 3, 3, 3)

    pixels_offset = 8
    bits_offset = pixels_offset + len(pixels)
    formats_offset = bits_offset + len(bits_per_sample)
    directory_offset = formats_offset + len(sample_formats)

    # Each field has a tag, a count, and its value or the offset of its values.
    fields = [
        (256, 1, 32),  # The width.
        (257, 1, 32),  # The height.
        (258, 3, bits_offset),
        (259, 1, 1),  # No compression.
        (262, 1, 2),  # RGB.
        (273, 1, pixels_offset),
        (277, 1, 3),  # The samples per pixel.
        (278, 1, 32),  # The rows per strip.
        (279, 1, len(pixels)),
        (339, 3, formats_offset),
    ]
    short_type = 3
    directory = struct.pack("<H", len(fields))
    for tag, count, value in fields:
        directory += struct.pack("<HHII", tag, short_type, count, value)

    header = b"II*\0" + struct.pack("<I", directory_offset)
    Path(name).write_bytes(header + pixels + bits_per_sample + sample_formats + directory + bytes(4))

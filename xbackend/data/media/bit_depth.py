"""Scales 16-bit and floating-point images to 8 bits.

Pillow's own conversion clips 16-bit grey to white, and rounds floats between 0 and 1 to black. This module scales by
the white level instead, which is the stored value that means white, such as 4095 for 12-bit data.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin

from xbackend.data.media.colour import ColourConversionError, UnreliableColoursError

_WHITE_8_BITS = 255
_WHITE_12_BITS = 4095
_WHITE_14_BITS = 16383
_WHITE_16_BITS = 65535

#: Floats run from 0 to 1, with some overshoot from sharpening or highlights. If any is larger, they run to 255.
_MAX_FLOAT_OVERSHOOT = 4
_LOWEST_FLOAT = -0.5
_HIGHEST_FLOAT = 256

_UNSCALED_DATA = (
    "it is stored in 16 bits but nearly black, like data of fewer bits that was not scaled. Scale it, or save it in 8 "
    "bits if it is meant to be this dark"
)


def read_white_level(opened: Image.Image) -> int | None:
    """Return the value of white in a TIFF or a 16-bit PNG, and else None. Call this before the pixels are loaded."""
    if isinstance(opened, TiffImagePlugin.TiffImageFile):
        bits = np.max(opened.tag_v2.get(ExifTags.Base.BitsPerSample, 1))
        full_scale: int = 2 ** int(bits) - 1
        max_sample_value = int(np.max(opened.tag_v2.get(ExifTags.Base.MaxSampleValue, full_scale)))

        # Some programs store the brightest pixel here. The tag is the white level only if it has the form 2**n - 1.
        is_full_scale_of_some_depth = max_sample_value > 0 and (max_sample_value + 1).bit_count() == 1
        if is_full_scale_of_some_depth and opened.mode.startswith("I;16"):
            return max_sample_value
        return full_scale

    if isinstance(opened, PngImagePlugin.PngImageFile) and any(";16" in str(tile.args) for tile in opened.tile):
        return _WHITE_16_BITS
    return None


def to_8_bits(image: Image.Image, white_level: int | None) -> Image.Image:
    """Return `image` with 8 bits per channel. `white_level` is the value of white in its file, if that is known."""
    if image.mode == "F":
        return Image.fromarray(floats_to_8_bits(np.asarray(image)))
    if image.mode.startswith("I"):
        return _deep_grey_to_8_bits(image, min(white_level or _WHITE_16_BITS, _WHITE_16_BITS))

    if white_level == _WHITE_16_BITS and image.mode in ("RGB", "RGBA"):
        # Pillow has already reduced the pixels to their high bytes, but not the transparent colour in `image.info`.
        brightest = np.asarray(image)[..., :3].max()
        if 0 < brightest <= _WHITE_12_BITS >> 8:
            raise UnreliableColoursError(_UNSCALED_DATA)
        if "transparency" in image.info:
            image.info["transparency"] = tuple(level >> 8 for level in image.info["transparency"])
    return image


def floats_to_8_bits(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Scale floats that run from 0 to 1, or from 0 to 255. Raises ColourConversionError for any other range."""
    if not np.isfinite(values).all() or values.max() > _HIGHEST_FLOAT or values.min() < _LOWEST_FLOAT:
        raise ColourConversionError("its floats run neither from 0 to 1 nor from 0 to 255. Save it in 8 or 16 bits")

    scale = _WHITE_8_BITS if values.max() <= _MAX_FLOAT_OVERSHOOT else 1
    return (values * scale).round().clip(0, _WHITE_8_BITS).astype(np.uint8)


def _deep_grey_to_8_bits(image: Image.Image, white_level: int) -> Image.Image:
    """Scale a greyscale image of 16-bit or 32-bit integers so that `white_level` becomes 255.

    The white level is corrected if the pixels contradict it. A 16-bit image that uses only 12 bits, or peaks exactly at
    the 14-bit maximum, is probably unscaled sensor data, and raises UnreliableColoursError.
    """
    levels = np.asarray(image)
    brightest = levels.max()
    if levels.min() < 0 or brightest > _WHITE_16_BITS:
        raise ColourConversionError(
            "its values are signed or above 16 bits, so the value of white is unknown. Save it in 8 or 16 bits"
        )

    # Mode I has 32-bit integers, which programs fill with values of any depth.
    if image.mode == "I" and brightest <= _WHITE_8_BITS:
        white_level = _WHITE_8_BITS
    elif brightest > white_level:
        white_level = _WHITE_16_BITS

    looks_unscaled = 0 < brightest <= _WHITE_12_BITS or brightest == _WHITE_14_BITS
    if white_level == _WHITE_16_BITS and looks_unscaled:
        raise UnreliableColoursError(_UNSCALED_DATA)

    scaled = levels * (_WHITE_8_BITS / white_level)
    grey = Image.fromarray(scaled.round().astype(np.uint8))
    if "transparency" in image.info:
        is_opaque = levels != image.info["transparency"]
        grey.putalpha(Image.fromarray(is_opaque))
    return grey

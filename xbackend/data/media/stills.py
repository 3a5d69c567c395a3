"""Reading what Pillow reads as a viewer shows it: upright, in sRGB, and on white where it is transparent."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from xbackend.data.media.colour import (
    ColourTags,
    DoubtfulColours,
    UnknownColours,
    adobe_rgb_to_srgb,
    profile_to_srgb,
    signal_to_srgb,
)
from xbackend.data.media.container import open_video

#: A PNG names its colours before its pixels, and so within about this many bytes.
_HEADER_BYTES = 1 << 16
#: Floats run from 0 to 1, with some overshoot from sharpening or highlights. Larger ones run to 255.
_MOST_OVERSHOOT = 4
_SRGB_GAMMA = 1 / 2.2
#: What Exif's ColorSpace says of a picture that is not in sRGB.
_UNCALIBRATED = 0xFFFF
_LARGEST_OF_12_BITS = 4095
_LARGEST_OF_14_BITS = 16383
_LARGEST_OF_16_BITS = 65535

_FEWER_BITS = (
    "it is stored in 16 bits but nearly black, like data of fewer bits that was not scaled. Scale it, or save it in 8 "
    "bits if it is meant to be so dark"
)
_PAGES = "have several pages, of which only the first is used"


@dataclass(frozen=True)
class Still:
    #: In RGB.
    image: Image.Image
    #: What may be wrong with it, as the rest of a sentence about files.
    doubt: str | None = None
    #: Why its colours are not to be trusted.
    flaw: str | None = None


def open_image(path: str) -> Image.Image:
    """By its content, whatever its ending says."""
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        if path.lower().endswith((".tif", ".tiff")):
            return _float_tiff(path)
    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(path)


def _float_tiff(path: str) -> Image.Image:
    """Pillow reads floats in grey only."""
    import av

    try:
        # FFmpeg's own guess at the format is often wrong for these.
        frames = av.CodecContext.create("tiff", "r").decode(av.Packet(Path(path).read_bytes()))
    except av.FFmpegError:
        frames = []
    frame = next(iter(frames), None)
    if not isinstance(frame, av.VideoFrame) or not frame.format.name.startswith(("rgbf32", "rgbaf32")):
        raise ValueError("or it is a kind of TIFF that cannot be read")
    channels = len(frame.format.components)
    content = bytes(frame.planes[0])
    rows = np.frombuffer(content, ">f4" if frame.format.is_big_endian else "<f4").reshape(frame.height, -1)
    image = Image.fromarray(_from_floats(rows[:, : frame.width * channels].reshape(frame.height, -1, channels)))
    icc_profile = frame.side_data.get("ICC_PROFILE")
    if icc_profile is not None:
        image.info["icc_profile"] = bytes(icc_profile)
    return image


def read_still(path: str) -> Still:
    with open_image(path) as image:
        still = shown(image, stated_colours(path, image))
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            return replace(still, doubt=_PAGES)
        return still


def stated_colours(path: str, image: Image.Image) -> ColourTags:
    """The code points in a HEIC, AVIF or PNG file."""
    nclx = image.info.get("nclx_profile")
    if nclx:
        return ColourTags(nclx["color_primaries"], nclx["transfer_characteristics"])
    if image.format == "PNG":
        with open(path, "rb") as file:
            if b"\0\0\0\4cICP" not in file.read(_HEADER_BYTES).partition(b"IDAT")[0]:
                return ColourTags()
    elif image.format != "AVIF":
        return ColourTags()
    # Pillow does not pass them on for these two.
    with open_video(path) as (_, stream):
        return ColourTags(stream.codec_context.color_primaries, stream.codec_context.color_trc)


def shown(opened: Image.Image, tags: ColourTags) -> Still:
    """The frame at which `opened` stands."""
    try:
        return Still(_converted(opened, tags))
    except DoubtfulColours as error:
        stored = ImageOps.exif_transpose(opened)
        if stored.mode.startswith("I"):
            stored = Image.fromarray((np.asarray(stored) >> 8).astype(np.uint8))
        return Still(on_white(stored.convert("RGBA")), flaw=str(error))


def _converted(opened: Image.Image, tags: ColourTags) -> Image.Image:
    white = _white_level(opened)
    image = _in_8_bits(ImageOps.exif_transpose(opened), white)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    elif image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    image = _in_srgb(image, opened, tags)
    if alpha is not None:
        image.putalpha(alpha)
    return on_white(image)


def _in_srgb(image: Image.Image, opened: Image.Image, tags: ColourTags) -> Image.Image:
    # Pillow has converted Lab already.
    icc_profile = None if opened.mode == "LAB" else opened.info.get("icc_profile")
    if tags.is_hdr or not (icc_profile or tags.is_srgb):
        return signal_to_srgb(_in_16_bits(image, opened), tags)
    if icc_profile:
        return profile_to_srgb(image, icc_profile)
    image = image.convert("RGB")
    gamma = opened.info.get("gamma")
    if gamma and "srgb" not in opened.info and abs(gamma - _SRGB_GAMMA) > 0.02:
        return image.point(lambda level: round(255 * (level / 255) ** (_SRGB_GAMMA / gamma)))
    return adobe_rgb_to_srgb(image) if _is_marked_adobe_rgb(opened) else image


def _in_16_bits(image: Image.Image, opened: Image.Image) -> NDArray[np.uint16]:
    """In RGB. A deep HEIC is read again, since the 8 bits that Pillow keeps are too coarse for HDR's curves."""
    if (
        isinstance(opened, ImageFile.ImageFile)
        and opened.format == "HEIF"
        and opened.info.get("bit_depth", 8) > 8
        and image.mode == "RGB"
    ):
        import pillow_heif

        return np.asarray(pillow_heif.open_heif(opened.filename, convert_hdr_to_8bit=False))[..., :3]
    return np.asarray(image.convert("RGB")).astype(np.uint16) * np.uint16(257)


def _is_marked_adobe_rgb(image: Image.Image) -> bool:
    """Cameras say so in Exif, and embed no profile."""
    exif = image.getexif()
    details = exif.get_ifd(ExifTags.IFD.Exif)
    if ExifTags.IFD.Interop not in details or details.get(ExifTags.Base.ColorSpace) != _UNCALIBRATED:
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _white_level(opened: Image.Image) -> int | None:
    """As a TIFF or a PNG stores it. This must be asked before the pixels are loaded."""
    if isinstance(opened, TiffImagePlugin.TiffImageFile):
        bits = np.max(opened.tag_v2.get(ExifTags.Base.BitsPerSample, 1))
        white = 2 ** int(bits) - 1
        stated = int(np.max(opened.tag_v2.get(ExifTags.Base.MaxSampleValue, white)))
        # Some programs state the brightest pixel here, which is not white.
        is_bit_depth = stated > 0 and stated & (stated + 1) == 0
        return stated if is_bit_depth and opened.mode.startswith("I;16") else white
    if isinstance(opened, PngImagePlugin.PngImageFile) and any(";16" in str(tile.args) for tile in opened.tile):
        return _LARGEST_OF_16_BITS
    return None


def _in_8_bits(image: Image.Image, white: int | None) -> Image.Image:
    """Pillow would clip 16-bit grey to white, and round floats to black."""
    if image.mode == "F":
        return Image.fromarray(_from_floats(np.asarray(image)))
    if image.mode.startswith("I"):
        return _from_deep_grey(image, min(white or _LARGEST_OF_16_BITS, _LARGEST_OF_16_BITS))
    if white == _LARGEST_OF_16_BITS and image.mode in ("RGB", "RGBA"):
        # Pillow has kept the high byte of each value, except in the colour that is transparent.
        if 0 < np.asarray(image)[..., :3].max() <= _LARGEST_OF_12_BITS >> 8:
            raise DoubtfulColours(_FEWER_BITS)
        if "transparency" in image.info:
            image.info["transparency"] = tuple(level >> 8 for level in image.info["transparency"])
    return image


def _from_deep_grey(image: Image.Image, white: int) -> Image.Image:
    levels = np.asarray(image)
    brightest = levels.max()
    if levels.min() < 0 or brightest > _LARGEST_OF_16_BITS:
        raise UnknownColours("its values are signed or above 16 bits, so no level is white. Save it in 8 or 16 bits")
    if image.mode == "I" and brightest <= 255:
        white = 255
    elif brightest > white:
        white = _LARGEST_OF_16_BITS
    if white == _LARGEST_OF_16_BITS and (0 < brightest <= _LARGEST_OF_12_BITS or brightest == _LARGEST_OF_14_BITS):
        raise DoubtfulColours(_FEWER_BITS)
    grey = Image.fromarray((levels * (255 / white)).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return grey


def _from_floats(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    if not np.isfinite(values).all() or values.max() > 256 or values.min() < -0.5:
        raise UnknownColours("its floats run neither from 0 to 1 nor from 0 to 255. Save it in 8 or 16 bits")
    scale = 255 if values.max() <= _MOST_OVERSHOOT else 1
    return (values * scale).round().clip(0, 255).astype(np.uint8)


def on_white(image: Image.Image) -> Image.Image:
    """From RGB or RGBA."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")

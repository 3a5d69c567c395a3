"""Reads an image through Pillow as a viewer shows it: upright, in sRGB, and on white where it is transparent."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from xbackend.data.media.bit_depth import floats_to_8_bits, read_white_level, to_8_bits
from xbackend.data.media.colour import (
    LEVELS_16_PER_8,
    ColourTags,
    UnreliableColoursError,
    adobe_rgb_to_srgb,
    profile_to_srgb,
    signal_to_srgb,
)
from xbackend.data.media.container import open_video

#: A PNG names its colours before its pixels, and so within about this many bytes.
_PNG_HEADER_BYTES = 1 << 16
#: The first bytes (length and name) of the chunk that has a PNG's colour tags.
_PNG_CICP_CHUNK = b"\0\0\0\4cICP"
_SRGB_GAMMA = 1 / 2.2
_GAMMA_TOLERANCE = 0.02

#: In Exif, these two values together mark a picture in Adobe RGB.
_UNCALIBRATED_COLOUR_SPACE = 0xFFFF
_ADOBE_RGB_INTEROP_INDEX = "R03"

_SEVERAL_PAGES = "have several pages, of which only the first is used"


@dataclass(frozen=True)
class Still:
    """A decoded image, in RGB."""

    image: Image.Image
    #: A warning about a usable image, or None. It completes "3 file(s) ...", as in "have several pages".
    warning: str | None = None
    #: Why the image's colours are probably wrong, such as a damaged ICC profile, or None.
    colour_problem: str | None = None


def read_still(path: str) -> Still:
    """Return the image at `path`, or the first frame or page of a file that has several."""
    with open_image(path) as opened:
        still = render_frame(opened, read_colour_tags(path, opened))
        if opened.format == "TIFF" and getattr(opened, "n_frames", 1) > 1:
            return replace(still, warning=_SEVERAL_PAGES)
        return still


def open_image(path: str) -> Image.Image:
    """Open an image by its content, whatever its extension says."""
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        if path.lower().endswith((".tif", ".tiff")):
            return _open_float_tiff(path)

    import pillow_heif

    pillow_heif.register_heif_opener()
    return Image.open(path)


def _open_float_tiff(path: str) -> Image.Image:
    """Read a TIFF of floats in colour through FFmpeg, since Pillow reads floats in grey only."""
    import av

    # The decoder is named, since FFmpeg's own guess at the format is often wrong for these files.
    decoder = av.CodecContext.create("tiff", "r")
    try:
        frames = decoder.decode(av.Packet(Path(path).read_bytes()))
    except av.FFmpegError:
        frames = []

    frame = next(iter(frames), None)
    if not isinstance(frame, av.VideoFrame) or not frame.format.name.startswith(("rgbf32", "rgbaf32")):
        raise ValueError("or it is a kind of TIFF that cannot be read")

    # FFmpeg pads each row of a plane.
    dtype = ">f4" if frame.format.is_big_endian else "<f4"
    channels = len(frame.format.components)
    padded_rows = np.frombuffer(bytes(frame.planes[0]), dtype).reshape(frame.height, -1)
    values = padded_rows[:, : frame.width * channels].reshape(frame.height, frame.width, channels)

    image = Image.fromarray(floats_to_8_bits(values))
    icc_profile = frame.side_data.get("ICC_PROFILE")
    if icc_profile is not None:
        image.info["icc_profile"] = bytes(icc_profile)
    return image


def read_colour_tags(path: str, opened: Image.Image) -> ColourTags:
    """Return the primaries and the curve that a HEIC, AVIF or PNG file names. Other formats have no such tags."""
    heic_tags = opened.info.get("nclx_profile")
    if heic_tags:
        return ColourTags(heic_tags["color_primaries"], heic_tags["transfer_characteristics"])

    # Pillow does not pass the tags of AVIF and PNG on, and FFmpeg does.
    if opened.format == "AVIF" or (opened.format == "PNG" and _png_has_colour_tags(path)):
        with open_video(path) as video:
            return ColourTags(video.stream.codec_context.color_primaries, video.stream.codec_context.color_trc)
    return ColourTags()


def _png_has_colour_tags(path: str) -> bool:
    with open(path, "rb") as file:
        before_pixels = file.read(_PNG_HEADER_BYTES).partition(b"IDAT")[0]
    return _PNG_CICP_CHUNK in before_pixels


def render_frame(opened: Image.Image, tags: ColourTags) -> Still:
    """Convert the current frame of the file `opened` to upright 8-bit sRGB.

    `tags` are the primaries and the transfer curve that the file declares. If the colours cannot be converted reliably,
    the stored values are used, and the reason is returned in `Still.colour_problem`.
    """
    try:
        return Still(_convert_frame(opened, tags))
    except UnreliableColoursError as error:
        stored = ImageOps.exif_transpose(opened)
        if stored.mode.startswith("I"):
            high_bytes = np.asarray(stored) >> 8
            stored = Image.fromarray(high_bytes.astype(np.uint8))
        return Still(composite_on_white(stored.convert("RGBA")), colour_problem=str(error))


def composite_on_white(image: Image.Image) -> Image.Image:
    """Return an RGB or RGBA image as RGB, with white behind what is transparent."""
    if image.mode == "RGB":
        return image

    background = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(background, image).convert("RGB")


def _convert_frame(opened: Image.Image, tags: ColourTags) -> Image.Image:
    """Rotate the current frame by its Exif tag, scale it to 8 bits, convert it to sRGB, and put it on white."""
    white_level = read_white_level(opened)
    image = to_8_bits(ImageOps.exif_transpose(opened), white_level)

    # Transparency is set aside while the colours are converted.
    alpha = None
    if image.has_transparency_data:
        colour_mode = "L" if image.mode in ("L", "LA") else "RGB"
        image = image.convert(f"{colour_mode}A")
        alpha = image.getchannel("A")
        image = image.convert(colour_mode)
    elif image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")

    image = _convert_colours(image, opened, tags)
    if alpha is not None:
        image.putalpha(alpha)
    return composite_on_white(image)


def _convert_colours(image: Image.Image, opened: Image.Image, tags: ColourTags) -> Image.Image:
    """Convert `image`, which has the pixels of the file `opened`, to sRGB.

    The first of these that the file has decides: HDR `tags`, an ICC profile, other non-sRGB `tags`, a PNG gamma, or an
    Exif mark for Adobe RGB. An image with none of them is assumed to be in sRGB already.
    """
    # Pillow has converted Lab already.
    icc_profile = None if opened.mode == "LAB" else opened.info.get("icc_profile")
    if icc_profile and not tags.is_hdr:
        return profile_to_srgb(image, icc_profile)
    if not tags.is_srgb:
        return signal_to_srgb(_read_16_bit_signal(image, opened), tags)

    image = image.convert("RGB")
    png_gamma = opened.info.get("gamma")
    if png_gamma and "srgb" not in opened.info and abs(png_gamma - _SRGB_GAMMA) > _GAMMA_TOLERANCE:
        exponent = _SRGB_GAMMA / png_gamma
        return image.point(lambda level: round(255 * (level / 255) ** exponent))
    if _is_marked_adobe_rgb(opened):
        return adobe_rgb_to_srgb(image)
    return image


def _read_16_bit_signal(image: Image.Image, opened: Image.Image) -> NDArray[np.uint16]:
    """Return (height, width, 3). A deep HEIC is read again, since Pillow's 8 bits are too coarse for HDR's curves."""
    is_deep_heic = opened.format == "HEIF" and opened.info.get("bit_depth", 8) > 8
    if is_deep_heic and image.mode == "RGB" and isinstance(opened, ImageFile.ImageFile):
        import pillow_heif

        deep_image = pillow_heif.open_heif(opened.filename, convert_hdr_to_8bit=False)
        return np.asarray(deep_image)[..., :3]

    levels = np.asarray(image.convert("RGB")).astype(np.uint16)
    return levels * np.uint16(LEVELS_16_PER_8)


def _is_marked_adobe_rgb(opened: Image.Image) -> bool:
    """Return whether Exif says that the picture is in Adobe RGB. Cameras say so there, and embed no profile."""
    exif = opened.getexif()
    details = exif.get_ifd(ExifTags.IFD.Exif)
    if ExifTags.IFD.Interop not in details or details.get(ExifTags.Base.ColorSpace) != _UNCALIBRATED_COLOUR_SPACE:
        return False

    interop = exif.get_ifd(ExifTags.IFD.Interop)
    return interop.get(ExifTags.Interop.InteropIndex) == _ADOBE_RGB_INTEROP_INDEX

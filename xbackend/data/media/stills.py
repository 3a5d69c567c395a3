"""Reading what Pillow reads as a viewer shows it: upright, in sRGB, and on white where it is transparent."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from xbackend.data.media.colour import ColourTags, UnknownColours, profile_to_srgb, signal_to_srgb
from xbackend.data.media.container import open_video

#: A PNG names its colours before its pixels, and so within about this many bytes.
_HEADER_BYTES = 1 << 16
#: Floats run from 0 to 1, with some overshoot from sharpening or highlights. Larger ones run to 255.
_MOST_OVERSHOOT = 4
_SRGB_GAMMA = 1 / 2.2

_BAD_PROFILE = "have an ICC profile that is damaged or made for another kind of image, and are read without it"
_NO_PROFILE = "are marked as Adobe RGB but have no ICC profile, and are read as sRGB. Export them with the profile"
_PAGES = "have several pages, of which only the first is used"


@dataclass(frozen=True)
class Still:
    #: In RGB.
    image: Image.Image
    #: What may be wrong with it, as the rest of a sentence about files.
    doubt: str | None = None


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
            return Still(still.image, _PAGES)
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
    image = _in_8_bits(ImageOps.exif_transpose(opened))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA") else "RGBA")
        alpha = image.getchannel("A")
        image = image.convert(image.mode.removesuffix("A"))
    elif image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    still = _in_srgb(image, opened, tags)
    if alpha is None:
        return still
    still.image.putalpha(alpha)
    return Still(on_white(still.image), still.doubt)


def _in_srgb(image: Image.Image, opened: Image.Image, tags: ColourTags) -> Still:
    # Pillow has converted Lab already.
    icc_profile = None if opened.mode == "LAB" else opened.info.get("icc_profile")
    if tags.is_hdr or not (icc_profile or tags.is_srgb):
        return Still(signal_to_srgb(_in_16_bits(image, opened), tags))
    if icc_profile:
        converted = profile_to_srgb(image, icc_profile)
        return Still(converted) if converted else Still(image.convert("RGB"), _BAD_PROFILE)
    image = image.convert("RGB")
    gamma = opened.info.get("gamma")
    if gamma and "srgb" not in opened.info and abs(gamma - _SRGB_GAMMA) > 0.02:
        return Still(image.point(lambda level: round(255 * (level / 255) ** (_SRGB_GAMMA / gamma))))
    return Still(image, _NO_PROFILE if _is_marked_adobe_rgb(opened) else None)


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
    if ExifTags.IFD.Interop not in exif.get_ifd(ExifTags.IFD.Exif):
        return False
    return exif.get_ifd(ExifTags.IFD.Interop).get(ExifTags.Interop.InteropIndex) == "R03"


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grey to white, and round floats to black."""
    if image.mode == "F":
        return Image.fromarray(_from_floats(np.asarray(image)))
    if not image.mode.startswith("I"):
        return image
    levels = np.asarray(image)
    if levels.min() < 0 or levels.max() > 65535:
        raise UnknownColours("its values are signed or above 16 bits, so no level is white. Save it in 8 or 16 bits")
    is_8_bit = image.mode == "I" and levels.max() <= 255
    return Image.fromarray((levels if is_8_bit else (levels / 257).round()).astype(np.uint8))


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

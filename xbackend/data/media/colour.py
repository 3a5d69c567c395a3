"""Converts the colours of images and video frames to sRGB, in which the models were trained.

LittleCMS applies ICC profiles, FFmpeg converts YUV matrices, ranges and primaries, and `transfer_curves` tone-maps HDR.
As in ITU-R BT.2100, a signal is RGB data that is still encoded by a transfer curve, and light is linear.
"""

import io
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from xbackend.data.media.transfer_curves import (
    hlg_to_light,
    light_to_srgb,
    linear_to_srgb,
    pq_to_light,
    roll_off_highlights,
)

if TYPE_CHECKING:
    from av import VideoFrame

# The code points of ITU-T H.273, with which videos, HEIC, AVIF and PNG name their colours.
_UNSPECIFIED = 2
_BT2020_PRIMARIES = 9
_LINEAR_TRANSFER = 8
_PQ_TRANSFER = 16
_HLG_TRANSFER = 18
_BT709_MATRIX = 1
_BT2020_MATRIX = 9
#: FFmpeg's names for the primaries that are visibly not sRGB's. Players show those of SD television unconverted.
_WIDE_PRIMARIES = {8: "film", _BT2020_PRIMARIES: "bt2020", 10: "smpte428", 11: "smpte431", 12: "smpte432"}
_UNREADABLE_TRANSFERS = {9: "logarithmic", 10: "logarithmic", 17: "SMPTE 428"}

#: Players assume BT.709 for an untagged video if its long side reaches the first size, or its short side exceeds the
#: second.
_SHORTEST_HD_LONG_SIDE = 1280
_LONGEST_SD_SHORT_SIDE = 576

_ADOBE_RGB_GAMMA = 563 / 256
#: Converts linear Adobe RGB to linear sRGB. The two spaces differ only in their green primary.
_ADOBE_RGB_TO_SRGB = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]], np.float32)

#: Pillow's mode for each colour space of an ICC profile.
_MODE_OF_PROFILE = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}
#: The factor that scales an 8-bit value to 16 bits, 65535 / 255.
LEVELS_16_PER_8 = 257


class ColourConversionError(Exception):
    """A file's colours cannot be converted. The message says why."""


class UnreliableColoursError(ColourConversionError):
    """A file's stored values could be used without conversion, but the colours would probably be wrong."""


@dataclass(frozen=True, slots=True)
class ColourTags:
    """The H.273 code points of a picture's primaries and transfer curve."""

    primaries: int = _UNSPECIFIED
    transfer: int = _UNSPECIFIED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ_TRANSFER, _HLG_TRANSFER)

    @property
    def is_srgb(self) -> bool:
        """Whether the picture needs no conversion. As in viewers, SDR video's curve is treated as sRGB."""
        has_other_curve = self.is_hdr or self.transfer == _LINEAR_TRANSFER or self.transfer in _UNREADABLE_TRANSFERS
        return not has_other_curve and self.primaries not in _WIDE_PRIMARIES


def frame_to_srgb(frame: "VideoFrame", needed_scale: float = 1) -> Image.Image:
    """Return a video frame as an sRGB image in the mode RGB or RGBA, or raise ColourConversionError.

    `needed_scale` is the factor by which the caller will resize the image. A frame that needs a costly conversion, such
    as HDR, is first reduced to twice that size. A frame without a YUV matrix may have its `colorspace` set in place.
    """
    tags = ColourTags(frame.color_primaries, frame.color_trc)
    if _is_dolby_vision_only(frame):
        raise ColourConversionError("it is Dolby Vision with no HDR10, HLG or SDR layer. Export it as one of these")
    if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb:
        _set_default_matrix(frame, tags)

    has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    if tags.is_srgb:
        return Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))

    # Twice the needed size leaves the final resize enough detail.
    scale = min(2 * needed_scale, 1)
    deep_frame = frame.reformat(
        width=max(round(frame.width * scale), 1),
        height=max(round(frame.height * scale), 1),
        # The packed 16-bit formats are far less exact in FFmpeg's scaler than these planar ones.
        format="gbrap16le" if has_alpha else "gbrp16le",
        interpolation="BICUBIC",
    )
    signal = deep_frame.to_ndarray().astype(np.uint16, copy=False)

    image = signal_to_srgb(signal[..., :3], tags)
    if has_alpha:
        alpha = (signal[..., 3] >> 8).astype(np.uint8)
        image.putalpha(Image.fromarray(alpha))
    return image


def _is_dolby_vision_only(frame: "VideoFrame") -> bool:
    """Return whether the frame is in Dolby's own colour space, which names no matrix."""
    if frame.colorspace != _UNSPECIFIED or frame.format.name != "yuv420p10le":
        return False
    return bool(frame.side_data.get("DOVI_RPU_BUFFER"))


def _set_default_matrix(frame: "VideoFrame", tags: ColourTags) -> None:
    """Set an untagged frame's YUV matrix to what players assume. FFmpeg would use BT.601 at every size."""
    short_side, long_side = sorted((frame.width, frame.height))
    if tags.is_hdr or tags.primaries == _BT2020_PRIMARIES:
        frame.colorspace = _BT2020_MATRIX
    elif long_side >= _SHORTEST_HD_LONG_SIDE or short_side > _LONGEST_SD_SHORT_SIDE:
        frame.colorspace = _BT709_MATRIX


def signal_to_srgb(signal: NDArray[np.uint16], tags: ColourTags) -> Image.Image:
    """Return an RGB image of `signal`, which is (height, width, 3) in the primaries and the curve that `tags` name."""
    if tags.transfer in _UNREADABLE_TRANSFERS:
        curve = _UNREADABLE_TRANSFERS[tags.transfer]
        raise ColourConversionError(f"its {curve} transfer curve cannot be read. Export it as SDR")

    if tags.is_hdr:
        light = pq_to_light(signal) if tags.transfer == _PQ_TRANSFER else hlg_to_light(signal)
        signal = light_to_srgb(roll_off_highlights(light))
    elif tags.transfer == _LINEAR_TRANSFER:
        signal = linear_to_srgb(signal)

    primaries = tags.primaries
    if tags.is_hdr and primaries == _UNSPECIFIED:
        primaries = _BT2020_PRIMARIES
    if primaries in _WIDE_PRIMARIES:
        signal = _convert_primaries(signal, _WIDE_PRIMARIES[primaries])
    return _to_8_bit_image(signal)


def _to_8_bit_image(signal: NDArray[np.uint16]) -> Image.Image:
    return Image.fromarray((signal / LEVELS_16_PER_8).round().astype(np.uint8))


def _convert_primaries(signal: NDArray[np.uint16], primaries: str) -> NDArray[np.uint16]:
    """Convert a signal in the sRGB curve from `primaries` to sRGB's own, through FFmpeg's colorspace filter."""
    import av

    # The filter takes YUV, with even sides.
    height, width, _ = signal.shape
    padded = np.pad(signal, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    frame = av.VideoFrame.from_ndarray(padded, "gbrp16le")
    frame = frame.reformat(format="yuv444p12le", dst_colorspace="ITU709", dst_color_range="JPEG")

    input_options = f"iprimaries={primaries}:itrc=srgb:ispace=bt709:irange=pc"
    output_options = "primaries=bt709:trc=srgb:space=bt709:range=pc"
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    converter = graph.add("colorspace", f"{input_options}:{output_options}")
    graph.link_nodes(source, converter, graph.add("buffersink")).configure()

    graph.vpush(frame)
    converted = graph.vpull().to_ndarray(format="gbrp16le")
    return converted[:height, :width].astype(np.uint16, copy=False)


def adobe_rgb_to_srgb(image: Image.Image) -> Image.Image:
    """Convert an RGB image that is in Adobe RGB. Colours outside sRGB are clipped."""
    light_of_level = np.linspace(0, 1, 256, dtype=np.float32) ** _ADOBE_RGB_GAMMA
    light = light_of_level[np.asarray(image)] @ _ADOBE_RGB_TO_SRGB.T
    return _to_8_bit_image(light_to_srgb(light.clip(0, 1)))


def profile_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """Return an L, RGB or CMYK image as RGB, through its ICC profile."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        profile_mode = _MODE_OF_PROFILE.get(profile.profile.xcolor_space.strip())
        if image.mode == "L" and profile_mode == "RGB":
            image = image.convert("RGB")
        if image.mode != profile_mode:
            # A program has converted the pixels, and kept the old profile. Viewers ignore it too.
            return image.convert("RGB")

        converted = ImageCms.profileToProfile(
            image,
            profile,
            ImageCms.createProfile("sRGB"),
            renderingIntent=ImageCms.Intent.RELATIVE_COLORIMETRIC,
            outputMode="RGB",
            flags=ImageCms.Flags.BLACKPOINTCOMPENSATION,
        )
    except (OSError, ImageCms.PyCMSError):
        raise UnreliableColoursError(
            "its ICC profile is damaged, so its colours are unknown. Export it again, or strip the profile for sRGB"
        ) from None

    assert converted is not None  # Pillow returns None only where it converts in place.
    return converted

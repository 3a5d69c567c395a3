"""Converting a picture's colours to sRGB, in which the models were trained.

LittleCMS applies ICC profiles, and FFmpeg converts matrices, ranges and primaries. Only the HDR curves are computed
here: FFmpeg 8 either clips every highlight, or dims diffuse white to a grey of 150 to make room for them.
"""

import functools
import io
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

if TYPE_CHECKING:
    from av import VideoFrame

# The code points of ITU-T H.273, with which videos, HEIC, AVIF and PNG name their colours.
_UNSPECIFIED = 2
_BT2020_PRIMARIES = 9
#: FFmpeg's names for those that are visibly not sRGB's. Players show the primaries of SD television unconverted.
_WIDE_PRIMARIES = {8: "film", _BT2020_PRIMARIES: "bt2020", 10: "smpte428", 11: "smpte431", 12: "smpte432"}
_LINEAR = 8
_PQ = 16
_HLG = 18
_UNKNOWN_TRANSFERS = {9: "logarithmic", 10: "logarithmic", 17: "SMPTE 428"}
_BT709_MATRIX = 1
_BT2020_MATRIX = 9

#: Diffuse white, by ITU-R BT.2408.
_WHITE_NITS = 203
#: BT.2100's reference display for HLG. On it, a signal of 75% is diffuse white.
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_ADOBE_RGB_GAMMA = 563 / 256
#: Between linear values. The two share their red, blue and white.
_ADOBE_RGB_TO_SRGB = np.array([[1.39836, -0.39836, 0], [0, 1, 0], [0, -0.04293, 1.04293]], np.float32)
#: Light up to this share of diffuse white is kept as it is, and all that is brighter shares the rest of the range.
_KNEE = 0.8
_LEVELS = 65535
_MODE_OF_PROFILE = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}


class UnknownColours(Exception):
    """A file's colours cannot be converted. The message says why."""


class DoubtfulColours(UnknownColours):
    """They could be taken as they are stored, but would likely be wrong."""


@dataclass(frozen=True, slots=True)
class ColourTags:
    primaries: int = _UNSPECIFIED
    transfer: int = _UNSPECIFIED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    @property
    def is_srgb(self) -> bool:
        """Like viewers, this takes the curve of SDR video for sRGB's."""
        has_own_curve = self.is_hdr or self.transfer == _LINEAR or self.transfer in _UNKNOWN_TRANSFERS
        return not has_own_curve and self.primaries not in _WIDE_PRIMARIES


def frame_to_srgb(frame: "VideoFrame", needed_scale: float = 1) -> Image.Image:
    """In RGB or RGBA. Where converting is costly, the picture is first shrunk towards `needed_scale`."""
    tags = ColourTags(frame.color_primaries, frame.color_trc)
    if (
        frame.colorspace == _UNSPECIFIED
        and frame.format.name == "yuv420p10le"
        and frame.side_data.get("DOVI_RPU_BUFFER")
    ):
        raise UnknownColours("it is Dolby Vision with no HDR10, HLG or SDR layer. Export it as one of these")
    if frame.colorspace == _UNSPECIFIED and not frame.format.is_rgb:
        _assume_matrix(frame, tags)
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if tags.is_srgb:
        return Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
    scale = min(2 * needed_scale, 1)
    width = max(round(frame.width * scale), 1)
    height = max(round(frame.height * scale), 1)
    # The packed 16-bit formats are far less exact in FFmpeg's scaler than the planar ones.
    deep = frame.reformat(width, height, "gbrap16le" if has_alpha else "gbrp16le", interpolation="BICUBIC")
    signal = deep.to_ndarray().astype(np.uint16, copy=False)
    image = signal_to_srgb(signal[..., :3], tags)
    if has_alpha:
        image.putalpha(Image.fromarray((signal[..., 3] >> 8).astype(np.uint8)))
    return image


def _is_high_definition(width: int, height: int) -> bool:
    """Whether a video of this size that names no matrix is taken for BT.709, and not for BT.601."""
    return max(width, height) >= 1280 or min(width, height) > 576


def _assume_matrix(frame: "VideoFrame", tags: ColourTags) -> None:
    """As players do. FFmpeg alone would take BT.601 at every size."""
    if tags.is_hdr or tags.primaries == _BT2020_PRIMARIES:
        frame.colorspace = _BT2020_MATRIX
    elif _is_high_definition(frame.width, frame.height):
        frame.colorspace = _BT709_MATRIX


def signal_to_srgb(signal: NDArray[np.uint16], tags: ColourTags) -> Image.Image:
    """`signal` is (height, width, 3), in the primaries and the curve that `tags` name."""
    if tags.transfer in _UNKNOWN_TRANSFERS:
        raise UnknownColours(f"its {_UNKNOWN_TRANSFERS[tags.transfer]} transfer curve cannot be read. Export it as SDR")
    if tags.is_hdr:
        signal = _encoded(_rolled_off(_displayed(signal, tags.transfer)))
    elif tags.transfer == _LINEAR:
        signal = _srgb_table()[signal]
    primaries = _BT2020_PRIMARIES if tags.is_hdr and tags.primaries == _UNSPECIFIED else tags.primaries
    if primaries in _WIDE_PRIMARIES:
        signal = _in_srgb_primaries(signal, _WIDE_PRIMARIES[primaries])
    return Image.fromarray((signal / 257).round().astype(np.uint8))


def _displayed(signal: NDArray[np.uint16], transfer: int) -> NDArray[np.float32]:
    """The light that a display gives for an HDR signal by ITU-R BT.2100, with diffuse white at 1."""
    light = _light_table(transfer)[signal]
    if transfer == _PQ:
        return light
    luminance = light @ _BT2020_LUMINANCE
    gain = _HLG_PEAK_NITS / _WHITE_NITS * luminance ** (_HLG_SYSTEM_GAMMA - 1)
    return np.asarray(light * gain[..., None], np.float32)


@functools.cache
def _light_table(transfer: int) -> NDArray[np.float32]:
    """For each 16-bit signal: PQ's displayed light with diffuse white at 1, or HLG's scene light from 0 to 1."""
    signal = np.linspace(0, 1, _LEVELS + 1)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        return np.asarray(nits / _WHITE_NITS, np.float32)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.asarray(np.where(signal <= 0.5, signal**2 / 3, bright), np.float32)


def _rolled_off(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Brings highlights below 1 along Reinhard's curve. A pixel's channels are scaled alike, which keeps its hue."""
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess = peak - _KNEE
    room = 1 - _KNEE
    gain = (_KNEE + room * excess / (room + excess)) / peak
    return np.asarray(light * gain[..., None], np.float32)


def _encoded(light: NDArray[np.float32]) -> NDArray[np.uint16]:
    return _srgb_table()[(light * _LEVELS).round().astype(np.uint16)]


@functools.cache
def _srgb_table() -> NDArray[np.uint16]:
    """sRGB's 16-bit signal for each 16-bit level of light."""
    light = np.linspace(0, 1, _LEVELS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return (signal * _LEVELS).round().astype(np.uint16)


def _in_srgb_primaries(signal: NDArray[np.uint16], primaries: str) -> NDArray[np.uint16]:
    import av

    height, width = signal.shape[:2]
    # The filter takes YUV, with even sides.
    padded = np.pad(signal, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    frame = av.VideoFrame.from_ndarray(padded, "gbrp16le")
    frame = frame.reformat(format="yuv444p12le", dst_colorspace="ITU709", dst_color_range="JPEG")
    source = f"iprimaries={primaries}:itrc=srgb:ispace=bt709:irange=pc"
    graph = av.filter.Graph()
    graph.link_nodes(
        graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)),
        graph.add("colorspace", f"{source}:primaries=bt709:trc=srgb:space=bt709:range=pc"),
        graph.add("buffersink"),
    ).configure()
    graph.vpush(frame)
    return graph.vpull().to_ndarray(format="gbrp16le")[:height, :width].astype(np.uint16, copy=False)


def adobe_rgb_to_srgb(image: Image.Image) -> Image.Image:
    """`image` is in RGB."""
    light_of_level = np.linspace(0, 1, 256, dtype=np.float32) ** _ADOBE_RGB_GAMMA
    light = light_of_level[np.asarray(image)] @ _ADOBE_RGB_TO_SRGB.T
    return Image.fromarray((_encoded(light.clip(0, 1)) / 257).round().astype(np.uint8))


def profile_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    """`image` is in L, RGB or CMYK."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        mode = _MODE_OF_PROFILE.get(profile.profile.xcolor_space.strip())
        if image.mode == "L" and mode == "RGB":
            image = image.convert("RGB")
        if mode != image.mode:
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
        raise DoubtfulColours(
            "its ICC profile is damaged, so its colours are unknown. Export it again, or strip the profile for sRGB"
        ) from None
    assert converted is not None  # It is None only where it converts in place.
    return converted

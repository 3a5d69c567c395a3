"""Converts between encoded pixel values and linear light, and tone-maps HDR light into the range of sRGB.

A "signal" is a 16-bit value as a file stores it, encoded by a transfer curve: sRGB, or the HDR curves PQ and HLG.
"Light" is linear, and scaled so that diffuse (paper) white is 1. Pictures have the shape (height, width, 3).

`colour` uses these functions instead of FFmpeg 8, which either clips every highlight or dims white to a grey of 150.
"""

import functools

import numpy as np
from numpy.typing import NDArray

_LARGEST_SIGNAL = 65535

#: Diffuse white, by ITU-R BT.2408.
_WHITE_NITS = 203
#: Light up to this share of diffuse white is kept as it is, and all that is brighter shares the rest of the range.
_KNEE = 0.8

# The constants of PQ and HLG have the names that ITU-R BT.2100 gives them.
_PQ_PEAK_NITS = 10_000
_PQ_M1 = 0.1593017578125
_PQ_M2 = 78.84375
_PQ_C1 = 0.8359375
_PQ_C2 = 18.8515625
_PQ_C3 = 18.6875
_HLG_A = 0.17883277
_HLG_B = 0.28466892
_HLG_C = 0.55991073

#: BT.2100's reference display for HLG. On it, a signal of 75% is diffuse white.
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)


def pq_to_light(signal: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Return the light for a PQ signal. Highlights exceed 1."""
    return _pq_table()[signal]


def hlg_to_light(signal: NDArray[np.uint16]) -> NDArray[np.float32]:
    """Return the light that the reference display gives for an HLG signal."""
    scene_light = _hlg_table()[signal]
    luminance = scene_light @ _BT2020_LUMINANCE
    gain = _HLG_PEAK_NITS / _WHITE_NITS * luminance ** (_HLG_SYSTEM_GAMMA - 1)
    return np.asarray(scene_light * gain[..., None], np.float32)


def roll_off_highlights(light: NDArray[np.float32]) -> NDArray[np.float32]:
    """Bring highlights below 1 along Reinhard's curve. A pixel's channels are scaled alike, which keeps its hue."""
    # This is much faster than a maximum over the short last axis.
    red, green, blue = np.moveaxis(light, -1, 0)
    peak = np.maximum(np.maximum(red, green), np.maximum(blue, _KNEE))

    excess = peak - _KNEE
    headroom = 1 - _KNEE
    gain = (_KNEE + headroom * excess / (headroom + excess)) / peak
    return np.asarray(light * gain[..., None], np.float32)


def light_to_srgb(light: NDArray[np.float32]) -> NDArray[np.uint16]:
    """Return the sRGB signal for light from 0 to 1."""
    linear_signal = (light * _LARGEST_SIGNAL).round().astype(np.uint16)
    return linear_to_srgb(linear_signal)


def linear_to_srgb(signal: NDArray[np.uint16]) -> NDArray[np.uint16]:
    """Return the sRGB signal for a signal that is proportional to light."""
    return _srgb_table()[signal]


def _list_all_signals() -> NDArray[np.float64]:
    return np.linspace(0, 1, _LARGEST_SIGNAL + 1)


@functools.cache
def _pq_table() -> NDArray[np.float32]:
    """Return the displayed light for each PQ signal."""
    power = _list_all_signals() ** (1 / _PQ_M2)
    ratio = np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)
    nits = _PQ_PEAK_NITS * ratio ** (1 / _PQ_M1)
    return np.asarray(nits / _WHITE_NITS, np.float32)


@functools.cache
def _hlg_table() -> NDArray[np.float32]:
    """Return the scene's light, from 0 to 1, for each HLG signal."""
    signal = _list_all_signals()
    dark = signal**2 / 3
    bright = (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12
    return np.asarray(np.where(signal <= 0.5, dark, bright), np.float32)


@functools.cache
def _srgb_table() -> NDArray[np.uint16]:
    """Return the sRGB signal for each level of light, by the formula of IEC 61966-2-1."""
    light = _list_all_signals()
    dark = 12.92 * light
    bright = 1.055 * light ** (1 / 2.4) - 0.055
    signal = np.where(light <= 0.0031308, dark, bright)
    return (signal * _LARGEST_SIGNAL).round().astype(np.uint16)

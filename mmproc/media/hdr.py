"""Tone mapping: showing a high dynamic range (HDR) picture with the range of an ordinary one.

The signal is turned into light as ITU-R BT.2100 defines it, and scaled so that reference white, that of paper
or a caption, is 1. Shadows and midtones are kept, and all that is brighter is rolled off towards white.

FFmpeg's scaler can do this too, but takes seconds to build its tables for each video, and then either clips
every highlight or shows white as grey.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.kernel.layout import Pixels

_PQ, _HLG = 16, 18  # transfer functions, by their numbers in H.273
_REFERENCE_WHITE_NITS = 203
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
_DISPLAY_GAMMA = 2.4  # BT.1886, for which ordinary video is made
_KNEE = 0.6  # of reference white: where the roll-off starts
_LARGEST = 65535
_STRIP_PIXELS = 1 << 14

_BT2020_LUMINANCE = np.array([0.2627, 0.678, 0.0593], np.float32)
_FROM_BT2020 = [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]]
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
_TO_BT709 = {1: np.eye(3), 11: _FROM_P3, 12: _FROM_P3}  # by primaries in H.273; any others count as BT.2020


@dataclass(frozen=True)
class Hdr:
    """How an HDR picture codes its colours, by the numbers of ITU-T H.273."""

    primaries: int
    transfer: int

    @classmethod
    def from_tags(cls, primaries: int, transfer: int) -> Hdr | None:
        """None unless the transfer function is PQ or HLG."""
        return cls(primaries, transfer) if transfer in (_PQ, _HLG) else None

    @classmethod
    def from_profile(cls, profile: bytes | None) -> Hdr | None:
        """From the tag in which an ICC profile may give the same numbers."""
        _, found, tag = (profile or b"").rpartition(b"cicp\0\0\0\0")
        return cls.from_tags(tag[0], tag[1]) if found and len(tag) >= 2 else None

    def tone_map(self, signal: NDArray[Any]) -> Pixels:
        """New (H, W, 3) uint8 pixels from full-range RGB of 8 or 16 bits."""
        to_light = _light_table(self.transfer)
        if signal.dtype == np.uint8:
            to_light = to_light[::257]
        to_bt709 = np.array(_TO_BT709.get(self.primaries, _FROM_BT2020), np.float32)
        out = np.empty(signal.shape, np.uint8)
        rows = max(_STRIP_PIXELS // signal.shape[1], 1)
        for top in range(0, len(signal), rows):
            light = to_light.take(signal[top : top + rows].reshape(-1, 3).T)  # (3, pixels)
            if self.transfer == _HLG:  # its signal is the scene's light, to which a display adds contrast
                gain = _mix(_BT2020_LUMINANCE, light) ** (_HLG_SYSTEM_GAMMA - 1)
                light *= gain * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
            light = _roll_off(np.stack([_mix(weights, light) for weights in to_bt709]).clip(min=0))
            codes = _display_table().take((light * _LARGEST + 0.5).astype(np.uint16))
            out[top : top + rows] = codes.T.reshape(-1, signal.shape[1], 3)
        return out


def _mix(weights: NDArray[Any], light: NDArray[Any]) -> Any:
    """Not a matrix product, which would start BLAS's threads and round differently on each CPU."""
    return weights[0] * light[0] + weights[1] * light[1] + weights[2] * light[2]


def _roll_off(light: NDArray[Any]) -> Any:
    """Bring any brightness below 1. A pixel's channels are scaled together, so that its hue stays."""
    brightest = np.maximum(light.max(axis=0), _KNEE)
    excess, room = brightest - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (room + excess)) / brightest)


@cache
def _light_table(transfer: int) -> NDArray[Any]:
    """By 16-bit signal: for PQ the light in reference whites, and for HLG the scene's light from 0 to 1."""
    signal = np.linspace(0, 1, _LARGEST + 1)
    if transfer == _HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, highlights)
    else:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
        light = nits / _REFERENCE_WHITE_NITS
    return light.astype(np.float32)


@cache
def _display_table() -> NDArray[Any]:
    """The 8-bit code of each 16-bit amount of light."""
    codes: NDArray[Any] = np.rint(255 * np.linspace(0, 1, _LARGEST + 1) ** (1 / _DISPLAY_GAMMA))
    return codes.astype(np.uint8)

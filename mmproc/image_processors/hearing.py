"""What a family says about sound, and the spectrogram that most families' features are made from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from mmproc import checks
from mmproc.image_processors.media_options import SAMPLING
from mmproc.image_processors.plan import ItemPlan

try:
    from mmproc.kernel import _spectrogram
except ImportError:  # it is not built on Windows, where NumPy does its work
    _spectrogram = None  # type: ignore[assignment]

Floats = NDArray[np.float32]

AUDIO_OPTIONS: Mapping[str, checks.Check] = {name: SAMPLING[name] for name in ("start_time", "end_time")}
_FRAMES_AT_ONCE = 64  # so that their spectra stay in the CPU's cache


@dataclass(frozen=True, kw_only=True)
class Hearing(ABC):
    """Turns mono samples into a model's features. Its repr is in cache keys, so settings are fields."""

    sampling_rate: int = 16_000

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Hearing:
        """From a feature extractor's saved settings, whose names the fields have."""
        known = {name: value for name, value in settings.items() if name in cls.__dataclass_fields__}
        known |= {name: tuple(value) for name, value in known.items() if isinstance(value, list)}
        return cls(**known)

    @abstractmethod
    def plan(self, samples: int, longest: int) -> ItemPlan:
        """The plan for so many samples, in a prompt whose longest sound has `longest`.

        No sample may be left out, and a sound that is too short for a token is lengthened with silence.
        """

    @abstractmethod
    def fill(self, samples: Floats, plan: ItemPlan, out: Floats) -> None:
        """Write the features, of `plan.shape`."""


class MelSpectrogram:
    """Hann-windowed frames through triangular filters. Filter i spans `edges[i]` to `edges[i + 2]` Hz."""

    def __init__(
        self, edges: NDArray[np.float64], rate: int, frame: int, hop: int, fft: int, *, equal_area: bool
    ) -> None:
        self._hop, self._fft = hop, fft
        self._window = np.hanning(frame + 1)[:-1].astype(np.float32)
        pitches = np.linspace(0, rate // 2, fft // 2 + 1)
        corners = np.column_stack([edges[:-2], edges[1:-1], edges[2:]])
        filters = np.column_stack([np.interp(pitches, triangle, (0, 1, 0)) for triangle in corners])
        if equal_area:
            filters *= 2 / (edges[2:] - edges[:-2])
        self._filters = np.ascontiguousarray(filters.T, np.float32)
        self._bounds = np.column_stack(
            [pitches.searchsorted(edges[:-2]), pitches.searchsorted(edges[2:])]
        ).astype(np.int32)
        self._turns = np.exp(-2j * np.pi * np.arange(fft) / fft)

    def fill(self, signal: Floats, out: Floats, *, squared: bool) -> None:
        """Fill (frames, filters) with magnitudes or their squares. Frame i starts at sample i · hop."""
        tables = self._window, self._turns, self._filters, self._bounds
        if _spectrogram is not None and _spectrogram.mel_spectra(signal, *tables, out, self._hop, squared):
            return
        frames = sliding_window_view(signal, len(self._window))[:: self._hop][: len(out)]
        for first in range(0, len(out), _FRAMES_AT_ONCE):
            block = slice(first, first + _FRAMES_AT_ONCE)
            spectra = np.abs(np.fft.rfft((frames[block] * self._window).astype(np.float64), self._fft))
            out[block] = (spectra**2 if squared else spectra) @ self._filters.T


def with_silence(samples: Floats, before: int, length: int) -> Floats:
    """`length` samples: `before` of silence, then these, then silence."""
    signal = np.zeros(length, np.float32)
    signal[before : before + len(samples)] = samples
    return signal

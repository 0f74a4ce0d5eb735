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

Floats = NDArray[np.float32]

AUDIO_OPTIONS: Mapping[str, checks.Check] = {name: SAMPLING[name] for name in ("start_time", "end_time")}
_FRAMES_AT_ONCE = 64  # so that their spectra stay in the CPU's cache
_FILTERS_PER_BAND = 32


@dataclass(frozen=True, kw_only=True)
class Hearing(ABC):
    """Turns mono samples into a model's features. Its repr is in cache keys, so settings are fields."""

    sampling_rate: int = 16_000

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Hearing:
        """From a feature extractor's saved settings, whose names the fields have."""
        known = {name: value for name, value in settings.items() if name in cls.__dataclass_fields__}
        return cls(**{name: tuple(each) if isinstance(each, list) else each for name, each in known.items()})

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
        # A filter covers few pitches, so most of one whole product would be of zeros.
        self._bands = []
        for first in range(0, len(corners), _FILTERS_PER_BAND):
            columns = slice(first, first + _FILTERS_PER_BAND)
            used = np.flatnonzero(filters[:, columns].any(axis=1))
            rows = slice(used[0], used[-1] + 1)
            self._bands.append((rows, columns, filters[rows, columns].astype(np.float32)))

    def fill(self, signal: Floats, out: Floats, *, squared: bool) -> None:
        """Fill (frames, filters) with magnitudes or their squares. Frame i starts at sample i · hop."""
        frames = sliding_window_view(signal, len(self._window))[:: self._hop][: len(out)]
        # In float32, a loud tone's rounding would show in the quiet pitches, once their logarithm is taken.
        padded = np.zeros((_FRAMES_AT_ONCE, self._fft), np.float64)
        for first in range(0, len(out), _FRAMES_AT_ONCE):
            block = slice(first, first + _FRAMES_AT_ONCE)
            windowed = padded[: len(frames[block])]
            windowed[:, : len(self._window)] = frames[block] * self._window
            spectra = np.abs(np.fft.rfft(windowed).astype(np.complex64))
            if squared:
                spectra *= spectra
            for rows, columns, filters in self._bands:
                np.matmul(spectra[:, rows], filters, out=out[block, columns])


def with_silence(samples: Floats, before: int, length: int) -> Floats:
    """`length` samples: `before` of silence, then these, then silence."""
    signal = np.zeros(length, np.float32)
    signal[before : before + len(samples)] = samples
    return signal

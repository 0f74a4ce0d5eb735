"""The Omni models' audio features, which are Whisper's log-mel spectrogram."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mmproc.image_processors import ItemPlan
from mmproc.image_processors.hearing import Floats, Hearing, MelSpectrogram, with_silence
from mmproc.media_item import MediaItem

_DECADES = 8  # of power below the loudest, where the features level off
_FEWEST_FRAMES = 3  # for one token
_FRAMES_TO_SILENCE = 3  # two frames after a sound's last still overlap it
_TOKENS_PER_WINDOW = 13
_TOP_HZ = 8000


@dataclass(frozen=True, kw_only=True)
class WhisperHearing(Hearing):
    """transformers pads a sound with silence, to as much as five minutes. One frame of that is kept here.

    The plan's facts give the `frames` that the tower reads, and how many transformers has with the padding.
    """

    feature_size: int = 80
    hop_length: int = 160
    n_fft: int = 400
    chunk_length: int = 30

    def plan(self, samples: int, longest: int) -> ItemPlan:
        """The tower hears 2 s at a time, so a sound need not be cut where transformers' padding ends."""
        whole_frames = samples + -samples % self.hop_length
        return self._padded_to(max(self.chunk_length * self.sampling_rate, whole_frames), samples)

    def tokens(self, frames: int) -> int:
        """A convolution halves the frames, rounding up, and pooling halves them again."""
        return (frames + 1) // 2 // 2

    def fill(self, samples: Floats, plan: ItemPlan, out: Floats) -> None:
        edge = self.n_fft // 2
        signal = with_silence(samples, edge, plan.facts["samples"] + 2 * edge)
        signal[:edge], signal[-edge:] = signal[2 * edge : edge : -1], signal[-edge - 2 : -2 * edge - 2 : -1]
        self._spectrogram.fill(signal, out, squared=True)
        np.maximum(out, max(float(out.max()) * 10**-_DECADES, 1e-10), out=out)
        np.log(out, out=out)  # (log10 + 4) / 4, by the logarithm that NumPy vectorises
        out *= 1 / (4 * math.log(10))
        out += 1

    def _padded_to(self, length: int, samples: int) -> ItemPlan:
        hop = self.hop_length
        samples, length = max(samples, _FEWEST_FRAMES * hop), max(length, _FEWEST_FRAMES * hop)
        frames = min(math.ceil(samples / hop), length // hop)
        kept = min(length, (frames + _FRAMES_TO_SILENCE) * hop)
        facts = {"frames": frames, "samples": kept, "padded_frames": self._stated(length, kept) // hop}
        shape = kept // hop, self.feature_size
        return ItemPlan.of_values("audio", shape, np.float32, self.tokens(frames), facts=facts)

    def _stated(self, padded: int, kept: int) -> int:
        """The padded length that an item carries."""
        return padded

    @cached_property
    def _spectrogram(self) -> MelSpectrogram:
        """On Slaney's scale, 15 mels reach 1 kHz in equal steps, and each 27 more multiply that by 6.4."""
        mels = np.linspace(0, 15 + 27 * math.log(_TOP_HZ / 1000, 6.4), self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))
        return MelSpectrogram(
            edges, self.sampling_rate, self.n_fft, self.hop_length, self.n_fft, equal_area=True
        )


@dataclass(frozen=True, kw_only=True)
class WindowedHearing(WhisperHearing):
    """Qwen3-Omni's. Sounds are padded to the prompt's longest, which can give the others one more frame."""

    n_window: int = 50

    def plan(self, samples: int, longest: int) -> ItemPlan:
        return self._padded_to(longest, samples)

    def tokens(self, frames: int) -> int:
        """The frames that fill no window are halved three times, rounding up."""
        windows, rest = divmod(frames, 2 * self.n_window)
        return windows * _TOKENS_PER_WINDOW + math.ceil(rest / 8)

    def _stated(self, padded: int, kept: int) -> int:
        """The longest item carries its own, and the others' cache keys need not depend on it."""
        return kept


def padded_features(items: Sequence[MediaItem]) -> tuple[Floats, NDArray[np.int32]]:
    """(sounds, values, frames), and which frames are not padding."""
    length = max(item.facts["padded_frames"] for item in items)
    features = np.empty((len(items), items[0].values.shape[1], length), np.float32)
    mask = np.zeros((len(items), length), np.int32)
    for index, item in enumerate(items):
        kept = len(item.values)
        features[index, :, :kept] = item.values.T
        features[index, :, kept:] = max(item.values.max() - _DECADES / 4, (-10 + 4) / 4)
        mask[index, : item.facts["frames"]] = 1
    return features, mask

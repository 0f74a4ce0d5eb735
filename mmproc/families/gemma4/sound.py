"""Gemma 4's audio features: a log-mel spectrogram, or for the unified model the samples themselves."""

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

_PIECE_SAMPLES = 480_000  # the tower was trained on 30 s at most, and transformers drops the rest
_PADDING_MULTIPLE = 128  # of samples
_FRAMES_PER_TOKEN = 4


@dataclass(frozen=True, kw_only=True)
class MelHearing(Hearing):
    """A long sound is heard as consecutive pieces, each like a clip of its own.

    The plan's facts give each piece's `frames` and `tokens`, and how many frames transformers pads it to.
    """

    feature_size: int = 128
    frame_length_ms: float = 20
    hop_length_ms: float = 10
    min_frequency: float = 0
    max_frequency: float = 8000
    preemphasis: float = 0
    preemphasis_htk_flavor: bool = True
    fft_overdrive: bool = False
    input_scale_factor: float = 1
    mel_floor: float = 1e-3
    per_bin_mean: tuple[float, ...] | None = None
    per_bin_stddev: tuple[float, ...] | None = None

    def plan(self, samples: int, longest: int) -> ItemPlan:
        pieces = [min(samples - start, _PIECE_SAMPLES) for start in range(0, samples, _PIECE_SAMPLES)]
        frames = [self._frames(length) for length in pieces]
        tokens = [math.ceil(count / _FRAMES_PER_TOKEN) for count in frames]
        padded = self._frames(pieces[0] + -pieces[0] % _PADDING_MULTIPLE)
        facts = {"frames": frames, "tokens": tokens, "padded_frames": padded}
        shape = sum(frames), self.feature_size
        return ItemPlan.of_values("audio", shape, np.float32, sum(tokens), facts=facts)

    def fill(self, samples: Floats, plan: ItemPlan, out: Floats) -> None:
        for number, rows in enumerate(pieces_of(out, plan.facts["frames"])):
            piece = samples[number * _PIECE_SAMPLES :][:_PIECE_SAMPLES]
            signal = with_silence(piece, self._frame // 2, self._frame + len(piece) + 1)
            if self.input_scale_factor != 1:
                signal *= self.input_scale_factor
            if self.preemphasis > 0:  # the flavours differ by one sample's shift, since a window starts at 0
                signal[1:] -= self.preemphasis * signal[:-1]
                signal = signal if self.preemphasis_htk_flavor else signal[1:]
            self._spectrogram.fill(signal, rows, squared=False)
        out += self.mel_floor
        np.log(out, out=out)
        if self.per_bin_mean is not None:
            out -= self.per_bin_mean
        if self.per_bin_stddev is not None:
            out /= self.per_bin_stddev

    @property
    def _frame(self) -> int:
        return round(self.sampling_rate * self.frame_length_ms / 1000)

    @property
    def _hop(self) -> int:
        return round(self.sampling_rate * self.hop_length_ms / 1000)

    def _frames(self, samples: int) -> int:
        """The first frame is centred on the first sample, and each needs one sample beyond its end."""
        return max((samples + self._frame // 2 - self._frame - 1) // self._hop + 1, 1)

    @cached_property
    def _spectrogram(self) -> MelSpectrogram:
        """Its filters are evenly spaced on HTK's mel scale, which is linear in log(700 + Hz)."""
        edges = np.geomspace(700 + self.min_frequency, 700 + self.max_frequency, self.feature_size + 2) - 700
        fft = 2 ** (math.ceil(math.log2(self._frame)) + self.fft_overdrive)
        return MelSpectrogram(edges, self.sampling_rate, self._frame, self._hop, fft, equal_area=False)


@dataclass(frozen=True, kw_only=True)
class RawHearing(Hearing):
    """A token reads a stretch of samples as they are. A sound of any length is one piece."""

    audio_samples_per_token: int = 640

    def plan(self, samples: int, longest: int) -> ItemPlan:
        tokens = math.ceil(samples / self.audio_samples_per_token)
        facts = {"frames": [tokens], "tokens": [tokens], "padded_frames": tokens}
        shape = tokens, self.audio_samples_per_token
        return ItemPlan.of_values("audio", shape, np.float32, tokens, facts=facts)

    def fill(self, samples: Floats, plan: ItemPlan, out: Floats) -> None:
        out[-1] = 0
        out.reshape(-1)[: len(samples)] = samples


def pieces_of(features: Floats, frames: Sequence[int]) -> list[Floats]:
    return np.split(features, np.cumsum(frames[:-1], dtype=np.int64))


def padded_features(items: Sequence[MediaItem]) -> tuple[Floats, NDArray[np.bool_]]:
    """(pieces, frames, values), and which frames are not padding."""
    pieces = [piece for item in items for piece in pieces_of(item.values, item.facts["frames"])]
    length = max(item.facts["padded_frames"] for item in items)
    features = np.zeros((len(pieces), length, pieces[0].shape[1]), np.float32)
    for row, piece in zip(features, pieces, strict=True):
        row[: len(piece)] = piece
    return features, np.arange(length) < np.array([len(piece) for piece in pieces])[:, None]

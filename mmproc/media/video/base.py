"""What every video reader provides: its size, when each frame appears, and chosen frames."""

from __future__ import annotations

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.failures import VIDEO_BYTES_PER_PIXEL
from mmproc.media.sources.base import Encoded, Source

DEFAULT_FPS = 2.0  # of frames that come with no times: the rate at which most models sample
_JITTER = 0.25  # in frames: cameras' clocks wobble, yet sampling by index finds the same frames
_ROUNDING = 0.00101  # in seconds: Matroska and FLV store milliseconds

Progress = Callable[[int, float, int], None]
"""Called now and then while a file is read through, with `(frames, seconds, frame_bytes)`.

These are the frames and seconds found so far, and the size of one frame as RGB. Each is a lower bound for the
whole video, so a callback that finds them past a limit may raise, and the rest is never read.
"""


@dataclass(frozen=True)
class Timing:
    """When each of a video's frames is on screen. All times are in seconds."""

    times: NDArray[np.float64]
    """When each frame appears, in order."""
    duration: float
    """When the last frame ends."""
    fps: float
    """The mean rate, where the rate varies."""
    constant_rate: bool
    """Whether frame i appears at i / fps."""

    @classmethod
    def constant(cls, count: int, fps: float) -> Timing:
        """Of `count` frames at exactly `fps`."""
        return cls(np.arange(count) / fps, count / fps, fps, constant_rate=True)

    @classmethod
    def measured(cls, times: NDArray[np.float64], last_length: float, rates: Iterable[float] = ()) -> Timing:
        """From true times, the length of the last frame (0 if unknown) and the rates that headers claim.

        The rate is constant if the times fit a claimed rate, or else their own mean rate.
        """
        count = len(times)
        mean_rate = _mean_rate(times, last_length)
        for fps in (*rates, mean_rate):
            error = np.abs(times - np.arange(count) / fps).max()
            last_frame_is_usual = last_length * fps < 2
            if error * fps <= _JITTER and last_frame_is_usual:
                if error <= _ROUNDING:
                    return cls.constant(count, fps)
                return cls(times, count / fps, fps, constant_rate=True)
        span = float(times[-1] - times[0])
        if not last_length:
            usual_length = float(np.median(np.diff(times))) if span else 0
            last_length = usual_length or 1 / mean_rate
        return cls(times, float(times[-1]) + last_length, count / (span + last_length), constant_rate=False)

    @classmethod
    def given(cls, count: int, fps: float | None, timestamps: ArrayLike | None) -> Timing:
        """From what the caller says of a list or array of frames."""
        if timestamps is None:
            rate = DEFAULT_FPS if fps is None else checks.positive("fps", fps, most=sys.float_info.max)
            return cls.constant(count, float(rate))
        if fps is not None:
            raise OptionError("give the frames' fps or their timestamps, not both")
        try:
            times = np.array(timestamps, np.float64)
        except (TypeError, ValueError):
            raise OptionError("timestamps must be a list of seconds") from None
        if times.shape != (count,):
            raise OptionError(f"timestamps must hold one time for each of {count} frames, got {times.size}")
        if not np.isfinite(times).all() or times[0] < 0 or (np.diff(times) < 0).any():
            raise OptionError("timestamps must be finite, not negative, and in order")
        timing = cls.measured(times, 0)
        return cls(times, timing.duration, timing.fps, timing.constant_rate)


def _mean_rate(times: NDArray[np.float64], last_length: float) -> float:
    span = float(times[-1] - times[0])
    if span:
        return (len(times) - 1) / span
    if last_length:
        return 1 / last_length
    return DEFAULT_FPS


class VideoReader(ABC):
    """A video whose headers are read. It holds no open file, and any thread may ask it for frames.

    A subclass sets `size` and `timing`, and implements `_decode`.
    """

    size: Size
    """The (width, height) of upright frames with square pixels."""
    timing: Timing
    has_sound = False
    """Whether its file has an audio stream too."""
    variant = ""
    """What sets these pixels apart from a plain decoding of the file, for the cache key. Usually empty."""
    losses: list[str]
    """With `allow_damaged`, what was wrong with the file. It grows as frames are decoded."""

    def __init__(self, source: Source, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        self._options = options
        self._limits = limits
        self.losses = []

    @property
    def times(self) -> NDArray[np.float64]:
        """When each frame appears, in seconds."""
        return self.timing.times

    @property
    def duration(self) -> float:
        return self.timing.duration

    @property
    def fps(self) -> float:
        return self.timing.fps

    @property
    def constant_rate(self) -> bool:
        return self.timing.constant_rate

    def frames(self, indices: Sequence[int] | NDArray[np.integer], *, threads: int = 1) -> Iterator[Pixels]:
        """An (H, W, 3) uint8 frame for each index. Indices must not decrease; a repeat is the same array."""
        if len(indices) == 0:
            return
        if indices[0] < 0 or indices[-1] >= len(self.times) or (np.diff(indices) < 0).any():
            raise OptionError(f"frame indices must be in order, and from 0 to {len(self.times) - 1}")
        distinct, repeats = np.unique(indices, return_counts=True)
        started = time.monotonic()
        with closing(self._decode(distinct.tolist(), threads)) as decoded:
            for count in repeats:
                with self._source.reading(VIDEO_BYTES_PER_PIXEL * self.size[0] * self.size[1]):
                    frame = next(decoded)
                    self._limits.check_decode_time(started)
                    if isinstance(self._source, Encoded):
                        self._source.check_unchanged()
                for _ in range(count):
                    yield frame

    @abstractmethod
    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
        """The frames at rising `indices`, each of `size`."""

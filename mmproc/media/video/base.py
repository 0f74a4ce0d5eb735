"""What every video reader provides."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from mmproc.errors import DecodeError, OptionError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.failures import VIDEO_BYTES_PER_PIXEL
from mmproc.media.sources.base import Encoded, Source
from mmproc.media.video.timing import Timing


class VideoReader(ABC):
    """A video whose headers are read. It holds no open file, and any thread may ask it for frames.

    A subclass sets `size` and `timing`, and implements `_decode`.
    """

    size: Size
    """The (width, height) of upright frames with square pixels."""
    timing: Timing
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

    def frames(
        self, indices: Sequence[int] | NDArray[np.integer], size: Size | None = None, threads: int = 1
    ) -> Iterator[Pixels]:
        """One (H, W, 3) uint8 frame for each index. Indices must not decrease; a repeat is the same array.

        With `fast_decode`, frames may come already resized to `size`.
        """
        if len(indices) == 0:
            return
        if indices[0] < 0 or indices[-1] >= len(self.times) or (np.diff(indices) < 0).any():
            raise OptionError(f"frame indices must be in order, and from 0 to {len(self.times) - 1}")
        distinct, repeats = np.unique(indices, return_counts=True)
        reduced_size = size if self._options.fast_decode else None
        started = time.monotonic()
        with closing(self._decode(distinct.tolist(), reduced_size, threads)) as decoded:
            for count in repeats:
                with self._source.reading(VIDEO_BYTES_PER_PIXEL * self.size[0] * self.size[1]):
                    frame = next(decoded)
                    self._limits.check_decode_time(started)
                    if isinstance(self._source, Encoded):
                        self._source.check_unchanged()
                for _ in range(count):
                    yield frame

    @abstractmethod
    def _decode(self, indices: list[int], size: Size | None, threads: int) -> Generator[Pixels]:
        """The frames at rising `indices`, at `self.size` or, where that is quicker, at `size`."""


class Damage:
    """Refuses the file at the first sign of damage or, if damage is `allowed`, keeps a list of it."""

    def __init__(self, *, allowed: bool) -> None:
        self.allowed = allowed
        self.losses: list[str] = []

    def report(self, message: str) -> None:
        if not self.allowed:
            raise DecodeError(message)
        if message not in self.losses:
            self.losses.append(message)

"""Videos that are given as frames with no times of their own: a list of images, or one array."""

from __future__ import annotations

from collections.abc import Generator

from mmproc.errors import located
from mmproc.limits import Limits
from mmproc.media.arrays import (
    Pixels,
    Size,
    channels_last,
    infer_sample_range,
    laid_on,
    size_of,
    stretch,
    to_8_bits,
)
from mmproc.media.decode_options import CHOSEN_BACKGROUND, DecodeOptions
from mmproc.media.images.reader import open_image
from mmproc.media.sources.memory import ArraySource, FrameList
from mmproc.media.video.base import VideoReader
from mmproc.media.video.timing import Timing


class ListReader(VideoReader):
    """A list of images. Those of another size are stretched to the first one's."""

    def __init__(self, source: FrameList, options: DecodeOptions, limits: Limits, timing: Timing) -> None:
        super().__init__(source, options, limits)
        self._frames = source.frames
        self.timing = timing
        with located("frame 0"):
            first = open_image(source.frames[0], options, limits)
        self.size = first.size
        self.variant = first.variant

    def _decode(self, indices: list[int], size: Size | None, threads: int) -> Generator[Pixels]:
        for index in indices:
            with located(f"frame {index}"):
                image = open_image(self._frames[index], self._options, self._limits)
                pixels = image.decode()
            self.losses += [f"frame {index}: {loss}" for loss in image.losses]
            yield pixels if size_of(pixels) == self.size else stretch(pixels, self.size)


class ArrayReader(VideoReader):
    """An array with time as its first axis, of any layout and sample type."""

    def __init__(self, source: ArraySource, options: DecodeOptions, limits: Limits, timing: Timing) -> None:
        super().__init__(source, options, limits)
        self._samples = channels_last(source.array, video=True)
        self.size = size_of(self._samples[0])
        self.timing = timing
        limits.check_pixels(*self.size)
        if options.background is None and self._samples.shape[-1] in (2, 4):
            self.variant = CHOSEN_BACKGROUND

    def _decode(self, indices: list[int], size: Size | None, threads: int) -> Generator[Pixels]:
        sample_range = infer_sample_range(self._samples)  # of the whole clip, so that a dark frame stays dark
        for index in indices:
            yield laid_on(to_8_bits(self._samples[index], sample_range), self._options.background)

"""An image given as an array."""

from __future__ import annotations

from mmproc.media.arrays import Pixels, Size, channels_last, laid_on, size_of, to_8_bits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.base import Picture
from mmproc.media.sources.memory import ArraySource


class ArrayPicture(Picture):
    """The caller's array, of any layout and sample type."""

    def __init__(self, source: ArraySource) -> None:
        self._samples = channels_last(source.array)
        self.size = size_of(self._samples)
        self.has_alpha = self._samples.shape[2] in (2, 4)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return laid_on(to_8_bits(self._samples), options.background)

"""Animated WebP given as video. FFmpeg reads GIF and APNG, but not this."""

from __future__ import annotations

import struct
import time
from collections.abc import Generator, Iterator
from typing import BinaryIO

import numpy as np

from mmproc.kernel.layout import Pixels
from mmproc.limits import Limits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.pillow import open_with_pillow
from mmproc.media.sources.base import Encoded
from mmproc.media.video.base import Timing, VideoReader

_DEFAULT_MS = 100  # browsers show a frame this long if it asks for 10 ms or less
_RIFF_HEADER_BYTES = 12
# A chunk's type and length and, if it is a frame, its offset and size (skipped) and its milliseconds.
_CHUNK_HEAD = struct.Struct("<4sI12x3s")


class WebPReader(VideoReader):
    """A WebP file, decoded by Pillow. A still one is a video of one frame."""

    _source: Encoded

    def __init__(self, source: Encoded, options: DecodeOptions, limits: Limits) -> None:
        super().__init__(source, options, limits)
        limits.check("max_image_bytes", source.size, "too many bytes for an image")
        with source.open() as file:
            image = open_with_pillow(file, limits)
            self.size = image.size
            if options.background is None or options.apply_color_profile is None:
                self.variant = "background and profile chosen"  # any frame may be transparent
            limits.check_frame_pixels(*self.size)
            lengths_ms = np.array(list(_frame_lengths_ms(file)) or [_DEFAULT_MS])
        limits.check("max_source_frames", len(lengths_ms), "too many frames in the file")
        starts_ms = np.cumsum(lengths_ms) - lengths_ms
        self.timing = Timing.measured(starts_ms / 1000, float(lengths_ms[-1]) / 1000)

    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
        started = time.monotonic()
        wanted = set(indices)
        with self._source.open() as file:
            image = open_with_pillow(file, self._limits)
            for index in range(indices[-1] + 1):  # each frame is drawn on the one before
                self._limits.check_decode_time(started)
                image.seek(index)
                image.load()
                if index in wanted:
                    yield to_pixels(image, self._options)


def _frame_lengths_ms(file: BinaryIO) -> Iterator[int]:
    """How long each frame is shown."""
    position = file.seek(_RIFF_HEADER_BYTES)
    while len(head := file.read(_CHUNK_HEAD.size)) == _CHUNK_HEAD.size:
        kind, length, duration = _CHUNK_HEAD.unpack(head)
        if kind == b"ANMF":
            stated_ms = int.from_bytes(duration, "little")
            yield stated_ms if stated_ms > 10 else _DEFAULT_MS
        padding = length % 2
        position = file.seek(position + 8 + length + padding)

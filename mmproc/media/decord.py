"""The decord video backend.

decord misreads some files without a word, and ignores most of what a file says about its colour and shape.
So times and geometry come from the same map as PyAV's, and a file on which the two disagree is refused.
"""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from mmproc.errors import DecodeError, MissingDependencyError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.options import DecodeOptions
from mmproc.media.pyav import PyAVReader
from mmproc.media.sources import Encoded

_CODECS = ("h264", "hevc", "vp8", "vp9", "mpeg4", "mjpeg")
_DEMUXERS = ("mov", "matroska", "avi")
_MAX_MEAN_ERROR = 1.5  # levels; two versions of FFmpeg round differently


class DecordReader(PyAVReader):
    def __init__(self, source: Encoded, options: DecodeOptions, limits: Limits) -> None:
        try:
            import decord
        except ImportError:
            raise MissingDependencyError(
                "video_backend='decord' needs the extra decord: pip install 'mmproc[decord]'"
            ) from None
        super().__init__(source, options, limits)
        self._decord, track = decord, self._track
        if track.codec not in _CODECS or track.demuxer not in _DEMUXERS:
            raise _refusal(f"it does not read {track.codec} in {track.demuxer} reliably")
        if len(track.positions) != track.packet_count:
            raise _refusal("it would show frames that were trimmed away")
        if track.counted or (track.codec == "mpeg4" and (np.diff(track.positions) < 0).any()):
            raise _refusal("it would take its B-frames out of order")

    def _decode(self, indices: list[int], size: Size | None, threads: int) -> Generator[Pixels]:
        try:
            video = self._open(threads)
            # Checking both ends catches a wrong colour, turn, stream or seek, and a change of size.
            ends = sorted({indices[0], indices[-1]})
            with closing(super()._decode(ends, None, threads)) as references:
                for index, reference in zip(ends, references, strict=True):
                    if not _is_close(_frame(video, index), reference):
                        raise _refusal("its pixels differ from what a player shows")
            for index in indices:
                yield _frame(video, index)
        except (self._decord.DECORDError, RuntimeError) as error:
            raise _refusal("it failed to decode the file") from error

    def _open(self, threads: int) -> Any:
        width, height = self.size
        self._decord.logging.set_level(self._decord.logging.QUIET)  # else FFmpeg writes to standard error
        with self._source.open() as file:
            video = self._decord.VideoReader(
                self._source.path or file, width=width, height=height, num_threads=threads
            )
        if len(video) != len(self.times):
            raise _refusal(f"it finds {len(video)} frames of {len(self.times)}")
        return video


def _frame(video: Any, index: int) -> Pixels:
    frame = video[index]  # a tensor, if the program has set decord's bridge
    return np.asarray(frame.asnumpy() if hasattr(frame, "asnumpy") else frame)


def _is_close(pixels: Pixels, reference: Pixels) -> bool:
    if pixels.shape != reference.shape:
        return False
    return bool(np.abs(pixels.astype(np.int16) - reference).mean() <= _MAX_MEAN_ERROR)


def _refusal(reason: str) -> DecodeError:
    return DecodeError(f"decord cannot read this video: {reason}; use video_backend='pyav'")

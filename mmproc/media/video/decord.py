"""The decord video backend.

decord misreads some files without a word, and ignores most of what a file says about its colour and shape.
So times and geometry come from the same map as PyAV's, and a file on which the two disagree is refused.
"""

from __future__ import annotations

import os
import time
from collections.abc import Generator
from typing import Any

import numpy as np
from av.video.frame import PictureType

from mmproc.errors import DecodeError, MissingDependencyError, OptionError
from mmproc.kernel.layout import Pixels
from mmproc.limits import Limits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.failures import is_lack_of_memory
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.files import FileSource, SpooledSource
from mmproc.media.video.base import Progress
from mmproc.media.video.pyav import PyAVReader
from mmproc.media.video.seeking import decode_frames

_CODECS = ("h264", "hevc", "vp8", "vp9", "mpeg4", "mjpeg")
_DEMUXERS = ("mov", "matroska", "avi")
_MAX_MEAN_ERROR = 1.5  # out of 255; two versions of FFmpeg round differently


class DecordReader(PyAVReader):
    """A video file that is mapped by PyAV and decoded by decord."""

    def __init__(
        self, source: Encoded, options: DecodeOptions, limits: Limits, progress: Progress | None
    ) -> None:
        if options.allow_damaged:
            raise OptionError("allow_damaged needs video_backend='pyav'")
        try:
            import decord
        except ImportError:
            raise MissingDependencyError(
                "video_backend='decord' needs the extra decord: pip install 'mmproc[decord]'"
            ) from None
        super().__init__(source, options, limits, progress)
        self._decord = decord
        track = self._track
        if track.codec not in _CODECS or track.demuxer not in _DEMUXERS:
            raise _refusal(f"it does not read {track.codec} in {track.demuxer} reliably")
        if len(track.positions) != track.packet_count:
            raise _refusal("it would show frames that were trimmed away")
        if self.variant:
            raise _refusal(f"its frames would not be {self.variant}")
        if track.order_unknown:
            raise _refusal("the file does not give the order of its frames")

    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
        # Checking both ends catches a wrong colour, turn or stream, and a change of size.
        ends = sorted({indices[0], indices[-1]})
        references = dict(zip(ends, super()._decode(ends, threads), strict=True))
        started = time.monotonic()
        can_seek = self._keyframes_stand_alone()
        next_index = 0
        try:
            video = self._open(threads)
            for index in indices:
                if can_seek and index > next_index:
                    video.seek_accurate(index)
                    next_index = index
                for _ in range(next_index, index + 1):
                    self._limits.check_decode_time(started)
                    frame = video.next()  # a tensor, if the program has set decord's bridge
                next_index = index + 1
                pixels = np.asarray(frame.asnumpy() if hasattr(frame, "asnumpy") else frame)
                if index in references and not _is_close(pixels, references[index]):
                    raise _refusal("its pixels differ from what a player shows")
                yield pixels
        except (self._decord.DECORDError, RuntimeError, StopIteration) as error:
            if is_lack_of_memory(error):
                raise
            raise _refusal("it failed to decode the file") from error

    def _keyframes_stand_alone(self) -> bool:
        """Whether no frame refers back across a keyframe. Where one does, decord's seeks miss."""
        track = self._track
        starts = [keyframe.position for keyframe in track.keyframes]
        if (track.positions[starts] != starts).any():  # a frame is stored behind a keyframe, but shown before
            return False
        if len(starts) < 2:
            return True
        (second_keyframe,) = decode_frames(self._source, track, [starts[1]], self._limits, threads=1)
        return bool(second_keyframe.pict_type == PictureType.I)

    def _open(self, threads: int) -> Any:
        width, height = self.size
        self._decord.logging.set_level(self._decord.logging.QUIET)  # else FFmpeg writes to standard error
        with self._source.open() as file:
            # Its FFmpeg would read a name such as "%03d.png" as a pattern for other files.
            nameless = (
                f"/dev/fd/{file.fileno()}" if isinstance(self._source, FileSource | SpooledSource) else ""
            )
            content = nameless if os.path.exists(nameless) else file
            video = self._decord.VideoReader(content, width=width, height=height, num_threads=threads)
        if len(video) != len(self.times):
            raise _refusal(f"it finds {len(video)} frames of {len(self.times)}")
        return video


def _is_close(pixels: Pixels, reference: Pixels) -> bool:
    if pixels.shape != reference.shape:
        return False
    return bool(np.abs(pixels.astype(np.int16) - reference).mean() <= _MAX_MEAN_ERROR)


def _refusal(reason: str) -> DecodeError:
    return DecodeError(f"decord cannot read this video: {reason}; use video_backend='pyav'")

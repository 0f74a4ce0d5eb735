"""The default video backend."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size, laid_on, stretch, to_8_bits
from mmproc.media.decode_options import CHOSEN_BACKGROUND, DecodeOptions
from mmproc.media.failures import VIDEO_BYTES_PER_PIXEL, decoder_errors
from mmproc.media.orientation import turned, upright
from mmproc.media.sources.base import Encoded
from mmproc.media.video.base import Damage, VideoReader
from mmproc.media.video.deinterlace import deinterlace, with_neighbours
from mmproc.media.video.salvage import salvage_frames
from mmproc.media.video.seeking import decode_frames
from mmproc.media.video.timing import Progress
from mmproc.media.video.track import Track, may_be_transparent, read_track

# Colour matrices by their numbers in H.273. FFmpeg converts only those in `_MATRICES`.
_UNNAMED, _BT2020 = 2, 9
_MATRICES = (0, 1, 2, 4, 5, 6, 7, 9)
_NEAREST_MATRIX = {3: 2, 10: 9}  # as players do: reserved means unnamed, and BT.2020's two forms are one


class PyAVReader(VideoReader):
    """A video file, decoded by FFmpeg through PyAV."""

    _source: Encoded

    def __init__(
        self, source: Encoded, options: DecodeOptions, limits: Limits, progress: Progress | None
    ) -> None:
        super().__init__(source, options, limits)
        self._damage = Damage(allowed=options.allow_damaged)
        self._track = read_track(source, limits, self._damage, progress)
        self.size = turned(self._track.size, self._track.orientation)
        self.timing = self._track.timing
        self.variant = _variant(self._track, options)
        self.losses = self._damage.losses

    def _decode(self, indices: list[int], size: Size | None, threads: int) -> Generator[Pixels]:
        track = self._track
        shrinker, converter = VideoReformatter(), VideoReformatter()  # each keeps its tables between frames
        if track.crop or (size and math.prod(size) >= math.prod(self.size)):
            size = None  # a crop is cut from the full frame, and enlarging in YUV is no quicker
        stored_size = turned(size or self.size, track.orientation)
        needed = with_neighbours(indices, len(self.times)) if track.is_interlaced else indices
        with closing(self._decode_or_salvage(needed, threads)) as decoded:
            frames: Iterator[av.VideoFrame] = decoded
            if track.is_interlaced:
                frames = deinterlace(zip(needed, decoded, strict=True), indices)
            for frame in frames:
                frame.colorspace = _colour_matrix(frame, track)
                if size and frame.format.name.startswith("yuv"):  # as one step it would be slower than exact
                    frame = shrinker.reformat(frame, *stored_size, interpolation="BILINEAR", threads=1)
                if track.crop:
                    uncropped = self._to_rgb(frame, track.coded_size, converter)
                    pixels = stretch(track.crop.of(uncropped), stored_size)
                else:
                    pixels = self._to_rgb(frame, stored_size, converter)
                yield upright(pixels, track.orientation)

    def _decode_or_salvage(self, indices: list[int], threads: int) -> Generator[av.VideoFrame]:
        """Frames are decoded in the usual way until damage shows, so allowing it changes no sound file."""
        track = self._track
        done = 0
        frame = None
        try:
            with (
                decoder_errors(VIDEO_BYTES_PER_PIXEL * math.prod(track.coded_size)),
                closing(decode_frames(self._source, track, indices, self._limits, threads)) as frames,
            ):
                for frame in frames:
                    done += 1
                    yield frame
        except DecodeError as error:
            if not self._damage.allowed:
                raise
            self._damage.report(f"{error}; from there on, a frame that is lost repeats the one before")
            yield from salvage_frames(self._source, track, indices[done:], self._limits, previous=frame)

    def _to_rgb(self, frame: av.VideoFrame, size: Size, reformatter: VideoReformatter) -> Pixels:
        hdr = self._track.hdr
        has_alpha = may_be_transparent(frame)
        opaque_format, alpha_format = ("rgb48le", "rgba64le") if hdr else ("rgb24", "rgba")
        converted = reformatter.reformat(
            frame,
            *size,
            format=alpha_format if has_alpha else opaque_format,
            interpolation="BILINEAR" if size == (frame.width, frame.height) else "BICUBIC",
            threads=1,
        )
        pixels = cast(Pixels, converted.to_ndarray())
        if hdr:
            colour = hdr.tone_map(pixels[..., :3])
            pixels = np.dstack([colour, to_8_bits(pixels[..., 3])]) if has_alpha else colour
        # A frame that was RGB already is still the decoder's, which may draw the next one on it.
        must_copy = converted is frame
        return laid_on(pixels, self._options.background) if has_alpha or must_copy else pixels


def _variant(track: Track, options: DecodeOptions) -> str:
    """These words are hashed into cache keys, so changing one loses the entries that have it."""
    done = {
        "tone-mapped": track.hdr is not None,
        "cropped": track.crop is not None,
        "deinterlaced": track.is_interlaced,
        "with alpha": track.has_separate_alpha,
        CHOSEN_BACKGROUND: track.has_alpha and options.background is None and options.video_backend == "pyav",
    }
    return ", ".join(word for word, is_done in done.items() if is_done)


def _colour_matrix(frame: av.VideoFrame, track: Track) -> int:
    """The matrix by which FFmpeg is to convert this frame."""
    matrix = _NEAREST_MATRIX.get(frame.colorspace, frame.colorspace)
    if track.hdr and matrix == _UNNAMED:
        return _BT2020  # HDR is defined with no other
    if matrix not in _MATRICES and not frame.format.is_rgb:
        raise DecodeError(f"the video's colour matrix, number {matrix}, is unsupported")
    return matrix

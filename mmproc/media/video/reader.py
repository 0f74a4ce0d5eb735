"""Opening a video: its size and frame times first, chosen frames on demand."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import suppress

from numpy.typing import ArrayLike

from mmproc.errors import DecodeError, MMProcError, OptionError, located
from mmproc.kernel.layout import Pixels
from mmproc.limits import Limits
from mmproc.media.arrays import channels_last, infer_sample_range, laid_on, size_of, stretch, to_8_bits
from mmproc.media.decode_options import CHOSEN_BACKGROUND, DecodeOptions
from mmproc.media.images.reader import open_image
from mmproc.media.sources.base import ArraySource, Encoded, FrameList, Source
from mmproc.media.video.base import Progress, Timing, VideoReader


def open_video(
    source: Source,
    options: DecodeOptions,
    limits: Limits,
    fps: float | None = None,
    timestamps: ArrayLike | None = None,
    progress: Progress | None = None,
) -> VideoReader:
    """Read a video's headers. `fps` or `timestamps` give the times of a list or array of frames.

    A file with no index is read through to find its frames, and `progress` is called along the way.
    """
    with source.reading():
        if isinstance(source, FrameList):
            return ListReader(source, options, limits, Timing.given(len(source.frames), fps, timestamps))
        if isinstance(source, ArraySource):
            count = len(channels_last(source.array, video=True))
            limits.check("max_source_frames", count, "too many frames in the array")
            return ArrayReader(source, options, limits, Timing.given(count, fps, timestamps))
        if not isinstance(source, Encoded):
            raise DecodeError("one image is not a video; pass a list of frames")
        if fps is not None or timestamps is not None:
            raise OptionError("a video file has its own times; only a list or array of frames takes them")
        kind = source.kind()
        reader = _open_file(source, kind, options, limits, progress)
        if kind in ("AVIF", "HEIC") and len(reader.times) == 1:  # FFmpeg would give one tile of it
            raise DecodeError(f"not a video: it is an image ({kind})")
        return reader


def _open_file(
    source: Encoded, kind: str | None, options: DecodeOptions, limits: Limits, progress: Progress | None
) -> VideoReader:
    if options.video_backend == "decord":
        from mmproc.media.video.decord import DecordReader

        return DecordReader(source, options, limits, progress)
    if kind == "WebP":
        from mmproc.media.video.animation import WebPReader

        return WebPReader(source, options, limits)
    from mmproc.media.video.pyav import PyAVReader

    return PyAVReader(source, options, limits, progress)


class ListReader(VideoReader):
    """A list of images. Those of another size are stretched to the first one's."""

    def __init__(self, source: FrameList, options: DecodeOptions, limits: Limits, timing: Timing) -> None:
        super().__init__(source, options, limits)
        self._frames = source.frames
        self.timing = timing
        with located("frame 0"):
            first = open_image(source.frames[0], options, limits)
        self.size = first.size
        later_choices: set[str] = set()
        for frame in source.frames[1:]:
            with suppress(MMProcError):  # it is refused only if it is chosen
                later_choices.update(open_image(frame, options, limits).choices)
        words = [first.variant, *sorted(later_choices.difference(first.choices))]
        self.variant = ", ".join(filter(None, words))

    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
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

    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
        sample_range = infer_sample_range(self._samples)  # of the whole clip, so that a dark frame stays dark
        for index in indices:
            yield laid_on(to_8_bits(self._samples[index], sample_range), self._options.background)

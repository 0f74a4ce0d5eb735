"""The default video backend: frames from FFmpeg, deinterlaced and turned to RGB."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.arrays import laid_on, stretch, to_8_bits
from mmproc.media.decode_options import CHOSEN_BACKGROUND, DecodeOptions
from mmproc.media.failures import VIDEO_BYTES_PER_PIXEL, Damage, decoder_errors, is_lack_of_memory
from mmproc.media.geometry import turned, upright
from mmproc.media.sources.base import Encoded
from mmproc.media.video.base import Progress, VideoReader
from mmproc.media.video.seeking import PacketCursor, PacketRun, decode_frames, plan_runs
from mmproc.media.video.track import Track, may_be_transparent, read_track

_SMALLEST_SIDE = 8  # the filter refuses a frame of a few rows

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
        self.has_sound = self._track.has_sound
        self.variant = _variant(self._track, options)
        self.losses = self._damage.losses

    def _decode(self, indices: list[int], threads: int) -> Generator[Pixels]:
        track = self._track
        converter = VideoReformatter()  # it keeps its tables between frames
        stored_size = track.size
        needed = with_neighbours(indices, len(self.times)) if track.is_interlaced else indices
        with closing(self._decode_or_salvage(needed, threads)) as decoded:
            frames: Iterator[av.VideoFrame] = decoded
            if track.is_interlaced:
                frames = deinterlace(zip(needed, decoded, strict=True), indices)
            for frame in frames:
                frame.colorspace = _colour_matrix(frame, track)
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


def with_neighbours(indices: list[int], frame_count: int) -> list[int]:
    """The frames that must be decoded to deinterlace those at `indices`, in order."""
    nearby = {index + step for index in indices for step in (-1, 0, 1)}
    return sorted(index for index in nearby if 0 <= index < frame_count)


def deinterlace(decoded: Iterable[tuple[int, av.VideoFrame]], indices: list[int]) -> Iterator[av.VideoFrame]:
    """The frames at `indices`, given them and their neighbours, each with its index.

    An interlaced frame weaves together two *fields*, its even and its odd rows, that were taken at different
    moments. FFmpeg's bwdif filter keeps the earlier. It keeps the other's rows where nothing moves, and
    interpolates them elsewhere.
    """
    wanted = set(indices)
    before = current = None
    current_index = -1
    for index, after in decoded:
        if current is not None and current_index in wanted:
            yield _filter(before, current, after)
        before, current, current_index = current, after, index
    if current is not None and current_index in wanted:
        yield _filter(before, current, None)


def _filter(before: av.VideoFrame | None, frame: av.VideoFrame, after: av.VideoFrame | None) -> av.VideoFrame:
    """Each frame has a filter of its own, so that it is the same whichever others are sampled."""
    if not frame.interlaced_frame or min(frame.width, frame.height) < _SMALLEST_SIDE:
        return frame
    graph = av.filter.Graph()
    graph.threads = 1
    settings = (
        f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:time_base=1"
        f":colorspace={frame.colorspace}:range={frame.color_range}"
    )
    graph.link_nodes(graph.add("buffer", settings), graph.add("bwdif", "send_frame"), graph.add("buffersink"))
    graph.configure()
    has_one_before = _is_alike(before, frame)
    if has_one_before:
        graph.push(before)
    graph.push(frame)
    if _is_alike(after, frame):
        graph.push(after)
    graph.push(None)
    if has_one_before:
        graph.pull()
    return cast(av.VideoFrame, graph.pull())


def _is_alike(other: av.VideoFrame | None, frame: av.VideoFrame) -> bool:
    if other is None:
        return False
    return (other.width, other.height, other.format.name) == (frame.width, frame.height, frame.format.name)


def salvage_frames(
    source: Encoded, track: Track, indices: list[int], limits: Limits, previous: av.VideoFrame | None
) -> Generator[av.VideoFrame]:
    """A frame for each of the rising `indices`: its own, however damaged, or else the last one before it.

    `previous` is the frame that was last shown, if any was.
    """
    started = time.monotonic()
    wanted = deque(indices)
    keyframes = {keyframe.position for keyframe in track.keyframes}
    # With one thread, a broken packet does not take the frames of its neighbours with it.
    with closing(PacketCursor(source, track, limits, threads=1)) as cursor:
        for run in plan_runs(track, indices, extra_keyframes=1):
            cursor.move_to(run.start)
            first_index = max(int(track.index_at[run.start]), 0)
            frames = _decode_run(cursor, run, keyframes, limits, started)
            for counted, frame in enumerate(frames, first_index):
                limits.check_frame_pixels(frame.width, frame.height)
                index = counted if track.order_unknown else track.index_at[frame.pts or 0]
                while wanted and wanted[0] <= index:
                    is_lost = wanted.popleft() < index
                    yield previous if is_lost and previous is not None else frame
                previous = frame
    for _ in wanted:
        if previous is None:
            raise DecodeError("the video is damaged: none of the chosen frames can be decoded")
        yield previous


def _decode_run(
    cursor: PacketCursor, run: PacketRun, keyframes: set[int], limits: Limits, started: float
) -> Iterator[av.VideoFrame]:
    """Each frame's `pts` is the position of its packet."""
    with _passing_over_damage():
        for position, packet in cursor.read_through(run.end):
            limits.check_decode_time(started)
            packet.pts = position
            frames = None
            with _passing_over_damage():
                frames = cursor.codec.decode(packet)
            if frames is None and position in keyframes:  # else later frames would overtake those held back
                frames = _drain(cursor)
            yield from frames or []
    yield from _drain(cursor)


def _drain(cursor: PacketCursor) -> list[av.VideoFrame]:
    """The frames that the decoder still holds. It then starts afresh."""
    frames = []
    with _passing_over_damage():
        frames = cursor.codec.decode(None)
    cursor.codec.flush_buffers()
    return frames


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        if is_lack_of_memory(error):
            raise

"""Decoding chosen frames of a track, and as few others as possible."""

from __future__ import annotations

import time
from bisect import bisect_right
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import cast

import av
from av.video.codeccontext import VideoCodecContext
from av.video.frame import PictureType
from av.video.stream import VideoStream

from mmproc.cores import available_cores
from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.sources.base import Encoded
from mmproc.media.video.container import WithoutBytes, decoder_of, decoder_options, open_container
from mmproc.media.video.packets import MAX_REORDER, Keyframe, VideoPacket, demux
from mmproc.media.video.track import NOT_SHOWN, Track

_MAX_THREADS = 16  # FFmpeg advises no more
_LONGEST_GAP_READ = 64  # packets; a longer gap is crossed by seeking

_Frames = Iterator[av.VideoFrame]
_IndexedFrames = Iterator[tuple[int, av.VideoFrame]]

_MAX_EMPTY_AT_END = 2  # packets that show no frame; more of them mean damage


def decode_frames(
    source: Encoded, track: Track, indices: list[int], limits: Limits, threads: int
) -> Generator[av.VideoFrame]:
    """The frames at rising `indices`, the same as decoding from the start would give.

    Some keyframes are not true starting points, and some packets show no frame. So the frames from a miss on
    are tried again from two keyframes earlier with nothing skipped, and at last from the start.
    """
    started = time.monotonic()
    done = 0
    all_keyframes = len(track.keyframes) + 1
    for extra_keyframes in (0, 2, all_keyframes):
        with closing(PacketCursor(source, track, limits, threads)) as cursor:
            try:
                for run in plan_runs(track, indices[done:], extra_keyframes):
                    decoder = _RunDecoder(cursor, track, run, limits, started, is_retry=extra_keyframes > 0)
                    for frame in decoder.frames():
                        done += 1
                        yield frame
                return
            except _MissedFrameError as error:
                message = str(error)
    raise DecodeError(message)


@dataclass
class PacketRun:
    """The packets at positions `start` to `end`, both included, which give the frames at `indices`."""

    start: int
    end: int
    indices: list[int]


def plan_runs(track: Track, indices: list[int], extra_keyframes: int = 0) -> list[PacketRun]:
    """Group the frames at rising `indices` into runs, each of which starts at a keyframe.

    With a keyframe every 12 packets, frames 3, 7 and 40 make two runs: packets 0 to 7, and 36 to 40.
    Runs that touch are joined. With `extra_keyframes`, each starts that many keyframes earlier than it must.
    """
    keyframes = [keyframe.position for keyframe in track.keyframes]
    # Where the map is in doubt, a frame may lie in any packet near the one that it names.
    margin = MAX_REORDER if track.order_unknown or extra_keyframes > 0 else 0
    runs: list[PacketRun] = []
    for index in indices:
        position = int(track.positions[index])
        number = bisect_right(keyframes, position - margin) - 1
        if number >= 0 and track.index_at[keyframes[number]] > index:
            number -= 1  # the frame is shown before its keyframe, so it refers to frames before that
        number -= extra_keyframes
        start = keyframes[number] if number >= 0 else 0
        end = position + margin
        if runs and start <= runs[-1].end + 1:
            run = runs[-1]
            run.start = min(run.start, start)
            run.end = max(run.end, end)
            run.indices.append(index)
        else:
            runs.append(PacketRun(start, end, [index]))
    return runs


class _MissedFrameError(DecodeError):
    """A frame did not come out. Starting further back may bring it."""


class _RunDecoder:
    """Decodes one run in three steps: decode its packets, give each frame its index, and pick the wanted.

    Say that frames 13 and 15 are wanted, and that the run's packets are I12, P15 and B13, in that order:

    1. `_decode_packets` gives the three frames in display order, each marked with its packet's position.
    2. `_index_by_position` looks those up in the track's map, and gets 12, 13 and 15.
    3. `_pick_wanted` drops 12, and yields 13 and 15.

    Had 13 not come out, a first try would raise `_MissedFrameError`. A retry has started further back and
    skipped nothing, so there the packet truly shows nothing new, and frame 12 stands in, as on a screen.
    """

    def __init__(
        self,
        cursor: PacketCursor,
        track: Track,
        run: PacketRun,
        limits: Limits,
        started: float,
        *,
        is_retry: bool,
    ) -> None:
        self._cursor = cursor
        self._track = track
        self._run = run
        self._limits = limits
        self._started = started
        self._is_retry = is_retry
        # The latest frame that came out sound. Until there is one, damage is reported at the first wanted.
        self._previous_frame: av.VideoFrame | None = None
        self._previous_index = run.indices[0]

    def frames(self) -> _Frames:
        """One frame for each of the run's indices."""
        self._cursor.move_to(self._run.start)
        try:
            frames = self._decode_packets()
            if self._run.start > 0 and self._track.codec == "h264":
                frames = self._check_first_is_whole(frames)
            if self._track.order_unknown:
                yield from self._pick_wanted(self._index_by_counting(frames))
            else:
                yield from self._pick_wanted(self._index_by_position(frames))
        except av.InvalidDataError:
            raise self._damage_error(self._previous_index) from None

    def _decode_packets(self) -> _Frames:
        """What the run's packets decode to. Each frame's `pts` is the position of its packet."""
        track = self._track
        codec = self._cursor.codec
        wanted = set(self._run.indices)
        skips_unreferenced = not self._is_retry and not track.order_unknown and _can_skip_unreferenced(codec)
        first_keyframe = track.keyframes[0].position if track.keyframes else 0
        for position, packet in self._cursor.read_through(self._run.end):
            self._limits.check_decode_time(self._started)
            if skips_unreferenced:
                codec.skip_frame = "DEFAULT" if track.index_at[position] in wanted else "NONREF"
            packet.pts = position
            try:
                yield from codec.decode(packet)
            except av.InvalidDataError:
                if position >= first_keyframe:  # before it, errors are normal: a recording may start anywhere
                    raise
        yield from codec.decode(None)
        codec.flush_buffers()

    def _check_first_is_whole(self, frames: _Frames) -> _Frames:
        """Live encoders mark as keyframes the points from which a picture is only gradually renewed."""
        first = next(frames, None)
        if first is None:
            return frames
        keyframe_is_shown = self._track.index_at[self._run.start] != NOT_SHOWN
        if keyframe_is_shown and first.pict_type != PictureType.I:
            raise self._damage_error(self._run.indices[0])
        return chain([first], frames)

    def _index_by_position(self, frames: _Frames) -> _IndexedFrames:
        for frame in frames:
            index = NOT_SHOWN if frame.pts is None else int(self._track.index_at[frame.pts])
            if index != NOT_SHOWN:
                yield index, frame

    def _index_by_counting(self, frames: _Frames) -> _IndexedFrames:
        """Number frames as they come, for a file that does not give their order.

        After a seek, the packets just behind the keyframe that refer to earlier frames give nothing. They
        are shown before the keyframe, so the count starts that much later.
        """
        start = self._run.start
        if start <= self._track.positions[0]:
            return enumerate(frames)
        opening = []
        for frame in islice(frames, MAX_REORDER + 1):
            opening.append(frame)
            if frame.pts == start + 1:
                break
        positions = sorted(frame.pts or 0 for frame in opening)
        if len(positions) < 2 or positions[0] != start:
            raise self._damage_error(self._run.indices[0])
        lost = positions[1] - start - 1
        return enumerate(chain(opening, frames), int(self._track.index_at[start]) + lost)

    def _pick_wanted(self, frames: _IndexedFrames) -> _Frames:
        wanted = deque(self._run.indices)
        for index, frame in frames:
            self._check_frame(index, frame)
            while wanted and wanted[0] < index:
                yield self._stand_in(wanted.popleft(), gap_end=index, longest_gap=MAX_REORDER)
            if wanted and wanted[0] == index:
                wanted.popleft()
                yield frame
            self._previous_frame = frame
            self._previous_index = index
        for index in wanted:
            yield self._stand_in(index, gap_end=index, longest_gap=_MAX_EMPTY_AT_END)

    def _check_frame(self, index: int, frame: av.VideoFrame) -> None:
        is_out_of_order = self._previous_frame is not None and index < self._previous_index
        if frame.is_corrupt or is_out_of_order:
            raise self._damage_error(index)
        self._limits.check_frame_pixels(frame.width, frame.height)

    def _stand_in(self, missing: int, gap_end: int, longest_gap: int) -> av.VideoFrame:
        """The previous frame in place of the one at index `missing`, if that is what a player would show."""
        if not self._is_retry or self._previous_frame is None or gap_end - self._previous_index > longest_gap:
            raise self._damage_error(missing)
        return self._previous_frame

    def _damage_error(self, index: int) -> DecodeError:
        """The error is final only if a retry had got going. Otherwise an earlier start may cure it."""
        times = self._track.timing.times
        message = f"the video is damaged near {times[min(index, len(times) - 1)]:.2f} s"
        if self._is_retry and self._previous_frame is not None:
            return DecodeError(message)
        return _MissedFrameError(message)


def _can_skip_unreferenced(codec: VideoCodecContext) -> bool:
    """Whether frames marked as unreferenced really are. In HEVC a higher temporal layer may refer to them."""
    if codec.name != "hevc":
        return codec.name in ("h264", "mpeg2video")
    record = codec.extradata or b""
    if len(record) <= 21 or record[0] != 1:  # not an hvcC record, so the layers are unknown
        return False
    temporal_layers = (record[21] >> 3) & 0b111
    return temporal_layers == 1


class PacketCursor:
    """An open video file that always knows the position of its next packet.

    `codec` is the stream's decoder. Moving may reopen the file, and `codec` is then a new one.
    """

    def __init__(self, source: Encoded, track: Track, limits: Limits, threads: int) -> None:
        self._source = source
        self._track = track
        self._limits = limits
        self._threads = threads
        self._keyframes = {keyframe.position: keyframe for keyframe in track.keyframes}
        self._can_seek = True
        self._position = 0
        self._opened = ExitStack()
        self._entered = ExitStack()  # the file once more, from a later cluster on
        self._reopen()

    def close(self) -> None:
        self._entered.close()
        self._opened.close()

    def move_to(self, start: int) -> None:
        """Make `start`, a keyframe or 0, the next packet.

        A long gap is crossed by seeking. Once a seek has missed its packet, gaps are read through.
        """
        if self._can_seek and start - self._position > _LONGEST_GAP_READ:
            self._can_seek = self._seek(self._keyframes[start])
            if not self._can_seek:
                self._reopen()
        if start < self._position:
            self._reopen()
        for _ in islice(self._packets, start - self._position):
            pass
        self._position = start

    def read_through(self, end: int) -> Iterator[tuple[int, VideoPacket]]:
        """The positions and packets from here up to and including `end`, or to the end of the file."""
        for packet in islice(self._packets, end + 1 - self._position):
            position = self._position
            self._position += 1
            yield position, packet

    def _reopen(self) -> None:
        self.close()
        self._container = self._opened.enter_context(open_container(self._source, self._limits))
        streams = self._container.streams.video
        self._stream = next(stream for stream in streams if stream.index == self._track.stream_index)
        self.codec = decoder_of(self._stream)
        self.codec.options = decoder_options(self._limits)
        self.codec.thread_type = "AUTO"
        self.codec.thread_count = _decoder_threads(self._threads)
        self._packets = demux(self._container, self._stream)
        self._position = 0

    def _seek(self, keyframe: Keyframe) -> bool:
        """Whether the keyframe was found, and is now the next packet. If not, the position is lost."""
        if keyframe.pts is None or keyframe.offset is None:
            return False
        with suppress(av.FFmpegError, DecodeError):
            if self._track.clusters:
                packets, offset = self._from_cluster(keyframe.offset)
            else:
                packets, offset = self._from_time(keyframe.pts), keyframe.offset
            for packet in packets:
                if (packet.pos, packet.size, packet.pts) == (offset, keyframe.size, keyframe.pts):
                    self._packets = chain([packet], packets)
                    self._position = keyframe.position
                    return True
                if (packet.pos or 0) > offset:
                    break
        return False

    def _from_time(self, pts: int) -> Iterator[VideoPacket]:
        if len(self._stream.index_entries) == 0 or "mpeg" in self._track.demuxer:
            # With no index, a seek lands on any packet near the time, so aim a second early.
            pts -= int(1 / (self._stream.time_base or 1))
        self._container.seek(pts, stream=self._stream)
        return demux(self._container, self._stream)

    def _from_cluster(self, offset: int) -> tuple[Iterator[VideoPacket], int]:
        """The packets from the cluster that holds this byte, and its offset as they count.

        FFmpeg would seek by reading all the earlier clusters, so it is given a file without them.
        """
        clusters = self._track.clusters
        first, wanted = clusters[0], clusters[max(bisect_right(clusters, offset) - 1, 0)]
        self._entered.close()
        shortened = WithoutBytes(self._source, first, wanted)
        container = self._entered.enter_context(open_container(shortened, self._limits))
        stream = cast(VideoStream, container.streams[self._track.stream_index])
        return demux(container, stream), offset - (wanted - first)


def _decoder_threads(cores: int) -> int:
    """Frame threads mostly wait on each other, so filling every core takes several threads for each."""
    available = available_cores()
    has_every_core = available > 1 and cores >= available
    return min(3 * cores if has_every_core else cores, _MAX_THREADS)

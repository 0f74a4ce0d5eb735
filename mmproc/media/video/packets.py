"""A stream's packets: their times and keyframes, and the order in which they are shown.

Headers lie about frame counts, rates and durations, or leave them out. Packets do not.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple, TypeAlias, cast

import av
import numpy as np
from av import Packet
from av.container import InputContainer
from av.stream import Discard
from av.video.stream import VideoStream
from numpy.typing import NDArray

from mmproc.limits import Limits
from mmproc.media.failures import Damage
from mmproc.media.sources.base import Encoded
from mmproc.media.video.base import Progress, Timing
from mmproc.media.video.headers import CUT_SHORT, display_delays

Integers = NDArray[np.int64]
VideoPacket: TypeAlias = "Packet[VideoStream]"

UNKNOWN = -(1 << 63)
_VP8_SHOWN = 0x10
_PLACEHOLDER_BYTES = 8  # Xvid marks some of its empty frames as keyframes
_CHECK_EVERY = 1024  # packets
_FAIR_SAMPLE = 1 << 15  # packets from which the rest of a file is judged

_INDEXED_CODECS = ("h264", "hevc", "libdav1d", "vp9")
_KEYFRAME, _DISCARD = 1, 2  # the flags of an index entry
_FLAG_BITS = 2
_FLAG_MASK = _KEYFRAME | _DISCARD

_LONGEST_GAP = 60  # seconds between broadcast packets; more is a new clock
_RAW_STREAM_FPS = 25  # FFmpeg's own default

MAX_REORDER = 16
"""The frames by which H.264 and HEVC may show a frame away from where it is stored."""


class Keyframe(NamedTuple):
    """A packet that decoding can start from. Its time, byte offset and size identify it after a seek."""

    position: int
    pts: int | None
    offset: int | None
    size: int


@dataclass(frozen=True)
class PacketTable:
    """A stream's packets, by position in the file. Times are in the stream's ticks, and may be `UNKNOWN`."""

    pts: Integers
    """When each is shown."""
    dts: Integers
    """When each is decoded."""
    lengths: Integers
    """How long each is shown, or 0 where that is unknown."""
    hidden: list[int]
    """Packets that are decoded but not shown, as before a trim."""
    keyframes: list[Keyframe]


def demux(container: InputContainer, stream: VideoStream) -> Iterator[VideoPacket]:
    """The stream's packets from where the container stands, without the empty ones."""
    for other in container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def up_to_damage(packets: Iterator[VideoPacket], damage: Damage) -> Iterator[VideoPacket]:
    """The packets before the first that cannot be read."""
    try:
        yield from packets
    except av.InvalidDataError:
        damage.report("the video is truncated or damaged: it cannot be read to its end")


def scan(
    source: Encoded,
    stream: VideoStream,
    packets: Iterable[VideoPacket],
    limits: Limits,
    damage: Damage,
    progress: Progress | None = None,
) -> PacketTable:
    """Read all of a stream's `packets`. A file that is past the limits is refused as soon as that shows."""
    table = _TableBuilder(stream.codec_context.name)
    guard = _ScanGuard(source, stream, limits, progress)
    last_packet = None
    for position, packet in enumerate(packets):
        table.add(position, packet)
        if position > 0 and position % _CHECK_EVERY == 0:
            guard.check(table, position, packet)
        last_packet = packet
    limits.check("max_source_frames", len(table.pts), "too many frames in the file")
    if last_packet is not None and last_packet.is_corrupt:
        damage.report(CUT_SHORT)
        table.hidden.append(len(table.pts) - 1)
    return table.finish()


class _TableBuilder:
    """A `PacketTable` that grows by a packet at a time."""

    def __init__(self, codec: str) -> None:
        self.pts = array("q")
        self.dts = array("q")
        self.lengths = array("q")
        self.hidden: list[int] = []
        self._keyframes: list[Keyframe] = []
        self._codec = codec
        self._takes_keyframes = True

    def add(self, position: int, packet: VideoPacket) -> None:
        pts, dts = packet.pts, packet.dts
        self.pts.append(UNKNOWN if pts is None else pts)
        self.dts.append(UNKNOWN if dts is None else dts)
        self.lengths.append(packet.duration or 0)
        if packet.is_discard or (self._codec == "vp8" and not memoryview(packet)[0] & _VP8_SHOWN):
            self.hidden.append(position)
        if packet.is_keyframe and self._takes_keyframes:
            self._add_keyframe(position, packet)

    def _add_keyframe(self, position: int, packet: VideoPacket) -> None:
        if self._codec == "mpeg4" and packet.size <= _PLACEHOLDER_BYTES:
            return
        self._keyframes.append(Keyframe(position, packet.pts, packet.pos, packet.size))
        # Animations draw on earlier frames, and a jump over new settings would lose them.
        has_new_settings = position > 0 and packet.has_sidedata("new_extradata")
        if has_new_settings or self._codec in ("gif", "apng"):
            self._takes_keyframes = False

    def finish(self) -> PacketTable:
        pts, dts, lengths = (np.frombuffer(column, np.int64) for column in (self.pts, self.dts, self.lengths))
        return PacketTable(pts, dts, lengths, self.hidden, self._keyframes)


class _ScanGuard:
    """Applies the limits to the part of a file that has been read, and reports the progress."""

    def __init__(
        self, source: Encoded, stream: VideoStream, limits: Limits, progress: Progress | None
    ) -> None:
        self._source = source
        self._stream = stream
        self._limits = limits
        self._progress = progress
        self._started = time.monotonic()
        self._ticks_read = 0
        least_width = int(stream.width * min(stream.sample_aspect_ratio or 1, 1))
        self._frame_bytes = 3 * least_width * stream.height

    def check(self, table: _TableBuilder, position: int, packet: VideoPacket) -> None:
        """To be called after every `_CHECK_EVERY` packets, with the last of them."""
        self._limits.check("max_source_frames", position, "too many frames in the file")
        self._limits.check_decode_time(self._started)
        # Clocks jump and lengths are guessed, so a stretch counts for the lesser of the two.
        ticks_by_clock = table.pts[-1] - table.pts[-_CHECK_EVERY]
        ticks_by_lengths = sum(table.lengths[-_CHECK_EVERY:])
        self._ticks_read += max(min(ticks_by_clock, ticks_by_lengths), 0)
        if self._progress:
            seconds = float(self._ticks_read * (self._stream.time_base or 0))
            self._progress(position - len(table.hidden), seconds, self._frame_bytes)
        if position == _FAIR_SAMPLE:
            self._check_likely_count(packet.pos, table.pts[-1] - table.pts[0])

    def _check_likely_count(self, sample_bytes: int | None, sample_ticks: int) -> None:
        """Refuse a file whose size and duration both put it well past the limit, going by the sample."""
        tick = self._stream.time_base
        if not sample_bytes or sample_ticks <= 0 or not tick:
            return
        container = cast(InputContainer, self._stream.container)
        all_ticks = (container.duration or 0) / av.time_base / tick
        count = int(_FAIR_SAMPLE * min(self._source.size / sample_bytes, all_ticks / sample_ticks))
        if count > 1.25 * self._limits.max_source_frames:
            self._limits.check(
                "max_source_frames", count, "too many frames in the file, by its size and duration"
            )


def from_mp4_index(
    source: Encoded, stream: VideoStream, opening: Sequence[VideoPacket]
) -> PacketTable | None:
    """What `scan` would give, or None if the index cannot be trusted to tell.

    It is trusted only if it predicts `opening`, the stream's first few packets.
    """
    entries = stream.index_entries
    count = stream.frames
    if stream.codec_context.name not in _INDEXED_CODECS or len(entries) != count or len(opening) >= count:
        return None
    with source.open() as file:
        delays = display_delays(file, source.size, stream.id, count)
    if delays is None or not opening or opening[0].pts is None or stream.duration is None:
        return None

    dts, flags = _times_and_flags(stream)
    if (flags & _DISCARD).any():
        return None
    is_keyframe = (flags & _KEYFRAME) != 0
    pts = dts + delays
    pts += opening[0].pts - pts[0]
    for position, packet in enumerate(opening):
        if packet.pts != int(pts[position]) or packet.is_keyframe != is_keyframe[position]:
            return None

    keyframes = [
        Keyframe(position, int(pts[position]), entries[position].pos, entries[position].size)
        for position in np.flatnonzero(is_keyframe).tolist()
    ]
    lengths = np.zeros(count, np.int64)  # only that of the last frame on screen is needed
    lengths[pts.argmax()] = pts.min() + stream.duration - pts.max()
    return PacketTable(pts, dts, lengths, hidden=[], keyframes=keyframes)


def _times_and_flags(stream: VideoStream) -> tuple[Integers, Integers]:
    """Both are read in one pass, as one number, since touching each entry from Python is all the cost."""
    entries = stream.index_entries
    numbers = ((entry.timestamp << _FLAG_BITS) | (entry.flags & _FLAG_MASK) for entry in entries)
    packed = np.fromiter(numbers, np.int64, len(entries))
    return packed >> _FLAG_BITS, packed & _FLAG_MASK


@dataclass(frozen=True)
class DisplayOrder:
    """The frames that a player shows."""

    positions: Integers
    """The packet of each frame, by index."""
    timing: Timing
    is_unknown: bool
    """The codec reorders frames but the file does not say how, so `positions` is only the stored order."""


@dataclass(frozen=True)
class _Clock:
    """A time for every packet."""

    stamps: Integers
    lengths: Integers
    tick: Fraction
    """The unit of both, in seconds."""
    claimed_rates: list[float]


def display_order(stream: VideoStream, demuxer: str, table: PacketTable, first_position: int) -> DisplayOrder:
    """Sort the packets by time. `first_position` is the packet of the first frame that the decoder gave."""
    clock = _choose_clock(stream, demuxer, table, first_position)
    stamps = clock.stamps
    is_unknown = bool(stream.codec_context.has_b_frames and (np.diff(stamps) >= 0).all())

    positions = np.argsort(stamps, kind="stable")
    if not (is_unknown and table.hidden):
        # What lies before the first frame refers to frames that were cut away.
        first_index = np.flatnonzero(positions == first_position)[0]
        positions = positions[first_index:]
    positions = positions[~np.isin(positions, table.hidden)]

    times = (stamps[positions] - stamps[positions[0]]) * float(clock.tick.numerator) / clock.tick.denominator
    last_length = max(float(int(clock.lengths[positions[-1]]) * clock.tick), 0)
    return DisplayOrder(positions, Timing.measured(times, last_length, clock.claimed_rates), is_unknown)


def _choose_clock(stream: VideoStream, demuxer: str, table: PacketTable, first_position: int) -> _Clock:
    """Presentation times if the file has them, else decoding times, else a count at the stream's rate."""
    pts = _restore_lost_times(table.pts, first_position) if demuxer == "matroska" else table.pts
    if demuxer != "avi" and _tells_time(pts):  # an AVI stores none, and FFmpeg guesses them
        stamps = pts
    elif _tells_time(table.dts):
        stamps = table.dts
    else:
        rate = Fraction(stream.guessed_rate or _RAW_STREAM_FPS)
        counts = np.arange(len(table.dts))
        return _Clock(counts, np.ones_like(counts), 1 / rate, [float(rate)])
    tick = stream.time_base or Fraction(1)
    if demuxer in ("mpegts", "mpeg") and _tells_time(table.dts):
        stamps = _join_recordings(stamps, np.diff(table.dts), tick)
    rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
    return _Clock(stamps, table.lengths, tick, rates)


def _tells_time(stamps: Integers) -> bool:
    """Whether every packet has a time, and the times are not all the same."""
    return bool(stamps.min() != UNKNOWN and (len(stamps) == 1 or stamps.min() < stamps.max()))


def _restore_lost_times(pts: Integers, first_position: int) -> Integers:
    """Cutting a Matroska file can leave packets before 0, which lose their time. Put them before the rest."""
    if pts[first_position] == UNKNOWN:
        return pts
    is_near_start = np.arange(len(pts)) < first_position + MAX_REORDER
    return np.where((pts == UNKNOWN) & is_near_start, pts[first_position] - 1, pts)


def _join_recordings(stamps: Integers, steps: Integers, tick: Fraction) -> Integers:
    """Where files were joined end to end the clock jumps. Make each part follow the one before."""
    joins = np.flatnonzero((steps < 0) | (steps * float(tick) > _LONGEST_GAP)) + 1
    if len(joins) == 0:
        return stamps
    usual_step = max(int(np.median(steps)), 1)
    parts = np.split(stamps.copy(), joins)
    for before, part in pairwise(parts):
        part += before.max() + usual_step - part.min()
    return np.concatenate(parts)

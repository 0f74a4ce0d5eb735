"""The map of a video stream, made by reading its packets and decoding only its first frame.

Headers lie about frame counts, rates and durations, or leave them out. Packets do not.
A packet's *position* is its place in the file; a frame's *index* is its place on screen.
"""

from __future__ import annotations

import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import av
import numpy as np
from av.container import InputContainer
from av.stream import Discard
from av.video.stream import VideoStream
from numpy.typing import NDArray

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.arrays import Size
from mmproc.media.container import decoder_options, demuxer_name, open_container, video_streams
from mmproc.media.orientation import matrix_orientation
from mmproc.media.sources import Encoded
from mmproc.media.timing import Timing
from mmproc.media.truncation import is_cut_short

Integers = NDArray[np.int64]
Packet = av.Packet

_UNKNOWN = -(1 << 63)
_CUT_SHORT = "the video is truncated: its data ends early"
_FIRST_FRAME_WITHIN = 2000  # packets
_VP8_SHOWN = 0x10
_PLACEHOLDER_BYTES = 8  # Xvid marks some of its empty frames as keyframes


@dataclass(frozen=True)
class Keyframe:
    """A packet that decoding can start from."""

    position: int
    pts: int | None
    offset: int | None
    size: int


@dataclass(frozen=True)
class Track:
    stream_index: int
    codec: str
    demuxer: str
    size: Size
    """With square pixels, before turning."""
    orientation: int
    timing: Timing
    positions: Integers
    """The packet of each frame, by index."""
    packet_count: int
    keyframes: list[Keyframe]
    counted: bool
    """The file does not say in which order frames are shown, so they are counted as they are decoded."""


def packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    for other in container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def read_track(source: Encoded, limits: Limits) -> Track:
    """Map the film in a file. A stream of one frame beside another stream is cover art."""
    tracks: list[Track] = []
    while True:
        with open_container(source, decoder_options(limits)) as container:
            with source.open() as file:
                if is_cut_short(file, source.size, demuxer_name(container)):
                    raise DecodeError(_CUT_SHORT)
            streams = video_streams(container)
            _check_headers(source, streams[len(tracks)], limits)
            tracks.append(_Scan(container, streams[len(tracks)], limits).track())
        if len(tracks[-1].positions) > 1:
            return tracks[-1]
        if len(tracks) == len(streams):
            return tracks[0]


def _check_headers(source: Encoded, stream: VideoStream, limits: Limits) -> None:
    limits.check_frame_pixels(stream.width, stream.height)
    if not stream.width:  # a decoder that refuses a size also forgets it, so look again with none
        with open_container(source, {"codec_whitelist": "none"}) as container:
            for declared in container.streams.video:
                if declared.index == stream.index:
                    limits.check_frame_pixels(declared.width, declared.height)
    limits.check("max_source_frames", stream.frames, "too many frames in the file")
    if len(entries := stream.index_entries) and entries[-1].pos + entries[-1].size > source.size:
        raise DecodeError(_CUT_SHORT)


class _Scan:
    """One pass over a stream's packets."""

    def __init__(self, container: InputContainer, stream: VideoStream, limits: Limits) -> None:
        self.stream, self.limits, self.demuxer = stream, limits, demuxer_name(container)
        self.keyframes: list[Keyframe] = []
        self.hidden: list[int] = []  # by an edit list, or by the codec
        self.first: av.VideoFrame | None = None
        stream.codec_context.thread_count = 1
        stream.codec_context.options = decoder_options(limits)
        started, stamps, position, cut = time.monotonic(), array("q"), -1, False
        codec, can_start = stream.codec_context.name, True
        for position, packet in enumerate(packets(container, stream)):
            pts, dts, cut = packet.pts, packet.dts, packet.is_corrupt
            stamps.extend((_UNKNOWN if pts is None else pts, _UNKNOWN if dts is None else dts))
            stamps.append(packet.duration or 0)
            if packet.is_discard or (codec == "vp8" and not memoryview(packet)[0] & _VP8_SHOWN):
                self.hidden.append(position)
            if packet.is_keyframe and can_start and (codec != "mpeg4" or packet.size > _PLACEHOLDER_BYTES):
                self.keyframes.append(Keyframe(position, pts, packet.pos, packet.size))
                # Animations draw on earlier frames, and a jump over new settings would lose them.
                new_settings = position > 0 and packet.has_sidedata("new_extradata")
                can_start = codec not in ("gif", "apng") and not new_settings
            if self.first is None and position < _FIRST_FRAME_WITHIN:
                packet.pts = position
                self.look_for_first_frame(packet)
            if position % 1024 == 0:
                limits.check("max_source_frames", position, "too many frames in the file")
                limits.check_decode_time(started)
        limits.check("max_source_frames", position + 1, "too many frames in the file")
        if cut:
            raise DecodeError(_CUT_SHORT)
        if self.first is None and position >= 0:
            self.look_for_first_frame(None)
        self.pts, self.dts, self.lengths = np.array(stamps, np.int64).reshape(-1, 3).T

    def look_for_first_frame(self, packet: Packet | None) -> None:
        try:
            self.first = next(iter(self.stream.decode(packet)), None)
        except av.InvalidDataError:
            if self.keyframes:  # before one, errors are normal: a recording may start anywhere
                raise

    def track(self) -> Track:
        if self.first is None or self.first.pts is None:
            raise DecodeError("the video has no frame that can be decoded")
        first, stream = self.first, self.stream
        width = max(round(first.width * (stream.sample_aspect_ratio or 1)), 1)
        self.limits.check_frame_pixels(max(width, first.width), first.height)
        matrix = first.side_data.get("DISPLAYMATRIX")
        rates = [float(rate) for rate in (stream.average_rate, stream.guessed_rate) if rate]
        tick = stream.time_base or Fraction(1)

        untimed = (self.pts == _UNKNOWN).any() or (len(self.pts) > 1 and np.ptp(self.pts) == 0)
        stamps = self.dts if untimed or self.demuxer == "avi" else self.pts
        if untimed and ((stamps == _UNKNOWN).any() or np.ptp(stamps) == 0):
            tick, stamps = 1 / Fraction(stream.guessed_rate or 25), np.arange(len(stamps))
            self.lengths[:], rates = 1, [float(1 / tick)]
        stamps = self.join_recordings(stamps, tick)
        counted = bool(stream.codec_context.has_b_frames and (np.diff(stamps) >= 0).all())

        positions = np.argsort(stamps, kind="stable")
        # What lies before the first frame that comes out refers to frames that were cut away.
        if not (counted and self.hidden):
            positions = positions[np.flatnonzero(positions == first.pts)[0] :]
        positions = positions[~np.isin(positions, self.hidden)]
        times = (stamps[positions] - stamps[positions[0]]) * float(tick.numerator) / tick.denominator
        return Track(
            stream_index=stream.index,
            codec=stream.codec_context.name,
            demuxer=self.demuxer,
            size=(width, first.height),
            orientation=matrix_orientation(bytes(matrix)) if matrix else 1,
            timing=Timing.measured(times, max(float(int(self.lengths[positions[-1]]) * tick), 0), rates),
            positions=positions,
            packet_count=len(stamps),
            keyframes=self.keyframes,
            counted=counted,
        )

    def join_recordings(self, stamps: Integers, tick: Fraction) -> Integers:
        """Where files were joined end to end the clock jumps. Make each part follow the one before."""
        if self.demuxer not in ("mpegts", "mpeg") or (self.dts == _UNKNOWN).any():
            return stamps
        steps = np.diff(self.dts)
        joins = np.flatnonzero((steps < 0) | (steps * float(tick) > 60)) + 1
        if not len(joins):
            return stamps
        usual = max(int(np.median(steps)), 1)
        parts = np.split(stamps.copy(), joins)
        for before, part in pairwise(parts):
            part += before.max() + usual - part.min()
        return np.concatenate(parts)

"""The map of a video stream, made from its packets' times and its first frame."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Size
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.media.failures import VIDEO_BYTES_PER_PIXEL, Damage, decoder_errors
from mmproc.media.geometry import Crop, matrix_orientation
from mmproc.media.hdr import Hdr
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.files import LONG_SECONDS, lasting_identity
from mmproc.media.video.base import Progress, Timing
from mmproc.media.video.container import (
    decoder_options,
    demuxer_name,
    has_separate_alpha,
    open_container,
    video_streams,
)
from mmproc.media.video.headers import (
    CUT_SHORT,
    has_bad_track_id,
    has_cues,
    is_cut_short,
    matroska_crop,
    mp4_crop,
)
from mmproc.media.video.packets import (
    Integers,
    Keyframe,
    PacketTable,
    VideoPacket,
    demux,
    display_order,
    from_mp4_index,
    scan,
    up_to_damage,
)

NOT_SHOWN = -1
_FIRST_FRAME_WITHIN = 2000  # packets
_OPENING = 16  # packets against which an index is checked
_STREAMS_TRIED = 4


@dataclass(frozen=True)
class Track:
    """The map of a file's video stream: the shape and time of its frames, and the packet that holds each."""

    stream_index: int
    codec: str
    demuxer: str
    size: Size
    """Cropped and with square pixels, before turning."""
    coded_size: Size
    """Of the first frame, as it is decoded."""
    crop: Crop | None
    orientation: int
    hdr: Hdr | None
    is_interlaced: bool
    has_alpha: bool
    """Whether its first frame, or a stream beside it, may be transparent."""
    has_separate_alpha: bool
    timing: Timing
    positions: Integers
    """The packet of each frame, by index."""
    packet_count: int
    keyframes: list[Keyframe]
    clusters: list[int]
    """For a Matroska file with no index: the bytes at which it can be entered, in order."""
    order_unknown: bool
    """The file does not say in which order frames are shown, so they are counted as they are decoded."""
    has_sound: bool

    @cached_property
    def index_at(self) -> Integers:
        """The frame of each packet, by position, or `NOT_SHOWN`."""
        indices = np.full(self.packet_count, NOT_SHOWN)
        indices[self.positions] = np.arange(len(self.positions))
        return indices


_long_tracks: Lru[Hashable, Track] = Lru(max_items=8)


def read_track(source: Encoded, limits: Limits, damage: Damage, progress: Progress | None = None) -> Track:
    """Map a file's main video stream. A long one's map is remembered, for the file's other windows."""
    key = lasting_identity(source), limits
    track = _long_tracks.get(key) or _read_main_stream(source, limits, damage, progress)
    if key[0] and track.timing.duration > LONG_SECONDS and not damage.losses:
        _long_tracks.put(key, track)
    return track


def _read_main_stream(source: Encoded, limits: Limits, damage: Damage, progress: Progress | None) -> Track:
    """A stream of one frame beside another stream is cover art."""
    with source.open() as file:
        if has_bad_track_id(file, source.size):
            raise DecodeError("the video is damaged: a track's id is out of range")
    stills = []
    for attempt in range(_STREAMS_TRIED):
        with open_container(source, limits) as container:  # anew, since mapping a stream reads to the end
            with source.open() as file:
                if is_cut_short(file, source.size, demuxer_name(container)):
                    damage.report(CUT_SHORT)
            streams = video_streams(container)
            track = _read_stream(source, container, streams[attempt], limits, damage, progress)
        if len(track.positions) > 1:
            return track
        stills.append(track)
        if len(stills) == len(streams):
            break
    return stills[0]


def _read_stream(
    source: Encoded,
    container: InputContainer,
    stream: VideoStream,
    limits: Limits,
    damage: Damage,
    progress: Progress | None,
) -> Track:
    _check_headers(source, stream, limits, damage)
    with decoder_errors(VIDEO_BYTES_PER_PIXEL * stream.width * stream.height):
        table, first_frame = _read_packets(source, container, stream, limits, damage, progress)
    if first_frame is None or first_frame.pts is None:
        raise DecodeError("the video has no frame that can be decoded")
    demuxer = demuxer_name(container)
    coded_size = first_frame.width, first_frame.height
    crop = _read_crop(source, stream, demuxer, coded_size)
    width, height = (crop.width, crop.height) if crop else coded_size
    width = max(round(width * (stream.sample_aspect_ratio or 1)), 1)
    limits.check_frame_pixels(max(width, first_frame.width), first_frame.height)
    matrix = first_frame.side_data.get("DISPLAYMATRIX")
    order = display_order(stream, demuxer, table, first_position=first_frame.pts)
    return Track(
        stream_index=stream.index,
        codec=stream.codec_context.name,
        demuxer=demuxer,
        size=(width, height),
        coded_size=coded_size,
        crop=crop,
        orientation=matrix_orientation(bytes(matrix)) if matrix else 1,
        hdr=Hdr.from_tags(first_frame.color_primaries, first_frame.color_trc),
        is_interlaced=first_frame.interlaced_frame,
        has_alpha=may_be_transparent(first_frame) or has_separate_alpha(stream),
        has_separate_alpha=has_separate_alpha(stream),
        timing=order.timing,
        positions=order.positions,
        packet_count=len(table.pts),
        keyframes=table.keyframes,
        clusters=_clusters(source, stream) if demuxer == "matroska" else [],
        order_unknown=order.is_unknown,
        has_sound=bool(container.streams.audio),
    )


def may_be_transparent(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


def _clusters(source: Encoded, stream: VideoStream) -> list[int]:
    """FFmpeg has noted the cluster of each keyframe that it has read."""
    with source.open() as file:
        return [] if has_cues(file, source.size) else sorted({entry.pos for entry in stream.index_entries})


def _read_crop(source: Encoded, stream: VideoStream, demuxer: str, size: Size) -> Crop | None:
    """The container's crop. The decoder applies the one that a codec may have of its own."""
    with source.open() as file:
        if demuxer == "mov":
            return mp4_crop(file, source.size, stream.id, size)
        if demuxer == "matroska":
            return matroska_crop(file, source.size, stream.index, size)
    return None


def _read_packets(
    source: Encoded,
    container: InputContainer,
    stream: VideoStream,
    limits: Limits,
    damage: Damage,
    progress: Progress | None,
) -> tuple[PacketTable, av.VideoFrame | None]:
    """The stream's packet table and its first frame, in one pass. A plain MP4 is read only that far."""
    packets = up_to_damage(demux(container, stream), damage)
    first = _FirstFrame(stream, limits, damage)
    opening = list(islice(packets, _OPENING))
    watched = first.watch(chain(opening, packets))
    has_sound_index = demuxer_name(container) == "mov" and not damage.losses
    table = from_mp4_index(source, stream, opening) if has_sound_index else None
    if table is None:
        table = scan(source, stream, watched, limits, damage, progress)
    else:
        for _ in watched:
            if first.frame is not None:
                break
    return table, first.frame


def _check_headers(source: Encoded, stream: VideoStream, limits: Limits, damage: Damage) -> None:
    """Refuse what the headers alone show to be too large or cut short."""
    limits.check_frame_pixels(stream.width, stream.height)
    if not stream.width:  # a decoder that refuses a size also forgets it, so look again with none
        with open_container(source, limits, codec_whitelist="none") as container:
            for declared in container.streams.video:
                if declared.index == stream.index:
                    limits.check_frame_pixels(declared.width, declared.height)
    entries = stream.index_entries  # not `stream.frames`, which in an AVI written to a pipe is a billion
    limits.check("max_source_frames", len(entries), "too many frames in the file")
    if len(entries) and entries[-1].pos + entries[-1].size > source.size:
        damage.report(CUT_SHORT)


def _is_indexed_from_a_keyframe(stream: VideoStream) -> bool:
    """A broken packet is not marked as a keyframe, but an MP4's index tells that it was one.

    An index that marks the second packet too may be marking them all, for want of knowing.
    """
    entries = stream.index_entries
    if demuxer_name(cast(InputContainer, stream.container)) != "mov" or len(entries) < 2:
        return False
    return entries[0].is_keyframe and not entries[1].is_keyframe


class _FirstFrame:
    """Decodes packets as they pass until a frame comes out, since only a frame tells how it is turned."""

    def __init__(self, stream: VideoStream, limits: Limits, damage: Damage) -> None:
        self._damage = damage
        self.frame: av.VideoFrame | None = None  # its `pts` is the position of its packet
        self._seen_keyframe = _is_indexed_from_a_keyframe(stream)
        self._codec = stream.codec_context
        self._codec.thread_count = 1
        self._codec.options = decoder_options(limits)

    def watch(self, packets: Iterable[VideoPacket]) -> Iterator[VideoPacket]:
        """Pass the packets on. Each is decoded after its reader has seen it, since that changes its `pts`."""
        for position, packet in enumerate(packets):
            yield packet
            if self.frame is None and position < _FIRST_FRAME_WITHIN:
                packet.pts = position
                self._seen_keyframe |= packet.is_keyframe
                self._decode(packet)
        if self.frame is None:
            self._decode(None)

    def _decode(self, packet: VideoPacket | None) -> None:
        try:
            self.frame = next(iter(self._codec.decode(packet)), None)
        except av.InvalidDataError:
            if self._seen_keyframe:  # before one, errors are normal: a recording may start anywhere
                self._damage.report("the video is damaged at its start")

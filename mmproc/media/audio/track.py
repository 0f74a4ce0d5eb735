"""The map of a file's audio stream: its exact length, and where to start reading for any moment of it.

Headers only estimate the length of an MP3 or of raw AAC, and a browser's WebM states none. So the packets are
walked once, and only the first and last few are decoded: they show the encoder's delay and padding.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Discard, Disposition

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.failures import Damage
from mmproc.media.formats import AUDIO
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.files import LONG_SECONDS
from mmproc.media.video.container import COVER_ART, demuxer_name, open_container
from mmproc.media.video.headers import is_cut_short

CUT_SHORT = "the audio is truncated: its data ends early"
BARE_STREAMS = ("mp3", "aac")
"""Formats that are only packets end to end. They have no index, and their times are a count of samples."""
QUICK_OPENING = {"max_probe_packets": "1"}
"""Without it FFmpeg reads far into a WAV, in case its samples are really a compressed stream."""

_FIRST_FRAME_WITHIN = 64  # packets
_LAST_PACKETS = 4  # an MP3's padding spans two, and a decoder needs one or two before them
_KEPT_BYTES = 2_500_000  # a minute at MP3's highest rate
_PACKETS_JOINED = 32  # under a second, which is as closely as damage is located
_PACKETS_PER_MARK = 16
_SHORTFALL_SECONDS = 0.2  # a stated length may count the delay and the padding
_UNKNOWN_WAV_LENGTH = 0x7F000000  # programs that write to a pipe state about 2 or 4 GiB
_MP3_FRAME_BYTES = 1441  # at most


class Mark(NamedTuple):
    """A byte from which a file can be read, and the stream's time there."""

    seconds: float
    offset: int


class Packets(NamedTuple):
    """A stream's packets from some point on, with their decoder and the seconds in a unit of their times."""

    packets: Iterable[Any]
    codec: Any
    tick: float


@dataclass(frozen=True)
class AudioTrack:
    """Times are in seconds, on the stream's own clock."""

    stream_index: int
    demuxer: str
    start: float
    """Of the first sample, after the encoder's delay."""
    end: float
    pictures_start: float | None
    """Of the video's first frame, if there is a video."""
    marks: tuple[Mark, ...]
    """Empty where FFmpeg can seek without reading all that comes before."""
    has_clock: bool
    """False if its times start again midway, as in files that were joined. Samples are then counted."""
    unread: list[Packets] = field(default_factory=list, compare=False)
    """A short MP3's packets, for the first reader to take. Finding them costs a third of decoding them."""


def read_audio_track(source: Encoded, limits: Limits, damage: Damage) -> AudioTrack | None:
    """Map the file's main audio stream. None if it has none, or an empty one."""
    with open_container(source, limits, AUDIO, **QUICK_OPENING) as container:
        if not container.streams.audio:
            return None
        stream, demuxer = _main_stream(container), demuxer_name(container)
        is_kept = demuxer == "mp3" and source.size <= _KEPT_BYTES
        walk = _Walk(stream, limits, None if is_kept else _LAST_PACKETS)
        try:
            walk.over(audio_packets(container, stream))
        except av.InvalidDataError:
            damage.report("the audio is truncated or damaged: it cannot be read to its end")
        if not walk.last_packets:
            return None
        if walk.start is None:
            raise DecodeError("the audio has no sample that can be decoded")
        track = AudioTrack(
            stream.index,
            demuxer,
            walk.start,
            walk.end(),
            _pictures_start(container),
            _marks(stream, demuxer, walk),
            walk.has_clock,
        )
        if _is_cut_short(source, stream, track):
            damage.report(CUT_SHORT)
        if is_kept and track.end - track.start <= LONG_SECONDS:
            stream.codec_context.flush_buffers()
            packets = list(walk.last_packets)
            track.unread.append(
                Packets(
                    packets if damage.allowed else _joined(packets), stream.codec_context, tick_of(stream)
                )
            )
        return track


def audio_packets(container: InputContainer, stream: AudioStream) -> Iterator[Any]:
    """The stream's packets from where the container stands, without the empty ones."""
    for other in container.streams:
        other.discard = Discard.default if other.index == stream.index else Discard.all
    return (packet for packet in container.demux(stream) if packet.size)


def tick_of(stream: Any) -> float:
    """The seconds in one unit of the stream's times."""
    return float(stream.time_base)


class _Walk:
    """What one pass over a stream's packets shows."""

    def __init__(self, stream: AudioStream, limits: Limits, packets_kept: int | None) -> None:
        self._stream, self._limits, self._tick = stream, limits, tick_of(stream)
        self.start: float | None = None
        self.marks: list[Mark] = []
        self.last_packets: deque[Any] = deque(maxlen=packets_kept)
        self._ticks_repeated = 0

    @property
    def has_clock(self) -> bool:
        return not self._ticks_repeated

    def over(self, packets: Iterable[Any]) -> None:
        started, latest, one_second = time.monotonic(), None, 1 / self._tick
        for number, packet in enumerate(packets):
            self.last_packets.append(packet)
            if self.start is None and number < _FIRST_FRAME_WITHIN:
                self.start = next((start for start, _ in self._decoded([packet])), None)
            if (pts := packet.pts) is None:
                continue
            if latest is not None and pts < latest - one_second:
                self._ticks_repeated += latest + (packet.duration or 0) - pts
            latest = pts
            if number % _PACKETS_PER_MARK == 0:
                self._limits.check("max_source_frames", number, "too many packets of audio in the file")
                self._limits.check_decode_time(started)
                if packet.pos is not None:
                    self.marks.append(Mark(pts * self._tick, packet.pos))

    def end(self) -> float:
        """Padding is cut by the decoder in most formats, and by the last packet's length in an MP4."""
        self._stream.codec_context.flush_buffers()
        last = self.last_packets[-1]
        ends = [end for _, end in self._decoded(list(self.last_packets)[-_LAST_PACKETS:])][-1:]
        if last.pts is not None and (last.duration or not ends):
            ends.append((last.pts + (last.duration or 0)) * self._tick)
        if not ends:
            raise DecodeError("the audio's packets have no times")
        return float(min(ends) + self._ticks_repeated * self._tick)

    def _decoded(self, packets: Iterable[Any]) -> Iterator[tuple[float, float]]:
        """When each of the packets' frames starts and ends. Damage is reported when they are read."""
        for packet in packets:
            with suppress(av.InvalidDataError):
                for frame in self._stream.codec_context.decode(packet):
                    if frame.pts is not None:
                        start = frame.pts * self._tick
                        yield start, start + frame.samples / frame.sample_rate


def _joined(packets: list[Any]) -> list[Any]:
    """An MP3's packets as fewer and longer ones. The outermost state the delay and padding, and stay."""
    if len(packets) <= 2 * _LAST_PACKETS:
        return packets
    middle, joined = packets[_LAST_PACKETS:-_LAST_PACKETS], []
    for first in range(0, len(middle), _PACKETS_JOINED):
        joined.append(av.Packet(b"".join(middle[first : first + _PACKETS_JOINED])))
        joined[-1].pts = middle[first].pts
    return [*packets[:_LAST_PACKETS], *joined, *packets[-_LAST_PACKETS:]]


def _main_stream(container: InputContainer) -> AudioStream:
    """The one that a player would choose."""
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        raise DecodeError("FFmpeg has no decoder for the audio's codec")
    return min(streams, key=lambda stream: not stream.disposition & Disposition.default)


def _pictures_start(container: InputContainer) -> float | None:
    for stream in container.streams.video:
        if not stream.disposition & COVER_ART and stream.start_time is not None:
            return stream.start_time * tick_of(stream)
    return None


def _marks(stream: AudioStream, demuxer: str, walk: _Walk) -> tuple[Mark, ...]:
    """Matroska can be entered only at a cluster. FFmpeg has noted those on the way, even with no cues."""
    if demuxer != "matroska":
        return tuple(walk.marks) if demuxer in BARE_STREAMS else ()
    tick, clusters = tick_of(stream), dict[int, float]()
    for entry in stream.index_entries:
        clusters.setdefault(entry.pos, entry.timestamp * tick)
    return tuple(Mark(seconds, offset) for offset, seconds in clusters.items())


def _is_cut_short(source: Encoded, stream: AudioStream, track: AudioTrack) -> bool:
    """Whether the file holds less than its header promises. FFmpeg would report a normal end."""
    with source.open() as file:
        if track.demuxer == "wav":
            head = file.read(8)
            length = int.from_bytes(head[4:], "little")  # some writers count these 8 bytes too
            return head.startswith(b"RIFF") and source.size < length < _UNKNOWN_WAV_LENGTH
        states_length = track.demuxer in ("flac", "aiff")
        if track.demuxer == "mp3" and track.marks:  # only in a frame before the first, and else it is a guess
            file.seek(max(track.marks[0].offset - _MP3_FRAME_BYTES, 0))
            before = file.read(track.marks[0].offset - file.tell())
            states_length = b"Xing" in before or b"Info" in before
        if states_length:
            return (stream.duration or 0) * tick_of(stream) > track.end - track.start + _SHORTFALL_SECONDS
        return is_cut_short(file, source.size, track.demuxer)

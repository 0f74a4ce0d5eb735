"""Decodes a stretch of an audio stream to mono at one rate, without reading what comes before it."""

from __future__ import annotations

import math
import time
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import av
import numpy as np
from av.audio.stream import AudioStream
from numpy.typing import NDArray

from mmproc.limits import Limits
from mmproc.media.audio.track import BARE_STREAMS, QUICK_OPENING, AudioTrack, Packets, audio_packets, tick_of
from mmproc.media.failures import Damage
from mmproc.media.formats import AUDIO
from mmproc.media.sources.base import Encoded
from mmproc.media.video.container import WithoutBytes, open_container

Samples = NDArray[np.float32]

BLOCK = 1 << 15
"""Samples that are converted at once: few enough to stay in the CPU's cache."""
MARGIN_SECONDS = 0.05
"""More than the resampler's filter reaches to either side."""
_SAMPLE_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_WARM_UP_SECONDS = 1.0  # an MP3 frame borrows bits from earlier ones, and Opus takes a while to converge
_USUAL_JITTER_SECONDS = 0.05  # a frame further than this from where the last one ended follows a gap
_JITTER_SECONDS = {"flac": 0.001, "ogg": 0.05}
"""The formats in which a gap is damage: their demuxers drop what fails its checksum, and say nothing."""


def to_mono(channels: NDArray[Any] | Sequence[NDArray[Any]]) -> Samples:
    """The mean of (channels, samples). Integers span −1 to 1, so unsigned ones are silent midway."""
    dtype = channels[0].dtype
    mono: Samples = channels[0].astype(np.float32)
    for channel in channels[1:]:
        mono += channel
    full_scale = 1 if dtype.kind == "f" else 2 ** (8 * dtype.itemsize - 1)
    if full_scale * len(channels) != 1:
        mono *= np.float32(1 / (full_scale * len(channels)))
    if dtype.kind == "u":
        mono -= 1
    return mono


class Resampler:
    """Writes an unbroken run of mono samples into its part of `out`. What falls outside is dropped.

    `out` begins at sample `first` of the whole sound at `out_rate`, and the run at sample `start` at `rate`.
    """

    def __init__(self, out: Samples, first: int, out_rate: int, start: int, rate: int) -> None:
        self._out, self._rate = out, rate
        self._filter = None if rate == out_rate else av.AudioResampler("flt", "mono", out_rate)
        # Silence leads in from a moment that both rates sample, so any window has the whole sound's values.
        silence = start % (rate // math.gcd(rate, out_rate))
        self._position = (start - silence) * out_rate // rate - first
        self.write(np.zeros(silence, np.float32))

    def write(self, samples: Samples) -> None:
        if self._filter is None:
            self._place(samples)
        elif len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
            frame.sample_rate = self._rate
            for resampled in self._filter.resample(frame):
                self._place(_channels(resampled)[0])

    def finish(self) -> None:
        for resampled in self._filter.resample(None) if self._filter else ():
            self._place(_channels(resampled)[0])

    def _place(self, samples: NDArray[Any]) -> None:
        start, self._position = self._position, self._position + len(samples)
        low, high = max(start, 0), min(self._position, len(self._out))
        if low < high:
            self._out[low:high] = samples[low - start : high - start]


class _FrameRun:
    """Decoded frames of one format with no gap between them. They are converted a block at a time."""

    def __init__(self, resampler: Resampler, seconds: float) -> None:
        self.end = seconds
        self._resampler = resampler
        self._waiting = av.AudioFifo()

    def take(self, frame: av.AudioFrame) -> bool:
        """False if the frame has another rate, layout or format than those before it."""
        frame.pts = None
        try:
            self._waiting.write(frame)
        except ValueError:
            return False
        self.end += frame.samples / frame.sample_rate
        if self._waiting.samples >= BLOCK:
            self._convert()
        return True

    def finish(self) -> None:
        self._convert()
        self._resampler.finish()

    def _convert(self) -> None:
        if (block := self._waiting.read()) is not None:
            self._resampler.write(to_mono(_channels(block)))


def _channels(frame: av.AudioFrame) -> Sequence[NDArray[Any]]:
    """Views of a frame's samples. PyAV's `to_ndarray` would copy them."""
    dtype, count = _SAMPLE_TYPES[frame.format.name.removesuffix("p")], frame.layout.nb_channels
    planes: Any = frame.planes
    if frame.format.is_planar:
        return [np.frombuffer(plane, dtype, frame.samples) for plane in planes]
    return list(np.frombuffer(planes[0], dtype, frame.samples * count).reshape(-1, count).T)


def decode_into(
    out: Samples,
    first: int,
    rate: int,
    origin: float,
    source: Encoded,
    track: AudioTrack,
    limits: Limits,
    damage: Damage,
) -> None:
    """Write the samples from `first` on, counted at `rate` from the stream's time `origin`, over zeros."""
    start, end = origin + first / rate, origin + (first + len(out)) / rate
    run: _FrameRun | None = None
    jitter = _JITTER_SECONDS.get(track.demuxer, _USUAL_JITTER_SECONDS)
    for seconds, frame, follows_loss in _frames(source, track, start, limits, damage):
        if run and (seconds is None or (abs(seconds - run.end) < jitter and not follows_loss)):
            seconds = run.end
        elif seconds is None:
            seconds = track.start
        elif run and track.demuxer in _JITTER_SECONDS and seconds > max(start, run.end) and run.end < end:
            damage.report(_damaged_at(run.end - track.start))
        if seconds > end + MARGIN_SECONDS:
            break
        if run and seconds == run.end and run.take(frame):
            continue
        if run:
            run.finish()
        position = round((seconds - origin) * frame.sample_rate)
        run = _FrameRun(Resampler(out, first, rate, position, frame.sample_rate), seconds)
        run.take(frame)
    if run:
        run.finish()


def _frames(
    source: Encoded, track: AudioTrack, start: float, limits: Limits, damage: Damage
) -> Iterator[tuple[float | None, av.AudioFrame, bool]]:
    """From a little before `start`: each frame's time if known, the frame, and whether it follows a loss."""
    started = time.monotonic()
    with _packets_from(source, track, start - _WARM_UP_SECONDS, limits) as (found, known_start):
        packets, codec, tick = found
        if codec.name == "flac":  # which is lossless, so any wrong bit is damage
            codec.options = {"err_detect": "crccheck+explode"}
        shift = 0.0
        lost_at: float | None = None
        for number, packet in enumerate(packets):
            if number == 0 and known_start is not None:
                shift = known_start - packet.pts * tick
            if number % 256 == 0:
                limits.check_decode_time(started)
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                lost_at = start if packet.pts is None else packet.pts * tick + shift
                # Not while the decoder warms up, nor past the end, where an MP3 may have tags.
                if start - MARGIN_SECONDS <= lost_at < track.end - MARGIN_SECONDS:
                    damage.report(_damaged_at(lost_at - track.start))
                continue
            for frame in frames:
                pts = frame.pts if track.has_clock else None
                yield None if pts is None else pts * tick + shift, frame, lost_at is not None
                lost_at = None
        for frame in codec.decode(None):
            yield None, frame, False


def _damaged_at(seconds: float) -> str:
    return f"the audio is damaged at {max(seconds, 0):.0f} s"


def _up_to_damage(packets: Iterator[Any]) -> Iterator[Any]:
    """Mapping the track has reported any packet that cannot be read, and the sound ends there."""
    try:
        yield from packets
    except av.InvalidDataError:
        return


@contextmanager
def _packets_from(
    source: Encoded, track: AudioTrack, seconds: float, limits: Limits
) -> Iterator[tuple[Packets, float | None]]:
    """The packets from `seconds` or sooner, and the first one's time if FFmpeg won't know it."""
    is_far = track.has_clock and seconds > track.start
    if track.unread and not is_far:
        yield track.unread.pop(), None
        return
    index = bisect_right(track.marks, seconds, key=lambda mark: mark.seconds) - 1
    known_start = None
    if is_far and index > 0:
        mark, is_bare = track.marks[index], track.demuxer in BARE_STREAMS
        source = WithoutBytes(source, 0 if is_bare else track.marks[0].offset, mark.offset)
        known_start = mark.seconds if is_bare else None
    with open_container(source, limits, AUDIO, track.demuxer, **QUICK_OPENING) as container:
        stream = cast(AudioStream, container.streams[track.stream_index])
        if is_far and not track.marks:
            container.seek(int(seconds / tick_of(stream)), stream=stream)
        packets = _up_to_damage(audio_packets(container, stream))
        yield Packets(packets, stream.codec_context, tick_of(stream)), known_start

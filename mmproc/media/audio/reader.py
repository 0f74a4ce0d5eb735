"""Opening a sound: its length first, and any stretch of its samples on demand."""

from __future__ import annotations

import math
import wave
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from mmproc import checks
from mmproc.errors import DecodeError, OptionError, SourceError
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.media.failures import Damage
from mmproc.media.sources.base import ArraySource, Encoded, Source
from mmproc.media.sources.files import LONG_SECONDS, lasting_identity

if TYPE_CHECKING:
    from mmproc.media.audio.track import AudioTrack

Samples = NDArray[np.float32]

DEFAULT_RATE = 16_000
"""What every model takes, and so the rate of an array that states none."""
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
_MOST_CHANNELS = 64

_long_tracks: Lru[Hashable, AudioTrack] = Lru(max_items=8)


def sample_rate(name: str, value: Any) -> int:
    """A check for a number of samples a second."""
    return checks.integer(name, value, least=_LOWEST_RATE, most=_HIGHEST_RATE)


def audio_source(value: Any) -> tuple[Any, Any]:
    """The source that `open_source` takes, and the rate that came with an array, or None.

    vLLM and soundfile pair an array with its rate, Gradio and SciPy do so the other way round, and Hugging
    Face datasets give a dict or a decoder.
    """
    rate = None
    if hasattr(value, "get_all_samples"):
        decoded = value.get_all_samples()
        value, rate = decoded.data, decoded.sample_rate
    elif isinstance(value, Mapping) and value.get("array") is not None:
        value, rate = value["array"], value.get("sampling_rate")
    elif is_array_with_rate(value):
        value, rate = reversed(value) if isinstance(value[0], Real) else value
    if isinstance(value, list | tuple):
        try:
            value = np.array(value, np.float32)
        except (TypeError, ValueError):
            raise SourceError("a list of samples must hold numbers; give each file a part") from None
    return value, rate


def is_array_with_rate(value: Any) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    others = [entry for entry in value if not isinstance(entry, Real)]
    return len(others) == 1 and (isinstance(others[0], list) or hasattr(others[0], "__array__"))


def window(duration: float, rate: int, start_time: float | None, end_time: float | None) -> range:
    """The samples from `start_time` up to `end_time`, of a sound that lasts `duration`. It may be empty."""
    start, end = start_time or 0.0, math.inf if end_time is None else end_time
    if end <= start:
        raise OptionError(f"end_time ({end:g}) must be after start_time ({start:g})")
    return range(round(min(start, duration) * rate), round(min(end, duration) * rate))


def check_window(samples: range, duration: float, start_time: float | None, limits: Limits) -> None:
    """Refuse a window that holds nothing, or too much."""
    if not samples and (start_time or 0) >= duration:
        raise OptionError(f"start_time is {start_time:g} s, but the audio ends at {duration:g} s")
    if not samples:
        raise OptionError("there is no sample between start_time and end_time")
    what = "too many decoded bytes of audio; take less with start_time and end_time"
    limits.check("max_decoded_bytes", (samples.stop - samples.start) * 4, what)


class AudioReader(ABC):
    """A sound whose length is known. It holds no open file, and any thread may ask it for samples."""

    duration: float
    """In seconds, without the encoder's delay and padding."""
    variant = ""
    """What sets these samples apart from a plain decoding of the source, for the cache key."""

    def __init__(self, source: Source, damage: Damage) -> None:
        self._source = source
        self._damage = damage
        self.losses = damage.losses

    def read(self, samples: range, rate: int) -> Samples:
        """Mono float32 for a `window` at `rate`. A gap in the recording is silence."""
        with self._source.reading():
            out = np.zeros(len(samples), np.float32)
            self._fill(out, samples.start, rate)
            if not np.isfinite(out).all():
                self._damage.report("the audio has samples that are NaN or infinite")
                np.nan_to_num(out, copy=False, posinf=1, neginf=-1)
        return out

    @abstractmethod
    def _fill(self, out: Samples, first: int, rate: int) -> None: ...


def open_audio(
    source: Source, limits: Limits, *, allow_damaged: bool, rate: int | None = None
) -> AudioReader:
    """Learn a sound's length. `rate` is that of an array."""
    damage = Damage(allowed=allow_damaged)
    with source.reading():
        if isinstance(source, ArraySource):
            return _ArrayReader(source, damage, rate or DEFAULT_RATE)
        if not isinstance(source, Encoded):
            raise DecodeError("an image is not audio")
        if rate is not None:
            raise OptionError("an audio file has its own rate; only an array takes sampling_rate")
        if plain := _PlainWavReader.of(source, damage):
            return plain
        track = _track(source, limits, damage)
        if track is None or track.end <= track.start:
            raise DecodeError("the file has no sound")
        # In a video, times count from the first frame, unless the sound starts sooner.
        origin = track.start if track.pictures_start is None else min(track.start, track.pictures_start)
        return _FileReader(source, damage, limits, track, origin)


def open_soundtrack(source: Encoded, limits: Limits, *, allow_damaged: bool) -> AudioReader | None:
    """A video's sound, timed from its first frame. None if it has none."""
    damage = Damage(allowed=allow_damaged)
    with source.reading():
        track = _track(source, limits, damage)
    if track is None:
        return None
    origin = track.start if track.pictures_start is None else track.pictures_start
    reader = _FileReader(source, damage, limits, track, origin)
    reader.variant = "from the first frame"
    return reader if reader.duration > 0 else None


def _track(source: Encoded, limits: Limits, damage: Damage) -> AudioTrack | None:
    """A long file's map is remembered, since each request may be for one window of hundreds."""
    from mmproc.media.audio.track import read_audio_track

    key = lasting_identity(source), limits
    track = _long_tracks.get(key) or read_audio_track(source, limits, damage)
    if key[0] and track and track.end - track.start > LONG_SECONDS and not damage.losses:
        _long_tracks.put(key, track)
    return track


class _FileReader(AudioReader):
    """A file's track. `origin` is the stream's time that counts as 0."""

    _source: Encoded

    def __init__(
        self, source: Encoded, damage: Damage, limits: Limits, track: AudioTrack, origin: float
    ) -> None:
        super().__init__(source, damage)
        self._limits, self._track, self._origin = limits, track, origin
        self.duration = track.end - origin

    def _fill(self, out: Samples, first: int, rate: int) -> None:
        from mmproc.media.audio.decoding import decode_into

        decode_into(out, first, rate, self._origin, self._source, self._track, self._limits, self._damage)
        self._source.check_unchanged()


class _SampleReader(AudioReader):
    """Samples that need no decoder, so that any of them can be reached at once."""

    _rate: int

    @abstractmethod
    def _channels(self, start: int, count: int) -> NDArray[Any]:
        """(channels, samples), with fewer than `count` at the end."""

    def _fill(self, out: Samples, first: int, rate: int) -> None:
        from mmproc.media.audio.decoding import BLOCK, MARGIN_SECONDS, Resampler, to_mono

        start = max(int((first / rate - MARGIN_SECONDS) * self._rate), 0)
        end = int(((first + len(out)) / rate + MARGIN_SECONDS) * self._rate)
        resampler = Resampler(out, first, rate, start, self._rate)
        for offset in range(start, end, BLOCK):
            resampler.write(to_mono(self._channels(offset, min(BLOCK, end - offset))))
        resampler.finish()


class _ArrayReader(_SampleReader):
    """(samples,), or with channels on the shorter of two axes."""

    def __init__(self, source: ArraySource, damage: Damage, rate: int) -> None:
        super().__init__(source, damage)
        array = np.atleast_2d(source.array)
        if array.ndim > 2 or min(array.shape) > _MOST_CHANNELS:
            raise DecodeError("an array of audio is (samples,), (channels, samples) or (samples, channels)")
        if not array.size:
            raise DecodeError("the array has no samples")
        if array.dtype.kind == "b" or (array.dtype.kind != "f" and array.dtype.itemsize > 4):
            raise DecodeError(
                f"samples are floats from −1 to 1, or integers of 8 to 32 bits, got {array.dtype}"
            )
        self._array, self._rate = array if len(array) <= array.shape[1] else array.T, rate
        self.duration = self._array.shape[1] / rate
        self.variant = f"at {rate}"

    def _channels(self, start: int, count: int) -> NDArray[Any]:
        return self._array[:, start : start + count]


class _PlainWavReader(_SampleReader):
    """A whole 16-bit WAV. FFmpeg takes longer to open a short one than this takes to read it."""

    _source: Encoded

    def __init__(self, source: Encoded, damage: Damage, header: wave.Wave_read, offset: int) -> None:
        super().__init__(source, damage)
        self._offset, self._width = offset, header.getnchannels()
        self._rate = header.getframerate()
        self.duration = header.getnframes() / self._rate

    @classmethod
    def of(cls, source: Encoded, damage: Damage) -> _PlainWavReader | None:
        """None for any other file, and for one whose header does not say just where it ends."""
        with source.open() as file, suppress(wave.Error, EOFError, RuntimeError), wave.open(file) as header:
            size = header.getnframes() * header.getnchannels() * 2
            is_usual = header.getsampwidth() == 2 and _LOWEST_RATE <= header.getframerate() <= _HIGHEST_RATE
            if is_usual and header.getnchannels() <= 2 and 0 < size == source.size - file.tell():
                return cls(source, damage, header, file.tell())
        return None

    def _channels(self, start: int, count: int) -> NDArray[Any]:
        with self._source.open() as file:
            file.seek(self._offset + start * self._width * 2)
            data = file.read(count * self._width * 2)
        return np.frombuffer(data, "<i2").reshape(-1, self._width).T

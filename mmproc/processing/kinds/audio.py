"""Sound: files, a video's track, and samples that the caller already holds."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from mmproc.checks import Check
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions
from mmproc.image_processors.hearing import Floats
from mmproc.limits import Limits
from mmproc.media import AudioReader, DecodeOptions, Source, open_audio
from mmproc.media.audio.reader import DEFAULT_RATE, audio_source, check_window, sample_rate, window
from mmproc.processing.kinds.base import MediaKind, SourceHeader, Spelling, StoredHeader, decoder_text
from mmproc.processing.spellings import file_source


@dataclass(frozen=True, kw_only=True)
class AudioHeader(SourceHeader):
    """A sound's header."""

    duration: float
    array_rate: int | None = None
    """The rate that an array was taken to have. None for a file."""

    @classmethod
    def of(cls, reader: AudioReader, array_rate: int | None = None) -> AudioHeader:
        return cls(decoder_text("av", reader.variant), duration=reader.duration, array_rate=array_rate)

    def window(self, family: ImageProcessor, options: MediaOptions) -> range:
        """The samples that the options ask for, at the family's rate."""
        assert family.hearing is not None
        rate = family.hearing.sampling_rate
        return window(self.duration, rate, options.get("start_time"), options.get("end_time"))


class AudioKind(MediaKind[AudioHeader, AudioReader]):
    """A stretch of mono sound, which the family's `Hearing` turns into features."""

    name = "audio"
    token_type = 3
    max_items = 16
    spellings = (
        Spelling("audio", ("audio", "audios"), ("audio_url", "input_audio"), ("start_time", "end_time")),
    )
    kwargs_group = "audio_kwargs"
    source_options: ClassVar[Mapping[str, Check]] = {"sampling_rate": sample_rate}

    def read_source(self, value: Any) -> tuple[Any, dict[str, Any]]:
        source, rate = audio_source(value)
        return file_source(source), {} if rate is None else {"sampling_rate": rate}

    def decoding(self, options: DecodeOptions) -> DecodeOptions:
        return DecodeOptions(allow_damaged=options.allow_damaged)

    def open(
        self, source: Source, value: Any, options: MediaOptions, decoding: DecodeOptions, limits: Limits
    ) -> tuple[AudioHeader, AudioReader]:
        rate = options.get("sampling_rate")
        reader = open_audio(source, limits, allow_damaged=decoding.allow_damaged, rate=rate)
        return AudioHeader.of(reader, (rate or DEFAULT_RATE) if source.holds_frames else None), reader

    def plan(
        self, family: ImageProcessor, header: AudioHeader, options: MediaOptions, limits: Limits
    ) -> ItemPlan:
        assert family.hearing is not None
        samples, rate = header.window(family, options), family.hearing.sampling_rate
        check_window(samples, header.duration, options.get("start_time"), limits)
        plan = family.hearing.plan(len(samples), options.get("longest_sound", len(samples)))
        facts = {"seconds": (samples.start / rate, samples.stop / rate), "of_video": "of_video" in options}
        return replace(plan, facts={**plan.facts, **facts})

    def load(
        self, family: ImageProcessor, reader: AudioReader, plan: ItemPlan, out: Floats, threads: int
    ) -> None:
        assert family.hearing is not None
        rate = family.hearing.sampling_rate
        samples = range(*(round(seconds * rate) for seconds in plan.facts["seconds"]))
        family.hearing.fill(reader.read(samples, rate), plan, out)

    def store_header(self, header: AudioHeader) -> StoredHeader:
        return [header.decoder, header.duration, header.array_rate], b""

    def restore_header(self, stored: StoredHeader) -> AudioHeader:
        (decoder, duration, array_rate), _ = stored
        return AudioHeader(decoder, duration=duration, array_rate=array_rate)

    def agrees(self, header: AudioHeader, options: MediaOptions, own: Mapping[str, Any]) -> bool:
        return bool(options.get("sampling_rate", header.array_rate) == header.array_rate)

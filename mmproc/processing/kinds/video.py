"""Videos: files, and frames that the caller already holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mmproc.checks import Check, flag
from mmproc.errors import OptionError
from mmproc.frames import Clip, Frames
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions
from mmproc.image_processors.media_options import rate, times
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, Source, Video, VideoReader, open_video
from mmproc.media_item import Size, split_views
from mmproc.processing.kinds.base import MediaKind, SourceHeader, Spelling, StoredHeader, decoder_text
from mmproc.processing.spellings import video_source
from mmproc.threads import in_threads

SOUND_OPTION = "use_audio_in_video"
"""Whether the model gets a video's sound. A part may call it `audio`. By default it does, if it can hear."""


@dataclass(frozen=True, kw_only=True)
class VideoHeader(SourceHeader):
    """A video's header, with how its frames came."""

    clip: Clip
    given_frames: bool
    """The video is a list or array of frames, which are all kept unless an option asks for fewer."""
    fps_is_source_rate: bool
    """The frames came with no other timing, so the `fps` option is their rate, not one to sample at."""
    has_sound: bool = False
    """Its file has an audio stream. A record from before mmproc read audio always says that it has none."""


class VideoKind(MediaKind[VideoHeader, VideoReader]):
    """Frames in time, of which the family chooses some."""

    name = "video"
    token_type = 2
    max_items = 8
    spellings = (Spelling("video", ("video", "videos"), ("video_url",), ("start_time", "end_time"), True),)
    kwargs_group = "videos_kwargs"
    source_options: ClassVar[Mapping[str, Check]] = {
        "source_fps": rate,
        "timestamps": times,
        "source_duration": rate,
    }
    shared_options: ClassVar[Mapping[str, Check]] = {SOUND_OPTION: flag}

    def read_source(self, value: Any) -> tuple[Any, dict[str, Any]]:
        return video_source(value)

    def own_options(self, own: dict[str, Any], general: MediaOptions, value: Any) -> dict[str, Any]:
        """On frames with no other timing, `fps` is their rate. It must not displace an order to sample."""
        holds_frames = isinstance(value, list | tuple) or hasattr(value, "__array__")
        is_untimed = holds_frames and own.keys().isdisjoint(("source_fps", "timestamps"))
        is_sampled = "num_frames" in own or "num_frames" in general or general.get("do_sample_frames")
        if "fps" in own and is_untimed and is_sampled:
            own["source_fps"] = own.pop("fps")
        return own

    def decoding(self, options: DecodeOptions) -> DecodeOptions:
        """`fast_decode` leaves a video exact, since no inexact way is quicker."""
        return replace(options, fast_decode=False)

    def find(self, value: Any, policy: MediaPolicy, limits: Limits, stack: ExitStack) -> Source:
        return super().find(value.frames if isinstance(value, Video) else value, policy, limits, stack)

    def open(
        self, source: Source, value: Any, options: MediaOptions, decoding: DecodeOptions, limits: Limits
    ) -> tuple[VideoHeader, VideoReader]:
        source_fps, timestamps = options.get("source_fps"), options.get("timestamps")
        if source_fps is None and timestamps is None and isinstance(value, Video):
            timestamps = value.timestamps
        fps_is_source_rate = source.holds_frames and source_fps is None and timestamps is None
        if fps_is_source_rate:
            source_fps = options.get("fps")
        video = open_video(source, decoding, limits, source_fps, timestamps)
        clip = Clip(video.times, video.fps, video.duration, video.constant_rate)
        if (duration := options.get("source_duration")) is not None:
            if timestamps is None or duration <= clip.times[-1]:
                raise OptionError("source_duration goes with timestamps, and must be later than the last")
            clip = replace(clip, fps=len(clip) / duration, duration=duration)
        header = VideoHeader(
            decoder_text("PIL" if source.holds_frames else "av", video.variant),
            video.size,
            clip=clip,
            given_frames=source.holds_frames,
            fps_is_source_rate=fps_is_source_rate,
            has_sound=video.has_sound,
        )
        return header, video

    def plan(
        self, family: ImageProcessor, header: VideoHeader, options: MediaOptions, limits: Limits
    ) -> ItemPlan:
        frames = _choose_frames(family, header, options)
        limits.check("max_frames", len(frames), "too many frames")
        return family.plan_video(header.size, frames, options)

    def shrink(
        self, family: ImageProcessor, header: VideoHeader, options: MediaOptions, plan: ItemPlan, scale: float
    ) -> ItemPlan:
        return family.shrink(plan, scale, _wanted_clip(header, options), options)

    def load(
        self, family: ImageProcessor, reader: VideoReader, plan: ItemPlan, out: Pixels, threads: int
    ) -> None:
        """Frames are resized as they arrive, so only a few are ever held at full size."""
        assert plan.frames is not None
        seconds = plan.frames.times
        stacks = split_views(out, plan.views) if plan.views else []

        def render(numbered_frame: tuple[int, Pixels]) -> None:
            number, frame = numbered_frame
            if plan.views:
                family.render_views(frame, plan, [stack[number] for stack in stacks])
            else:
                family.render_frame(frame, seconds[number], plan, out[number])

        frames = reader.frames(plan.frames.indices, threads=threads)
        numbers = range(len(stacks[0] if plan.views else out))
        in_threads(render, zip(numbers, frames, strict=True), threads, ahead=threads + 1)

    def layout(self, family: ImageProcessor) -> PatchLayout:
        return family.layout(self.name)

    def pictures(self, reader: VideoReader, plan: ItemPlan, size: Size) -> Iterator[Pixels]:
        assert plan.frames is not None
        return reader.frames(plan.frames.indices)

    def store_header(self, header: VideoHeader) -> StoredHeader:
        """The bytes are the frames' times, as little-endian float64.

        Only a file has sound, and its `fps_is_source_rate` is false. So null there stands for sound, and
        earlier releases that share the cache still read the record rightly.
        """
        clip = header.clip
        last = None if header.has_sound else header.fps_is_source_rate
        reading = [header.decoder, header.page, header.given_frames, last]
        timing = [clip.fps, clip.duration, clip.constant_rate]
        return [header.size, reading, timing], clip.times.astype("<f8").tobytes()

    def restore_header(self, stored: StoredHeader) -> VideoHeader:
        ((width, height), (decoder, page, given_frames, fps_is_source_rate), timing), seconds = stored
        return VideoHeader(
            decoder,
            (width, height),
            page,
            clip=Clip(np.frombuffer(seconds, "<f8"), *timing),
            given_frames=given_frames,
            fps_is_source_rate=bool(fps_is_source_rate),
            has_sound=fps_is_source_rate is None,
        )

    def agrees(self, header: VideoHeader, options: MediaOptions, own: Mapping[str, Any]) -> bool:
        clip = header.clip
        stated_fps = options.get("source_fps")
        if stated_fps is None and header.fps_is_source_rate:
            stated_fps = own.get("fps")
        if stated_fps is not None and not math.isclose(stated_fps, clip.fps):
            return False
        if options.get("source_duration", clip.duration) != clip.duration:
            return False
        stated = np.array(options.get("timestamps", clip.times))
        return stated.shape == clip.times.shape and np.allclose(stated, clip.times, rtol=0, atol=1e-6)


def _wanted_clip(header: VideoHeader, options: MediaOptions) -> Clip:
    return header.clip.between(options.get("start_time"), options.get("end_time"))


def _choose_frames(family: ImageProcessor, header: VideoHeader, options: MediaOptions) -> Frames:
    """A file is sampled by default. Frames that the caller gave are all kept unless an option says."""
    clip = _wanted_clip(header, options)
    sampling_options = _options_that_sample(clip, header, options)
    sampled_by_default = bool(sampling_options) or not header.given_frames
    if not options.get("do_sample_frames", sampled_by_default):
        if sampling_options:
            raise OptionError(f"do_sample_frames is false, which contradicts {sampling_options[0]}")
        return clip.whole()
    if header.given_frames and sampling_options == ["max_frames"]:
        options = {**options, "fps": clip.fps}  # so that only the cap thins them, not the default rate
    return clip.at_steps(family.sample(clip, options))


def _options_that_sample(clip: Clip, header: VideoHeader, options: MediaOptions) -> list[str]:
    """The names of the options that ask for a choice among the clip's frames."""
    names = []
    if "fps" in options and not header.fps_is_source_rate:
        names.append("fps")
    if "num_frames" in options:
        names.append("num_frames")
    if "max_frames" in options and len(clip) > options["max_frames"]:
        names.append("max_frames")
    return names

"""`load_image`, `load_video` and `load_audio`: decoding with no model."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc import checks
from mmproc.cores import available_cores
from mmproc.errors import MediaWarning, OptionError, located
from mmproc.frames import Clip, Frames
from mmproc.kernel.layout import Pixels
from mmproc.limits import Limits
from mmproc.media.audio import reader as audio
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.reader import open_image
from mmproc.media.sources.policy import MediaPolicy
from mmproc.media.sources.resolve import open_source
from mmproc.media.video.reader import open_video

_FINITE = sys.float_info.max
_ADVICE = "take fewer with fps or num_frames"


@dataclass(frozen=True, eq=False)
class Video:
    """The frames that `load_video` decoded. As a message's video, it brings its own timestamps."""

    frames: Pixels
    """(T, H, W, 3) uint8, upright and with square pixels."""
    timestamps: NDArray[np.float64]
    """(T,) seconds after the video's first frame at which each of these appears."""
    duration: float
    """Of the whole video, in seconds."""
    source_fps: float
    """Of the whole video; the mean, where the rate varies."""
    changes: tuple[str, ...] = ()
    """With `allow_damaged`, what was wrong with the file; empty if nothing."""

    def __repr__(self) -> str:
        first, last = self.timestamps[[0, -1]]
        return (
            f"Video(frames={self.frames.shape}, from {first:.2f} s to {last:.2f} s of {self.duration:.2f} s)"
        )


def load_image(
    source: Any,
    *,
    page: int | None = None,
    dpi: float | None = None,
    background: Any = None,
    apply_color_profile: bool | None = None,
    allow_damaged: bool = False,
    media_policy: MediaPolicy | None = None,
    limits: Limits | None = None,
) -> Pixels:
    """Decode an image as a viewer shows it: upright RGB, (H, W, 3) uint8.

    `source` is a path, URL, bytes, file object, PIL image or array. `page` counts from 0 in a file of
    several pictures, and a PDF or TIFF of several pages needs it. A PDF's page is drawn at `dpi`, by default
    200. Transparency is laid on `background`, an (r, g, b) or a CSS colour: by default white, unless that
    hides the picture. With `allow_damaged`, a damaged file gives what it still holds, and a `MediaWarning`.
    """
    options = DecodeOptions(background, apply_color_profile, allow_damaged=allow_damaged)
    limits = checks.instance_or_default("limits", limits, Limits)
    policy = checks.instance_or_default("media_policy", media_policy, MediaPolicy)
    with open_source(source, policy, limits, "image") as opened:
        reader = open_image(opened, options, limits, page, dpi)
        with located(opened.name):
            width, height = reader.size
            limits.check(
                "max_decoded_bytes", 3 * width * height, f"too many decoded bytes in {width}x{height}"
            )
        pixels = reader.decode()
    _warn_of_losses(opened.name, reader.losses)
    return pixels


def load_video(
    source: Any,
    fps: float | None = None,
    num_frames: int | None = None,
    *,
    start_time: float | None = None,
    end_time: float | None = None,
    timestamps: Sequence[float] | None = None,
    background: Any = None,
    apply_color_profile: bool | None = None,
    video_backend: str = "pyav",
    allow_damaged: bool = False,
    media_policy: MediaPolicy | None = None,
    limits: Limits | None = None,
    num_threads: int | None = None,
) -> Video:
    """Decode `fps` frames a second, or `num_frames` spread evenly in time, or with neither every frame.

    Only frames from `start_time` up to `end_time`, in seconds, are taken. `source` is a path, URL, bytes or
    file object, or else a list or array of frames; for those, `fps` or `timestamps` say when they appear.
    With `allow_damaged`, a damaged file gives what it still holds, and a `MediaWarning`.
    """
    options = DecodeOptions(background, apply_color_profile, video_backend, allow_damaged=allow_damaged)
    limits = checks.instance_or_default("limits", limits, Limits)
    policy = checks.instance_or_default("media_policy", media_policy, MediaPolicy)
    fps = None if fps is None else checks.positive("fps", fps, _FINITE)
    num_frames = None if num_frames is None else checks.count("num_frames", num_frames, _FINITE)
    start_time = None if start_time is None else checks.number("start_time", start_time, most=_FINITE)
    end_time = None if end_time is None else checks.positive("end_time", end_time, _FINITE)
    threads = available_cores() if num_threads is None else checks.count("num_threads", num_threads)

    with open_source(source, policy, limits) as opened:
        source_fps = None
        if opened.holds_frames and timestamps is None:
            source_fps, fps = fps, None
        if fps is not None and num_frames is not None:
            raise OptionError("give fps or num_frames, not both")
        is_cut = bool(start_time or end_time)
        count_is_foreseeable = num_frames is not None or not is_cut
        progress = partial(_check_opening, fps, num_frames, limits) if count_is_foreseeable else None
        reader = open_video(opened, options, limits, source_fps, timestamps, progress)
        width, height = reader.size
        with located(opened.name):
            whole = Clip(reader.times, reader.fps, reader.duration, reader.constant_rate)
            chosen = _choose_frames(whole.between(start_time, end_time), fps, num_frames, limits)
            what = f"too many decoded bytes in {len(chosen):,} frames; {_ADVICE}"
            limits.check("max_decoded_bytes", len(chosen) * height * width * 3, what)
        with opened.reading():
            frames = np.empty((len(chosen), height, width, 3), np.uint8)
        for slot, frame in enumerate(reader.frames(chosen.indices, threads=threads)):
            frames[slot] = frame
    _warn_of_losses(opened.name, reader.losses)
    return Video(frames, np.array(chosen.times), reader.duration, reader.fps, tuple(reader.losses))


def load_audio(
    source: Any,
    sample_rate: int = audio.DEFAULT_RATE,
    *,
    start_time: float | None = None,
    end_time: float | None = None,
    allow_damaged: bool = False,
    media_policy: MediaPolicy | None = None,
    limits: Limits | None = None,
) -> audio.Samples:
    """Decode a sound file, or a video's sound, as mono float32 at `sample_rate`: shape (samples,).

    Only the sound from `start_time` up to `end_time`, in seconds, is read. `source` is a path, URL, bytes or
    file object, or else `(array, rate)`. With `allow_damaged`, a damaged file gives what it still holds, and
    a `MediaWarning`.
    """
    limits = checks.instance_or_default("limits", limits, Limits)
    policy = checks.instance_or_default("media_policy", media_policy, MediaPolicy)
    sample_rate = audio.sample_rate("sample_rate", sample_rate)
    start_time = None if start_time is None else checks.number("start_time", start_time, most=_FINITE)
    end_time = None if end_time is None else checks.positive("end_time", end_time, _FINITE)
    value, own_rate = audio.audio_source(source)
    own_rate = None if own_rate is None else audio.sample_rate("the array's rate", own_rate)
    allow_damaged = checks.flag("allow_damaged", allow_damaged)
    with open_source(value, policy, limits) as opened:
        reader = audio.open_audio(opened, limits, allow_damaged=allow_damaged, rate=own_rate)
        with located(opened.name):
            window = audio.window(reader.duration, sample_rate, start_time, end_time)
            audio.check_window(window, reader.duration, start_time, limits)
        samples = reader.read(window, sample_rate)
    _warn_of_losses(opened.name, reader.losses)
    return samples


def _warn_of_losses(name: str, losses: Sequence[str]) -> None:
    if losses:
        warnings.warn(f"{name}: {'; '.join(losses)}", MediaWarning, stacklevel=3)


def _check_opening(
    fps: float | None,
    count: int | None,
    limits: Limits,
    frames: int,
    seconds: float,
    frame_bytes: int,
) -> None:
    """Timing a long file that has no index reads all of it, and its opening may be enough to refuse it."""
    if count is None:
        count = frames if fps is None else int(min(frames, seconds * fps))
    limits.check("max_frames", count, f"too many frames in the opening alone; {_ADVICE}")
    limits.check(
        "max_decoded_bytes", count * frame_bytes, f"too many decoded bytes in the opening alone; {_ADVICE}"
    )


def _choose_frames(clip: Clip, fps: float | None, num_frames: int | None, limits: Limits) -> Frames:
    count = num_frames if fps is None else clip.count_at(fps)
    limits.check("max_frames", count or len(clip), f"too many frames; {_ADVICE}")
    return clip.whole() if count is None else clip.evenly(count)

"""GLM's sizes and frames. Its budgets count a clip as a whole, and a still image as a pair of frames."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from mmproc import checks
from mmproc.image_processors import (
    CLIP_COLOURS,
    IMAGE_OPTIONS,
    SAMPLING,
    VIDEO_OPTIONS,
    Check,
    Clip,
    ClipBudgetImageProcessor,
    Frames,
    ItemPlan,
    MediaOptions,
    Modality,
    Size,
    ViewPlan,
)
from mmproc.image_processors.media_options import check_ranges
from mmproc.media_item import Ints

_PATCHES = {**CLIP_COLOURS, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2, "min_pixels": 112**2}
_RATES = ((30, 6), (300, 2), (math.inf, 1))  # GLM-4.6V's frames a second, for clips of up to so many seconds
_MOST_FRAMES = 640
_TOKENS = ("min_image_tokens", "max_image_tokens")
_PADDED = {**_PATCHES, "patch_expand_factor": 1, "min_image_tokens": 16}


class Glm41ImageProcessor(ClipBudgetImageProcessor):
    """GLM-4.1V and 4.5V take `fps` frames a second, and no more than `max_duration` seconds' worth."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": IMAGE_OPTIONS,
        "video": VIDEO_OPTIONS,
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {**_PATCHES, "max_pixels": 15_000 * 28**2},
        "video": {**_PATCHES, "max_pixels": 60_000 * 28**2, "fps": 2, "max_duration": 300},
    }
    budgeted_whole = ("image", "video")
    coordinate_range = 1000

    def preset(self, modality: Modality) -> MediaOptions:
        return {}  # transformers saves a `num_frames` that its sampler never reads

    def frame_bounds(self, options: MediaOptions) -> tuple[int, int]:
        least = options.get("min_frames", 1)
        most = math.ceil(self.settings["video"]["max_duration"] * self.setting("video", options, "fps"))
        return least, options.get("max_frames", max(most, least))

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        """The family's own choice, unless the options ask for another count."""
        steps = np.unique(self.default_steps(clip, options))
        least, most = options.get("min_frames", 1), options.get("max_frames", len(clip))
        within_bounds = min(max(len(steps), least), most)
        count = min(options.get("num_frames", within_bounds), len(clip))
        if "num_frames" in options or count != len(steps):
            steps = _evenly_up_to(len(clip) - 1, count)
        if count == options.get("max_frames") or count == options.get("num_frames"):
            return steps  # the layout repeats an odd last frame just the same
        return np.pad(steps, (0, -len(steps) % self.group), "edge")

    def default_steps(self, clip: Clip, options: MediaOptions) -> Ints:
        """The steps that transformers takes, with any repeats."""
        fps, longest = self.setting("video", options, "fps"), self.settings["video"]["max_duration"]
        count = max(math.floor(min(clip.duration, longest) * fps), 1)
        if clip.duration > longest:
            if count >= len(clip):
                return np.arange(len(clip))
            moments = np.linspace(0, clip.duration, count) * clip.fps
        elif fps > 2 * clip.fps:  # every frame; the list below could be of any length
            return np.arange(len(clip))
        else:
            moments = np.arange(count) * clip.fps / fps
        return np.minimum(np.ceil(moments).astype(np.int64), len(clip) - 1)


class Glm46ImageProcessor(Glm41ImageProcessor):
    """GLM-4.6V and GLM-OCR choose the rate by the clip's length. Given `fps`, they sample as GLM-4.1V."""

    def frame_bounds(self, options: MediaOptions) -> tuple[int, int]:
        least, most = super().frame_bounds(options)
        if "fps" in options or "max_frames" in options:
            return least, most
        return least, max(least, _MOST_FRAMES)

    def default_steps(self, clip: Clip, options: MediaOptions) -> Ints:
        if "fps" in options:
            return super().default_steps(clip, options)
        rate = next(rate for longest, rate in _RATES if clip.duration <= longest)
        count = max(min(int(clip.duration * rate), _MOST_FRAMES), 1)
        return _at_rate(clip, rate, count)


class Glm5ImageProcessor(Glm41ImageProcessor):
    """GLM-5 never distorts a picture: it pads it with black, at the right and the bottom, to whole tokens.

    Its budget is in tokens, for a whole image or clip.
    """

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": dict.fromkeys(_TOKENS, checks.count),
        "video": {**dict.fromkeys(_TOKENS, checks.count), **SAMPLING},
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {**_PADDED, "max_image_tokens": 8000},
        "video": {**_PADDED, "max_image_tokens": 240_000, "fps": 2, "max_duration": 0, "max_frames": 2048},
    }
    low_detail: ClassVar[MediaOptions] = {"max_image_tokens": (512 // 28) ** 2}

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        check_ranges(options, [_TOKENS])
        return super().settle(modality, options)

    def frame_bounds(self, options: MediaOptions) -> tuple[int, int]:
        least = options.get("min_frames", 1)
        return least, options.get("max_frames", max(self.settings["video"]["max_frames"], least))

    def default_steps(self, clip: Clip, options: MediaOptions) -> Ints:
        fps, longest = self.setting("video", options, "fps"), self.settings["video"]["max_duration"]
        count = min(int(min(clip.duration, longest or math.inf) * fps), self.frame_bounds(options)[1])
        return _at_rate(clip, fps, max(min(count, len(clip) + 1), 1))

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        return self._plan("image", size, None, options)

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        return self._plan("video", size, frames, options)

    def plan_at(self, size: Size, resized: Size, frames: Frames | None = None) -> ItemPlan:
        return self._padded_plan(size, resized, frames, most_scale=math.inf)

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        """A clip of 5 frames is budgeted as 2 pairs and fills 3, which is the worst case."""
        most: int = self.setting(modality, options, "max_image_tokens")
        expansion: int = self.settings[modality]["patch_expand_factor"] ** 2
        if modality == "image":
            return most * expansion
        return (
            max(math.ceil(most * 3 / 2), options.get("num_frames", self.frame_bounds(options)[1])) * expansion
        )

    def _plan(self, modality: Modality, size: Size, frames: Frames | None, options: MediaOptions) -> ItemPlan:
        settings = self.settings[modality]
        unit, group = self.unit(modality) * settings["patch_expand_factor"], settings["temporal_patch_size"]
        least, most = (self.setting(modality, options, name) * group * unit**2 for name in _TOKENS)
        copies = group if frames is None else len(frames)
        budgeted = max(round(copies / group), 1) * group
        (width, height), canvas = size, _rounded_up(size, unit)
        if budgeted * math.prod(canvas) < least:
            scale = math.sqrt(least / (copies * height * width))
            canvas = _rounded_up((math.ceil(width * scale), math.ceil(height * scale)), unit)
        if budgeted * math.prod(canvas) > most:
            canvas = _largest_canvas(size, unit, most // budgeted)
        is_small = copies * height * width < least
        return self._padded_plan(size, canvas, frames, most_scale=math.inf if is_small else 1)

    def _padded_plan(self, size: Size, canvas: Size, frames: Frames | None, most_scale: float) -> ItemPlan:
        stretched = super().plan_at(size, canvas, frames)
        scale = min(canvas[0] / size[0], canvas[1] / size[1], most_scale)
        width, height = (
            max(min(math.floor(side * scale), room), 1) for side, room in zip(size, canvas, strict=True)
        )
        view = ViewPlan(canvas, stretched.token_grid[1:], picture_size=(width, height))
        return replace(stretched, views=(view,), source_box=view.source_box(size))


def _rounded_up(size: Size, unit: int) -> Size:
    return math.ceil(size[0] / unit) * unit, math.ceil(size[1] / unit) * unit


def _largest_canvas(size: Size, unit: int, most_pixels: int) -> Size:
    """The canvas of the tallest reduction that fits, or else of one token."""
    width, height = size

    def canvas(reduced_height: int) -> Size:
        return _rounded_up((max(math.floor(width * reduced_height / height), 1), reduced_height), unit)

    tallest = bisect_right(range(1, height + 1), most_pixels, key=lambda each: math.prod(canvas(each)))
    return canvas(tallest) if tallest else (unit, unit)


def _at_rate(clip: Clip, rate: float, count: int) -> Ints:
    """The frames at the rate's ticks, if there are `count` of those, and else `count` evenly spaced."""
    if len(clip) < count or len(steps := _at_ticks(clip, rate)) > count:
        return _evenly_up_to(len(clip) - 1, count)
    return _evenly_up_to(steps[-1], count) if len(steps) < count else steps


def _at_ticks(clip: Clip, rate: float) -> Ints:
    """For each tick within the clip's whole seconds, the first unused frame that begins at it or later."""
    seconds = int(clip.duration)
    most = min(math.ceil(seconds * rate), len(clip)) + 1
    ticks = np.cumsum(np.full(most, 1 / rate))  # summed, since the rounding chooses frames
    ticks = np.concatenate([[0], ticks[ticks < seconds]])
    earliest = np.searchsorted(np.arange(len(clip)) * (1 / clip.fps), ticks)
    order = np.arange(len(ticks))
    steps: Ints = np.maximum.accumulate(earliest - order) + order
    return steps[steps < len(clip)]


def _evenly_up_to(last: int, count: int) -> Ints:
    return np.linspace(0, last, count, dtype=np.int64)

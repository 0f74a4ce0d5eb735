"""Gemma 4, which scales every picture up or down to fill a budget of tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.families.gemma4.sound import MelHearing, RawHearing
from mmproc.image_processors import (
    SAMPLING,
    Check,
    Clip,
    Frames,
    Grid,
    Hearing,
    ImageProcessor,
    ItemPlan,
    MediaOptions,
    Modality,
    PatchLayout,
    Size,
)
from mmproc.image_processors.media_options import check_frame_choice
from mmproc.media_item import Ints

_BUDGETS = (70, 140, 280, 560, 1120)  # the only ones that the model was trained on
_MOST_FRAMES_AT_A_RATE = 768
_PATCHES = {"patch_size": 16, "pooling_kernel_size": 3, "image_mean": 0.0, "image_std": 1.0}


def _budget(name: str, value: Any) -> int:
    tokens = checks.count(name, value)
    if tokens not in _BUDGETS:
        raise checks.refusal(name, f"one of {', '.join(map(str, _BUDGETS))}", value)
    return tokens


class Gemma4ImageProcessor(ImageProcessor):
    """A token is pooled from 3 × 3 patches. `max_soft_tokens` is the budget of an image or of one frame."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": {"max_soft_tokens": _budget},
        "video": {"max_soft_tokens": _budget, **SAMPLING},
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {**_PATCHES, "max_soft_tokens": 280, "do_normalize": False},
        "video": {**_PATCHES, "max_soft_tokens": 70, "num_frames": 32},
    }
    low_detail: ClassVar[MediaOptions] = {"max_soft_tokens": _BUDGETS[0]}
    coordinate_range = 1000
    hearing_type: ClassVar[type[Hearing]] = MelHearing

    def read_hearing(self, checkpoint: Checkpoint) -> Hearing | None:
        """The larger models have a feature extractor's settings too, but no audio tower."""
        has_tower = checkpoint.config.get("audio_config") is not None
        return self.hearing_type.of(checkpoint.audio_config()) if has_tower else None

    def preset(self, modality: Modality) -> MediaOptions:
        return {"max_soft_tokens": _budget("max_soft_tokens", self.settings[modality]["max_soft_tokens"])}

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        check_frame_choice(options)
        return options

    def patches_per_side(self, modality: Modality) -> int:
        """How many of the tower's patches lie along one side of a token."""
        return int(self.settings[modality]["pooling_kernel_size"])

    def layout(self, modality: Modality) -> PatchLayout:
        patch = self._unit(modality) // self.patches_per_side(modality)
        return self.patch_layout(modality, patch, block=1, temporal=1, order="channels_last")

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        return self._plan("image", size, options["max_soft_tokens"])

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        count = self._most_frames(options)
        if "fps" in options:
            at_rate = int(min(len(clip) / clip.fps * options["fps"], count))
            count = max(at_rate, options.get("min_frames", 1))
        return _spread(len(clip), min(count, len(clip)))

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        return self._plan("video", size, options["max_soft_tokens"], frames)

    def shrink(self, plan: ItemPlan, scale: float, clip: Clip | None, options: MediaOptions) -> ItemPlan:
        """Step down the budgets. At the lowest, a video gives up frames."""
        wanted = scale * options["max_soft_tokens"]
        budget = max((budget for budget in _BUDGETS if budget <= wanted), default=_BUDGETS[0])
        frames = plan.frames
        if clip is not None and frames is not None:
            kept = max(int(len(frames) * wanted / budget), options.get("min_frames", 1))
            if kept < len(frames):
                frames = clip.at_steps(_spread(len(clip), kept))
        return self._plan(plan.modality, plan.source_size, budget, frames)

    def grid_tokens(self, grid_thw: Grid) -> int:
        return math.prod(grid_thw) // self.patches_per_side("image") ** 2

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        pictures = 1 if modality == "image" else self._most_frames(options)
        return pictures * int(options["max_soft_tokens"])

    def _unit(self, modality: Modality) -> int:
        """The side, in pixels, of the square that one token covers."""
        return int(self.settings[modality]["patch_size"] * self.settings[modality]["pooling_kernel_size"])

    def _most_frames(self, options: MediaOptions) -> int:
        if "num_frames" in options:
            return int(options["num_frames"])
        if "fps" in options:
            most = options.get("max_frames", _MOST_FRAMES_AT_A_RATE)
        else:
            most = min(self.settings["video"]["num_frames"], options.get("max_frames", math.inf))
        return int(max(most, options.get("min_frames", 1)))

    def _plan(self, modality: Modality, size: Size, budget: int, frames: Frames | None = None) -> ItemPlan:
        unit, side = self._unit(modality), self.patches_per_side(modality)
        rows, columns = _token_grid(size, unit, budget)
        length = 1 if frames is None else len(frames)
        return ItemPlan(
            modality,
            size,
            (columns * unit, rows * unit),
            shape=(length, rows * unit, columns * unit),
            grid_thw=(length, rows * side, columns * side),
            token_grid=(length, rows, columns),
            frames=frames,
            facts={"padded_patches": budget * side**2},
        )


class UnifiedImageProcessor(Gemma4ImageProcessor):
    """The model has no vision tower, and reads each token's whole square as one patch."""

    hearing_type = RawHearing

    def patches_per_side(self, modality: Modality) -> int:
        return 1


def _token_grid(size: Size, unit: int, budget: int) -> tuple[int, int]:
    """Rows and columns: the picture scaled to the budget's area, and rounded down. A sliver is one line."""
    width, height = size
    scale = math.sqrt(budget * unit**2 / (width * height))
    rows, columns = math.floor(scale * height / unit), math.floor(scale * width / unit)
    if rows == 0:
        return 1, min(width // height, budget)
    if columns == 0:
        return min(height // width, budget), 1
    return rows, columns


def _spread(total: int, count: int) -> Ints:
    return np.arange(count) * total // count

"""MiniCPM: an overview, and then slices. Each keeps its shape, at about the area of one square."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError, OptionError
from mmproc.image_processors import (
    SAMPLING,
    Check,
    Clip,
    Frames,
    ItemPlan,
    MediaOptions,
    Modality,
    PatchLayout,
    Size,
    TiledImageProcessor,
    ViewPlan,
    choice,
    count,
    flag,
    grids,
    tile_count,
)
from mmproc.media_item import Ints

_PATCHES_ACROSS_A_TOKEN = {"4x": 2, "16x": 4}
_UPSIZING = ("always", "never")
_TICK = 0.1  # seconds between the moments from which a long clip's frames are chosen
_OPTIONS: Mapping[str, Check] = {
    "slice_mode": flag,
    "max_slice_nums": tile_count,
    "scale_resolution": count,
    "downsample_mode": partial(choice, allowed=_PATCHES_ACROSS_A_TOKEN),
    "use_image_id": flag,
}
_DEFAULTS = {
    "image_mean": 0.5,
    "image_std": 0.5,
    "patch_size": 14,
    "slice_mode": True,
    "max_slice_nums": 9,
    "scale_resolution": 448,
    "downsample_mode": "16x",
    "use_image_id": True,
}


class MiniCpmImageProcessor(TiledImageProcessor):
    """Frames are sliced like images. The model must be told `facts["downsample_mode"]`."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": _OPTIONS,
        "video": {**_OPTIONS, **SAMPLING, "max_num_frames": count},
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": _DEFAULTS,
        "video": {**_DEFAULTS, "fps": 1},
    }
    low_detail: ClassVar[MediaOptions] = {"slice_mode": False}
    coordinate_range = 1000

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        settings = checkpoint.media_config(modality)
        if modality == "video":
            if settings.get("stack_frames", 1) > 1:
                raise CheckpointError(f"{checkpoint.name} sets stack_frames, which is not supported")
            settings["max_frames"] = settings.get("max_num_frames", 128)
            settings["use_image_id"] = checkpoint.media_config("image").get("use_image_id", True)
        return settings

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        if "max_num_frames" in options:
            most = options.pop("max_num_frames")
            if options.get("max_frames", most) != most:
                raise OptionError("max_num_frames and max_frames disagree; give one")
            options["max_frames"] = most
        return super().settle(modality, options)

    def layout(self, modality: Modality) -> PatchLayout:
        patch = self.settings[modality]["patch_size"]
        return self.patch_layout(modality, patch, block=1, temporal=1, order="strip")

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        return self._plan("image", size, None, options)

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        return self._plan("video", size, frames, options)

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        """The frame at each whole second, or `max_frames` from a clip with more seconds than that."""
        most, seconds = self.most_frames(options), math.ceil(clip.duration)
        if "fps" in options or "num_frames" in options or seconds < options.get("min_frames", 1):
            return super().sample(clip, options)
        times = np.arange(seconds, dtype=np.float64)
        if seconds > most:
            ticks = np.linspace(0, int(clip.duration / _TICK) - 1, most, dtype=np.int64)
            times = np.round(ticks * _TICK, 1)
        return np.minimum((times * clip.fps).astype(np.int64), len(clip) - 1)

    def reductions(self, modality: Modality, options: MediaOptions) -> Iterable[MediaOptions]:
        return [{"max_slice_nums": most} for most in range(1, self._most_slices(modality, options))]

    def most_picture_tokens(self, modality: Modality, options: MediaOptions) -> int:
        """The worst is a sliver: one pixel high at the full area, it still takes a whole row of tokens."""
        side: int = self.setting(modality, options, "scale_resolution")
        unit = self._unit(modality, options)
        slices = self._most_slices(modality, options)
        pictures = slices + 1 if slices > 1 else 1  # with the overview
        return pictures * math.ceil(side**2 / unit + 1)

    def _plan(self, modality: Modality, size: Size, frames: Frames | None, options: MediaOptions) -> ItemPlan:
        side, unit = self.setting(modality, options, "scale_resolution"), self._unit(modality, options)
        is_small = math.prod(size) <= side**2
        keeps_size = is_small and self.setting(modality, options, "small_image_upsize") == "never"
        views = [_in_whole_tokens(size, unit) if keeps_size else _of_area(size, side, unit)]
        if grid := _slice_grid(size, side, self._most_slices(modality, options)):
            (width, height), (rows, columns) = size, grid
            one_slice = max(round(width / columns), 1), max(round(height / rows), 1)
            views.append(replace(_of_area(one_slice, side, unit), tile_grid=grid))
        facts = {name: self.setting(modality, options, name) for name in ("downsample_mode", "use_image_id")}
        return self.plan_views(modality, size, views, frames, main_view=len(views) - 1, facts=facts)

    def _most_slices(self, modality: Modality, options: MediaOptions) -> int:
        slices: int = self.setting(modality, options, "max_slice_nums")
        return slices if self.setting(modality, options, "slice_mode") else 1

    def _unit(self, modality: Modality, options: MediaOptions) -> int:
        """The side, in pixels, of the square that one token covers."""
        patch: int = self.settings[modality]["patch_size"]
        mode: str = self.setting(modality, options, "downsample_mode")
        return patch * _PATCHES_ACROSS_A_TOKEN[mode]


class MiniCpmOcrImageProcessor(MiniCpmImageProcessor):
    """MiniCPM-OCR has four times the tokens by default, and can leave a small image at its own size."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        **MiniCpmImageProcessor.options,
        "image": {**_OPTIONS, "small_image_upsize": partial(choice, allowed=_UPSIZING)},
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        modality: {**settings, "downsample_mode": "4x"}
        for modality, settings in MiniCpmImageProcessor.defaults.items()
    }

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        settings = super().read(checkpoint, modality)
        if modality == "video":
            return settings | {"small_image_upsize": "always"}
        if (upsizing := settings.get("small_image_upsize", "always")) not in _UPSIZING:
            raise CheckpointError(
                f"{checkpoint.name} sets small_image_upsize to {upsizing!r}; mmproc sizes a picture "
                "before it sees the pixels, so it must be 'always' or 'never'"
            )
        return settings


def _of_area(size: Size, side: int, unit: int) -> ViewPlan:
    """A view of this shape and about `side`² pixels, in whole tokens."""
    aspect = size[0] / size[1]
    height = int(side / math.sqrt(aspect))
    return _in_whole_tokens((int(height * aspect), height), unit)


def _in_whole_tokens(size: Size, unit: int) -> ViewPlan:
    columns, rows = (max(round(length / unit), 1) for length in size)
    return ViewPlan((columns * unit, rows * unit), (rows, columns))


def _slice_grid(size: Size, side: int, most: int) -> tuple[int, int] | None:
    """The grid nearest in shape, of those within one slice of the source's area. None means no slices."""
    width, height = size
    wanted = min(math.ceil(width * height / side**2), most)
    if wanted <= 1:
        return None

    def error(grid: tuple[int, int]) -> tuple[float, int]:
        rows, columns = grid
        return abs(math.log(width / height) - math.log(columns / rows)), -rows

    return min(grids(max(wanted - 1, 2), min(wanted + 1, most)), key=error)

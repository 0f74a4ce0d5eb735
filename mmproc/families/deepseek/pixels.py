"""DeepSeek-OCR-2 and Unlimited-OCR: tiles for an image larger than one, then the whole on a grey square."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.image_processors import (
    Check,
    ItemPlan,
    MediaOptions,
    Modality,
    Size,
    TiledImageProcessor,
    ViewPlan,
    centred,
    closest_grid,
    flag,
    stated_size,
    tile_count,
)

_TILES = ("min_patches", "max_patches")
_SEPARATORS = 1  # a learned token that ends each image


class DeepseekImageProcessor(TiledImageProcessor):
    """The last view is the whole picture. The model's coordinates span the source, without the padding."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": {"crop_to_patches": flag, "min_patches": tile_count, "max_patches": tile_count}
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {
            "image_mean": 0.5,
            "image_std": 0.5,
            "size": 1024,
            "tile_size": 768,
            "background_color": (127, 127, 127),
        }
    }
    ranges = (_TILES,)
    low_detail: ClassVar[MediaOptions] = {"crop_to_patches": False}
    coordinate_range = 999

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings, stated = self.settings["image"], checkpoint.json("processor_config.json")
        unit = stated.get("patch_size", 16) * stated.get("downsample_ratio", 4)
        self._tile = _square(settings["tile_size"], unit)
        whole = _square(stated_size(settings["size"])[1], unit)
        self._whole = replace(whole, fill=tuple(settings["background_color"]))

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        """transformers' processor lays these over whatever the checkpoint says."""
        return checkpoint.media_config(modality) | {
            "crop_to_patches": True,
            "min_patches": 2,
            "max_patches": 6,
        }

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        views = [self._whole_view(size, options)]
        if self.setting("image", options, "crop_to_patches") and max(size) > max(self._tile.tile_size):
            views.insert(0, closest_grid(self._tile, size, *self.bounds("image", options, *_TILES)))
        plan = self.plan_views("image", size, views, extra_tokens=self._extra_tokens(views))
        return replace(plan, source_box=None)

    def reductions(self, modality: Modality, options: MediaOptions) -> Iterable[MediaOptions]:
        for most in range(*self.bounds("image", options, *_TILES)):
            yield {"max_patches": most}
        if "min_patches" not in options:
            yield self.low_detail

    def most_picture_tokens(self, modality: Modality, options: MediaOptions) -> int:
        _, most = self.bounds("image", options, *_TILES)
        tiles = most if self.setting("image", options, "crop_to_patches") else 0
        views = [replace(self._tile, tile_grid=(tiles, 1)), self._whole]
        return sum(view.num_tokens for view in views) + self._extra_tokens(views)

    def _whole_view(self, size: Size, options: MediaOptions) -> ViewPlan:
        scale = max(self._whole.tile_size) / max(size)
        width, height = (max(round(side * scale), 1) for side in size)
        return centred(self._whole, (width, height))

    def _extra_tokens(self, views: Sequence[ViewPlan]) -> int:
        return _SEPARATORS


class UnlimitedImageProcessor(DeepseekImageProcessor):
    """Unlimited-OCR has more and smaller tiles, and ends each row of a view's tokens with a further one."""

    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {
            **DeepseekImageProcessor.defaults["image"],
            "tile_size": 640,
            "crop_to_patches": True,
            "min_patches": 2,
            "max_patches": 32,
            "maximum_pad_value": 640,
        }
    }

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        return checkpoint.media_config(modality)

    def _whole_view(self, size: Size, options: MediaOptions) -> ViewPlan:
        """With tiling off, a small square is filled by stretching."""
        is_small = max(self._whole.tile_size) <= self.settings["image"]["maximum_pad_value"]
        if is_small and not self.setting("image", options, "crop_to_patches"):
            return self._whole
        return super()._whole_view(size, options)

    def _extra_tokens(self, views: Sequence[ViewPlan]) -> int:
        return sum(view.tile_grid[0] * view.token_grid[0] for view in views) + _SEPARATORS


def _square(side: int, unit: int) -> ViewPlan:
    across = math.ceil(side / unit)
    return ViewPlan((side, side), (across, across))

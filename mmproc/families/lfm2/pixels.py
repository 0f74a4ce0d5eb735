"""LFM2-VL: an image keeps its shape within a budget of tokens. A large one is first shown in tiles."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.families.qwen3.pixels import Qwen3ImageProcessor
from mmproc.image_processors import (
    Check,
    ItemPlan,
    MediaOptions,
    Modality,
    PatchLayout,
    Size,
    TiledImageProcessor,
    ViewPlan,
    closest_grid,
    count,
    flag,
    positive,
    tile_count,
)

_TILES = ("min_tiles", "max_tiles")
_TOKENS = ("min_image_tokens", "max_image_tokens")
_SHRINKING_STEPS = 16


class Lfm2ImageProcessor(TiledImageProcessor):
    """`facts["padded_patches"]` is the length to which transformers pads each tile's patches."""

    coordinate_range = 1
    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": {
            "do_image_splitting": flag,
            "min_tiles": tile_count,
            "max_tiles": tile_count,
            "use_thumbnail": flag,
            "min_image_tokens": count,
            "max_image_tokens": lambda name, value: count(name, value, 16384),
            "max_pixels_tolerance": positive,
            "use_image_special_tokens": flag,
        }
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {
            "resample": 2,
            "image_mean": 0.5,
            "image_std": 0.5,
            "encoder_patch_size": 16,
            "downsample_factor": 2,
            "tile_size": 512,
            "do_image_splitting": True,
            "min_tiles": 2,
            "max_tiles": 10,
            "use_thumbnail": True,
            "min_image_tokens": 64,
            "max_image_tokens": 256,
            "max_pixels_tolerance": 2.0,
            "use_image_special_tokens": True,
        }
    }
    ranges = (_TILES, _TOKENS)
    low_detail: ClassVar[MediaOptions] = {"max_tiles": 1}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = self.settings["image"]
        self._merge: int = settings["downsample_factor"]
        self._unit: int = settings["encoder_patch_size"] * self._merge
        side = settings["tile_size"]
        across = math.ceil(side / self._unit)
        self._tile = ViewPlan((side, side), (across, across))

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        """Published configs say `do_resize: false`, which transformers ignores."""
        return checkpoint.media_config(modality) | {"do_resize": True}

    def layout(self, modality: Modality) -> PatchLayout:
        return self.patch_layout(
            modality, self._unit // self._merge, block=1, temporal=1, order="channels_last"
        )

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        whole = self._whole(size, options)
        views = [whole]
        if self._is_tiled(size, options):
            views = [closest_grid(self._tile, size, *self.bounds("image", options, *_TILES))]
            if views[0].num_tiles > 1 and self.setting("image", options, "use_thumbnail"):
                views.append(whole)
        labelled = self.setting("image", options, "use_image_special_tokens")
        facts = {"padded_patches": self._most_tile_tokens(options) * self._merge**2, "labelled": labelled}
        return self.plan_views("image", size, views, facts=facts)

    def reductions(self, modality: Modality, options: MediaOptions) -> Iterable[MediaOptions]:
        for most in range(*self.bounds("image", options, *_TILES)):
            yield {"max_tiles": most}
        if options.get("min_tiles", 1) == 1:
            least, most = self.bounds("image", options, *_TOKENS)
            for step in range(_SHRINKING_STEPS + 1):
                tokens = most - (most - least) * step // _SHRINKING_STEPS
                yield {"max_tiles": 1, "max_image_tokens": tokens}

    def most_picture_tokens(self, modality: Modality, options: MediaOptions) -> int:
        _, most = self.bounds("image", options, *_TILES)
        tiles = most if most > 1 and self.setting("image", options, "do_image_splitting") else 0
        return tiles * self._tile.num_tokens + self._most_tile_tokens(options)

    def _most_tile_tokens(self, options: MediaOptions) -> int:
        """The most tokens that one tile or thumbnail may have."""
        _, most = self.bounds("image", options, *_TOKENS)
        splits = self.setting("image", options, "do_image_splitting")
        return max(most, self._tile.num_tokens if splits else 0)

    def _is_tiled(self, size: Size, options: MediaOptions) -> bool:
        if not self.setting("image", options, "do_image_splitting"):
            return False
        _, most_tiles = self.bounds("image", options, *_TILES)
        _, most_tokens = self.bounds("image", options, *_TOKENS)
        tokens = math.prod(max(round(side / self._unit), 1 / self._merge) for side in size)
        tolerance: float = self.setting("image", options, "max_pixels_tolerance")
        return most_tiles > 1 and tokens > most_tokens * tolerance

    def _whole(self, size: Size, options: MediaOptions) -> ViewPlan:
        """The untiled picture. Its sides are rounded to whole tokens, and scaled if that is out of bounds."""
        least, most = self.bounds("image", options, *_TOKENS)
        unit, area = self._unit, math.prod(size)
        columns, rows = (max(round(side / unit), 1) for side in size)
        if columns * rows > most:
            excess = math.sqrt(area / (most * unit**2))
            columns, rows = (max(math.floor(side / excess / unit), 1) for side in size)
        elif columns * rows < least:
            shortfall = math.sqrt(least * unit**2 / area)
            columns, rows = (math.ceil(side * shortfall / unit) for side in size)
        # A sliver can still be too long for the model, and is squeezed.
        limit = self._most_tile_tokens(options)
        columns, rows = min(columns, limit), min(rows, limit)
        while columns * rows > limit:
            if columns > rows:
                columns -= 1
            else:
                rows -= 1
        return ViewPlan((columns * unit, rows * unit), (rows, columns))


class Lfm3ImageProcessor(Qwen3ImageProcessor):
    """LFM3-VL has no tiles: it sizes images and clips as Qwen3-VL does."""

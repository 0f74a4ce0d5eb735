"""GraniteDocling: a page is stretched over a grid of tiles, and a thumbnail follows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import OptionError
from mmproc.image_processors import (
    CLIP_COLOURS,
    Check,
    ItemPlan,
    MediaOptions,
    Modality,
    Size,
    TiledImageProcessor,
    ViewPlan,
    closest_grid,
    flag,
    grids,
    stated_size,
    tile_count,
)

_TILES = ("min_patches", "max_patches")
_MOST_ACROSS = 16  # the vocabulary has labels for this many rows and columns of tiles


class GraniteImageProcessor(TiledImageProcessor):
    """The model must be told `facts["fine_route"]`, with which a tile has four times the tokens."""

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]] = {
        "image": {
            "crop_to_patches": flag,
            "min_patches": tile_count,
            "max_patches": tile_count,
            "dense_max_patches": tile_count,
            "fine_route": flag,
        }
    }
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {
            **CLIP_COLOURS,
            "size": 512,
            "crop_to_patches": True,
            "min_patches": 1,
            "max_patches": 32,
            "dense_max_patches": 0,
            "dense_max_scale": 0,
            "dense_min_aspect": 0,
            "dense_max_aspect": 0,
        }
    }
    ranges = (_TILES,)
    low_detail: ClassVar[MediaOptions] = {"crop_to_patches": False}
    coordinate_range = 512

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        side = math.isqrt(checkpoint.json("processor_config.json").get("image_seq_len", 64))
        self._coarse = ViewPlan(stated_size(self.settings["image"]["size"]), (side, side))
        self._fine = replace(self._coarse, token_grid=(2 * side, 2 * side))
        self._has_fine_route = (checkpoint.config.get("vision_config") or {}).get("use_fine_route", True)

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        if options.get("fine_route") and not self._has_fine_route:
            raise OptionError("fine_route must be false: this model has only one route, at its full density")
        return super().settle(modality, options)

    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        least, most = self._tile_range(options)
        thumbnail = self._tile(options)
        tiles = _grid(thumbnail, size, least, most)
        if (dense := self._dense_tiles(options)) and self._is_dense(size, tiles):
            tiles = _grid(thumbnail, size, min(least, dense), dense)
        views = [tiles, thumbnail] if tiles.num_tiles > 1 else [thumbnail]
        return self.plan_views("image", size, views, facts={"fine_route": options.get("fine_route", False)})

    def reductions(self, modality: Modality, options: MediaOptions) -> Iterable[MediaOptions]:
        least, most = self._tile_range(options)
        for fewer in range(least, max(most, self._dense_tiles(options))):
            yield {
                "max_patches": min(fewer, most),
                "dense_max_patches": min(fewer, self._dense_tiles(options)),
            }

    def most_picture_tokens(self, modality: Modality, options: MediaOptions) -> int:
        most = max(self._tile_range(options)[1], self._dense_tiles(options))
        thumbnails = 1 if most > 1 else 0
        return (most + thumbnails) * self._tile(options).num_tokens

    def _tile(self, options: MediaOptions) -> ViewPlan:
        return self._fine if options.get("fine_route") else self._coarse

    def _tile_range(self, options: MediaOptions) -> tuple[int, int]:
        is_tiled = self.setting("image", options, "crop_to_patches")
        return self.bounds("image", options, *_TILES) if is_tiled else (1, 1)

    def _dense_tiles(self, options: MediaOptions) -> int:
        """The most tiles of a dense page, or 0 if it gets no more than any other."""
        is_tiled = self._tile_range(options)[1] > 1
        return int(self.setting("image", options, "dense_max_patches")) if is_tiled else 0

    def _is_dense(self, size: Size, tiles: ViewPlan) -> bool:
        """Whether the page is wide, or much reduced on `tiles`, by the checkpoint's bounds. 0 is no bound."""
        settings = self.settings["image"]
        scale, narrowest, widest = (
            settings[f"dense_{name}"] for name in ("max_scale", "min_aspect", "max_aspect")
        )
        width, height = size
        is_reduced = tiles.canvas_size[0] / width < (scale or math.inf)
        return bool(scale or narrowest) and is_reduced and narrowest < width / height <= (widest or math.inf)


def _grid(tile: ViewPlan, size: Size, least: int, most: int) -> ViewPlan:
    if not any(max(grid) <= _MOST_ACROSS for grid in grids(least, most)):
        raise OptionError(f"no grid of {least} to {most} tiles has at most {_MOST_ACROSS} on each side")
    return closest_grid(tile, size, least, most, _MOST_ACROSS)

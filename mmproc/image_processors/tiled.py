"""Planning for families that show each picture as a few views of fixed size, such as tiles and a thumbnail.

The functions after the class are shapes that several families share. Those that take a *tile*, a plain
`ViewPlan` of what the tower reads at once, return the view that shows a source on one such tile or a grid.
"""

from __future__ import annotations

import math
import sys
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from mmproc import checks
from mmproc.frames import Clip, Frames
from mmproc.image_processors.base import ImageProcessor
from mmproc.image_processors.media_options import MediaOptions, check_frame_choice, check_ranges
from mmproc.image_processors.plan import ItemPlan
from mmproc.kernel.layout import PatchLayout
from mmproc.media_item import Grid, Ints, Modality, Size, ViewPlan

TileGrid = tuple[int, int]
"""Rows and columns of tiles."""
BOUNDED_SAMPLING: Mapping[str, Any] = {"fps": 2, "max_frames": 32}
"""Video defaults for a family whose own processor takes every frame."""
_MOST_TILES = 256


def tile_count(name: str, value: Any) -> int:
    """A check for a number of tiles. It is bounded because planning tries every grid up to it."""
    return checks.count(name, value, _MOST_TILES)


class TiledImageProcessor(ImageProcessor):
    """A family whose plans are made of views. It shrinks an item by taking fewer tiles, then fewer frames.

    Its `grid_thw` counts tokens: tiles, rows and columns where all tiles are alike, and else (1, 1, tokens).
    """

    ranges: ClassVar[Sequence[tuple[str, str]]] = ()
    """Pairs of options that are a lower and an upper bound."""

    @abstractmethod
    def most_picture_tokens(self, modality: Modality, options: MediaOptions) -> int:
        """An upper bound on the tokens of one image or frame."""

    def reductions(self, modality: Modality, options: MediaOptions) -> Iterable[MediaOptions]:
        """Sets of options that, laid over `options`, may give a picture fewer tokens."""
        return ()

    def frame_steps(self, total: int, count: int) -> Ints:
        """Which `count` of `total` steps to take."""
        return np.arange(count) * total // count

    def bounds(self, modality: Modality, options: MediaOptions, low: str, high: str) -> tuple[int, int]:
        """The values of a pair in `ranges`. If they cross, the one from the checkpoint gives way."""
        least, most = self.setting(modality, options, low), self.setting(modality, options, high)
        if high in options:
            return min(least, most), most
        return least, max(least, most)

    def plan_views(
        self,
        modality: Modality,
        size: Size,
        views: Sequence[ViewPlan],
        frames: Frames | None = None,
        *,
        extra_tokens: int = 0,
        **fields: Any,
    ) -> ItemPlan:
        """`ItemPlan.of_views`, for an item with `extra_tokens` more (or fewer) tokens than its views have."""
        pictures = 1 if frames is None else len(frames)
        tokens = pictures * sum(view.num_tokens for view in views) + extra_tokens
        grid = (1, 1, tokens)
        if extra_tokens == 0 and len({view.token_grid for view in views}) == 1:
            grid = (pictures * sum(view.num_tiles for view in views), *views[0].token_grid)
        return ItemPlan.of_views(
            modality, size, views, grid_thw=grid, frames=frames, token_count=tokens, **fields
        )

    def layout(self, modality: Modality) -> PatchLayout:
        return self.patch_layout(modality, patch=1, block=1, temporal=1, order="pictures")

    def preset(self, modality: Modality) -> MediaOptions:
        if modality == "video" and (frames := self.settings["video"].get("num_frames")):
            return {"num_frames": checks.count("num_frames", frames)}
        return {}

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        check_ranges(options, self.ranges)
        check_frame_choice(options)
        return options

    def layered(self, general: MediaOptions, specific: MediaOptions) -> MediaOptions:
        """A new lower bound displaces an inherited upper one that it passes."""
        passed = [high for low, high in self.ranges if specific.get(low, 0) > general.get(high, math.inf)]
        inherited = {name: value for name, value in general.items() if name not in passed}
        return super().layered(inherited, specific)

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        at_rate = len(clip) / clip.fps * self.setting("video", options, "fps")
        wanted = options.get("num_frames", max(at_rate, options.get("min_frames", 1)))
        return self.frame_steps(len(clip), int(min(wanted, self.most_frames(options), len(clip))))

    def most_frames(self, options: MediaOptions) -> int:
        """The checkpoint's cap on frames holds unless the caller says how many to take, or at what rate."""
        for name in ("num_frames", "max_frames"):
            if name in options:
                return int(options[name])
        if "fps" in options or options.get("do_sample_frames") is False:
            return sys.maxsize
        return int(max(self.settings["video"]["max_frames"], options.get("min_frames", 1)))

    def shrink(self, plan: ItemPlan, scale: float, clip: Clip | None, options: MediaOptions) -> ItemPlan:
        budget = plan.num_tokens * scale
        choices = [options, *({**options, **less} for less in self.reductions(plan.modality, options))]
        plans = [(self._plan_again(plan, choice), choice) for choice in choices]
        if fitting := [smaller for smaller, _ in plans if smaller.num_tokens <= budget]:
            return max(fitting, key=lambda smaller: smaller.num_tokens)
        smallest, choice = min(plans, key=lambda pair: pair[0].num_tokens)
        if clip is None or plan.frames is None:
            return smallest
        kept = max(int(len(plan.frames) * budget / smallest.num_tokens), options.get("min_frames", 1))
        if kept >= len(plan.frames):
            return smallest
        return self.plan_video(plan.source_size, clip.at_steps(self.frame_steps(len(clip), kept)), choice)

    def grid_tokens(self, grid_thw: Grid) -> int:
        return math.prod(grid_thw)

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        pictures = 1 if modality == "image" else self.most_frames(options)
        return pictures * self.most_picture_tokens(modality, options)

    def _plan_again(self, plan: ItemPlan, options: MediaOptions) -> ItemPlan:
        if plan.frames is None:
            return self.plan_image(plan.source_size, options)
        return self.plan_video(plan.source_size, plan.frames, options)


def stated_size(setting: int | Mapping[str, int]) -> Size:
    """The size that a preprocessor config gives as a height and a width, or as the side of a square."""
    if isinstance(setting, int):
        return setting, setting
    if side := setting.get("shortest_edge"):
        return side, side
    return setting["width"], setting["height"]


def centred(view: ViewPlan, picture_size: Size) -> ViewPlan:
    """The picture at this size in the middle of the canvas: cropped where larger, padded where smaller."""
    (width, height), (canvas_width, canvas_height) = picture_size, view.canvas_size
    offset = int((canvas_width - width) / 2), int((canvas_height - height) / 2)
    return replace(view, picture_size=picture_size, offset=offset)


def padded_square(tile: ViewPlan, size: Size, fill: tuple[int, int, int]) -> ViewPlan:
    """The source is centred on a square of this colour, and then the square is resized."""
    (width, height), side = size, max(size)
    if width == height:
        return tile
    left, top = -((side - width) // 2), -((side - height) // 2)
    return replace(tile, crop=(left, top, left + side, top + side), fill=fill)


def closest_grid(
    tile: ViewPlan, size: Size, least: int, most: int, most_across: int = _MOST_TILES
) -> ViewPlan:
    """The source stretched over the grid of `least` to `most` tiles whose shape is nearest to its own.

    Of grids that are equally near, it takes the largest that the source's pixels would more than half fill.
    So with tiles of 448, a source of 500 × 500 gets one tile, and one of 700 × 700 gets four.
    A grid with more rows or columns than `most_across` is passed over.
    """
    width, height = size
    errors = {
        (rows, columns): abs(width / height - columns / rows)
        for rows, columns in grids(least, most)
        if rows <= most_across and columns <= most_across
    }
    smallest_error = min(errors.values())
    nearest = [replace(tile, tile_grid=grid) for grid, error in errors.items() if error == smallest_error]
    half_filled = [view for view in nearest if 2 * width * height > math.prod(view.canvas_size)]
    return half_filled[-1] if half_filled else nearest[0]


def best_canvas(canvases: Sequence[ViewPlan], size: Size) -> ViewPlan:
    """The canvas that keeps most of the source's pixels without distortion; of those, the smallest."""
    width, height = size

    def merit(canvas: ViewPlan) -> tuple[int, int]:
        canvas_width, canvas_height = canvas.canvas_size
        scale = min(canvas_width / width, canvas_height / height)
        kept = min(int(width * scale) * int(height * scale), width * height)
        return kept, -canvas.num_tiles

    return max(canvases, key=merit)


def scaled_into(size: Size, box: Size, rounding: Callable[[Any], int], number: type[Any] = float) -> Size:
    """The largest size of this shape within `box`. The side that falls short is rounded, to at least 1.

    `number` is the floating-point type to work in, which decides the rounding of a side that is nearly whole.
    """
    (width, height), (box_width, box_height) = map(number, size), box
    width_scale, height_scale = number(box_width) / width, number(box_height) / height
    if width_scale < height_scale:
        return box_width, max(min(rounding(height * width_scale), box_height), 1)
    return max(min(rounding(width * height_scale), box_width), 1), box_height


@lru_cache(maxsize=128)
def grids(least: int, most: int) -> tuple[TileGrid, ...]:
    """Every grid of `least` to `most` tiles: the fewest tiles first, and then the fewest columns."""
    return tuple(
        (tiles // columns, columns)
        for tiles in range(least, most + 1)
        for columns in range(1, tiles + 1)
        if tiles % columns == 0
    )

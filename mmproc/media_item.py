"""One item of media in a prompt, as the processor returns it, and the views that its pixels make up."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mmproc import checks
from mmproc.errors import CheckpointError, OptionError
from mmproc.grounding import BoxFormat, Detection, Shape, find_shapes
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.kernel.layout import Size as Size

Ints = NDArray[np.int64]
Modality = str
"""The name of a kind of media, such as "image" or "video". `mmproc.processing.kinds` has the table."""


Grid = tuple[int, int, int]
"""Time, height and width."""
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""

NO_SIZE: Size = (0, 0)
"""The size of an item that is not a picture."""
PLAIN_LAYOUT = PatchLayout(1, 1, 1, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0))
"""The layout of an item that mmproc neither cuts into patches nor normalises."""


class Span(NamedTuple):
    """A run of placeholder tokens, each of which takes one vision embedding."""

    offset: int
    length: int


@dataclass(frozen=True)
class ViewPlan:
    """One way of showing a picture to the model, such as a grid of tiles or a thumbnail.

    The source, or its `crop`, is resized to `picture_size` and laid at `offset` on a canvas, which is then
    cut into tiles. By default the whole source is stretched over the whole canvas. For a 400 × 300 source:

        ViewPlan((64, 64), (4, 4), tile_grid=(2, 3))                        # six tiles of 64 × 64
        ViewPlan((60, 60), (4, 4), picture_size=(80, 60), offset=(-10, 0))  # a centre crop
        ViewPlan((80, 80), (4, 4), picture_size=(80, 60), offset=(0, 10))   # black above and below
    """

    tile_size: Size
    token_grid: tuple[int, int]
    """The rows and columns of tokens in each tile."""
    _: KW_ONLY
    tile_grid: tuple[int, int] = (1, 1)
    """The rows and columns of tiles."""
    crop: tuple[int, int, int, int] | None = None
    """Left, top, right and bottom of what is resized, in source pixels. It may reach beyond the source."""
    picture_size: Size | None = None
    offset: tuple[int, int] = (0, 0)
    """The x and y of the picture's top left corner on the canvas. What falls off the canvas is lost."""
    fill: tuple[int, int, int] = (0, 0, 0)
    """The colour wherever the crop or the canvas reaches beyond the picture."""
    layout: PatchLayout | None = None
    """None stands for the family's layout."""

    @property
    def canvas_size(self) -> Size:
        """The size of all the tiles together."""
        (width, height), (rows, columns) = self.tile_size, self.tile_grid
        return columns * width, rows * height

    @property
    def num_tiles(self) -> int:
        return math.prod(self.tile_grid)

    @property
    def num_tokens(self) -> int:
        """The tokens of all the tiles of one image or frame."""
        return self.num_tiles * math.prod(self.token_grid)

    def source_box(self, source_size: Size) -> Box | None:
        """Where the canvas's edges fall in the source, or None if they are the source's own."""
        whole = (0, 0, *source_size)
        left, top, right, bottom = self.crop or whole
        width, height = self.picture_size or self.canvas_size
        canvas_width, canvas_height = self.canvas_size
        x, y = self.offset
        box = (
            left - x * (right - left) / width,
            top - y * (bottom - top) / height,
            left + (canvas_width - x) * (right - left) / width,
            top + (canvas_height - y) * (bottom - top) / height,
        )
        return None if box == whole else box


@dataclass(frozen=True, eq=False)
class View:
    """A stack of frames or tiles of one size, which the vision tower reads in one layout."""

    pixels: Pixels = field(repr=False)
    """(frames or tiles, height, width, 3), read-only. Tiles are in raster order, frame after frame."""
    layout: PatchLayout
    token_grid: tuple[int, int]
    """The rows and columns of tokens in each frame or tile."""


@dataclass(frozen=True, eq=False)
class MediaItem:
    """One item of a prompt. An image or a video is resized but still uint8.

    An item that is not a picture has `values` of its plan's shape and type, no `views`, and sizes of (0, 0).
    """

    modality: Modality
    key: str
    """A digest of the source and of all that shaped `pixels`: equal keys mean equal pixels."""
    spans: tuple[Span, ...]
    """Where the item's embeddings go, in order. Tiles and timestamped frames have text between them."""
    pixels: Pixels = field(repr=False)
    """(frames or tiles, height, width, 3), read-only.

    Views that differ in size or layout lie end to end in (pixels, 3) instead: read those through `views`.
    """
    grid_thw: Grid
    """Patches in time, height and width. A `TiledImageProcessor` counts tokens instead."""
    token_grid: Grid = field(repr=False)
    """How the placeholder tokens lie over the item: frame groups or tiles, rows and columns."""
    layout: PatchLayout = field(repr=False)
    """The family's layout, which a view has unless its plan names another."""
    source_size: Size
    """Width and height of the original, upright and with square pixels."""
    resized_size: Size
    """Width and height of the whole picture as the model sees it, before it is cut into any tiles."""
    timestamps: tuple[float, ...] | None = None
    """For a video, each frame's time in seconds after the clip's first frame."""
    fps: float | None = None
    """For a video, the rate that was actually sampled."""
    coordinate_range: int | None = None
    """The model writes coordinates from 0 to this on both axes; None means pixels of `resized_size`."""
    _: KW_ONLY
    view_plans: tuple[ViewPlan, ...] = field(default=(), repr=False)
    """How each view was made. It is empty for one plain stack."""
    source_box: Box | None = None
    """The part of the source that the model's coordinates span, in source pixels; None means all of it.

    It lies inside the source for a crop, and reaches beyond it for padding.
    """
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Small values that the family's plan leaves for its encoding and adapter, such as an unpadded size.

    Each is a number, a string, a bool, None, or a tuple of such values.
    """
    box_formats: Sequence[BoxFormat] = field(default=(), repr=False)
    """How the family's models write boxes and points."""
    text_layer: str = field(default="", repr=False)
    """The text that a PDF holds for this page, on one line, if the call had `return_text_layers=True`."""

    @property
    def num_tokens(self) -> int:
        """How many placeholder tokens the item fills."""
        return sum(span.length for span in self.spans)

    @property
    def is_picture(self) -> bool:
        return self.source_size != NO_SIZE

    @property
    def values(self) -> NDArray[Any]:
        """What was loaded, of whatever type: the same array as `pixels`."""
        return self.pixels

    @property
    def views(self) -> tuple[View, ...]:
        """One or more stacks of frames or tiles, in the plan's order. They share `pixels`' memory."""
        if not self.is_picture:
            return ()
        if not self.view_plans:
            return (View(self.pixels, self.layout, self.token_grid[1:]),)
        stacks = split_views(self.pixels, self.view_plans)
        return tuple(
            View(stack.reshape(-1, *stack.shape[2:]), plan.layout or self.layout, plan.token_grid)
            for plan, stack in zip(self.view_plans, stacks, strict=True)
        )

    def to_source(self, coordinates: ArrayLike) -> NDArray[np.float64]:
        """Map points (..., 2) or boxes (..., 4), x first, from the model's coordinates to source pixels.

        Nothing is clipped, so a point on padding falls outside the source.
        """
        values = _points_or_boxes(coordinates)
        scale, origin = self._mapping_to_source(values.shape[-1] // 2)
        return np.asarray(values * scale + origin)

    def from_source(self, coordinates: ArrayLike) -> NDArray[np.float64]:
        """The inverse of `to_source`. A point that was cropped away falls outside the model's range."""
        values = _points_or_boxes(coordinates)
        scale, origin = self._mapping_to_source(values.shape[-1] // 2)
        return np.asarray((values - origin) / scale)

    def parse_boxes(self, text: str) -> list[Detection]:
        """The boxes and points in an answer about this item, in source pixels and in the answer's order."""
        if not isinstance(text, str):
            raise checks.refusal("text", "the answer as a string", text)
        if not self.box_formats:
            raise CheckpointError(
                "mmproc knows no format in which this model writes boxes or points; "
                "if you taught it one, read the numbers yourself and pass them to item.to_source"
            )
        return [self._detection(shape) for shape in find_shapes(self.box_formats, text)]

    def _detection(self, shape: Shape) -> Detection:
        scaled = replace(self, coordinate_range=shape.coordinate_range or self.coordinate_range)
        points = scaled.to_source(shape.points)
        (left, top), (right, bottom) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
        box = (left, top, right, bottom) if len(points) > 1 else None
        return Detection(shape.label, box, ((left + right) / 2, (top + bottom) / 2))

    def _mapping_to_source(self, points: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The scale and the offset on x and y, repeated for each of a row's points."""
        if not self.is_picture:
            raise OptionError(f"an item of {self.modality} is not a picture, so it has no coordinates")
        left, top, right, bottom = self.source_box or (0, 0, *self.source_size)
        scale = np.divide((right - left, bottom - top), self.coordinate_range or self.resized_size)
        return np.tile(scale, points), np.tile((left, top), points)


def split_views(pixels: Pixels, views: Sequence[ViewPlan]) -> list[Pixels]:
    """Each view's share of an item's pixels, as (frames, tiles, height, width, 3). An image is one frame."""
    flat = pixels.reshape(-1, 3)
    areas = [math.prod(view.canvas_size) for view in views]
    frames = len(flat) // sum(areas)
    stacks, start = [], 0
    for view, area in zip(views, areas, strict=True):
        width, height = view.tile_size
        stacks.append(flat[start : start + frames * area].reshape(frames, view.num_tiles, height, width, 3))
        start += frames * area
    return stacks


def plain_facts(facts: Mapping[str, Any]) -> dict[str, Any]:
    """The facts in the form that a shard gives back: lists become tuples, and NumPy values Python's."""

    def plain(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, list | tuple):
            return tuple(plain(name, element) for element in value)
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"the fact {name!r} must be made of numbers, strings and tuples, got {value!r}")

    return {name: plain(name, value) for name, value in facts.items()}


def non_default_fields(description: PatchLayout | ViewPlan) -> dict[str, Any]:
    """The fields that a stored form has to state. One that is added later leaves older forms as they were."""
    return {
        member.name: getattr(description, member.name)
        for member in fields(description)
        if getattr(description, member.name) != member.default
    }


def _points_or_boxes(coordinates: ArrayLike) -> NDArray[np.float64]:
    try:
        values = np.asarray(coordinates, np.float64)
    except (OverflowError, TypeError, ValueError) as error:
        raise OptionError(f"coordinates must be numbers: {error}") from None
    is_empty_list = values.shape == (0,)  # the model found nothing
    if not is_empty_list and values.shape[-1:] not in ((2,), (4,)):
        raise OptionError(f"expected points (x, y) or boxes (x1, y1, x2, y2), got shape {values.shape}")
    return values

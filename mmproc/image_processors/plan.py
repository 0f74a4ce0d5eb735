"""What will be made of an item, worked out from its header before any pixel is decoded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from mmproc.frames import Frames
from mmproc.media_item import NO_SIZE, Box, Grid, Modality, Size, ViewPlan, plain_facts


@dataclass(frozen=True)
class ItemPlan:
    """Everything about an item but its pixels. Its token count and cache key follow from this.

    The constructor plans one stack of equal frames or tiles. `of_views` plans an item that is shown to the
    model in several ways, or is cropped or padded. `of_values` plans one that is not a picture.
    """

    modality: Modality
    source_size: Size
    """The original's, upright and with square pixels."""
    resized_size: Size
    """The whole picture's as the model sees it, with any padding, before it is cut into tiles."""
    shape: tuple[int, ...]
    """That of `MediaItem.pixels` without the colour axis: frames or tiles, height and width."""
    grid_thw: Grid
    """Patches in time, height and width."""
    token_grid: Grid
    """How the placeholder tokens lie over the item: frame groups or tiles, rows and columns."""
    frames: Frames | None = None
    """None for an image."""
    intermediate_sizes: tuple[Size, ...] = ()
    """Sizes that `ImageProcessor.resize` takes the picture through on its way to `resized_size`."""
    stamped: bool = False
    """Whether each frame has its time drawn on it."""
    _: KW_ONLY
    views: tuple[ViewPlan, ...] = ()
    """Set by `of_views`, and empty for one plain stack."""
    source_box: Box | None = None
    """See `MediaItem.source_box`."""
    token_count: int | None = None
    """The number of placeholder tokens, where it is not the product of `token_grid`."""
    facts: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """See `MediaItem.facts`."""
    value_type: str | None = None
    """Set by `of_values`, in NumPy's spelling with the byte order: "<f4". None is for uint8 RGB pixels."""

    def __post_init__(self) -> None:
        if self.facts:
            object.__setattr__(self, "facts", plain_facts(self.facts))

    @classmethod
    def of_views(
        cls,
        modality: Modality,
        source_size: Size,
        views: Sequence[ViewPlan],
        *,
        grid_thw: Grid,
        main_view: int = 0,
        frames: Frames | None = None,
        token_count: int | None = None,
        **fields: Any,
    ) -> Self:
        """A plan that makes each of `views` from the image, or from every frame.

        The model's coordinates refer to `views[main_view]`, which gives `resized_size`, `source_box` and
        `token_grid`. The tokens are those of all the views, unless `token_count` says otherwise.
        `fields` are `facts` and those of a subclass.
        """
        main = views[main_view]
        pictures = 1 if frames is None else len(frames)
        if token_count is None:
            token_count = pictures * sum(view.num_tokens for view in views)
        return cls(
            modality,
            source_size,
            main.canvas_size,
            shape=_joint_shape(views, pictures),
            grid_thw=grid_thw,
            token_grid=(pictures * main.num_tiles, *main.token_grid),
            frames=frames,
            views=tuple(views),
            source_box=main.source_box(source_size),
            token_count=token_count,
            **fields,
        )

    @classmethod
    def of_values(
        cls, modality: Modality, shape: Sequence[int], dtype: DTypeLike, num_tokens: int, **fields: Any
    ) -> Self:
        """A plan for one array of this shape and type, such as features, whose tokens lie along time."""
        grid = (num_tokens, 1, 1)
        return cls(
            modality, NO_SIZE, NO_SIZE, tuple(shape), grid, grid, value_type=np.dtype(dtype).str, **fields
        )

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The whole shape of what is loaded."""
        return (*self.shape, 3) if self.value_type is None else self.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of what is loaded."""
        return np.dtype(self.value_type or np.uint8)

    @property
    def num_tokens(self) -> int:
        """How many placeholder tokens the item fills."""
        return math.prod(self.token_grid) if self.token_count is None else self.token_count

    @property
    def nbytes(self) -> int:
        """The memory that the loaded item takes."""
        return math.prod(self.array_shape) * self.dtype.itemsize

    @property
    def decode_size(self) -> Size:
        """The smallest size that a decoder may reduce the source to, with no view losing detail."""
        if not self.views:
            return self.resized_size
        if any(view.crop is not None for view in self.views):
            return self.source_size  # a crop is stated in source pixels
        widths, heights = zip(*(view.picture_size or view.canvas_size for view in self.views), strict=True)
        return max(widths), max(heights)

    @property
    def working_sizes(self) -> list[Size]:
        """The size of every picture that is made on the way to the pixels, for limits to check."""
        sizes = [*self.intermediate_sizes, self.resized_size]
        for view in self.views:
            left, top, right, bottom = view.crop or (0, 0, *self.source_size)
            sizes += [(right - left, bottom - top), view.picture_size or view.canvas_size, view.canvas_size]
        return sizes


def _joint_shape(views: Sequence[ViewPlan], pictures: int) -> tuple[int, ...]:
    """Views that are alike make one stack of tiles. Others lie end to end in a list of pixels."""
    width, height = views[0].tile_size
    if all(view.tile_size == (width, height) and view.layout is None for view in views):
        return pictures * sum(view.num_tiles for view in views), height, width
    return (pictures * sum(math.prod(view.canvas_size) for view in views),)

"""Per-family geometry: sizes, frame choice and patch layout. All that a plug-in needs for it is here."""

from mmproc.checks import Check, choice, count, flag, positive
from mmproc.frames import Clip, Frames, strided_steps
from mmproc.image_processors.base import ImageProcessor, ImageProcessorRegistry, cut_into_tiles
from mmproc.image_processors.hearing import Hearing
from mmproc.image_processors.media_options import SAMPLING, MediaOptions, edges
from mmproc.image_processors.patches import (
    CLIP_COLOURS,
    IMAGE_OPTIONS,
    VIDEO_OPTIONS,
    ClipBudgetImageProcessor,
    PatchImageProcessor,
)
from mmproc.image_processors.plan import ItemPlan
from mmproc.image_processors.tiled import (
    BOUNDED_SAMPLING,
    TiledImageProcessor,
    best_canvas,
    centred,
    closest_grid,
    grids,
    padded_square,
    scaled_into,
    stated_size,
    tile_count,
)
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.kernel.operations import resize
from mmproc.media_item import Grid, Modality, Size, ViewPlan

__all__ = [
    "BOUNDED_SAMPLING",
    "CLIP_COLOURS",
    "IMAGE_OPTIONS",
    "SAMPLING",
    "VIDEO_OPTIONS",
    "Check",
    "Clip",
    "ClipBudgetImageProcessor",
    "Frames",
    "Grid",
    "Hearing",
    "ImageProcessor",
    "ImageProcessorRegistry",
    "ItemPlan",
    "MediaOptions",
    "Modality",
    "PatchImageProcessor",
    "PatchLayout",
    "Pixels",
    "Size",
    "TiledImageProcessor",
    "ViewPlan",
    "best_canvas",
    "centred",
    "choice",
    "closest_grid",
    "count",
    "cut_into_tiles",
    "edges",
    "flag",
    "grids",
    "padded_square",
    "positive",
    "resize",
    "scaled_into",
    "stated_size",
    "strided_steps",
    "tile_count",
]

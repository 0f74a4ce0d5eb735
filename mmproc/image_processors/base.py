"""What a family says about pixels, and how the views that it plans are drawn."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from mmproc import registry
from mmproc.checkpoint.files import Checkpoint
from mmproc.checks import Check
from mmproc.errors import CheckpointError
from mmproc.frames import Clip, Frames
from mmproc.image_processors.hearing import AUDIO_OPTIONS, Hearing
from mmproc.image_processors.media_options import MediaOptions, layered
from mmproc.image_processors.plan import ItemPlan
from mmproc.kernel.layout import Order, PatchLayout, Pixels
from mmproc.kernel.operations import Filter, resize
from mmproc.media_item import Grid, Ints, Modality, Size, ViewPlan

_FILTERS: Mapping[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


class ImageProcessor(ABC):
    """Plans items from their headers, by arithmetic alone, and resizes frames to a plan.

    Instances are shared between threads and pickled, so they hold plain data and do not change.
    """

    options: ClassVar[Mapping[Modality, Mapping[str, Check]]]
    """The options of each modality that the family takes. A modality that is absent is refused."""
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {}
    """Values for the settings that a checkpoint's preprocessor configs may leave out."""
    low_detail: ClassVar[MediaOptions] = {}
    """The options that OpenAI's `"detail": "low"` stands for."""
    coordinate_range: ClassVar[int | None] = None
    """See `MediaItem.coordinate_range`."""
    hearing: Hearing | None = None
    """What `read_hearing` gave. With it, `options` has "audio" too, of which no other method need know."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.settings: dict[Modality, dict[str, Any]] = {
            modality: {"resample": 3, **self.defaults.get(modality, {}), **self.read(checkpoint, modality)}
            for modality in self.options
        }
        for modality, settings in self.settings.items():
            if settings["resample"] not in list(_FILTERS):  # a malformed one may not be hashable
                raise CheckpointError(
                    f"{checkpoint.name} must resize with a Lanczos, bilinear or bicubic filter"
                )
            if not settings.get("do_resize", True) and "do_resize" not in self.options[modality]:
                raise CheckpointError(f"{checkpoint.name} turns do_resize off, but this family must resize")
            for name in ("image_mean", "image_std", "rescale_factor"):
                numbers = np.asarray(settings.get(name, 1))
                if numbers.dtype.kind not in "iuf" or numbers.size not in (1, 3):
                    raise CheckpointError(
                        f"a setting of {checkpoint.name} is malformed: {name} must be a number, "
                        f"or one for each colour, got {settings[name]!r}"
                    )
        if hearing := self.read_hearing(checkpoint):
            self.hearing = hearing
            self.options = {**self.options, "audio": AUDIO_OPTIONS}  # type: ignore[misc]

    def read_hearing(self, checkpoint: Checkpoint) -> Hearing | None:
        """How sound becomes features, if this checkpoint's model can hear."""
        return None

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        """The checkpoint's settings for a modality."""
        return checkpoint.media_config(modality)

    def setting(self, modality: Modality, options: MediaOptions, name: str) -> Any:
        """An option, or else the checkpoint's value."""
        return options.get(name, self.settings[modality].get(name))

    def preset(self, modality: Modality) -> MediaOptions:
        """The checkpoint's settings that act as options, under all of the caller's."""
        return {}

    def settle(self, modality: Modality, options: dict[str, Any]) -> MediaOptions:
        """Take one layer of checked options, such as a request's, and return them as planning reads them.

        This is the place to merge two spellings of an option, and to refuse a pair that contradict.
        """
        return options

    def layered(self, general: MediaOptions, specific: MediaOptions) -> MediaOptions:
        """The options in force when a layer from `settle` is laid over those before it."""
        return layered(general, specific)

    def options_in_prompt(
        self, modality: Modality, options: MediaOptions, modalities: Sequence[Modality]
    ) -> MediaOptions:
        """The options to plan an item with, given the modality of every item in the prompt, itself included.

        Override it where an item's plan depends on the others. When an overflow policy drops items, the
        rest are planned again.
        """
        return options

    @abstractmethod
    def layout(self, modality: Modality) -> PatchLayout:
        """How the uint8 pixels become the vision tower's input."""

    @abstractmethod
    def plan_image(self, size: Size, options: MediaOptions) -> ItemPlan:
        """The plan for an image of this size."""

    def sample(self, clip: Clip, options: MediaOptions) -> Ints:
        """Which of the clip's steps to take. A family with video implements this."""
        raise NotImplementedError

    def plan_video(self, size: Size, frames: Frames, options: MediaOptions) -> ItemPlan:
        """The plan for these frames of a video of this size. A family with video implements this."""
        raise NotImplementedError

    def shrink(self, plan: ItemPlan, scale: float, clip: Clip | None, options: MediaOptions) -> ItemPlan:
        """A plan with about `scale` (0 to 1) times the tokens, or the smallest one that `options` allow."""
        return plan

    @abstractmethod
    def grid_tokens(self, grid_thw: Grid) -> int:
        """How many placeholder tokens an item with this grid fills."""

    @abstractmethod
    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        """An upper bound on one item's placeholder tokens."""

    def fingerprint(self, plan: ItemPlan) -> str:
        """Whatever shapes the pixels besides the plan and the source. It goes into the cache key."""
        return repr(self.hearing) if plan.modality == "audio" else self.filter(plan.modality)

    def filter(self, modality: Modality) -> Filter:
        """The checkpoint's resampling filter."""
        return _FILTERS[self.settings[modality]["resample"]]

    def render_image(self, image: Pixels, plan: ItemPlan, out: Pixels) -> None:
        """Fill `out`, of `plan.shape`, from a decoded (H, W, 3) image."""
        self.resize(image, plan, out[0])

    def render_frame(self, frame: Pixels, seconds: float, plan: ItemPlan, out: Pixels) -> None:
        """Fill `out`, one frame of `plan.shape`, from a decoded (H, W, 3) frame."""
        self.resize(frame, plan, out)

    def render_views(self, image: Pixels, plan: ItemPlan, outs: Sequence[Pixels]) -> None:
        """Fill a (tiles, height, width, 3) array for each of `plan.views` from a decoded image or frame.

        For a plan that has views, it is called in place of `render_image` and `render_frame`.
        """
        for view, out in zip(plan.views, outs, strict=True):
            draw_view(image, view, self.filter(plan.modality), out)

    def resize(self, image: Pixels, plan: ItemPlan, out: Pixels | None = None) -> Pixels:
        """The image at `plan.resized_size`."""
        resample = self.filter(plan.modality)
        decoded_height, decoded_width, _ = image.shape
        # Intermediate sizes only make the result exact, which a decoder that reduces has given up.
        if (decoded_width, decoded_height) == plan.source_size:
            for width, height in plan.intermediate_sizes:
                image = resize(image, height, width, resample)
        width, height = plan.resized_size
        return resize(image, height, width, resample, out)

    def patch_layout(
        self, modality: Modality, patch: int, block: int, temporal: int, order: Order = "channels_first"
    ) -> PatchLayout:
        """A layout that rescales and normalises as the checkpoint says, and rounds as transformers does."""
        settings = self.settings[modality]
        rescale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
        if not settings.get("do_normalize", True):
            return PatchLayout(patch, block, temporal, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), order, rescale)
        white = 255 * rescale  # a layout's mean and std are fractions of white
        mean = np.broadcast_to(settings["image_mean"], 3) / white
        std = np.broadcast_to(settings["image_std"], 3) / white
        return PatchLayout(patch, block, temporal, tuple(mean.tolist()), tuple(std.tolist()), order)


ImageProcessorRegistry: registry.Registry[type[ImageProcessor]] = registry.IMAGE_PROCESSORS


def draw_view(image: Pixels, view: ViewPlan, filter: Filter, out: Pixels) -> None:
    """Fill `out`, (tiles, height, width, 3), from an (H, W, 3) image."""
    if view.crop is not None:
        left, top, right, bottom = view.crop
        image = _on_canvas(image, (right - left, bottom - top), (-left, -top), view.fill)
    width, height = view.picture_size or view.canvas_size
    fills_one_tile = view.num_tiles == 1 and (width, height) == view.tile_size and view.offset == (0, 0)
    if fills_one_tile:
        resize(image, height, width, filter, out[0])
    else:
        picture = resize(image, height, width, filter)
        cut_into_tiles(_on_canvas(picture, view.canvas_size, view.offset, view.fill), out)


def cut_into_tiles(picture: Pixels, out: Pixels) -> None:
    """Fill `out`, a contiguous (tiles, height, width, 3), with the picture's tiles in raster order."""
    _, height, width, _ = out.shape
    rows, columns = picture.shape[0] // height, picture.shape[1] // width
    tiles = picture.reshape(rows, height, columns, width, 3).swapaxes(1, 2)
    out.reshape(tiles.shape)[...] = tiles


def _on_canvas(picture: Pixels, size: Size, offset: tuple[int, int], fill: tuple[int, int, int]) -> Pixels:
    """A canvas with the picture's corner at `offset`. If the picture covers it, nothing is copied."""
    (width, height), (x, y) = size, offset
    visible = picture[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    if visible.shape == (height, width, 3):
        return visible
    canvas = np.empty((height, width, 3), np.uint8)
    canvas[...] = np.full((width, 3), fill, np.uint8)  # by rows, which is far quicker than by pixels
    left, top = max(x, 0), max(y, 0)
    canvas[top : top + visible.shape[0], left : left + visible.shape[1]] = visible
    return canvas
